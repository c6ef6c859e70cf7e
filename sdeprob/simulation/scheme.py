"""Explicit steps of the state, of weak order 2. The default, `Platen`, is free of derivatives."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, polynomial, root
from sdeprob.problem.parts import Noise
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.increments import Increments

_MOST_UNROLLED = 4  # Brownian motions; more are handled by one batched evaluation, to compile quickly
_SERIES_LIMIT = 0.1  # of `|z|`, below which five terms of the series for `φ₂` err by under 1e-8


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


@dataclass(frozen=True)
class ExponentialPlaten(Platen):
    """Platen's scheme, with each component's own rate of growth or decay integrated exactly.

    It serves where the steps are chosen before the parameters are known. Let `λ` be the diagonal of the drift's
    Jacobian, `φ₁(z) = (eᶻ - 1) / z` and `φ₂(z) = (φ₁(z) - 1) / z`. With `Platen`'s notation, a step is

        P = X + h φ₁(λh) a(X) + √φ₁(2λh) b(X) ΔW,
        X' = P + h φ₂(λh) (a(P) - a(X) - λ (P - X)) + φ₁(2λh) √h C.

    With no noise that is the second-order exponential Runge-Kutta method. For any `λ` it differs from Platen's step by
    terms that leave the weak order at 2. It is exact for an Ornstein-Uhlenbeck process, however long the step.

    Attributes:
        most_growth: The limit on `λh`. Faster growth of a nonlinear drift seldom lasts a whole step.
    """

    most_growth: float = 2.0

    def step(
        self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments
    ) -> Float[Array, " d"]:
        inside = problem.floored(start)
        drift = problem.drift(inside)
        slopes = _own_slopes(problem, start)
        exponent = jnp.minimum(slopes * length, self.most_growth)
        first_weight, second_weight = _phi_functions(exponent)
        variance_weight = first_weight * (1 + exponent * first_weight / 2)  # this is `φ₁(2λh)`
        drifted = ahead._replace(x=start.x + length * first_weight * drift)
        predicted = drifted.x
        correction: Array | float = 0.0
        if problem.noise is not None:
            noise = problem.noise
            amplitude = noise.amplitude(inside)
            root_length = root(length)
            predicted += jnp.sqrt(variance_weight) * noise.apply(amplitude, root_length * drawn.brownian)
            correction = root_length * _correction(problem, noise, amplitude, drifted, root_length, drawn)
        end = problem.confined(drifted._replace(x=predicted))
        nonlinear_part = length * (problem.drift(end) - drift) - exponent * (end.x - inside.x)
        return predicted + second_weight * nonlinear_part + variance_weight * correction


def _own_slopes(problem: FullProblem, point: Point) -> Float[jax.Array, " d"]:
    """Returns the derivative of each component's drift by that component."""

    def drift(x: Array) -> Array:
        return problem.declared_drift(problem.floored(point._replace(x=x)))

    x = jnp.asarray(point.x)
    if problem.declared_drift.is_elementwise:
        return jnp.asarray(jax.jvp(drift, (x,), (jnp.ones_like(x),))[1])
    return (jax.jacfwd(drift)(x) * np.eye(len(x))).sum(1)


def _phi_functions(z: Array) -> tuple[jax.Array, jax.Array]:
    """Returns `φ₁(z)` and `φ₂(z)`. Near 0 they come from a series, since the quotients would lose their digits."""
    is_small = jnp.abs(z) < _SERIES_LIMIT
    safe = jnp.where(is_small, 1.0, z)
    near_zero = polynomial([1 / math.factorial(power + 2) for power in range(5)], jnp.where(is_small, z, 0.0))
    first = jnp.where(is_small, 1 + z * near_zero, jnp.expm1(safe) / safe)
    return first, jnp.where(is_small, near_zero, (first - 1) / safe)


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
