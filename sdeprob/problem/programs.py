"""A NumPyro program as a model's `params`.

The model stores a `Site` for each of the program's sites, beside any entries that `replace` has put in their place.
`resolved` runs the program with those entries, and gives each site the simplest form that it then has: a number, a
distribution, or a `Conditional` that reads other uncertain parameters. No later code runs the user's program.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.casts import own_casts
from sdeprob._runtime.devices import full_precision
from sdeprob._tracing.fingerprints import fresh_jaxpr
from sdeprob._tracing.jaxprs import giving_only
from sdeprob._tracing.replay import logged_call
from sdeprob.errors import ModelError
from sdeprob.problem import priors, values
from sdeprob.problem.binding import CONCRETIZATION_ERRORS, PROGRAM_EXAMPLE
from sdeprob.problem.priors import Conditional, Dims, Draws, Open
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Traced, trace
from sdeprob.problem.values import Function, is_distribution

Message = dict[str, Any]  # NumPyro's record of one site

HANDLER_LOCK = threading.RLock()  # NumPyro has one stack of handlers for all threads


class Site(eqx.Module):
    """A parameter that a program gives: one of its sites, or an entry of the dict that it returns."""

    program: Function
    shape: tuple[int, ...] = eqx.field(static=True)
    dims: Dims = eqx.field(static=True)


class Resolved(NamedTuple):
    """A model's parameters with no `Site` among them.

    Attributes:
        observed: The program's observed sites and factors that inform a parameter which has no draws. If there are
            any, the program is a posterior, and `params` holds only its prior.
    """

    params: dict[str, Any]
    observed: tuple[str, ...] = ()


class _Run(NamedTuple):
    """What one run of a program gave, by name and in the program's order.

    Attributes:
        entries: The distribution of each latent site, and the value of everything else.
        likelihoods: The distribution of each observed site and of each factor.
    """

    entries: dict[str, Any]
    likelihoods: dict[str, Any]
    sites: dict[str, Message]


@contextlib.contextmanager
def isolated(check: Callable[[Message], None] = lambda _: None) -> Iterator[None]:
    """Hides the sites within it from the handlers of any enclosing NumPyro program. `check` sees each message."""
    from numpyro import handlers

    def is_hidden(message: Message) -> bool:
        check(message)
        return True

    with HANDLER_LOCK, handlers.block(hide_fn=is_hidden):
        yield


def declared_entries(program: Callable[[], Any], taken: Collection[str]) -> dict[str, Any]:
    """Returns `params` as a dict: a `Site` for whatever the program draws or computes, and its constants as they are.

    An observed site is a constant. It is left out if it holds data that no parameter could: those of a factor, missing
    values, or any under a name that the state has `taken`.
    """
    function = Function(program)
    _refuse_arguments(program)
    with jax.enable_x64(True), _computing_at_once():  # the model's check then reuses what this compiles
        typical = _run(function, _plausible_value)

    def constants(draws: dict[str, Array]) -> None:
        """Notes the returned entries that are not computed. Only a trace tells those from the others."""
        traced = _run(function, lambda site: draws.get(site["name"]))
        for name, entry in traced.entries.items():
            is_computed = isinstance(entry, jax.core.Tracer) or is_distribution(entry)
            if name in traced.sites or is_computed:
                continue
            if is_traced(entry):
                raise ModelError(f"params returns {name!r}, which holds several computed arrays: return each by name.")
            entries[name] = entry

    entries = {}
    for name, entry in typical.entries.items():
        if name in typical.sites or is_distribution(entry) or eqx.is_array(entry):
            shape = entry.shape() if is_distribution(entry) else np.shape(entry)
            entries[name] = Site(function, shape, _plates_of(typical.sites.get(name), shape))
    with jax.enable_x64(True):
        fresh_jaxpr(constants, {name: site["value"] for name, site in typical.sites.items() if _is_latent(site)})
    for name in typical.likelihoods:
        data = typical.entries[name]
        entries[name] = data
        if name in taken or not np.size(data) or not (is_traced(data) or np.isfinite(data).all()):
            del entries[name]
    return entries | _interventions(program)


def typical_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the parameters with each `Site` as the number or the distribution that it is at a typical draw."""
    program = _program_of(params)
    if program is None:
        return dict(params)
    with jax.enable_x64(True):  # a start that fixed sites give must be exact
        run, _ = _typical_run(program, params)
    if is_traced(run.entries):  # tracers must keep the caller's precision
        run, _ = _typical_run(program, params)
    return {name: run.entries[name] if isinstance(value, Site) else value for name, value in params.items()}


