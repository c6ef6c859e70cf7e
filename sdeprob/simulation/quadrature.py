"""The discounted integral of the reward over one step."""

import math

import jax.numpy as jnp

from sdeprob.arrays import Array, polynomial

_SMALL = 0.25  # a decay below which the closed form would lose digits
_SERIES = [(-1) ** k / math.factorial(k) / (k + 2) for k in range(12)]


def trapezoid_weights(decay: Array) -> tuple[Array, Array]:
    """`∫₀¹ exp(-decay s) (1 - s, s) ds`: a rule that is exact for a constant reward at any step."""
    is_small, left = abs(decay) < _SMALL, jnp.exp(-decay)
    safe = jnp.where(is_small, 1, decay)
    late = jnp.where(is_small, polynomial(_SERIES, jnp.where(is_small, decay, 0)), (1 - left * (1 + safe)) / safe**2)
    return left + (decay - 1) * late, late
