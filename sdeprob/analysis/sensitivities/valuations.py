"""Two ways to find the statistic in a bumped scenario: on paths with common random numbers, and on a grid.

Neither gives a single number. It gives *raw estimates*: an array with the statistic at the finest sizes, at coarser
ones, and from each replicate. `read` turns that array into a value with its errors. Raw estimates can be combined
linearly before they are read, so a finite difference gets its own errors, in which what its scenarios share cancels.

A *replicate* is an independent share of the paths, and the replicates' scatter gives the sampling error. *Coarse* paths
take double steps through the same noise. With no horizon, paths are stopped at a time called the *cut*, and the
statistic at two earlier cuts shows what that leaves out.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

import numpy as np
from jaxtyping import Float

from sdeprob.accuracy.error_rules import bias_and_chance, geometric_tail, richardson_factor
from sdeprob.accuracy.growth import MOST_STEP_GROWTH, grown_sizes
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Task
from sdeprob.analysis.sensitivities.derivatives import ValueWithErrors
from sdeprob.analysis.sensitivities.inputs import Scenario, have_equal_leaves
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import equal_atoms
from sdeprob.laws.statistics import Mean
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.stopping import Optimality, StoppingRule
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_order_two
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator, MeanTable, levels_of, richardson_mean
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe

REPLICATES = 16  # independent scrambles, to which paths are dealt in turn; three standard errors of so many cover 99%
PATH_LEVELS = 4  # in the raw estimates from paths: fine paths, coarse ones, and fine ones at two earlier cuts
NOISE_OVER_BIAS = 8  # a bias is not worth mending while the noise is more than this many times as large

_FIRST_PATHS = 1024 * REPLICATES
_MOST_HELD_PATHS = 2**20  # that are in memory at a time
_SLOWEST_FADING = 0.9  # for `geometric_tail`, of the changes from one cut to the next
_BIAS_SHARE = 0.3  # of the bound: a bias that is larger is mended
_MOST_SHARE_OF_BIASES = 0.4  # of the bound: the sampling error may always have the rest
_LEAST_EXCESS = 1.01  # which asks for the least growth
# An exercise boundary falls anywhere between two nodes, so the error does not fall as regularly as Richardson assumes.
_FREE_BOUNDARY_MARGIN = 2
_MOST_REGION_ERROR = 1e-3  # of the return's scale, that a grid's edges may cause


class PathValuation:
    """Finds any statistic by Monte Carlo, with the same random numbers in every scenario.

    Its raw estimates have a row for each of the `PATH_LEVELS`. With a horizon there is no cut, and the rows of the
    earlier cuts repeat the first. A row has the statistic of all paths, and then that of each replicate.

    Args:
        pilot_sizes: Those of a run of the unbumped model, which supply the first steps and the first cut.

    Attributes:
        first: The sizes to try first.
    """

    name: ClassVar[str] = "coupled differences"
    is_noisy: ClassVar[bool] = True

    def __init__(self, task: Task, pilot_sizes: Sizes):
        self.first = pilot_sizes.replace(paths=_FIRST_PATHS if task.problem.is_random else REPLICATES)
        self._task = task
        self._estimator = MonteCarlo().path_estimator(task)
        self._known: dict[tuple[int, bytes, Sizes], tuple[Scenario, np.ndarray]] = {}

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time for one scenario."""
        return self._estimator.seconds_afresh(sizes)

    def simulation(self, scenario: Scenario, sizes: Sizes) -> Simulation:
        """Returns Monte Carlo's usual simulation of the scenario, but with `REPLICATES` scrambles."""
        task = self._task._replace(problem=scenario.problem, starts=scenario.start[None])
        simulation = plan_simulation(task, sizes).simulation
        noise = simulation.noise
        if noise.bridge is None:
            return simulation
        bridge = noise.bridge._replace(scrambles=np.uint32(REPLICATES))
        return simulation._replace(noise=noise._replace(bridge=bridge))

    def raw_estimates(self, scenarios: Sequence[Scenario], sizes: Sizes) -> Float[np.ndarray, "scenario level column"]:
        """Returns the raw estimates in each scenario. They are NaN for one in which some path is not finite."""
        return np.array([self._of_a_scenario(scenario, sizes) for scenario in scenarios])

    def read(self, raw: Float[np.ndarray, "level column"]) -> ValueWithErrors:
        """Returns the value that the fine paths give, with the errors of sampling, of the time step and of the cut.

        The bar for sampling is three standard errors. Each bias is extrapolated from the change between two levels. As
        much of it as two of its own standard errors could explain counts as sampling, since more paths mend that.

        The step's bias is `coarse - fine` for a scheme of order 1, and half of that for one of order 2. The cut's bias
        is the sum of all further changes from cut to cut, if they keep falling by the ratio of the last two. Both only
        enter the errors, and do not correct the value. Entry 0 of a row is from all paths, and the rest are replicates.
        """
        fine, coarse, at_the_middle_cut, at_the_early_cut = raw
        order = 2 if has_order_two(self._task.problem) else 1
        step_bias = richardson_factor(order) * (coarse - fine)
        last_change = fine - at_the_middle_cut
        change_before = at_the_middle_cut - at_the_early_cut
        cut_bias = last_change * geometric_tail(abs(last_change[0]), abs(change_before[0]), _SLOWEST_FADING)

        step_error, noise_in_step = bias_and_chance(step_bias[0], 2 * _standard_error(step_bias))
        cut_error, noise_in_cut = bias_and_chance(cut_bias[0], 2 * _standard_error(cut_bias))
        sampling_error = 3 * _standard_error(fine) + noise_in_step + noise_in_cut
        return ValueWithErrors(fine[0], {SAMPLING: sampling_error, TIME_STEP: step_error, HORIZON_CUT: cut_error})

    def grown(self, sizes: Sizes, errors: Mapping[ErrorSource, float], damping: float) -> Sizes:
        """Returns finer sizes, for errors that are given as shares of their bound.

        Each size grows if its error exceeds an allowance. A bias is allowed `_BIAS_SHARE`, or more while noise dwarfs
        it. Sampling is allowed what the biases leave. They count only up to `_MOST_SHARE_OF_BIASES`, since larger ones
        are mended by their own sizes, and could otherwise leave nothing.
        """
        # `UNSEEN` allows for outcomes that no path has met, so more paths mend it too.
        sampling = errors[SAMPLING] + errors[UNSEEN]
        biases = sum(errors.values()) - sampling
        allowed_bias = max(_BIAS_SHARE, sampling / NOISE_OVER_BIAS)
        excess = {"until": errors[HORIZON_CUT] / allowed_bias, "steps": errors[TIME_STEP] / allowed_bias}
        if self._task.problem.is_random:
            excess["paths"] = sampling / (1 - min(biases, _MOST_SHARE_OF_BIASES))
            if max(excess.values()) <= 1:  # no error is too large alone, and yet their sum is
                excess["paths"] = _LEAST_EXCESS
        return grown_sizes(sizes, excess, damping)

    def _of_a_scenario(self, scenario: Scenario, sizes: Sizes) -> Float[np.ndarray, "level column"]:
        """Returns one scenario's raw estimates, as their mean over blocks of paths. They are computed only once."""
        start = np.asarray(scenario.start)
        key = (id(scenario.problem), start.tobytes(), sizes)
        if key not in self._known:
            simulation = self.simulation(scenario, sizes)
            by_block = []
            for begin in range(0, sizes.paths, _MOST_HELD_PATHS):
                block = range(begin, min(begin + _MOST_HELD_PATHS, sizes.paths))
                by_block.append(self._of_a_block(simulation, start, block))
            # The scenario is kept too, so that no other problem can come to have the `id` of its problem.
            self._known[key] = (scenario, np.mean(by_block, 0))
        _, raw = self._known[key]
        return raw

    def _of_a_block(self, simulation: Simulation, start: np.ndarray, block: range) -> Float[np.ndarray, "level column"]:
        """Returns the raw estimates from the paths that have these numbers."""
        saved = simulate_levels(simulation, start[None], block, Platen(), observe, lambda path: path.value)
        returns = saved[:, :, 0]  # its axes are (save time, fine or coarse, path)
        if not np.isfinite(returns).all():
            return np.full((PATH_LEVELS, 1 + REPLICATES), np.nan)
        fine, coarse = returns[-1]
        at_earlier_cuts = returns[-2::-1, 0]  # the latest comes first
        rows = [self._statistics(draws) for draws in (fine, coarse, *at_earlier_cuts)]
        rows += [rows[0]] * (PATH_LEVELS - len(rows))
        return np.array(rows)

    def _statistics(self, draws: Float[np.ndarray, " path"]) -> Float[np.ndarray, " column"]:
        """Returns the statistic of all the draws, and then that of each replicate's."""
        statistic = self._task.target or Mean()
        # Path `i` belongs to replicate `i % REPLICATES`, so each reshape gives the axes [path, replicate].
        terms = statistic._terms(draws)
        if terms is not None:  # the statistic is an expectation, which needs no sorting
            by_replicate = terms.reshape(-1, REPLICATES).mean(0)
            return np.r_[by_replicate.mean(), by_replicate]
        whole_law = equal_atoms(np.sort(draws[None]))
        replicate_laws = equal_atoms(np.sort(draws.reshape(-1, REPLICATES).T))
        return np.concatenate([statistic._of(whole_law), statistic._of(replicate_laws)])


