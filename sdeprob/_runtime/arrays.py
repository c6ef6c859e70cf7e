"""Helpers for code that runs on NumPy float64 when it can, and on JAX when it is being traced.

The checks of the counts, ranges and seeds that users give are here too, since every layer takes some.
"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import take_current_trace
from jaxtyping import Int, Real, UInt32

Array: TypeAlias = np.ndarray | jax.Array  # a tracer is a `jax.Array` too
ArrayLike: TypeAlias = np.ndarray | jax.Array | np.number | np.bool | float | int | bool
HostArrayLike: TypeAlias = np.ndarray | np.number | np.bool | float
ArrayType = TypeVar("ArrayType", bound=Array)  # for a function that returns the kind of array that it is given
KeyData: TypeAlias = UInt32[Array, "2"]  # the two 32-bit words of a Threefry key
Tree = TypeVar("Tree")  # for a function that returns a pytree with the structure of the one that it is given

_HOST_TYPES = frozenset({np.ndarray, np.float64, float, int})  # the commonest types that cannot hold a tracer
_MANY_VALUES = 32  # in one row; with more, searching the rows one by one is quicker than bisecting them all at once

_flatten = jax.tree_util.default_registry.flatten


def is_traced(*trees: object) -> bool:
    """Returns whether any leaf stands for a value that a JAX transformation has yet to supply."""
    leaves, _ = _flatten(trees)
    leaf_types = set(map(type, leaves))
    return any(map(_is_tracer_type, leaf_types))


@functools.cache
def _is_tracer_type(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def is_staging() -> bool:
    """Returns whether an enclosing `jit` or `scan` records operations, even those on concrete values.

    `is_traced` cannot tell this from the arguments, which may all be concrete. Code that must read the result of a JAX
    operation, as a solver does to choose its sizes, has to ask both.
    """
    # `take_current_trace` yields the trace in force and replaces it by plain evaluation, which a second call yields.
    with take_current_trace() as current, take_current_trace() as plain_evaluation:
        if current is plain_evaluation:  # there is no transformation at all, so the slow test below can be spared
            return False
    operation_on_a_constant = jax.lax.stop_gradient(jax.device_put(np.float32(0)))
    return is_traced(operation_on_a_constant)


def namespace(*trees: object) -> ModuleType:
    """Returns `jax.numpy` if anything is traced, and otherwise `numpy`, which keeps float64 and compiles nothing."""
    # The types are tried first, since flattening trees would take longer than most of the operations that ask.
    if _HOST_TYPES.issuperset(map(type, trees)):
        return np
    return jnp if is_traced(*trees) else np


def renewed(tree: Tree) -> Tree:
    """Returns the tree with a new view in place of each NumPy array.

    JAX caches an array's cast by the array's identity, whatever the precision. So a model that was traced in float32
    and then in float64 could get the earlier cast. A new view is cast afresh, and copies no data.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def as_float(value: object) -> Array:
    """Returns numbers or nested lists as one float array, which is NumPy's unless something in them is traced."""
    xp = namespace(value)
    array = xp.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{value!r} is not real and numeric")
    return array.astype(float)


@overload
def divide(numerator: HostArrayLike, denominator: HostArrayLike, otherwise: HostArrayLike = ...) -> np.ndarray: ...
@overload
def divide(numerator: ArrayLike, denominator: ArrayLike, otherwise: ArrayLike = ...) -> Array: ...
def divide(numerator: ArrayLike, denominator: ArrayLike, otherwise: ArrayLike = 0.0) -> Array:
    """Returns the quotient where the denominator is positive, and `otherwise` elsewhere.

    It never divides by zero, so that puts no NaN into values or gradients.
    """
    xp = namespace(numerator, denominator, otherwise)
    is_positive = denominator > 0
    safe_denominator = xp.where(is_positive, denominator, 1)
    return xp.where(is_positive, numerator / safe_denominator, otherwise)


@overload
def root(value: HostArrayLike) -> np.ndarray: ...
@overload
def root(value: ArrayLike) -> Array: ...
def root(value: ArrayLike) -> Array:
    """Returns the square root of the positive part, with a finite gradient at 0."""
    if namespace(value) is np:
        return np.sqrt(np.fmax(value, 0))
    # The inner `where` keeps the infinite slope of `sqrt` at 0 out of the gradient, which the outer would make NaN.
    return jnp.where(value > 0, jnp.sqrt(jnp.where(value > 0, value, 1)), 0)


