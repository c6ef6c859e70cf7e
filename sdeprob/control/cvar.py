"""The best CVaR, by dynamic programming on the state and on what is still to be earned.

For the return `G`, `CVaR = max over b of b - E(b - G)⁺ / alpha` (Rockafellar and Uryasev, 2000). Along a path, the
remaining threshold `c = (b - accrued) / discount` moves as `dc = (βc - r) dt`. So the least expected shortfall
`E(c - G)⁺` is an ordinary value function of `(x, c)`, and one solve serves every threshold `b` (Bäuerle and Ott, 2011).

Where the threshold is certain to be met or to be missed, many policies tie. So the loss that is minimised has a small
linear term, which prefers the better mean: it is `E[(c - G)⁺ + tilt (c - G)]`. Tables of it have a row for each node of
the state's mesh, and a column for each node of `c`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.special import exprel

from sdeprob._runtime.arrays import Array, in_chunks
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob._runtime.progress import OnProgress
from sdeprob.control.problem import ControlProblem
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.jump_operator import JumpPayments
from sdeprob.pde.marching import Factors
from sdeprob.pde.payouts import Ending
from sdeprob.pde.sdirk import GAMMA, sdirk2_step

_MEAN_WEIGHT = 0.01  # the weight of the mean beside the CVaR in the objective, so that it breaks ties
_TIE = 1e-9  # the share of the thresholds' scale by which a candidate must beat the policy with the best mean
_SUBDIVISIONS = 8  # the thresholds in each cell of their grid, among which the best is sought
_CUBIC_NODES = 4

Losses = Float[np.ndarray, "node threshold"]


class ThresholdGrid(NamedTuple):
    """The nodes of the remaining threshold `c`, measured from an origin. They are even in `asinh(c / scale)`.

    Attributes:
        tilt: The weight of the linear term in the loss `(c - G)⁺ + tilt (c - G)`.
    """

    scale: float
    nodes: Float[np.ndarray, " threshold"]
    tilt: float

    @classmethod
    def spanning(cls, scale: float, reach: float, count: int, alpha: float) -> "ThresholdGrid":
        """Returns `count` nodes from `-reach` to `reach`, for the CVaR at the level `alpha`.

        The nodes are nearly even within `scale` of 0, and spread geometrically beyond. The objective divides the loss
        by `alpha`, so a tilt of `_MEAN_WEIGHT * alpha` gives the mean the weight `_MEAN_WEIGHT` in it.
        """
        nodes = scale * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach / scale))
        return cls(scale, nodes, _MEAN_WEIGHT * alpha)


class CVaRSolution(NamedTuple):
    """The best policy for the CVaR, as a choice among candidate policies.

    Attributes:
        chosen: The index of the best candidate. A stationary problem keeps the first step alone.
        threshold: The best `b` for the return from the start.
        cvar: The objective at the start, which is the CVaR averaged with a little of the mean.
    """

    chosen: Int[np.ndarray, "step node threshold"]
    threshold: float
    cvar: float


def best_cvar(
    control: ControlProblem,
    candidates: Float[np.ndarray, "candidate node code"],
    thresholds: ThresholdGrid,
    origins: Float[np.ndarray, " time"],
    final_values: Float[np.ndarray, " node"] | None,
    start: Float[np.ndarray, " d"],
    alpha: float,
    report: OnProgress,
) -> CVaRSolution:
    """Returns the best policy that holds one of the candidates over each time step, by backward induction.

    Each step sets `loss(x, c)` to the least, over the candidates, of the later loss stepped back under that candidate.
    So the choice may differ from node to node and from threshold to threshold. An *instant* is a very short step that
    ends on a date or a switch of a coefficient, and only the date's events act in it.

    Args:
        candidates: The policies to choose among. The first has the best mean, and wins any tie.
        origins: For each of `control.times`, the return from which the nodes of `thresholds` are measured.
        final_values: What each node is paid at the last time, in a problem with no horizon. With a horizon it is
            `None`, and the model's own terminal payment is used.
    """
    if final_values is None:
        losses = _ending_losses(control.grid(candidates[:1]).final(), thresholds, origins[-1], control.sense)
    else:
        shortfall = thresholds.nodes + origins[-1] - final_values[:, None]
        losses = np.maximum(shortfall, 0) + thresholds.tilt * shortfall

    # With no horizon and constant coefficients, the steps only iterate towards a stationary policy. The choice of step
    # 0, which is solved last, is then the only one kept.
    depends_on_time = final_values is None or control.dynamics.problem.changes_in_time
    is_instant = control.is_instant
    lengths = np.diff(control.times)
    steppers: list[_LossStepper] = []
    chosen = []
    for step in reversed(range(len(lengths))):
        step_origins = origins[step : step + 2]
        if is_instant[step]:
            tried = candidates if control.dynamics.acts_on_dates else candidates[:1]
            maps = [control.date_map(codes, control.times[step + 1], monotone=False) for codes in tried]
            options = [_before_instant(date_map, losses, thresholds, step_origins, control.sense) for date_map in maps]
        else:
            # Steppers keep their matrix factors, so they are reused unless a coefficient changes in time.
            if control.dynamics.is_changing or not steppers:
                middle = control.times[step] + lengths[step] / 2
                chains = [control.chain(codes, middle, monotone=False) for codes in candidates]
                steppers = [_LossStepper(chain, thresholds, control.sense) for chain in chains]
            length = float(f"{lengths[step]:.9g}")  # steps that differ only by rounding then share their factors
            options = [stepper.step_back(losses, length, step_origins) for stepper in steppers]

        by_candidate = np.array(options)
        # Without this margin, rounding would choose among candidates that tie.
        by_candidate[0] -= _TIE * thresholds.scale
        losses = by_candidate.min(0)
        if depends_on_time or step == 0:
            chosen.append(by_candidate.argmin(0).astype(np.int16))
        report(1 / len(lengths))

    at_start = control.mesh.interpolation(start[None]) @ losses
    threshold, cvar = _best_threshold(at_start, thresholds, origins[0], alpha)
    return CVaRSolution(np.array(chosen[::-1]), threshold, cvar)


def _best_threshold(
    losses: Float[np.ndarray, "1 threshold"], thresholds: ThresholdGrid, origin: float, alpha: float
) -> tuple[float, float]:
    """Returns the threshold `b` that maximises the objective, given the losses at the start, and that maximum.

    With `w = _MEAN_WEIGHT`, the objective `(CVaR + w mean) / (1 + w)` is `((1 + w) b - loss(b) / alpha) / (1 + w)`.

    The best threshold usually lies between two nodes, so the loss is interpolated to a finer set of them.
    """
    count = len(thresholds.nodes)
    ranks = np.arange(_SUBDIVISIONS * (count - 1) + 1) / _SUBDIVISIONS
    places = np.interp(ranks, np.arange(count), thresholds.nodes)
    loss = np.asarray(_read_losses(losses, places[None], thresholds))[0]
    tried = places + origin
    objective = (tried * (1 + _MEAN_WEIGHT) - loss / alpha) / (1 + _MEAN_WEIGHT)
    return tried[objective.argmax()], objective.max()


class _LossStepper:
    """Steps the losses backwards in time under one candidate policy, by Strang splitting.

    A step accrues the reward for half its length, moves the state by SDIRK2, and accrues for the other half.
    """

    def __init__(self, chain: Chain, thresholds: ThresholdGrid, sense: float):
        self._chain = chain
        self._thresholds = thresholds
        self._sense = sense
        self._factors = Factors()
        self._ending_origin = np.nan  # the origin for which `_ending_source` was last computed
        self._ending_source: np.ndarray | float = 0.0
        if chain.payments is not None:
            self._payment_matrix, self._payment_offset = _payment_map(chain.payments, thresholds, sense)

    def step_back(self, losses: Losses, length: float, origins: Float[np.ndarray, " 2"]) -> Losses:
        """Returns the losses at a step's start, from those at its end. `origins` has the origin at each of the two."""
        middle_origin = origins.mean()
        losses = self._accrue(losses, length / 2, middle_origin, origins[1])
        losses = self._move_state(losses, length, middle_origin)
        return self._accrue(losses, length / 2, origins[0], middle_origin)

    def _move_state(self, later: Losses, length: float, origin: float) -> Losses:
        """Returns the losses a step earlier, if the state moves and jumps but nothing accrues or is discounted."""
        shift = 1 / (GAMMA * length)

        def solve_stage(stage: int, source: Losses) -> Losses:
            # The payments of jumps couple the columns, so they are explicit. The second stage takes them at the first
            # stage's change extrapolated to the whole step, of which its `source` holds the share `1 - GAMMA`.
            predicted = later if stage == 0 else later + (source - later) / (1 - GAMMA)
            right_side = shift * source + self._from_endings(origin) + self._from_payments(predicted)
            diagonal = np.full(len(source), shift)
            return self._factors.solve(self._chain.generator, diagonal, np.asfortranarray(right_side))

        return sdirk2_step(solve_stage, later)

    def _accrue(self, later: Losses, length: float, early_origin: float, late_origin: float) -> Losses:
        """Returns the losses a time `h = length` earlier, if the state stands still.

        A node earns `gain = r (1 - exp(-βh)) / β`, so `loss(c) = exp(-βh) later((c - gain) exp(βh))`.
        """
        chain = self._chain
        decay = (np.where(chain.is_free, chain.rate, 0) * length)[:, None]
        reward = np.where(chain.is_free, self._sense * chain.reward, 0)[:, None]
        gain = reward * length * exprel(-decay)
        places = (self._thresholds.nodes + (early_origin - gain)) * np.exp(decay) - late_origin
        return np.exp(-decay) * np.asarray(_read_losses(later, places, self._thresholds))

    def _from_endings(self, origin: float) -> Losses | float:
        """Returns the rate at which paths end from each node, times the loss that they end with."""
        if origin != self._ending_origin:
            endings = list(self._chain.endings)
            # A path that the chain loses earns nothing more, so it ends with the loss of a return of 0.
            if self._chain.lost.any():
                endings.append(Ending.unpaid(self._chain.lost))
            self._ending_origin = origin
            self._ending_source = sum(
                _ending_losses(ending, self._thresholds, origin, self._sense) for ending in endings
            )
        return self._ending_source

    def _from_payments(self, losses: Losses) -> Losses | float:
        """Returns the rate at which the payments of jumps change the losses.

        The generator holds the same jumps as moves of the state that pay nothing, so those are subtracted. At the node
        `i` and the threshold `c`, with sums over the terms `k` of `JumpPayments` and the nodes `j`, the rate is

            Σ links[i, (k, j)] E loss(j, c - paid in k) - Σ paying[i, j] loss(j, c).
        """
        jumps = self._chain.jumps
        if jumps is None or jumps.payments is None:
            return 0.0
        # The axes are [term, node, threshold]. `links` has a column for each pair of a term and a node.
        after_paying = losses @ self._payment_matrix + self._payment_offset[:, None]
        return jumps.payments.links @ after_paying.reshape(-1, losses.shape[1]) - jumps.paying @ losses


