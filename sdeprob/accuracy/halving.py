"""Estimating the error by solving again with each size halved in turn, and growing the sizes from those errors.

A *level* is one set of sizes. The first is the finest, and each later one halves one more size, so two neighbouring
levels show the error from the one size in which they differ.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.growth import INDEPENDENT_ORDER
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Shifts, Solution
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein

MOST_BYTES = 2**31  # the memory that one solve may need
SECONDS_FOR_EACH_START = 2e-4  # that it takes to compare the laws of the levels

_AIM = 0.8  # of the tolerance, since orders of convergence are not exact
_MOST_REDUCTION = 9  # by which one run tries to reduce an error; beyond that, its order cannot be trusted
_LEAST_GROWTH = 1.25  # of a size that grows at all, before any damping
_LEAST_USEFUL_GROWTH = 1.15  # after damping, below which a run would not be worth repeating
_DAMPINGS = np.linspace(1, 0.2, 9)  # powers of the wanted growth, which are tried until one fits the budget
_HOPELESS = 10  # tolerances, of an error that no size reduces, at which refining stops
_STORAGE = ErrorSource("storage")  # the error of keeping a law in fewer cells than it was solved in


class Cost(NamedTuple):
    """The cost of one solve: its time in nominal seconds, and its memory in bytes."""

    seconds: float
    memory: float


class Halving(NamedTuple):
    """The choice of sizes for an estimator whose run is one solve at each of several *levels*.

    Attributes:
        estimator: The estimator, which has the task and the sizes that the user fixed.
        sizes: The sizes that are halved and grown.
        cost: Returns the cost of the solve at one level.
    """

    estimator: Estimator
    sizes: Sequence[Size]
    cost: Callable[[Sizes], Cost]

    def first(self) -> Sizes:
        """Returns the sizes of the first run. Under `jit`, `vmap` or `grad` the user must have given them all."""
        self.estimator.require_fixed(size.name for size in self.sizes if size.first)
        return self._first_or_given()

    def levels(self, sizes: Sizes) -> dict[Size | None, Sizes]:
        """Returns these sizes under `None`, and under each size the level before it with that size halved.

        A size that is too small to halve is doubled instead.

        For example, the levels of `paths=1024, steps=16` are that, then `paths=1024, steps=8`, and then
        `paths=512, steps=8`.
        """
        levels: dict[Size | None, Sizes] = {None: sizes}
        # Sizes are halved from the last to the first. But a number of samples waits until the end, so that the other
        # sizes are compared with the least noise. The sort is stable, and so changes the order in no other way.
        last_to_first = self.sizes[::-1]
        for size in sorted(last_to_first, key=lambda size: size.order <= INDEPENDENT_ORDER):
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
        """Returns the sizes for the next run, or `None` if no useful growth fits the budget and the memory.

        Each size that the user left out grows by what its error asks for, or by as much of that as fits.
        """
        wanted = self._wanted_factors(solution)
        factors = {size: max(factor, _LEAST_GROWTH) for size, factor in wanted.items() if factor > 1}
        for damping in _DAMPINGS:
            damped = {size: factor**damping for size, factor in factors.items()}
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
        goal = _common_goal(list(errors.values()), _AIM * self.estimator.task.tol)
        return {size: min(error / goal, _MOST_REDUCTION) ** (1 / size.order) for size, error in errors.items()}

    def _errors_to_remove(self, solution: Solution) -> dict[Size, float]:
        """Returns the error that is charged to each size that may grow. It is empty if no growth could help.

        A size is *free* if the user left it out and some source names it. Each source counts at its worst start, and
        `ErrorSource.size` decides where it goes:

        - The name of a free size: it is charged to that size.
        - The name of a size that the user fixed, or `""`: it is charged to none, since no growth reduces it.
        - `None`: the free sizes share it equally, unless an error of the second kind exceeds the tolerance.
        """
        tol = self.estimator.task.tol
        by_name: dict[str | None, float] = {}
        for source in solution.errors:
            # A source with advice and no size needs the user to act, so beyond this limit more work cannot make the
            # result useful.
            if source.advice and not source.size and solution.worst(source) > _HOPELESS * tol:
                return {}
            by_name[source.size] = by_name.get(source.size, 0) + solution.worst(source)
        # After these pops, `by_name` holds only the errors of the second kind.
        of_no_size = by_name.pop(None, 0)
        free = [size for size in self.sizes if size.name in by_name and not count_of(self.estimator.given, size.name)]
        errors = {size: by_name.pop(size.name) for size in free}
        largest_of_a_fixed_size = max(by_name.values(), default=0)
        # The free sizes share the errors of no size, unless a fixed size is too small, which is the likelier cause.
        if largest_of_a_fixed_size <= tol:
            errors = {size: error + of_no_size / len(free) for size, error in errors.items()}
        if not np.isfinite(list(errors.values())).all():  # nothing is known of the cause, so all sizes grow alike
            # An error of `tol` is above each size's share of the goal, so each grows by a modest factor.
            return dict.fromkeys(free, tol)
        return errors

    def _first_or_given(self) -> Sizes:
        """Returns each size as the user gave it, or else at its first value. One that the task cannot use is `None`."""
        given = self.estimator.given
        return Sizes(**{size.name: size.first and (count_of(given, size.name) or size.first) for size in self.sizes})


def halved(count: int, size: Size) -> int:
    """Returns half the count, or twice it if half would be too few.

    Either way the result is a second run whose size differs by a factor of 2, from which the error can be estimated.
    """
    return count // 2 if count // 2 >= size.least else 2 * count


def with_richardson_errors(law: QuantileFunction, levels: Mapping[Size | None, QuantileFunction]) -> Solution:
    """Returns `law` with the errors that the levels show. It is the finest level's law, or that in fewer cells.

    Each size's error is its Richardson factor, times the distance between the two levels that differ in that size.
    """
    halved_sizes = [size for size in levels if size is not None]
    pairs = dict(zip(halved_sizes, itertools.pairwise(levels.values()), strict=True))
    scale = law.scale()
    errors = {size.source: relative(size.factor * wasserstein(*pair), scale) for size, pair in pairs.items()}
    if law is not levels[None]:
        errors[_STORAGE] = relative(wasserstein(law, levels[None]), scale)

    # The new axis is that of the forms in `Shifts`. Each size has one, which is the change between its two levels.
    def bias() -> Shifts:
        return {size.source: law.cell_shifts(*pair)[:, None] for size, pair in pairs.items()}

    return Solution(law, errors, bias)


def _common_goal(errors: list[float], total: float) -> float:
    """Returns the level to which the larger errors must be cut, for all of them to add up to `total`.

    An error that is below that level already leaves the rest of its share to the others.

    For the errors 1, 5 and 9 and a total of 7, it is 3, since `1 + 3 + 3 = 7`.
    """
    ordered = sorted(errors)
    # Each candidate leaves so many of the smallest errors as they are, and divides the rest evenly.
    candidates = [(total - sum(ordered[:kept])) / (len(ordered) - kept) for kept in range(len(ordered))]
    return max(candidates)


def _grown(size: Size, count: int, factor: float) -> int:
    """Returns the count grown by about this factor, up to the size's limit. A count beyond the limit stays as it is."""
    return int(max(min(size.grown(count, factor), size.most), count))