def resolved(params: Mapping[str, Any], layout: Layout) -> Resolved:
    """Returns the parameters with each `Site` as a number, a distribution or a `Conditional`."""
    program = _program_of(params)
    if program is None:
        return Resolved(dict(params))
    typical, site_values = _typical_run(program, params)
    names = tuple(name for name, value in params.items() if isinstance(value, Site))
    # The program is traced once, as a function of the sites that may differ between paths.
    inputs = {
        name: Open(value, name)
        for name, value in site_values.items()
        if priors.is_uncertain(typical.entries[name] if name in names else params[name])
    }
    fixed = {name: value for name, value in site_values.items() if name not in inputs}

    def as_vectors(inputs: dict[str, Open]) -> list[jax.Array]:
        drawn = {name: placeholder.typical for name, placeholder in inputs.items()}
        return [_as_vector(law) for law in logged_call(_laws, (program, fixed | drawn, names), {})]

    with full_precision():
        closed = fresh_jaxpr(as_vectors, inputs)
    entries = dict(params)
    for place, name in enumerate(names):
        numbers = _traced_result(name, giving_only(closed, place), inputs, layout)
        law = typical.entries[name]
        entries[name] = Conditional(numbers, law, numbers.jumps_with_parameters) if priors.parents_of(numbers) else law

    observed = []
    for place, name in enumerate(typical.likelihoods, len(names)):
        parents = priors.parents_of(_traced_result(name, giving_only(closed, place), inputs, layout))
        if not all(isinstance(params[parent], Draws) for parent in parents):
            observed.append(name)
    return Resolved(entries, tuple(observed))


def refuse_a_posterior(observed: tuple[str, ...]) -> None:
    """Raises if a program has observed sites that inform its parameters, since no path can then draw those."""
    if observed:
        raise ModelError(
            f"params has the observed site or factor {observed[0]!r}, so it is a posterior and cannot be drawn "
            "forwards. Sample it with NumPyro's MCMC, and use model.with_draws(mcmc). To fix a site whatever its "
            "parents are, leave it unobserved, and use model.replace(params={name: value})."
        )


def sample_sites(uncertain: Mapping[str, Any], plates: Mapping[str, Dims] | None = None) -> dict[str, Array]:
    """This NumPyro program has a site for each distribution and each `Conditional`. It returns their values."""
    import numpyro

    def site(name: str, prior: Any) -> Any:
        law = prior.law() if isinstance(prior, Conditional) else prior
        if not is_distribution(law):
            return numpyro.deterministic(name, law)
        with contextlib.ExitStack() as stack:
            for axis, (plate, size) in enumerate(zip((plates or {}).get(name, ()), law.batch_shape, strict=False)):
                if plate:
                    stack.enter_context(numpyro.plate(plate, size, dim=axis - len(law.batch_shape)))
            return numpyro.sample(name, law)

    return priors.in_turn(uncertain, site)


def plates_of(params: Mapping[str, Any]) -> tuple[tuple[str, Dims], ...]:
    """Returns the names of the axes of each parameter that a program drew within a plate."""
    return tuple(sorted((name, dims_of(value)) for name, value in params.items() if any(dims_of(value))))


def dims_of(parameter: object) -> Dims:
    """Returns the plate of each of a parameter's axes, or nothing if it did not come from a program."""
    return parameter.dims if isinstance(parameter, Site | Draws) else ()


# Running a program.


