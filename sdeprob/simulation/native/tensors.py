"""Arrays of scalars. A small one is a list of registers, and a large one is in memory and is visited by loops.

Every address is computed here, from indices that are proved or forced to be within range.
"""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sdeprob.simulation.native.code import Code
from sdeprob.simulation.native.scalars import (
    BOOL,
    INDEX,
    Scalar,
    Variable,
    clip,
    constant,
    counting,
    type_suffix,
    where,
)

MOST_IN_REGISTERS = 16  # elements of a tensor
_MOST_UNROLLED = 200  # instructions, past which the elements of a tensor share one copy of their code
_MOST_UNROLLED_TERMS = 32  # of a sum or another fold
_MOST_CHOICES = 32  # entries of a table, among which choosing is quicker than a gather


class DynamicIndex(NamedTuple):
    """An index that is known only at run time, with the least and the greatest value that it can have."""

    scalar: Scalar
    low: int
    high: int


Index: TypeAlias = int | DynamicIndex
Position: TypeAlias = tuple[Index, ...]
Shape: TypeAlias = tuple[int, ...]


class TensorSpec(NamedTuple):
    """The form of a tensor, and the code that it belongs to."""

    code: Code
    shape: Shape
    dtype: np.dtype
    varies: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def constant(self, value: float) -> Scalar:
        return constant(self.code, value, self.dtype)


def as_scalar(code: Code, index: Index) -> Scalar:
    return index.scalar if isinstance(index, DynamicIndex) else constant(code, index, INDEX)


def clamped(index: Index | Scalar, highest: int) -> Index:
    """Returns the nearest index from 0 to `highest`. A scalar may be of any integer type.

    It adds no instruction for a constant, or for a `DynamicIndex` whose bounds show that it is in range. This is what
    keeps a kernel from reading or writing outside an array.
    """
    if isinstance(index, Scalar):
        # With `highest` at 0 the answer is 0, even for an index that is not known.
        if index.known is not None or highest == 0:
            known = 0 if index.known is None else int(index.known)
            return min(max(known, 0), highest)
        # The bound must fit the index's own type, and the index is narrowed only once it is in range.
        within = clip(index, 0, min(highest, np.iinfo(index.dtype).max))
        return DynamicIndex(within.astype(INDEX), 0, highest)
    if isinstance(index, DynamicIndex):
        return index if index.low >= 0 and index.high <= highest else clamped(index.scalar, highest)
    return min(max(index, 0), highest)


def scaled(index: Index, factor: int, offset: Index = 0) -> Index:
    """Returns `factor * index + offset`.

    The bounds of a dynamic index are carried along, so that `clamped` can often prove it to be in range.
    """
    if not isinstance(index, DynamicIndex):
        if isinstance(offset, DynamicIndex):
            return scaled(offset, 1, int(factor * index))
        return int(factor * index + offset)
    low, high = sorted((factor * index.low, factor * index.high))
    if isinstance(offset, DynamicIndex):
        return DynamicIndex(index.scalar * factor + offset.scalar, low + offset.low, high + offset.high)
    return DynamicIndex(index.scalar * factor + offset, low + offset, high + offset)


def ravelled(position: Position, shape: Shape) -> Index:
    """Returns the place of an element in row-major order, with each of its indices forced within range."""
    place: Index = 0
    for index, size in zip(position, shape, strict=True):
        place = scaled(place, size, clamped(index, size - 1))
    return place


