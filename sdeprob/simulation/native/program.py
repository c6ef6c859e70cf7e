"""The form in which the compiler holds a function: blocks of operations on values, with no calls left.

An inner block may use any value of the blocks around it. Each value lists the values that it depends on, which tells
both whether it is needed and whether it varies between paths.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Unsupported(Exception):
    """The function does something that the compiler has no rule for, or that XLA does better."""


@dataclass(eq=False, slots=True)
class Value:
    """An array of one path.

    Attributes:
        depth: The depth of the block that computes it, where the outermost is 0.
        sources: The values that it depends on.
        constant: Its elements, if they are written in the function.
        is_shared: Whether it is the same for all paths in a vector, even if its sources are not.
        varies: Whether it may differ between paths. `FlatProgram.analyse` sets this.
        is_needed: Whether a result depends on it. `FlatProgram.analyse` sets this too.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    depth: int
    sources: list[Value] = field(default_factory=list)
    constant: np.ndarray | None = None
    is_shared: bool = False
    varies: bool = False
    is_needed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Operation:
    """One primitive. `rule` acts on tensors, or if the operation has an `elementwise_cost`, on scalars."""

    rule: Callable[..., Any]
    inputs: list[Value]
    outputs: list[Value]
    elementwise_cost: int = 0
    gives_a_list: bool = False


@dataclass(eq=False)
class Block:
    """Statements that run in order, and the values that they give to the statement around them."""

    repeats: bool  # whether it may run many times for each run of the block around it
    statements: list[Statement] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class Loop:
    """While the result of `test` holds for a path, its `carried` values become the first results of `body`.

    They begin as `inputs`, and end as the first `outputs`. The body's other results are stacked into the other
    outputs, in the rows that `row` gives.
    """

    inputs: list[Value]
    carried: list[Value]
    test: Block
    body: Block
    outputs: list[Value]
    row: Value | None = None


@dataclass(eq=False)
class Branch:
    """The outputs are the results of the case that `index` numbers."""

    index: Value
    cases: list[Block]
    outputs: list[Value]


@dataclass(eq=False)
class Memoised:
    """A block whose outputs are uniform, and are the same whenever the integers in `keys` are."""

    keys: list[Value]
    block: Block
    outputs: list[Value]


Statement = Operation | Loop | Branch | Memoised


@dataclass(eq=False)
class FlatProgram:
    """A whole function. `setup` runs once, on what all paths share, and `path` then runs for each vector of paths.

    The function's inputs are the `shared` values, and then those that it has `per_path`.
    """

    shared: list[Value]
    per_path: list[Value]
    setup: Block
    path: Block
    constants: list[Value]
    memoised: list[Memoised] = field(default_factory=list)
    readers: Counter[Value] = field(default_factory=Counter)  # how often each value is used by a needed one

    def analyse(self) -> None:
        """Marks the values that the results need, and those of them that vary between paths.

        A value varies if it depends on a per-path input, other than through one that `is_shared`. The counts in
        `readers` tell later stages whether anything outside a group of statements reads a value.
        """
        dependents = defaultdict(list)
        for value in _reached(self.path.results, lambda value: value.sources):
            value.is_needed = True
            for source in value.sources:
                dependents[source].append(value)

        def varying_with(value: Value) -> list[Value]:
            return [dependent for dependent in dependents[value] if not dependent.is_shared]

        for value in _reached(self.per_path, varying_with):
            value.varies = True
        self.readers.update({value: len(others) for value, others in dependents.items()})
        self.readers.update(self.path.results)


def _reached(first: Sequence[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """Returns the first values, their neighbours, the neighbours of those, and so on."""
    reached = set(first)
    pending = list(first)
    while pending:
        for value in neighbours(pending.pop()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached
