"""The mean `V` and the variance `s²` of the return, by Galerkin's method on a scattered basis. They solve

    (β - L - ∂/∂t) V = r + λ E[R],        (2β - L - ∂/∂t) s² = |σᵀ∇V|² + λ E[(R + V(x + J) - V(x))²],

where jumps come at the rate `λ`, move the state by `J` and pay `R`. A stationary problem takes one linear solve for
each. Any other is marched back from its last time, by SDIRK2.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob._runtime.host_or_compiled import held_constant, host_or_compiled, recomputed, scan, solver_of
from sdeprob.pde.sdirk import GAMMA, sdirk2_step
from sdeprob.solvers.bellman.basis import PLACING_STATES, BasisMotion, Coordinates, ScatteredBasis, polynomial_count
from sdeprob.solvers.bellman.generator.galerkin import Collocation, generated, least_penalty, variance_rates
from sdeprob.solvers.bellman.generator.tables import ModelTables, TabulatedModel, operator_reads_time
from sdeprob.solvers.bellman.nodes import ScatteredNodes

_PILOT_NODES_PER_POLYNOMIAL = 8  # at the least
_PILOT_PENALTY = 1e-5  # on the squared weights of the pilot
_LEAST_SQUARES = 0.4  # the weight of the least-squares test functions, beside 1 for Galerkin's


@partial(host_or_compiled, static_argnames="count")
def placed_basis(model: TabulatedModel, nodes: ScatteredNodes, count: int) -> ScatteredBasis:
    """Returns a basis of `count` functions that suits the nodes, and a first guess at the mean on polynomials alone.

    The guess is stationary, as if any horizon came at an exponential time: it solves `(ρ - L) V = r + ρ g`, for the
    nodes' rate `ρ` and the terminal reward `g`.
    """
    # The exact solution does not depend on the basis, so no gradient passes through its placement.
    model = held_constant(model)
    xp = namespace(model.problem.t0, nodes)
    coordinates = Coordinates.of(nodes.states, model.problem.layout.periods)
    basis = ScatteredBasis.of_polynomials(coordinates, polynomial_count(len(coordinates.centre), count))
    states = nodes.states[: max(_PILOT_NODES_PER_POLYNOMIAL * basis.count, PLACING_STATES)]
    points = Collocation.on(model, states, coordinates.weight(states))

    tables = points.tables(model.problem.t0)
    values, changes = generated(model, basis, tables)
    test = values.T * points.weights
    reflection = points.reflection(partial(BasisMotion, basis), tables)
    matrix = test @ (nodes.rate * values - changes) - reflection.generator
    penalty = _PILOT_PENALTY * nodes.rate * np.eye(basis.count)
    guess = solver_of(matrix + penalty)(test @ (tables.income + nodes.rate * tables.terminal) + reflection.income)
    # The guess only orients the ridges, so one that has failed is replaced by zeros.
    return ScatteredBasis.around(coordinates, xp.nan_to_num(guess, posinf=0, neginf=0), nodes.states, count)


@host_or_compiled
def solve_moments(
    model: TabulatedModel, basis: ScatteredBasis, nodes: ScatteredNodes, times: Float[Array, " time"] | None
) -> Float[Array, "time 2 function"]:
    """Returns the weights of the mean and of the variance at each time. With no `times` they are stationary."""
    points = Collocation.on(model, nodes.states, basis.coordinates.weight(nodes.states))
    if times is None:
        return _stationary_moments(points, basis, nodes.rate)[None]
    return _MomentsInTime(points, basis, nodes.rate).march(times)


def _stationary_moments(points: Collocation, basis: ScatteredBasis, rate: Array) -> Float[Array, "2 function"]:
    """Returns the weights of the two stationary moments.

    The test functions are `ψ` plus a multiple of `(β - L) ψ`, which alone would give least squares. With those, a few
    stray nodes cannot make the system nearly singular.
    """
    model = points.model
    tables = points.tables(model.problem.t0)
    values, changes = generated(model, basis, tables)
    discounted = tables.discount_rate[:, None] * values  # `β ψ`
    image = discounted - changes  # `(β - L) ψ`
    # Dividing by the rate gives both parts the same units.
    test = (values + _LEAST_SQUARES / rate * image).T * points.weights
    reflection = points.reflection(partial(BasisMotion, basis), tables)

    mean_matrix = test @ image - reflection.generator + rate * least_penalty() * np.eye(basis.count)
    mean = solver_of(mean_matrix)(test @ tables.income + reflection.income)
    # The variance has the operator `2β - L = (β - L) + β`, and the same test functions.
    source = variance_rates(model, basis, tables, mean[:, None])[:, 0]
    return namespace(mean).stack([mean, solver_of(mean_matrix + test @ discounted)(test @ source)])


class _Steps(NamedTuple):
    """Some steps in time. Both stages of a step read the coefficients at its middle."""

    middles: Float[Array, " step"]
    lengths: Float[Array, " step"]


class _MomentsInTime:
    """The two equations, projected onto a basis `ψ`.

    In the time `τ` that runs backwards, the weights `c` of each moment solve `M dc/dτ = b - A c`. There `M = ⟨ψ, ψ⟩`,
    `A` is `⟨ψ, (β - L) ψ⟩` or `⟨ψ, (2β - L) ψ⟩`, and `b` is the moment's source. A stage of a step of length `h` solves

        (M + GAMMA h A) c = M start + GAMMA h b.

    Args:
        rate: That of the nodes' measure, which turns the penalty on the squared weights into a rate.
    """

    def __init__(self, points: Collocation, basis: ScatteredBasis, rate: Array):
        self._points = points
        self._model = points.model
        self._basis = basis
        self._rate = rate
        self._values = basis(points.states)
        self._test = self._values.T * points.weights
        self._gram = self._test @ self._values
        # The penalty keeps this regular, although the basis is nearly dependent.
        self._mass = self._gram + least_penalty() * np.eye(basis.count)

    def march(self, times: Float[Array, " time"]) -> Float[Array, "time 2 function"]:
        """Returns the weights at each time, by steps back from the last."""
        xp = namespace(times, self._mass)
        last = self._model.without_jumps(times[-1], self._points.states)
        # With no horizon the last reward is taken to go on for ever.
        paid = divide(last.reward, last.discount_rate) if self._model.problem.horizon is None else last.terminal
        final_mean = solver_of(self._mass)(self._test @ paid)
        # The variance at the last time is 0, since what is paid then is a function of the state.
        final = xp.stack([final_mean, 0 * final_mean])
        steps = _Steps((times[1:] + times[:-1]) / 2, xp.diff(times))

        def one_step(later: Array, step: _Steps) -> tuple[Array, Array]:
            earlier = self._through(later, _Steps(step.middles[None], step.lengths[None]))[0]
            return earlier, earlier

        if operator_reads_time(self._model.problem):
            _, earlier = scan(recomputed(one_step), final, steps, reverse=True)
        else:
            earlier = self._through(final, steps)
        return xp.concatenate([earlier, final[None]])

    def _through(self, later: Float[Array, "2 function"], steps: _Steps) -> Float[Array, "step 2 function"]:
        """Returns the moments at the start of each of these steps, which all have one generator.

        The mean goes first, so that one pass over the nodes gives the variance's source at every stage.
        """
        model = self._model
        tables = self._points.tables(steps.middles[0])
        reflection = self._points.reflection(partial(BasisMotion, self._basis), tables)
        _, changes = generated(model, self._basis, tables)
        generator = self._test @ changes + reflection.generator - self._rate * (self._mass - self._gram)
        discount = tables.discount_rate[0] * self._gram
        if not model.problem.has_constant_discount:
            discount = (self._test * tables.discount_rate) @ self._values

        def mean_sources(t: Array) -> tuple[Array, Array]:
            now: ModelTables = tables
            income = reflection.income
            if model.problem.changes_in_time and not operator_reads_time(model.problem):
                now = model.without_jumps(t, tables.states)._replace(landings=tables.landings)
                income = self._points.reflection(partial(BasisMotion, self._basis), now).income
            source = self._test @ now.income + income
            return source, source

        stages = self._stages(discount - generator, later[0], steps.lengths, mean_sources, steps.middles)
        at_nodes = variance_rates(model, self._basis, tables, stages.reshape(-1, self._basis.count).T)
        sources = (self._test @ at_nodes).T.reshape(stages.shape)
        variances = self._stages(2 * discount - generator, later[1], steps.lengths, lambda pair: pair, sources)
        return namespace(stages).stack([stages[:, 1], variances[:, 1]], 1)

    def _stages(
        self, matrix: Array, later: Array, lengths: Array, sources_of: Callable[[Array], Any], inputs: Array
    ) -> Float[Array, "step 2 function"]:
        """Returns one moment after each stage of each step. `sources_of` takes a step's input to its two sources."""

        def solver_for(length: Array) -> Callable[[Array], Array]:
            return solver_of(self._mass + GAMMA * length * matrix)

        # If nothing depends on time, all steps have one length, and share their factors.
        shared_solver = None if self._model.problem.changes_in_time else solver_for(lengths[0])

        def step_back(later: Any, row: tuple[Array, Array]) -> tuple[Array, Array]:
            length, its_input = row
            solve = shared_solver or solver_for(length)
            sources = sources_of(its_input)
            stages = []

            def solve_stage(stage: int, start: Any) -> Any:
                stages.append(solve(self._mass @ start + GAMMA * length * sources[stage]))
                return stages[-1]

            return sdirk2_step(solve_stage, later), namespace(stages).stack(stages)

        return scan(recomputed(step_back), later, (lengths, inputs), reverse=True)[1]
