"""The shape of a component's law after a step, given its mean and its variance.

It is lognormal if its noise grows in proportion to it, gamma if as its root, and otherwise normal. A Gaussian copula
joins the components. Arrays have the components first, and their other axes broadcast.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.inference.moments import Moments
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

Families = tuple[str, ...]
NORMAL, GAMMA, LOGNORMAL = KINDS = ("normal", "gamma", "lognormal")
_LOG_ROOT = math.log(2 * math.pi) / 2


def families_of(problem: FullProblem, t: float, typical: np.ndarray, is_positive: np.ndarray) -> Families:
    kinds = np.digitize(np.nan_to_num(_powers(problem, t, typical)), [0.25, 0.75]) * is_positive
    return tuple(KINDS[kind] for kind in kinds)


def marginal(family: str, mean: Array, variance: Array, x: Array) -> tuple[Array, Array]:
    """The normal score and the log density. Nothing costly is computed of both the law and `x`."""
    if family == NORMAL:
        score = (x - mean) * jax.lax.rsqrt(variance)
        return score, -(score**2) / 2 - (jnp.log(variance) / 2 + _LOG_ROOT)
    if family == GAMMA:  # the score is Wilson and Hilferty's
        shape = mean**2 / variance
        rate = mean / variance
        log_x = jnp.log(x)
        score = (jnp.exp(log_x / 3) * jnp.exp(-jnp.log(mean) / 3) - (1 - 1 / (9 * shape))) * jnp.sqrt(9 * shape)
        return score, (shape - 1) * log_x - rate * x + (shape * jnp.log(rate) - gammaln(shape))
    square = jnp.log1p(variance / mean**2)
    score, log_density = marginal(NORMAL, jnp.log(mean) - square / 2, square, jnp.log(x))
    return score, log_density - jnp.log(x)


def from_score(family: str, mean: Array, variance: Array, score: Array) -> Array:
    if family == NORMAL:
        return mean + jnp.sqrt(variance) * score
    if family == GAMMA:
        ninth = variance / mean**2 / 9
        return mean * abs(1 - ninth + jnp.sqrt(ninth) * score) ** 3
    square = jnp.log1p(variance / mean**2)
    return mean * jnp.exp(jnp.sqrt(square) * score - square / 2)


def log_density(families: Families, law: Moments, state: Array) -> Array:
    scores, densities = zip(*_marginals(families, law, state), strict=True)
    if len(families) == 1:
        return densities[0]
    factor = _mixing(families, law)
    copula = (score**2 - own**2 for score, own in zip(scores, _solved(factor, scores), strict=True))
    return sum(densities) + sum(copula) / 2 - sum(jnp.log(row[-1]) for row in factor)


def residuals(families: Families, law: Moments, state: Array) -> Array:
    """Independent standard normals, if the law is right."""
    return jnp.stack(_solved(_mixing(families, law), [score for score, _ in _marginals(families, law, state)]))


def drawn(families: Families, law: Moments, normals: Array) -> Array:
    scores = [
        sum(entry * normal for entry, normal in zip(row, normals, strict=False)) for row in _mixing(families, law)
    ]
    return jnp.stack(
        [from_score(one, law.mean[at], law.covariance[at, at], scores[at]) for at, one in enumerate(families)]
    )


def _marginals(families: Families, law: Moments, state: Array) -> list[tuple[Array, Array]]:
    return [marginal(one, law.mean[at], law.covariance[at, at], state[at]) for at, one in enumerate(families)]


def _mixing(families: Families, law: Moments) -> list[list[Array]]:
    """The rows of the Cholesky factor of the scores' correlation. LAPACK would be called once for each observation."""

    def relative(one: int, other: int) -> Array:
        positive = [at for at in (one, other) if families[at] != NORMAL]
        value = law.covariance[one, other] / math.prod(law.mean[at] for at in positive)
        return jnp.log1p(value) if len(positive) == 2 else value

    rows: list[list[Array]] = []
    for one in range(len(families)):
        row: list[Array] = []
        for other in range(one):
            correlation = relative(one, other) * jax.lax.rsqrt(relative(one, one) * relative(other, other))
            row.append((correlation - sum(a * b for a, b in zip(row, rows[other], strict=False))) / rows[other][-1])
        rows.append([*row, jnp.sqrt(1 - sum(entry**2 for entry in row)) if row else 1.0])
    return rows


def _solved(lower: list[list[Array]], values: Array) -> list[Array]:
    solution: list[Array] = []
    for row, value in zip(lower, values, strict=True):
        solution.append((value - sum(a * b for a, b in zip(row, solution, strict=False))) * (1 / row[-1]))
    return solution


@jit
def _powers(problem: FullProblem, t: Array, x: Array) -> Array:
    """The power of each component with which its own noise grows."""
    slopes = jax.jacfwd(lambda x: jnp.log((problem.noise.matrix(Point(t, x)) ** 2).sum(-1)))(x)  # type: ignore[union-attr]
    return x * jnp.diag(slopes) / 2
