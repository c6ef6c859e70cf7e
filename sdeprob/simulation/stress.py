"""Importance sampling that makes rare paths common, to see what ordinary paths may have missed.

A stressed path has one direction of its Brownian motion magnified, or one kind of jump brought forward. Its weight is
against the mixture of all these and of no stress at all, so it is bounded (Veach and Guibas, 1995). The draws are made
on the host, so they add next to nothing to what is compiled.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, entry
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.sobol import SobolBridge, block_count
from sdeprob.simulation.state import Origin

# of the numbers of paths
FIRST_STRESSED = 2**31
MOST_STRESSED = 2**13
_RAREST = 1e-14  # the least chance of a jump that is brought forward
_UNSTRESSED = 1 / 8


class Stress(NamedTuple):
    """What replaces parts of the `Origin` of each stressed path, on the last axis."""

    block_sums: Array
    first_jumps: Array

    @classmethod
    @functools.lru_cache(8)
    def blank(cls, motions: int, kinds: int) -> "Stress":
        """For ordinary paths, which then share their compiled code with stressed ones."""
        return cls(
            *(np.zeros((*shape, MOST_STRESSED), np.float32) for shape in ((block_count(motions), motions), (kinds,)))
        )

    def applied(self, origin: Origin, path: Array, loops: Loops) -> Origin:
        """Returns the origin of the path with this number, which is unchanged unless the path is a stressed one."""

        def stressed(ordinary: tuple[Array | None, tuple[Array, ...]]) -> tuple[Array | None, tuple[Array, ...]]:
            sums, first_jumps = ordinary
            column = path % MOST_STRESSED
            sums = None if sums is None else jax.lax.dynamic_index_in_dim(self.block_sums, column, 2, keepdims=False)
            return sums, tuple(entry(row, column).astype(float) for row in self.first_jumps[: len(first_jumps)])

        drawn = (origin.block_sums, origin.first_jumps)
        sums, first_jumps = loops.only_where(path >= np.uint32(FIRST_STRESSED), stressed, drawn)
        return origin._replace(block_sums=sums, first_jumps=first_jumps)


def draw_stress(bridge: SobolBridge, motions: int, kinds: int) -> tuple[Stress, np.ndarray]:
    """And each path's weight."""
    return _drawn(tuple(bridge.rotation[:, :1].ravel().tolist()), motions, kinds)


@functools.lru_cache(16)
def _drawn(first_direction: tuple[float, ...], motions: int, kinds: int) -> tuple[Stress, np.ndarray]:
    principal = np.array(first_direction)
    rng = np.random.default_rng(0)
    blocks = block_count(motions)
    sums = rng.normal(size=(blocks, motions, MOST_STRESSED))
    hazards = rng.exponential(size=(kinds, MOST_STRESSED))
    # Each has a direction among the blocks, the motions that it magnifies, and its share of the paths.
    options: list[tuple[np.ndarray, slice, float]] = [(unit, slice(None), 1 / blocks) for unit in np.eye(blocks)]
    if blocks:
        options += [(principal, slice(None), 0.5)]
        options += [(principal, slice(one, one + 1), 1 / motions) for one in range(motions)]
    shares = np.array([share for *_, share in options] + [2 / max(kinds, 1)] * kinds)
    shares = np.r_[shares * (1 - _UNSTRESSED) / shares.sum(), _UNSTRESSED if len(shares) else 1]
    chosen = rng.choice(len(shares), MOST_STRESSED, p=shares)
    ratios = []
    scales = [1 + 1.75 / math.sqrt(len(range(motions)[part])) for _, part, _ in options]
    for which, ((direction, part, _), scale) in enumerate(zip(options, scales, strict=True)):
        own = np.flatnonzero(chosen == which)
        sums[:, part, own] += (scale - 1) * np.multiply.outer(direction, np.tensordot(direction, sums[:, part, own], 1))
    for (direction, part, _), scale in zip(options, scales, strict=True):
        along = np.tensordot(direction, sums[:, part], 1)
        ratios.append((along**2 * (1 - scale**-2) / 2 - math.log(scale)).sum(0))
    for which, hazard in enumerate(hazards, len(options)):
        hazard[:] = np.where(chosen == which, _RAREST ** np.exp(-hazard), hazard)
        ratios.append(np.where(hazard <= 1, hazard - np.log(-math.log(_RAREST) * hazard), -np.inf))
    weights = 1 / (shares @ np.exp([*ratios, np.zeros(MOST_STRESSED)]))
    return Stress(sums.astype(np.float32), hazards.astype(np.float32)), weights
