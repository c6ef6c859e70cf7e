"""Observed series under a model: the law of each transition, of each start, and of the noise of measurement."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtr, ndtri
from jaxtyping import Bool, Float, Int
from scipy.stats import poisson

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.batching import over_paths
from sdeprob.errors import ModelError
from sdeprob.inference.families import NORMAL, Families, families_of, from_normals, joint_log_density, marginal
from sdeprob.inference.gaps import edges_of, inputs_by_piece
from sdeprob.inference.inputs import with_open_inputs
from sdeprob.inference.jumps import JumpSource, jump_sources, with_jumps
from sdeprob.inference.likelihood import Likelihood, Params, Steps, split_params
from sdeprob.inference.moments import SQUARINGS, StateMoments, moments_after
from sdeprob.inference.observations import Observations
from sdeprob.problem.builder import Builder
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import shape_of, supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.start import is_plain
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import Function, is_distribution, suggestion

# These are the ways in which a component may start.
FREE = 0  # it has a flat prior
FIXED = 1  # it is a number, which may depend on the parameters
GAUSSIAN = 2  # it has a normal prior
RANDOM = 3  # it has any other prior

# The mixture over the number of jumps in one gap stops at a count that is chosen by these.
MOST_JUMPS = 24
_FEWEST_JUMPS = 3
_RATE_HEADROOM = 4  # times the typical rate is assumed, which leaves room for the posterior to move
_JUMP_TAIL = 1e-4  # the chance of more jumps than that count, in the longest gap

# The standard deviation of a measurement is a number, or else a parameter's name and an index into its flat value.
NoiseLevel: TypeAlias = float | tuple[str, int]
Result = TypeVar("Result")


class TransitionLaw(NamedTuple):
    """The law of the state after a gap, as a mixture that has a single part if there are no jumps.

    The axis of the parts follows those of the components, and comes before any for rows or nodes.
    """

    log_weights: Float[Array, "part ..."]
    moments: StateMoments

    def map(self, function: Callable[[Array], Array]) -> "TransitionLaw":
        """Returns the law with a function applied to each of its arrays."""
        return jax.tree.map(function, self)

    @property
    def variances(self) -> Float[jax.Array, "d part ..."]:
        """The diagonal of the covariance."""
        covariance = self.moments.covariance
        return jnp.stack([covariance[component, component] for component in range(len(covariance))])


class StartLaw(NamedTuple):
    """What `x0` says of each component. The moments are those of a fixed or a normal start, and otherwise 0."""

    mean: Float[Array, "d ..."]
    variance: Float[Array, "d ..."]
    log_density: Float[Array, "d ..."]  # at a given state

    @classmethod
    def unstacked(cls, fields: Float[Array, "3 d ..."]) -> "StartLaw":
        return cls(fields[0], fields[1], fields[2])


class ObservedSeries(eqx.Module):
    """One or several series, end to end, with the parts of the model that their likelihood needs.

    Attributes:
        problem: The model, with its uncertain parameters still to be supplied.
        jumps: The jumps that move the state.
        start: A function of a state that gives the three fields of `StartLaw`, stacked.
        noise: A function that gives the standard deviation with which each component is measured.
        values: The observations, with a typical value where there is none.
        is_seen: Whether each value was observed, with or without noise.
        is_first: Whether each row is the first of its series.
        series_of_row: The index of each row's series.
        edges: The edges of the gap before each row, as `gaps.edges_of` gives them.
        row_inputs: The value of each input in each row. The start and the noise of measurement read these.
        piece_inputs: Its value in each piece of the gap before each row. The motion reads these.
        families: The family of each component's transition law.
        start_kinds: How each component starts, from `FREE` to `RANDOM`.
        is_noisy: Whether each component is measured with noise.
        varying: The names of the parameters that have a value for each series.
        most_jumps: The largest number of jumps in one gap that the transition law allows.
        squarings: The number of squarings in each matrix exponential.
    """

    problem: FullProblem
    jumps: tuple[JumpSource, ...]
    start: Traced
    noise: Traced
    values: Float[Array, "d row"]
    is_seen: Bool[Array, "d row"]
    is_first: Bool[Array, " row"]
    series_of_row: Int[Array, " row"]
    edges: Float[Array, "edge row"]
    row_inputs: dict[str, Float[Array, "... row"]]
    piece_inputs: dict[str, Float[Array, "piece ... row"]]
    families: Families = eqx.field(static=True)
    start_kinds: tuple[int, ...] = eqx.field(static=True)
    is_noisy: tuple[bool, ...] = eqx.field(static=True)
    varying: tuple[str, ...] = eqx.field(static=True)
    most_jumps: int = eqx.field(static=True)
    squarings: int = eqx.field(static=True, default=SQUARINGS)

    @classmethod
    def of(
        cls,
        model: Declaration,
        observed: Observations,
        noise: Sequence[NoiseLevel] = (),
        varying: tuple[str, ...] = (),
    ) -> "ObservedSeries":
        """Joins a model and its data. `noise` is as `noise_by_component` gives it, or empty if there is none."""
        problem, builder = with_open_inputs(model, observed.inputs.values)
        layout = model._layout
        noise = noise or [0.0] * layout.size
        is_noisy = np.array([level != 0 for level in noise])
        is_seen = ~np.isnan(observed.states)
        is_latent = ~is_seen.any(0)

        # A typical state fills in the missing values, and is where the families and the rates of jumps are read. It is
        # the median of what was observed, and `x0` for a latent component, whose zeros here only avoid a warning.
        x0 = np.asarray(layout.flatten("x0", model._start))
        medians = np.nanmedian(np.where(is_latent, 0, observed.states), axis=0)
        typical = np.where(is_latent, x0, medians)
        values = np.where(is_seen, observed.states, typical)
        # A component may get a positive family if all its values are above 0. A noisy one needs only a typical value
        # above 0, since noise may take the measurement of a positive component below 0.
        is_seen_positive = (np.nan_to_num(observed.states, nan=1.0) > 0).all(0)
        is_positive = (is_seen_positive | is_noisy) & (typical > 0)

        # The first observation starts a component, unless it is noisy and `x0` states a prior for it. Such a
        # component is `FREE`. A latent one has no observation, so it always starts as `x0` says, even at a number.
        start, declared_kinds = _traced_start(builder)
        is_free = ~is_latent & (~is_noisy | starts_at_a_plain_number(model))

        jumps = jump_sources(builder)
        edges = edges_of(problem, observed, values)
        row_inputs = observed.inputs.at(observed.series, observed.times)
        # An input may raise a rate of jumps, so the rates are read at its extremes too.
        extremes = [{name: pick(array, axis=0) for name, array in row_inputs.items()} for pick in (np.min, np.max)]
        most_jumps = max(
            _most_jumps(supplied(jumps, inputs), Point(observed.times[0], typical), np.ptp(edges, axis=1).max())
            for inputs in ({}, *extremes)
        )
        return cls(
            problem=problem,
            jumps=jumps,
            start=start,
            noise=_traced_noise(builder, noise),
            values=values.T,
            is_seen=is_seen.T,
            is_first=observed.is_first,
            series_of_row=observed.series,
            edges=edges.T,
            row_inputs={name: np.moveaxis(array, 0, -1) for name, array in row_inputs.items()},
            piece_inputs=inputs_by_piece(observed, edges),
            families=families_of(problem, observed.times[0], typical, is_positive),
            start_kinds=tuple(np.where(is_free, FREE, declared_kinds).tolist()),
            is_noisy=tuple(is_noisy.tolist()),
            varying=varying,
            most_jumps=most_jumps,
        )

    @property
    def is_hidden(self) -> Bool[Array, "d row"]:
        """Whether each true value is unknown, because it was not observed or was observed with noise."""
        return ~self.is_seen | np.array(self.is_noisy)[:, None]

    @property
    def is_positive(self) -> Bool[np.ndarray, " d"]:
        """Whether each component's family has only positive values."""
        return np.array(self.families) != NORMAL

    @property
    def has_start_density(self) -> Bool[np.ndarray, " d"]:
        """Whether each component starts from a distribution, whose density is then part of the likelihood."""
        return self.starts_as(GAUSSIAN) | self.starts_as(RANDOM)

    def starts_as(self, kind: int) -> Bool[np.ndarray, " d"]:
        """Returns whether each component starts in this way."""
        return np.array(self.start_kinds) == kind

    def map_rows(self, params: Params, function: Callable[..., Result], *arrays: Array) -> Result:
        """Maps `function(series, *entries)` over the last axis of the arrays, and stacks its results on a last axis.

        That axis has one entry for each row, or equally many neighbouring entries for each. The function's `series` is
        this one with the row's parameters supplied, and without its arrays of data.
        """
        shared, by_row = split_params(params, self.varying, self.series_of_row)
        entries_per_row = arrays[0].shape[-1] // len(self.series_of_row)
        by_entry = jax.tree.map(
            lambda values: jnp.repeat(values, entries_per_row, -1), (by_row, self.row_inputs, self.piece_inputs)
        )
        no_data: dict[str, Any] = dict.fromkeys(("values", "is_seen", "is_first", "series_of_row", "edges"))
        model_only = dataclasses.replace(self, **no_data)

        def on_one_entry(of_the_row: tuple[dict[str, Array], ...], *entries: Array) -> Result:
            varying_params, row_inputs, piece_inputs = of_the_row
            return function(model_only.in_a_row(shared | varying_params, row_inputs, piece_inputs), *entries)

        return over_paths(on_one_entry, by_entry, *arrays)

    def in_a_row(
        self, params: Params, row_inputs: dict[str, Array], piece_inputs: dict[str, Array]
    ) -> "ObservedSeries":
        """Returns the series with one row's parameters supplied, and with only that row's inputs."""
        start, noise = supplied((self.start, self.noise), row_inputs)
        series = dataclasses.replace(self, start=start, noise=noise, row_inputs=row_inputs, piece_inputs=piece_inputs)
        return supplied(series, params)

    def over_a_gap(self, edges: Float[Array, " edge"]) -> "ObservedSeries":
        """Returns a series that is `in_a_row`, with each input supplied at its mean over that row's gap."""
        shares = jnp.diff(edges) / (edges[-1] - edges[0])
        return supplied(self, {name: jnp.tensordot(shares, values, 1) for name, values in self.piece_inputs.items()})

    def transition(self, start: Float[Array, " d"], edges: Float[Array, " edge"], steps: Steps) -> TransitionLaw:
        """Returns the law of the state after one gap. The series must be `in_a_row`."""
        moments = moments_after(self.problem, start, edges, steps, self.squarings, self.piece_inputs)
        if not self.jumps:
            return TransitionLaw(jnp.zeros(1), StateMoments(moments.mean[..., None], moments.covariance[..., None]))
        span = jnp.stack([edges[0], edges[-1]])
        held = self.over_a_gap(edges)
        return TransitionLaw(
            *with_jumps(held.problem, held.jumps, self.families, self.most_jumps, start, span, moments)
        )

    def transitions(self, params: Params, states: Float[Array, "d row ..."], steps: Steps) -> TransitionLaw:
        """Returns the law of each row, given the state in the row before. `states` may have a last axis of nodes.

        The first row of a series sets out from its own state, as a placeholder.
        """
        is_first = self.is_first.reshape(-1, *[1] * (states.ndim - 2))
        previous = jnp.where(is_first, states, jnp.roll(states, 1, 1))
        nodes_per_row = states[0, 0].size
        # The axes `[row, node]` are flattened into one for `map_rows`, and are restored in the result.
        laws = self.map_rows(
            params,
            lambda series, start, edges: series.transition(start, edges, steps),
            previous.reshape(len(states), -1),
            jnp.repeat(self.edges, nodes_per_row, -1),
        )
        return laws.map(lambda array: array.reshape(*array.shape[:-1], *states.shape[1:]))

    def log_density(self, law: TransitionLaw, state: Float[Array, "d ..."]) -> Float[jax.Array, "..."]:
        """Returns the log density of a transition law at a state."""
        by_part = joint_log_density(self.families, law.moments, state)
        return logsumexp(by_part + law.log_weights, 0) if self.jumps else by_part[0]

    def noise_deviations(self, params: Params) -> Float[Array, "d row"]:
        """Returns the standard deviation with which each value is measured."""
        # A parameter's prior may allow negative values. The times serve only to give `map_rows` an entry for each row.
        return abs(self.map_rows(params, lambda series, t: series.noise(Point.with_no_state(t)), self.edges[-1]))

    def start_at(self, state: Float[Array, " d"]) -> Float[Array, "3 d"]:
        """Returns the fields of `StartLaw` at one state, stacked. The parameters must have been supplied."""
        unused_key_data = jnp.zeros(2, np.uint32)
        return self.start(Point(0.0, state), unused_key_data)

    def start_laws(self, params: Params, states: Float[Array, "d row ..."]) -> StartLaw:
        """Returns the law of the start under each row's parameters, with its density at these states."""
        stacked = self.map_rows(params, ObservedSeries.start_at, states.reshape(len(states), -1))
        return StartLaw.unstacked(stacked.reshape(3, *states.shape))

    def draws_and_scores(
        self, laws: TransitionLaw, noise_deviations: Float[Array, "d row"], key: jax.Array
    ) -> tuple[Float[Array, "row d"], Float[jax.Array, "row d"]]:
        """Returns a draw of each row's measurement, and the normal scores of the values that were measured.

        `laws` has the predictive law of each row's true state, with the axes `[part, row]` last.
        """
        part_key, state_key, noise_key = jax.random.split(key, 3)
        part = jax.random.categorical(part_key, laws.log_weights, 0)

        def of_the_drawn_part(array: Array) -> jax.Array:
            # The array is `[..., part, row]`, and each row takes the entry of its own drawn part.
            index = part[(None,) * (array.ndim - 1)]
            return jnp.take_along_axis(array, index, -2)[..., 0, :]

        moments = jax.tree.map(of_the_drawn_part, laws.moments)
        states = from_normals(self.families, moments, jax.random.normal(state_key, self.values.shape))
        measurements = states + noise_deviations * jax.random.normal(noise_key, states.shape)
        return measurements.T, self._scores(laws, noise_deviations).T

    def _scores(self, laws: TransitionLaw, noise_deviations: Float[Array, "d row"]) -> Float[jax.Array, "d row"]:
        """Returns `Φ⁻¹(F(value))`, for the mixture's marginal CDF `F`. With noise, each part is taken as normal."""
        tails = []
        for component, family in enumerate(self.families):
            mean = laws.moments.mean[component]
            variance = laws.moments.covariance[component, component] + noise_deviations[component] ** 2
            measured_family = NORMAL if self.is_noisy[component] else family
            scores_by_part = marginal(measured_family, mean, variance, self.values[component]).score
            tails.append([(jnp.exp(laws.log_weights) * ndtr(sign * scores_by_part)).sum(0) for sign in (1, -1)])
        # The smaller tail is inverted, since the larger may have been rounded to 1.
        lower, upper = jnp.array(tails).swapaxes(0, 1).clip(1e-300)
        return jnp.where(lower < upper, ndtri(lower), -ndtri(upper))


