"""Helpers for code that runs on NumPy float64 when it can, and on JAX when it is being traced."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import take_current_trace

Array: TypeAlias = np.ndarray | jax.Array  # a tracer is a `jax.Array` too
ArrayLike: TypeAlias = np.ndarray | jax.Array | np.number | np.bool | float | int | bool
HostArrayLike: TypeAlias = np.ndarray | np.number | np.bool | float
ArrayType = TypeVar("ArrayType", bound=Array)  # for a function that returns the kind of array that it is given
_PLAIN = frozenset({np.ndarray, np.float64, float, int})
_flatten = jax.tree_util.default_registry.flatten


def is_traced(*trees: Any) -> bool:
    """Whether any leaf stands for a value that a JAX transformation has yet to supply."""
    return any(map(_is_tracer, set(map(type, _flatten(trees)[0]))))


@functools.cache
def _is_tracer(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def is_staging() -> bool:
    """Whether an enclosing `jit` or `scan` records operations, even those on concrete values."""
    with take_current_trace() as current, take_current_trace() as plain:
        if current is plain:  # there is no transformation at all, so the slow test below can be spared
            return False
    return is_traced(jax.lax.stop_gradient(jax.device_put(np.float32(0))))


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if anything is traced, else `numpy`, which keeps float64 and compiles nothing."""
    # Taking trees apart would take longer than most of the operations that ask.
    return np if _PLAIN.issuperset(map(type, trees)) or not is_traced(*trees) else jnp


def renewed(tree: Any) -> Any:
    """With new views of its NumPy arrays. JAX caches an array's cast by its identity, whatever the precision."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def as_float(value: Any) -> Array:
    """Numbers or nested lists as one float array."""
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
    """The quotient where the denominator is positive, with no NaN in values or gradients."""
    xp = namespace(numerator, denominator, otherwise)
    usable = denominator > 0
    return xp.where(usable, numerator / xp.where(usable, denominator, 1), otherwise)


@overload
def root(value: HostArrayLike) -> np.ndarray: ...
@overload
def root(value: ArrayLike) -> Array: ...
def root(value: ArrayLike) -> Array:
    """The square root of the positive part, with a finite gradient at 0."""
    if namespace(value) is np:
        return np.sqrt(np.fmax(value, 0))
    return jnp.where(value > 0, jnp.sqrt(jnp.where(value > 0, value, 1)), 0)


def polynomial(coefficients: list[float], x: ArrayType) -> ArrayType:
    """By Horner's rule, from the constant term up. `jnp.polyval` would be a loop."""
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
    index: Any = np.int32(0)
    for bit in reversed(range((len(table) - 1).bit_length())):
        trial = jax.lax.min(index + np.int32(1 << bit), np.int32(len(table) - 1))
        index = jax.lax.select(entry(table, trial) <= value, trial, index)
    return index


def middle_levels(count: int) -> np.ndarray:
    """The middles of so many equal shares of 0 to 1."""
    return (np.arange(count) + 0.5) / count


def graded(even: np.ndarray) -> np.ndarray:
    """Levels from 0 to 1 that crowd towards both ends, where quantiles change fastest."""
    return even**3 / (even**3 + (1 - even) ** 3)


def count_below(rows: Array, values: Array, *, inclusive: bool) -> Array:
    """`searchsorted` along the last axis, for rows and values that share their leading axes."""
    xp = namespace(rows, values)
    size = rows.shape[-1]
    if rows.size == size:
        rows = xp.asarray(rows)
        return rows.reshape(-1).searchsorted(values, side="right" if inclusive else "left")
    if xp is np and values.shape[-1] > 32 and rows.shape[:-1] == values.shape[:-1]:  # a search in each row is quicker
        counts = np.empty(values.shape, int)
        side = "right" if inclusive else "left"
        for index in np.ndindex(values.shape[:-1]):
            counts[index] = rows[index].searchsorted(values[index], side)
        return counts
    count = xp.zeros(values.shape, int)
    for bit in reversed(range(size.bit_length())):
        trial = xp.minimum(count + (1 << bit), size)
        entry = xp.take_along_axis(rows, trial - 1, axis=-1)
        count = xp.where(entry <= values if inclusive else entry < values, trial, count)
    return count


def chunk_rows(count: int, size: int) -> np.ndarray:
    """Returns the indices from 0 to before `count`, in rows of this size. The last index fills up the last row."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)


def in_chunks(function: Callable[..., Any], *arrays: np.ndarray, size: int) -> Any:
    """Returns `function(*arrays)` as NumPy arrays, where all arguments and results have a first axis of one length.

    The function gets so many rows at a time, so that it is compiled once for any number of them.
    """
    count = len(arrays[0])
    parts = [function(*(array[rows] for array in arrays)) for rows in chunk_rows(count, size)]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    """A count given by the user. `1e6` is accepted, since people write sizes that way."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and float(value).is_integer() and value >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """A positive, finite number given by the user."""
    is_real = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_real and 0 < value < np.inf):
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}.")
    return float(value)


def increasing_pair(name: str, value: Any) -> tuple[float, float]:
    """A finite range given by the user."""
    ends = np.asarray(value)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"{name} must be (low, high), with low below high; got {value!r}.")
    return float(ends[0]), float(ends[1])


def as_key(key_data: Array) -> jax.Array:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def as_key_data(seed: Any) -> Array:
    """Two 32-bit words from an integer seed or a JAX key of either style."""
    if isinstance(seed, numbers.Integral):
        return np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)
    if isinstance(seed, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.ndim == 0:
            return as_key_data(jax.random.key_data(seed)[-2:])
        xp = namespace(seed)
        if seed.shape == (2,) and seed.dtype == np.uint32:
            return xp.asarray(seed)
        if seed.ndim == 0 and jax.dtypes.issubdtype(seed.dtype, np.integer):
            return xp.stack([0, seed]).astype(np.uint32) if xp is jnp else as_key_data(int(seed))
    raise ValueError(f"seed must be an integer or one JAX key; got {seed!r}.")
