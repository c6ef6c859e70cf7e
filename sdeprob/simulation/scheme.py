"""The default step of the state: explicit, free of derivatives, and of weak order 2."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.problem.parts import Noise
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.increments import Increments

_UNROLLED = 4  # Brownian motions; more are handled by one batched evaluation, to compile quickly


class Scheme(Protocol):
    def unsupported(self, problem: FullProblem) -> str | None: ...

    def uses_areas(self, problem: FullProblem) -> bool: ...

    def step(self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments) -> Array:
        """The next state. `ahead` is the point at the step's end, but with the old state."""


@dataclass(frozen=True)
class Platen:
    """Platen's scheme (Kloeden and Platen, 1992, section 15.1), with the terms a model lacks left out.

    With additive noise it is Heun's. Otherwise it evaluates the diffusion twice more if that is
    componentwise, and twice per Brownian motion if not.
    """

    def unsupported(self, problem: FullProblem) -> str | None:
        return None

    def uses_areas(self, problem: FullProblem) -> bool:
        noise = problem.noise
        return noise is not None and noise.count > 1 and _is_coupled(noise)

    def step(self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments) -> Array:
        noise = problem.noise
        inside = problem.floored(start)
        drift = problem.drift(inside)
        drifted = ahead._replace(x=start.x + length * drift)
        kick = refinement = 0.0
        if noise is not None:
            amplitude = noise.amplitude(inside)
            scale = jnp.sqrt(length)
            kick = noise.apply(amplitude, scale * drawn.brownian)
            refinement = scale * _noise_refinement(problem, noise, amplitude, drifted, scale, drawn)
        predicted = problem.confined(drifted._replace(x=drifted.x + kick))
        return start.x + (length / 2 * (drift + problem.drift(predicted)) + kick + refinement)


def _is_coupled(noise: Noise) -> bool:
    return noise.amplitude.reads("x") and not noise.is_componentwise


def _noise_refinement(
    problem: FullProblem, noise: Noise, amplitude: Array, drifted: Point, scale: Array, drawn: Increments
) -> Array:
    """The terms that come from the diffusion's change over the step, over `√h`."""
    if noise.amplitude.is_constant:
        return 0.0
    normal = drawn.brownian

    def shifted(shift: Array) -> Array:
        return noise.amplitude(problem.confined(drifted._replace(x=drifted.x + shift)))

    if not noise.amplitude.reads("x"):
        return noise.apply(noise.amplitude(problem.within_step(drifted)) - amplitude, normal) / 2
    if noise.is_componentwise:
        up = shifted(scale * amplitude)
        down = shifted(-scale * amplitude)
        own = noise.mix(normal)
        return ((up + down - 2 * amplitude) * own + (up - down) * (own * own - 1)) / 4

    def along(unit: Array, own: Array, own_area: Array) -> tuple[Array, Array]:
        """Returns the sum of the amplitudes on either side along one motion, and the term from their difference."""
        shift = noise.apply(amplitude, scale * unit)
        up = shifted(shift)
        down = shifted(-shift)
        iterated = own * normal - unit
        if drawn.area.size:  # a stand-in for the Lévy area, with its variance
            iterated += (own_area * normal - own * drawn.area) * math.sqrt(0.5)
        return up + down, noise.apply(up - down, iterated)

    rows = (np.eye(noise.count), normal, drawn.area if drawn.area.size else normal)
    if noise.count > _UNROLLED:
        sides, differences = (terms.sum(0) for terms in jax.vmap(along)(*rows))
    else:
        each = [along(*(row[index] for row in rows)) for index in range(noise.count)]
        sides, differences = (functools.reduce(jnp.add, terms) for terms in zip(*each, strict=True))
    curvature = sides - 2 * amplitude
    if noise.count > 1:
        curvature -= 2 * (noise.count - 1) * noise.amplitude(problem.confined(drifted))
    return (noise.apply(curvature, normal) + differences) / 4
