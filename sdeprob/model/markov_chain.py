"""`MarkovChain`: a finite Markov reward process in discrete time."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import as_key_data, is_staging, is_traced, positive_number
from sdeprob._runtime.entry import public_class
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.fields.field import ReturnField, SolvedField
from sdeprob.analysis.fields.table import LawTable
from sdeprob.errors import SolverError
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.returns import Returns
from sdeprob.laws.targets import Target, checked_goal
from sdeprob.problem.finite import FiniteProblem, finite_problem
from sdeprob.solvers import choice


@public_class
@dataclass(frozen=True, eq=False)
class MarkovChain:
    """A finite Markov chain with rewards. Its return is `Σ γⁿ reward[Xₙ]`, summed until the chain ends.

    Args:
        transition: A dense or SciPy sparse matrix, whose entry `[i, j]` is the chance of going from state `i` to state
            `j`. What a row lacks of 1 is the chance of ending.
        reward: What is paid on leaving each state: a number or a NumPyro distribution.
        discount_factor: The factor γ by which each step discounts.

    Example:
        >>> chain = sp.MarkovChain([[0.5, 0.5], [0.0, 0.0]], reward=[1.0, 0.0], discount_factor=0.8)
        >>> print(f"{chain.evaluate_returns().mean():.1f}")
        1.7
    """

    transition: Any
    reward: Any
    discount_factor: float
    _problem: FiniteProblem = field(init=False, repr=False)

    def __post_init__(self) -> None:
        _refuse_if(is_traced(self.transition, self.reward, self.discount_factor))
        problem = finite_problem(self.transition, self.reward, self.discount_factor)
        object.__setattr__(self, "_problem", problem)  # the dataclass is frozen

    def evaluate_returns(
        self,
        x0: Any = 0,
        *,
        solver: Solver | None = None,
        tol: float = DEFAULT_TOL,
        target: Target | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> Returns:
        """Computes the law of the return from the state with the index `x0`, or from each of several.

        The other arguments are as for `Model.evaluate_returns`.
        """
        _refuse_if(is_traced(x0))
        starts = self._problem.indices("x0", x0)
        goal = checked_goal(target, atol, rtol)
        task = self._task(starts, tol, seed)._replace(**goal)
        return _solved(solver, task, budget, progress).as_returns(starts.shape)

    def solve(
        self,
        solver: Solver | None = None,
        *,
        tol: float = DEFAULT_TOL,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> ReturnField:
        """Computes the law of the return from every state. The arguments are as for `Model.evaluate_returns`."""
        states = np.arange(self._problem.size, dtype=float)
        outcome = _solved(solver, self._task(states, tol, seed), budget, progress)

        # The first axis of a field's table is time, of which a chain needs only one value.
        laws = outcome.solution.law.map(lambda array: array[None])
        errors = np.asarray(outcome.solution.error)[None]
        # A table's breaks are where its laws may not be smooth along an axis. A chain's table declares none.
        no_breaks = np.zeros(0)
        table = LawTable(axes=(np.zeros(1), states), breaks=(no_breaks, no_breaks), laws=laws, errors=errors)
        tabulated = SolvedField(table, float(errors.max()), outcome.task.tol, outcome)
        return tabulated.as_field(self._problem.layout, np.zeros(1), is_stationary=True, is_discrete=True)

    def _task(self, states: np.ndarray, tol: float, seed: object) -> Task:
        """Checks the user's `tol` and `seed`, and returns the task of finding the whole law from these states."""
        _refuse_if(is_staging() or is_traced(seed))
        starts = states.reshape(-1, 1).astype(float)  # a state's index is its one component
        return Task(self._problem, starts, positive_number("tol", tol), as_key_data(seed))


def _solved(solver: Solver | None, task: Task, budget: float, progress: bool | None) -> Outcome:
    """Checks the user's `budget`, and solves the task in float64."""
    with jax.enable_x64(True):
        return choice.solve(solver, task, positive_number("budget", budget), progress)


def _refuse_if(is_transformed: bool) -> None:
    """Raises the error for a chain that is used under `jit`, `vmap` or `grad`, if it is."""
    if is_transformed:
        raise SolverError("A MarkovChain is solved on the host: use it outside jit, vmap and grad.")
