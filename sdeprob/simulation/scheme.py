"""The default step of the state: explicit, free of derivatives, and of weak order 2."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.problem.parts import Noise
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.increments import Increments

_MOST_UNROLLED = 4  # Brownian motions; more are handled by one batched evaluation, to compile quickly


class Scheme(Protocol):
    """A method for one step of the diffusion. Compiled code is kept for it, so it must be hashable."""

    def unsupported(self, problem: FullProblem) -> str | None:
        """Returns the reason why the scheme cannot step this problem, or `None` if it can."""

    def uses_areas(self, problem: FullProblem) -> bool:
        """Whether its increments must include the space-time Lévy areas."""

    def step(
        self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments
    ) -> Float[Array, " d"]:
        """Returns the next state. `ahead` is the point at the step's end, but with the old state."""


@dataclass(frozen=True)
class Platen:
    """Platen's scheme (Kloeden and Platen, 1992, section 15.1), with the terms that a model lacks left out.

    For `dX = a(X) dt + b(X) dW`, a step of length `h` is

        X' = X + h (a(X) + a(X + h a(X) + b(X) ΔW)) / 2 + b(X) ΔW + √h C,

    where the correction `C` comes from the change of `b` over the step. With additive noise there is none, and the
    scheme is Heun's. Otherwise it evaluates the diffusion twice more if that is componentwise, and twice for each
    Brownian motion if not.
    """

    def unsupported(self, problem: FullProblem) -> str | None:
        return None

    def uses_areas(self, problem: FullProblem) -> bool:
        """Areas are needed if one Brownian motion can change the effect of another."""
        noise = problem.noise
        if noise is None or noise.count <= 1:
            return False
        return noise.amplitude.reads("x") and not noise.is_componentwise

    def step(
        self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments
    ) -> Float[Array, " d"]:
        """Returns the next state. The drift is averaged over the start and the end that Euler's step predicts."""
        noise = problem.noise
        inside = problem.floored(start)
        drift = problem.drift(inside)
        drifted = ahead._replace(x=start.x + length * drift)
        euler_noise: Array | float = 0.0
        correction: Array | float = 0.0
        if noise is not None:
            amplitude = noise.amplitude(inside)
            root_length = jnp.sqrt(length)
            euler_noise = noise.apply(amplitude, root_length * drawn.brownian)
            correction = root_length * _correction(problem, noise, amplitude, drifted, root_length, drawn)
        predicted = problem.confined(drifted._replace(x=drifted.x + euler_noise))
        trapezoidal_drift = length / 2 * (drift + problem.drift(predicted))
        return start.x + (trapezoidal_drift + euler_noise + correction)


def _correction(
    problem: FullProblem, noise: Noise, amplitude: Array, drifted: Point, root_length: Array, drawn: Increments
) -> Float[Array, " d"] | float:
    """Returns the correction `C` of Platen's scheme, in the cheapest form that the diffusion allows.

    `amplitude` is the diffusion `b` at the step's start, and `drifted` is the step's end with the state `Y = X + h a`.
    With one motion for each component, and with `Z = ΔW / √h` and `b± = b(Y ± √h b)`, it is

        C = ((b₊ + b₋ - 2 b) Z + (b₊ - b₋) (Z² - 1)) / 4.
    """
    if noise.amplitude.is_constant:
        return 0.0
    if not noise.amplitude.reads("x"):
        # With `b₊ = b₋ = b(Y)` the formula is `(b(Y) - b) Z / 2`, so the step uses the mean of `b` at its two ends.
        change_in_time = noise.amplitude(problem.within_step(drifted)) - amplitude
        return noise.apply(change_in_time, drawn.brownian) / 2
    if not noise.is_componentwise:
        return _coupled_correction(problem, noise, amplitude, drifted, root_length, drawn)
    # Each entry of `b` reads only its own component, so one evaluation serves for the shifts of all of them.
    up = _amplitude_beside(problem, noise, drifted, root_length * amplitude)
    down = _amplitude_beside(problem, noise, drifted, -root_length * amplitude)
    normals = noise.mix(drawn.brownian)
    return ((up + down - 2 * amplitude) * normals + (up - down) * (normals * normals - 1)) / 4


def _coupled_correction(
    problem: FullProblem, noise: Noise, amplitude: Array, drifted: Point, root_length: Array, drawn: Increments
) -> Float[Array, " d"]:
    """Returns the correction for a general matrix `b` with `m` columns `bⱼ`. With `bⱼ± = b(Y ± √h bⱼ)`, it is

        C = ((Σⱼ (bⱼ₊ + bⱼ₋) - 2 b - 2 (m - 1) b(Y)) Z + Σⱼ (bⱼ₊ - bⱼ₋) Iⱼ) / 4.

    The entry `k` of `Iⱼ` stands for `2 / h` times the iterated Itô integral of the motions `j` and `k`. With the
    standardised space-time Lévy areas `H`, it is

        Iⱼₖ = Zⱼ Zₖ - δⱼₖ + (Hⱼ Zₖ - Zⱼ Hₖ) / √2.

    The factor of `Z`, called `curvature` below, equals `Σⱼ (bⱼ₊ + bⱼ₋ - 2 b(Y)) + 2 (b(Y) - b)`. So it has a second
    difference for each motion, and counts the change of `b` along the drift only once.
    """
    normals = drawn.brownian
    has_areas = drawn.area.size > 0

    def terms_of_motion(unit: Array, normal: Array, area: Array) -> tuple[Array, Array]:
        """Returns `bⱼ₊ + bⱼ₋` and `(bⱼ₊ - bⱼ₋) Iⱼ`, for the motion that has this unit vector, normal and area."""
        shift = noise.apply(amplitude, root_length * unit)
        up = _amplitude_beside(problem, noise, drifted, shift)
        down = _amplitude_beside(problem, noise, drifted, -shift)
        iterated = normal * normals - unit
        if has_areas:  # this stands in for the Lévy area between two motions, and has its variance
            iterated += (area * normals - normal * drawn.area) * math.sqrt(0.5)
        return up + down, noise.apply(up - down, iterated)

    units = np.eye(noise.count)
    areas = drawn.area if has_areas else normals  # which are then never read
    if noise.count > _MOST_UNROLLED:
        sums, differences = (terms.sum(0) for terms in jax.vmap(terms_of_motion)(units, normals, areas))
    else:
        by_motion = [terms_of_motion(units[motion], normals[motion], areas[motion]) for motion in range(noise.count)]
        sums, differences = (functools.reduce(jnp.add, terms) for terms in zip(*by_motion, strict=True))
    curvature = sums - 2 * amplitude
    if noise.count > 1:
        curvature -= 2 * (noise.count - 1) * noise.amplitude(problem.confined(drifted))
    return (noise.apply(curvature, normals) + differences) / 4


def _amplitude_beside(problem: FullProblem, noise: Noise, point: Point, shift: Float[Array, " d"]) -> Array:
    """Returns the diffusion at the shifted state, or at the nearest state that is within the boundaries.

    The shifted states are only probes for finite differences. They may fall where no path goes, and where the diffusion
    is undefined, as a square root is below 0.
    """
    return noise.amplitude(problem.confined(point._replace(x=point.x + shift)))
