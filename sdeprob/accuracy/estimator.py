"""An estimator is one solver at work on one task: it runs the solver, estimates its error, and proposes finer sizes."""

import abc
import contextlib
import dataclasses
import math
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from sdeprob._runtime.arrays import as_key_data, is_staging, is_traced
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.capabilities import not_taken
from sdeprob.accuracy.gradients import with_first_order_only
from sdeprob.accuracy.mixtures import with_rare_components
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import DEFAULT_BUDGET, OVERRUN, refine
from sdeprob.accuracy.sizes import count_of, sizes_of
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.accuracy.solver import Solver, Starts
from sdeprob.accuracy.solving import on_the_host
from sdeprob.errors import BudgetError, SolverError, warn
from sdeprob.laws.returns import Returns

S = TypeVar("S", bound=Solver)
_LONGEST_FIRST = 60.0  # seconds for which the coarsest run may go on, however small the budget


class Outcome(NamedTuple):
    solver: Any  # with its sizes
    solution: Solution
    estimator: "Estimator"  # which keeps whatever else its last run found
    seconds: float = 0.0
    warning: str | None = None  # why the tolerance was missed, and what to raise

    def as_returns(self, shape: tuple[int, ...]) -> Returns:
        if self.warning:
            warn(self.warning)
        return self.solution.as_returns(self.estimator.task, self.solver, shape)


class Estimator(abc.ABC, Generic[S]):
    """`given` has the sizes that the user fixed. Each `solver` below is a copy of it with all of them filled in."""

    is_traceable: ClassVar[bool] = False  # whether `run` is pure JAX

    def __init__(self, given: S, task: Task):
        self.given = given
        self.task = task

    def unsupported(self) -> str | None:
        """Why it cannot take the task, found without allocating."""
        return None

    @abc.abstractmethod
    def first(self, budget: float) -> S: ...

    @abc.abstractmethod
    def seconds(self, solver: S) -> float:
        """The work of `run`."""

    @abc.abstractmethod
    def run(self, solver: S, report: OnProgress) -> Solution: ...

    @abc.abstractmethod
    def finer(self, solver: S, solution: Solution, budget: float) -> S | None:
        """Better sizes that keep the given ones and fit the budget, if there are any."""

    def forecast(self) -> float:
        """The work that reaching the tolerance is likely to take."""
        return 3 * self.seconds(self.first(math.inf))

    def advice(self, solver: S, solution: Solution) -> str:
        """What to change, when the tolerance was missed."""
        for source in solution.errors:
            if source.advice and solution.worst(source) > self.task.tol:
                return source.advice
        largest = max((source for source in solution.errors if source.size), key=solution.worst, default=None)
        if largest and largest.advice:
            return largest.advice
        is_given = largest and largest.size and count_of(self.given, largest.size)
        return f"Raise {largest.size}, or leave it out." if largest and is_given else "Raise budget or tol."

    def solve(self, budget: float, progress: bool | None) -> Outcome:
        """Refines the sizes to the task's tolerance."""
        task = self.task
        first = self.first(budget)
        if task.is_traced:
            solution = self.traced_run(first).for_target(task)
            law, draws = with_first_order_only(task.problem, (solution.law, solution.draws))
            return Outcome(first, solution._replace(law=law, draws=draws), self)

        def run(solver: S, report: OnProgress) -> Solution:
            return with_rare_components(self.run(solver, report), task).for_target(task)

        def finer(solver: S, solution: Solution, budget: float) -> S | None:
            return None if _is_out_of_reach(task, solution) else self.finer(solver, solution, budget)

        # Sizes that the user gave are run whatever they cost.
        is_sized = any(count_of(self.given, size.name) for size in sizes_of(self.given))
        limit = math.inf if is_sized else max(OVERRUN * budget, _LONGEST_FIRST)
        if (needed := self.seconds(first)) > limit:
            raise BudgetError(f"{first!r} needs about {needed:.2g} s for its coarsest run: raise budget to that.")
        solver, solution, seconds, converged = refine(
            first, run, finer, task.tol, seconds=self.seconds, budget=budget, progress=progress, first_limit=limit
        )
        if converged:
            return Outcome(solver, solution, self, seconds)
        return Outcome(solver, solution, self, seconds, self._warning(solver, solution))

    def _warning(self, solver: S, solution: Solution) -> str:
        task = self.task
        start = np.argmax(solution.error)
        unit = 1.0 if solution.error_unit is None else solution.error_unit[start]
        errors = {source.label: unit * error[start] for source, error in solution.errors.items() if error[start]}
        parts = ", ".join(f"{label} {error:.2g}" for label, error in errors.items())
        advice = self.advice(solver, solution)
        advice = advice.replace(" tol", " atol" if task.bound.atol else " rtol") if task.bound else advice
        if task.bound and task.target and not any(one.advice and solution.worst(one) for one in solution.errors):
            value = task.target._of(solution.law)[start]
            reach = task.target._reach(solution.law)[start]
            if task.bound.is_of_zero(value, sum(errors.values()), reach):
                advice = "It cannot be told from 0, of which no rtol can be met: give atol."
        return (
            f"{solver!r} missed {task.bound or f'tol={task.tol:g}'}{f' on {task.target}' if task.target else ''}: "
            f"its estimated error is {sum(errors.values()):.2g} ({parts}). {advice}"
        )

    def traced_run(self, solver: S) -> Solution:
        if self.is_traceable:
            return self.run(solver, no_progress)
        return on_the_host(
            type(solver).__name__, lambda task: type(self)(solver, task).run(solver, no_progress), self.task
        )

    def require_fixed(self, names: list[str]) -> None:
        """Under a transformation no size can be chosen, so these must have been given."""
        if self.task.is_traced and (missing := [name for name in names if not count_of(self.given, name)]):
            raise SolverError(
                f"Under jit, vmap or grad the solver's sizes must be fixed, and it lacks {' and '.join(missing)}. "
                "Evaluate once outside the transformation and pass solver=returns.solver, "
                f"or give {type(self.given).__name__}({', '.join(f'{name}=...' for name in missing)})."
            )


