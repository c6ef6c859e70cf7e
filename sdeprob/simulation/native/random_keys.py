"""The primitives of `jax.random` for its default generator, Threefry, which give the same bits as they do in XLA.

A key is held as one 64-bit integer, with its first word in the upper half, so arrays of keys need no rules of their
own. The rules have the form of those in `indexing`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sdeprob.simulation import threefry
from sdeprob.simulation.native.indexing import Axes
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.native.scalars import Scalar, where
from sdeprob.simulation.native.tensors import Position, Tensor, TensorSpec, as_scalar, ravelled, tabulated

_HASH_COST = 120  # instructions


def _joined(high: Scalar, low: Scalar) -> Scalar:
    """Returns two 32-bit words as one key."""
    return high.astype(np.uint64) << 32 | low.astype(np.uint64)


def _words(key: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the two 32-bit words of a key, with the higher one first."""
    return (key >> 32).astype(np.uint32), key.astype(np.uint32)


def _hashed(key: Scalar, counter: Scalar) -> tuple[Scalar, Scalar]:
    """Returns Threefry's two words for a key and a 32-bit counter."""
    counter = counter.astype(np.uint32)
    return threefry.rounds(_words(key), counter.like(0), counter)


def _wrap(result: TensorSpec, key_data: Tensor, *, impl: Any) -> Tensor:
    return tabulated(result, lambda position: _joined(key_data[(*position, 0)], key_data[(*position, 1)]))


def _unwrap(result: TensorSpec, keys: Tensor) -> Tensor:
    def element(position: Position) -> Scalar:
        return where(as_scalar(result.code, position[-1]).compare("eq", 0), *_words(keys[position[:-1]]))

    return tabulated(result, element)


def _seed(result: TensorSpec, seeds: Tensor, *, impl: Any) -> Tensor:
    """An integer seed becomes a key with the same bits, and with zeros above them."""
    return tabulated(result, lambda position: seeds[position].astype(f"uint{seeds[position].bits}").astype(np.uint64))


def _fold_in(result: TensorSpec, keys: Tensor, data: Tensor) -> Tensor:
    """Hashes each key with its datum. Either may be a single one, which then serves every position."""

    def element(position: Position) -> Scalar:
        key, counter = (tensor[position if tensor.shape else ()] for tensor in (keys, data))
        return _joined(*_hashed(key, counter))

    return tabulated(result, element, _HASH_COST)


def _numbered(result: TensorSpec, keys: Tensor, shape: Axes, finish: Callable[[Scalar, Scalar], Scalar]) -> Tensor:
    """Has each key hash the number of each element of an array of this shape. `finish` joins the two words."""
    # In the older layout an element's bits depend on the size of the whole array, and not only on its number.
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise Unsupported("JAX's older layout of random bits")
    rank = len(keys.shape)

    def element(position: Position) -> Scalar:
        number = as_scalar(result.code, ravelled(position[rank:], tuple(shape)))
        return finish(*_hashed(keys[position[:rank]], number))

    return tabulated(result, element, _HASH_COST)


def _split(result: TensorSpec, keys: Tensor, *, shape: Axes) -> Tensor:
    return _numbered(result, keys, shape, _joined)


def _bits(result: TensorSpec, keys: Tensor, *, bit_width: int, shape: Axes, num_streams: int = 1) -> Tensor:
    """Returns the two hashed words side by side for 64 bits, and for fewer their exclusive or, as JAX does."""
    if num_streams != 1:
        raise Unsupported("several streams of random bits")
    if bit_width == 64:
        return _numbered(result, keys, shape, _joined)
    return _numbered(result, keys, shape, lambda high, low: (high ^ low).astype(result.dtype))


RULES: dict[str, Callable[..., Any]] = {
    "random_wrap": _wrap,
    "random_unwrap": _unwrap,
    "random_seed": _seed,
    "random_fold_in": _fold_in,
    "random_split": _split,
    "random_bits": _bits,
}