def _payment_map(
    payments: JumpPayments, thresholds: ThresholdGrid, sense: float
) -> tuple[Float[np.ndarray, "term threshold threshold"], Float[np.ndarray, "term threshold"]]:
    """Returns, for each term of the jumps, the matrix and the offset of the map from `loss(c)` to `E loss(c - paid)`.

    Interpolation without its limiter is affine in the losses. So interpolating each unit vector gives the matrix, and
    interpolating zeros gives the offset.

    A *term* is one kind of move of the state with its own law of the amount paid, as in `JumpPayments`.
    """
    count = len(thresholds.nodes)
    units_then_zeros = np.eye(count + 1, count)
    places = (thresholds.nodes - sense * payments.amounts[:, None]).reshape(1, -1).repeat(count + 1, 0)
    cubic, _, _ = _cubic_and_neighbours(units_then_zeros, places, thresholds)
    images = np.asarray(cubic).reshape(count + 1, -1, count)  # the axes are [vector, amount, threshold]
    matrix = np.einsum("ta,kac->tkc", payments.chances, images - images[-1])[:, :-1]
    return matrix, payments.chances @ images[-1]


def _before_instant(
    date_map: DateMap | None, later: Losses, thresholds: ThresholdGrid, origins: Float[np.ndarray, " 2"], sense: float
) -> Losses:
    """Returns the losses just before an instant, from those just after it. `origins` has the origin at each of the two.

    What the instant pays to a path that goes on lowers its remaining threshold. With a sum over the terms `k` of the
    `DateMap` that leave the node `i`, and over the nodes `j` where they land,

        loss(i, c) = Σ links[k, j] later(j, c - amounts[k]) + the loss of the paths from `i` that end.

    With no `date_map` nothing happens to the paths, and only the origin changes.
    """
    places = thresholds.nodes + origins[0] - origins[1]
    if date_map is None:
        return np.asarray(_read_losses(later, np.tile(places, (len(later), 1)), thresholds))
    from_endings = _ending_losses(date_map.ending, thresholds, origins[0], sense)
    if not len(date_map.amounts):  # every path ends
        return from_endings

    chances = date_map.chances[:, None]
    # A term of a `DateMap` holds the paths from one node that are paid one amount. This is each term's mean loss where
    # it lands, which is then read at the threshold that its payment leaves. The chance is divided out first, because
    # the slopes with which `_read_losses` continues beyond the nodes are those of a whole unit of probability.
    at_landing = date_map.links @ later / chances
    after_paying = places - sense * date_map.amounts[:, None]
    # Chunks with as many rows as the mesh has nodes reuse the program that the time steps compile.
    by_term = in_chunks(lambda *rows: _read_losses(*rows, thresholds), at_landing, after_paying, size=len(later))
    return date_map.by_node @ (chances * by_term) + from_endings


