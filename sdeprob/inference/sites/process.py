"""`Model.sample`: reading its arguments, and making the sites of the parameters, of the start and of the process."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.labels import as_pandas, is_pandas
from sdeprob.accuracy.gradients import guarded, with_switches_guarded
from sdeprob.accuracy.save_times import checked_times
from sdeprob.errors import ModelError
from sdeprob.inference.draws import SHAPE_ERROR, STEP_ERROR
from sdeprob.inference.jumps import jump_sources
from sdeprob.inference.numpyro_modules import bind_submodules
from sdeprob.inference.sites import latent, observed, shapes
from sdeprob.inference.sites.motion import motion_of, timeline_of
from sdeprob.inference.sites.states import States
from sdeprob.inference.sites.steps import steps_through
from sdeprob.problem import priors, programs
from sdeprob.problem.binding import comes_from_a_site
from sdeprob.problem.build import build_problem, builder_of, with_its_start
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.plates import ByUnit, plate_shape
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.scope import parameter_scope
from sdeprob.problem.start import evaluated
from sdeprob.problem.state import Layout
from sdeprob.problem.time.timeline import Timeline
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import is_distribution, suggestion

bind_submodules()

_SHARE_BY_LENGTH = 0.5  # of the default steps, so that neither a long gap nor a short one has too few


class _Units(NamedTuple):
    """The units of the plates in force. Outside any plate there is one.

    Attributes:
        shape: The shape of the plates.
        params: The parameters of which each unit has its own value, with the units on the first axis.
    """

    shape: tuple[int, ...]
    params: dict[str, Array]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flat(self, array: Array) -> Array:
        """Returns an array with the plates' axes made one."""
        return array.reshape(self.size, *array.shape[len(self.shape) :])

    def mapped(self, function: Any, *arrays: Array) -> Any:
        """Returns `function(params, *entries)` for each unit, with the plates' axes first. The arrays are `flat`."""
        if not self.shape:
            return function({}, *(array[0] for array in arrays))
        results = jax.vmap(function, axis_size=self.size)(self.params, *arrays)
        return jax.tree.map(lambda array: array.reshape(self.shape + array.shape[1:]), results)


@contextlib.contextmanager
def _explaining_a_missing_key() -> Iterator[None]:
    """Within it, NumPyro's empty error for a site that nothing can draw gets a message."""
    try:
        yield
    except AssertionError as error:
        if error.args or not comes_from_a_site(error):
            raise
        raise ModelError(
            "sample makes sites of a NumPyro program, so run it under MCMC, SVI, Predictive or numpyro.handlers.seed. "
            "For plain paths, use model.simulate."
        ) from None


@_explaining_a_missing_key()
def sample_process(model: Declaration, name: str, times: Any, obs: Any, steps: int | None) -> Any:
    """Does the work of `Model.sample`, whose `name` and `steps` have been checked."""
    units = _units_of(model, plate_shape())
    model = _with_priors_as_sites(model, units)
    whole = build_problem(model)
    times = _checked_times(whole, times)
    problem = motion_of(whole)
    if obs is None:
        latent.check_latent(problem)
        return _latent_site(model, problem, units, name, times, steps)
    observed.check_observed(problem)
    return _observed_site(model, problem, units, name, times, _checked_states(model._layout, obs, units, times), steps)


def _latent_site(
    model: Declaration, problem: FullProblem, units: _Units, name: str, times: Array, steps: int | None
) -> Any:
    starts = _starts(model, problem, units, name)
    cells = latent.default_cells(problem, len(times)) if steps is None else steps * len(times)
    timeline = timeline_of(problem, times, starts[0])
    path_steps = steps_through(problem, times, timeline, cells, _SHARE_BY_LENGTH if steps is None else 0.0)
    shape = (cells, latent.normals_in_a_step(problem))
    normals: Any = np.zeros(units.shape + shape)
    if problem.noise is not None:
        normals = numpyro.sample(f"{name}_increments", dist.Normal().expand(shape).to_event(2))
    is_exact = latent.has_exact_steps(problem)

    def path_of_a_unit(params: dict[str, Array], start: Array, normals: Array) -> tuple[Array, Array]:
        own, (start, normals) = guarded(_given(problem, params), (start, normals))  # type: ignore[type-var]
        return latent.latent_path(own, start, normals, path_steps, _side_offset(timeline), is_exact)

    paths, errors = units.mapped(path_of_a_unit, starts, units.flat(normals))
    numpyro.deterministic(STEP_ERROR.format(name), errors)
    layout = model._layout
    if not layout.keys:
        return numpyro.deterministic(name, layout.parts(paths))
    states: Any = States(layout, list(layout.parts(paths).values()))
    states = numpyro.deterministic(name, states)
    return tuple(states.values()) if layout.is_tuple else states


