"""Two ways to value a bumped model: on paths with common random numbers, and on a grid.

A valuation is an array, with entries for its replicates and its coarser levels. Its errors are read from that array, so
they can be read from any linear combination of valuations too.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.solution import UNSEEN, Errors, ErrorSource, Task
from sdeprob.analysis.sensitivities.inputs import Setting, are_equal
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import equal_atoms
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_order_two
from sdeprob.simulation.runs import simulate_levels
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator, MeanTable, extrapolated
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.planning import Sizes, plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.monte_carlo.sizing import even

REPLICATES = 16  # scrambles; three standard errors of so many cover 99%
_BLOCK = 2**20  # paths that are held at a time
_SLOWEST_FADING = 0.9
_BIAS_SHARE = 0.3  # of the bound, above which a bias is mended before paths are added
_MOST_CUT = 1e-3  # of the return's scale, that a grid's edges may cause


class Valuation(Protocol):
    name: str
    is_noisy: bool

    def first(self) -> Any:
        """A solver with its sizes."""

    def seconds(self, solver: Any) -> float:
        """For one setting."""

    def values(self, settings: list[Setting], solver: Any) -> np.ndarray:
        """One valuation for each. It has a NaN if the setting could not be valued."""

    def read(self, valuation: np.ndarray) -> tuple[float, Errors]:
        """The value, and the error bar by source."""

    def finer(self, solver: Any, excess: Mapping[ErrorSource, float], damping: float) -> Any:
        """For errors that are so many times their bound. A `damping` below 1 takes a part of that step."""


class OnPaths:
    """A valuation has axes `[level, 1 + replicate]`. The levels are fine paths, coarse ones, and two earlier cuts."""

    name = "coupled differences"
    is_noisy = True

    def __init__(self, task: Task, solver: MonteCarlo):
        self.task = task
        self._first = solver
        self._known: dict[tuple[int, bytes, MonteCarlo], tuple[Setting, np.ndarray]] = {}

    def first(self) -> MonteCarlo:
        return dataclasses.replace(self._first, paths=1024 * REPLICATES if self.task.problem.is_random else REPLICATES)

    def seconds(self, solver: MonteCarlo) -> float:
        return PathEstimator(solver, self.task).seconds(solver)

    def simulation(self, setting: Setting, solver: MonteCarlo) -> Simulation:
        task = self.task._replace(problem=setting.problem, starts=setting.start[None])
        simulation = plan_simulation(task, Sizes.of(solver)).simulation
        bridge = simulation.noise.bridge and simulation.noise.bridge._replace(scrambles=np.uint32(REPLICATES))
        return simulation._replace(noise=simulation.noise._replace(bridge=bridge))

    def values(self, settings: list[Setting], solver: MonteCarlo) -> np.ndarray:
        return np.array([self._valuation(setting, solver) for setting in settings])

    def read(self, valuation: np.ndarray) -> tuple[float, Errors]:
        def standard_error(row: np.ndarray) -> float:
            return row[1:].std(ddof=1) / math.sqrt(REPLICATES)

        (fine, coarse, middle, early) = valuation
        share = 0.5 if has_order_two(self.task.problem) else 1.0
        fading = min(divide(abs(fine - middle)[0], abs(middle - early)[0], 1.0), _SLOWEST_FADING)
        errors = {SAMPLING: 3 * standard_error(fine)}
        for source, change in (
            (TIME_STEP, share * (coarse - fine)),
            (HORIZON_CUT, (fine - middle) * fading / (1 - fading)),
        ):
            by_chance = min(abs(change[0]), 2 * standard_error(change))  # which more paths mend
            errors[source], errors[SAMPLING] = abs(change[0]) - by_chance, errors[SAMPLING] + by_chance
        return fine[0], errors

    def finer(self, solver: MonteCarlo, excess: Mapping[ErrorSource, float], damping: float) -> MonteCarlo:
        excess = {**excess, SAMPLING: excess[SAMPLING] + excess[UNSEEN], UNSEEN: 0.0}
        (paths, steps, until, _) = Sizes.of(solver)
        least = max(_BIAS_SHARE, excess[SAMPLING] / 8)
        if excess[HORIZON_CUT] > least:
            until = float(f"{1.5 * until:.3g}")
            steps = 1.3 * steps
        if excess[TIME_STEP] > least:
            steps *= np.clip(math.sqrt(1.5 * excess[TIME_STEP] / least), 1.5, 4) ** damping
        room = 1 - min(sum(excess.values()) - excess[SAMPLING], 0.4)
        if excess[SAMPLING] > room or steps == solver.steps:
            factor = np.clip((1.1 * excess[SAMPLING] / room) ** 1.7, 2, 16 if steps == solver.steps else 4)
            paths *= 2 ** round(damping * math.log2(factor) + 0.25) if self.task.problem.is_random else 1
        return dataclasses.replace(solver, paths=paths, steps=even(steps), until=until)

    def _valuation(self, setting: Setting, solver: MonteCarlo) -> np.ndarray:
        key = (id(setting.problem), setting.start.tobytes(), solver)
        if key not in self._known:
            simulation = self.simulation(setting, solver)
            paths = solver.paths or 0
            blocks = [range(begin, min(begin + _BLOCK, paths)) for begin in range(0, paths, _BLOCK)]
            found = [self._of_a_block(simulation, setting.start, block, solver) for block in blocks]
            self._known[key] = setting, np.mean(found, 0)  # the setting is kept so that its `id` stays its own
        return self._known[key][1]

    def _of_a_block(self, simulation: Simulation, start: np.ndarray, block: range, solver: MonteCarlo) -> np.ndarray:
        draws = simulate_levels(simulation, start[None], block, solver._scheme, observe, lambda saved: saved.value)[
            :, :, 0
        ]
        if not np.isfinite(draws).all():
            return np.full((4, 1 + REPLICATES), np.nan)
        levels = [self._statistics(one) for one in (*draws[-1], *draws[-2::-1, 0])]
        return np.array(levels + levels[:1] * (4 - len(levels)))

    def _statistics(self, draws: np.ndarray) -> np.ndarray:
        target: Any = self.task.target
        if (terms := target._terms(draws)) is not None:
            each = terms.reshape(-1, REPLICATES).mean(0)
            return np.r_[each.mean(), each]
        whole = draws[None]
        dealt = draws.reshape(-1, REPLICATES).T
        return np.concatenate([target._of(equal_atoms(np.sort(part))) for part in (whole, dealt)])


class OnAGrid:
    """For the mean. A valuation has an entry for each level. Settings share one mesh unless they move its features."""

    name = "differences on a grid"
    is_noisy = False

    def __init__(self, estimator: MeanEstimator):
        self._estimator = estimator
        self.task = estimator.task
        self._by_starts: dict[bytes, MeanEstimator] = {self.task.starts.tobytes(): estimator}

    def first(self) -> HJB:
        return self._estimator.first(math.inf)

    def seconds(self, solver: HJB) -> float:
        return self._estimator.seconds_of_means(solver)

    def values(self, settings: list[Setting], solver: HJB) -> np.ndarray:
        base = self.task.problem
        starts = np.array([setting.start for setting in settings])
        if all(setting.problem is base for setting in settings):
            return self._at(self._covering(starts), base, starts, solver).T
        is_shared = not np.ptp(starts, axis=0).any() and all(
            _fits_the_mesh(setting.problem, base, starts[:1]) for setting in settings
        )
        return np.array(
            [
                self._at(
                    self._estimator
                    if is_shared
                    else MeanEstimator(HJB(), self.task._replace(problem=problem, starts=start[None])),
                    problem,
                    start[None],
                    solver,
                )[:, 0]
                for problem, start in settings
            ]
        )

    def read(self, valuation: np.ndarray) -> tuple[float, Errors]:
        value, errors = extrapolated(valuation)
        return float(value), errors

    def finer(self, solver: HJB, excess: Mapping[ErrorSource, float], damping: float) -> HJB:
        shares = {source: one / _BIAS_SHARE for source, one in excess.items()}
        return self._estimator.with_less_error(solver, shares, damping)

    def _covering(self, starts: np.ndarray) -> MeanEstimator:
        return self._by_starts.setdefault(starts.tobytes(), MeanEstimator(HJB(), self.task._replace(starts=starts)))

    def _at(self, estimator: MeanEstimator, problem: FullProblem, starts: np.ndarray, solver: HJB) -> np.ndarray:
        grids, shared = estimator.grids(solver)
        if (plan := estimator.whole.plan) and shared[REGION] > _MOST_CUT * plan.pilot.scales.min():
            raise SolverError(REGION.advice)
        for source in shared.keys() - {REGION}:
            raise SolverError(source.advice)
        return np.array([MeanTable.on(problem, grid).at(starts, float(problem.t0)) for grid in grids])


def _fits_the_mesh(problem: FullProblem, base: FullProblem, starts: np.ndarray) -> bool:
    """Whether its walls, its jumps in the state and its times are those of the base."""

    def features(one: FullProblem) -> Any:
        walls = [absorber.excess for absorber in one.absorbers], one.levels, one.tracks, [at.update for at in one.dated]
        rough = [
            part
            for part in coefficients_in((one.declared_drift, one.noise, one.reward, one.discount_rate))
            if part.may_jump
        ]
        return walls, rough, one.t0, likely_timeline(one, starts).times[:-1]

    return are_equal(features(problem), features(base))
