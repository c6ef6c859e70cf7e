"""The mean and the covariance of the state after a gap in time.

For `dX = b dt + σ dW`, the mean `m` and the covariance `P` follow

    dm/dt = E[b(X)],    dP/dt = A P + P Aᵀ + E[σσᵀ(X)],    where A is the derivative of E[b(X)] by m.

The expectations are closed as for a Gaussian, which is exact if the drift is affine and `σσᵀ` is quadratic in the
state. Each step solves the equations exactly with their coefficients held at its middle, so no gap is too long to be
stable, and a linear model needs only one step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.inference.likelihood import Params, Steps
from sdeprob.problem.priors import supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

SQUARINGS = 14  # of the matrix exponential: enough until the drift's slope times a step's length is some thousands
_LARGEST_UNROLLED = 6  # the inner size up to which a matrix product is written out as a sum

Carry = TypeVar("Carry")


class StateMoments(NamedTuple):
    """The first two moments of the state. Any axes for mixtures, rows or nodes follow those of the components."""

    mean: Float[Array, "d ..."]
    covariance: Float[Array, "d d ..."]


class _LinearisedMotion(NamedTuple):
    """The coefficients of the moments' equations, which a step holds constant."""

    drift: Float[Array, " d"]  # E[b(X)]
    slope: Float[Array, "d d"]  # A
    noise: Float[Array, "d d"]  # E[σσᵀ(X)]


class LinearTransition(NamedTuple):
    """The map from `x` to a normal law with the mean `flow @ x + shift` and the covariance `noise`."""

    flow: Float[Array, "d d ..."]
    shift: Float[Array, "d ..."]
    noise: Float[Array, "d d ..."]


def moments_after(
    problem: FullProblem,
    start: Float[Array, " d"],
    edges: Float[Array, " edge"],
    steps: Steps,
    squarings: int = SQUARINGS,
    inputs: Params | None = None,
) -> StateMoments:
    """Returns the moments at the last of the times `edges`, of a path that is at `start` at the first.

    It takes `steps` steps of the exponential midpoint rule in each piece between two neighbouring edges. Edges may
    repeat, and a piece of length 0 changes nothing. `inputs` has the value of each input in each piece.
    """
    pieces = len(edges) - 1

    def step(index: Any, now: StateMoments) -> StateMoments:
        piece, step_in_piece = (0, index) if pieces == 1 else divmod(index, steps)
        length = (edges[piece + 1] - edges[piece]) / steps
        t = edges[piece] + (step_in_piece + 0.5) * length
        in_piece = supplied(problem, {name: values[piece] for name, values in (inputs or {}).items()})
        # Half a step estimates the moments at the middle, and the coefficients there serve for the whole step.
        middle = _advanced(now, _linearised(in_piece, t, now), length / 2, squarings)
        motion = _linearised(in_piece, t, middle)
        # The step sets out from the present mean, so it needs the value of the linearised drift there.
        drift = motion.drift + (motion.slope * (now.mean - middle.mean)).sum(-1)
        return _advanced(now, motion._replace(drift=drift), length, squarings)

    known_start = StateMoments(start, jnp.zeros((len(start), len(start))))
    return _repeated(steps * pieces, step, known_start)


def diffusion_matrix(problem: FullProblem, point: Point) -> Float[Array, "d motion"]:
    """Returns `σ` at a point, which is one column of zeros for a model with no diffusion."""
    if problem.noise is None:
        return jnp.zeros((len(point.x), 1))
    return problem.noise.matrix(point)


def small_matmul(left: Float[Array, "i j"], right: Float[Array, "j k"]) -> Float[Array, "i k"]:
    """Returns `left @ right`. On a batch of many small matrices, a sum of outer products is far quicker than `@`."""
    if len(right) > _LARGEST_UNROLLED:
        return left @ right
    total: Any = sum(left[:, index, None] * right[index] for index in range(len(right)))
    return total


