"""The best CVaR, by dynamic programming on the state and on what is still to be earned.

`CVaR = max over b of b - E(b - G)⁺ / alpha` (Rockafellar and Uryasev, 2000). The need
`c = (b - accrued) / discount` moves as `dc = (βc - r) dt`, so the least `E(c - G)⁺` is an ordinary value of
`(x, c)`, and one solve serves every threshold `b` (Bäuerle and Ott, 2011).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import exprel

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.control.problem import ControlProblem
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.marching import Factors
from sdeprob.pde.payouts import Ending

_GAMMA = 1 - 0.5**0.5
_MEAN_WEIGHT = 0.01  # where the threshold is safe or lost, the mean breaks the tie


class ThresholdGrid(NamedTuple):
    """Nodes that are even in `asinh(need / scale)`."""

    scale: float
    nodes: np.ndarray
    tilt: float  # the loss is `(c - G)⁺ + tilt (c - G)`

    @classmethod
    def spanning(cls, scale: float, reach: float, count: int, alpha: float) -> "ThresholdGrid":
        return cls(scale, scale * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach / scale)), _MEAN_WEIGHT * alpha)


class Plan(NamedTuple):
    chosen: np.ndarray  # [step, node, need]: the candidate
    threshold: float
    cvar: float


def best_cvar(
    control: ControlProblem,
    candidates: np.ndarray,
    needs: ThresholdGrid,
    origins: np.ndarray,
    last: np.ndarray | None,
    start: np.ndarray,
    alpha: float,
    report: Callable[[float], object],
) -> Plan:
    """Each candidate policy is held for a step, and the best is taken.

    Thresholds are measured from the `origins`, one for each time. With no horizon, `last` is paid at the end.
    """
    if last is None:
        losses = _losses(control.grid(candidates[:1]).final(), needs, origins[-1], control.sense)
    else:
        short = needs.nodes + origins[-1] - last[:, None]
        losses = np.maximum(short, 0) + needs.tilt * short
    steppers: list[_Stepper] = []
    chosen: list[np.ndarray] = []
    is_instant = control.is_instant
    for step, length in list(enumerate(np.diff(control.times)))[::-1]:
        ends = origins[step : step + 2]
        if is_instant[step]:
            tried = candidates[: None if control.dynamics.acts_on_dates else 1]
            maps = [control.date_map(codes, control.times[step + 1], monotone=False) for codes in tried]
            options = np.array([_before_the_date(found, losses, needs, ends, control.sense) for found in maps])
        else:
            if control.dynamics.is_changing or not steppers:
                t = control.times[step] + length / 2
                steppers = [
                    _Stepper(control.chain(codes, t, monotone=False), needs, control.sense) for codes in candidates
                ]
            options = np.array([one.earlier(losses, float(f"{length:.9g}"), ends) for one in steppers])
        options[0] -= 1e-9 * needs.scale  # the best for the mean, unless another is better
        losses = options.min(0)
        chosen = [
            options.argmin(0).astype(np.int16),
            *chosen[: len(control.times) * (last is None or control.dynamics.problem.changes_in_time)],
        ]
        report(1 / (len(control.times) - 1))

    finer = np.interp(np.arange(8 * len(needs.nodes) - 7) / 8, np.arange(len(needs.nodes)), needs.nodes)
    at_start = _read(control.mesh.interpolation(start[None]) @ losses, finer[None], needs)[0]
    worth = ((finer + origins[0]) * (1 + _MEAN_WEIGHT) - np.asarray(at_start) / alpha) / (1 + _MEAN_WEIGHT)
    return Plan(np.array(chosen), finer[worth.argmax()] + origins[0], worth.max())


class _Stepper:
    """Half the reward, the state's move by an L-stable scheme of order 2, and the other half."""

    def __init__(self, chain: Chain, needs: ThresholdGrid, sense: float):
        self._chain = chain
        self._needs = needs
        self._sense = sense
        self._factors = Factors()
        self._paid: tuple[float, Array] = (np.nan, 0.0)
        if payments := chain.payments:
            count = len(needs.nodes)
            places = (needs.nodes - sense * payments.amounts[:, None]).reshape(1, -1).repeat(count + 1, 0)
            # Reading is affine in the values, bar its limiter, so unit values give its matrix.
            read = np.asarray(_cubic(np.eye(count + 1, count), places, needs)[0]).reshape(count + 1, -1, count)
            self._shifted = (
                np.einsum("ta,kac->tkc", payments.chances, read - read[-1])[:, :-1],
                payments.chances @ read[-1],
            )

    def earlier(self, losses: np.ndarray, length: float, origins: np.ndarray) -> np.ndarray:
        chain = self._chain
        middle = origins.mean()
        shift = 1 / (_GAMMA * length)
        losses = self._carried(losses, length / 2, middle, origins[1])

        def resolved(values: np.ndarray, guess: np.ndarray) -> np.ndarray:
            source = shift * values + self._endings(middle) + self._payments(guess)
            return self._factors.solve(chain.generator, np.full(len(values), shift), np.asfortranarray(source))

        inner = resolved(losses, losses)
        losses = resolved(losses + (inner - losses) * (1 / _GAMMA - 1), losses + (inner - losses) / _GAMMA)
        return self._carried(losses, length / 2, origins[0], middle)

    def _carried(self, losses: np.ndarray, length: float, early: float, late: float) -> np.ndarray:
        chain = self._chain
        decay = (chain.rate * chain.is_free * length)[:, None]
        gain = (self._sense * chain.reward * chain.is_free)[:, None] * length * exprel(-decay)
        places = (self._needs.nodes + (early - gain)) * np.exp(decay) - late
        return np.exp(-decay) * np.asarray(_read(losses, places, self._needs))

    def _endings(self, origin: float) -> Array:
        if origin != self._paid[0]:
            endings = [*self._chain.endings, *[Ending.unpaid(self._chain.lost)] * bool(self._chain.lost.any())]
            self._paid = origin, sum(_losses(one, self._needs, origin, self._sense) for one in endings)
        return self._paid[1]

    def _payments(self, losses: np.ndarray) -> Array:
        """What the payments of jumps change, beyond the moves that the generator holds."""
        if not (self._chain.jumps and self._chain.payments):
            return 0.0
        moved = losses @ self._shifted[0] + self._shifted[1][:, None]
        return self._chain.payments.links @ moved.reshape(-1, losses.shape[1]) - self._chain.jumps.paying @ losses


