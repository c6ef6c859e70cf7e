"""Jumps as a temperature, so that each flow takes them by its own step, unchanged.

Pair the quantile `z(u)` at a node with the quantile `y(u)` of what a jump makes of it. The mean of `y - z` is a drift.
The rest spreads the law and keeps its mean, and at the edge `e = z(u)` it raises `E max(Z - e, 0)` at the rate

    Π = λ E ∫ |y(u') - e| du',        over the levels u' between u and that at which y passes e.

A diffusion with the temperature `D` raises it at the rate `D / 2` times the density. So the two have one effect on the
law if `D` is `2 Π` over the density, as in Gyöngy's (1986) projection. For small jumps that is `λ E (y - z)²`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import renewed
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.solvers.flows.flow import cells_of, mean_positive_part, ordered

_LEAST_WIDTH = 1e-6  # of a gap after a jump, by which a mean over it is divided


@jit_linear_algebra
def temperature_of_jumps(
    z: Float[jax.Array, "node particle"],
    after_jumps: Float[jax.Array, "node draw particle"],
    rates: Float[jax.Array, "node draw"],
) -> Float[jax.Array, "node gap"]:
    """Returns `D` in the middle of each gap.

    The mass between two particles is spread evenly, and the rest is on the outer two. This is compiled even on a CPU,
    since it compares every gap with every other.
    """
    count = z.shape[-1]
    cells = renewed(cells_of(count))
    edges = ((z[:, 1:] + z[:, :-1]) / 2)[:, None]
    middles = (after_jumps[..., 1:] + after_jumps[..., :-1]) / 2
    half_widths = jnp.maximum(jnp.abs(jnp.diff(after_jumps)) / 2, _LEAST_WIDTH)

    def add_gap(gap: jax.Array, total: jax.Array) -> jax.Array:
        """Adds the mass of this gap that has passed each other edge: upwards for a higher one, and else downwards."""
        signs = jnp.sign(np.arange(count - 1) - gap).astype(z.dtype)
        passed = mean_positive_part(signs * (middles[..., gap, None] - edges), half_widths[..., gap, None])
        return total + jnp.asarray(cells.gap_masses)[gap] * jnp.abs(signs) * passed

    # Each edge has half of its own gap to either side.
    moves = middles - edges
    own = mean_positive_part(moves - half_widths / 2, half_widths / 2)
    own += mean_positive_part(-moves - half_widths / 2, half_widths / 2)
    outer = jnp.maximum(after_jumps[..., :1] - edges, 0) + jnp.maximum(edges - after_jumps[..., -1:], 0)
    first = (cells.gap_masses * own + (1 - cells.gap_masses.sum()) * outer) / 2
    spreading = (rates[..., None] * jax.lax.fori_loop(0, count - 1, add_gap, first)).sum(1)
    return 2 * spreading * jnp.diff(ordered(z, cells)) / cells.gap_masses
