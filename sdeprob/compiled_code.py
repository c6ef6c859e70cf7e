"""Bounding the memory of compiled code, which JAX keeps for as long as the function lives."""

import gc
from typing import Any

import jax

_MOST_MEGABYTES = 600
_Jitted: Any = type(jax.jit(abs))

_kept: dict[Any, int] = {}


def make_room(subject: Any, megabytes: int) -> None:
    """Before code is compiled for this pytree. If there is too much, all of sdeprob's goes. The user's stays."""
    leaves, structure = jax.tree.flatten(subject)
    key = hash((structure, *(leaf if isinstance(leaf, type) else getattr(leaf, "shape", ()) for leaf in leaves)))
    if key not in _kept and sum(_kept.values()) + megabytes > _MOST_MEGABYTES:
        _kept.clear()
        for one in gc.get_objects():
            if type(one) is _Jitted and getattr(one, "__module__", "").startswith("sdeprob."):
                one.clear_cache()
        gc.collect()
    _kept[key] = megabytes
