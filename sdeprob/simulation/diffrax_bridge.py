"""Models to and from Diffrax terms, and Diffrax's solvers as our scheme.

A *term* is Diffrax's: an `ODETerm` for a drift, a `ControlTerm` for a diffusion with its Brownian path, or a
`MultiTerm` of those.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.tree_util import PyTreeDef
from jaxtyping import Float, PyTree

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

_ROUNDING = 1e-4  # by which a solver's step of `dX = dW` may miss an increment of 1


def to_terms(
    problem: FullProblem, brownian_path: diffrax.AbstractPath | None, *, stratonovich: bool
) -> diffrax.AbstractTerm:
    """Returns the problem's drift and diffusion as Diffrax terms, which act on states in the user's form.

    Boundaries and rewards are left out, as `Model.to_diffrax` says. Jumps and updates move the state, so a problem that
    has them is refused. `stratonovich` says in which calculus the caller's solver will read the drift.
    """
    require_markov(problem, "to_diffrax")
    if problem.jumps:
        raise ModelError("Diffrax terms cannot hold jumps. For the motion between them, use model.replace(jumps=[]).")
    if any(dated.update for dated in problem.dated):
        raise ModelError(
            "Diffrax terms cannot hold updates. For the motion between them, use model.replace(events=[])."
        )
    layout = problem.layout
    noise = problem.noise

    def point_at(t: Any, state: PyTree) -> Point:
        # A solver's step may overshoot 0 in a nonnegative component, where a coefficient may be undefined.
        return problem.floored(Point(t, layout.flatten("y0", state)))

    def drift(t: Any, state: PyTree, args: PyTree) -> PyTree:
        return layout.unflatten(problem.drift(point_at(t, state), stratonovich=stratonovich))

    if noise is None:
        return diffrax.ODETerm(drift)
    increment_form = getattr(brownian_path, "shape", None)  # a `ShapeDtypeStruct`, if the path gives one array
    noise_shape = getattr(increment_form, "shape", None)
    if brownian_path is None or noise_shape is None or math.prod(noise_shape) != noise.count:
        raise ModelError(
            f"brownian_path must be a Diffrax Brownian path of shape ({noise.count},), "
            "one entry for each of the model's independent Brownian motions."
        )

    def with_noise_axes_last(part: jax.Array) -> jax.Array:
        """Turns the axes `(motion, *part)` into `(*part, *noise)`, which `_SharedControlTerm.prod` contracts."""
        return jnp.moveaxis(part, 0, -1).reshape(part.shape[1:] + noise_shape)

    def diffusion(t: Any, state: PyTree, args: PyTree) -> PyTree:
        columns = layout.unflatten(noise.matrix(point_at(t, state)).T)  # with the motions on each part's first axis
        return jax.tree.map(with_noise_axes_last, columns)

    return diffrax.MultiTerm(diffrax.ODETerm(drift), _SharedControlTerm(diffusion, brownian_path))


class _SharedControlTerm(diffrax.ControlTerm):
    """Drives every part of a dict state with one array of noise, which `ControlTerm` cannot."""

    def prod(self, vf: PyTree, control: Array) -> PyTree:
        return jax.tree.map(lambda part: jnp.tensordot(part, control, jnp.ndim(control)), vf)


def from_terms(
    terms: diffrax.AbstractTerm, y0: PyTree, args: PyTree
) -> tuple[PyTree, OfTimeAndState, OfTimeAndState | None]:
    """Returns the start, the drift and the diffusion that the terms stand for, as `Model` takes them."""
    single_terms = _single_terms(terms)
    x0, form = _start_and_form(single_terms[0], y0, args)
    layout = Layout.of(values.constant("x0", x0))
    drift_terms = [term for term in single_terms if isinstance(term, diffrax.ODETerm)]
    noise_terms = [term for term in single_terms if not isinstance(term, diffrax.ODETerm)]
    groups = _grouped_by_brownian_path(noise_terms)
    drift = _Drift(drift_terms, args, layout, form)
    diffusion = _DiffusionMatrix(groups, args, layout, form) if groups else None
    return x0, drift, diffusion


def _single_terms(terms: diffrax.AbstractTerm) -> list[diffrax.AbstractTerm]:
    """Returns the terms in one list, with every `MultiTerm` unpacked."""
    if not isinstance(terms, diffrax.MultiTerm):
        return [terms]
    single_terms = []
    for term in terms.terms:
        single_terms += _single_terms(term)
    return single_terms


def _grouped_by_brownian_path(terms: list[Any]) -> list[list[diffrax.ControlTerm]]:
    """Returns the terms in groups that have equal Brownian paths, and so share their noise.

    Two terms on one path are driven by the same motions, so their matrices add. Terms on different paths are
    independent, so their matrices go side by side.
    """
    groups: list[list[diffrax.ControlTerm]] = []
    for term in terms:
        if not isinstance(getattr(term, "control", None), diffrax.AbstractBrownianPath):
            raise ModelError(f"terms may hold ODETerms, and ControlTerms on Brownian paths; got {term!r}.")
        for group in groups:
            if eqx.tree_equal(_keys_as_data(group[0].control), _keys_as_data(term.control)):
                group.append(term)
                break
        else:
            groups.append([term])
    return groups


def _keys_as_data(tree: PyTree) -> PyTree:
    """Returns the tree with its random keys as arrays of integers, which can be compared."""

    def is_key(leaf: Any) -> bool:
        return eqx.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def _start_and_form(term: diffrax.AbstractTerm, y0: PyTree, args: PyTree) -> tuple[PyTree, PyTreeDef | None]:
    """Returns `y0` as `Model` takes it, and the structure in which the terms take a state, if that is another one.

    A tuple or a list may be one array, or may hold several parts. It holds parts if the term gives one value for each,
    and the model then has them in a dict. An array or a dict needs no change, and its structure is given as `None`.

    For `y0 = (1.0, 0.0)`, a term that returns `(y[1], -y[0])` gives the start `{"x[0]": 1.0, "x[1]": 0.0}`. A term that
    returns an array, or that cannot take a tuple, leaves `y0` as it is.
    """
    if not isinstance(y0, tuple | list):
        return y0, None
    leaves, form = jax.tree.flatten(y0)
    try:
        in_parts = jax.tree.unflatten(form, [as_float(leaf) for leaf in leaves])
        vector_field = jax.eval_shape(lambda y: term.vf(0.0, y, args), in_parts)
    except (TypeError, AttributeError):  # the terms treat it as one array
        return y0, None
    if not isinstance(vector_field, tuple | list) or len(jax.tree.leaves(vector_field)) != len(leaves):
        return y0, None
    names = getattr(y0, "_fields", ())  # those of a named tuple
    if len(names) != len(leaves):
        names = tuple_keys(len(leaves))
    return dict(zip(names, leaves, strict=True)), form


def _in_form_of_terms(layout: Layout, form: PyTreeDef | None, state: PyTree) -> PyTree:
    """Returns a model's state in the structure that the terms take."""
    if form is None:
        return state
    parts = layout.parts(layout.flatten("x", state))
    return form.unflatten(parts.values())


