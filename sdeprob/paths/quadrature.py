"""The discounted integral of the reward over one step."""

import jax.numpy as jnp

from sdeprob.arrays import Array


def trapezoid_weights(decay: Array) -> tuple[Array, Array]:
    """`∫₀¹ exp(-decay s) (1 - s, s) ds`: a rule that is exact for a constant reward at any step."""
    is_small = abs(decay) < 1e-3
    safe = jnp.where(is_small, 1, decay)
    whole = jnp.where(
        is_small,
        1 - decay / 2 * (1 - decay / 3 * (1 - decay / 4 * (1 - decay / 5))),
        -jnp.expm1(-safe) / safe,
    )
    late = jnp.where(is_small, 1 / 2 - decay / 3 + decay**2 / 8, (whole - jnp.exp(-safe)) / safe)
    return whole - late, late