def _before_the_date(
    found: DateMap | None, losses: np.ndarray, needs: ThresholdGrid, origins: np.ndarray, sense: float
) -> np.ndarray:
    places = needs.nodes + origins[0] - origins[1]
    if found is None:
        return np.asarray(_read(losses, np.tile(places, (len(losses), 1)), needs))
    # padded, so that few sizes compile
    chances = found.chances[:, None]
    rows = -len(found.amounts) % len(losses)
    terms = (found.links @ losses / chances, places - sense * found.amounts[:, None])
    read = np.asarray(_read(*(np.pad(array, ((0, rows), (0, 0))) for array in terms), needs))[: len(chances)]
    return found.by_node @ (chances * read) + _losses(found.ending, needs, origins[0], sense)


def _losses(ending: Ending, needs: ThresholdGrid, origin: float, sense: float) -> np.ndarray:
    laws = ending.laws if sense > 0 else ending.laws.negated()
    places = laws.for_each_law(needs.nodes + origin)
    centre = laws.median()
    below = laws.cdf(places)
    short = (places - centre[:, None]) * below - laws.integral(below, centre)
    return ending.weights @ (short + needs.tilt * (places - laws.mean()[:, None]))


@jit
def _read(losses: Array, places: Array, needs: ThresholdGrid) -> Array:
    """Each row at its own places. A loss rises with the need, so the cubic is kept between its neighbours."""
    value, low, high = _cubic(losses, places, needs)
    return jnp.clip(value, jnp.minimum(low, high), jnp.maximum(low, high))


@jit
def _cubic(losses: Array, places: Array, needs: ThresholdGrid) -> tuple[Array, Array, Array]:
    nodes = needs.nodes
    count = len(needs.nodes)
    inside = jnp.clip(places, nodes[0], nodes[-1])
    beyond = needs.tilt * (places - inside) + jnp.maximum(places - inside, 0)
    rank = (jnp.arcsinh(inside / needs.scale) / jnp.arcsinh(nodes[-1] / needs.scale) + 1) * (count - 1) / 2
    cell = jnp.clip(rank.astype(int), 0, count - 2)
    used = [jnp.clip(cell - 1, 0, count - 4) + offset for offset in range(4)]
    value: Array = 0.0
    for own in used:
        weight = 1.0
        for other in used:
            weight *= 1.0 if other is own else (inside - nodes[other]) / (nodes[own] - nodes[other])
        value += weight * jnp.take_along_axis(losses, own, -1)
    return value + beyond, *(jnp.take_along_axis(losses, cell + side, -1) + beyond for side in (0, 1))
