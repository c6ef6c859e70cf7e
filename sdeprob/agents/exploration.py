"""ε-greedy exploration that holds each random action for a heavy-tailed time (Dabney and others, 2021).

A fresh random action at each step would cancel out as steps shrink.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray, Real

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.agents.replay import NO_ACTION
from sdeprob.agents.setting import TaskSetting


class HeldAction(NamedTuple):
    """A random action or offset, and how long it is held. Checkpoints hold these fields by name."""

    action: Real[Array, "..."]
    left: Int[Array, "..."]  # the number of steps that are left; at 0 the policy acts

    @classmethod
    def none(cls, setting: TaskSetting, shape: tuple[int, ...]) -> "HeldAction":
        """Returns the state in which nothing is held, for streams of this shape."""
        left = np.zeros(shape, np.int32)
        return cls(np.zeros((*shape, setting.action_size), np.float32) if setting.is_continuous else left, left)


def draw_proposals(
    key: PRNGKeyArray, shape: tuple[int, ...], epsilon: ArrayLike, actions: int, longest: int
) -> HeldAction:
    """Returns, for each step, the random action that begins there unless another is still being held.

    A hold's length has `P(length ≥ n) = 1 / n` up to `longest` steps, so its mean `m` is a harmonic sum. A hold begins
    with the probability `ε / (m (1 - ε) + ε)`, at which a share `ε` of all steps explore in the long run. Where none
    begins, `left` is 0.
    """
    begin_uniform, length_uniform, action_uniform = jax.random.uniform(key, (3, *shape))
    mean_length = (1 / np.arange(1, longest + 1)).sum()
    # `1 / (1 - U)` is at least `n` with the probability `1 / n`, and the cast rounds it down.
    length = jnp.minimum(1 / (1 - length_uniform), longest).astype(np.int32)
    begins = begin_uniform * (mean_length * (1 - epsilon) + epsilon) < epsilon
    action = (action_uniform * actions).astype(np.int32)
    return HeldAction(action, jnp.where(begins, length, 0))


def draw_offsets(
    key: PRNGKeyArray, shape: tuple[int, ...], size: int, spread: ArrayLike, longest: ArrayLike
) -> HeldAction:
    """Returns, for each step, the offset of a continuous action that begins there unless another is still being held.

    Every step explores, since a learned model needs no step to follow the policy. Offsets are uniform within
    ± `spread`, and the holds have the lengths of `draw_proposals`.
    """
    length_key, offset_key = jax.random.split(key)
    length = jnp.minimum(1 / (1 - jax.random.uniform(length_key, shape)), longest).astype(np.int32)
    return HeldAction(spread * jax.random.uniform(offset_key, (*shape, size), minval=-1), length)


def held_offset(xp: ModuleType, held: HeldAction, proposal: HeldAction) -> HeldAction:
    """Returns the offset for one step, with the number of steps that are left after it."""
    is_holding = held.left > 0
    offset = xp.where(is_holding[..., None], held.action, proposal.action)
    return HeldAction(offset, xp.where(is_holding, held.left, proposal.left) - 1)


def choose_action(
    xp: ModuleType, held: HeldAction, proposal: HeldAction, preferred: ArrayLike, is_over: ArrayLike
) -> tuple[Array, HeldAction]:
    """Returns the action to take at one step, and the held action after that step.

    A hold that is under way comes first, then the proposed one, and then the policy's `preferred` action. Where the
    episode `is_over`, the action is `NO_ACTION` and the hold ends. `xp` is `numpy` or `jax.numpy`.
    """
    is_holding = held.left > 0
    random_action = xp.where(is_holding, held.action, proposal.action)
    steps_left = xp.where(is_holding, held.left, proposal.left)
    action = xp.where(steps_left > 0, random_action, preferred)
    steps_left_after = xp.maximum(steps_left - 1, 0)
    return xp.where(is_over, NO_ACTION, action), HeldAction(random_action, xp.where(is_over, 0, steps_left_after))
