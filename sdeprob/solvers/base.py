"""What every solver offers the refiner."""

import abc
import dataclasses
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from sdeprob.arrays import Array
from sdeprob.laws.estimate import ByDraw
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import Sample, Target
from sdeprob.method import Method

OnProgress = Callable[[float], Any]  # called with each further share of the work that is done


def part_of(report: OnProgress, weight: float, share: float) -> None:
    report(weight * share)


class Task(NamedTuple):
    problem: Any  # a `Problem`, or the `FiniteProblem` of a Markov chain
    starts: Array  # shape (n, d)
    tol: float
    key: Array
    is_traced: bool = False
    times: Array = None  # of the starts, where they are not all at t0
    covered: Array = None  # further starts at t0 that a grid or a network must cover, though not to the tolerance
    kept: Array = None  # the times at which a field needs the solution
    target: Target | None = None  # the statistic whose error the tolerance bounds

    @property
    def start_times(self) -> Array:
        return np.full(len(self.starts), self.problem.t0) if self.times is None else self.times


class Solution(NamedTuple):
    """The outcome of one run at fixed sizes. Arrays have one row for each start."""

    law: QuantileFunction
    errors: dict[str, Array]  # by source, in the measure of `distance`
    bias: Callable[[], dict[str, Array]]  # as in `Estimate`, by source; most solutions never need it
    draws: Array = None
    findings: Any = None  # whatever else helps the same solver choose its next sizes
    particles: Array = None
    diagnostics: Any = None
    sample: Sample | None = None
    by_draw: Callable[[], ByDraw] | None = None

    @property
    def error(self) -> Array:
        return sum(self.errors.values())


@dataclasses.dataclass(frozen=True, repr=False)
class Solver(Method, abc.ABC):
    """A method and its sizes. A size left as `None` is chosen to meet the tolerance.

    Work is counted in nominal seconds on two CPU cores, computed from sizes and never from a clock,
    so that results repeat.
    """

    @abc.abstractmethod
    def _objection(self, task: Task) -> str | None:
        """Why this solver cannot take the task, found without allocating."""

    @abc.abstractmethod
    def _first(self, task: Task, budget: float) -> Self:
        """The sizes to try first, all filled in."""

    @abc.abstractmethod
    def _seconds(self, task: Task) -> float:
        """The work of one run."""

    @abc.abstractmethod
    def _forecast(self, task: Task) -> float:
        """The work that reaching the tolerance is likely to take."""

    @abc.abstractmethod
    def _run(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        """Solve at these sizes. The solution before, if any, may be built on."""

    @abc.abstractmethod
    def _next(self, given: Self, task: Task, solution: Solution, budget: float) -> Self | None:
        """Better sizes that keep the user's `given` ones and fit the work left, if there are any."""

    @abc.abstractmethod
    def _advice(self, given: Self, task: Task, solution: Solution) -> str:
        """What to change, when the last solution missed the tolerance."""

    def _lacking(self, sizes: list[str]) -> str:
        return (
            f"Under jit, vmap or grad the solver's sizes must be fixed, and it lacks {' and '.join(sizes)}. "
            "Evaluate once outside the transformation and pass solver=returns.solver, "
            f"or give sp.{self._name}({', '.join(f'{name}=...' for name in sizes)})."
        )

    def __repr__(self) -> str:
        shown = (
            f"{name}={value:g}" if isinstance(value, float) else f"{name}={textwrap.shorten(str(value), 200)}"
            for name, value in self._arguments().items()
        )
        return f"{self._name}({', '.join(shown)})"
