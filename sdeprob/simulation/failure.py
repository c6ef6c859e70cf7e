"""Finding out why a path became NaN or infinite."""

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import SolverError, UndefinedCoefficientError
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState

_LOOKS = 256


def explain_failure(
    simulation: Simulation, starts: np.ndarray, paths: int, scheme: Scheme, is_finite: np.ndarray
) -> SolverError:
    """Replay the first failed path, and say what happened to it, in an error to raise."""
    start, path = divmod(int(np.argmin(is_finite)), paths)
    problem = simulation.problem
    saves, times, states, accrued = _replayed(simulation, starts[start], path, scheme)
    opening = f"{100 * (1 - is_finite.mean()):.3g}% of paths became NaN or infinite, and none may be dropped. "

    is_sound = np.isfinite(states).all(1) & np.isfinite(accrued)
    if is_sound.all():
        return SolverError(opening + "The path itself is finite: check terminal_reward, and reward at the start.")
    failed = int(np.argmin(is_sound))
    last = states[max(failed - 1, 0)]
    when = f"near t = {np.fmin.reduce([times[failed], problem.t0 + simulation.grid.elapsed(2 * saves[failed])]):.3g}"
    sizes = np.abs(states[: failed + 1]).max(1)
    if np.isinf(sizes).any() or np.nanmax(sizes) > 30 * (1 + sizes[0]):
        return SolverError(
            f"{opening}The state explodes {when}. If the model does so, end it earlier with a horizon or an Absorb. "
            "If its drift is stiff, raise the steps or the budget."
        )
    where = ", ".join(f"{name}={value:.3g}" for name, value in zip(problem.layout.names[:6], last, strict=False))
    has_update = any(dated.update for dated in problem.dated)
    culprit = "An update, the drift or the diffusion" if has_update else "The drift or the diffusion"
    culprit = "A reward or the discount" if np.isfinite(states[failed]).all() else culprit
    if problem.jumps and np.isfinite(states[failed]).all():
        return SolverError(
            f"{opening}A reward is not finite {when}, close to {where}; or a rate of jumps is negative there, or too "
            "high to follow. Many small jumps are better declared as diffusion."
        )
    return UndefinedCoefficientError(
        f"{opening}{culprit} is not finite {when}, close to {where}. If it takes the root or logarithm of a "
        "component that cannot go below 0, declare that with nonnegative=."
    )


def _replayed(simulation: Simulation, start: np.ndarray, path: int, scheme: Scheme) -> list[np.ndarray]:
    """Returns counts of pairs, and the path's time, state and return after each. They crowd where it fails.

    An unstable step can take the state from its usual size to NaN between two looks, and would then go unnoticed.
    """
    found: list[np.ndarray] = []
    first = 0
    last = int(simulation.save_pairs[-1])
    while True:
        saves = np.rint(np.linspace(first, last, _LOOKS)).astype(int)
        replay = simulation._replace(save_pairs=saves)
        saved = simulate_all(
            replay, start[None], range(path, path + 1), scheme, _observe, lambda saved: saved.always, alone=True
        )
        looks = [saves, *(array[..., 0, 0] for array in saved)]
        found = (
            [np.concatenate([earlier[found[0] < first], later]) for earlier, later in zip(found, looks, strict=True)]
            if found
            else looks
        )
        failed = int(np.argmin(np.isfinite(looks[2]).all(1) & np.isfinite(looks[3])))
        if failed == 0 or last - first < _LOOKS:
            return found
        first, last = saves[failed - 1 : failed + 1]


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, Array, Array]:
    return problem.t0 + state.elapsed, state.x, state.accrued
