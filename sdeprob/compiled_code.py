"""Bounding the memory of compiled code, which JAX keeps for as long as the function lives; and timing the compiler."""

import functools
import gc
import time
from typing import Any

import jax
import numpy as np

_MOST_MEGABYTES = 600
_Jitted = type(jax.jit(abs))

_kept: dict[int, int] = {}
_compiling = [0.0]


def make_room(subject: Any, megabytes: int) -> None:
    """Before code is compiled for this pytree. If there is too much, all of sdeprob's goes. The user's stays."""
    leaves, structure = jax.tree.flatten(subject)
    key = hash((structure, *(leaf if isinstance(leaf, type) else np.shape(leaf) for leaf in leaves)))
    if key not in _kept and sum(_kept.values()) + megabytes > _MOST_MEGABYTES:
        _kept.clear()
        for one in gc.get_objects():
            if type(one) is _Jitted and getattr(one, "__module__", "").startswith("sdeprob."):
                one.clear_cache()
        gc.collect()
    _kept[key] = megabytes


def working_time() -> float:
    """A clock that counts this thread's seconds on a core, without those in JAX's compiler."""
    _listen()
    return time.thread_time() - _compiling[0]


@functools.cache
def _listen() -> None:
    def count(event: str, seconds: float, **_: Any) -> None:
        _compiling[0] += seconds * event.startswith("/jax/core/compile/")

    jax.monitoring.register_event_duration_secs_listener(count)