class SeriesLikelihood(Likelihood):
    """A likelihood of observed series, as opposed to one of exit times."""

    series: ObservedSeries

    @property
    def priors(self) -> dict[str, Any]:
        return self.series.problem.priors


def noise_by_component(model: Declaration, noise: Any, latent: Sequence[int]) -> list[NoiseLevel]:
    """Checks the argument `noise` of `Model.fit`, and returns the level that it sets for each flat component.

    One level applies to every component that is not latent, and a dict gives levels by component. Any other component
    gets 0, which means that it is measured exactly. A level is a number, or the name of a parameter that holds either
    one number for all the level's components or one for each.
    """
    layout = model._layout
    levels: list[NoiseLevel] = [0.0] * layout.size
    if noise is None:
        return levels

    groups: list[tuple[Sequence[int], Any]]
    if isinstance(noise, Mapping):
        groups = [(layout.components("noise", key), level) for key, level in noise.items()]
    else:
        groups = [([component for component in range(layout.size) if component not in latent], noise)]

    for components, level in groups:
        if not set(components).isdisjoint(latent):
            raise ModelError(f"noise names {layout.names[components[0]]}, which is latent and so is never measured.")
        if isinstance(level, str):
            size = _noise_parameter_size(model, level, len(components))
            for rank, component in enumerate(components):
                levels[component] = (level, rank % size)  # the index is 0 if one number serves them all
        elif np.ndim(level) == 0 and np.asarray(level).dtype.kind in "iuf" and 0 <= level < np.inf:
            for component in components:
                levels[component] = float(level)
        else:
            raise ModelError(
                f"noise must be a standard deviation, a parameter's name, or a dict of those; got {level!r}."
            )
    return levels