class GridValuation:
    """Finds the mean from its own equation on a grid. Its raw estimates are the mean on each grid of a `MeanEstimator`.

    Scenarios share one mesh wherever they can, so that its error mostly cancels in their differences.

    Attributes:
        first: The sizes to try first.
    """

    name: ClassVar[str] = "differences on a grid"
    is_noisy: ClassVar[bool] = False

    def __init__(self, estimator: MeanEstimator):
        self.first = estimator.first(math.inf)
        self._task = estimator.task
        self._estimator = estimator
        self._estimators_by_starts = {np.asarray(self._task.starts).tobytes(): estimator}

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time for one scenario."""
        return self._estimator.seconds_of_means(sizes)

    def raw_estimates(self, scenarios: Sequence[Scenario], sizes: Sizes) -> Float[np.ndarray, "scenario level"]:
        """Returns the raw estimates in each scenario."""
        base = self._task.problem
        starts = np.array([scenario.start for scenario in scenarios])
        if all(scenario.problem is base for scenario in scenarios):  # only the start is bumped, so one solve serves all
            return _means_on_each_grid(self._estimator_covering(starts), base, starts, sizes).T

        # A mesh has nodes on the boundaries and the discontinuities. If a bump moves one of those or the start, each
        # scenario needs a mesh of its own.
        has_one_start = not np.ptp(starts, axis=0).any()
        shares_the_mesh = has_one_start and all(
            have_equal_leaves(_mesh_features(scenario.problem, starts[:1]), _mesh_features(base, starts[:1]))
            for scenario in scenarios
        )
        raw = []
        for scenario in scenarios:
            own_task = self._task._replace(problem=scenario.problem, starts=scenario.start[None])
            estimator = self._estimator if shares_the_mesh else MeanEstimator(HJB(), own_task)
            raw.append(_means_on_each_grid(estimator, scenario.problem, np.asarray(own_task.starts), sizes)[:, 0])
        return np.array(raw)

    def read(self, raw: Float[np.ndarray, " level"]) -> ValueWithErrors:
        """Returns the value by Richardson's extrapolation, with the errors of the nodes and of the steps."""
        value, errors = richardson_mean(raw)
        return ValueWithErrors(float(value), {source: float(error) for source, error in errors.items()})

    def grown(self, sizes: Sizes, errors: Mapping[ErrorSource, float], damping: float) -> Sizes:
        """Returns finer sizes, for errors that are given as shares of their bound."""
        excess = {source.size: error / _BIAS_SHARE for source, error in errors.items() if source.size}
        return self._estimator.grown(sizes, excess, damping)

    def _estimator_covering(self, starts: Float[np.ndarray, "start d"]) -> MeanEstimator:
        """Returns an estimator of the unbumped problem whose mesh covers these starts. It is planned only once."""
        key = starts.tobytes()
        if key not in self._estimators_by_starts:
            self._estimators_by_starts[key] = MeanEstimator(HJB(), self._task._replace(starts=starts))
        return self._estimators_by_starts[key]