def _observed_site(
    model: Declaration, problem: FullProblem, units: _Units, name: str, times: Array, states: Array, steps: int | None
) -> Any:
    flat = units.flat(states)
    starts = _starts(model, problem, units, name)
    jumps = jump_sources(builder_of(model))
    plan = observed.plan_for(problem, starts[0], flat, steps)
    # The filter carries what it knows from each row to the next, so for it no row is a gap.
    is_whole = np.ones(flat.shape[:2], bool) if plan.uses_kalman else ~namespace(flat).isnan(flat).any(-1)
    timeline = timeline_of(problem, times, starts[0])
    edges = observed.edges_between(problem, times, timeline, is_whole)

    def terms_of_a_unit(plan: observed.Plan, params: dict[str, Array], start: Array, *rows: Array) -> Array:
        own = with_switches_guarded(_given(problem, params))
        return observed.row_terms(own, priors.supplied(jumps, params), start, *rows, plan)

    def terms_of(rows_first: Array, plan: observed.Plan = plan) -> Array:
        values = units.flat(jnp.moveaxis(rows_first, 0, -2))
        return jnp.moveaxis(units.mapped(partial(terms_of_a_unit, plan), starts, values, edges), -1, 0)

    # The rows are a plate, so that ArviZ and `log_likelihood` get a term for each. It lies left of the others.
    rows_first = jnp.moveaxis(states, -2, 0)
    with numpyro.plate(f"{name}_time", len(times), dim=-len(units.shape) - 1):
        numpyro.sample(name, observed.Rows(terms_of, rows_first.shape), obs=rows_first)
    error = observed.step_error(partial(terms_of, rows_first), plan)
    numpyro.deterministic(STEP_ERROR.format(name), jnp.broadcast_to(error, units.shape))

    error = jnp.zeros(())  # the transitions of a linear model are normal
    if not plan.is_linear:
        numbers = (_given(problem, {}), units.params, starts, flat, edges, _side_offset(timeline))
        error = shapes.shape_error(*jax.lax.stop_gradient(numbers), plan)
    numpyro.deterministic(SHAPE_ERROR.format(name), jnp.broadcast_to(error, units.shape))
    return model._layout.unflatten(jnp.asarray(states))


def _side_offset(timeline: Timeline | None) -> np.ndarray | None:
    return None if timeline is None or not timeline.side_offset else np.asarray(timeline.side_offset)


def _given(problem: FullProblem, params: Mapping[str, Array]) -> FullProblem:
    """Returns the problem of one unit."""
    return dataclasses.replace(problem.given(params), priors={})


# The parameters and the start.


def _units_of(model: Declaration, shape: tuple[int, ...]) -> _Units:
    by_unit = {name: value for name, value in model.params.items() if isinstance(value, ByUnit)}
    for name, value in by_unit.items():
        if value.plate_shape != shape:
            raise ModelError(
                f"params[{name!r}] was given within plates of shape {value.plate_shape}, and sample is called within "
                f"{shape}: call replace and sample within the same plates."
            )
    return _Units(shape, {name: value.values for name, value in by_unit.items()})


def _with_priors_as_sites(model: Declaration, units: _Units) -> Declaration:
    """Makes a site of each parameter that has a prior, and returns the model with those sites' values."""
    params, observed_sites = programs.resolved(model.params, model._layout)
    programs.refuse_a_posterior(observed_sites)
    uncertain = {name: value for name, value in params.items() if priors.is_uncertain(value)}
    for name in units.params:
        del uncertain[name]
    for name, prior in uncertain.items():
        if isinstance(prior, priors.Draws):
            raise ModelError(
                f"params[{name!r}] holds a posterior's draws, which are no site. Give the program's samples to "
                "NumPyro's Predictive instead, or use model.simulate."
            )
        if units.shape:
            raise ModelError(
                f"params[{name!r}] is uncertain, and sample is within a plate. Draw it with numpyro.sample, outside "
                "the plate if the units share it, and give it by model.replace(params=...)."
            )
    return model._with_params(params | programs.sample_sites(uncertain, dict(programs.plates_of(model.params))))


