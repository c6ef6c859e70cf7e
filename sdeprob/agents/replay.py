"""The replay buffer: parallel streams of steps in a ring, with each observation stored once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.agents.setting import Setting

_MOST_ENDINGS = 2**16


class Rows(NamedTuple):
    """Axes `[row, stream]`. A step leads to the next row, so an episode's last observation has a row of its own."""

    observation: Array
    action: Array  # -1 in such a row
    preferred: Array  # the policy's action, from which exploration may have strayed
    reward: Array
    discount: Array
    dt: Array
    terminated: Array


class Batch(NamedTuple):
    """Runs of steps that begin with any action, and go on while the policy was followed."""

    observation: Array
    action: Array
    preferred: Array
    gain: Array
    factor: Array  # 0 if the run terminated
    dt: Array  # of its first step
    later: Array  # the observation after it
    later_preferred: Array
    weight: Array  # 0 where no step was drawn


class Replay(NamedTuple):
    rows: Rows
    count: Array  # of the rows ever written
    endings: Array  # a ring of the row and the stream of each termination
    ending_count: Array

    @classmethod
    def empty(cls, setting: Setting, rows: int, streams: int) -> "Replay":
        kinds = Rows(setting.dtype, "int32", "int32", "float32", "float32", "float32", "bool")
        frame = setting.shape[setting.frames > 1 :]
        arrays = (jnp.zeros((rows, streams, *(() if index else frame)), kind) for index, kind in enumerate(kinds))
        return cls(Rows(*arrays), jnp.int32(0), jnp.zeros((_MOST_ENDINGS, 2), np.int32), jnp.int32(0))

    def added(self, new: Rows) -> "Replay":
        (length, streams) = new.action.shape
        ended = new.terminated.ravel()
        places = (self.count + jnp.arange(length)) % len(self.rows.action)
        rows = jax.tree.map(lambda ring, part: ring.at[places].set(part.astype(ring.dtype)), self.rows, new)
        slots = jnp.where(ended, (self.ending_count + jnp.cumsum(ended) - 1) % _MOST_ENDINGS, _MOST_ENDINGS)
        row, stream = jnp.divmod(jnp.arange(length * streams), streams)
        endings = self.endings.at[slots].set(jnp.stack([self.count + row, stream], -1), mode="drop")
        return Replay(rows, self.count + length, endings, self.ending_count + ended.sum())

    def drawn(self, setting: Setting, key: Array, size: int) -> Batch:
        capacity, streams = self.rows.action.shape
        first = jnp.maximum(self.count - capacity + setting.frames - 1, 0)
        row, stream = jax.random.randint(
            key, (2, size), jnp.array([[first], [0]]), jnp.array([[self.count - 1], [streams]])
        )
        return self.runs(setting, row, stream)

    def drawn_endings(self, setting: Setting, key: Array, size: int, held: Array) -> Batch:
        """Terminating steps alone, of which the ring has `held`. Their weight is their share of all its steps."""
        back = jax.random.randint(key, (size,), 0, jnp.clip(held, 1, _MOST_ENDINGS))
        row, stream = self.endings[(self.ending_count - 1 - back) % _MOST_ENDINGS].T
        batch = self.runs(setting, row, stream)
        (capacity, streams) = self.rows.action.shape
        return batch._replace(weight=batch.weight * held / (jnp.minimum(self.count, capacity) * streams))

    def runs(self, setting: Setting, row: Array, stream: Array) -> Batch:
        rows = self.rows
        capacity = len(self.rows.action)
        ahead = row + jnp.arange(setting.lookahead)[:, None]
        action, preferred, reward, discount, dt, terminated = (array[ahead % capacity, stream] for array in rows[1:])
        is_part = (action >= 0) & (ahead + 1 < self.count) & ((action == preferred) | (ahead == row))

        def extend(run: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
            (length, gain, factor, is_open) = run
            (is_part, reward, discount) = step
            is_open &= is_part
            gain = gain + is_open * factor * reward
            factor = factor * jnp.where(is_open, discount, 1)
            return (length + is_open, gain, factor, is_open), None

        start = (0 * row, jnp.zeros(len(row)), jnp.ones(len(row)), jnp.ones(len(row), bool))
        length, gain, factor, _ = jax.lax.scan(extend, start, (is_part, reward, discount * ~terminated))[0]
        now, later = (self._observations(setting, at, stream) for at in (row, row + length))
        later_preferred = rows.preferred[(row + length) % capacity, stream]
        return Batch(now, action[0], preferred[0], gain, factor, dt[0], later, later_preferred, 1.0 * (length > 0))

    def _observations(self, setting: Setting, row: Array, stream: Array) -> Array:
        capacity = len(self.rows.action)
        stack = [row]
        if setting.frames == 1:
            return self.rows.observation[row % capacity, stream]
        for _ in range(setting.frames - 1):  # an episode's first frame stands for those before it
            before = stack[0] - 1
            is_same_episode = (before >= 0) & (self.rows.action[before % capacity, stream] >= 0)
            stack.insert(0, jnp.where(is_same_episode, before, stack[0]))
        return self.rows.observation[jnp.stack(stack, -1) % capacity, stream[:, None]]
