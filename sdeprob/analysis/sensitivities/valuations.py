"""Two ways to value a bumped model: on paths with common random numbers, and on a grid.

A valuation is an array, with entries for its replicates and its coarser levels. Its errors are read from that array, so
they can be read from any linear combination of valuations too.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob.accuracy.error_rules import bias_and_chance, geometric_tail, richardson_factor
from sdeprob.accuracy.growth import grown_sizes
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import UNSEEN, Errors, ErrorSource, Task
from sdeprob.analysis.sensitivities.inputs import Setting, are_equal
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import equal_atoms
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_order_two
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator, MeanTable, extrapolated
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe

REPLICATES = 16  # scrambles; three standard errors of so many cover 99%
_BLOCK = 2**20  # paths that are held at a time
_SLOWEST_FADING = 0.9
_BIAS_SHARE = 0.3  # of the bound, above which a bias is mended before paths are added
_LEAST_EXCESS = 1.01  # which asks for the least growth
_MOST_CUT = 1e-3  # of the return's scale, that a grid's edges may cause


class OnPaths:
    """A valuation has axes `[level, 1 + replicate]`. The levels are fine paths, coarse ones, and two earlier cuts."""

    name = "coupled differences"
    is_noisy = True

    def __init__(self, task: Task, pilot: Sizes):
        self.task = task
        self.first = pilot.replace(paths=1024 * REPLICATES if task.problem.is_random else REPLICATES)
        self._estimator = MonteCarlo().path_estimator(task)
        self._known: dict[tuple[int, bytes, Sizes], tuple[Setting, np.ndarray]] = {}

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time for one setting."""
        return self._estimator.seconds_afresh(sizes)

    def simulation(self, setting: Setting, sizes: Sizes) -> Simulation:
        task = self.task._replace(problem=setting.problem, starts=setting.start[None])
        simulation = plan_simulation(task, sizes).simulation
        bridge = simulation.noise.bridge and simulation.noise.bridge._replace(scrambles=np.uint32(REPLICATES))
        return simulation._replace(noise=simulation.noise._replace(bridge=bridge))

    def values(self, settings: list[Setting], sizes: Sizes) -> np.ndarray:
        return np.array([self._valuation(setting, sizes) for setting in settings])

    def read(self, valuation: np.ndarray) -> tuple[float, Errors]:
        def standard_error(row: np.ndarray) -> float:
            return row[1:].std(ddof=1) / math.sqrt(REPLICATES)

        fine, coarse, middle, early = valuation
        stepping = richardson_factor(2 if has_order_two(self.task.problem) else 1) * (coarse - fine)
        after_the_cut = (fine - middle) * geometric_tail(abs(fine - middle)[0], abs(middle - early)[0], _SLOWEST_FADING)
        errors = {SAMPLING: 3 * standard_error(fine)}
        for source, change in ((TIME_STEP, stepping), (HORIZON_CUT, after_the_cut)):
            errors[source], by_chance = bias_and_chance(change[0], 2 * standard_error(change))
            errors[SAMPLING] += by_chance
        return fine[0], errors

    def grown(self, sizes: Sizes, errors: Mapping[ErrorSource, float], damping: float) -> Sizes:
        """Returns finer sizes, for errors that are given as shares of their bound."""
        sampling = errors[SAMPLING] + errors[UNSEEN]
        biases = sum(errors.values()) - sampling
        bias_share = max(_BIAS_SHARE, sampling / 8)  # a bias is not worth mending while the noise is far larger
        excess = {"until": errors[HORIZON_CUT] / bias_share, "steps": errors[TIME_STEP] / bias_share}
        if self.task.problem.is_random:
            excess["paths"] = sampling / (1 - min(biases, 0.4))
            if max(excess.values()) <= 1:  # no error is too large alone, and their sum is
                excess["paths"] = _LEAST_EXCESS
        return grown_sizes(sizes, excess, damping)

    def _valuation(self, setting: Setting, sizes: Sizes) -> np.ndarray:
        key = (id(setting.problem), setting.start.tobytes(), sizes)
        if key not in self._known:
            simulation = self.simulation(setting, sizes)
            paths = sizes.paths
            blocks = [range(begin, min(begin + _BLOCK, paths)) for begin in range(0, paths, _BLOCK)]
            found = [self._of_a_block(simulation, setting.start, block, sizes) for block in blocks]
            self._known[key] = setting, np.mean(found, 0)  # the setting is kept so that its `id` stays its own
        return self._known[key][1]

    def _of_a_block(self, simulation: Simulation, start: np.ndarray, block: range, sizes: Sizes) -> np.ndarray:
        draws = simulate_levels(simulation, start[None], block, Platen(), observe, lambda saved: saved.value)[:, :, 0]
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
        self.first = estimator.first(math.inf)
        self._by_starts: dict[bytes, MeanEstimator] = {self.task.starts.tobytes(): estimator}

    def seconds(self, sizes: Sizes) -> float:
        return self._estimator.seconds_of_means(sizes)

    def values(self, settings: list[Setting], sizes: Sizes) -> np.ndarray:
        base = self.task.problem
        starts = np.array([setting.start for setting in settings])
        if all(setting.problem is base for setting in settings):
            return self._at(self._covering(starts), base, starts, sizes).T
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
                    sizes,
                )[:, 0]
                for problem, start in settings
            ]
        )

    def read(self, valuation: np.ndarray) -> tuple[float, Errors]:
        value, errors = extrapolated(valuation)
        return float(value), errors

    def grown(self, sizes: Sizes, errors: Mapping[ErrorSource, float], damping: float) -> Sizes:
        """Returns finer sizes, for errors that are given as shares of their bound."""
        excess = {source.size: error / _BIAS_SHARE for source, error in errors.items() if source.size}
        return self._estimator.grown(sizes, excess, damping)

    def _covering(self, starts: np.ndarray) -> MeanEstimator:
        return self._by_starts.setdefault(starts.tobytes(), MeanEstimator(HJB(), self.task._replace(starts=starts)))

    def _at(self, estimator: MeanEstimator, problem: FullProblem, starts: np.ndarray, sizes: Sizes) -> np.ndarray:
        grids, shared = estimator.grids(sizes)
        if (plan := estimator.whole.plan) and shared[REGION] > _MOST_CUT * plan.pilot.scales.min():
            raise SolverError(REGION.advice)
        for source in shared.keys() - {REGION}:
            raise SolverError(source.advice)
        return np.array([MeanTable.on(problem, grid).at(starts, float(problem.t0)) for grid in grids])


# Both have `first` sizes, `seconds`, `grown` sizes, the `values` of some settings, and a way to `read` one of those.
Valuation = OnPaths | OnAGrid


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