def _starts(model: Declaration, problem: FullProblem, units: _Units, name: str) -> Float[Array, "unit d"]:
    """Returns each unit's flat start. Each distribution in `x0` becomes a site."""
    layout = model._layout
    draw = with_its_start(model, problem).start
    if draw is None:
        start = layout.flatten("x0", model._start)
        return namespace(start).broadcast_to(start, (units.size, layout.size))
    if not draw.reads("key"):
        point = Point.with_no_state(problem.t0)
        return units.flat(units.mapped(lambda params: priors.supplied(draw, params)(point, None)))
    if priors.parents_of(draw):
        raise ModelError(
            "x0 is a distribution that reads a parameter of each unit. Draw the start with numpyro.sample within the "
            "plate, and give it by model.replace(x0=...)."
        )

    def value_of(site_name: str, part: Any) -> Any:
        return numpyro.sample(site_name, part.to_event()) if is_distribution(part) else part

    x0 = layout.arranged("x0", evaluated(model.x0, parameter_scope(builder_of(model).model)))
    if isinstance(x0, Mapping):
        x0 = {key: value_of(f"{name}_x0_{key}", part) for key, part in x0.items()}
    starts = layout.flatten_batch("x0", value_of(f"{name}_x0", x0))
    return units.flat(jnp.broadcast_to(starts, (*units.shape, layout.size)))


# The arguments.


def _checked_times(problem: FullProblem, times: Any) -> Float[Array, " time"]:
    """Returns the times, in float64 unless they are traced. They may pass the horizon, as the data of a fit may."""
    if is_traced(times):
        times = jnp.atleast_1d(jnp.asarray(times, float))
        if times.ndim > 1:
            raise ValueError(f"times must be a list of numbers; got shape {times.shape}.")
        return times
    first = np.asarray(-np.inf) if is_traced(problem.t0) else problem.t0
    times = checked_times(dataclasses.replace(problem, t0=first, horizon=None), times)
    if (np.diff(times) <= 0).any():
        place = int(np.argmax(np.diff(times) <= 0))
        raise ValueError(f"times must increase, and {times[place + 1]:g} follows {times[place]:g}: sort the rows.")
    return times


def _checked_states(layout: Layout, obs: Any, units: _Units, times: Array) -> Float[Array, "*plate time d"]:
    """Returns the observations as flat states. A component that a dict lacks is NaN."""
    obs = as_pandas(obs)
    if (is_pandas(obs) and obs.ndim == 2) or isinstance(obs, tuple):
        obs = layout.arranged("obs", obs, axis=-1)
    if isinstance(obs, Mapping) != bool(layout.keys):
        form = f"a dict with the keys {list(layout.keys)}" if layout.keys else "an array"
        raise ValueError(f"obs must be in the form of x0, which is {form}.")
    given = obs if layout.keys else {"x": obs}
    for key in given:
        if key not in layout.part_keys:
            raise ValueError(f"obs has the key {key!r}, which the state lacks. {suggestion(key, layout.keys)}")

    xp = namespace(given)
    leading = (*units.shape, len(times))
    parts = []
    for key, shape in zip(layout.part_keys, layout.shapes, strict=True):
        part = xp.asarray(given[key], float) if key in given else np.full(leading + shape, np.nan)
        if part.shape != leading + shape:
            argument = f"obs[{key!r}]" if layout.keys else "obs"
            axes = "the plates', the time's" if units.shape else "the time's"
            raise ValueError(
                f"{argument} has shape {part.shape}: give {leading + shape}, which is {axes} and then the state's."
            )
        parts.append(part.reshape(*leading, -1))
    states = xp.concatenate(parts, -1)
    if not is_traced(states) and np.isinf(states).any():
        raise ValueError("obs holds an infinite value: make it NaN, which marks what is missing.")
    return states
