"""The particle step of DEICIDE."""

import jax
import jax.numpy as jnp

from sdeprob._runtime.arrays import Array

# in standard deviations, and in the unit of returns
_BANDWIDTH = 0.8
_LEAST_BANDWIDTH = 0.01
_DAMPING = 0.05  # of the sparse particles in the tails


def stein_step(particles: Array, targets: Array) -> Array:
    """How far each particle `[row, particle]` moves towards the law of the `[row, target]`.

    It is the gap between the two smoothed CDFs, over the smoothed density. Where each target is a
    particle moved by a drift `w` and a noise of variance `D`, that is `Σ K w + ½ D ∂K`: SVGD's step,
    with `D` as its temperature. It is linear in the targets' law, so one sampled step gives it unbiased.
    """
    bandwidth = _BANDWIDTH * particles.std(-1) + _LEAST_BANDWIDTH
    own = particles.T / bandwidth
    other = targets.T / bandwidth

    def smoothed(places: Array) -> tuple[Array, Array]:
        def add(sums: tuple[Array, Array], place: Array) -> tuple[tuple[Array, Array], None]:
            away = jnp.clip(own - place, -1, 1)  # the kernel is a triangle
            return (sums[0] + away * (1 - abs(away) / 2), sums[1] + 1 - abs(away)), None

        level, density = jax.lax.scan(add, (jnp.zeros_like(own),) * 2, places)[0]
        return level / len(places), density / len(places)

    level, density = smoothed(own)
    step = (bandwidth * (level - smoothed(other)[0]) / (density + _DAMPING)).T
    # The mean moves exactly, since it decides the action.
    return step + (targets.mean(-1) - particles.mean(-1) - step.mean(-1))[:, None]
