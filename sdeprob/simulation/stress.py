"""Importance sampling that makes rare paths common, to see what ordinary paths may have missed.

A *stressed* path has one direction of its Brownian motion magnified, or one kind of jump brought forward. Its weight is
against the mixture of all these proposals and of the ordinary law, so it is bounded (Veach and Guibas, 1995). The draws
are made on the host, so they add next to nothing to what is compiled.
"""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Float32, UInt32

from sdeprob._runtime.arrays import Array, entry
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.sobol import SobolBridge, block_count
from sdeprob.simulation.state import Origin

FIRST_STRESSED = 2**31  # the number of the first stressed path, which is above that of any ordinary one
MOST_STRESSED = 2**13  # paths, for which draws are made

_RAREST = 1e-14  # the least probability of a jump that is brought forward
_MAGNIFICATION = 1.75  # standard deviations, that are added along a direction of one Brownian motion
_UNSTRESSED_SHARE = 1 / 8  # of the paths, which follow the ordinary law, so that no weight is above 8

# The other paths are divided among four groups of proposals in these proportions, and evenly within each group.
_SINGLE_BLOCKS_SHARE = 1  # all motions are magnified within one block
_ALL_MOTIONS_SHARE = 0.5  # all motions are magnified along the first principal direction
_SINGLE_MOTIONS_SHARE = 1  # one motion is magnified along that direction
_JUMPS_SHARE = 2  # one kind of jump is brought forward

_Draws: TypeAlias = tuple[Array | None, tuple[Array, ...]]  # the `block_sums` and the `first_jumps` of an `Origin`


class Stress(NamedTuple):
    """The draws that replace the fields of the same names in the `Origin` of each stressed path."""

    block_sums: Float32[Array, "block motion path"]
    first_jumps: Float32[Array, "kind path"]

    @classmethod
    @functools.lru_cache(8)
    def blank(cls, motions: int, kinds: int) -> "Stress":
        """Returns zeros of the right shapes, with which ordinary paths share their compiled code with stressed ones."""
        block_sums = np.zeros((block_count(motions), motions, MOST_STRESSED), np.float32)
        first_jumps = np.zeros((kinds, MOST_STRESSED), np.float32)
        return cls(block_sums, first_jumps)

    def applied(self, origin: Origin, path: UInt32[Array, ""], loops: Loops) -> Origin:
        """Returns the origin of the path with this number, which is unchanged unless the path is a stressed one."""

        def stressed(ordinary: _Draws) -> _Draws:
            block_sums, first_jumps = ordinary
            # `FIRST_STRESSED` is a multiple of `MOST_STRESSED`, so this counts from the first stressed path. It is in
            # range for an ordinary path too, for which XLA computes it and discards it.
            column = path % MOST_STRESSED
            if block_sums is not None:
                block_sums = jax.lax.dynamic_index_in_dim(self.block_sums, column, axis=2, keepdims=False)
            kinds = len(first_jumps)
            return block_sums, tuple(entry(row, column).astype(float) for row in self.first_jumps[:kinds])

        is_stressed = path >= np.uint32(FIRST_STRESSED)
        block_sums, first_jumps = loops.only_where(is_stressed, stressed, (origin.block_sums, origin.first_jumps))
        return origin._replace(block_sums=block_sums, first_jumps=first_jumps)


class _Magnified(NamedTuple):
    """A proposal under which some Brownian motions have a larger variance along one direction.

    Attributes:
        direction: A unit vector among the blocks of the Sobol bridge.
        motions: The Brownian motions that are magnified.
        share: Its share of the paths, before the shares are made to add up to 1.
    """

    direction: Float[np.ndarray, " block"]
    motions: slice
    share: float

    @property
    def scale(self) -> float:
        """The standard deviation along the direction. The more motions are magnified together, the less each is."""
        return 1 + _MAGNIFICATION / math.sqrt(self.motions.stop - self.motions.start)

    def magnify(self, sums: Float[np.ndarray, "block motion path"], paths: np.ndarray) -> None:
        """Turns the ordinary draws of these paths into draws from the proposal, in place."""
        along = np.tensordot(self.direction, sums[:, self.motions, paths], 1)
        sums[:, self.motions, paths] += (self.scale - 1) * np.multiply.outer(self.direction, along)

    def log_ratio(self, sums: Float[np.ndarray, "block motion path"]) -> Float[np.ndarray, " path"]:
        """Returns the logarithm of the proposal's density over the standard normal one, for each path."""
        along = np.tensordot(self.direction, sums[:, self.motions], 1)
        return (along**2 * (1 - self.scale**-2) / 2 - math.log(self.scale)).sum(0)


