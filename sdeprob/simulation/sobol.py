"""Scrambled Sobol points, and the Brownian bridge through the coarse increments that they choose.

A path's point is computed from its number, like all other noise. The steps are cut into a few blocks. The point fixes
the Brownian increment over each block, along the principal directions of the path, and the bridge fills in the steps
with pseudo-random normals. The law stays exact, and memory does not grow with the number of steps.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, UInt32

from sdeprob._runtime.arrays import Array, ArrayLike, entry, last_not_above
from sdeprob.simulation import threefry
from sdeprob.simulation.increments import Normals
from sdeprob.simulation.time_grid import TimeGrid

BITS = 16  # a scramble has 2 to this power points; later paths begin a new one

_MOST_BLOCKS = 16  # of steps, for each Brownian motion
_MOST_SUMS = 24  # blocks times Brownian motions, each of which takes one of the dimensions in the table below
_ROUNDING = 1e-6  # the size below which an entry of a unit vector may be nothing but rounding

# Each dimension after the first has a primitive polynomial, here in binary, and then its first direction numbers. They
# are from Joe and Kuo (2008). SciPy has them too, but importing its module takes longer than a whole first call should.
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
def directions() -> UInt32[np.ndarray, "bit dimension"]:
    """Returns the direction numbers as 32-bit fractions, each with its bits reversed, as `coordinates` needs them."""
    columns = [[1] * BITS]
    for polynomial, *initial in _JOE_AND_KUO:
        columns.append(_by_sobols_recurrence(polynomial, initial))
    shifts = np.arange(31, 31 - BITS, -1)[:, None]  # which divide the k-th number by 2ᵏ
    fractions = np.transpose(columns) << shifts
    return _with_bits_reversed(fractions.astype(np.uint32))


def _by_sobols_recurrence(polynomial: int, initial: list[int]) -> list[int]:
    """Returns the first `BITS` direction numbers of one dimension, as odd integers.

    For the polynomial `xˢ + a₁ xˢ⁻¹ + ... + aₛ`, they follow `mₖ = mₖ₋ₛ ⊕ 2 a₁ mₖ₋₁ ⊕ ... ⊕ 2ˢ aₛ mₖ₋ₛ`.
    """
    degree = len(initial)
    numbers = list(initial)
    while len(numbers) < BITS:
        following = numbers[-degree]
        for lag in range(1, degree + 1):
            coefficient = (polynomial >> (degree - lag)) & 1
            if coefficient:
                following ^= numbers[-lag] << lag
        numbers.append(following)
    return numbers


def coordinates(
    key: threefry.Key, path: UInt32[Array, ""], scrambles: Array | np.uint32, dimensions: Sequence[int]
) -> UInt32[jax.Array, " dimension"]:
    """Returns these coordinates of one path's point, as 32-bit fractions.

    Paths are dealt in turn to independent scrambles of Owen's kind (Burley, 2020). The number of scrambles is a power
    of two, since vector registers have no division. With 4 of them, path 9 is point 2 of scramble 1. The spread between
    scrambles shows the sampling error, which the points of one scramble cannot, since they are not independent.
    """
    index = path >> lax.population_count(scrambles - 1)  # path // scrambles
    reversed_point = _unscrambled_point(index, dimensions)
    scramble = (path & (scrambles - 1)) + scrambles * (index >> BITS)
    # The key's words are swapped, which keeps these bits apart from those of the normals.
    offset, multiplier = threefry.hashed((key[1], key[0]), scramble, np.array(dimensions, np.uint32))
    return _with_bits_reversed(_owen_scrambled(reversed_point, offset, multiplier))


def _unscrambled_point(index: Array, dimensions: Sequence[int]) -> jax.Array:
    """Returns the exclusive or of the direction numbers of the bits that are set in the index."""
    index_bits = (index >> np.arange(BITS, dtype=np.uint32)) & 1
    masks = jnp.unstack(-index_bits)  # all ones for each bit that is set, and otherwise all zeros
    rows = directions()[:, dimensions]
    point = lax.bitwise_and(masks[0], rows[0])
    for mask, row in zip(masks[1:], rows[1:], strict=True):
        point = lax.bitwise_xor(point, lax.bitwise_and(mask, row))
    return point


def _owen_scrambled(bits: jax.Array, offset: jax.Array, multiplier: jax.Array) -> jax.Array:
    """Flips each bit by a hash of the lower ones, which are the leading digits of a fraction that is reversed.

    Sums and products carry only towards higher bits, and each line here is a permutation of the 32-bit words. For that
    the three constants must be even, and the random multiplier odd.
    """
    bits ^= bits * np.uint32(0x3D20ADEA)
    bits = (bits + offset) * (multiplier | 1)
    bits ^= bits * np.uint32(0x05526C56)
    bits ^= bits * np.uint32(0x53A22864)
    return bits


def _with_bits_reversed(bits: threefry.Word) -> threefry.Word:
    """Reverses each 32-bit word, by swapping neighbouring bits, then neighbouring pairs of bits, and so on."""
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF)):
        moved_down = (bits >> np.uint32(shift)) & np.uint32(mask)
        moved_up = (bits & np.uint32(mask)) << np.uint32(shift)
        bits = moved_down | moved_up
    return bits


def block_count(motions: int) -> int:
    """Returns the number of blocks that a bridge has for so many Brownian motions. It is 0 if they are too many."""
    return min(_MOST_SUMS // motions, _MOST_BLOCKS) if motions else 0


class SobolBridge(NamedTuple):
    """The blocks of steps whose Brownian increments come from Sobol points.

    Attributes:
        bounds: The number of pairs of steps before each block, and then in all. Unused blocks are empty, and come last.
        rotation: An orthogonal matrix, whose columns are the principal directions, with the most important first.
        scrambles: The number of independent scrambles, which is a power of two.
    """

    bounds: Int[Array, " block+1"]
    rotation: Float[Array, "block direction"]
    scrambles: Array | np.uint32

    @classmethod
    def on(cls, grid: TimeGrid, motions: int, decay: float, scrambles: int, blocks: int | None = None) -> "SobolBridge":
        """Returns the bridge for a return in which noise at the end counts `exp(-decay)` times as much as at the start.

        With no decay the first direction is the motion's last value, which then follows one coordinate alone. By
        default there are as many `blocks` as Sobol points have dimensions for.
        """
        pairs = int(grid.pairs)
        if blocks is None:
            blocks = block_count(motions)
        used_blocks = min(blocks, pairs)
        # The used blocks have about equally many pairs. Empty ones pad the arrays, so that their shapes, and with them
        # the compiled code, do not depend on the number of steps.
        bounds = np.minimum(np.arange(blocks + 1) * pairs // max(used_blocks, 1), pairs)
        span = grid.edges[-1] if grid.edges[-1] != 0 else 1
        edges = grid.elapsed(2 * bounds[: used_blocks + 1]) / span
        # JAX remembers the cast of a NumPy array by its identity, so a shared array could keep an earlier precision.
        rotation = _principal_directions(tuple(edges.tolist()), float(decay), blocks).copy()
        return cls(bounds, rotation, np.uint32(scrambles))

    def trimmed(self) -> "SobolBridge":
        """Returns the bridge without its empty blocks. It gives the same noise, but needs compiled code of its own."""
        used_blocks = np.count_nonzero(np.diff(self.bounds))
        return self._replace(bounds=self.bounds[: used_blocks + 1], rotation=self.rotation[:used_blocks, :used_blocks])

    def block_sums(self, uniforms: Float[Array, " block*motion"]) -> Float[jax.Array, "block motion"]:
        """Returns the standardised Brownian increment over each block, from as many coordinates of a Sobol point."""
        # `normal_quantile` is not precise below `LEAST_LEVEL`.
        normals = threefry.normal_quantile(jnp.maximum(uniforms, threefry.LEAST_LEVEL))
        # The axes are `(direction, motion)`, so the earliest coordinates go to the first direction of every motion.
        by_direction = normals.reshape(len(self.rotation), -1)
        return jnp.matmul(jnp.asarray(self.rotation, by_direction.dtype), by_direction, precision="highest")

    def conditioned(
        self, sums: Float[Array, "block motion"], pair: ArrayLike, remainder: Float[Array, " motion"], normals: Normals
    ) -> tuple[Normals, Float[jax.Array, " motion"]]:
        """Returns the normals of a pair of steps given the sum over their block, and the remainder after them.

        The remainder `R` is what the normals of the `n` pairs that are left in the block must add up to. Given that,
        the sum of this pair's two normals is `R / n + √(1 - 1 / n) Z`, where `Z` is their sum as they were drawn.
        Their difference stays as it is, and so do the channels that follow those of the Brownian motions.
        """
        bounds = jnp.asarray(self.bounds, np.int32)
        motions = sums.shape[1]
        block = last_not_above(bounds[:-1], pair)
        begin, end, block_sum = (entry(table, block) for table in (bounds[:-1], bounds[1:], sums))
        is_first_pair = pair == begin
        steps_in_block = 2 * (end - begin).astype(sums.dtype)
        # `sums` are standard normals, and the sum of the block's normals has a variance of 1 for each step.
        remainder = jnp.where(is_first_pair, block_sum * jnp.sqrt(steps_in_block), remainder)

        pairs_left = (end - pair).astype(sums.dtype)
        # A steered path has its sums in float64, so that it can be aimed at a narrow window.
        normals = (normals[0].astype(sums.dtype), normals[1].astype(sums.dtype))
        free_sum = normals[0][:motions] + normals[1][:motions]
        mean = remainder / pairs_left
        conditioned_sum = mean + jnp.sqrt(1 - 1 / pairs_left) * free_sum
        other_channels = len(normals[0]) - motions
        # Each of the two normals takes half of the change in their sum.
        change = lax.pad((conditioned_sum - free_sum) / 2, sums.dtype.type(0), [(0, other_channels, 0)])
        return (normals[0] + change, normals[1] + change), mean * pairs_left - conditioned_sum


@functools.lru_cache(64)
def _principal_directions(edges: tuple[float, ...], decay: float, blocks: int) -> Float[np.ndarray, "block direction"]:
    """Returns the rotation for blocks that have these edges, as shares of the whole time. Any further blocks are empty.

    The directions are the eigenvectors of a model of how the return depends on the blocks' increments. A block of
    length `Δ` at the time `t` has the weight `√Δ exp(-decay t)`, and two blocks act alike if they are close in time.

    The model is a heuristic. Any orthogonal matrix leaves the law exact, and a poor one only raises the variance.
    """
    times = np.array(edges)
    used_blocks = len(times) - 1
    middles = (times[1:] + times[:-1]) / 2
    weights = np.sqrt(np.diff(times)) * np.exp(-decay * middles)
    # Without the floor, a decay of 0 would give a matrix of rank one, whose other eigenvectors are arbitrary.
    correlation = np.exp(-max(decay, 1) * abs(middles - middles[:, None]))
    covariance = weights * weights[:, None] * correlation
    eigenvectors = np.linalg.eigh(covariance).eigenvectors[:, ::-1]  # from the largest eigenvalue down
    if decay == 0 and used_blocks:
        # The weights are then the direction of the motion's last value. It comes first, and the rest are orthogonal.
        eigenvectors = np.linalg.qr(np.c_[weights, eigenvectors[:, 1:]]).Q
    rotation = np.eye(blocks)
    for column, direction in enumerate(eigenvectors.T):
        # An eigenvector's sign is arbitrary, so its first entry is made positive. The sign of an entry that is only
        # rounding would differ between machines, and so would the draws.
        first_entry = direction[abs(direction) > _ROUNDING][0]
        rotation[:used_blocks, column] = direction * np.sign(first_entry)
    return rotation
