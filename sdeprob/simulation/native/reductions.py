"""JAX's primitives that combine many elements into one. Their rules have the form of those in `indexing`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from sdeprob.simulation.native.indexing import Axes, replaced
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.native.scalars import BOOL, Scalar, maximum, minimum, where
from sdeprob.simulation.native.tensors import (
    Index,
    InMemory,
    Position,
    Tensor,
    TensorSpec,
    as_scalar,
    fold,
    fold_cost,
    for_each,
    scaled,
    tabulated,
    unravelled,
)

_LONGEST_SORTED = 32  # elements, all pairs of which are compared
_PARTIAL_SUMS = 4  # of a long dot product, so that one addition need not wait for the one before
_OPERATIONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def _identity(operation: str, result: TensorSpec) -> Scalar:
    """Returns the result of the operation on no elements."""
    if operation not in ("max", "min"):
        # The sum of floats starts from -0, which LLVM can drop, since adding it changes nothing. Adding +0
        # would turn -0 into +0. For `and`, -1 has every bit set, and as a Boolean it is true.
        return result.constant({"sum": -0.0, "prod": 1, "and": -1}.get(operation, 0))
    if result.dtype.kind == "f":
        return result.constant(-np.inf if operation == "max" else np.inf)
    if result.dtype == BOOL:
        return result.constant(operation == "min")
    return result.constant(np.iinfo(result.dtype).min if operation == "max" else np.iinfo(result.dtype).max)


def _merged(outer: Position, axes: Axes, inner: Position) -> Position:
    """Returns the position that has `inner` along these axes, and `outer` along the others.

    For example, `_merged((i, k), (1,), (j,))` is `(i, j, k)`.
    """
    along = dict(zip(axes, inner, strict=True))
    others = iter(outer)
    return tuple(along[axis] if axis in along else next(others) for axis in range(len(outer) + len(inner)))


def _reduce(operation: str, result: TensorSpec, x: Tensor, *, axes: Axes) -> Tensor:
    """Combines the elements along these axes by one of the `_OPERATIONS`."""
    lengths = tuple(x.shape[axis] for axis in axes)
    count = math.prod(lengths)

    def element(position: Position) -> Scalar:
        def step(place: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            return [_OPERATIONS[operation](totals[0], x[_merged(position, axes, unravelled(place, lengths))])]

        # The sum of no elements is +0, and not the -0 from which other sums start.
        initial = result.constant(0) if operation == "sum" and not count else _identity(operation, result)
        return fold(count, [initial], step, result.varies)[0]

    return tabulated(result, element, fold_cost(count, 1))


def _accumulate(operation: str, result: TensorSpec, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    """Returns the running totals of one of the `_OPERATIONS` along an axis, as `cumsum` does for the sum."""
    length = x.shape[axis]
    accumulated = InMemory(result)

    def along_the_axis(position: Position) -> None:
        def step(place: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            index = scaled(place, -1, length - 1) if reverse else place
            current = replaced(position, axis, index)
            total = _OPERATIONS[operation](totals[0], x[current])
            accumulated[current] = total
            return [total]

        fold(length, [_identity(operation, result)], step, result.varies)

    for_each(result.code, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), along_the_axis, fold_cost(length, 3))
    return accumulated


def _place_of_extreme(relation: str, result: TensorSpec, x: Tensor, *, axes: Axes, index_dtype: Any) -> Tensor:
    """Returns `argmax` or `argmin`. The first of equal elements wins, and a NaN wins over any number."""
    length = x.shape[axes[0]]

    def element(position: Position) -> Scalar:
        def step(place: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            best, best_place = totals
            candidate = x[_merged(position, axes, (place,))]
            wins = candidate.compare(relation, best) | (candidate.is_nan() & ~best.is_nan())
            candidate_place = as_scalar(result.code, place).astype(result.dtype)
            return [where(wins, candidate, best), where(wins, candidate_place, best_place)]

        return fold(length, [x[_merged(position, axes, (0,))], result.constant(0)], step, result.varies)[1]

    return tabulated(result, element, fold_cost(length, 6))


def _dot(
    result: TensorSpec,
    left: Tensor,
    right: Tensor,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Any,
    preferred_element_type: Any,
) -> Tensor:
    """Returns `dot_general`, in which every product has the full precision of its type, as on any CPU.

    The result has the batch axes, then the other axes of `left` that are not summed, and then those of `right`.
    """
    if result.dtype == BOOL or not isinstance(precision, tuple | None):
        raise Unsupported("a product of Booleans, or one by a named algorithm")
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    lengths = tuple(left.shape[axis] for axis in left_summed)
    count = math.prod(lengths)
    sums = _PARTIAL_SUMS if count >= 4 * _PARTIAL_SUMS else 1
    # The axes that the result takes from `right` follow all those of `left` that are not summed, batch axes included.
    first_of_right = len(left.shape) - len(left_summed)

    def element(position: Position) -> Scalar:
        batch = position[: len(left_batch)]

        def product(place: Index) -> Scalar:
            inner = (*batch, *unravelled(place, lengths))
            first = left[_merged(position[len(batch) : first_of_right], (*left_batch, *left_summed), inner)]
            second = right[_merged(position[first_of_right:], (*right_batch, *right_summed), inner)]
            return first.astype(result.dtype) * second.astype(result.dtype)

        # In each turn, the partial sum `k` takes the product at the place `turn * sums + k`.
        def step(turn: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            return [total + product(scaled(turn, sums, offset)) for offset, total in enumerate(totals)]

        # The sum of no products is +0, and not the -0 from which other sums start.
        initial = _identity("sum", result) if count else result.constant(0)
        totals = fold(count // sums, [initial] * sums, step, result.varies)
        # The last products, which do not fill a turn, are added to the partial sums here.
        return functools.reduce(operator.add, [*totals, *map(product, range(count - count % sums, count))])

    return tabulated(result, element, fold_cost(count // sums, 2 * sums))


def _sort(results: list[TensorSpec], *operands: Tensor, dimension: int, is_stable: bool, num_keys: int) -> list[Tensor]:
    """Sorts by the first operand. Each element goes to its rank, which counts the keys before it. NaNs come last.

    It has no branches, so all lanes can take it together, but its work is quadratic in the length. Equal keys keep
    their order, which suits either value of `is_stable`.
    """
    keys = operands[0]
    length = keys.shape[dimension]
    if num_keys != 1 or length > _LONGEST_SORTED:
        raise Unsupported("a long sort, or one by several keys")
    code = keys.spec.code

    def rank(position: Position) -> Scalar:
        key = keys[position]
        count = as_scalar(code, 0)
        for place in range(length):
            other = keys[replaced(position, dimension, place)]
            is_less = (other < key) | (key.is_nan() & ~other.is_nan())
            is_equal = other.compare("eq", key) | (key.is_nan() & other.is_nan())
            is_earlier = as_scalar(code, position[dimension]) > place
            count += (is_less | (is_equal & is_earlier)).astype(count.dtype)
        return count

    ranks = tabulated(keys.spec._replace(dtype=as_scalar(code, 0).dtype), rank, 10 * length)

    def element(operand: Tensor, position: Position) -> Scalar:
        chosen = operand.spec.constant(0)
        for place in range(length):
            source = replaced(position, dimension, place)
            chosen = where(ranks[source].compare("eq", as_scalar(code, position[dimension])), operand[source], chosen)
        return chosen

    pairs = zip(results, operands, strict=True)
    return [tabulated(result, functools.partial(element, operand), 4 * length) for result, operand in pairs]


RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in _OPERATIONS},
    **{f"cum{name}": functools.partial(_accumulate, name) for name in ("sum", "prod", "max", "min")},
    "argmax": functools.partial(_place_of_extreme, "gt"),
    "argmin": functools.partial(_place_of_extreme, "lt"),
    "dot_general": _dot,
    "sort": _sort,
}
