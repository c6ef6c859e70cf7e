"""Short paths from many states, each ending in a return so far, a discount and a new state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import SolverError
from sdeprob.pde.payouts import payout
from sdeprob.pde.time_steps import SHORT_PIECES
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid, piece_weights

_RETRIES = 2  # each with four times the steps: the drift may be stiff at far nodes alone


class Transitions(NamedTuple):
    """Axes `[state, path]`. The return is `gain + factor * G(end)`, with `G(end)` read at the path's `level`."""

    gain: np.ndarray
    factor: np.ndarray  # 0 once the path has ended
    ends: np.ndarray  # with the components on a first axis
    level: np.ndarray  # uniform, and the same from every state
    terminal: np.ndarray  # what a horizon at the end would pay

    @classmethod
    def joined(cls, parts: list["Transitions"]) -> "Transitions":
        """Of several groups of states. All take the levels of the first, which are independent of any path."""
        gain, factor, ends, levels, terminal = zip(*parts, strict=True)
        return cls(np.vstack(gain), np.vstack(factor), np.concatenate(ends, 1), levels[0], np.vstack(terminal))

    def block(self, paths: slice) -> "Transitions":
        return Transitions(*(array[..., paths] for array in self))

    def as_last(self, pays_terminal: bool) -> "Transitions":
        """With nothing to follow them."""
        gain = self.gain + self.factor * np.where(self.factor > 0, self.terminal, 0) if pays_terminal else self.gain
        if not np.isfinite(gain).all():
            raise SolverError(
                "terminal_reward is not finite where a path from the grid ended: check it, or raise steps."
            )
        return self._replace(gain=gain, factor=0 * self.factor)


def simulate_transitions(
    problem: FullProblem, states: np.ndarray, span: np.ndarray, paths: int, steps: int, key: Array
) -> Transitions:
    """From each state, over the two times of `span`. All states get the same Sobol points."""
    problem, simulated = problem.restarted(span[0]), range(paths if problem.is_random else 1)
    timeline = find_timeline(problem, span[1], states)

    def run(states: np.ndarray, steps: int, retries: int) -> list[np.ndarray]:
        grid = TimeGrid.over(timeline, round(steps * piece_weights(timeline, fewest=SHORT_PIECES).sum()))
        bridge = SobolBridge.on(grid, 0 if problem.noise is None else problem.noise.count, 0.5, scrambles=1)
        simulation = Simulation(problem, grid, NoiseSource(key, bridge), np.array([grid.pairs]))
        seen = simulate_all(simulation, states, simulated, Platen(), _observe)
        failed = ~np.isfinite(seen[0] + seen[1] + seen[2].sum(0)).all(-1)
        if failed.any():
            if not retries:
                raise _not_finite(problem, states[failed][0])
            for array, finer in zip(seen, run(states[failed], 4 * steps, retries - 1), strict=True):
                array[..., failed, :] = finer
        return seen

    gain, discount, ends, level, terminal, absorber = jax.tree.map(
        lambda array: np.broadcast_to(array, (*array.shape[:-1], paths)), run(states, steps, _RETRIES)
    )

    def drawn(payment: Payment) -> np.ndarray:
        law = payout(problem, payment, span[1], states[:1], draws=min(16 * paths, 2**17))
        return law.quantile(level[:1])

    for which, boundary in enumerate(problem.absorbers):
        if _is_shared_law(boundary.payment):
            gain = gain + (absorber == which) * discount * drawn(boundary.payment)
    if problem.terminal is not None and _is_shared_law(problem.terminal):
        terminal = np.broadcast_to(drawn(problem.terminal), gain.shape)
    return Transitions(gain, discount * (absorber < 0), ends, level[0], terminal)


def _is_shared_law(payment: Payment) -> bool:
    """One law for all paths can be read at their levels, which is far more even than drawing from it."""
    return payment.is_random and not payment.draw.reads("t", "x")


def _observe(problem: FullProblem, state: PathState) -> list[Array]:
    point = problem.floored(state.point(problem))
    key_data = jnp.stack(state.origin.key_data)
    gain = point.accrued
    for which, absorber in enumerate(problem.absorbers):
        if _is_shared_law(absorber.payment):
            gain -= (state.ending == which) * point.discount * absorber.payment.draw(point, key_data)
    terminal = jnp.zeros(()) if problem.terminal is None else problem.terminal.draw(point, key_data)
    return [gain, point.discount, point.x, state.origin.spare, terminal, state.ending]


def _not_finite(problem: FullProblem, state: np.ndarray) -> SolverError:
    where = ", ".join(f"{name}={value:.3g}" for name, value in zip(problem.layout.names, state, strict=True))
    return SolverError(
        f"Paths from {where}, which the grid needs, became NaN or infinite. If the drift is stiff, raise steps. "
        "If a coefficient takes the root of a component that cannot go below 0, declare that with nonnegative=."
    )
