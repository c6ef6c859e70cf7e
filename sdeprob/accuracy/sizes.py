"""A solver's sizes: the arguments that set its error and its cost."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from sdeprob._runtime.arrays import positive_number, whole_number
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.solvers.sketch_dp.features import Features

S = TypeVar("S", bound=Any)


class Size(NamedTuple):
    """The arguments of `size`, with the field's name."""

    name: str
    first: int
    order: float
    least: int
    factor: float

    @property
    def source(self) -> ErrorSource:
        return ErrorSource(self.name, self.name)


def size(first: int, order: float, *, least: int = 1, factor: float | None = None) -> Any:
    """A field of a `Solver`: a whole number that is chosen to meet the tolerance, unless the user gives it.

    Args:
        first: The value to try first.
        order: The error falls as the size to the power `-order`: 0.5 for a number of paths, 1 for Euler's steps.
        least: The smallest value with which the solver can run.
        factor: The error, over the change in the law when the size is halved. By default it is Richardson's
            `1 / (2 ** order - 1)`, and at least 0.5.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Tree(sp.Solver):
        ...     levels: int | None = sp.size(first=16, order=1)
    """
    least = whole_number("least", least)
    order = positive_number("order", order)
    factor = max(1 / (2 ** min(order, 2) - 1), 0.5) if factor is None else positive_number("factor", factor)
    declared = Size("", whole_number("first", first, least=least), order, least, factor)
    return dataclasses.field(default=None, metadata={Size: declared})


def sizes_of(solver: Any) -> list[Size]:
    return [one.metadata[Size]._replace(name=one.name) for one in dataclasses.fields(solver) if Size in one.metadata]


def count_of(solver: Any, name: str) -> int:
    """The value of a size, or 0 if it is left out. That of a family of features is their number."""
    value = getattr(solver, name)
    return (value.count if isinstance(value, Features) else value) or 0


def resized(solver: S, counts: Mapping[str, int | None]) -> S:
    def value(old: Any, count: int | None) -> Any:
        return old._resized(count) if isinstance(old, Features) and count else count

    changes = {name: value(getattr(solver, name), count) for name, count in counts.items()}
    return dataclasses.replace(solver, **changes) if changes else solver