def draw_stress(bridge: SobolBridge, motions: int, kinds: int) -> tuple[Stress, Float[np.ndarray, " path"]]:
    """Returns the draws of the stressed paths, for so many motions and kinds of jump, and the weight of each path."""
    first_direction = bridge.rotation[:, :1].ravel()  # which is empty if the bridge has no blocks
    return _stress_and_weights(tuple(first_direction.tolist()), motions, kinds)


@functools.lru_cache(16)
def _stress_and_weights(first_direction: tuple[float, ...], motions: int, kinds: int) -> tuple[Stress, np.ndarray]:
    """Draws each path from one of the proposals `qₖ`, with the probability `aₖ`, and weighs it by `p / Σₖ aₖ qₖ`.

    The proposals are in this order: the magnified motions, the kinds of jump, and last the ordinary law `p`. A
    *hazard* is the integral of a jump's rate up to its first occurrence, so a small one makes that jump come early.
    """
    rng = np.random.default_rng(0)
    sums = rng.normal(size=(block_count(motions), motions, MOST_STRESSED))
    hazards = rng.exponential(size=(kinds, MOST_STRESSED))
    magnified = _magnified_proposals(np.array(first_direction), motions)
    shares = _mixture_shares(magnified, kinds)
    chosen = rng.choice(len(shares), MOST_STRESSED, p=shares)

    for number, proposal in enumerate(magnified):
        proposal.magnify(sums, np.flatnonzero(chosen == number))
    log_ratios = [proposal.log_ratio(sums) for proposal in magnified]
    for number, hazard in enumerate(hazards, len(magnified)):
        # The hazard of a jump that is brought forward is log-uniform from `_RAREST` to 1, and no longer exponential.
        uniform = np.exp(-hazard)
        hazard[:] = np.where(chosen == number, _RAREST**uniform, hazard)
        # This is the log of the density `1 / (-log(_RAREST) h)` over `exp(-h)`, at the hazard `h` of every path.
        log_ratios.append(np.where(hazard <= 1, hazard - np.log(-math.log(_RAREST) * hazard), -np.inf))
    log_ratios.append(np.zeros(MOST_STRESSED))

    weights = 1 / (shares @ np.exp(log_ratios))
    return Stress(sums.astype(np.float32), hazards.astype(np.float32)), weights


def _magnified_proposals(first_direction: np.ndarray, motions: int) -> list[_Magnified]:
    """Returns a proposal for each block, one for the first principal direction, and one for each motion along that."""
    blocks = block_count(motions)
    if not blocks:
        return []
    all_motions = slice(0, motions)
    proposals = [_Magnified(unit, all_motions, _SINGLE_BLOCKS_SHARE / blocks) for unit in np.eye(blocks)]
    proposals.append(_Magnified(first_direction, all_motions, _ALL_MOTIONS_SHARE))
    for motion in range(motions):
        proposals.append(_Magnified(first_direction, slice(motion, motion + 1), _SINGLE_MOTIONS_SHARE / motions))
    return proposals


def _mixture_shares(magnified: list[_Magnified], kinds: int) -> np.ndarray:
    """Returns the probability of each of these proposals, then of each kind of jump, and last of the ordinary law."""
    shares = np.array([proposal.share for proposal in magnified] + [_JUMPS_SHARE / kinds for _ in range(kinds)])
    if not len(shares):
        return np.ones(1)
    return np.r_[shares * (1 - _UNSTRESSED_SHARE) / shares.sum(), _UNSTRESSED_SHARE]