def transformed_covariance(matrix: Float[Array, "d d"], covariance: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Returns `matrix @ covariance @ matrix.T`."""
    return small_matmul(small_matmul(matrix, covariance), matrix.T)


def _linearised(problem: FullProblem, t: Array, now: StateMoments) -> _LinearisedMotion:
    """Returns the coefficients of the moments' equations at the time `t`, for a state with these moments."""

    def drift(x: Array) -> Array:
        return problem.drift(problem.floored(Point(t, x)))

    def noise_covariance(x: Array) -> Array:
        matrix = diffusion_matrix(problem, problem.floored(Point(t, x)))
        return small_matmul(matrix, matrix.T)

    def expected_drift(mean: Array) -> tuple[Array, Array]:
        value = _expected(drift, now._replace(mean=mean))
        return value, value  # the first is differentiated, and the second is passed through

    slope, value = jax.jacfwd(expected_drift, has_aux=True)(now.mean)
    return _LinearisedMotion(value, slope, _expected(noise_covariance, now))


def _expected(function: Callable[[Array], Array], now: StateMoments) -> Array:
    """Returns `E[f(X)]` to second order, as `f(m) + ½ Σ P[i, j] ∂i ∂j f(m)`."""

    def second_derivative(first_direction: Array, second_direction: Array) -> Array:
        def derivative(x: Array) -> Array:
            return jax.jvp(function, (x,), (first_direction,))[1]

        return jax.jvp(derivative, (now.mean,), (second_direction,))[1]

    # The sum over `j` is one derivative along the row `P[i]`, so `d` second derivatives do, and no Hessian is formed.
    return function(now.mean) + jax.vmap(second_derivative)(jnp.eye(len(now.mean)), now.covariance).sum(0) / 2


def _advanced(now: StateMoments, motion: _LinearisedMotion, length: Array, squarings: int) -> StateMoments:
    """Returns the moments after a time `h`, under constant coefficients whose `drift` is that at the present mean.

    With `F(s) = exp(A s)`, they are `m + ∫ F(s) drift ds` and `F(h) P F(h)ᵀ + ∫ F(s) noise F(s)ᵀ ds`, from 0 to `h`.
    """
    if len(motion.drift) > 1:
        transition = _by_scaling_and_squaring(motion, length, squarings)
        covariance = transition.noise + transformed_covariance(transition.flow, now.covariance)
        return StateMoments(now.mean + transition.shift, covariance)

    # With one component, both integrals have closed forms.
    exponent = motion.slope * length + 1e-12  # the offset avoids 0 / 0 where the drift is constant
    growth = jnp.expm1(exponent)
    flow = 1 + growth
    shift = length * (growth / exponent)[0] * motion.drift
    # This is `noise (exp(2 A h) - 1) / (2 A)`, written so that it keeps its digits where `A h` is small.
    added_variance = motion.noise * length * growth * (1 + growth / 2) / exponent
    return StateMoments(now.mean + shift, flow**2 * now.covariance + added_variance)


def _by_scaling_and_squaring(motion: _LinearisedMotion, length: Array, squarings: int) -> LinearTransition:
    """Returns the transition of the state's distance from its present mean, over a time `length`.

    A Taylor series gives the transition over `length / 2**squarings`, which is then composed with itself repeatedly.
    The series is accurate only if the slope times that short time is well below 1, which `squarings` must ensure.
    """
    short_length = length / 2**squarings
    exponent = motion.slope * short_length
    identity = jnp.eye(len(motion.drift))
    mean_flow = identity + exponent / 2 + small_matmul(exponent, exponent) / 6  # the mean of F(s) over the short time
    short = LinearTransition(
        flow=identity + small_matmul(exponent, mean_flow),
        shift=short_length * (mean_flow * motion.drift).sum(-1),
        noise=short_length * transformed_covariance(mean_flow, motion.noise),
    )

    def doubled(_: Any, half: LinearTransition) -> LinearTransition:
        return LinearTransition(
            flow=small_matmul(half.flow, half.flow),
            shift=half.shift + (half.flow * half.shift).sum(-1),
            noise=half.noise + transformed_covariance(half.flow, half.noise),
        )

    return _repeated(squarings, doubled, short)


def _repeated(count: Steps, body: Callable[[Any, Carry], Carry], value: Carry) -> Carry:
    """Runs `fori_loop`. A static count of 0 or 1 makes no loop, so that XLA can fuse the body with what follows."""
    if isinstance(count, int) and count <= 1:
        return body(0, value) if count else value
    return jax.lax.fori_loop(0, count, body, value)
