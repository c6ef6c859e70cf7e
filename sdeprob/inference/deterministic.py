"""The likelihood of noisy measurements of an ODE, whose path is fixed by its start and the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob.inference.families import NORMAL, marginal
from sdeprob.inference.likelihood import HIDDEN, OneStepPredictions, Params, Steps, split_params
from sdeprob.inference.series import FIXED, FREE, RANDOM, ObservedSeries, SeriesLikelihood
from sdeprob.problem.priors import supplied
from sdeprob.problem.tracing import Point

_LIKELY_WIDTH = 6  # standard deviations, between the ends of a start's likely range


class OdeLikelihood(SeriesLikelihood):
    """The product of the measurements' normal densities around the solution, and of the prior of its start.

    Each start that `x0` does not fix has an unconstrained coordinate `z` in `params[HIDDEN]`. It is
    `centre exp(scale z)` if it must be positive, and otherwise `centre + scale z`.

    Attributes:
        sampled_entries: The indices of those starts in the flattened `series.values`.
        centres: A likely value of each component, which is read in the first row of each series.
        scales: The width of each component's start, or of its log.
        is_positive: Whether each component's start must be positive.
    """

    sampled_entries: Int[Array, " hidden"]
    centres: Float[Array, "d row"]
    scales: Float[Array, "d 1"]
    is_positive: Bool[Array, "d 1"]
    method = "solution of the ODE"
    step_counts = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
    first_steps = 8

    @classmethod
    def of(cls, series: ObservedSeries, likely_starts: Float[np.ndarray, "2 d"]) -> "OdeLikelihood":
        """Returns the likelihood. `likely_starts` bounds the likely start of each component under `x0`."""
        low, high = likely_starts[..., None]
        is_free = series.starts_as(FREE)[:, None]
        has_a_floor = np.isin(np.arange(len(low)), series.problem.nonnegative)[:, None]
        is_positive = np.where(is_free, has_a_floor, series.starts_as(RANDOM)[:, None] & (low > 0))

        # A start with a flat prior is near its measurement, which noise may have taken below a floor.
        values = np.asarray(series.values)
        spreads = values.std(1, keepdims=True) / _LIKELY_WIDTH + 1e-12
        measured = np.where(is_positive, np.maximum(values, spreads), values)
        with np.errstate(all="ignore"):  # the logs are kept only where they are defined
            centres = np.where(is_free, measured, np.where(is_positive, np.sqrt(low * high), (low + high) / 2))
            widths = np.where(is_positive, np.log(high / low), high - low) / _LIKELY_WIDTH
        scales = np.where(is_free, np.where(is_positive, 1 / _LIKELY_WIDTH, spreads), widths)
        is_sampled = series.is_first & ~series.starts_as(FIXED)[:, None]
        return cls(series, np.flatnonzero(is_sampled), centres, scales, is_positive)

    @property
    def hidden(self) -> int:
        return len(self.sampled_entries)

    def terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        return self._terms(params, self._states(params, steps))

    def predicted(self, params: Params, steps: Steps, key: jax.Array) -> OneStepPredictions:
        states = self._states(params, steps)
        deviations = self.series.noise_deviations(params)
        draws = states + deviations * jax.random.normal(key, states.shape)
        scores = (self.series.values - states) / deviations
        return OneStepPredictions(self._terms(params, states), draws.T, scores.T, states.T)

    def _terms(self, params: Params, states: Float[jax.Array, "d row"]) -> Float[jax.Array, " row"]:
        """Returns the log densities of each row's measurements, and in a first row that of the start's coordinates."""
        series = self.series
        deviations = jnp.where(series.is_seen, series.noise_deviations(params), 1)
        measurements = series.is_seen * marginal(NORMAL, states, deviations**2, series.values).log_density
        has_prior = series.is_first & series.has_start_density[:, None]
        starts = jnp.where(series.is_first, states, self.centres)  # a later state may be outside the prior's support
        priors = jnp.where(has_prior, series.start_laws(params, starts).log_density, 0)
        log_jacobians = jnp.log(jnp.where(series.is_first & self.is_positive, starts, 1))
        return (measurements + priors + log_jacobians).sum(0)

    def _states(self, params: Params, steps: Steps) -> Float[jax.Array, "d row"]:
        """Returns the solution in each row."""
        series = self.series
        offsets = jnp.zeros(series.values.size).at[self.sampled_entries].set(params.get(HIDDEN, 0.0))
        offsets = offsets.reshape(series.values.shape) * self.scales
        starts = jnp.where(self.is_positive, self.centres * jnp.exp(offsets * self.is_positive), self.centres + offsets)
        starts = jnp.where(series.starts_as(FIXED)[:, None], series.start_laws(params, self.centres).mean, starts)
        shared, by_row = split_params(params, series.varying, series.series_of_row)

        def advance(state: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            row_params, (start, is_first, edges, inputs) = row
            # A first row has no gap before it, so its edges are made equal.
            edges = jnp.where(is_first, edges[0], edges)
            model = supplied(series, shared | row_params)
            state = _solution(model, jnp.where(is_first, start, state), edges, inputs, steps)
            return state, state

        rows_last = (starts, series.is_first, series.edges, series.piece_inputs)
        rows = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), rows_last)
        return jax.lax.scan(advance, starts[:, 0], (by_row, rows))[1].T


def _solution(
    series: ObservedSeries, start: Float[Array, " d"], edges: Float[Array, " edge"], inputs: Params, steps: Steps
) -> Float[jax.Array, " d"]:
    """Returns the state at the last edge, after `steps` steps of the classical Runge-Kutta method in each piece."""

    def step(index: jax.Array, x: jax.Array) -> Array:
        piece, step_in_piece = divmod(index, steps)
        length = (edges[piece + 1] - edges[piece]) / steps
        problem = supplied(series.problem, {name: values[piece] for name, values in inputs.items()})

        def slope(share: float, x: jax.Array) -> Array:
            # The times lie just inside the step, since a coefficient may switch at either end.
            t = edges[piece] + (step_in_piece + np.clip(share, 1e-7, 1 - 1e-7)) * length
            return problem.drift(problem.floored(Point(t, x)))

        first = slope(0, x)
        second = slope(0.5, x + length / 2 * first)
        third = slope(0.5, x + length / 2 * second)
        fourth = slope(1, x + length * third)
        return problem.floored(Point(0.0, x + length / 6 * (first + 2 * second + 2 * third + fourth))).x

    return jax.lax.fori_loop(0, steps * (len(edges) - 1), step, start)
