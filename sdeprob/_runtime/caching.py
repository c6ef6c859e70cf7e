"""Remembering a few results. Choosing sizes asks for one many times."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np

_Result = TypeVar("_Result")
_MOST_KEPT = 64


@dataclass(frozen=True)
class Keyed:
    """Arguments that a cache compares by a key."""

    key: Hashable
    arguments: tuple[Any, ...] = field(compare=False)


def cached_by_value(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a function of pytrees of concrete arrays."""
    remembered = functools.lru_cache(32)(lambda key: function(*key.arguments))

    @functools.wraps(function)
    def call(*arguments: Any) -> _Result:
        (leaves, structure) = jax.tree.flatten(arguments)
        digest = hashlib.sha256()
        for leaf in leaves:
            is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
            digest.update(repr((array.shape, array.dtype.str)).encode() + array.tobytes())
        return remembered(Keyed((structure, digest.digest()), arguments))

    return call


def kept_with_first(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Keeps results on the first argument, which never changes. The others are hashable, or small NumPy arrays."""

    @functools.wraps(function)
    def call(owner: Any, *others: Any) -> _Result:
        kept = vars(owner).setdefault("_kept", {})
        key = (
            function.__qualname__,
            *((one.shape, one.tobytes()) if isinstance(one, np.ndarray) else one for one in others),
        )
        if key not in kept:
            if len(kept) > _MOST_KEPT:
                kept.clear()
            return kept.setdefault(key, function(owner, *others))
        return kept[key]

    return call
