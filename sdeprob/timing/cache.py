"""Remembering a few results by their arguments' programs and numbers. Choosing sizes asks for one many times."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Key:
    structure: Any
    digest: bytes
    arguments: tuple[Any, ...] = field(compare=False)


def cached_by_value(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a function of pytrees of concrete arrays."""
    remembered = functools.lru_cache(32)(lambda key: function(*key.arguments))

    @functools.wraps(function)
    def call(*arguments: Any) -> _Result:
        (leaves, structure), digest = jax.tree.flatten(arguments), hashlib.sha256()
        for leaf in leaves:
            is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
            digest.update(repr((array.shape, array.dtype)).encode() + array.tobytes())
        return remembered(_Key(structure, digest.digest(), arguments))

    return call