def polynomial(coefficients: Sequence[float], x: ArrayType) -> ArrayType:
    """Returns `Σ coefficients[k] x^k`, by Horner's rule. `jnp.polyval` would compile to a loop."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def entry(table: Array, index: ArrayLike) -> jax.Array:
    """Returns `table[index]` for a traced index that is not negative, with far fewer operations to trace and run."""
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def last_not_above(table: Array, value: ArrayLike) -> jax.Array:
    """Returns the index of the last entry of a sorted table that is not above one traced value, or else 0.

    It bisects, and unlike `jnp.searchsorted` needs no loop.
    """
    last = len(table) - 1
    index: Any = np.int32(0)
    # Each pass settles one bit of the index, from the highest down. Python unrolls the passes while it is traced.
    for bit in reversed(range(last.bit_length())):
        trial = jax.lax.min(index + np.int32(1 << bit), np.int32(last))
        index = jax.lax.select(entry(table, trial) <= value, trial, index)
    return index


def running_maximum(rows: Array) -> Array:
    """Returns the greatest value so far, along the last axis."""
    if is_traced(rows):
        return jax.lax.cummax(jnp.asarray(rows), axis=rows.ndim - 1)
    return np.maximum.accumulate(rows, axis=-1)


def middle_levels(count: int) -> np.ndarray:
    """Returns the midpoints of `count` equal cells that divide the interval from 0 to 1."""
    return (np.arange(count) + 0.5) / count


@overload
def graded(even: np.ndarray) -> np.ndarray: ...
@overload
def graded(even: jax.Array) -> jax.Array: ...
def graded(even: Array) -> Array:
    """Maps evenly spaced levels `u` from 0 to 1 to `u³ / (u³ + (1 - u)³)`.

    The results crowd towards both ends, where quantiles change fastest.
    """
    return even**3 / (even**3 + (1 - even) ** 3)


def count_below(
    rows: Real[Array, "*batch entry"], values: Real[Array, "*batch value"], *, inclusive: bool
) -> Int[Array, "*batch value"]:
    """Returns, for each value, how many entries of its sorted row are below it, or if `inclusive` not above it.

    This is `searchsorted` along the last axis. A single row serves values of any shape. The values must not be NaN:
    the branches that call `searchsorted` would count every entry as below it, and the bisection would count none.
    """
    xp = namespace(rows, values)
    side: Literal["left", "right"] = "right" if inclusive else "left"
    length = rows.shape[-1]
    if rows.size == length:
        return xp.asarray(rows).reshape(-1).searchsorted(values, side=side)

    if xp is np and values.shape[-1] > _MANY_VALUES and rows.shape[:-1] == values.shape[:-1]:
        counts = np.empty(values.shape, int)
        for row in np.ndindex(values.shape[:-1]):
            counts[row] = rows[row].searchsorted(values[row], side)
        return counts

    # All rows are bisected at once: each pass settles one bit of the counts, from the highest down.
    counts = xp.zeros(values.shape, int)
    for bit in reversed(range(length.bit_length())):
        trial = xp.minimum(counts + (1 << bit), length)
        last_counted = xp.take_along_axis(rows, trial - 1, axis=-1)
        is_below = last_counted <= values if inclusive else last_counted < values
        counts = xp.where(is_below, trial, counts)
    return counts


def chunk_rows(count: int, size: int) -> Int[np.ndarray, "chunk size"]:
    """Returns the indices from 0 to before `count`, in rows of this size. The last index fills up the last row.

    For example, `chunk_rows(5, 3)` is `[[0, 1, 2], [3, 4, 4]]`. Rows of one size let one compiled program serve all of
    them, and the caller drops the results of the repeats.
    """
    chunks = math.ceil(count / size)
    return np.minimum(np.arange(chunks * size), count - 1).reshape(-1, size)


def in_chunks(function: Callable[..., Any], *arrays: np.ndarray, size: int) -> Any:
    """Returns `function(*arrays)` as NumPy arrays, where all arguments and results have a first axis of one length.

    The function gets `size` rows at a time, so that it is compiled once for any number of them.
    """
    count = len(arrays[0])
    results = []
    for rows in chunk_rows(count, size):
        chunk = [array[rows] for array in arrays]
        results.append(function(*chunk))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *results)


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    """Checks and returns a count that the user gave as `name`. `1e6` is accepted, since people write sizes that way."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and float(value).is_integer() and value >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """Checks and returns a positive, finite number that the user gave as `name`."""
    is_real = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_real and 0 < value < np.inf):
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}.")
    return float(value)


def increasing_pair(name: str, value: object) -> tuple[float, float]:
    """Checks and returns a finite range `(low, high)` that the user gave as `name`."""
    ends = np.asarray(value)
    is_real_pair = ends.shape == (2,) and ends.dtype.kind in "iuf"
    if not (is_real_pair and -np.inf < ends[0] < ends[1] < np.inf):
        raise ValueError(f"{name} must be (low, high), with low below high; got {value!r}.")
    return float(ends[0]), float(ends[1])


def as_key(key_data: KeyData) -> jax.Array:
    """Returns the Threefry key with these two words, whatever generator JAX is set to use by default."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")  # type: ignore[arg-type]


def as_key_data(seed: object) -> KeyData:
    """Returns two 32-bit words, from an integer seed, a typed JAX key or a raw one. Any of them may be traced.

    The library passes these words around in place of a key, since NumPy can hold them.
    """
    if isinstance(seed, numbers.Integral):
        high_word, low_word = divmod(int(seed) % 2**64, 2**32)
        return np.array([high_word, low_word], np.uint32)
    if isinstance(seed, jax.Array | np.ndarray):
        if seed.ndim == 0 and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
            return as_key_data(jax.random.key_data(seed)[-2:])  # the keys of other generators have more words
        if seed.shape == (2,) and seed.dtype == np.uint32:
            return namespace(seed).asarray(seed)
        if seed.ndim == 0 and jax.dtypes.issubdtype(seed.dtype, np.integer):
            if is_traced(seed):
                # These are the high and the low word, as for a Python integer: a negative seed's sign fills the high
                # one. One shift by 32 would not be defined for a 32-bit integer.
                return jnp.stack([seed >> 16 >> 16, seed]).astype(np.uint32)
            return as_key_data(int(seed))
    raise ValueError(f"seed must be an integer or one JAX key; got {seed!r}.")
