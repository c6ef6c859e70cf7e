"""`ExitTimes`: how paths end, and when."""

import dataclasses
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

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
from sdeprob.problem.values import suggestion
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.exits import DensityEstimator
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.exits import sample_exits
from sdeprob.solvers.monte_carlo.splitting.endings import RareEnding
from sdeprob.solvers.monte_carlo.splitting.estimator import MOST_STARTS, RareEstimator

_COMMON = 0.01  # a chance above which ordinary paths serve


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
    _exits: Exits
    _task: Task
    _shape: tuple[int, ...]

    def probability(self, name: str) -> Any:
        """The chance of that ending."""
        return self._column(name, self._exits.chances)

    def probability_error(self, name: str) -> Any:
        """Its error bar: three standard errors, plus the estimated bias."""
        return self._column(name, self._exits.bars)

    def log_prob(self, ending: Any, time: Any) -> Any:
        """The joint log density of an ending and its time. For `"horizon"`, the log chance of lasting until then.

        The arguments broadcast, and a batch's axes come first. From paths it is a smooth estimate, and `-inf` beyond
        them all. `solver=sp.HJB()` gives it accurately.
        """
        endings, times = np.broadcast_arrays(np.asarray(ending, object), np.asarray(time, float))
        logs = np.empty((len(self._task.starts), times.size))
        problem = self._task.problem
        for name in dict.fromkeys(endings.ravel()):
            chance = np.ravel(self.probability(name))
            own = endings.ravel() == name
            at = times.ravel()[own]
            column = min(self.names.index(name), len(problem.endings))
            if name == "never":
                raise ValueError("The ending 'never' has no time. For a path that was still going, give 'horizon'.")
            with np.errstate(divide="ignore"):
                found = (
                    self._exits.log_density(column, at)
                    if self._exits.log_density
                    else np.log(self._from_paths(column, at, chance))
                )
            is_outside = (at <= problem.t0) | (at > (np.inf if problem.horizon is None else problem.horizon))
            logs[:, own] = found if name == "horizon" else np.where(is_outside, -np.inf, found)
        return logs.reshape(self._shape + times.shape)[()]

    def _from_paths(self, column: int, times: np.ndarray, chances: np.ndarray) -> np.ndarray:
        exits = self._exits
        elapsed = times - float(self._task.problem.t0)
        if column == len(self._task.problem.endings):
            ended = exits.chances[..., None] * exits.laws.cdf(exits.laws.for_each_law(elapsed))
            return np.maximum(1 - ended[:, :-1].sum(1), 0)
        laws = (exits.laws.map(itemgetter((start, column))) for start in range(len(chances)))
        counts = exits.counts[:, column].tolist()
        return chances[:, None] * [
            density(law, max(count, 1), 0.0, elapsed) for law, count in zip(laws, counts, strict=True)
        ]

    def __getitem__(self, name: str) -> Returns:
        """The law of the time `t` of that ending, given that it happens."""
        task = self._task
        counts = np.ravel(self._column(name, self._exits.counts))
        if name == "never" or not counts.all():
            reason = "is infinite" if name == "never" else "has no law here, since no path from some start met it"
            raise ValueError(f"The time of {name!r} {reason}. Its chance is probability({name!r}).")
        index = min(self.names.index(name), len(task.problem.endings))
        law = self._exits.laws.map(lambda array: array[:, index]).shifted(np.asarray(task.problem.t0))
        error = self._exits.errors[:, index]
        if self.converged and not task.bound and np.any(error > task.tol):
            message = f"{name!r} is rare, so the law of its time has an error of {error.max():.2g}: lower tol."
            warn(message)
        parts = (
            shift_and_dilation(law, error / 2),
            error,
            error <= task.tol,
            None,
            task.starts,
            task.problem.layout.names,
        )
        return Returns(
            Estimate(law, *parts, sample=None if self._exits.log_density else Sample(int(counts.min()))).reshape(
                self._shape
            ),
            self.solver,
        )

    def __repr__(self) -> str:
        if self._shape:
            return f"ExitTimes from a batch of starts, of shape {self._shape}, with the endings {self.names}"
        rows = [["", "chance", "", "median time"]]
        medians = self._exits.laws.median() + self._task.problem.t0
        for name in self.names:
            chance = self.probability(name)
            bar = self.probability_error(name)
            median = f"{self._column(name, medians):.4g}" if chance and name != "never" else ""
            rows += [[name, rounded(chance, bar), f"± {bar:.2g}", median]] if bar or chance else []
        verdict = "converged" if self.converged else "NOT converged"
        return "\n".join(["ExitTimes", *("  " + line for line in aligned(rows)), f"solver  {self.solver!r}, {verdict}"])

    def _column(self, name: str, table: np.ndarray) -> Any:
        if name not in self.names:
            raise KeyError(f"{name!r} is no ending of this model. {suggestion(name, self.names)}")
        is_possible = name != ("horizon" if self._task.problem.horizon is None else "never")
        return (is_possible * table[:, min(self.names.index(name), table.shape[1] - 1)]).reshape(self._shape)[()]