def unravelled(place: Index, shape: Shape) -> Position:
    """Returns the indices of the element that has this place in row-major order.

    The place must be within range, since the bounds of the indices take that for granted.
    """
    if not isinstance(place, DynamicIndex):
        return tuple(map(int, np.unravel_index(place, shape)))
    if len(shape) == 1:
        return (place,)
    quotients = [place.scalar / math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(DynamicIndex(quotient % size, 0, size - 1) for quotient, size in zip(quotients, shape, strict=True))


class Tensor(abc.ABC):
    """An array of one path, whose elements are read by their position. Subclasses differ in where they keep them."""

    def __init__(self, spec: TensorSpec):
        self.spec = spec
        self.shape = spec.shape

    def __getitem__(self, position: Position) -> Scalar:
        """Reads one element. An index that is out of range reads the nearest one."""
        # An empty tensor has no nearest element. Rules such as padding still read one, and then discard it.
        return self._element(position) if self.spec.size else self.spec.constant(0)

    @abc.abstractmethod
    def _element(self, position: Position) -> Scalar: ...


class InRegisters(Tensor):
    """A tensor that is a list of scalars, in row-major order."""

    def __init__(self, spec: TensorSpec, elements: Sequence[Scalar]):
        super().__init__(spec)
        self.elements = elements

    def _element(self, position: Position) -> Scalar:
        return _chosen(ravelled(position, self.shape), self.elements.__getitem__)


class OnDemand(Tensor):
    """A tensor whose elements are computed where they are read."""

    def __init__(self, spec: TensorSpec, element: Callable[[Position], Scalar]):
        super().__init__(spec)
        self._compute = element

    def _element(self, position: Position) -> Scalar:
        return self._compute(tuple(clamped(index, size - 1) for index, size in zip(position, self.shape, strict=True)))


class InMemory(Tensor):
    """A tensor in memory. Its elements are in row-major order, and the lanes of a varying one lie side by side.

    With no address, it gets new working memory. With one that `is_input`, it never changes.
    """

    def __init__(self, spec: TensorSpec, address: str | None = None, *, is_input: bool = False):
        super().__init__(spec)
        lanes = spec.code.lanes if spec.varies else 1
        if address is None:
            address = spec.code.scratch(spec.size * lanes * spec.dtype.itemsize)
        self.address = address
        self.is_input = is_input

    def __setitem__(self, position: Position, value: Scalar) -> None:
        """Writes one element. The position must be the same for all lanes, which are stored as one vector."""
        place = as_scalar(self.spec.code, ravelled(position, self.shape))
        assert not place.varies and not self.is_input and (self.spec.varies or not value.varies)
        store(value.in_all_lanes() if self.spec.varies else value, self._address_of(place))

    def _element(self, position: Position) -> Scalar:
        """Loads once if all lanes want one place. Otherwise it chooses among a few places, or gathers from many."""
        place = ravelled(position, self.shape)
        if not isinstance(place, DynamicIndex) or not place.scalar.varies:
            return self._load(place)
        if place.high - place.low < _MOST_CHOICES:
            return _chosen(place, self._load)
        code = self.spec.code
        # In a varying tensor, lane `l` of the element at the place `p` lies at `p * lanes + l`.
        offsets = place.scalar * code.lanes + lane_numbers(code) if self.spec.varies else place.scalar
        return gather(self.address, offsets, self.spec.dtype)

    def _load(self, place: Index) -> Scalar:
        """Reads the element at a place in row-major order that is the same for all lanes."""
        code, _, dtype, varies = self.spec
        stored = _stored_type(dtype)
        load = f"load {code.type(stored, varies)}, ptr {self._address_of(as_scalar(code, place))}, align 1"
        # An input never changes, so its loads may be merged. Working memory must be read again each time.
        name = code.pure(load + ", !invariant.load !{}") if self.is_input else code.impure(load)
        return Scalar(code, name, stored, varies).astype(dtype)

    def _address_of(self, place: Scalar) -> str:
        code, _, dtype, varies = self.spec
        return code.pure(f"getelementptr {code.type(_stored_type(dtype), varies)}, ptr {self.address}, {place.typed}")


def store(value: Scalar, address: str) -> None:
    value.code.statement(f"store {value.astype(_stored_type(value.dtype)).typed}, ptr {address}, align 1")


def gather(address: str, offsets: Scalar, dtype: np.dtype) -> Scalar:
    """Reads for each lane the element at its own offset. The caller answers for the offsets being within range.

    `offsets` is a varying scalar, and counts elements. LLVM has only a masked gather, so every lane is enabled, and
    `blank` gives only the type and the unused value for disabled lanes.
    """
    code = offsets.code
    blank = constant(code, 0, _stored_type(dtype)).in_all_lanes()
    addresses = code.pure(f"getelementptr {code.type(blank.dtype, False)}, ptr {address}, {offsets.typed}")
    everywhere = constant(code, True, BOOL).in_all_lanes()
    arguments = [(f"<{code.lanes} x ptr>", addresses), ("i32", "1"), (everywhere.type, everywhere.name)]
    function = f"llvm.masked.gather.{type_suffix(blank)}.v{code.lanes}p0"
    name = code.impure(code.call(function, blank.type, [*arguments, (blank.type, blank.name)]))
    return Scalar(code, name, blank.dtype, True).astype(dtype)


def lane_numbers(code: Code) -> Scalar:
    """Returns the varying scalar that is 0 in the first lane, 1 in the second, and so on."""
    return Scalar(code, "<" + ", ".join(f"i32 {lane}" for lane in range(code.lanes)) + ">", INDEX, True)


def is_unrolled(size: int, cost: int) -> bool:
    """Whether so many elements, of about `cost` instructions each, get code of their own."""
    return size <= 1 or (size <= MOST_IN_REGISTERS and size * cost <= _MOST_UNROLLED)


@contextlib.contextmanager
def looping_over(code: Code, shape: Shape) -> Iterator[Position]:
    """The instructions within it run for each position of an array of this shape."""
    with contextlib.ExitStack() as loops:
        yield tuple(
            0 if size == 1 else DynamicIndex(loops.enter_context(counting(code, size)), 0, size - 1) for size in shape
        )


def for_each(code: Code, shape: Shape, act: Callable[[Position], None], cost: int = 1) -> None:
    """Acts on each position of an array of this shape: unrolled if that is short, and otherwise in a loop."""
    if is_unrolled(math.prod(shape), cost):
        for position in np.ndindex(shape):
            act(position)
    else:
        with looping_over(code, shape) as position:
            act(position)


def tabulated(spec: TensorSpec, element: Callable[[Position], Scalar], cost: int = 1) -> Tensor:
    """Returns a tensor whose elements are all computed now. `cost` is the rough number of instructions for one."""
    if is_unrolled(spec.size, cost):
        return InRegisters(spec, [element(position) for position in np.ndindex(spec.shape)])
    return copied(OnDemand(spec, element), cost)


def viewed(spec: TensorSpec, element: Callable[[Position], Scalar]) -> Tensor:
    """Returns a tensor whose elements cost nothing but their index. Those of a large one are not copied.

    It is for rules that only rearrange a tensor. `element` may be called again at every read, so work that costs more
    belongs in `tabulated`.
    """
    return tabulated(spec, element) if spec.size <= MOST_IN_REGISTERS else OnDemand(spec, element)


def copied(tensor: Tensor, cost: int = 1) -> InMemory:
    """Returns a copy of the tensor in new working memory."""
    result = InMemory(tensor.spec)
    fill(result, tensor.__getitem__, cost)
    return result


def fill(tensor: InMemory, element: Callable[[Position], Scalar], cost: int = 1) -> None:
    """Sets every element of a tensor in memory."""

    def set_element(position: Position) -> None:
        tensor[position] = element(position)

    for_each(tensor.spec.code, tensor.shape, set_element, cost)


def fold(
    count: int, initial: Sequence[Scalar], step: Callable[[Index, Sequence[Scalar]], Sequence[Scalar]], varies: bool
) -> Sequence[Scalar]:
    """Returns the totals after `totals = step(index, totals)` for each index below `count`.

    A short fold is unrolled, and a long one is a loop. `varies` says whether the totals may come to vary, which a loop
    must know beforehand.
    """
    if count <= _MOST_UNROLLED_TERMS:
        for index in range(count):
            initial = step(index, initial)
        return initial
    totals = [Variable(value, varies) for value in initial]
    with looping_over(initial[0].code, (count,)) as (turn,):
        for total, value in zip(totals, step(turn, [total.get() for total in totals]), strict=True):
            total.set(value)
    return [total.get() for total in totals]


def fold_cost(count: int, cost: int) -> int:
    """Returns the rough number of instructions in a fold whose step has `cost` of them.

    It measures the size of the code, and not its time, for `is_unrolled`. A loop has one copy of the step, and with its
    counter is taken to be as long as four.
    """
    return cost * (count if count <= _MOST_UNROLLED_TERMS else 4)


def _chosen(place: Index, element: Callable[[int], Scalar]) -> Scalar:
    """Chooses among the elements by each bit of their place in turn, from the lowest up.

    Registers cannot be indexed, so it reads every element within the place's bounds, and selects. Among `a, b, c`, bit
    0 chooses between `a` and `b`, and bit 1 between that and `c`.
    """
    if not isinstance(place, DynamicIndex):
        return element(place)
    offset = place.scalar - place.low if place.low else place.scalar
    candidates = [element(candidate) for candidate in range(place.low, place.high + 1)]
    bit = 1
    while len(candidates) > 1:
        is_odd = (offset & bit).astype(BOOL)
        paired = [where(is_odd, odd, even) for even, odd in zip(candidates[::2], candidates[1::2], strict=False)]
        candidates = paired + candidates[2 * len(paired) :]
        bit *= 2
    return candidates[0]


def _stored_type(dtype: np.dtype) -> np.dtype:
    """Returns the type that memory holds. NumPy keeps a Boolean in a byte, where LLVM would pack a vector into bits."""
    return np.dtype(np.uint8) if dtype == BOOL else dtype
