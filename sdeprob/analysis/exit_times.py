"""`ExitTimes` tells how paths end, and when.

By default paths are simulated, and their endings are counted. A rare ending is measured by steered paths or by
splitting. In one dimension, `HJB` solves an equation for the density of each ending's time instead.
"""

import dataclasses
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from sdeprob._runtime.entry import public_class
from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Exits, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import solve
from sdeprob.errors import ModelError, SolverError, warn
from sdeprob.laws.density import density
from sdeprob.laws.display import aligned, rounded
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import shift_and_dilation
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import Sample
from sdeprob.problem.events import refuse_custom_events
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import suggestion
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.exits import DensityEstimator
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.exits import sample_exits
from sdeprob.solvers.monte_carlo.rare_targets import steered_target, with_rare_endings
from sdeprob.solvers.monte_carlo.splitting.endings import RareEnding
from sdeprob.solvers.monte_carlo.splitting.estimator import MOST_STARTS, RareEstimator

_RARE_CHANCE = 0.01  # an ending that no more than this share of a pilot run's paths meet is left to splitting
_PILOT_BUDGET = DEFAULT_BUDGET / 8  # nominal seconds for that pilot run


class _Request(NamedTuple):
    """What an `ExitTimes` needs to know of the task that was solved. Unlike the task, it can be pickled."""

    starts: Float[np.ndarray, "start d"]
    state_names: tuple[str, ...]
    t0: float
    horizon: float | None
    tol: float
    has_target: bool