def _noise_parameter_size(model: Declaration, name: str, components: int) -> int:
    """Returns how many numbers a parameter holds, which must be one for all these components or one for each."""
    if name not in model.params:
        raise ModelError(f"noise names {name!r}, which is not in params. {suggestion(name, model.params)}")
    size = int(np.prod(shape_of(model.params[name])))
    if size not in (1, components):
        raise ModelError(f"noise names {name!r}, which has {size} numbers for {components} components.")
    return size


def _most_jumps(jumps: tuple[JumpSource, ...], typical: Point, longest_gap: float) -> int:
    """Returns a number of jumps that one gap is unlikely to exceed.

    The mixture in a transition has a part for each count up to this one, so it sets the likelihood's cost. It is fixed
    before the fit, from the rates at the priors' typical values.
    """
    expected = _RATE_HEADROOM * sum(float(source.rate(typical)) for source in jumps) * longest_gap
    count = poisson.isf(_JUMP_TAIL, max(expected, 1e-9))
    return int(np.clip(count, _FEWEST_JUMPS, MOST_JUMPS))


def _traced_noise(builder: Builder, levels: Sequence[NoiseLevel]) -> Traced:
    """Returns `ObservedSeries.noise`, as a function of the parameters."""

    def deviations(parameters: Mapping[str, Callable[[], Array]]) -> jax.Array:
        values: list[jax.Array | float] = []
        for level in levels:
            if isinstance(level, tuple):
                name, index = level
                values.append(jnp.ravel(parameters[name]())[index])
            else:
                values.append(level)
        return jnp.stack(values)

    return builder.of_parameters("noise", deviations)


