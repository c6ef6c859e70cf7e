"""`BuiltIn`: the base of the library's own solvers."""

import abc
import dataclasses
import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from sdeprob._runtime.arrays import as_key_data, is_staging, is_traced
from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.capabilities import not_taken
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver, Starts
from sdeprob.accuracy.solving import traced_run
from sdeprob.errors import SolverError
from sdeprob.laws.returns import Returns


@dataclasses.dataclass(frozen=True, repr=False)
class BuiltIn(Solver, abc.ABC):
    """A solver with an estimator of its own, which shares work between runs or needs no second run for its error.

    A subclass declares its arguments, and defines `estimator`. Its `run` and `cost` are there for users' solvers
    that call it.
    """

    @abc.abstractmethod
    def estimator(self, task: Task) -> Estimator | None:
        """Returns its estimator for the task, or `None` if it needs a chain and is given an SDE, or the reverse."""

    def run(self, problem: Problem, starts: Starts, key: PRNGKeyArray) -> Returns:
        """Computes the law of the return from each row of `starts` by one run, with no refinement.

        A size that was left out takes the value that the solver would try first.
        """
        starts = starts[:, : problem._full.layout.size]  # without the running extremes
        # The user's solver may call this inside a `jit` of its own, even where the task itself is not traced.
        is_transformed = problem._task.is_traced or is_staging() or is_traced(starts, key)
        if not is_transformed:
            starts = np.asarray(starts, float)
        task = Task(problem._full, starts, problem._task.tol, as_key_data(key), is_transformed)

        estimator = self.estimator(task)
        if estimator is None:
            raise SolverError(f"{self!r} cannot take this: it needs an sp.MarkovChain.")
        if reason := not_taken(self.takes, task) or estimator.unsupported():
            raise SolverError(f"{self!r} cannot take this: {reason}.")

        if is_transformed:
            sizes = estimator.first(DEFAULT_BUDGET)
            solution = traced_run(estimator, sizes)
        else:
            with jax.enable_x64(True):
                sizes = estimator.first(DEFAULT_BUDGET)
                solution = estimator.run(sizes, no_progress)
        return solution.as_returns(task, estimator.solver_at(sizes), (len(starts),))

    def cost(self, problem: Problem, starts: Starts) -> float:
        """Returns the seconds that `run` takes on two CPU cores, or infinity if the solver needs a Markov chain."""
        # The time is for the starts of the problem's own task, and `starts` is not read.
        estimator = self.estimator(problem._task)
        return math.inf if estimator is None else estimator.seconds(estimator.first(DEFAULT_BUDGET))