class StoppingSolver(Protocol):
    """Solves the stopping problems of bumped models. See `BumpedStopping`, in `control/stopping/bumped.py`."""

    optimality: Optimality

    @property
    def has_a_grid(self) -> bool: ...

    @property
    def first_sizes(self) -> Sizes: ...

    def best_values(
        self, problem: FullProblem, starts: np.ndarray, levels: list[Sizes], meshed: FullProblem
    ) -> np.ndarray: ...

    def value_seconds(self, sizes: Sizes) -> float: ...

    def best_rule(self, model: Declaration, start: np.ndarray, share: float) -> StoppingRule: ...

    def rule_seconds(self, share: float) -> float: ...


class ObstacleValuation:
    """Finds the best mean under a `Stop` from the obstacle problem, so that no rule is held fixed.

    Its scenarios have no rule. Its raw estimates are the values at the levels of a `MeanEstimator`.

    Attributes:
        first: The sizes to try first.
    """

    name: ClassVar[str] = "differences of the obstacle problem"
    is_noisy: ClassVar[bool] = False

    def __init__(self, solver: StoppingSolver, base: FullProblem):
        self.first = solver.first_sizes
        self._solver = solver
        self._base = base

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time for one scenario."""
        return sum(map(self._solver.value_seconds, levels_of(sizes)))

    def raw_estimates(self, scenarios: Sequence[Scenario], sizes: Sizes) -> Float[np.ndarray, "scenario level"]:
        """Returns the raw estimates in each scenario. They share a mesh where those of a `GridValuation` would."""
        base = self._base
        levels = levels_of(sizes)
        starts = np.array([scenario.start for scenario in scenarios])
        if all(scenario.problem is base for scenario in scenarios):
            return self._solver.best_values(base, starts, levels, base).T
        shares_the_mesh = not np.ptp(starts, axis=0).any() and all(
            have_equal_leaves(_features_in_the_state(scenario.problem), _features_in_the_state(base))
            for scenario in scenarios
        )
        raw = []
        for problem, start in scenarios:
            meshed = base if shares_the_mesh else problem
            raw.append(self._solver.best_values(problem, np.asarray(start)[None], levels, meshed)[:, 0])
        return np.array(raw)

    def read(self, raw: Float[np.ndarray, " level"]) -> ValueWithErrors:
        """Returns the value by Richardson's extrapolation, with the errors of the nodes and of the steps."""
        value, errors = richardson_mean(raw)
        return ValueWithErrors(
            float(value), {source: _FREE_BOUNDARY_MARGIN * float(error) for source, error in errors.items()}
        )

    def grown(self, sizes: Sizes, errors: Mapping[ErrorSource, float], damping: float) -> Sizes:
        """Returns finer sizes, for errors that are given as shares of their bound."""
        excess = {source.size: error / _BIAS_SHARE for source, error in errors.items() if source.size}
        return grown_sizes(sizes, excess, damping, most_growth=MOST_STEP_GROWTH ** (1 / self._base.dimension))


