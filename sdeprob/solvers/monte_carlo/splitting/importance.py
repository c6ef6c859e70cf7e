"""The importance function: the chance of the event from each state, learned from replicas by temporal differences."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit, jit_on_one_core
from sdeprob._runtime.networks import Adam, Network, TrainingState, train

_WIDTH = 32
_ROWS = 2**16
_BATCH = 512
_ROUNDS = 16
_UPDATES = 120
_RATE = 1e-2
_TRACE = 0.6  # the share of a target that comes from the path's own descendants
_MOST_PULL = 100  # of one target on the fit, over that of a typical one
_BELOW = 7.0  # how far the log chance is followed below that at the start


class StageRecords(NamedTuple):
    """One stage of one replica, with an entry for each path."""

    parent: np.ndarray  # its place in the stage before
    before: np.ndarray  # [feature, path], with the time first
    log_ratio: np.ndarray
    after: np.ndarray
    outcome: np.ndarray  # NaN if it goes on


class Importance(NamedTuple):
    network: Network
    centre: Array
    scale: Array
    floor: Array  # of the log chance

    @classmethod
    def blank(cls, features: int) -> "Importance":
        network = Network.new(np.random.default_rng(0), (features + 1, _WIDTH, _WIDTH, 1))
        return cls(network, np.zeros(features + 1), np.ones(features + 1), np.float32(-1))

    def inputs(self, features: Array) -> Array:
        """Far values are drawn in, since a heavy tail's chance falls slowly."""
        scores = ((features - self.centre) / self.scale).astype(np.float32)
        return scores / jnp.sqrt(jnp.sqrt(1 + scores**2 / 4))

    def log_chance(self, features: Array) -> Array:
        """They are on the last axis, with the time first."""
        return jnp.clip(self.unclipped(self.inputs(features)), self.floor, 0)

    def unclipped(self, inputs: Array) -> Array:
        return self.floor / 4 * (2 - self.network(inputs)[..., 0])


def learned(replicas: Sequence[Sequence[StageRecords]], level: float, chance: float, leading: int) -> Importance:
    """For the event that the outcome is above `level`, which has about this chance. So many features lead to it."""
    rng = np.random.default_rng(0)
    stages = [stage for replica in replicas for stage in replica]
    before, after = (np.concatenate([getattr(one, name).T for one in stages]) for name in ("before", "after"))
    ratio = np.exp(np.nan_to_num(np.concatenate([one.log_ratio for one in stages]), nan=-np.inf).clip(max=50))
    outcome = np.concatenate([one.outcome for one in stages])
    edges = np.cumsum([0, *(len(one.parent) for one in stages)])
    lasts = np.cumsum([len(replica) for replica in replicas]) - 1

    low, centre, high = np.quantile(before[rng.integers(len(before), size=8192)], [0.1, 0.5, 0.9], axis=0)
    scale = np.where(high - low > 1e-9 * abs(centre), (high - low) / 2.5, before.std(0) + 1e-6 * abs(centre) + 1e-300)
    scale[leading + 2 :] *= max(len(scale) - leading - 2, 1) ** 0.5  # or many components would drown those that lead
    floor = np.float32(np.log(chance) - _BELOW)
    importance = Importance.blank(before.shape[1] - 1)._replace(centre=centre, scale=scale, floor=floor)
    state = TrainingState.new(importance.network)
    targets = np.empty(len(before))
    blocks = np.pad(after, ((0, -len(after) % _ROWS), (0, 0))).reshape(-1, _ROWS, after.shape[-1])  # of one size
    for turn in range(_ROUNDS):
        chances = np.concatenate([_chances(importance, block) for block in blocks]) * (turn > 0)
        for stage in reversed(range(len(stages))):
            own = np.s_[edges[stage] : edges[stage + 1]]
            ahead = chances[own]
            if stage not in lasts:
                parent = stages[stage + 1].parent
                later = targets[edges[stage + 1] : edges[stage + 2]]
                children = np.bincount(parent, minlength=len(ahead))
                trace = (children > 0) * (_TRACE if turn else 1.0)
                ahead = (1 - trace) * ahead + trace * np.bincount(parent, later, len(ahead)) / np.maximum(children, 1)
            targets[own] = ratio[own] * np.where(np.isnan(outcome[own]), ahead, outcome[own] > level)
        rows = rng.integers(len(before), size=_ROWS)
        logs = np.log(np.maximum(targets[rows], np.exp(floor - 1.0))).astype(np.float32)
        state = _fitted(importance, state, before[rows], logs)
        importance = importance._replace(network=state.weights)
    return jax.device_get(importance)


@jit
def _chances(importance: Importance, features: Array) -> Array:
    return jnp.exp(importance.unclipped(importance.inputs(features)).clip(max=0))


@jit_on_one_core
def _fitted(importance: Importance, state: TrainingState, features: Array, targets: Array) -> TrainingState:
    """By the gamma deviance, which is least at the log of the targets' mean and weighs every magnitude alike."""
    inputs = importance.inputs(features)

    def gradient(network: Network, index: Array, _: None) -> tuple[Network, None]:
        rows, wanted = (jax.lax.dynamic_slice_in_dim(one, index * _BATCH % _ROWS, _BATCH) for one in (inputs, targets))
        fitted, backwards = jax.vjp(lambda network: importance._replace(network=network).unclipped(rows), network)
        pull = jnp.minimum(jnp.exp(wanted - fitted), _MOST_PULL)
        return backwards(((1 - pull) / _BATCH).astype(fitted.dtype))[0], None

    adam = Adam(_RATE, _ROUNDS * _UPDATES, 20, clip=10.0)
    return train(gradient, state, None, state.updates + _UPDATES, adam)[0]
