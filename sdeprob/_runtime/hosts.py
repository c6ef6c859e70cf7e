"""Sharing work among the processes of `jax.distributed`. All of them must make the same calls."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def own_share(items: Sequence[Any]) -> Sequence[Any]:
    return items[jax.process_index() :: jax.process_count()]


def from_each_host(tree: Any) -> list[Any]:
    """Every host's arrays, which must have the same shapes."""
    if jax.process_count() == 1:
        return [tree]
    stacked = multihost_utils.process_allgather(tree)
    return [
        jax.tree.map(lambda array, host=host: np.asarray(array)[host], stacked) for host in range(jax.process_count())
    ]


def across_hosts(run: Callable[[range], Any], paths: range) -> Any:
    """Arrays with these paths on their last axis, of which each host computes an equal part."""
    each = -(-len(paths) // jax.process_count())
    first = paths.start + each * jax.process_index()
    parts = from_each_host(run(range(first, first + each)))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, -1)[..., : len(paths)], *parts)
