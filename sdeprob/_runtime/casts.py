"""Keeping the NumPy arrays of a traced function out of JAX's cache of casts.

JAX casts a NumPy array once, and reuses that cast for as long as anything holds it, whatever the precision is by then
and whatever has been written to the array since. The library traces in float64, and a user's own code mostly runs in
float32. So an array that both use would give one of them the wrong dtype, or old values.
"""

from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src import dtypes

from sdeprob._runtime.interception import Interception

_CAST = Interception(dtypes, "canonicalize_value")


def own_casts() -> AbstractContextManager[None]:
    """Within it, JAX casts a copy of each NumPy array, and so neither reads nor changes what it keeps for the array."""
    # One array gets one cast, so that it is one constant of the jaxpr. Holding the array keeps its `id` from reuse.
    known: dict[tuple[int, bool], tuple[np.ndarray, Any]] = {}

    def cast(value: Any) -> Any:
        if type(value) is not np.ndarray:
            return _CAST.original(value)
        key = (id(value), jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        if key not in known:
            known[key] = (value, _CAST.original(value.copy()))
        return known[key][1]

    return _CAST.by(cast)
