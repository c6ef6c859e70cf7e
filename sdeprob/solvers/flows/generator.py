"""A flow's part in the generator form: its particles, its sizes, its cost and its diagnostics.

Each particle is a function of the state, with weights on the shape's basis. A move reads the coefficients of
`dz = (source - κ z) ds + √D dW` off those weights at each node, takes the flow's own step there, and projects the
change back onto the basis. `bellman/generator/operator.py` has the equation that these coefficients come from.
"""

import math
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, divide, middle_levels, namespace, renewed
from sdeprob._runtime.host_or_compiled import compiled_over_nodes
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob.accuracy.sizes import Size
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.bellman.generator.estimator import GeneratorRun
from sdeprob.solvers.bellman.generator.operator import SHOWN_STARTS, GeneratorOperator, Move, Weights
from sdeprob.solvers.bellman.generator.solution import values_at
from sdeprob.solvers.bellman.generator.standardised import LEVELS, Readout
from sdeprob.solvers.flows.flow import (
    TIMED_PARTICLES,
    Flow,
    FlowCoefficients,
    GaussianCells,
    GeneratorStep,
    cells_of,
    ordered,
)
from sdeprob.solvers.flows.history import MOST_SHOWN_PARTICLES, FlowHistory
from sdeprob.solvers.flows.jumps import temperature_of_jumps

_FEWEST_EXPORTED = 128  # particles; with fewer, ArviZ gets draws from their law


class StandardisedParticles(eqx.Module):
    """The `ShapeRepresentation` of the flows. It holds the particles `z` as the values `√m (z - z₀)`.

    There `m` are their masses, and `z₀` the particles of a standard Gaussian. So the values are 0 for a Gaussian, and
    the distance between two sets of them is the Wasserstein distance W₂.

    Attributes:
        first_returns: The first particles in the return's own units, or `None` to start from a Gaussian.
        step: The flow's own step.
        count: The number of particles at each node.
        sweeps: The number of moves within one step in time.
        length: The time that one move towards a stationary law covers, in lifetimes.
    """

    first_returns: Float[Array, " particle"] | None
    step: GeneratorStep = eqx.field(static=True)
    count: int = eqx.field(static=True)
    sweeps: int = eqx.field(static=True)
    length: float = eqx.field(static=True, default=0.2)

    @property
    def cells(self) -> GaussianCells:
        # The cells are cached, and JAX would otherwise reuse their cast from a call in another precision.
        return renewed(cells_of(self.count))

    @property
    def root_masses(self) -> Float[np.ndarray, " particle"]:
        return np.sqrt(self.cells.masses)

    @property
    def readout(self) -> Readout:
        """The map from values to quantiles. It interpolates the particles' offsets by cubics in the normal score."""
        scores = ndtri(LEVELS)
        cubics = interpolation_matrix(self.cells.scores, scores, stencil=4)
        return Readout(scores, cubics / self.root_masses[:, None])

    def initial(self, mean: Float[Array, " node"], deviation: Float[Array, " node"]) -> Float[Array, "node particle"]:
        """Returns the values of the first particles, standardised by the moments at each node."""
        xp = namespace(mean)
        if self.first_returns is None:
            return xp.zeros((len(mean), self.count))
        # A node with hardly any spread would otherwise get huge particles.
        floored_deviation = xp.maximum(deviation, deviation.mean() / 4)
        z = divide(self.first_returns - mean[:, None], floored_deviation[:, None])
        return (z - self.cells.scores) * self.root_masses

    def mover(self, operator: GeneratorOperator, length: Array) -> Move:
        """Returns the move that takes the flow's step at each node, with these coefficients:

        `source` is `operator.transported()` of `z` at each particle, and `D = |v + z w + σᵀ∇z|²` at the edge between
        each two cells, with the temperature of any jumps added. Its record is the free energy at the first few nodes,
        before the step and after it.
        """
        cells = self.cells
        to_edges = interpolation_matrix(cells.scores, cells.edges, stencil=2)
        rate = operator.rate[:, None]
        transported = operator.transported()

        def move(weights: Weights, drift: Weights | None) -> tuple[Weights, Array]:
            offset_weights = weights / self.root_masses  # those of `z - z₀`
            fitted = cells.scores + operator.values @ offset_weights

            # The loadings `v + z w + σᵀ∇z` have the axes `[node, motion, edge]`.
            z_at_edges = (fitted @ to_edges)[:, None]
            slopes_at_edges = _product(operator.slopes, offset_weights @ to_edges)
            loadings = operator.v[..., None] + operator.w[..., None] * z_at_edges + slopes_at_edges
            # `z₀` is the same at all states, so only the offsets have derivatives in the state, here and in the slopes.
            source = transported @ offset_weights
            if drift is not None:
                source = source + operator.values @ (drift / self.root_masses)
            z = ordered(fitted, cells)  # a fit may let particles cross where the law has an edge
            temperature = (loadings**2).sum(1)
            if (jumps := operator.jumps) is not None:
                landed = cells.scores + _product(jumps.values, offset_weights)
                after_jumps = jumps.shifts[..., None] + jumps.scales[..., None] * landed
                temperature = temperature + compiled_over_nodes(temperature_of_jumps, fitted, after_jumps, jumps.rates)
            coefficients = FlowCoefficients(source, rate, temperature)

            moved = self.step(z, coefficients, cells, length)
            # The change is measured from `fitted`, so that it includes the repair of any crossing.
            change = (operator.test @ (moved - fitted)) * self.root_masses

            shown = FlowCoefficients(*(array[:SHOWN_STARTS] for array in coefficients))
            energies = [shown.energy(particles[:SHOWN_STARTS], cells) for particles in (z, moved)]
            return change, namespace(*energies).stack(energies, -1)

        return move


def _product(
    table: Float[Array, "node row function"], weights: Float[Array, "function n"]
) -> Float[Array, "node row n"]:
    """Returns `table @ weights` as one product, which NumPy takes far sooner than a stack of them."""
    return (table.reshape(-1, len(weights)) @ weights).reshape(*table.shape[:2], -1)


def interpolation_matrix(
    knots: Float[np.ndarray, " knot"], places: Float[np.ndarray, " place"], stencil: int
) -> Float[np.ndarray, "knot place"]:
    """Returns the matrix that takes a row of values at increasing knots to a row of values at the places.

    It uses the polynomial through the `stencil` knots around each place, and beyond the knots the line through the
    outer two.
    """
    inside = np.clip(places, knots[0], knots[-1])
    first_knots = np.clip(np.searchsorted(knots, inside) - stencil // 2, 0, len(knots) - stencil)
    stencil_knots = first_knots + np.arange(stencil)[:, None]
    weights = lagrange_weights(list(knots[stencil_knots]), inside)
    matrix = np.zeros((len(knots), len(places)))
    matrix[stencil_knots, np.arange(len(places))] = weights

    # A place that is `n` outer gaps beyond the knots adds `n (value[outer] - value[inner])` to the outer value.
    for outer, inner in ((0, 1), (-1, -2)):
        gaps_beyond = np.maximum((places - knots[outer]) / (knots[outer] - knots[inner]), 0)
        matrix[outer] += gaps_beyond
        matrix[inner] -= gaps_beyond
    return matrix


class ParticlesInGeneratorForm(NamedTuple):
    """The `GeneratorMethod` of a flow. `initial` are the returns whose quantiles are the first particles."""

    flow: Flow
    initial: tuple[float, ...] | None

    @property
    def size(self) -> Size:
        return Size("particles", first=32, order=1.5, least=4, factor=0.7)

    @property
    def stationary_steps(self) -> int:
        return self.flow.stationary_steps

    @property
    def sweeps(self) -> int:
        return self.flow.sweeps

    def unsupported(self) -> None:
        """Returns no reason, since none of a flow's own arguments rules this form out."""

    def representation(self, count: int, has_jumps: bool) -> StandardisedParticles:
        """Returns `count` particles, which start at the quantiles of `initial` at the middles of their cells."""
        first_returns = None
        if self.initial:
            masses = cells_of(count).masses
            first_returns = np.quantile(self.initial, np.cumsum(masses) - masses / 2)
        return StandardisedParticles(first_returns, self.flow.step, count, self.flow.sweeps)

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int, draws: int) -> float:
        """Returns the nominal time of one move: the flow's step, and the products that give its coefficients."""
        stepping = TIMED_PARTICLES * self.flow.step_seconds * (count / TIMED_PARTICLES) ** self.flow.cost_exponent
        stepping += draws * count**2 * 2e-9
        products = (
            motions + draws + 3
        )  # one for each slope or landing, and one each for the particles, the source and the projection
        multiplying = count * products * (2e-9 + 5e-11 * functions)
        return nodes * (stepping + multiplying)

    def diagnostics(self, count: int, run: GeneratorRun) -> FlowHistory:
        """Returns the particles after each iteration at a few starts, in the return's own units."""
        # With fewer starts than `SHOWN_STARTS`, the first nodes repeat some of them.
        states, shown_rows = np.unique(run.nodes.states[:SHOWN_STARTS], axis=0, return_index=True)
        values = values_at(run.functions, states)
        representation = self.representation(count, has_jumps=False)
        cells = representation.cells

        history = run.shapes.history
        if not run.model.problem.is_timed:
            history = np.concatenate([history, run.finest.shapes])  # it ends before the last move
        # The particles have the axes `[iteration, state, particle]`.
        z = np.sort(cells.scores + (values.for_shapes @ history) / representation.root_masses)
        moments = run.finest.moments[::-1] @ values.for_moments.T  # from the last time back, as the history is
        # `moments` has the axes `[time, 2, state]`. A stationary run has one time, which serves all its iterations.
        mean = moments[:, 0, :, None]
        deviation = np.sqrt(moments[:, 1, :, None].clip(0))
        snapshots = mean + deviation * z

        # A change is the Wasserstein distance W₁ between two snapshots, over the last one's mean absolute deviation.
        spreads = np.abs(snapshots[-1] - mean[-1]) @ cells.masses
        distances_moved = np.abs(np.diff(snapshots, axis=0)) @ cells.masses
        changes = divide(distances_moved, spreads).mean(-1)
        energies = run.shapes.records[:, shown_rows] if self.flow.lowers_energy else None
        stride = math.ceil(count / MOST_SHOWN_PARTICLES)
        return FlowHistory(states, snapshots[..., ::stride], changes, energies)

    def exported_particles(self, count: int, law: QuantileFunction) -> Array | None:
        """Returns `count` particles of equal mass for ArviZ, or `None` if they are too few to stand for the law."""
        if count < _FEWEST_EXPORTED:
            return None
        return law.quantile(law.for_each_law(middle_levels(count)))