def _flattened(layout: Layout, form: PyTreeDef | None, value: PyTree) -> Float[Array, " d"]:
    """Returns a value that the terms give, in the order of the model's flat state."""
    if form is not None:
        value = dict(zip(layout.keys, jax.tree.leaves(value), strict=True))
    return layout.flatten("terms", value)


class _Drift(OfTimeAndState):
    """The sum of the vector fields of some `ODETerm`s. `form` is as `_start_and_form` gives it."""

    terms: list[diffrax.ODETerm]
    args: PyTree
    layout: Layout = eqx.field(static=True)
    form: PyTreeDef | None = eqx.field(static=True)

    def __call__(self, t: Any, state: PyTree) -> PyTree:
        total = jnp.zeros(self.layout.size)
        for term in self.terms:
            vector_field = term.vf(t, _in_form_of_terms(self.layout, self.form, state), self.args)
            total = total + _flattened(self.layout, self.form, vector_field)
        return self.layout.parts(total)


class _DiffusionMatrix(OfTimeAndState):
    """The matrix of some `ControlTerm`s, in which each group that shares a Brownian path has columns of its own."""

    groups: list[list[diffrax.ControlTerm]]
    args: PyTree
    layout: Layout = eqx.field(static=True)
    form: PyTreeDef | None = eqx.field(static=True)

    def __call__(self, t: Any, state: PyTree) -> NoiseMatrix:
        state = _in_form_of_terms(self.layout, self.form, state)
        return NoiseMatrix(jnp.concatenate([self._columns(group, t, state) for group in self.groups], axis=1))

    def _columns(self, group: list[Any], t: Any, state: PyTree) -> Float[jax.Array, "d motion"]:
        """Returns how the group's terms move the state, for a unit increment of each entry of their Brownian path.

        A term's `vf` may be a matrix, a pytree or a linear operator. Its `vf_prod` is linear in the increment whichever
        it is, so the columns are read from that.
        """
        zero_increment = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), group[0].control.shape)
        flat_increment, unravel = ravel_pytree(zero_increment)

        def response(increment: jax.Array) -> Any:
            moves = (term.vf_prod(t, state, self.args, unravel(increment)) for term in group)
            return sum(_flattened(self.layout, self.form, move) for move in moves)

        return jax.vmap(response, out_axes=1)(jnp.eye(flat_increment.size))