def _ending_losses(ending: Ending, thresholds: ThresholdGrid, origin: float, sense: float) -> Losses:
    """Returns the loss `E[(c - G)⁺ + tilt (c - G)]` of the ending's payments `G`, times each node's weights for them.

    With the CDF `F`, the quantile function `Q` and any centre `m`, `E(c - G)⁺ = (c - m) F(c) - ∫ (Q(u) - m) du`, where
    the integral runs from 0 to `F(c)`.
    """
    laws = ending.laws if sense > 0 else ending.laws.negated()
    places = laws.for_each_law(thresholds.nodes + origin)
    # Measuring from the median avoids cancellation for a law that lies far from 0.
    centre = laws.median()
    below = laws.cdf(places)
    shortfall = (places - centre[:, None]) * below - laws.integral(below, centre)
    return ending.weights @ (shortfall + thresholds.tilt * (places - laws.mean()[:, None]))


@jit
def _read_losses(
    losses: Float[Array, "row threshold"], places: Float[Array, "row place"], thresholds: ThresholdGrid
) -> Float[jax.Array, "row place"]:
    """Returns each row of losses, interpolated to that row's own places on the axis of thresholds.

    A loss rises with the threshold, so the cubic is limited to lie between the losses at the two nodes around it.
    """
    cubic, below, above = _cubic_and_neighbours(losses, places, thresholds)
    return jnp.clip(cubic, jnp.minimum(below, above), jnp.maximum(below, above))


