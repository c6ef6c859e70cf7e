"""The Kalman filter, which is exact for a linear model with Gaussian noise.

The transitions of all rows are computed together beforehand, so the loop holds only a few products of small matrices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob._runtime.compiling import jit
from sdeprob.inference.families import NORMAL, marginal
from sdeprob.inference.likelihood import OneStepPredictions, Params, Steps
from sdeprob.inference.moments import LinearTransition, StateMoments, moments_after, transformed_covariance
from sdeprob.inference.series import FREE, RANDOM, ObservedSeries, SeriesLikelihood
from sdeprob.inference.unknowns import parameter_draws
from sdeprob.problem.correlation import cholesky
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

_DIFFUSE = 1e7  # times the variance of the data is the variance of a start that has a flat prior
_PROBES = 64  # random points and directions at which a polynomial drift is tested for curvature


class KalmanRow(NamedTuple):
    """What the filter knows of one row, or of all rows with those on a first axis."""

    # These are the moments of each measurement, given the earlier rows and the earlier components of its own row.
    forecast_means: Float[Array, "... d"]
    forecast_variances: Float[Array, "... d"]
    # These are the moments of the state, given the whole row too.
    mean: Float[Array, "... d"]
    covariance: Float[Array, "... d d"]


def is_linear(series: ObservedSeries) -> bool:
    """Returns whether the model is linear and Gaussian, so that the Kalman filter is exact for it."""
    problem = series.problem
    # Each of these makes the state's law other than normal: jumps, survival of a boundary, a floor at 0, and a start
    # from a distribution that is not normal.
    if series.jumps or problem.absorbers or problem.nonnegative or RANDOM in series.start_kinds:
        return False
    if (problem.noise is not None and problem.noise.amplitude.reads("x")) or not problem.declared_drift.is_polynomial:
        return False
    # The drift is a polynomial here. If it is not affine, its second derivative at a random point and in a random
    # direction is almost surely not 0.
    rng = np.random.default_rng(0)
    times = rng.choice(series.edges[-1], _PROBES)
    states, directions = rng.normal(size=(2, _PROBES, len(series.values)))
    # The parameters are drawn, since one whose typical value is 0 may still multiply a square.
    # So are the inputs, each from among its distinct values.
    params = parameter_draws(problem.priors, _PROBES)
    for name, values in series.row_inputs.items():
        params[name] = rng.choice(np.unique(np.moveaxis(np.asarray(values), -1, 0), axis=0), _PROBES)
    return not np.any(_drift_curvatures(problem, params, times, states, directions))


class KalmanFilter(SeriesLikelihood):
    """The likelihood as the product of the normal densities of the filter's forecast errors."""

    method = "Kalman filter"

    def terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        return self._terms(self._filtered(params, steps))

    def predicted(self, params: Params, steps: Steps, key: jax.Array) -> OneStepPredictions:
        rows = self._filtered(params, steps)
        measurement_normals, state_normals = jax.random.normal(key, (2, *rows.forecast_means.shape))
        draws = rows.forecast_means + jnp.sqrt(rows.forecast_variances) * measurement_normals
        scores = marginal(NORMAL, rows.forecast_means, rows.forecast_variances, self.series.values.T).score
        scores = jnp.where(self.series.is_seen.T, scores, 0)  # a value that is not seen may have no variance

        # A component that is observed exactly has no variance left. This `cholesky` accepts such a singular matrix.
        deviations = root(jnp.diagonal(rows.covariance, 0, 1, 2))
        correlations = divide(rows.covariance, deviations[:, None] * deviations[..., None])
        factors = jax.vmap(cholesky)(correlations)
        states = rows.mean + deviations * (factors * state_normals[:, None]).sum(-1)
        return OneStepPredictions(self._terms(rows), draws, scores, states)

    def _terms(self, rows: KalmanRow) -> Float[jax.Array, " row"]:
        """Sums the log densities of each row's values. The first value of a free component only starts it.

        A free component has a flat prior, for which `_DIFFUSE` stands in. The density of its first value would only
        reflect that arbitrary variance, so it is left out.
        """
        series = self.series
        # The series lie end to end, so the count of each component's values must begin again with each. The count
        # before a series is read at its first row, and `cummax` carries it along the rest.
        seen_so_far = series.is_seen.cumsum(1)
        seen_in_earlier_series = jax.lax.cummax(jnp.where(series.is_first, seen_so_far - series.is_seen, 0), 1)
        was_seen_before = seen_so_far - seen_in_earlier_series > 1
        is_counted = (series.is_seen & (was_seen_before | ~series.starts_as(FREE)[:, None])).T
        variances = jnp.where(is_counted, rows.forecast_variances, 1)
        log_densities = marginal(NORMAL, rows.forecast_means, variances, series.values.T).log_density
        return jnp.where(is_counted, log_densities, 0).sum(1)

    def _filtered(self, params: Params, steps: Steps) -> KalmanRow:
        """Runs the filter over all the rows."""
        series = self.series
        size = len(series.values)

        def step(state: StateMoments, row: tuple) -> tuple[StateMoments, KalmanRow]:
            result = kalman_step(state, *row)
            return StateMoments(result.mean, result.covariance), result

        noise_variances = series.noise_deviations(params) ** 2
        inputs = (self._transitions(params, steps), series.values, 1.0 * series.is_seen, noise_variances)
        rows_first = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), inputs)
        unused_start = StateMoments(jnp.zeros(size), jnp.zeros((size, size)))
        return jax.lax.scan(step, unused_start, rows_first)[1]

    def _transitions(self, params: Params, steps: Steps) -> LinearTransition:
        """Returns the transition into each row, with the rows last.

        That into the first row of a series forgets the state before it, and gives the law of the start.
        """
        series = self.series
        size = len(series.values)

        def over_one_gap(series: ObservedSeries, edges: Array) -> LinearTransition:
            def mean_from(start: Array) -> tuple[Array, StateMoments]:
                moments = moments_after(series.problem, start, edges, steps, series.squarings, series.piece_inputs)
                return moments.mean, moments

            # The mean is affine in the start and the covariance does not depend on it, so one solution from 0 and its
            # Jacobian give the transition from every start.
            flow, from_zero = jax.jacfwd(mean_from, has_aux=True)(jnp.zeros(size))
            return LinearTransition(flow, from_zero.mean, from_zero.covariance)

        gaps = series.map_rows(params, over_one_gap, series.edges)
        start = series.start_laws(params, series.values)
        is_free = series.starts_as(FREE)[:, None]
        diffuse_variance = _DIFFUSE * (series.values.var(1, keepdims=True) + 1e-12)
        start_mean = jnp.where(is_free, series.values, start.mean)
        start_covariance = np.eye(size)[..., None] * jnp.where(is_free, diffuse_variance, start.variance)
        return LinearTransition(
            flow=gaps.flow * ~series.is_first,
            shift=jnp.where(series.is_first, start_mean, gaps.shift),
            noise=jnp.where(series.is_first, start_covariance, gaps.noise),
        )


