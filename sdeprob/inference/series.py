"""Observed series under a model: the law of each step, of each start, and of the noise of measurement."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtr, ndtri
from scipy.stats import poisson

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.batching import over_paths
from sdeprob.errors import ModelError
from sdeprob.inference import families
from sdeprob.inference.gaps import edges_of
from sdeprob.inference.jumps import Kind, kinds_of, with_jumps
from sdeprob.inference.likelihood import Params, of_each_row
from sdeprob.inference.moments import SQUARINGS, Moments, after
from sdeprob.inference.observations import Observations
from sdeprob.problem.build import builder_of
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.start import is_plain
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import Function, is_distribution, suggestion

FREE, FIXED, GAUSSIAN, RANDOM = range(4)  # how a component starts; a free one has a flat prior
MOST_JUMPS = 24  # within one gap


class Law(NamedTuple):
    """A mixture, whose axis follows those of the components."""

    log_weights: Array
    moments: Moments

    def map(self, function: Any) -> "Law":
        return jax.tree.map(function, self)


class Series(eqx.Module):
    """Arrays have the rows last."""

    problem: FullProblem
    jumps: tuple[Kind, ...]
    start: Traced  # of a state: the mean and the variance of each component of `x0`, and its log density there
    noise: Traced  # the standard deviation of each component's measurement
    values: Array  # with a typical value where none is seen
    is_seen: Array
    is_first: Array
    owners: Array  # each row's series
    edges: Array  # of the gap before each row, as `gap_edges` gives them
    families: tuple[str, ...] = eqx.field(static=True)
    starts: tuple[int, ...] = eqx.field(static=True)
    is_noisy: tuple[bool, ...] = eqx.field(static=True)
    varying: tuple[str, ...] = eqx.field(static=True)
    most_jumps: int = eqx.field(static=True)
    squarings: int = eqx.field(static=True, default=SQUARINGS)

    @classmethod
    def of(
        cls,
        model: Declaration,
        problem: FullProblem,
        seen: Observations,
        noise: Sequence[Any] = (),
        varying: tuple[str, ...] = (),
    ) -> "Series":
        """`noise` is as `noise_by_component` gives it."""
        builder = builder_of(model)
        is_seen = ~np.isnan(seen.states)
        layout = model._layout
        noise = noise or [0.0] * layout.size
        x0 = np.asarray(layout.flatten("x0", model._start))
        is_noisy = np.array([one != 0 for one in noise])
        is_latent = ~is_seen.any(0)
        typical = np.where(is_latent, x0, np.nanmedian(np.where(is_latent, 0, seen.states), axis=0))
        is_positive = ((np.nan_to_num(seen.states, nan=1.0) > 0).all(0) | is_noisy) & (typical > 0)
        start, kinds = _traced_start(builder)
        is_free = ~is_latent & (~is_noisy | _is_typed(model))
        jumps = kinds_of(builder)
        edges = edges_of(problem, seen.times, np.where(is_seen, seen.states, typical), seen.is_first)
        # Four times the typical rate leaves room for the posterior to move.
        expected = (
            4 * sum(float(one.rate(Point(seen.times[0], typical))) for one in jumps) * np.ptp(edges, axis=1).max()
        )
        return cls(
            problem,
            jumps,
            start,
            _traced_noise(builder, noise),
            np.where(is_seen, seen.states, typical).T,
            is_seen.T,
            seen.is_first,
            seen.series,
            edges.T,
            families.families_of(problem, seen.times[0], typical, is_positive),
            tuple(np.where(is_free, FREE, kinds).tolist()),
            tuple(is_noisy.tolist()),
            varying,
            int(np.clip(poisson.isf(1e-4, max(expected, 1e-9)), 3, MOST_JUMPS)),
        )

    @property
    def is_hidden(self) -> Array:
        return ~self.is_seen | np.array(self.is_noisy)[:, None]

    def each_row(self, params: Params, function: Any, *arrays: Array) -> Any:
        """`function(self, *entries)`, with each row's own parameters in `self`. Axes before the last are its own."""
        shared, own = of_each_row(params, self.varying, self.owners)
        bare = dataclasses.replace(self, values=None, is_seen=None, is_first=None, owners=None, edges=None)
        repeats = arrays[0].shape[-1] // len(self.owners)
        own = {name: jnp.repeat(values, repeats) for name, values in own.items()}
        return over_paths(lambda own, *entries: function(supplied(bare, shared | own), *entries), own, *arrays)

    def law(self, start: Array, edges: Array, steps: Array) -> Law:
        """After one gap."""
        moments = after(self.problem, start, edges, steps, self.squarings)
        if not self.jumps:
            return Law(jnp.zeros(1), Moments(*(one[..., None] for one in moments)))
        span = jnp.stack([edges[0], edges[-1]])
        return Law(*with_jumps(self.problem, self.jumps, self.families, self.most_jumps, start, span, moments))

    def laws(self, params: Params, states: Array, steps: Array) -> Law:
        """Of each row, from the state in the row before. `states` is `[component, row]`, and then any nodes."""
        repeats = states[0, 0].size
        before = jnp.where(_along(self.is_first, states), states, jnp.roll(states, 1, 1))
        found = self.each_row(
            params,
            lambda own, start, edges: own.law(start, edges, steps),
            before.reshape(len(states), -1),
            jnp.repeat(self.edges, repeats, -1),
        )
        return found.map(lambda array: array.reshape(*array.shape[:-1], *states.shape[1:]))

    def log_density(self, law: Law, state: Array) -> Array:
        logs = families.log_density(self.families, law.moments, state)
        return logsumexp(logs + law.log_weights, 0) if self.jumps else logs[0]

    def deviations(self, params: Params) -> Array:
        """`[component, row]`: of the noise of measurement."""
        return abs(self.each_row(params, lambda own, t: own.noise(Point(t, None)), self.edges[-1]))

    def starting(self, params: Params, states: Array) -> Array:
        """`[3, component, ...]`: as `start` gives it, for states like those of `laws`."""
        flat = states.reshape(len(states), -1)
        found = self.each_row(params, lambda own, x: own.start(Point(0.0, x), jnp.zeros(2, np.uint32)), flat)
        return found.reshape(3, *states.shape)

    def checks(self, law: Law, deviations: Array, key: Array) -> tuple[Array, Array]:
        """A draw of each row, and its normal scores, from laws with the axes `[part of the mixture, row]`."""
        first, second, third = jax.random.split(key, 3)
        part = jax.random.categorical(first, law.log_weights, 0)
        chosen = Moments(
            *(jnp.take_along_axis(one, part[(None,) * (one.ndim - 1)], -2)[..., 0, :] for one in law.moments)
        )
        draws = families.drawn(self.families, chosen, jax.random.normal(second, self.values.shape))
        levels = []
        for at, family in enumerate(self.families):
            mean = law.moments.mean[at]
            variance = law.moments.covariance[at, at] + deviations[at] ** 2
            score = families.marginal("normal" if self.is_noisy[at] else family, mean, variance, self.values[at])[0]
            levels.append([(jnp.exp(law.log_weights) * ndtr(sign * score)).sum(0) for sign in (1, -1)])
        lower, upper = jnp.array(levels).swapaxes(0, 1).clip(1e-300)
        scores = jnp.where(lower < upper, ndtri(lower), -ndtri(upper))
        return (draws + deviations * jax.random.normal(third, draws.shape)).T, scores.T


