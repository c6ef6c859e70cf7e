"""The paths that give only their return, which are most of a large run's.

They need no coarse path and no record for the errors. So a long run compiles code of its own for them, and computes
them in float32 if a trial shows that rounding does no harm.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.solution import Task
from sdeprob.laws.empirical import from_draws, paired_distance
from sdeprob.laws.quantiles import relative
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo.saved import observe

LONG_RUN = 1.0  # nominal seconds, from which code of its own is worth compiling

_ROUNDING_SHARE = 0.05  # of the tolerance, within which the error of float32 must lie for it to be chosen
_TRIAL_DRAWS = 2**12  # that are computed in both precisions, over all starts
_FEWEST_TRIAL_PATHS = 256  # from each start
_LEAST_GAIN = 4  # a trial is made only if this many times its paths are still to come
_SIDE_OFFSET_ROUNDINGS = 8  # of float32, by which a coefficient is read to one side of a switch


class ReturnSampler(NamedTuple):
    """Simulates fine paths for their returns alone.

    Attributes:
        is_specialised: Whether it has compiled code of its own, which computes nothing else.
        rounding: If it computes in float32, the error that this causes at each start.
        in_float64: If float32 was chosen and not asked for, the sampler that takes over when that overflows.
    """

    simulation: Simulation
    scheme: Scheme
    is_specialised: bool = False
    rounding: Float[Array, " start"] | None = None
    in_float64: "ReturnSampler | None" = None

    @classmethod
    def chosen(
        cls,
        task: Task,
        simulation: Simulation,
        scheme: Scheme,
        known: Float[Array, "start path"],
        paths: int,
        seconds: float,
        precision: str | None,
    ) -> "ReturnSampler":
        """Returns the cheapest sampler that is accurate enough, or one of the `precision` that the user asked for.

        Args:
            known: The returns of the first paths, in float64. Some are simulated again to measure the rounding.
            paths: How many more paths are wanted from each start.
            seconds: The nominal time of those in float64.
        """
        general = cls(simulation, scheme)
        in_float64 = general._specialised() if seconds > LONG_RUN else general
        # Only the task of `evaluate_returns` can be traced again in float32. Any other, such as that of a user's solver
        # which calls `MonteCarlo.run`, has no `in_float32`, and stays in float64 whatever `precision` is.
        if task.in_float32 is None or precision == "float64":
            return in_float64

        trial_paths = min(max(_TRIAL_DRAWS // len(task.starts), _FEWEST_TRIAL_PATHS), known.shape[-1])
        exact = known[:, :trial_paths]
        is_asked_for = precision == "float32"
        if not is_asked_for:
            is_worth_a_trial = in_float64.is_specialised and paths >= _LEAST_GAIN * trial_paths
            if not is_worth_a_trial or _has_ties(exact):  # rounding would move an atom, or split it
                return in_float64

        in_float32 = general._specialised()._in_float32(task.in_float32())
        rounding = _rounding_error(exact, in_float32.returns(task.starts, range(trial_paths)))
        # The user's choice stands however large the rounding is, and has no fallback. The rounding counts as error.
        if is_asked_for:
            return in_float32._replace(rounding=rounding)
        if rounding.max() < _ROUNDING_SHARE * task.tol:
            return in_float32._replace(rounding=rounding, in_float64=in_float64)
        return in_float64

    def returns(
        self, starts: Float[Array, "start d"], paths: range, report: Callable[[int], object] = bool
    ) -> Float[np.ndarray, "start path"]:
        """Returns the returns of the paths with these numbers, as float64. `report` is told of paths as they finish."""
        draws = np.asarray(self.raw_returns(starts, paths, report), float)
        if self.in_float64 is None or np.isfinite(draws).all():
            return draws
        # Float32 may have overflowed, so the paths are drawn again. Their progress has been reported already.
        return self.in_float64.returns(starts, paths)

    def raw_returns(
        self,
        starts: Float[Array, "start d"],
        paths: range,
        report: Callable[[int], object] = bool,
        *,
        alone: bool = False,
        stays_on_device: bool = False,
    ) -> Float[Array, "start path"]:
        """Returns the paths' returns in its own precision, even if they overflow. The options are `simulate_all`'s."""
        simulate = partial(
            simulate_all,
            self.simulation.at_level(0),
            starts,
            paths,
            self.scheme,
            report=report,
            alone=alone,
            stays_on_device=stays_on_device,
        )
        if self.is_specialised:
            return simulate(_observe_return)
        return simulate(observe, lambda saved: saved.last.value)  # which shares its code with the rest of the run

    def _specialised(self) -> "ReturnSampler":
        """Returns a sampler of the same paths, with no empty Sobol blocks and only the last save time."""
        noise = self.simulation.noise
        bridge = None if noise.bridge is None else noise.bridge.trimmed()
        simulation = self.simulation._replace(
            noise=noise._replace(bridge=bridge), save_pairs=self.simulation.save_pairs[-1:]
        )
        return ReturnSampler(simulation, self.scheme, is_specialised=True)

    def _in_float32(self, problem: FullProblem) -> "ReturnSampler":
        """Returns the sampler of this problem, which is its own problem traced in float32."""
        grid = self.simulation.grid
        breakpoints = grid.breakpoints
        if breakpoints is not None:  # a coefficient must still be read on its own side of a switch
            least_offset = _SIDE_OFFSET_ROUNDINGS * np.finfo(np.float32).eps * np.abs(breakpoints.times).max()
            side_offset = np.maximum(breakpoints.side_offset, least_offset)
            grid = grid._replace(breakpoints=breakpoints._replace(side_offset=side_offset))
        return self._replace(simulation=self.simulation._replace(problem=problem, grid=grid))


def _has_ties(draws: Float[Array, "start path"]) -> bool:
    """Returns whether any two draws from one start are equal."""
    return bool((np.diff(np.sort(draws)) == 0).any())


def _rounding_error(exact: Float[Array, "start path"], rounded: Float[Array, "start path"]) -> Float[Array, " start"]:
    """Returns the relative distance between the laws of the same paths in two precisions. An overflow is infinite."""
    with np.errstate(all="ignore"):
        error = relative(paired_distance(exact, rounded), from_draws(exact).scale())
    return np.where(np.isfinite(exact + rounded).all(-1), error, np.inf)


def _observe_return(problem: FullProblem, state: PathState) -> Float[Array, ""]:
    """Returns a path's return alone, so that the rest of `observe` is never compiled."""
    return observe(problem, state).value
