"""The Kalman filter, which is exact for a linear model with Gaussian noise.

The steps of all rows are found together, so the loop holds only a few products of small matrices.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob._runtime.compiling import jit
from sdeprob.inference.families import NORMAL, marginal
from sdeprob.inference.likelihood import Likelihood, Params, Predicted
from sdeprob.inference.moments import after, product
from sdeprob.inference.series import FREE, RANDOM, Series
from sdeprob.problem.correlation import cholesky
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

_VAGUE = 1e7  # of the data's variance, which stands for a flat prior


def is_linear(series: Series) -> bool:
    problem = series.problem
    is_plain = not (series.jumps or problem.absorbers or problem.nonnegative or RANDOM in series.starts)
    if not is_plain or problem.noise.amplitude.reads("x") or not problem.declared_drift.is_polynomial:  # type: ignore[union-attr]
        return False
    rng = np.random.default_rng(0)
    times = rng.choice(series.edges[-1], 64)
    # A parameter that is typically 0 may still multiply a square.
    params = {name: one.sample(jax.random.key(0)) for name, one in problem.priors.items() if one.has_rsample}
    return not np.any(_curvature(problem.given(params), times, *rng.normal(size=(2, 64, len(series.values)))))


class Kalman(Likelihood):
    series: Series
    method = "Kalman filter"

    def terms(self, params: Params, steps: Array) -> Array:
        return self._terms(*self._filtered(params, steps)[:2])

    def predicted(self, params: Params, steps: Array, key: Array) -> Predicted:
        means, variances, mean, covariance = self._filtered(params, steps)
        normals, others = jax.random.normal(key, (2, *means.shape))
        sizes = root(jnp.diagonal(covariance, 0, 1, 2))
        mixing = jax.vmap(cholesky)(divide(covariance, sizes[:, None] * sizes[..., None]))
        states = mean + sizes * (mixing * others[:, None]).sum(-1)
        scores = marginal(NORMAL, means, variances, self.series.values.T)[0]
        return Predicted(self._terms(means, variances), means + jnp.sqrt(variances) * normals, scores, states)

    def _terms(self, means: Array, variances: Array) -> Array:
        """A free component's first value only starts it."""
        series = self.series
        counts = series.is_seen.cumsum(1)
        earlier = jax.lax.cummax(jnp.where(series.is_first, counts - series.is_seen, 0), 1)
        is_counted = series.is_seen & ((counts - earlier > 1) | (np.array(series.starts) != FREE)[:, None])
        logs = marginal(NORMAL, means, jnp.where(is_counted.T, variances, 1), series.values.T)[1]
        return jnp.where(is_counted.T, logs, 0).sum(1)

    def _filtered(self, params: Params, steps: Array) -> tuple[Array, ...]:
        """The mean and the variance of each value, given all before it; and the law of the state after each row."""
        series = self.series
        size = len(self.series.values)

        def linearised(own: Series, edges: Array) -> tuple[Array, ...]:
            def mean(start: Array) -> tuple[Array, Array]:
                return (found := after(own.problem, start, edges, steps, own.squarings)).mean, found

            flow, (shift, added) = jax.jacfwd(mean, has_aux=True)(jnp.zeros(size))
            return flow, shift, added

        flow, shift, added = series.each_row(params, linearised, series.edges)
        mean, variance, _ = series.starting(params, series.values)
        is_free = (np.array(series.starts) == FREE)[:, None]
        vague = _VAGUE * (series.values.var(1, keepdims=True) + 1e-12)
        flow = flow * ~series.is_first
        shift = jnp.where(series.is_first, jnp.where(is_free, series.values, mean), shift)
        added = jnp.where(series.is_first, np.eye(size)[..., None] * jnp.where(is_free, vague, variance), added)

        def step(law: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
            flow, shift, added, values, is_seen, noise = row
            mean = (flow * law[0]).sum(1) + shift
            covariance = product(product(flow, law[1]), flow.T) + added
            ahead = []
            for at in range(size):
                ahead.append((mean[at], total := covariance[at, at] + noise[at] + 1e-300))
                gain = is_seen[at] * covariance[at] / total
                mean = mean + gain * (values[at] - mean[at])
                covariance = covariance - gain[:, None] * covariance[at]
            return (mean, covariance), (*map(jnp.stack, zip(*ahead, strict=True)), mean, covariance)

        rows = flow, shift, added, series.values, 1.0 * series.is_seen, series.deviations(params) ** 2
        return jax.lax.scan(
            step, (jnp.zeros(size), jnp.zeros((size, size))), tuple(jnp.moveaxis(one, -1, 0) for one in rows)
        )[1]


@jit
def _curvature(problem: FullProblem, times: Array, states: Array, directions: Array) -> Array:
    def along(t: Array, x: Array, direction: Array) -> Array:
        return jax.jacfwd(jax.jacfwd(lambda by: problem.declared_drift(Point(t, x + by * direction))))(0.0)

    return jax.vmap(along)(times, states, directions)
