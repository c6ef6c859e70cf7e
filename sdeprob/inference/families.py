"""The shape of the state's law after a step, given its mean and its covariance.

A positive component is lognormal if its noise grows in proportion to it, and gamma if its noise grows as its square
root. Any other is normal. A Gaussian copula joins the components. The normal score of a value `x` is `Φ⁻¹(F(x))`,
where `F` is the CDF of its law.

Arrays have the components on their first axes, and their other axes broadcast.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.inference.moments import StateMoments, diffusion_matrix
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

NORMAL = "normal"
GAMMA = "gamma"
LOGNORMAL = "lognormal"
FAMILIES = (NORMAL, GAMMA, LOGNORMAL)  # for noise that grows as the powers 0, 1/2 and 1 of the component
_POWER_THRESHOLDS = (0.25, 0.75)  # halfway between those powers
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2

Families: TypeAlias = tuple[str, ...]  # the family of each component
# The rows of a lower triangular matrix, up to the diagonal. An entry is a number, or an array over the other axes.
_Triangle: TypeAlias = list[list[Any]]


class Marginal(NamedTuple):
    """The law of one component, evaluated at a value."""

    score: Array
    log_density: Array


def families_of(
    problem: FullProblem, t: float, typical: Float[np.ndarray, " d"], is_positive: Bool[np.ndarray, " d"]
) -> Families:
    """Returns each component's family, from the power with which its noise grows at a typical state."""
    # A component that no noise drives directly has a power of NaN, which is taken as 0.
    powers = np.nan_to_num(_noise_powers(problem, t, typical))
    nearest = np.digitize(powers, _POWER_THRESHOLDS)
    return tuple(FAMILIES[index] if positive else NORMAL for index, positive in zip(nearest, is_positive, strict=True))


def marginal(family: str, mean: Array, variance: Array, x: Array) -> Marginal:
    """Returns the normal score and the log density at `x` of the family's member with this mean and variance.

    A filter broadcasts many laws against many values. So each costly function here takes either the law or `x`, and
    never both.
    """
    if family == NORMAL:
        score = (x - mean) * jax.lax.rsqrt(variance)
        return Marginal(score, -(score**2) / 2 - (jnp.log(variance) / 2 + _LOG_ROOT_TWO_PI))
    if family == GAMMA:
        shape = mean**2 / variance
        rate = mean / variance
        log_x = jnp.log(x)
        # By Wilson and Hilferty, (x / mean)^(1/3) is nearly normal, with variance v = 1 / (9 shape) and mean 1 - v.
        cube_root = jnp.exp(log_x / 3) * jnp.exp(-jnp.log(mean) / 3)
        score = (cube_root - (1 - 1 / (9 * shape))) * jnp.sqrt(9 * shape)
        log_normaliser = shape * jnp.log(rate) - gammaln(shape)
        return Marginal(score, (shape - 1) * log_x - rate * x + log_normaliser)
    variance_of_log = jnp.log1p(variance / mean**2)
    of_log = marginal(NORMAL, jnp.log(mean) - variance_of_log / 2, variance_of_log, jnp.log(x))
    return Marginal(of_log.score, of_log.log_density - jnp.log(x))


def from_score(family: str, mean: Array, variance: Array, score: Array) -> Array:
    """Returns the value that has this normal score. It is the inverse of the score that `marginal` gives."""
    if family == NORMAL:
        return mean + jnp.sqrt(variance) * score
    if family == GAMMA:
        variance_of_root = variance / mean**2 / 9
        cube_root = 1 - variance_of_root + jnp.sqrt(variance_of_root) * score
        # The normal approximation of the root can be negative far in the lower tail, and the value must not be.
        return mean * abs(cube_root) ** 3
    variance_of_log = jnp.log1p(variance / mean**2)
    return mean * jnp.exp(jnp.sqrt(variance_of_log) * score - variance_of_log / 2)