def _run(program: Function, value_of: Callable[[Message], Any]) -> _Run:
    """Runs the program with `value_of(site)` as the value of each site, where that is not `None`."""
    from numpyro import handlers

    def substitute(message: Message) -> Any:
        return value_of(message) if message["type"] in ("sample", "deterministic") else None

    check = functools.partial(_check_message, _interventions(program.original))
    try:
        with isolated(check), handlers.trace() as messages, handlers.substitute(substitute_fn=substitute):
            returned = program()
    except ModelError:
        raise
    except CONCRETIZATION_ERRORS as error:
        raise ModelError(
            "params uses Python or NumPy on a drawn value. Write jnp.where for `if`, and jnp.exp for np.exp."
        ) from error
    except Exception as error:
        raise ModelError(f"params raised {type(error).__name__}: {error}") from error
    if returned is not None and not isinstance(returned, Mapping):
        returned = None  # as for any NumPyro model, a result that names nothing is ignored

    sites = {name: site for name, site in messages.items() if site["type"] in ("sample", "deterministic")}
    entries = {name: _law_at(site) if _is_latent(site) else site["value"] for name, site in sites.items()}
    likelihoods = {name: site["fn"] for name, site in sites.items() if site.get("is_observed")}
    further = {name: entry for name, entry in (returned or {}).items() if name not in sites}
    for name in (returned or {}).keys() & sites.keys() - _interventions(program.original).keys():
        _check_same(name, returned[name], sites[name]["value"])
    return _Run(entries | further, likelihoods, sites)


def _typical_run(program: Function, params: Mapping[str, Any]) -> tuple[_Run, dict[str, Array]]:
    """Runs the program at a typical draw. Returns that run in stored form, and the values that it gave to sites."""
    interventions = _interventions(program.original)
    site_values = {}

    def value_of(site: Message) -> Any:
        name = site["name"]
        if name not in params and _is_latent(site):
            raise ModelError(f"params now has the site {name!r}, which it lacked: declare the model again.")
        if name in interventions and not (is_traced(params[name]) or np.array_equal(params[name], interventions[name])):
            raise ModelError(f"params sets {name!r} by `do`, so it cannot be replaced: change the value given to `do`.")
        is_replaced = name in params and not isinstance(params[name], Site)
        value = _plausible(name, params[name]) if is_replaced else _plausible_value(site)
        if value is not None:
            site_values[name] = value
        return _as_for(site, value)

    with _computing_at_once():
        run = _run(program, value_of)
    entries = dict(run.entries)
    for name, value in params.items():
        if isinstance(value, Site):
            if name not in entries:
                raise ModelError(f"params no longer has the site {name!r}: declare the model again.")
            entries[name] = values.parameter(name, entries[name])
    return run._replace(entries=entries), site_values


def _laws(program: Function, site_values: dict[str, Array], names: tuple[str, ...]) -> list[Any]:
    """Returns the entries with these names, and then each observed site with its data, given the sites' values."""
    run = _run(program, lambda site: _as_for(site, site_values.get(site["name"])))
    observed = [(likelihood, run.entries[name]) for name, likelihood in run.likelihoods.items()]
    return [*(run.entries[name] for name in names), *observed]


@contextlib.contextmanager
def _computing_at_once() -> Iterator[None]:
    """Within it, concrete numbers give concrete results, even under `jit`."""
    with own_casts(), jax.ensure_compile_time_eval():
        yield


def _is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _law_at(site: Message) -> Any:
    """Returns a copy of a site's distribution. It is a copy since a distribution adds to its leaves as it is used."""
    return jax.tree.map(lambda leaf: leaf, site["fn"].expand_by(site["kwargs"]["sample_shape"]))


def _plausible_value(site: Message) -> Array | None:
    """Returns a value for a latent site, and `None` for any other, which has its own."""
    return _plausible(site["name"], _law_at(site)) if _is_latent(site) else None


def _plausible(name: str, parameter: Any) -> Array:
    """Returns a parameter's typical value, or one draw of it if the median of each entry could leave its support."""
    if isinstance(parameter, Draws) and parameter.values.ndim > 1:
        return parameter.values[0]
    if not priors.is_uncertain(parameter):
        return parameter
    typical = priors.opened(name, parameter).typical
    is_allowed = isinstance(parameter, Draws) or is_traced(typical) or np.all(parameter.support(typical))
    return typical if is_allowed else parameter.sample(jax.random.key(0))


def _as_for(site: Message, value: Array | None) -> jax.Array | None:
    """Returns a value in the shape and the type of a site's own. A model stores a whole number as a float."""
    if value is None:
        return None
    if site["type"] == "deterministic":
        own = site["value"]
        is_whole = jnp.issubdtype(jnp.result_type(own), jnp.integer) and not isinstance(own, int)
        shape = jnp.shape(own)
    else:
        is_whole = site["fn"].is_discrete
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    shape = jnp.broadcast_shapes(shape, jnp.shape(value))
    return jnp.broadcast_to(jnp.asarray(value, int if is_whole else None), shape)


