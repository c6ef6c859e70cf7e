"""Solvers that estimate their error by solving again with each size halved in turn."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein
from sdeprob.solvers.base import OnProgress, Solution, Solver, Task
from sdeprob.solvers.hosted import on_the_host

MOST_BYTES = 2**31


class Size(NamedTuple):
    """An argument of a solver that controls one source of error."""

    name: str
    source: str
    order: float  # the error is expected to fall as the size to this power
    least: int
    share: float = 0.5  # the error, as a share of the change that halving brings: 1/3 at order 2, and 1 at order 1


class Cost(NamedTuple):
    seconds: float  # nominal
    memory: float  # bytes


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class LadderSolver(Solver):
    _DEAD_ENDS: ClassVar[Mapping[str, str]] = {}  # sources of error that no size mends, with the advice for each

    @property
    @abc.abstractmethod
    def _SIZES(self) -> tuple[Size, ...]: ...

    @abc.abstractmethod
    def _first_sizes(self, task: Task) -> dict[str, Any]:
        """The sizes to start from. One that this task does not use is `None`."""

    @abc.abstractmethod
    def _cost(self, task: Task) -> Cost:
        """Of one solve."""

    @abc.abstractmethod
    def _climb(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        """Solve on every rung of the ladder, with concrete numbers."""

    def _objection(self, task: Task) -> str | None:
        plan = self._filled(self._first_sizes(task))
        if (needed := plan._cost(task).memory) > MOST_BYTES:
            return f"{plan!r} needs {needed / 2**30:.3g} GB, and the limit is {MOST_BYTES / 2**30:g}; lower its sizes"
        return None

    def _first(self, task: Task, budget: float) -> Self:
        sizes = self._first_sizes(task)
        if task.is_traced and (missing := [name for name, size in sizes.items() if size and not self._size(name)]):
            raise SolverError(self._lacking(missing))
        return self._filled(sizes)

    def _filled(self, sizes: dict[str, Any]) -> Self:
        return self._resized({name: size and (self._size(name) or size) for name, size in sizes.items()})

    def _seconds(self, task: Task) -> float:
        return sum(plan._cost(task).seconds for plan in self._ladder().values()) + 2e-4 * len(task.starts)

    def _forecast(self, task: Task) -> float:
        return 3 * self._first(task, math.inf)._seconds(task)

    def _run(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        if task.is_traced:
            return on_the_host(self._name, lambda concrete: self._climb(concrete, report, None), task)
        return self._climb(task, report, previous)

    def _next(self, given: Self, task: Task, solution: Solution, budget: float) -> Self | None:
        worst = {source: error.max() for source, error in solution.errors.items()}
        free = [size for size in self._SIZES if size.source in worst and given._size(size.name) is None]
        if not free or any(worst.get(source, 0) > 10 * task.tol for source in self._DEAD_ENDS):
            return None
        # What no rung explains is laid on every size.
        rest = sum(error for source, error in worst.items() if all(size.source != source for size in self._SIZES))
        stuck = max((worst.get(size.source, 0) for size in self._SIZES if size not in free), default=0)
        needs = {size: worst[size.source] + rest / len(free) * (stuck <= task.tol) for size in free}
        if not np.isfinite(list(needs.values())).all():
            needs = dict.fromkeys(free, task.tol)
        # A source that is already small leaves its share of the tolerance to the others.
        goal = max(
            (0.8 * task.tol - sum(sorted(needs.values())[:small])) / (len(free) - small) for small in range(len(free))
        )
        factors = {size.name: min(need / goal, 9) ** (1 / size.order) for size, need in needs.items()}
        for restraint in np.linspace(1, 0.2, 9):
            growth = {name: max(factor, 1.25) ** restraint for name, factor in factors.items() if factor > 1}
            if max(growth.values(), default=0) < 1.15:
                break
            plan = self._resized({name: self._grown(name, factor) for name, factor in growth.items()})
            if plan != self and plan._seconds(task) <= budget and plan._cost(task).memory <= MOST_BYTES:
                return plan
        return None

    def _advice(self, given: Self, task: Task, solution: Solution) -> str:
        worst = {source: error.max() for source, error in solution.errors.items()}
        for source, advice in self._DEAD_ENDS.items():
            if worst.get(source, 0) > task.tol:
                return advice
        size = max(self._SIZES, key=lambda size: worst.get(size.source, 0))
        return f"Raise {size.name}, or leave it out." if given._size(size.name) else "Raise budget or tol."

    def _grown(self, name: str, factor: float) -> int:
        return 2 * math.ceil(self._size(name) * factor / 2)

    def _size(self, name: str) -> Any:
        return getattr(self, name)

    def _resized(self, sizes: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **sizes)

    def _ladder(self) -> dict[str, Self]:
        """This solver, and then for each source of error the one before with that size halved."""
        ladder = {"": self}
        for size in self._SIZES[::-1]:
            if count := self._size(size.name):
                # A size that cannot be halved is doubled, so that it still has a rival.
                other = count // 2 if count // 2 >= size.least else 2 * count
                ladder[size.source] = list(ladder.values())[-1]._resized({size.name: other})
        return ladder

    def _compared(self, law: QuantileFunction, rungs: dict[str, QuantileFunction]) -> Solution:
        """`law`, which stands for the first rung, with the errors that the others show."""
        shares, scale = {size.source: size.share for size in self._SIZES}, law.scale()
        pairs = dict(zip(list(rungs)[1:], itertools.pairwise(rungs.values()), strict=True))
        errors = {source: relative(shares[source] * wasserstein(*pair), scale) for source, pair in pairs.items()}
        if law is not rungs[""]:
            errors["storage"] = relative(wasserstein(law, rungs[""]), scale)
        return Solution(law, errors, lambda: {name: law.cell_shifts(*pair)[:, None] for name, pair in pairs.items()})
