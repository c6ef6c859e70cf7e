"""Scrambled Sobol points, computed from a path's number like all other noise."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob._runtime.arrays import Array, entry, last_not_above
from sdeprob.simulation import threefry
from sdeprob.simulation.time_grid import TimeGrid

BITS = 16  # a scramble has 2 to this power points; later paths begin a new one

# For each dimension after the first: its primitive polynomial in binary, and its first direction numbers. They are
# from Joe and Kuo (2008). SciPy has them too, but importing its module takes longer than a whole first call should.
# fmt: off
_JOE_AND_KUO = (
    (3, 1), (7, 1, 3), (11, 1, 3, 1), (13, 1, 1, 1), (19, 1, 1, 3, 3), (25, 1, 3, 5, 13), (37, 1, 1, 5, 5, 17),
    (41, 1, 1, 5, 5, 5), (47, 1, 1, 7, 11, 19), (55, 1, 1, 5, 1, 1), (59, 1, 1, 1, 3, 11), (61, 1, 3, 5, 5, 31),
    (67, 1, 3, 3, 9, 7, 49), (91, 1, 1, 1, 15, 21, 21), (97, 1, 3, 1, 13, 27, 49), (103, 1, 1, 1, 15, 7, 5),
    (109, 1, 3, 1, 15, 13, 25), (115, 1, 1, 5, 5, 19, 61), (131, 1, 3, 7, 11, 23, 15, 103),
    (137, 1, 3, 7, 13, 13, 15, 69), (143, 1, 1, 3, 13, 7, 35, 63), (145, 1, 3, 5, 9, 1, 25, 53),
    (157, 1, 3, 1, 13, 9, 35, 107), (167, 1, 3, 1, 5, 27, 61, 31), (171, 1, 1, 5, 11, 19, 41, 61),
    (185, 1, 3, 5, 3, 3, 13, 69), (191, 1, 1, 7, 13, 1, 19, 1), (193, 1, 3, 7, 5, 13, 19, 59),
    (203, 1, 1, 3, 9, 25, 29, 41), (211, 1, 3, 5, 13, 23, 1, 55), (213, 1, 3, 7, 3, 13, 59, 17),
    (229, 1, 3, 1, 3, 5, 53, 69), (239, 1, 1, 5, 5, 23, 33, 13), (241, 1, 1, 7, 7, 1, 61, 123),
    (247, 1, 1, 7, 9, 13, 61, 49), (253, 1, 3, 3, 5, 3, 55, 33), (285, 1, 3, 1, 15, 31, 13, 49, 245),
)
# fmt: on


@functools.cache
def directions() -> np.ndarray:
    """Returns the direction numbers with axes `[bit, dimension]`, each with its bits reversed."""
    columns = [[1] * BITS]
    for polynomial, *numbers in _JOE_AND_KUO:
        degree = len(numbers)
        while len(numbers) < BITS:  # by Sobol's recurrence
            terms = (numbers[-lag] << lag for lag in range(1, degree + 1) if polynomial >> (degree - lag) & 1)
            numbers.append(functools.reduce(int.__xor__, terms, numbers[-degree]))
        columns.append(numbers)
    return _reversed((np.transpose(columns) << np.arange(31, 31 - BITS, -1)[:, None]).astype(np.uint32))


def coordinates(key: tuple[Array, Array], path: Array, scrambles: Array, dimensions: Sequence[int]) -> Array:
    """Returns these coordinates of one path's point, as 32-bit fractions.

    Paths are dealt in turn to independent scrambles of Owen's kind (Burley, 2020). The number of scrambles is a power
    of two, since vector registers have no division.
    """
    index = path >> lax.population_count(scrambles - 1)
    masks = -((index >> np.arange(BITS, dtype=np.uint32)) & 1)  # all ones for each bit that is set
    rows = zip(jnp.unstack(masks), directions()[:, dimensions], strict=True)
    bits = functools.reduce(lax.bitwise_xor, (lax.bitwise_and(mask, row) for mask, row in rows))
    scramble = (path & (scrambles - 1)) + scrambles * (index >> BITS)
    seed, odd = threefry.hashed((key[1], key[0]), scramble, np.array(dimensions, np.uint32))
    # Each bit is flipped by a hash of the lower ones, which are the higher ones once reversed.
    bits ^= bits * np.uint32(0x3D20ADEA)
    bits = (bits + seed) * (odd | 1)
    bits ^= bits * np.uint32(0x05526C56)
    bits ^= bits * np.uint32(0x53A22864)
    return _reversed(bits)


def _reversed(bits: Array) -> Array:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF)):
        bits = ((bits >> np.uint32(shift)) & np.uint32(mask)) | ((bits & np.uint32(mask)) << np.uint32(shift))
    return bits


# MERGED:
# A Brownian bridge through coarse increments that Sobol points choose.
#
# The steps are cut into a few blocks. Sobol points fix each block's sum along the principal directions
# of the path, and the bridge fills in the steps. The law stays exact, and memory does not grow with the steps.


_MOST_BLOCKS = 16
_MOST_SUMS = 24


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
