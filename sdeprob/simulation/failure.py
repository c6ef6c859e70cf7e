"""Finding out why a path became NaN or infinite."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob.errors import SolverError, UndefinedCoefficientError
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState

_SAVES = 256  # times at which a path is saved in each replay
_EXPLOSION = 30  # the factor over 1 plus its first size, past which a state is said to explode
_MOST_NAMED = 6  # components of the state, whose values a message gives


class _History(NamedTuple):
    """One path, as it was saved after some numbers of pairs of steps."""

    pairs: Int[np.ndarray, " save"]
    times: Float[np.ndarray, " save"]
    states: Float[np.ndarray, "save d"]
    accrued: Float[np.ndarray, " save"]

    @property
    def is_finite(self) -> Bool[np.ndarray, " save"]:
        return np.isfinite(self.states).all(1) & np.isfinite(self.accrued)

    def continued_by(self, later: "_History") -> "_History":
        """Returns this history up to where the later one begins, and from there on the later one."""
        is_earlier = self.pairs < later.pairs[0]
        return _History(*(np.concatenate([old[is_earlier], new]) for old, new in zip(self, later, strict=True)))


def explain_failure(
    simulation: Simulation,
    starts: Float[np.ndarray, "start d"],
    paths: int,
    scheme: Scheme,
    is_finite: Bool[np.ndarray, "start path"],
) -> SolverError:
    """Replays the first path that failed, and returns an error to raise, which says what happened to it.

    The run must have had the paths `range(paths)` from each start, with shared noise, so that a path's column in
    `is_finite` is its number. The diagnosis is a guess from the saved states, and affects only the message. The
    first of these cases that holds decides it:

    1. The state and the return stay finite, so the fault is in what is observed of the path.
    2. The state becomes infinite, or grows by `_EXPLOSION` before it fails.
    3. Only the return fails, which points to a reward, the discount or a rate of jumps.
    4. The state becomes NaN at an ordinary size, which points to a coefficient that is read outside its domain.
    """
    start, path = divmod(int(np.argmin(is_finite)), paths)
    problem = simulation.problem
    history = _replayed(simulation, starts[start], path, scheme)
    opening = f"{100 * (1 - is_finite.mean()):.3g}% of paths became NaN or infinite, and none may be dropped. "
    if history.is_finite.all():
        return SolverError(opening + "The path itself is finite: check terminal_reward, and reward at the start.")

    failed = int(np.argmin(history.is_finite))
    # The path's own time is earlier than the grid's if it has ended, and may itself be NaN.
    time_on_grid = problem.t0 + simulation.grid.elapsed(2 * history.pairs[failed])
    when = f"near t = {np.fmin.reduce([history.times[failed], time_on_grid]):.3g}"
    sizes = np.abs(history.states[: failed + 1]).max(1)
    if np.isinf(sizes).any() or np.nanmax(sizes) > _EXPLOSION * (1 + sizes[0]):
        return SolverError(
            f"{opening}The state explodes {when}. If the model does so, end it earlier with a horizon or an Absorb. "
            "If its drift is stiff, raise the steps or the budget."
        )

    last_state = history.states[max(failed - 1, 0)]
    components = zip(problem.layout.names[:_MOST_NAMED], last_state, strict=False)
    where = ", ".join(f"{name}={value:.3g}" for name, value in components)
    is_state_finite = np.isfinite(history.states[failed]).all()
    # The engine itself makes the return NaN for a negative rate of jumps, and past `MOST_INTERRUPTIONS` in one pair.
    if is_state_finite and problem.jumps:
        return SolverError(
            f"{opening}A reward is not finite {when}, close to {where}; or a rate of jumps is negative there, or too "
            "high to follow. Many small jumps are better declared as diffusion."
        )
    if is_state_finite:
        culprit = "A reward or the discount"
    elif any(dated.update for dated in problem.dated):
        culprit = "An update, the drift or the diffusion"
    else:
        culprit = "The drift or the diffusion"
    return UndefinedCoefficientError(
        f"{opening}{culprit} is not finite {when}, close to {where}. If it takes the root or logarithm of a "
        "component that cannot go below 0, declare that with nonnegative=."
    )


def _replayed(simulation: Simulation, start: Float[np.ndarray, " d"], path: int, scheme: Scheme) -> _History:
    """Returns the history of one path, whose saves crowd together where it fails.

    An unstable step can take the state from its usual size to NaN between two saves, and would then go unnoticed. So
    the stretch in which the path fails is replayed with closer saves, until there is one after every pair of steps.
    """
    history = None
    first = 0
    last = int(simulation.save_pairs[-1])
    while True:
        # Every replay has equally many saves, so all share their compiled code. In a short stretch some saves repeat.
        pairs = np.rint(np.linspace(first, last, _SAVES)).astype(int)
        replay = simulation._replace(save_pairs=pairs)
        observed = simulate_all(
            replay, start[None], range(path, path + 1), scheme, _observe, lambda saved: saved.always, alone=True
        )
        stretch = _History(pairs, *(array[..., 0, 0] for array in observed))
        history = stretch if history is None else history.continued_by(stretch)
        failed = int(np.argmin(stretch.is_finite))  # which is also 0 if the path never fails
        if failed == 0 or last - first < _SAVES:
            return history
        first = pairs[failed - 1]
        last = pairs[failed]


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, Array, Array]:
    return problem.t0 + state.elapsed, state.x, state.accrued
