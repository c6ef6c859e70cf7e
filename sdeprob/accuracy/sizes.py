"""A solver's sizes: the arguments that set its error and its cost."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

from sdeprob._runtime.arrays import positive_number, whole_number
from sdeprob.accuracy.error_rules import richardson_factor
from sdeprob.accuracy.solution import ErrorSource

SolverType = TypeVar("SolverType", bound=Any)


class Sizes(Mapping[str, Any]):
    """The values of some of a solver's arguments, by name. It is immutable, and `sizes.steps` is `sizes["steps"]`.

    A size is `None` if the task has no use for it. Among the sizes that a user gave, it is `None` if it was left out.
    """

    def __init__(self, /, **values: Any):
        self._values = values

    def replace(self, /, **changes: Any) -> "Sizes":
        """Returns a copy with these sizes changed or added."""
        return Sizes(**self._values | changes)

    def __getattr__(self, name: str) -> Any:
        try:
            # While an instance is being copied or unpickled it has no `_values`, and to ask for those would recurse.
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._values.items() if value is not None)


def even(count: float) -> int:
    """Rounds a count up to an even number, which can be halved to estimate an error."""
    return 2 * math.ceil(count / 2)


def grown_to_even(count: int, factor: float) -> int:
    """Returns `count * factor`, rounded up to an even number."""
    return even(count * factor)


class Size(NamedTuple):
    """How one size affects the error, and how it is grown.

    Attributes:
        name: The name of the solver's argument.
        first: The value to try first, or `None` if the task has no use for this size.
        order: The error falls as the size to the power `-order`.
        least: The smallest value with which the solver can run.
        factor: The error, over the change in the law when the size is halved.
        grown: Returns the value to use for about so many times a count.
        most: The value beyond which it is never grown.
    """

    name: str
    first: int | None
    order: float
    least: int
    factor: float
    grown: Callable[[int, float], int] = grown_to_even
    most: float = math.inf

    @property
    def source(self) -> ErrorSource:
        """The source of error that this size reduces."""
        return ErrorSource(self.name, self.name)


@runtime_checkable
class Countable(Protocol):
    """An argument that is no number, and yet is a size, as a family of features is."""

    @property
    def count(self) -> int | None:
        """Its size, or `None` if that is left to be chosen."""

    def _resized(self, count: int) -> Self:
        """Returns an argument of the same kind, with this count."""


def size(first: int, order: float, *, least: int = 1, factor: float | None = None) -> Any:
    """Declares a field of a `Solver`: a whole number that is chosen to meet the tolerance, unless the user gives it.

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
    factor = richardson_factor(order) if factor is None else positive_number("factor", factor)
    first = whole_number("first", first, least=least)
    declared = Size("", first, order, least, factor)  # `sizes_of` fills in the name, which is that of the field
    return dataclasses.field(default=None, metadata={Size: declared})


def sizes_of(solver: Any) -> dict[str, Size]:
    """Returns the sizes that the solver's class declares with `size`, by name."""
    declared = (field for field in dataclasses.fields(solver) if Size in field.metadata)
    return {field.name: field.metadata[Size]._replace(name=field.name) for field in declared}


def count_of(solver: Any, name: str) -> int:
    """Returns the value of one of the solver's sizes, or 0 if it is left out."""
    value = getattr(solver, name)
    # The plain cases are tried first, since checking for a protocol is slow.
    if value is None or isinstance(value, int) or not isinstance(value, Countable):
        return value or 0
    return value.count or 0


def resized(solver: SolverType, sizes: Mapping[str, Any]) -> SolverType:
    """Returns a copy of the solver with these arguments. A `Countable` keeps its kind, and changes its count."""
    changes = dict(sizes)
    for name, count in sizes.items():
        given = getattr(solver, name)
        if count and given is not None and isinstance(given, Countable):
            changes[name] = given._resized(count)
    return dataclasses.replace(solver, **changes) if changes else solver