Valuation = PathValuation | GridValuation | ObstacleValuation


def _standard_error(row: Float[np.ndarray, " column"]) -> float:
    """Returns the standard error of a row's first entry, from the scatter of the replicates that follow it."""
    return row[1:].std(ddof=1) / math.sqrt(REPLICATES)


def _means_on_each_grid(
    estimator: MeanEstimator, problem: FullProblem, starts: Float[np.ndarray, "start d"], sizes: Sizes
) -> Float[np.ndarray, "level start"]:
    """Returns the problem's mean return from each start, on each of the estimator's grids.

    An error that all those grids share would not show in the result, so a grid that has one is refused.
    """
    grids, shared_errors = estimator.grids(sizes)
    plan = estimator.law_estimator.plan
    if plan and shared_errors[REGION] > _MOST_REGION_ERROR * plan.pilot.scales.min():
        raise SolverError(REGION.advice)
    for source in shared_errors:
        if source != REGION:  # any other marks something in the model that the grid cannot follow
            raise SolverError(source.advice)
    return np.array([MeanTable.on(problem, grid).at(starts, float(problem.t0)) for grid in grids])


def _mesh_features(problem: FullProblem, starts: Float[np.ndarray, "start d"]) -> object:
    """Returns a pytree of all that decides where a grid needs nodes and steps. If it moves, so must the grid."""
    breakpoints = likely_timeline(problem, starts).times[:-1]
    return _features_in_the_state(problem), problem.t0, breakpoints


def _features_in_the_state(problem: FullProblem) -> object:
    """Returns a pytree of all that decides where a mesh needs nodes."""
    absorbing = [absorber.excess for absorber in problem.absorbers]
    dated_updates = [event.update for event in problem.dated]
    rates = (problem.declared_drift, problem.noise, problem.reward, problem.discount_rate)
    coefficients = coefficients_in((rates, [barrier.payment for barrier in problem.barriers]))
    discontinuous = [coefficient for coefficient in coefficients if coefficient.may_jump]
    return absorbing, problem.levels, problem.tracks, dated_updates, discontinuous
