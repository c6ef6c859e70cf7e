"""The protocol of an estimator, which is one solver at work on one task.

`solving.solve` asks it for `first` sizes, has it `run` at those, and then asks for `finer` ones until the error of a
run meets the tolerance. All that a run finds is in its `Solution`.
"""

import abc
import dataclasses
import math
from collections.abc import Iterable
from typing import ClassVar

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.sizes import Sizes, count_of, resized
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction

_RUNS_TO_CONVERGE = 3  # the usual work of reaching a tolerance, over that of the first run


@dataclasses.dataclass(eq=False)
class Estimator(abc.ABC):
    """One solver at work on one task.

    Every estimator is a direct subclass, and a dataclass, so that `dataclasses.replace` gives it another task.

    Attributes:
        given: The solver as the user gave it. It names the method in messages, and has the sizes that must stay fixed.
        task: The laws that are wanted, and their tolerance.
        is_traceable: Whether `run` is pure JAX. If not, a call under `jit` or `vmap` runs it on the host.
    """

    given: Solver
    task: Task

    is_traceable: ClassVar[bool] = False

    @abc.abstractmethod
    def first(self, budget: float) -> Sizes:
        """Returns the sizes of the first run, for a budget in nominal seconds."""

    @abc.abstractmethod
    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of a run at these sizes."""

    @abc.abstractmethod
    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Returns the laws at these sizes, with their errors."""

    @abc.abstractmethod
    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns better sizes that keep the given ones and fit the budget that is left, if there are any."""

    def unsupported(self) -> str | None:
        """Returns the reason why it cannot take the task, if there is one. It allocates nothing."""
        return None

    def forecast(self) -> float:
        """Returns the nominal time that reaching the tolerance is likely to take.

        `solvers/choice.py` ranks the estimators by it, when the user names no solver.
        """
        return _RUNS_TO_CONVERGE * self.seconds(self.first(math.inf))

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        """Returns what the user should change, when the last run has missed the tolerance."""
        # A source with advice of its own comes first if it misses the tolerance by itself, even where another is
        # larger. Otherwise the advice is for the largest error that some size reduces.
        for source in solution.errors:
            if source.advice and solution.worst(source) > self.task.tol:
                return source.advice
        sources_with_a_size = [source for source in solution.errors if source.size]
        largest = max(sources_with_a_size, key=solution.worst, default=None)
        if largest and largest.advice:
            return largest.advice
        if largest and largest.size and count_of(self.given, largest.size):  # the user has fixed that size
            return f"Raise {largest.size}, or leave it out."
        return "Raise budget or tol."

    def finer_law(self, sizes: Sizes, budget: float) -> QuantileFunction | None:
        """Returns the law at the full resolution of these sizes, if `run` gives a coarser one and the budget allows."""
        return None

    def solver_at(self, sizes: Sizes) -> Solver:
        """Returns the given solver with these sizes filled in."""
        return resized(self.given, sizes)

    def require_fixed(self, names: Iterable[str]) -> None:
        """Raises an error under `jit`, `vmap` or `grad`, where no size can be chosen, unless these sizes were given."""
        if not self.task.is_traced:
            return
        if missing := [name for name in names if not count_of(self.given, name)]:
            raise SolverError(
                f"Under jit, vmap or grad the solver's sizes must be fixed, and it lacks {' and '.join(missing)}. "
                "Evaluate once outside the transformation and pass solver=returns.solver, "
                f"or give {type(self.given).__name__}({', '.join(f'{name}=...' for name in missing)})."
            )