def find_exit_times(
    solver: Any, task: Task, shape: tuple[int, ...], target: str | None, budget: float, progress: bool | None
) -> ExitTimes:
    """With a `target`, the task has a bound."""
    problem = task.problem
    refuse_custom_events("exit_times", [event for event in problem.custom_events if event.original.can_end])
    if not problem.absorbers and problem.horizon is None:
        raise ModelError("No path of this model ends: give an Absorb in boundaries, or a horizon.")
    if not problem.reads("accrued", "discount"):  # an ending counts however late it is
        task = task._replace(problem=dataclasses.replace(problem, discount_rate=None))
    if not isinstance(solver := solver or MonteCarlo(), MonteCarlo | HJB):
        raise ValueError(f"exit_times needs solver=sp.MonteCarlo(), or in one dimension sp.HJB(); got {solver!r}.")
    reachable = [*problem.endings, *["horizon"] * (problem.horizon is not None)]
    if target is not None and target not in reachable:
        hint = suggestion(target, reachable)
        raise ValueError(f"target is {target!r}, which is no ending that a path can reach. {hint}")
    column = 0 if target is None else reachable.index(target)
    estimator: Estimator
    if isinstance(solver, HJB):
        estimator = DensityEstimator(solver, task, column)
    else:
        plain = dataclasses.replace(solver.path_estimator(task), sample_exits=partial(sample_exits, column))
        is_rare = target is not None and _needs_splitting(plain, solver.splitting, column)
        estimator = RareEstimator(solver, task, plain, RareEnding(column)) if is_rare else plain
    if reason := solver.unsupported(Problem(task), task.starts) or estimator.unsupported():
        hint = " sp.MonteCarlo() can." * isinstance(solver, HJB)
        raise SolverError(f"exit_times cannot take this with {solver!r}: {reason}.{hint}")
    outcome = solve(estimator, budget, progress)
    if outcome.warning:
        warn(outcome.warning)
    assert outcome.solution.exits is not None
    names = (*problem.endings, "horizon", "never")
    return ExitTimes(names, outcome.converged, outcome.solver, outcome.solution.exits, task, shape)


def _needs_splitting(plain: PathEstimator, splitting: bool | None, column: int) -> bool:
    """Tells whether one ending is too rare for ordinary paths. `splitting` is the user's own choice."""
    task = plain.task
    if splitting is not None:
        return splitting
    if plain.fixed.paths or not task.problem.moves_at_random or len(task.starts) > MOST_STARTS:
        return False
    if task.problem.horizon is None:
        return True
    trial = plain.first(DEFAULT_BUDGET / 8)
    exits = plain.run(trial, no_progress).exits
    return exits is None or exits.counts[:, column].min() <= _COMMON * trial.paths
