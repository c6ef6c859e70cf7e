"""Models to and from Diffrax terms, and Diffrax's solvers as our scheme."""

import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from sdeprob._runtime.arrays import Array, as_float
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.binding import OfTimeAndState
from sdeprob.problem.builder import NoiseMatrix
from sdeprob.problem.generator import require_markov
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout, tuple_keys
from sdeprob.problem.tracing import Point
from sdeprob.simulation.increments import Increments


def to_terms(problem: FullProblem, brownian_path: Any, *, stratonovich: bool) -> diffrax.AbstractTerm:
    """Terms that act on states in the user's form."""
    require_markov(problem, "to_diffrax")
    if problem.jumps:
        raise ModelError("Diffrax terms cannot hold jumps. For the motion between them, use model.replace(jumps=[]).")
    if any(dated.update for dated in problem.dated):
        raise ModelError(
            "Diffrax terms cannot hold updates. For the motion between them, use model.replace(events=[])."
        )
    layout = problem.layout
    noise = problem.noise

    def at(t: Array, state: Any) -> Point:
        return problem.floored(Point(t, layout.flatten("y0", state)))

    drift = diffrax.ODETerm(lambda t, y, _: layout.unflatten(problem.drift(at(t, y), stratonovich=stratonovich)))
    if noise is None:
        return drift
    shape = getattr(getattr(brownian_path, "shape", None), "shape", None)
    if shape is None or math.prod(shape) != noise.count:
        raise ModelError(
            f"brownian_path must be a Diffrax Brownian path of shape ({noise.count},), "
            "one entry for each of the model's independent Brownian motions."
        )

    def diffusion(t: Array, state: Any, _: Any) -> Any:
        columns = layout.unflatten(noise.matrix(at(t, state)).T)
        return jax.tree.map(lambda part: jnp.moveaxis(part, 0, -1).reshape(part.shape[1:] + shape), columns)

    return diffrax.MultiTerm(drift, _SharedControlTerm(diffusion, brownian_path))


class _SharedControlTerm(diffrax.ControlTerm):
    """Drives every part of a dict state with one array of noise, which `ControlTerm` cannot."""

    def prod(self, vf: Any, control: Array) -> Any:
        return jax.tree.map(lambda part: jnp.tensordot(part, control, jnp.ndim(control)), vf)


def from_terms(terms: Any, y0: Any, args: Any) -> tuple[Any, OfTimeAndState, OfTimeAndState | None]:
    """The start, the drift and the diffusion that the terms stand for."""
    listed = _unpacked(terms)
    (x0, form) = _start(_unpacked(terms)[0], y0, args)
    layout = Layout.of(values.constant("x0", x0))
    drifts = [term for term in listed if isinstance(term, diffrax.ODETerm)]
    groups: list[list[Any]] = []  # terms that share a Brownian path share its noise
    for term in listed:
        if isinstance(term, diffrax.ODETerm):
            continue
        if not isinstance(getattr(term, "control", None), diffrax.AbstractBrownianPath):
            raise ModelError(f"terms may hold ODETerms, and ControlTerms on Brownian paths; got {term!r}.")
        shared = [
            group for group in groups if eqx.tree_equal(_keys_as_data(group[0].control), _keys_as_data(term.control))
        ]
        if shared:
            shared[0].append(term)
        else:
            groups.append([term])
    return x0, _Drift(drifts, args, layout, form), _Diffusion(groups, args, layout, form) if groups else None


def _start(term: Any, y0: Any, args: Any) -> tuple[Any, Any]:
    """As `Model` takes it; and the structure in which the terms take a state, unless that is an array or a dict."""
    leaves, form = jax.tree.flatten(y0)
    if not isinstance(y0, tuple | list):
        return y0, None
    try:
        given = jax.eval_shape(lambda y: term.vf(0.0, y, args), jax.tree.unflatten(form, list(map(as_float, leaves))))
    except (TypeError, AttributeError):  # the terms treat it as one array
        return y0, None
    if not isinstance(given, tuple | list) or len(jax.tree.leaves(given)) != len(leaves):
        return y0, None
    names = getattr(y0, "_fields", ())
    return dict(zip(names if len(names) == len(leaves) else tuple_keys(len(leaves)), leaves, strict=True)), form


def _for_terms(layout: Layout, form: Any, state: Any) -> Any:
    return state if form is None else form.unflatten(layout.parts(layout.flatten("x", state)).values())


def _flat(layout: Layout, form: Any, value: Any) -> Array:
    return layout.flatten(
        "terms", value if form is None else dict(zip(layout.keys, jax.tree.leaves(value), strict=True))
    )


def _keys_as_data(tree: Any) -> Any:
    def is_key(leaf: Any) -> bool:
        return eqx.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def _unpacked(terms: Any) -> list[Any]:
    if isinstance(terms, diffrax.MultiTerm):
        return [inner for term in terms.terms for inner in _unpacked(term)]
    return [terms]


class _Drift(OfTimeAndState):
    terms: list[Any]
    args: Any
    layout: Layout = eqx.field(static=True)
    form: Any = eqx.field(static=True)

    def __call__(self, t: Array, state: Any) -> Any:
        layout = self.layout
        form = self.form
        parts = (_flat(layout, form, term.vf(t, _for_terms(layout, form, state), self.args)) for term in self.terms)
        return layout.parts(sum(parts, jnp.zeros(layout.size)))


