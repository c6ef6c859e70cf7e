"""Short paths from many states, each of which ends with a return so far, a discount factor and a new state.

The solvers that back up along simulated paths use them in place of a chain's generator: see
`solvers/bellman/transitions/`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.errors import SolverError
from sdeprob.pde.payouts import MOST_DRAWS, payout
from sdeprob.pde.time_steps import SHORT_PIECES
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid, piece_weights

_RETRIES = 2  # for the states whose paths were not finite, since the drift may be stiff at far nodes alone
_RETRY_FACTOR = 4  # each retry has this many times the steps of the try before
_DRAWS_PER_PATH = 16  # from which the law of a payment is made, if all the paths share that law


class Transitions(NamedTuple):
    """Some paths from each of some states.

    A path's return is `gain + factor * G(end)`, where `G(end)` is the quantile, at the path's `level`, of the return
    from the state in which the path ends.

    Attributes:
        gain: The discounted sum of what the path has been paid.
        factor: Its discount factor, or 0 if it has been absorbed.
        ends: The state in which it ends.
        level: A uniform number, which is the same from every state.
        terminal: What a horizon at the end of the path would pay.
        ending: The index of the absorber that ended it, or a negative number.
        elapsed: The time for which it lasted.
    """

    gain: Float[np.ndarray, "state path"]
    factor: Float[np.ndarray, "state path"]
    ends: Float[np.ndarray, "d state path"]
    level: Float[np.ndarray, " path"]
    terminal: Float[np.ndarray, "state path"]
    ending: Int[np.ndarray, "state path"]
    elapsed: Float[np.ndarray, "state path"]

    @classmethod
    def joined(cls, parts: list["Transitions"]) -> "Transitions":
        """Joins those of several groups of states. All take the first group's levels, which no path depends on."""
        gain, factor, ends, levels, *others = zip(*parts, strict=True)
        return cls(np.vstack(gain), np.vstack(factor), np.concatenate(ends, 1), levels[0], *map(np.vstack, others))

    def with_paths_of(self, other: "Transitions") -> "Transitions":
        """Returns its own paths and then the other's, which are from the same states."""
        return Transitions(*(np.concatenate(pair, -1) for pair in zip(self, other, strict=True)))

    def block(self, paths: slice) -> "Transitions":
        """Returns these of the paths, from every state."""
        return Transitions(*(array[..., paths] for array in self))

    def as_last(self, pays_terminal: bool) -> "Transitions":
        """Returns the transitions with no return after them, other than the terminal reward if `pays_terminal`."""
        gain = self.gain
        if pays_terminal:
            # The terminal reward need not be finite where a path was absorbed, and 0 times that would be NaN.
            gain = gain + self.factor * np.where(self.factor > 0, self.terminal, 0)
        if not np.isfinite(gain).all():
            raise SolverError(
                "terminal_reward is not finite where a path from the grid ended: check it, or raise steps."
            )
        return self._replace(gain=gain, factor=0 * self.factor)


def simulate_transitions(
    problem: FullProblem,
    states: Float[np.ndarray, "state d"],
    span: Float[np.ndarray, " 2"],
    paths: int,
    steps: int,
    key: Array,
    *,
    shares_noise: bool = True,
) -> Transitions:
    """Simulates paths from each state, from the time `span[0]` to `span[1]`.

    All states get the same Sobol points if they share noise. Otherwise each gets the next run of them, and `level` is
    the first state's.

    `steps` is about the number of time steps. Short pieces of the timeline add to it, and a state whose paths
    are not finite is tried again with more.
    """
    problem = problem.restarted(span[0])
    timeline = find_timeline(problem, span[1], states)
    # With nothing random all paths are the same, so one is simulated and then repeated.
    distinct_paths = paths if problem.is_random else 1
    observed = _simulate_until_finite(problem, timeline, states, distinct_paths, steps, key, _RETRIES, shares_noise)
    gain, discount, ends, level, terminal, absorbed_by, elapsed = (
        np.broadcast_to(array, (*array.shape[:-1], paths)) for array in observed
    )

    def at_the_paths_levels(payment: Payment) -> Array:
        # The law depends on neither the time nor the state, so one serves for all.
        law = payout(problem, payment, span[1], states[:1], draws=min(_DRAWS_PER_PATH * paths, MOST_DRAWS))
        # A path that is paid this has no later return, so its level is free to choose the payment.
        return law.quantile(level.reshape(1, -1)).reshape(level.shape)

    # `_observe` took the path's own draw of such a payment out of the gain. The axes are `(state, path)`,
    # `absorbed_by` is negative for a path that goes on, and an absorbed path's `discount` is that at its ending.
    for index, absorber in enumerate(problem.absorbers):
        if _has_shared_law(absorber.payment):
            gain = gain + (absorbed_by == index) * discount * at_the_paths_levels(absorber.payment)
    if problem.terminal is not None and _has_shared_law(problem.terminal):
        terminal = np.asarray(at_the_paths_levels(problem.terminal))
    return Transitions(gain, discount * (absorbed_by < 0), ends, level[0], terminal, absorbed_by, elapsed)