def kalman_step(
    state: StateMoments,
    transition: LinearTransition,
    values: Float[Array, " d"],
    is_seen: Float[Array, " d"],
    noise_variances: Float[Array, " d"],
) -> KalmanRow:
    """Carries the state's law over one gap, and conditions it on the values for which `is_seen` is 1.

    The measurements' noises are independent, so they are taken one at a time and no matrix is inverted. For component
    `i` the gain is `K = P[i] / (P[i, i] + noise)`. Then `K (value - m[i])` is added to the mean `m`, and
    `K P[i]ᵀ` is taken from the covariance `P`.

    A value that was not seen gets a gain of 0. It must still be finite, since 0 times NaN is NaN.
    """
    mean = (transition.flow * state.mean).sum(1) + transition.shift
    covariance = transformed_covariance(transition.flow, state.covariance) + transition.noise
    forecast_means = []
    forecast_variances = []
    for i in range(len(values)):
        variance = covariance[i, i] + noise_variances[i]
        forecast_means.append(mean[i])
        forecast_variances.append(variance)
        # A value that is known already has a variance of 0. A tiny one in its place would give a gradient of NaN.
        gain = is_seen[i] * divide(covariance[i], variance)
        mean = mean + gain * (values[i] - mean[i])
        covariance = covariance - gain[:, None] * covariance[i]
    return KalmanRow(jnp.stack(forecast_means), jnp.stack(forecast_variances), mean, covariance)


@jit
def _drift_curvatures(
    problem: FullProblem,
    params: Params,
    times: Float[Array, " probe"],
    states: Float[Array, "probe d"],
    directions: Float[Array, "probe d"],
) -> Float[jax.Array, "probe d"]:
    """Returns the second derivative of the drift at each point, along that point's direction."""

    def curvature(params: Params, t: Array, x: Array, direction: Array) -> jax.Array:
        def drift_along(distance: Array) -> Array:
            return problem.given(params).declared_drift(Point(t, x + distance * direction))

        return jax.jacfwd(jax.jacfwd(drift_along))(0.0)

    return jax.vmap(curvature)(params, times, states, directions)
