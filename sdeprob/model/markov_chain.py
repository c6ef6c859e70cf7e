"""`MarkovChain`: a finite Markov reward process in discrete time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import as_key_data, is_staging, is_traced, positive_number
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.fields.building import Tabulated
from sdeprob.analysis.fields.field import ReturnField
from sdeprob.analysis.fields.table import LawTable
from sdeprob.errors import SolverError
from sdeprob.laws.returns import Returns
from sdeprob.laws.targets import Target, checked_goal
from sdeprob.problem.finite import FiniteProblem, finite_problem
from sdeprob.solvers import choice


@dataclass(frozen=True, eq=False)
class MarkovChain:
    """The return is `Σ γⁿ reward[Xₙ]`, until the chain ends.

    Args:
        transition: A dense or SciPy sparse matrix: `[i, j]` is the chance of going from `i` to `j`.
            What a row lacks of 1 is the chance of ending.
        reward: What is paid on leaving each state: a number or a NumPyro distribution.
        discount_factor: γ, for each step.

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
        _require_concrete(is_traced(self.transition, self.reward, self.discount_factor))
        object.__setattr__(self, "_problem", finite_problem(self.transition, self.reward, self.discount_factor))

    def evaluate_returns(
        self,
        x0: Any = 0,
        *,
        solver: Solver | None = None,
        tol: float = 0.01,
        target: Target | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> Returns:
        """The law of the return from the state with index `x0`, or from each of several. The rest is as for `Model`."""
        _require_concrete(is_traced(x0))
        starts = self._problem.indices("x0", x0)
        return self._solved(starts, solver, tol, seed, progress, budget, checked_goal(target, atol, rtol)).as_returns(
            starts.shape
        )

    def solve(
        self,
        solver: Solver | None = None,
        *,
        tol: float = 0.01,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> ReturnField:
        """The law of the return from every state."""
        states = np.arange(self._problem.size, dtype=float)
        outcome = self._solved(states, solver, tol, seed, progress, budget)
        laws = outcome.solution.law.map(lambda array: array[None])
        errors = outcome.solution.error[None]
        table = LawTable((np.zeros(1), states), (np.zeros(0),) * 2, laws, errors)
        tabulated = Tabulated(table, float(errors.max()), outcome.task.tol, outcome)
        return tabulated.as_field(self._problem.layout, np.zeros(1), is_stationary=True, is_discrete=True)

    def _solved(
        self,
        starts: np.ndarray,
        solver: Any,
        tol: float,
        seed: Any,
        progress: bool | None,
        budget: float,
        goal: Mapping[str, Any] = {},
    ) -> Outcome:
        _require_concrete(is_staging() or is_traced(seed))
        task = Task(self._problem, starts.reshape(-1, 1).astype(float), positive_number("tol", tol), as_key_data(seed))
        task = task._replace(**goal)
        with jax.enable_x64(True):
            return choice.solve(solver, task, positive_number("budget", budget), progress)


def _require_concrete(is_transformed: bool) -> None:
    if is_transformed:
        raise SolverError("A MarkovChain is solved on the host: use it outside jit, vmap and grad.")
