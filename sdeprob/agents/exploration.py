"""ε-greedy exploration that holds each random action for a heavy-tailed time (Dabney and others, 2021).

A fresh random action at each step would cancel out as steps shrink.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array


class HeldAction(NamedTuple):
    action: Array
    left: Array  # steps


def proposals(key: Array, shape: tuple[int, ...], share: Array, actions: int, longest: int) -> HeldAction:
    """The held action that begins at each step if none is under way, so that about `share` of all steps explore."""
    chance, level, pick = jax.random.uniform(key, (3, *shape))
    mean = (1 / np.arange(1, longest + 1)).sum()
    lengths = jnp.minimum(1 / (1 - level), longest).astype(np.int32)
    return HeldAction((pick * actions).astype(np.int32), lengths * (chance * (mean * (1 - share) + share) < share))


def explored(
    xp: Any, held_action: HeldAction, proposal: HeldAction, preferred: Array, is_over: Array
) -> tuple[Array, HeldAction]:
    """The action to take, which is -1 once an episode is over, and the held action after it."""
    action, left = (xp.where(held_action.left > 0, old, new) for old, new in zip(held_action, proposal, strict=True))
    taken = xp.where(is_over, -1, xp.where(left > 0, action, preferred))
    return taken, HeldAction(action, xp.maximum(left - 1, 0) * ~is_over)
