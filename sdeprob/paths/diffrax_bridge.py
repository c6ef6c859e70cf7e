"""Models to and from Diffrax terms, and Diffrax's solvers as our scheme."""

import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from sdeprob.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.paths.increments import Increments
from sdeprob.problem.binding import OfTimeAndState
from sdeprob.problem.builder import NoiseMatrix
from sdeprob.problem.generator import require_markov
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point


def to_terms(problem: FullProblem, brownian_path: Any, *, stratonovich: bool) -> diffrax.AbstractTerm:
    """Terms that act on states in the user's form."""
    require_markov(problem, "to_diffrax")
    if problem.jumps:
        raise ModelError("Diffrax terms cannot hold jumps. For the motion between them, use model.replace(jumps=[]).")
    if any(dated.update for dated in problem.dated):
        raise ModelError(
            "Diffrax terms cannot hold updates. For the motion between them, use model.replace(events=[])."
        )
    layout, noise = problem.layout, problem.noise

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


def from_terms(terms: Any, layout: Layout, args: Any) -> tuple[OfTimeAndState, OfTimeAndState | None]:
    """The drift and the diffusion that the terms stand for."""
    listed = _unpacked(terms)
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
    return _Drift(drifts, args), _Diffusion(groups, args, layout) if groups else None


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

    def __call__(self, t: Array, state: Any) -> Any:
        parts = [term.vf(t, state, self.args) for term in self.terms]
        return jax.tree.map(lambda like, *each: sum(map(jnp.asarray, each), 0 * like), state, *parts)


class _Diffusion(OfTimeAndState):
    groups: list[list[Any]]
    args: Any
    layout: Layout = eqx.field(static=True)

    def __call__(self, t: Array, state: Any) -> NoiseMatrix:
        return NoiseMatrix(jnp.concatenate([self._columns(group, t, state) for group in self.groups], axis=1))

    def _columns(self, group: list[Any], t: Array, state: Any) -> Array:
        zeros = jax.tree.map(lambda spec: jnp.zeros(spec.shape), group[0].control.shape)
        flat, restore = ravel_pytree(zeros)

        def response(increment: Array) -> Array:
            moves = (term.vf_prod(t, state, self.args, restore(increment)) for term in group)
            return sum(self.layout.flatten("terms", move) for move in moves)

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
        return None

    def uses_areas(self, problem: FullProblem) -> bool:
        return isinstance(self.solver, diffrax.AbstractSRK)

    def step(self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments) -> Array:
        noise, stratonovich = problem.noise, not isinstance(self.solver, diffrax.AbstractItoSolver)

        def field(function: Callable[[Point], Array]) -> Callable[..., Array]:
            return lambda t, x, _: function(problem.confined(start._replace(t=t, x=x)))

        drift = diffrax.ODETerm(field(lambda point: problem.drift(point, stratonovich=stratonovich)))
        if noise is None:
            increment = area = jnp.zeros(1)
            diffusion = field(lambda point: jnp.zeros((len(start.x), 1)))
        else:
            increment, area = jnp.sqrt(length) * drawn.brownian, jnp.sqrt(length / 12) * drawn.area
            diffusion = field(noise.matrix)
        kind = diffrax.SpaceTimeLevyArea if self.uses_areas(problem) else diffrax.BrownianIncrement
        terms: Any = diffrax.MultiTerm(
            drift, diffrax.ControlTerm(diffusion, _OneIncrement(increment=increment, area=area, levy_area=kind))
        )
        arguments = (terms, start.t, start.t + length, start.x, None)
        return self.solver.step(*arguments, self.solver.init(*arguments), False)[0]


def check_integrator(solver: Any) -> None:
    is_sde_solver = isinstance(solver, diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver)
    if not is_sde_solver or isinstance(solver, diffrax.AbstractFosterLangevinSRK):
        raise ValueError(
            "integrator must be an instance of a general Diffrax SDE solver, such as diffrax.Heun(), "
            f"diffrax.Euler() or diffrax.ShARK(); got {solver!r}."
        )
