"""The likelihood of states that are all known: because they were observed, or because the hidden ones are sampled."""

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.inference.families import NORMAL, marginal
from sdeprob.inference.likelihood import Likelihood, Params, Predicted
from sdeprob.inference.series import FIXED, Law, Series
from sdeprob.problem.tracing import Point
from sdeprob.simulation.events.absorption import crossing_exponent

HIDDEN = "<hidden>"  # among the parameters: a number for each entry that is sampled
_INSET = 1e-8  # of a gap, since a boundary may switch at the time of an observation


class Complete(Likelihood):
    series: Series
    method = "transitions between observed states"

    @property
    def is_costly(self) -> bool:  # type: ignore[override]
        return bool(self.series.jumps)

    def terms(self, params: Params, steps: Array) -> Array:
        states = self.states(params)
        return self._terms(params, states, self.series.laws(params, states, steps))

    def predicted(self, params: Params, steps: Array, key: Array) -> Predicted:
        series = self.series
        states = self.states(params)
        laws = series.laws(params, states, steps)
        return Predicted(
            self._terms(params, states, laws), *series.checks(laws, series.deviations(params), key), states.T
        )

    def states(self, params: Params) -> Array:
        return jnp.asarray(self.series.values)

    def _terms(self, params: Params, states: Array, laws: Law) -> Array:
        series = self.series
        total = self.series.log_density(laws, states)

        def surviving(own: Series, start: Array, end: Array, edges: Array) -> Array:
            side_offset = _INSET * (length := edges[-1] - edges[0])
            exponent = crossing_exponent(
                own.problem, Point(edges[0] + side_offset, start), Point(edges[-1] - side_offset, end), length
            )
            return jnp.log1p(-jnp.exp(-exponent))

        if series.problem.absorbers:
            before = jnp.where(series.is_first, states, jnp.roll(states, 1, 1))
            total += series.each_row(params, surviving, before, states, series.edges)
        return jnp.where(series.is_first, 0, total)


class Sampled(Complete):
    """A noisy value moves in units of its noise, and one that is not seen on the scale of its family."""

    places: Array  # of the hidden entries, in the flat table
    scale: Array  # [component, 1]
    method = "sampling of the hidden states"
    has_loop = False
    first_steps = 2

    @classmethod
    def of(cls, series: Series, scale: np.ndarray) -> "Sampled":
        return cls(series, np.flatnonzero(series.is_hidden & ~cls._is_fixed(series)), scale[:, None])

    def states(self, params: Params) -> Array:
        series = self.series
        free = self._free(params)
        is_positive = self._is_positive
        unseen = jnp.where(
            is_positive,
            abs(series.values) * jnp.exp(free * self.scale * is_positive),
            series.values + free * self.scale,
        )
        states = jnp.where(
            series.is_seen & ~(is_positive & series.is_hidden), series.values + free * series.deviations(params), unseen
        )
        return jnp.where(self._is_fixed(series), series.starting(params, series.values)[0], states)

    def _terms(self, params: Params, states: Array, laws: Law) -> Array:
        series = self.series
        is_positive = self._is_positive
        deviations = self.series.deviations(params)
        is_measured = series.is_seen & series.is_hidden
        is_free = series.is_hidden & ~self._is_fixed(series)
        deviations = jnp.where(is_measured, deviations, 1)
        measured = is_measured * marginal(NORMAL, states, deviations**2, series.values)[1]
        stretch = jnp.log(jnp.where(is_free, jnp.where(is_positive, states, deviations), 1))
        has_prior = series.is_first & (np.array(series.starts) > FIXED)[:, None]
        start = jnp.where(has_prior, series.starting(params, states)[2], 0)
        return super()._terms(params, states, laws) + (measured + stretch + start).sum(0)

    def _free(self, params: Params) -> Array:
        return jnp.zeros(self.series.values.size).at[self.places].set(params[HIDDEN]).reshape(self.series.values.shape)

    @property
    def _is_positive(self) -> np.ndarray:
        return (np.array(self.series.families) != NORMAL)[:, None]

    @staticmethod
    def _is_fixed(series: Series) -> Array:
        return series.is_first & (np.array(series.starts) == FIXED)[:, None]