def noise_by_component(model: Declaration, noise: Any, latent: Sequence[int]) -> list[Any]:
    """For each flat component: a number, or a parameter's name and the place within it."""
    layout = model._layout
    found = list[Any]([0.0] * model._layout.size)
    seen = [place for place in range(layout.size) if place not in latent]
    given = (
        [(layout.components("noise", key), one) for key, one in noise.items()]
        if isinstance(noise, Mapping)
        else [(seen, noise)]
    )
    for places, one in given if noise is not None else ():
        if not set(places).isdisjoint(latent):
            raise ModelError(f"noise names {layout.names[places[0]]}, which is latent and so is never measured.")
        if isinstance(one, str):
            if one not in model.params:
                raise ModelError(f"noise names {one!r}, which is not in params. {suggestion(one, model.params)}")
            size = int(np.prod(value.shape() if is_distribution(value := model.params[one]) else np.shape(value)))
            if size not in (1, len(places)):
                raise ModelError(f"noise names {one!r}, which has {size} numbers for {len(places)} components.")
        elif np.ndim(one) or np.asarray(one).dtype.kind not in "iuf" or not 0 <= one < np.inf:
            raise ModelError(
                f"noise must be a standard deviation, a parameter's name, or a dict of those; got {one!r}."
            )
        for at, place in enumerate(places):
            found[place] = (one, at % size) if isinstance(one, str) else float(one)
    return found


def _traced_noise(builder: Any, noise: Sequence[Any]) -> Traced:
    return builder.of_parameters(
        "noise",
        lambda scope: jnp.stack(
            [jnp.ravel(scope[one[0]]())[one[1]] if isinstance(one, tuple) else one for one in noise]
        ),
    )


def _traced_start(builder: Any) -> tuple[Traced, list[int]]:
    layout = builder.model._layout
    kinds = list[int]()

    def finish(point: Point, argument: str, value: Any, _: Array) -> Array:
        value = layout.arranged(argument, value)
        state = layout.parts(point.x)
        pairs = [(value[key], state[key]) for key in layout.keys] if layout.keys else [(value, state)]
        rows = []
        kinds[:] = []
        row: tuple[Array, Array, Array]
        for part, x in pairs:
            if not is_distribution(part):
                kind = FIXED
                row = (part, 0.0, 0.0)
            elif type(part).__name__ == "Normal":
                kind = GAUSSIAN
                row = (part.mean, part.variance, part.log_prob(x))
            else:
                is_possible = part.support(x)
                log_density = part.log_prob(jnp.where(is_possible, x, part.support.feasible_like(x)))
                kind = RANDOM
                row = (0.0, 0.0, jnp.where(is_possible, log_density / (x.size if part.event_shape else 1), -jnp.inf))
            kinds.extend([kind] * x.size)
            rows.append(jnp.stack([jnp.broadcast_to(one, x.shape).ravel() for one in row]))
        return jnp.concatenate(rows, 1)

    return builder.start(finish, finish_sees_point=True), kinds


def _is_typed(model: Declaration) -> np.ndarray:
    """For each flat component: whether `x0` gives it as a plain number, which says nothing about the data."""
    layout = model._layout
    if isinstance(model.x0, Function) or not layout.keys:
        return np.full(layout.size, is_plain(model.x0))
    return np.array([is_plain(model.x0[key]) for key in layout.keys for _ in layout.components("x0", key)])


def _along(rows: Array, states: Array) -> Array:
    return rows.reshape(-1, *[1] * (states.ndim - 2))