def joint_log_density(families: Families, law: StateMoments, state: Float[Array, "d ..."]) -> Float[jax.Array, "..."]:
    """Returns the log density of the state, which is the sum of its marginals' and that of the Gaussian copula.

    If the scores `z` have the correlation matrix `L Lᵀ`, the copula adds `(|z|² - |L⁻¹ z|²) / 2 - log det L`.
    """
    scores, log_densities = zip(*_marginals(families, law, state), strict=True)
    if len(families) == 1:
        return log_densities[0]
    factor = _correlation_factor(families, law)
    decorrelated = _forward_substitution(factor, scores)
    squares = sum(score**2 - residual**2 for score, residual in zip(scores, decorrelated, strict=True))
    log_determinant = sum(jnp.log(row[-1]) for row in factor)
    return jnp.asarray(sum(log_densities) + squares / 2 - log_determinant)


def residuals(families: Families, law: StateMoments, state: Float[Array, "d ..."]) -> Float[jax.Array, "d ..."]:
    """Returns the state's decorrelated scores, which are independent standard normals if the law is right."""
    scores = [component.score for component in _marginals(families, law, state)]
    return jnp.stack(_forward_substitution(_correlation_factor(families, law), scores))


def from_normals(families: Families, law: StateMoments, normals: Float[Array, "d ..."]) -> Float[jax.Array, "d ..."]:
    """Returns the draw from the law that these independent standard normals give. It is the inverse of `residuals`."""
    state = []
    for component, row in enumerate(_correlation_factor(families, law)):
        score = _dot(row, list(normals))
        variance = law.covariance[component, component]
        state.append(from_score(families[component], law.mean[component], variance, score))
    return jnp.stack(state)


def _marginals(families: Families, law: StateMoments, state: Float[Array, "d ..."]) -> list[Marginal]:
    return [
        marginal(family, law.mean[component], law.covariance[component, component], state[component])
        for component, family in enumerate(families)
    ]


def _correlation_factor(families: Families, law: StateMoments) -> _Triangle:
    """Returns the Cholesky factor of the scores' correlation matrix.

    The scores of normal and lognormal components are linear in the component or in its log, so they have the
    correlations of those. A gamma component is treated as a lognormal one here, which is an approximation.

    The factorisation is written out, since LAPACK would be called once for each observation.
    """

    def covariance(i: int, j: int) -> Array:
        """Returns the covariance of two components, with each positive one replaced by its log as for a lognormal."""
        positive = [component for component in (i, j) if families[component] != NORMAL]
        # For a lognormal `Y`, `Cov(X, log Y)` is `Cov(X, Y) / E[Y]` if `X` is normal. If both are lognormal, the
        # covariance of their logs is `log(1 + Cov(X, Y) / (E[X] E[Y]))`.
        relative = law.covariance[i, j] / math.prod(law.mean[component] for component in positive)
        return jnp.log1p(relative) if len(positive) == 2 else relative

    factor: _Triangle = []
    for i in range(len(families)):
        row: list[Array] = []
        for j in range(i):
            correlation = covariance(i, j) * jax.lax.rsqrt(covariance(i, i) * covariance(j, j))
            row.append((correlation - _dot(row, factor[j])) / factor[j][j])
        diagonal = jnp.sqrt(1 - sum(entry**2 for entry in row)) if row else 1.0
        factor.append([*row, diagonal])
    return factor


def _forward_substitution(lower: _Triangle, values: Sequence[Array]) -> list[Array]:
    """Returns the solution of `lower @ solution = values`."""
    solution: list[Array] = []
    for row, value in zip(lower, values, strict=True):
        solution.append((value - _dot(row, solution)) * (1 / row[-1]))
    return solution


def _dot(left: Sequence[Any], right: Sequence[Any]) -> Any:
    """Returns the sum of the products of the entries, as far as the shorter sequence goes."""
    return sum(first * second for first, second in zip(left, right, strict=False))


@jit
def _noise_powers(problem: FullProblem, t: Array, x: Float[jax.Array, " d"]) -> Float[jax.Array, " d"]:
    """Returns, for each component, the `p` for which the size of its noise grows locally as `x**p`."""

    def log_variances(x: jax.Array) -> jax.Array:
        return jnp.log((diffusion_matrix(problem, Point(t, x)) ** 2).sum(-1))

    # If the variance is proportional to `x**(2p)`, the derivative of its log is `2p / x`.
    return x * jnp.diag(jax.jacfwd(log_variances)(x)) / 2
