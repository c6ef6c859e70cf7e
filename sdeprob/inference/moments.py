"""The mean and covariance of the state after a gap in time.

Their equations are closed as for a Gaussian, which is exact if the drift is affine and the covariance
quadratic in the state. Each step solves them exactly with the coefficients held at its middle, so no
gap is too long to be stable, and a linear model needs only one step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdeprob._runtime.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

SQUARINGS = 14  # enough for any gap


class Moments(NamedTuple):
    mean: Array
    covariance: Array


def after(problem: FullProblem, start: Array, edges: Array, steps: Array, squarings: int = SQUARINGS) -> Moments:
    """With so many steps between each two of the times in `edges`."""

    def step(index: Array, now: Moments) -> Moments:
        piece, within = (0, index) if len(edges) == 2 else divmod(index, steps)
        length = (edges[piece + 1] - edges[piece]) / steps
        t = edges[piece] + (within + 0.5) * length
        middle = _moved(now, *_linearised(problem, t, now), length / 2, squarings)
        drift, slope, noise = _linearised(problem, t, middle)
        return _moved(now, drift + (slope * (now.mean - middle.mean)).sum(-1), slope, noise, length, squarings)

    return _repeated(steps * (len(edges) - 1), step, Moments(start, jnp.zeros((len(start),) * 2)))


def _linearised(problem: FullProblem, t: Array, now: Moments) -> tuple[Array, Array, Array]:
    """The mean drift, its slope, and the mean covariance of the noise."""

    def noise(x: Array) -> Array:
        loading = problem.noise.matrix(problem.floored(Point(t, x)))  # type: ignore[union-attr]
        return product(loading, loading.T)

    def drift(mean: Array) -> tuple[Array, Array]:
        return (_expected(lambda x: problem.drift(problem.floored(Point(t, x))), now._replace(mean=mean)),) * 2

    slope, value = jax.jacfwd(drift, has_aux=True)(now.mean)
    return value, slope, _expected(noise, now)


def _expected(function: Callable[[Array], Array], now: Moments) -> Array:
    def curvature(one: Array, other: Array) -> Array:
        return jax.jvp(lambda x: jax.jvp(function, (x,), (one,))[1], (now.mean,), (other,))[1]

    return function(now.mean) + jax.vmap(curvature)(jnp.eye(len(now.mean)), now.covariance).sum(0) / 2


def _moved(now: Moments, drift: Array, slope: Array, noise: Array, length: Array, squarings: int) -> Moments:
    if len(drift) == 1:
        exponent = slope * length + 1e-12
        growth = jnp.expm1(exponent)
        flow = 1 + growth
        shift = length * (growth / exponent)[0] * drift
        return Moments(
            now.mean + shift, flow**2 * now.covariance + noise * length * growth * (1 + growth / 2) / exponent
        )

    def doubled(_: Array, parts: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        flow, shift, added = parts
        return product(flow, flow), shift + (flow * shift).sum(-1), added + product(product(flow, added), flow.T)

    tiny = length / 2**squarings
    small = slope * tiny
    unit = jnp.eye(len(drift))
    average = unit + small / 2 + product(small, small) / 6
    first = (
        unit + product(small, average),
        tiny * (average * drift).sum(-1),
        tiny * product(product(average, noise), average.T),
    )
    flow, shift, added = _repeated(squarings, doubled, first)
    return Moments(now.mean + shift, added + product(product(flow, now.covariance), flow.T))


def _repeated(count: Array, body: Callable[[Array, Any], Any], value: Any) -> Any:
    """With one turn or none there is no loop, so XLA can fuse it with what follows."""
    if isinstance(count, int) and count <= 1:
        return body(0, value) if count else value
    return jax.lax.fori_loop(0, count, body, value)


def product(one: Array, other: Array) -> Array:
    """On many small matrices this is far quicker than `@`."""
    return sum(one[:, index, None] * other[index] for index in range(len(other))) if len(other) <= 6 else one @ other