def _traced_start(builder: Builder) -> tuple[Traced, list[int]]:
    """Returns `ObservedSeries.start`, and the way in which `x0` starts each flat component."""
    layout = builder.model._layout
    kinds: list[int] = []  # filled in while `x0` is traced, since it may be a function

    def stacked_start_law(point: Point, argument: str, x0: Any, _key_data: Array) -> jax.Array:
        x0 = layout.arranged(argument, x0)
        state = layout.parts(point.x)
        entries = [(x0[key], state[key]) for key in layout.keys] if layout.keys else [(x0, state)]
        kinds.clear()
        blocks = []
        for declared, x in entries:
            kind, fields = _start_of_one_entry(declared, x)
            kinds.extend([kind] * x.size)
            blocks.append(jnp.stack([jnp.broadcast_to(field, x.shape).ravel() for field in fields]))
        return jnp.concatenate(blocks, 1)

    return builder.start(stacked_start_law, finish_sees_point=True), kinds


def _start_of_one_entry(declared: Any, x: Array) -> tuple[int, tuple[Any, Any, Any]]:
    """Returns how an entry of `x0` starts, and the fields of its `StartLaw` at `x`, which broadcast against `x`."""
    if not is_distribution(declared):
        return FIXED, (declared, 0.0, 0.0)
    # A normal start is told apart from other distributions because the Kalman filter can take it.
    if type(declared).__name__ == "Normal":
        return GAUSSIAN, (declared.mean, declared.variance, declared.log_prob(x))
    # Outside its support `log_prob` may be NaN, and so may its gradient. It is given a valid value there instead.
    is_possible = declared.support(x)
    log_density = declared.log_prob(jnp.where(is_possible, x, declared.support.feasible_like(x)))
    sharing = x.size if declared.event_shape else 1  # a joint log density is shared equally among its components
    return RANDOM, (0.0, 0.0, jnp.where(is_possible, log_density / sharing, -jnp.inf))


def starts_at_a_plain_number(model: Declaration) -> Bool[np.ndarray, " d"]:
    """Returns whether `x0` gives each flat component as a plain number, and not by a distribution or a function.

    Every model needs some `x0`, so a plain number is not taken as a claim about where an observed series began.
    """
    layout = model._layout
    if isinstance(model.x0, Function) or not layout.keys:
        return np.full(layout.size, is_plain(model.x0))
    return np.array([is_plain(model.x0[key]) for key in layout.keys for _ in layout.components("x0", key)])
