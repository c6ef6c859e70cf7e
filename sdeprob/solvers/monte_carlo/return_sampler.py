"""The bulk of the paths, which give a return alone: no coarse path, and the cheapest precision that will do."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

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
_ROUNDING_SHARE = 0.05  # of the tolerance, within which float32 is chosen
_COMPARED = 2**12  # paths in both precisions, over all starts
_LEAST_GAIN = 4  # times as many must follow them


class ReturnSampler(NamedTuple):
    simulation: Simulation
    scheme: Scheme
    is_lean: bool = False  # whether it has compiled code of its own, which computes nothing else
    rounding: np.ndarray | None = None  # for each start: the error of float32, if that is its precision
    in_float64: "ReturnSampler | None" = None  # where float32 was not asked for: what takes over if it overflows

    @classmethod
    def chosen(
        cls,
        task: Task,
        simulation: Simulation,
        scheme: Scheme,
        known: np.ndarray,
        paths: int,
        seconds: float,
        precision: str | None,
    ) -> "ReturnSampler":
        """For so many more paths from each start, which take about so many seconds in float64.

        `known` are the returns of the first paths, in float64. Some are simulated again to measure the rounding.
        """
        plain = cls(simulation, scheme)
        wide = plain._lean() if seconds > LONG_RUN else plain
        count = min(max(_COMPARED // len(task.starts), 256), known.shape[-1])
        is_worth_a_trial = wide.is_lean and paths >= _LEAST_GAIN * count
        if task.in_float32 is None or precision == "float64" or not (precision or is_worth_a_trial):
            return wide
        exact = known[:, :count]
        if not precision and (np.diff(np.sort(exact)) == 0).any():  # rounding would move an atom, or split it
            return wide
        narrow = plain._lean()._in(task.in_float32())
        rounded = narrow.returns(task.starts, range(count))
        with np.errstate(all="ignore"):
            error = relative(paired_distance(exact, rounded), from_draws(exact).scale())
        error = np.where(np.isfinite(exact + rounded).all(-1), error, np.inf)
        narrow = narrow._replace(rounding=error, in_float64=None if precision else wide)
        return narrow if precision or error.max() < _ROUNDING_SHARE * task.tol else wide

    def returns(self, starts: np.ndarray, paths: range, done: Callable[[int], object] = bool) -> np.ndarray:
        """Returns the draws with axes `[start, path]`, in float64."""
        draws = np.asarray(self.raw_returns(starts, paths, done), float)
        if self.in_float64 is None or np.isfinite(draws).all():
            return draws
        return self.in_float64.returns(starts, paths)

    def raw_returns(
        self,
        starts: np.ndarray,
        paths: range,
        done: Callable[[int], object] = bool,
        *,
        alone: bool = False,
        stays_on_device: bool = False,
    ) -> Array:
        """Returns them in the precision in which they were computed. The options are those of `simulate_all`."""
        simulation = self.simulation.at_level(0)
        run = partial(
            simulate_all,
            simulation,
            starts,
            paths,
            self.scheme,
            report=done,
            alone=alone,
            stays_on_device=stays_on_device,
        )
        return run(_return) if self.is_lean else run(observe, lambda saved: saved.last.value)

    def _lean(self) -> "ReturnSampler":
        simulation = self.simulation
        noise = self.simulation.noise
        noise = noise._replace(bridge=noise.bridge and noise.bridge.trimmed(), stress=None)
        return ReturnSampler(simulation._replace(noise=noise, save_pairs=simulation.save_pairs[-1:]), self.scheme, True)

    def _in(self, problem: FullProblem) -> "ReturnSampler":
        grid = self.simulation.grid
        if (table := grid.breakpoints) is not None:  # a coefficient must still be read on its own side of a switch
            side_offset = np.maximum(table.side_offset, 8 * np.finfo(np.float32).eps * abs(table.times).max())
            grid = grid._replace(breakpoints=table._replace(side_offset=side_offset))
        return self._replace(simulation=self.simulation._replace(problem=problem, grid=grid))


def _return(problem: FullProblem, state: PathState) -> Array:
    return observe(problem, state).value