class _OneIncrement(diffrax.AbstractBrownianPath):
    """A Brownian path that knows only the step being taken, and gives its increment whatever times it is asked for."""

    increment: Array
    area: Array
    levy_area: type = eqx.field(static=True)

    t0 = -math.inf
    t1 = math.inf

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        if not use_levy:
            return self.increment
        if self.levy_area is diffrax.BrownianIncrement:
            return diffrax.BrownianIncrement(t1 - t0, self.increment)
        return diffrax.SpaceTimeLevyArea(t1 - t0, self.increment, self.area)


class DiffraxScheme(eqx.Module):
    """A `Scheme` that steps a Diffrax solver with our noise, and gives it the drift in the solver's own calculus."""

    solver: Any

    def unsupported(self, problem: FullProblem) -> str | None:
        """Refuses a method for additive noise if the noise is not, and a solver that takes steps within a step."""
        if self._needs_additive_noise and problem.noise is not None and problem.noise.amplitude.reads("x"):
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
        return self._is_stochastic_runge_kutta

    def step(
        self, problem: FullProblem, start: Point, ahead: Point, length: Array, drawn: Increments
    ) -> Float[Array, " d"]:
        """Returns the next state. With no noise, the solver gets one Brownian motion that moves nothing."""
        noise = problem.noise
        stratonovich = not isinstance(self.solver, diffrax.AbstractItoSolver)

        def as_vector_field(coefficient: Callable[[Point], Array]) -> Callable[..., Array]:
            return lambda t, x, args: coefficient(problem.confined(start._replace(t=t, x=x)))

        drift = as_vector_field(lambda point: problem.drift(point, stratonovich=stratonovich))
        if noise is None:
            increment = area = jnp.zeros(1)
            diffusion = as_vector_field(lambda point: jnp.zeros((len(start.x), 1)))
        else:
            increment = jnp.sqrt(length) * drawn.brownian
            area = jnp.sqrt(length / 12) * drawn.area  # a space-time Lévy area has the variance `length / 12`
            diffusion = as_vector_field(noise.matrix)
        return self.stepped(drift, diffusion, increment, area, start, length)

    def stepped(
        self,
        drift: Callable[..., Array],
        diffusion: Callable[..., Array],
        increment: Float[Array, " motion"],
        area: Float[Array, " motion"],
        start: Point,
        length: Array,
    ) -> Float[jax.Array, " d"]:
        """Returns the state after one step of the solver, for two vector fields and the step's Brownian increments.

        The solver's own state is made afresh and then dropped, since a `Scheme` carries nothing between steps, and an
        event may move the path there.
        """
        levy_area = diffrax.SpaceTimeLevyArea if self._is_stochastic_runge_kutta else diffrax.BrownianIncrement
        path = _OneIncrement(increment=increment, area=area, levy_area=levy_area)
        terms: diffrax.AbstractTerm = diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(diffusion, path))
        end_time = start.t + length
        args = None
        made_jump = False
        solver_state = self.solver.init(terms, start.t, end_time, start.x, args)
        end_state, *_ = self.solver.step(terms, start.t, end_time, start.x, args, solver_state, made_jump)
        return end_state

    @property
    def _is_stochastic_runge_kutta(self) -> bool:
        return isinstance(self.solver, diffrax.AbstractSRK)

    @property
    def _needs_additive_noise(self) -> bool:
        # Diffrax does not export the class that marks a method for additive noise.
        return self._is_stochastic_runge_kutta and type(self.solver.tableau.coeffs_w).__name__ == "AdditiveCoeffs"


@functools.lru_cache(16)
def _takes_one_increment(scheme: DiffraxScheme) -> bool:
    """Whether a step of `dX = dW` moves by the increment, which it does not if the solver takes steps within it.

    `_OneIncrement` gives the whole increment for any interval. A solver that takes two half steps, such as
    `diffrax.HalfSolver`, would add it twice and give a wrong law with no error.
    """

    def after_a_unit_step() -> jax.Array:
        zero = jnp.zeros(1)
        return scheme.stepped(
            drift=lambda t, x, args: 0 * x,
            diffusion=lambda t, x, args: jnp.ones((1, 1)),
            increment=zero + 1,
            area=zero,
            start=Point(zero[0], zero),
            length=zero[0] + 1,
        )

    with jax.core.eval_context():
        moved = float(jax.jit(after_a_unit_step)()[0])
    return abs(moved - 1) < _ROUNDING


def check_integrator(solver: object) -> None:
    """Raises a `ValueError` unless this is a Diffrax solver for general SDEs, which one for Langevin's alone is not."""
    is_sde_solver = isinstance(solver, diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver)
    if not is_sde_solver or isinstance(solver, diffrax.AbstractFosterLangevinSRK):
        raise ValueError(
            "integrator must be an instance of a general Diffrax SDE solver, such as diffrax.Heun(), "
            f"diffrax.Euler() or diffrax.ShARK(); got {solver!r}."
        )