def _is_out_of_reach(task: Task, solution: Solution) -> bool:
    """Whether every start that has missed its bound has a value of 0, and only `rtol`."""
    if not (task.bound and task.target) or solution.error_unit is None:
        return False
    value = task.target._of(solution.law)
    bar = solution.error * solution.error_unit
    is_zero = task.bound.is_out_of_reach(value, bar, task.target._reach(solution.law))
    return bool((is_zero | (solution.error <= task.tol)).all())


@dataclasses.dataclass(frozen=True, repr=False)
class BuiltIn(Solver, abc.ABC):
    """A solver with an estimator of its own, which shares work between runs or needs no second run for its error."""

    @abc.abstractmethod
    def _estimator(self, task: Task) -> Estimator | None:
        """For this kind of problem, if it has one."""

    def run(self, problem: Problem, starts: Starts, key: PRNGKeyArray) -> Returns:
        starts = starts[:, : problem._full.layout.size]
        task = Task(
            problem._full,
            starts,
            problem._task.tol,
            as_key_data(key),
            problem._task.is_traced or is_staging() or is_traced(starts, key),
        )
        task = task if task.is_traced else task._replace(starts=np.asarray(starts, float))
        if not (estimator := self._estimator(task)):
            raise SolverError(f"{self!r} cannot take this: it needs an sp.MarkovChain.")
        if reason := not_taken(self.takes, task) or estimator.unsupported():
            raise SolverError(f"{self!r} cannot take this: {reason}.")
        with contextlib.nullcontext() if task.is_traced else jax.enable_x64(True):
            solver = estimator.first(DEFAULT_BUDGET)
            solution = estimator.traced_run(solver) if task.is_traced else estimator.run(solver, no_progress)
        return solution.as_returns(task, solver, (len(starts),))

    def cost(self, problem: Problem, starts: Starts) -> float:
        estimator = self._estimator(problem._task)
        return estimator.seconds(estimator.first(DEFAULT_BUDGET)) if estimator else math.inf