def _plates_of(site: Message | None, shape: tuple[int, ...]) -> Dims:
    """Returns the plate of each of a site's axes. The axes of one draw come last, and belong to no plate."""
    if site is None or not site["cond_indep_stack"]:
        return ()
    frames = site["cond_indep_stack"]
    batch_axes = len(shape) - site["fn"].event_dim if site["type"] == "sample" else max(-frame.dim for frame in frames)
    by_axis = {batch_axes + frame.dim: frame for frame in frames}
    return tuple(
        by_axis[axis].name if axis in by_axis and by_axis[axis].size == size else "" for axis, size in enumerate(shape)
    )


def _interventions(program: Any) -> dict[str, Any]:
    """Returns the values that the `do` handlers around a program set. They show in no trace of it."""
    from numpyro import handlers
    from numpyro.primitives import Messenger

    if isinstance(program, functools.partial):
        return _interventions(program.func)
    if not isinstance(program, Messenger):
        return {}
    own = program.data if isinstance(program, handlers.do) else None
    return (own or {}) | _interventions(program.fn)


def _program_of(params: Mapping[str, Any]) -> Function | None:
    """Returns the program that the parameters' sites come from, or `None` if they have none."""
    programs = [value.program for value in params.values() if isinstance(value, Site)]
    if any(program.leaves.others != programs[0].leaves.others for program in programs):
        raise ModelError("params holds sites of two programs: write one program that calls both.")
    return programs[0] if programs else None


# Tracing it.


def _as_vector(law: Any) -> jax.Array:
    """Returns all the numbers of a distribution, or of an array, end to end."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(law))])


def _traced_result(name: str, closed: ClosedJaxpr, inputs: dict[str, Open], layout: Layout) -> Traced:
    """Returns a jaxpr of the uncertain sites as a coefficient, whose `Open` constants are the sites that it reads."""

    def result(inputs: dict[str, Open], _: object) -> jax.Array:
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(inputs))[0]

    return trace(f"params[{name!r}]", result, inputs, layout)


# What a program may not do.


@contextlib.contextmanager
def explaining_functions_in(params: Mapping[str, Any]) -> Iterator[None]:
    """Within it, the error of a coefficient that takes a function in `params` for a number shows a program instead."""
    try:
        yield
    except ModelError as error:
        names = [name for name, value in params.items() if isinstance(value, Function)]
        if not names or "function" not in str(error.__cause__):
            raise
        raise ModelError(
            f"{error}\nA function in params, such as {names[0]!r}, is handed to coefficients for them to call. "
            f"For a parameter that depends on others, make the whole of params a NumPyro program:{PROGRAM_EXAMPLE}"
        ) from error


def _refuse_arguments(program: Callable[[], Any]) -> None:
    try:
        inspect.signature(program).bind()
    except TypeError as error:
        raise ModelError(
            f"params is a function, so it must be a NumPyro program that needs no argument, but it is {error}. "
            "Bind that with functools.partial."
        ) from None


def _check_message(interventions: Collection[str], message: Message) -> None:
    """Raises if a program uses randomness that is no site of its own, or changes a site in a way that is not seen."""
    if message["type"] == "control_flow":
        raise ModelError(
            "params uses NumPyro's scan or cond. Draw all the steps as one site, and compute from them with "
            "jnp.cumsum, jax.lax.scan or jnp.where."
        )
    if message["type"] == "prng_key" or (message["type"] == "sample" and message["scale"] is not None):
        raise ModelError(
            "params takes a key, hides a site, subsamples a plate or scales a density. Give each random number a "
            "plain numpyro.sample site."
        )
    if "_intervener_id" in message and message["name"] not in interventions:  # `do` marks the sites that it sets
        raise ModelError(
            f"params applies `do` to {message['name']!r} within the program, where the model cannot see its value: "
            "write params=numpyro.handlers.do(program, data)."
        )


def _check_same(name: str, returned: Any, value: Array) -> None:
    """Raises if a program returns another value under the name of one of its sites."""
    if returned is not value and not is_traced(returned, value) and not np.array_equal(returned, value):
        raise ModelError(f"params returns {name!r}, and has a site of that name with another value: rename one.")