@public_class
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ExitTimes:
    """The chance of each ending, and the law of its time.

    An ending is the name of an `Absorb` or a `Stop` (`"boundaries[i]"` if it has none), `"horizon"` or `"never"`.

    Attributes:
        names: All the endings.
        converged: Whether every chance, and the time of every ending that is not rare, met the tolerance. With a
            `target`, whether its chance met `rtol`.
        solver: The solver with every size filled in.
    """

    names: tuple[str, ...]
    converged: bool
    solver: Solver
    _exits: Exits  # its arrays have a row for each start, and a column for each ending
    _request: _Request
    _shape: tuple[int, ...]  # of the user's batch of starts

    def probability(self, name: str) -> Float[np.ndarray, " *batch"]:
        """Returns the chance of that ending."""
        return self._entries(name, self._exits.chances)

    def probability_error(self, name: str) -> Float[np.ndarray, " *batch"]:
        """Returns the error bar of that ending's chance: three standard errors, plus the estimated bias."""
        return self._entries(name, self._exits.bars)

    def log_prob(self, ending: ArrayLike, time: ArrayLike) -> np.ndarray:
        """Returns the joint log density of an ending and its time.

        For `"horizon"` it is the log chance of lasting until that time. The arguments broadcast, and a batch's axes
        come first. From paths it is a smooth estimate, and `-inf` beyond them all. `solver=sp.HJB()` gives it
        accurately.
        """
        endings, times = np.broadcast_arrays(np.asarray(ending, object), np.asarray(time, float))
        log_probs = np.empty((len(self._request.starts), times.size))
        for name in dict.fromkeys(endings.ravel()):
            is_named = endings.ravel() == name
            log_probs[:, is_named] = self._log_prob_of(name, times.ravel()[is_named])
        return log_probs.reshape(self._shape + times.shape)[()]

    def __getitem__(self, name: str) -> Returns:
        """Returns the law of the time `t` of that ending, given that it happens."""
        request = self._request
        exits = self._exits
        counts = np.ravel(self._entries(name, exits.counts))
        if name == "never" or not counts.all():
            reason = "is infinite" if name == "never" else "has no law here, since no path from some start met it"
            raise ValueError(f"The time of {name!r} {reason}. Its chance is probability({name!r}).")

        column = self._column(name)
        time_since_t0 = exits.laws.map(lambda array: array[:, column])
        law = time_since_t0.shifted(np.asarray(request.t0))
        error = exits.errors[:, column]
        # The tolerance does not cover the time of a rare ending, so a converged result can still miss it here.
        # With a target it covers no time at all, and so nothing was missed.
        if self.converged and not request.has_target and np.any(error > request.tol):
            warn(f"{name!r} is rare, so the law of its time has an error of {error.max():.2g}: lower tol.")
        estimate = Estimate(
            law=law,
            bias=shift_and_dilation(law, error / 2),
            error=error,
            converged=error <= request.tol,
            draws=None,
            starts=request.starts,
            names=request.state_names,
            # `log_density` is set only if an equation was solved, and then the law rests on no sample.
            sample=None if exits.log_density else Sample(int(counts.min())),
        )
        return Returns(estimate.reshape(self._shape), self.solver)

    def __repr__(self) -> str:
        if self._shape:
            return f"ExitTimes from a batch of starts, of shape {self._shape}, with the endings {self.names}"
        rows = [["", "chance", "", "median time"]]
        medians = np.asarray(self._exits.laws.median()) + self._request.t0
        for name in self.names:
            chance = self.probability(name)
            bar = self.probability_error(name)
            if chance or bar:
                median = f"{self._entries(name, medians):.4g}" if chance and name != "never" else ""
                rows.append([name, rounded(chance, bar), f"± {bar:.2g}", median])
        table = ["  " + line for line in aligned(rows)]
        verdict = "converged" if self.converged else "NOT converged"
        return "\n".join(["ExitTimes", *table, f"solver  {self.solver!r}, {verdict}"])

    def _column(self, name: str) -> int:
        """Returns the ending's column in the arrays of `Exits`. `"horizon"` and `"never"` share the last one."""
        if name not in self.names:
            raise KeyError(f"{name!r} is no ending of this model. {suggestion(name, self.names)}")
        return min(self.names.index(name), len(self.names) - 2)

    def _entries(self, name: str, table: Float[np.ndarray, "start ending"]) -> Float[np.ndarray, " *batch"]:
        """Returns the ending's column of a table, in the shape of the batch. It is 0 if the ending is impossible.

        `"horizon"` and `"never"` share a column, which belongs to the first if there is a horizon and else to the
        second.
        """
        impossible_ending = "horizon" if self._request.horizon is None else "never"
        is_possible = name != impossible_ending
        entries = is_possible * table[:, self._column(name)]
        return entries.reshape(self._shape)[()]

    def _log_prob_of(self, name: str, times: Float[np.ndarray, " time"]) -> Float[np.ndarray, "start time"]:
        """Returns `log_prob` for one ending."""
        column = self._column(name)
        if name == "never":
            raise ValueError("The ending 'never' has no time. For a path that was still going, give 'horizon'.")
        request = self._request
        elapsed = times - request.t0
        with np.errstate(divide="ignore"):
            if self._exits.log_density:
                log_probs = self._exits.log_density(column, times)
            elif name == "horizon":
                log_probs = np.log(self._sampled_survival(elapsed))
            else:
                log_probs = np.log(self._sampled_density(column, elapsed))
        if name == "horizon":
            return log_probs
        # An absorber's density is 0 outside the span of time, though a smooth estimate may spill beyond it.
        last_time = np.inf if request.horizon is None else request.horizon
        is_outside = (times <= request.t0) | (times > last_time)
        return np.where(is_outside, -np.inf, log_probs)

    def _sampled_survival(self, elapsed: Float[np.ndarray, " time"]) -> Float[np.ndarray, "start time"]:
        """Returns the chance of lasting so long, `1 - Σ P(ending) P(τ <= elapsed | ending)` over the absorbers."""
        laws = self._exits.laws
        by_ending = self._exits.chances[..., None] * laws.cdf(laws.for_each_law(elapsed))
        absorbed = by_ending[:, :-1].sum(1)
        return np.maximum(1 - absorbed, 0)

    def _sampled_density(self, column: int, elapsed: Float[np.ndarray, " time"]) -> Float[np.ndarray, "start time"]:
        """Returns an absorber's chance, times a smooth estimate of the density of the time at which paths meet it."""
        exits = self._exits
        densities = []
        for start, count in enumerate(exits.counts[:, column].tolist()):
            law = exits.laws.map(itemgetter((start, column)))
            densities.append(density(law, draws=max(count, 1), error=0.0, z=elapsed))
        return exits.chances[:, column, None] * np.array(densities)


