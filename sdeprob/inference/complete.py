"""The likelihood of states that are all known: because they were observed, or because the hidden ones are sampled."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob.inference.families import NORMAL, marginal
from sdeprob.inference.likelihood import HIDDEN, OneStepPredictions, Params, Steps
from sdeprob.inference.series import FIXED, ObservedSeries, SeriesLikelihood, TransitionLaw
from sdeprob.problem.tracing import Point
from sdeprob.simulation.events.absorption import crossing_exponent

# A boundary is read this share of a gap inside its ends, since it may switch at the time of an observation.
_SIDE_OFFSET = 1e-8


class CompleteDataLikelihood(SeriesLikelihood):
    """The product over the gaps of the transition density, and of the chance of meeting no absorbing boundary."""

    method = "transitions between observed states"

    @property
    def is_costly(self) -> bool:
        return bool(self.series.jumps)  # each transition is then a mixture of several parts

    def terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        states = self.states(params)
        return self._terms(params, states, self.series.transitions(params, states, steps))

    def predicted(self, params: Params, steps: Steps, key: jax.Array) -> OneStepPredictions:
        series = self.series
        states = self.states(params)
        laws = series.transitions(params, states, steps)
        draws, scores = series.draws_and_scores(laws, series.noise_deviations(params), key)
        return OneStepPredictions(self._terms(params, states, laws), draws, scores, states.T)

    def states(self, params: Params) -> Float[jax.Array, "d row"]:
        """Returns the true state in each row."""
        return jnp.asarray(self.series.values)

    def _terms(
        self, params: Params, states: Float[jax.Array, "d row"], laws: TransitionLaw
    ) -> Float[jax.Array, " row"]:
        """Returns the log density of each row's state under its transition law, and 0 for the first of a series."""
        series = self.series
        terms = series.log_density(laws, states)
        if series.problem.absorbers:
            # The first row of a series has no row before it. Its own state is a placeholder, whose term is dropped.
            previous = jnp.where(series.is_first, states, jnp.roll(states, 1, 1))
            terms += series.map_rows(params, _log_survival, previous, states, series.edges)
        return jnp.where(series.is_first, 0, terms)


class AugmentedLikelihood(CompleteDataLikelihood):
    """The joint density of the data and of the hidden states, which are sampled with the parameters.

    Each hidden value has an unconstrained coordinate `z` in `params[HIDDEN]`. With `y` for its entry in
    `series.values`, the true value is

    - `|y| exp(scale z)` if its family is positive;
    - otherwise `y + noise z` if it was measured with noise;
    - and otherwise `y + scale z`.

    Attributes:
        sampled_entries: The indices of the hidden values that are sampled, in the flattened `series.values`.
        scale: The size of a typical step of each component, or of its log if it is positive.
    """

    sampled_entries: Int[Array, " hidden"]
    scale: Float[Array, "d 1"]
    method = "sampling of the hidden states"
    takes_traced_steps = False  # so many unknowns need gradients in reverse mode, and so a static number of steps
    first_steps = 2
    samples_states = True

    @classmethod
    def of(cls, series: ObservedSeries, scale: Float[np.ndarray, " d"]) -> "AugmentedLikelihood":
        return cls(series, np.flatnonzero(_is_sampled(series)), scale[:, None])

    @property
    def hidden(self) -> int:
        return len(self.sampled_entries)

    def states(self, params: Params) -> Float[jax.Array, "d row"]:
        series = self.series
        is_positive = series.is_positive[:, None]
        coordinates = jnp.zeros(series.values.size).at[self.sampled_entries].set(params[HIDDEN])
        coordinates = coordinates.reshape(series.values.shape)

        # The mask keeps the exponential finite for the components that do not use it.
        multiplied = jnp.abs(series.values) * jnp.exp(coordinates * self.scale * is_positive)
        by_scale = jnp.where(is_positive, multiplied, series.values + coordinates * self.scale)
        by_noise = series.values + coordinates * series.noise_deviations(params)  # this leaves an exact value as it is
        states = jnp.where(series.is_seen & ~(is_positive & series.is_hidden), by_noise, by_scale)
        return jnp.where(_is_fixed_start(series), series.start_laws(params, series.values).mean, states)

    def _terms(
        self, params: Params, states: Float[jax.Array, "d row"], laws: TransitionLaw
    ) -> Float[jax.Array, " row"]:
        """Adds the log densities of the measurements and of the starts, and the log Jacobian of `states`."""
        series = self.series
        has_noise = series.is_seen & series.is_hidden
        deviations = jnp.where(has_noise, series.noise_deviations(params), 1)
        measurements = has_noise * marginal(NORMAL, states, deviations**2, series.values).log_density

        # The sampler moves `z`, so the density needs `d state / d z` for each of the class's three forms. That is the
        # state if it is positive, the noise if it was measured, and otherwise 1, as `deviations` is there.
        derivatives = jnp.where(series.is_positive[:, None], states, deviations)  # without the constant `scale`
        log_jacobians = jnp.log(jnp.where(_is_sampled(series), derivatives, 1))

        has_prior = series.is_first & series.has_start_density[:, None]
        starts = jnp.where(has_prior, series.start_laws(params, states).log_density, 0)
        return super()._terms(params, states, laws) + (measurements + log_jacobians + starts).sum(0)


def _log_survival(
    series: ObservedSeries, start: Float[Array, " d"], end: Float[Array, " d"], edges: Float[Array, " edge"]
) -> jax.Array:
    """Returns the log of the chance that a Brownian bridge over one gap meets no absorbing boundary.

    The transition density ignores boundaries. A path that was seen at both ends of the gap also survived it, so its
    likelihood is that density times this chance.
    """
    length = edges[-1] - edges[0]
    offset = _SIDE_OFFSET * length
    exponent = crossing_exponent(
        series.over_a_gap(edges).problem, Point(edges[0] + offset, start), Point(edges[-1] - offset, end), length
    )
    return jnp.log1p(-jnp.exp(-exponent))


def _is_fixed_start(series: ObservedSeries) -> Bool[Array, "d row"]:
    """Returns whether each value is the start of a component that `x0` fixes."""
    return series.is_first & series.starts_as(FIXED)[:, None]


def _is_sampled(series: ObservedSeries) -> Bool[Array, "d row"]:
    """Returns whether each value has a coordinate of its own. A fixed start has none, since `x0` gives its value."""
    return series.is_hidden & ~_is_fixed_start(series)