@jit
def _cubic_and_neighbours(
    losses: Float[Array, "row threshold"], places: Float[Array, "row place"], thresholds: ThresholdGrid
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the cubic interpolant of each row at its places, and the losses at the nodes below and above each place.

    Beyond the nodes all three continue linearly. The slope is `tilt` below them, where the threshold is certain to be
    met, and `1 + tilt` above them, where it is certain to be missed.
    """
    nodes = thresholds.nodes
    count = len(nodes)
    inside = jnp.clip(places, nodes[0], nodes[-1])
    continuation = thresholds.tilt * (places - inside) + jnp.maximum(places - inside, 0)

    # Inverting the formula in `ThresholdGrid.spanning` finds the cell with no search, so the two must agree.
    from_middle = jnp.arcsinh(inside / thresholds.scale) / jnp.arcsinh(nodes[-1] / thresholds.scale)
    rank = (from_middle + 1) * (count - 1) / 2
    cell = jnp.clip(rank.astype(int), 0, count - 2)

    first = jnp.clip(cell - 1, 0, count - _CUBIC_NODES)
    stencil = [first + offset for offset in range(_CUBIC_NODES)]
    weights = lagrange_weights([nodes[index] for index in stencil], inside)
    cubic = sum(weight * jnp.take_along_axis(losses, index, -1) for weight, index in zip(weights, stencil, strict=True))
    below = jnp.take_along_axis(losses, cell, -1)
    above = jnp.take_along_axis(losses, cell + 1, -1)
    return cubic + continuation, below + continuation, above + continuation
