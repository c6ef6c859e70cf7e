"""Estimating the error by solving again with each size halved in turn, and growing the sizes from that."""

import abc
import itertools
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.estimator import Estimator, S
from sdeprob.accuracy.sizes import Size, count_of, resized, sizes_of
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein

MOST_BYTES = 2**31
_AIM = 0.8  # of the tolerance, since orders of convergence are not exact
_MOST_REDUCTION = 9  # by which one level tries to reduce an error; beyond that, its order cannot be trusted
_STORAGE = ErrorSource("storage")


class Cost(NamedTuple):
    seconds: float  # nominal
    memory: float  # bytes


class Halving(Estimator[S]):
    @abc.abstractmethod
    def cost(self, solver: S) -> Cost:
        """Of one level."""

    @cached_property
    def sizes(self) -> list[Size]:
        return sizes_of(self.given)

    def first_sizes(self) -> dict[str, int | None]:
        """One that this task does not use is `None`."""
        return {size.name: size.first for size in self.sizes}

    def grown(self, name: str, count: int, factor: float) -> int:
        return 2 * math.ceil(count * factor / 2)

    def levels(self, solver: S) -> dict[Size | None, S]:
        """The solver under `None`, and under each size the level before with that size halved."""
        levels: dict[Size | None, S] = {None: solver}
        # A number of samples comes last, so that the other sizes are compared with the least noise.
        for size in sorted(self.sizes, key=lambda size: size.order > 0.5)[::-1]:
            if count := count_of(solver, size.name):
                other = count // 2 if count // 2 >= size.least else 2 * count
                levels[size] = resized(list(levels.values())[-1], {size.name: other})
        return levels

    def unsupported(self) -> str | None:
        solver = self._filled(self.first_sizes())
        if (needed := self.cost(solver).memory) > MOST_BYTES:
            return f"{solver!r} needs {needed / 2**30:.3g} GB, and the limit is {MOST_BYTES / 2**30:g}; lower its sizes"
        return None

    def first(self, budget: float) -> S:
        counts = self.first_sizes()
        self.require_fixed([name for name, count in counts.items() if count])
        return self._filled(counts)

    def seconds(self, solver: S) -> float:
        return sum(self.cost(level).seconds for level in self.levels(solver).values()) + 2e-4 * len(self.task.starts)

    def finer(self, solver: S, solution: Solution, budget: float) -> S | None:
        tol = self.task.tol
        by_size = dict[str | None, float]()
        for source in solution.errors:
            by_size[source.size] = by_size.get(source.size, 0) + solution.worst(source)
        rest = by_size.pop(None, 0)
        free = [s for s in self.sizes if s.name in by_size and not count_of(self.given, s.name)]
        if not free or any(one.advice and not one.size and solution.worst(one) > 10 * tol for one in solution.errors):
            return None
        needs = {size: by_size.pop(size.name) for size in free}
        if max(by_size.values(), default=0) <= tol:  # otherwise a fixed size is the likelier cause of the rest
            needs = {size: need + rest / len(free) for size, need in needs.items()}
        if not np.isfinite(list(needs.values())).all():
            needs = dict.fromkeys(free, tol)
        # A source that is already small leaves its share of the tolerance to the others.
        ordered = sorted(needs.values())
        goal = max((_AIM * tol - sum(ordered[:small])) / (len(free) - small) for small in range(len(free)))
        factors = {size.name: min(need / goal, _MOST_REDUCTION) ** (1 / size.order) for size, need in needs.items()}
        for damping in np.linspace(1, 0.2, 9):
            growth = {name: max(factor, 1.25) ** damping for name, factor in factors.items() if factor > 1}
            if max(growth.values(), default=0) < 1.15:
                break
            finer = resized(solver, {name: self.grown(name, count_of(solver, name), by) for name, by in growth.items()})
            is_larger = any(count_of(finer, name) > count_of(solver, name) for name in growth)
            if is_larger and self.seconds(finer) <= budget and self.cost(finer).memory <= MOST_BYTES:
                return finer
        return None

    def _filled(self, counts: dict[str, int | None]) -> S:
        return resized(self.given, {name: n and (count_of(self.given, name) or n) for name, n in counts.items()})


def with_richardson_errors(law: QuantileFunction, levels: dict[Size | None, QuantileFunction]) -> Solution:
    """`law`, which stands for the finest level, with the errors that the others show."""
    pairs = dict(zip(filter(None, levels), itertools.pairwise(levels.values()), strict=True))
    scale = law.scale()
    errors = {size.source: relative(size.factor * wasserstein(*pair), scale) for size, pair in pairs.items()}
    if law is not levels[None]:
        errors[_STORAGE] = relative(wasserstein(law, levels[None]), scale)
    return Solution(law, errors, lambda: {size.source: law.cell_shifts(*pair)[:, None] for size, pair in pairs.items()})
