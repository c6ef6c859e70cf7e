"""A Brownian bridge through coarse increments that Sobol points choose.

The steps are cut into a few blocks. Sobol points fix each block's sum along the principal directions
of the path, and the bridge fills in the steps. The law stays exact, and memory does not grow with the steps.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob.arrays import Array, entry, last_not_above
from sdeprob.simulation import threefry
from sdeprob.simulation.time_grid import TimeGrid

_MOST_BLOCKS, _MOST_SUMS = 16, 24


class SobolBridge(NamedTuple):
    bounds: Array  # of the blocks, in pairs of steps; unused blocks are empty, and come last
    rotation: Array  # [block, direction]
    scrambles: Array

    @classmethod
    def on(cls, grid: TimeGrid, motions: int, decay: float, scrambles: int) -> "SobolBridge":
        """For a return in which noise at the end counts `exp(-decay)` times as much as at the start.

        With no decay the first direction is the motion's last value, which then follows one coordinate alone.
        """
        pairs = int(grid.pairs)
        room = block_count(motions)
        used = min(room, pairs)
        bounds = np.minimum(np.arange(room + 1) * pairs // max(used, 1), pairs)
        times = grid.elapsed(2 * bounds[: used + 1]) / (grid.edges[-1] or 1)
        return cls(bounds, _principal_directions(tuple(times.tolist()), float(decay), room), np.uint32(scrambles))

    def trimmed(self) -> "SobolBridge":
        """Without its empty blocks. The noise is the same, and the compiled code is not."""
        used = np.count_nonzero(np.diff(self.bounds))
        return self._replace(bounds=self.bounds[: used + 1], rotation=self.rotation[:used, :used])

    def block_sums(self, uniforms: Array) -> Array:
        """Returns standard normals with axes `[block, motion]`, from as many coordinates of a Sobol point."""
        normals = threefry.normal_quantile(jnp.maximum(uniforms, 2.0**-25)).reshape(len(self.rotation), -1)
        return jnp.matmul(jnp.asarray(self.rotation, normals.dtype), normals, precision="highest")

    def conditioned(
        self, sums: Array, pair: Array, remainder: Array, normals: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        """Returns the pair's normals, with the motions' made part of their block's sum, and what that still lacks."""
        bounds = jnp.asarray(self.bounds, np.int32)
        motions = sums.shape[1]
        block = last_not_above(bounds[:-1], pair)
        begin, end, own_sum = (entry(table, block) for table in (bounds[:-1], bounds[1:], sums))
        remainder = jnp.where(pair == begin, own_sum * jnp.sqrt(2 * (end - begin).astype(sums.dtype)), remainder)
        left = (end - pair).astype(sums.dtype)
        free = normals[0][:motions] + normals[1][:motions]
        mean = remainder / left
        total = mean + jnp.sqrt(1 - 1 / left) * free
        change = lax.pad((total - free) / 2, np.float32(0), [(0, len(normals[0]) - motions, 0)])
        return (normals[0] + change, normals[1] + change), mean * left - total


@functools.lru_cache(64)
def _principal_directions(edges: tuple[float, ...], decay: float, room: int) -> np.ndarray:
    """Returns the rotation for blocks that have these edges, as shares of the whole time."""
    times = np.array(edges)
    used = len(times) - 1
    middles = (times[1:] + times[:-1]) / 2
    weights = np.sqrt(np.diff(times)) * np.exp(-decay * middles)
    covariance = weights * weights[:, None] * np.exp(-max(decay, 1) * abs(middles - middles[:, None]))
    directions = np.linalg.eigh(covariance)[1][:, ::-1]
    if not decay and used:
        directions = np.linalg.qr(np.c_[weights, directions[:, 1:]])[0]
    rotation = np.eye(room)
    for column, direction in enumerate(directions.T):
        # The sign of an entry that is only rounding would differ between machines, and so would the draws.
        rotation[:used, column] = direction * np.sign(direction[abs(direction) > 1e-6][0])
    return rotation


def block_count(motions: int) -> int:
    return min(_MOST_SUMS // motions, _MOST_BLOCKS) if motions else 0
