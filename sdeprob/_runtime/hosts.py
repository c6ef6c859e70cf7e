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
from sdeprob.errors import BudgetError

_Item = TypeVar("_Item")


def own_share(items: Sequence[_Item]) -> Sequence[_Item]:
    """Returns the items that fall to this host, when they are dealt to the hosts in turn."""
    return items[jax.process_index() :: jax.process_count()]


def from_each_host(tree: Tree) -> list[Tree]:
    """Returns the tree that each host gives, in the hosts' order. Their arrays must have the same shapes."""
    if jax.process_count() == 1:
        return [tree]
    agree_to_go_on()
    stacked = jax.tree.map(np.asarray, multihost_utils.process_allgather(tree))
    return [jax.tree.map(operator.itemgetter(host), stacked) for host in range(jax.process_count())]


def as_on_the_first_host(tree: Tree) -> Tree:
    """Returns the first host's numbers on every host. A choice that rests on a clock or on a speed must use these.

    Hosts that chose different sizes would wait for each other for ever.
    """
    if jax.process_count() == 1:
        return tree
    with jax.core.eval_context(), jax.enable_x64(True):  # the caller may be under `jit`
        return jax.tree.map(np.ndarray.item, jax.tree.map(np.asarray, from_each_host(tree)[0]))


def agree_to_go_on() -> None:
    """Raises a `BudgetError` if the first host has called `stop_all` in place of this call.

    Every exchange begins with it, so the other hosts learn of the stop wherever they next wait.
    """
    if jax.process_count() > 1 and _told_to_stop(False):
        raise BudgetError("The coarsest run overran its time on the first host: raise budget, or change solver.")


def stop_all() -> None:
    """Makes the next `agree_to_go_on` of every other host raise. Only the first host may call it."""
    if jax.process_count() > 1:
        _told_to_stop(True)


def _told_to_stop(stop: bool) -> bool:
    with jax.core.eval_context():
        return bool(multihost_utils.process_allgather(np.int32(stop))[0])


def across_hosts(run: Callable[[range], Tree], paths: range) -> Tree:
    """Returns `run(paths)`, whose arrays have the paths on their last axis. Each host computes an equal part.

    If the paths do not divide evenly, some beyond their end are computed too, and dropped, since
    `from_each_host` needs arrays of one shape. So `run` must accept indices beyond `paths`.
    """
    paths_per_host = math.ceil(len(paths) / jax.process_count())
    first = paths.start + paths_per_host * jax.process_index()
    parts = from_each_host(run(range(first, first + paths_per_host)))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, -1)[..., : len(paths)], *parts)