def _simulate_until_finite(
    problem: FullProblem,
    timeline: Timeline,
    states: Float[np.ndarray, "state d"],
    paths: int,
    steps: int,
    key: Array,
    retries: int,
    shares_noise: bool,
) -> list[np.ndarray]:
    """Returns the arrays of `_observe`, with last axes `[state, path]`.

    The states from which some path is not finite are simulated again with more steps, up to `retries` times.
    """
    grid = TimeGrid.over(timeline, round(steps * piece_weights(timeline, fewest=SHORT_PIECES).sum()))
    bridge = SobolBridge.on(grid, problem.motions, 0.5, scrambles=1)
    simulation = Simulation(problem, grid, NoiseSource(key, bridge), np.array([grid.pairs]))
    observed = simulate_all(simulation, states, range(paths), Platen(), _observe, shares_noise=shares_noise)

    gain, discount, ends, *_ = observed
    has_failed = ~np.isfinite(gain + discount + ends.sum(0)).all(-1)
    if has_failed.any():
        if not retries:
            raise _not_finite(problem, states[has_failed][0])
        more_steps = _RETRY_FACTOR * steps
        retried = _simulate_until_finite(
            problem, timeline, states[has_failed], paths, more_steps, key, retries - 1, shares_noise
        )
        for array, replacement in zip(observed, retried, strict=True):
            array[..., has_failed, :] = replacement
    return observed


def _has_shared_law(payment: Payment) -> bool:
    """Returns whether a payment is random, with one law for all paths.

    Such a law is read at the paths' levels, which covers it far more evenly than drawing from it does.
    """
    return payment.is_random and not payment.draw.reads("t", "x")


def _observe(problem: FullProblem, state: PathState) -> list[ArrayLike]:
    """Returns a path's gain, discount factor, state, level, terminal reward, absorber and length, at its end.

    The gain leaves out a payment that has a shared law, which `simulate_transitions` adds afterwards.
    """
    point = problem.floored(state.point(problem))
    key_data = jnp.stack(state.origin.key_data)
    gain = point.accrued
    for index, absorber in enumerate(problem.absorbers):
        if _has_shared_law(absorber.payment):
            own_draw = state.origin.final_payment(absorber.payment.draw, point)
            gain -= (state.ending == index) * point.discount * own_draw
    terminal = jnp.zeros(()) if problem.terminal is None else problem.terminal.draw(point, key_data)
    return [gain, point.discount, point.x, state.origin.spare, terminal, state.ending, state.elapsed]


def _not_finite(problem: FullProblem, state: Float[np.ndarray, " d"]) -> SolverError:
    """Returns the error to raise if the paths from this state are not finite."""
    where = ", ".join(f"{name}={value:.3g}" for name, value in zip(problem.layout.names, state, strict=True))
    return SolverError(
        f"Paths from {where}, which the grid needs, became NaN or infinite. If the drift is stiff, raise steps. "
        "If a coefficient takes the root of a component that cannot go below 0, declare that with nonnegative=."
    )