def find_exit_times(
    solver: Solver | None, task: Task, shape: tuple[int, ...], target: str | None, budget: float, progress: bool | None
) -> ExitTimes:
    """Returns the result of `Model.exit_times`, for the task's starts as a batch of this shape.

    Args:
        target: The ending whose chance must meet `task.bound`. With none, all endings must meet `task.tol`.
    """
    problem = task.problem
    refuse_custom_events("exit_times", [event for event in problem.custom_events if event.original.can_end])
    if not problem.absorbers and problem.horizon is None:
        raise ModelError("No path of this model ends: give an Absorb in boundaries, or a horizon.")
    solver = solver or MonteCarlo()
    if not isinstance(solver, MonteCarlo | HJB):
        raise ValueError(f"exit_times needs solver=sp.MonteCarlo(), or in one dimension sp.HJB(); got {solver!r}.")
    # A model that reads its accrued return or its discount factor needs the rate, which may change how paths end.
    if not problem.reads("accrued", "discount"):
        # An ending counts however late it is, so the discount must not decide for how long paths are followed.
        task = task._replace(problem=dataclasses.replace(problem, discount_rate=None))

    estimator = _estimator(solver, task, target)
    if reason := solver.unsupported(Problem(task), task.starts) or estimator.unsupported():
        hint = " sp.MonteCarlo() can." if isinstance(solver, HJB) else ""
        raise SolverError(f"exit_times cannot take this with {solver!r}: {reason}.{hint}")
    outcome = None
    if isinstance(estimator, RareEstimator) and not (estimator.given.splitting and problem.moves_at_random):  # type: ignore[attr-defined]
        outcome = steered_target(estimator.plain, budget, _column_of_target(problem, str(target)))
    outcome = outcome or solve(estimator, budget, progress)
    if outcome.warning:
        is_for_a_grid = isinstance(solver, MonteCarlo) and not (target or _estimator(HJB(), task, None).unsupported())
        hint = " solver=sp.HJB() takes this model too, and may do better." if is_for_a_grid else ""
        warn(outcome.warning + hint)
    exits = outcome.solution.exits
    assert exits is not None
    if target is None and isinstance(estimator, PathEstimator) and _may_steer(estimator):
        exits = with_rare_endings(estimator, outcome, budget / 2)
    names = (*problem.endings, "horizon", "never")
    horizon = None if problem.horizon is None else float(problem.horizon)
    starts = np.asarray(task.starts)
    request = _Request(starts, problem.layout.names, float(problem.t0), horizon, task.tol, task.bound is not None)
    return ExitTimes(names, outcome.converged, outcome.solver, exits, request, shape)


def _estimator(solver: MonteCarlo | HJB, task: Task, target: str | None) -> Estimator:
    """Returns the estimator that solves for the densities, that counts ordinary paths, or that splits paths."""
    # The estimators always take a column, so with no target the first one stands in.
    column = 0 if target is None else _column_of_target(task.problem, target)
    if isinstance(solver, HJB):
        return DensityEstimator(solver, task, column)
    ordinary = dataclasses.replace(solver.path_estimator(task), sample_exits=partial(sample_exits, column))
    if target is not None and _needs_splitting(ordinary, solver.splitting, column):
        return RareEstimator(solver, task, ordinary, RareEnding(column))
    return ordinary


def _may_steer(ordinary: PathEstimator) -> bool:
    """Returns whether steered paths measure the rare endings of a call that has no target.

    With no horizon an ending has no route that is fixed in time, and splitting is too slow to be used unasked.
    """
    task = ordinary.task
    is_declined = ordinary.fixed.paths or ordinary.given.splitting is False  # type: ignore[attr-defined]
    is_within_limits = task.problem.horizon is not None and len(task.starts) <= MOST_STARTS
    return task.problem.is_random and is_within_limits and not is_declined


def _column_of_target(problem: FullProblem, target: str) -> int:
    """Returns the target's column in the arrays of `Exits`, or raises an error if no path can end in that way."""
    reachable = problem.endings if problem.horizon is None else [*problem.endings, "horizon"]
    if target not in reachable:
        hint = suggestion(target, reachable)
        raise ValueError(f"target is {target!r}, which is no ending that a path can reach. {hint}")
    return reachable.index(target)


def _needs_splitting(ordinary: PathEstimator, splitting: bool | None, column: int) -> bool:
    """Returns whether the ending in this column is too rare for ordinary paths.

    `splitting` is the user's own choice, which decides if it was given. Otherwise a pilot run does, for a model with a
    horizon. A model with none is always split. But no model is split by default if the user fixed the number of paths,
    if nothing is random, or if there are more than `MOST_STARTS` starts.

    Such an ending is found by steered paths where they serve, and otherwise by splitting.
    Both search from each start separately, so `RareEstimator` refuses more than `MOST_STARTS` of them.
    """
    task = ordinary.task
    if splitting is not None:
        return splitting
    if ordinary.fixed.paths or not task.problem.is_random or len(task.starts) > MOST_STARTS:
        return False
    if task.problem.horizon is None:
        return True
    pilot_sizes = ordinary.first(_PILOT_BUDGET)
    exits = ordinary.run(pilot_sizes, no_progress).exits
    # One estimator serves all starts, so the start from which the ending is rarest decides.
    return exits is None or exits.counts[:, column].min() <= _RARE_CHANCE * pilot_sizes.paths
