"""Sharing work among the processes of `jax.distributed`. All of them must make the same calls.

A host is one such process. Without `jax.distributed` there is only one, which does all the work.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from sdeprob._runtime.arrays import Tree

_Item = TypeVar("_Item")


def own_share(items: Sequence[_Item]) -> Sequence[_Item]:
    """Returns the items that fall to this host, when they are dealt to the hosts in turn."""
    return items[jax.process_index() :: jax.process_count()]


def from_each_host(tree: Tree) -> list[Tree]:
    """Returns the tree that each host gives, in the hosts' order. Their arrays must have the same shapes."""
    if jax.process_count() == 1:
        return [tree]
    stacked = jax.tree.map(np.asarray, multihost_utils.process_allgather(tree))
    return [jax.tree.map(operator.itemgetter(host), stacked) for host in range(jax.process_count())]


def across_hosts(run: Callable[[range], Tree], paths: range) -> Tree:
    """Returns `run(paths)`, whose arrays have the paths on their last axis. Each host computes an equal part.

    If the paths do not divide evenly, some beyond their end are computed too, and dropped, since
    `from_each_host` needs arrays of one shape. So `run` must accept indices beyond `paths`.
    """
    paths_per_host = math.ceil(len(paths) / jax.process_count())
    first = paths.start + paths_per_host * jax.process_index()
    parts = from_each_host(run(range(first, first + paths_per_host)))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, -1)[..., : len(paths)], *parts)