class _Diffusion(OfTimeAndState):
    groups: list[list[Any]]
    args: Any
    layout: Layout = eqx.field(static=True)
    form: Any = eqx.field(static=True)

    def __call__(self, t: Array, state: Any) -> NoiseMatrix:
        state = _for_terms(self.layout, self.form, state)
        return NoiseMatrix(jnp.concatenate([self._columns(group, t, state) for group in self.groups], axis=1))

    def _columns(self, group: list[Any], t: Array, state: Any) -> Array:
        zeros = jax.tree.map(lambda spec: jnp.zeros(spec.shape), group[0].control.shape)
        flat, restore = ravel_pytree(zeros)

        def response(increment: Array) -> Array:
            moves = (term.vf_prod(t, state, self.args, restore(increment)) for term in group)
            return sum(_flat(self.layout, self.form, move) for move in moves)

        return jax.vmap(response, out_axes=1)(jnp.eye(flat.size))


class _OneIncrement(diffrax.AbstractBrownianPath):
    """A Brownian path that knows only the step being taken."""

    increment: Array
    area: Array
    levy_area: type = eqx.field(static=True)

    t0 = -math.inf
    t1 = math.inf

    def evaluate(self, t0: Array, t1: Array = None, left: bool = True, use_levy: bool = False) -> Any:
        if not use_levy:
            return self.increment
        if self.levy_area is diffrax.BrownianIncrement:
            return diffrax.BrownianIncrement(t1 - t0, self.increment)
        return diffrax.SpaceTimeLevyArea(t1 - t0, self.increment, self.area)


class DiffraxScheme(eqx.Module):
    """Steps a Diffrax solver with our noise, and with the drift in the calculus that it converges to."""

    solver: Any

    def unsupported(self, problem: FullProblem) -> str | None:
        # Diffrax does not export the class that marks a method for additive noise.
        kind = type(self.solver.tableau.coeffs_w).__name__ if self.uses_areas(problem) else None
        if kind == "AdditiveCoeffs" and problem.noise and problem.noise.amplitude.reads("x"):
            return (
                f"integrator={type(self.solver).__name__}() needs a diffusion that does not depend on the state; "
                "use diffrax.GeneralShARK(), or leave integrator out"
            )
        if not _takes_one_increment(self):
            return (
                f"integrator={type(self.solver).__name__} reads the noise within a step, where there is only one "
                "increment; give a plain solver such as diffrax.Heun(), since the error is estimated anyway"
            )
        return None

    def uses_areas(self, problem: FullProblem) -> bool:
        return isinstance(self.solver, diffrax.AbstractSRK)

    def step(self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments) -> Array:
        noise = problem.noise
        stratonovich = not isinstance(self.solver, diffrax.AbstractItoSolver)

        def field(function: Callable[[Point], Array]) -> Callable[..., Array]:
            return lambda t, x, _: function(problem.confined(start._replace(t=t, x=x)))

        drift = diffrax.ODETerm(field(lambda point: problem.drift(point, stratonovich=stratonovich)))
        if noise is None:
            increment = area = jnp.zeros(1)
            diffusion = field(lambda point: jnp.zeros((len(start.x), 1)))
        else:
            increment = jnp.sqrt(length) * drawn.brownian
            area = jnp.sqrt(length / 12) * drawn.area
            diffusion = field(noise.matrix)
        return self.stepped(drift, diffusion, increment, area, start, length)

    def stepped(self, drift: Any, diffusion: Any, increment: Array, area: Array, start: Point, length: Array) -> Array:
        has_areas = isinstance(self.solver, diffrax.AbstractSRK)
        path = _OneIncrement(increment, area, diffrax.SpaceTimeLevyArea if has_areas else diffrax.BrownianIncrement)
        terms: Any = diffrax.MultiTerm(drift, diffrax.ControlTerm(diffusion, path))
        arguments = (terms, start.t, start.t + length, start.x, None)
        return self.solver.step(*arguments, self.solver.init(*arguments), False)[0]


@functools.lru_cache(16)
def _takes_one_increment(scheme: DiffraxScheme) -> bool:
    """Whether a step of `dX = dW` moves by the increment, as it does not if the solver takes steps within it."""

    def moved() -> Array:
        zero = jnp.zeros(1)
        drift = diffrax.ODETerm(lambda t, x, _: 0 * x)
        return scheme.stepped(drift, lambda *_: jnp.ones((1, 1)), zero + 1, zero, Point(zero[0], zero), zero[0] + 1)

    with jax.core.eval_context():
        return abs(float(jax.jit(moved)()[0]) - 1) < 1e-4


def check_integrator(solver: Any) -> None:
    is_sde_solver = isinstance(solver, diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver)
    if not is_sde_solver or isinstance(solver, diffrax.AbstractFosterLangevinSRK):
        raise ValueError(
            "integrator must be an instance of a general Diffrax SDE solver, such as diffrax.Heun(), "
            f"diffrax.Euler() or diffrax.ShARK(); got {solver!r}."
        )
