"""Estimating the error by solving again with each size halved in turn, and growing the sizes from those errors."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.growth import INDEPENDENT_ORDER
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Shifts, Solution
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein

MOST_BYTES = 2**31
_AIM = 0.8  # of the tolerance, since orders of convergence are not exact
_MOST_REDUCTION = 9  # by which one run tries to reduce an error; beyond that, its order cannot be trusted
_LEAST_GROWTH = 1.25  # of a size that grows at all, before any damping
_LEAST_USEFUL_GROWTH = 1.15  # after damping, below which a run would not be worth repeating
_DAMPINGS = np.linspace(1, 0.2, 9)  # powers of the wanted growth, which are tried until one fits the budget
_HOPELESS = 10  # tolerances, of an error that no size reduces, at which refining stops
SECONDS_FOR_EACH_START = 2e-4  # to compare the laws of the levels
_STORAGE = ErrorSource("storage")


class Cost(NamedTuple):
    """That of one solve, in nominal seconds and in bytes."""

    seconds: float
    memory: float


class Halving(NamedTuple):
    """The choice of sizes for an estimator whose run is one solve at each of several *levels*.

    Attributes:
        sizes: Those that are halved and grown.
        cost: Returns that of the solve at one level.
    """

    estimator: Estimator
    sizes: Sequence[Size]
    cost: Callable[[Sizes], Cost]

    def first(self) -> Sizes:
        self.estimator.require_fixed(size.name for size in self.sizes if size.first)
        return self._first_or_given()

    def levels(self, sizes: Sizes) -> dict[Size | None, Sizes]:
        """Returns these sizes under `None`, and under each size the level before it with that size halved.

        A size that is too small to halve is doubled instead.
        """
        levels: dict[Size | None, Sizes] = {None: sizes}
        # A number of samples comes last, so that the other sizes are compared with the least noise.
        for size in sorted(reversed(self.sizes), key=lambda size: size.order <= INDEPENDENT_ORDER):
            if count := sizes[size.name]:
                sizes = sizes.replace(**{size.name: halved(count, size)})
                levels[size] = sizes
        return levels

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of all the levels together."""
        solving = sum(self.cost(level).seconds for level in self.levels(sizes).values())
        return solving + SECONDS_FOR_EACH_START * len(self.estimator.task.starts)

    def unsupported(self) -> str | None:
        """Returns a reason if the first run would need too much memory."""
        sizes = self._first_or_given()
        needed = self.cost(sizes).memory
        if needed <= MOST_BYTES:
            return None
        solver = self.estimator.solver_at(sizes)
        return f"{solver!r} needs {needed / 2**30:.3g} GB, and the limit is {MOST_BYTES / 2**30:g}; lower its sizes"

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Grows each size that the user left out by what its error asks for, or by as much of that as fits."""
        factors = self._wanted_factors(solution)
        for damping in _DAMPINGS:
            damped = {size: max(factor, _LEAST_GROWTH) ** damping for size, factor in factors.items() if factor > 1}
            if max(damped.values(), default=0) < _LEAST_USEFUL_GROWTH:
                return None
            counts = {size.name: _grown(size, sizes[size.name], factor) for size, factor in damped.items()}
            finer = sizes.replace(**counts)
            if finer != sizes and self.estimator.seconds(finer) <= budget and self.cost(finer).memory <= MOST_BYTES:
                return finer
        return None

    def _wanted_factors(self, solution: Solution) -> dict[Size, float]:
        """Returns the factor by which each size that may grow should, to bring the errors' sum within the tolerance."""
        errors = self._errors_to_remove(solution)
        if not errors:
            return {}
        # An error that is already small leaves its share of the tolerance to the others.
        ordered = sorted(errors.values())
        room = _AIM * self.estimator.task.tol
        goal = max((room - sum(ordered[:small])) / (len(ordered) - small) for small in range(len(ordered)))
        return {size: min(error / goal, _MOST_REDUCTION) ** (1 / size.order) for size, error in errors.items()}

    def _errors_to_remove(self, solution: Solution) -> dict[Size, float]:
        """Returns the error that is charged to each size that may grow. It is empty if no growth could help."""
        tol = self.estimator.task.tol
        by_name: dict[str | None, float] = {}
        for source in solution.errors:
            if source.advice and not source.size and solution.worst(source) > _HOPELESS * tol:
                return {}
            by_name[source.size] = by_name.get(source.size, 0) + solution.worst(source)
        of_no_size = by_name.pop(None, 0)
        free = [size for size in self.sizes if size.name in by_name and not count_of(self.estimator.given, size.name)]
        errors = {size: by_name.pop(size.name) for size in free}
        # The free sizes share the errors of no size, unless a fixed size is too small, which is the likelier cause.
        if max(by_name.values(), default=0) <= tol:
            errors = {size: error + of_no_size / len(free) for size, error in errors.items()}
        return errors if np.isfinite(list(errors.values())).all() else dict.fromkeys(free, tol)

    def _first_or_given(self) -> Sizes:
        given = self.estimator.given
        return Sizes(**{size.name: size.first and (count_of(given, size.name) or size.first) for size in self.sizes})


def halved(count: int, size: Size) -> int:
    """Returns half the count, or twice it if half would be too few."""
    return count // 2 if count // 2 >= size.least else 2 * count


def with_richardson_errors(law: QuantileFunction, levels: Mapping[Size | None, QuantileFunction]) -> Solution:
    """Returns `law`, which is the finest level's or a copy of that in fewer cells, with the errors that the others show.

    Each size's error is its Richardson factor, times the distance between the two levels that differ in that size.
    """
    pairs = dict(zip(filter(None, levels), itertools.pairwise(levels.values()), strict=True))
    scale = law.scale()
    errors = {size.source: relative(size.factor * wasserstein(*pair), scale) for size, pair in pairs.items()}
    if law is not levels[None]:
        errors[_STORAGE] = relative(wasserstein(law, levels[None]), scale)

    def bias() -> Shifts:
        return {size.source: law.cell_shifts(*pair)[:, None] for size, pair in pairs.items()}

    return Solution(law, errors, bias)


def _grown(size: Size, count: int, factor: float) -> int:
    return int(max(min(size.grown(count, factor), size.most), count))
