"""The law of each observed state given the one before: its moments, in a shape that suits the noise.

A component is lognormal if its noise grows in proportion to it, gamma if as its root, and otherwise
normal. A Gaussian copula joins them.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from sdeprob.arrays import Array
from sdeprob.inference.gaps import gap_edges, motion_timeline
from sdeprob.inference.moments import Moments, after
from sdeprob.paths.events.absorption import crossing_exponent
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

_FAMILIES = ("normal", "gamma", "lognormal")
_INSET = 1e-8


class Likelihood(eqx.Module):
    problem: FullProblem
    times: Array
    states: Array
    edges: Array  # as `gap_edges` gives them
    families: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, problem: FullProblem, times: np.ndarray, states: np.ndarray) -> "Likelihood":
        powers = np.nan_to_num(_powers(problem, times[0], np.median(states, axis=0)))
        kinds = np.digitize(powers, [0.25, 0.75]) * (states > 0).all(0)
        edges = gap_edges(motion_timeline(problem, times, states), times)
        return cls(problem, times, states, edges, tuple(_FAMILIES[kind] for kind in kinds))

    def moments(self, params: dict[str, Array], steps: Array) -> Moments:
        problem = self.problem.given(params)
        step = jax.vmap(lambda start, edges: after(problem, start, edges, steps), in_axes=-1)
        return step(self.states[:-1].T, jnp.asarray(self.edges).T)

    def log_likelihoods(self, params: dict[str, Array], moments: Moments) -> Array:
        problem, total = self.problem.given(params), jax.vmap(self._log_density)(moments, self.states[1:])
        if not problem.absorbers:
            return total
        inset = _INSET * jnp.diff(self.times)  # a boundary may switch at the time of an observation
        starts, ends = Point(self.times[:-1] + inset, self.states[:-1]), Point(self.times[1:] - inset, self.states[1:])
        axes = Point(0, 0, None, None)
        exponent = jax.vmap(lambda start, end: crossing_exponent(problem, start, end, end.t - start.t), (axes, axes))
        return total + jnp.log1p(-jnp.exp(-exponent(starts, ends)))

    def residual(self, moments: Moments, state: Array) -> Array:
        """Independent standard normals, if the law is right."""
        return _solved(self._mixing(moments), self._marginals(moments, state)[0])

    def draw(self, moments: Moments, normals: Array) -> Array:
        scores, values = self._mixing(moments) @ normals, []
        for family, mean, variance, score in zip(
            self.families, moments.mean, jnp.diag(moments.covariance), scores, strict=True
        ):
            if family == "normal":
                values.append(mean + jnp.sqrt(variance) * score)
            elif family == "gamma":
                ninth = variance / mean**2 / 9
                values.append(mean * abs(1 - ninth + jnp.sqrt(ninth) * score) ** 3)
            else:
                square = jnp.log1p(variance / mean**2)
                values.append(mean * jnp.exp(jnp.sqrt(square) * score - square / 2))
        return jnp.stack(values)

    def _log_density(self, moments: Moments, state: Array) -> Array:
        scores, densities = self._marginals(moments, state)
        if len(state) == 1:
            return densities[0]
        mixing = self._mixing(moments)
        return (densities + (scores**2 - _solved(mixing, scores) ** 2) / 2 - jnp.log(jnp.diag(mixing))).sum()

    def _marginals(self, moments: Moments, state: Array) -> tuple[Array, Array]:
        """The normal score and the log density of each component."""
        pairs = []
        for family, mean, variance, x in zip(
            self.families, moments.mean, jnp.diag(moments.covariance), state, strict=True
        ):
            if family == "normal":
                pairs.append(((x - mean) / jnp.sqrt(variance), stats.norm.logpdf(x, mean, jnp.sqrt(variance))))
            elif family == "gamma":  # the score is Wilson and Hilferty's
                ninth = variance / mean**2 / 9
                score = (jnp.cbrt(x / mean) - 1 + ninth) / jnp.sqrt(ninth)
                pairs.append((score, stats.gamma.logpdf(x, mean**2 / variance, scale=variance / mean)))
            else:
                square = jnp.log1p(variance / mean**2)
                score = (jnp.log(x / mean) + square / 2) / jnp.sqrt(square)
                pairs.append((score, stats.norm.logpdf(score) - jnp.log(x) - jnp.log(square) / 2))
        scores, densities = map(jnp.stack, zip(*pairs, strict=True))
        return scores, densities

    def _mixing(self, moments: Moments) -> Array:
        """The Cholesky factor of the scores' correlation."""
        if len(self.families) == 1:
            return jnp.ones((1, 1))
        is_positive = np.array(self.families) != "normal"
        scale, both = jnp.where(is_positive, moments.mean, 1), np.outer(is_positive, is_positive)
        relative = moments.covariance / jnp.outer(scale, scale)
        relative = jnp.where(both, jnp.log1p(jnp.where(both, relative, 0)), relative)
        rest, columns = relative / jnp.sqrt(jnp.outer(jnp.diag(relative), jnp.diag(relative))), []
        for index in range(len(rest)):  # LAPACK would be called once for each observation
            columns.append(rest[:, index] / jnp.sqrt(rest[index, index]))
            rest = rest - jnp.outer(columns[-1], columns[-1])
        return jnp.stack(columns, axis=1)


def _solved(lower: Array, values: Array) -> Array:
    solution = []
    for index in range(len(values)):
        solution.append(values[index] / lower[index, index])
        values = values - lower[:, index] * solution[-1]
    return jnp.stack(solution)


@jax.jit
def _powers(problem: FullProblem, t: Array, x: Array) -> Array:
    """The power of each component with which its own noise grows."""
    slopes = jax.jacfwd(lambda x: jnp.log((problem.noise.matrix(Point(t, x)) ** 2).sum(-1)))(x)  # type: ignore[union-attr]
    return x * jnp.diag(slopes) / 2
