"""Importance sampling that makes rare paths common, to see what ordinary paths may have missed.

A stressed path has one direction of its Brownian motion magnified, or one kind of jump brought forward. Its weight is
against the mixture of all these and of no stress at all, so it is bounded (Veach and Guibas, 1995).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.paths.state import Origin

FIRST_STRESSED = 2**31  # of the numbers of paths
_RAREST = 1e-14  # the least chance of a jump that is brought forward
_UNSTRESSED = 1 / 8


def stressed(origin: Origin, is_stressed: Array, principal: Array, uniform: Array) -> Origin:
    """`principal` is a row: the main direction among the bridge's blocks; and `uniform` chooses each path's stress."""
    sums, hazards = origin.block_sums, origin.first_jumps
    blocks = 0 if sums is None else len(sums)
    shares = np.r_[[1.0] * (blocks > 0), [1 / max(blocks, 1)] * blocks, [2 / max(len(hazards), 1)] * len(hazards)]
    if not len(shares):
        return origin
    shares *= (1 - _UNSTRESSED) / shares.sum()

    def changed() -> tuple[Array, tuple[Array, ...], Array]:
        edges = np.r_[0, shares.cumsum()][:, None]
        is_chosen, ratios, moved = is_stressed & (edges[:-1] <= uniform) & (uniform < edges[1:]), [], sums
        if sums is not None:
            directions = jnp.vstack([principal, jnp.eye(blocks)]).astype(sums.dtype)
            motions = sums.shape[1]
            scale = 1 + 1.75 / math.sqrt(motions)
            along = jnp.tensordot(directions, sums, 1, precision="highest") * is_chosen[: blocks + 1, None]
            moved = sums + (scale - 1) * jnp.tensordot(directions.T, along, 1, precision="highest")
            squares = (jnp.tensordot(directions, moved, 1, precision="highest").astype(float) ** 2).sum(1)
            ratios += [squares * (1 - scale**-2) / 2 - motions * math.log(scale)]
        earlier = tuple(
            jnp.where(chosen, _RAREST ** jnp.exp(-hazard), hazard)
            for chosen, hazard in zip(is_chosen[len(shares) - len(hazards) :], hazards, strict=True)
        )
        ratios += [jnp.where(one <= 1, one - jnp.log(-math.log(_RAREST) * one), -np.inf)[None] for one in earlier]
        density = _UNSTRESSED + (shares[:, None] * jnp.exp(jnp.minimum(jnp.concatenate(ratios), 80))).sum(0)
        return moved, earlier, jnp.where(is_stressed, -jnp.log(density), 0).astype(origin.log_weight.dtype)

    after = jax.lax.cond(is_stressed.any(), changed, lambda: (sums, hazards, origin.log_weight))
    return origin._replace(block_sums=after[0], first_jumps=after[1], log_weight=after[2])
