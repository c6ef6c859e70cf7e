"""The mean `V` and the variance `s²` of the return, by Galerkin's method on a scattered basis. They solve

    (β - L - ∂/∂t) V = r,        (2β - L - ∂/∂t) s² = |σᵀ∇V|².

A stationary problem takes one linear solve for each. Any other is marched back from its last time, by SDIRK2.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.pde.sdirk import GAMMA, sdirk2_step
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.basis import PLACING_STATES, Coordinates, ScatteredBasis, polynomial_count, polynomials
from sdeprob.solvers.bellman.generator.galerkin import Collocation, least_penalty, operator_reads_time
from sdeprob.solvers.bellman.nodes import ScatteredNodes

_PILOT_NODES_PER_POLYNOMIAL = 8  # at the least
_PILOT_PENALTY = 1e-5  # on the squared weights of the pilot
_LEAST_SQUARES = 0.4  # the weight of the least-squares test functions, beside 1 for Galerkin's

# It takes weights on a basis, and returns the gradient at each node of the function that they make.
GradientMap: TypeAlias = Callable[[Float[Array, " function"]], Float[Array, "node d"]]


@partial(jit_linear_algebra, static_argnames="count", is_small=True)
def placed_basis(problem: FullProblem, nodes: ScatteredNodes, count: int) -> ScatteredBasis:
    """Returns a basis of `count` functions that suits the nodes, and a first guess at the mean on polynomials alone.

    The guess is stationary, as if any horizon came at an exponential time: it solves `(ρ - L) V = r + ρ g`, for the
    nodes' rate `ρ` and the terminal reward `g`.
    """
    # The exact solution does not depend on the basis, so no gradient passes through its placement.
    problem = jax.lax.stop_gradient(problem)
    coordinates = Coordinates.of(nodes.states, problem.layout.periods)
    pilot_size = polynomial_count(len(coordinates.centre), count)
    functions = partial(polynomials, coordinates, pilot_size)
    node_count = max(_PILOT_NODES_PER_POLYNOMIAL * pilot_size, PLACING_STATES)
    points = Collocation.on(problem, coordinates, nodes.states[:node_count], is_coarse=False)

    income = points.at(problem.reward, problem.t0)
    if problem.terminal is not None and problem.horizon is not None:
        income = income + nodes.rate * _final_mean(points, problem.horizon)
    values = jax.vmap(functions)(points.states)
    test = values.T * points.weights
    reflection = points.reflection(functions, problem.t0)
    matrix = test @ (nodes.rate * values - points.generated(functions, problem.t0)) - reflection.generator
    penalty = _PILOT_PENALTY * nodes.rate * jnp.eye(pilot_size)
    guess = jnp.linalg.solve(matrix + penalty, test @ income + reflection.income)
    # The guess only orients the ridges, so one that has failed is replaced by zeros.
    return ScatteredBasis.around(coordinates, jnp.nan_to_num(guess, posinf=0, neginf=0), nodes.states, count)


def values_and_gradient_map(
    basis: ScatteredBasis, states: Float[Array, "node d"]
) -> tuple[Float[jax.Array, "node function"], GradientMap]:
    """Returns the basis at the states, and a `GradientMap`, which needs no table of every function's gradient."""
    values, pull_back = jax.vjp(jax.vmap(basis), states)

    def gradient_of(weights: Array) -> Array:
        # Each row of `values` depends on its own state alone, so one pull-back gives the gradient at every node.
        return pull_back(jnp.broadcast_to(weights, values.shape))[0]

    return values, gradient_of


class _MomentEquations(NamedTuple):
    """The two equations, projected onto a basis `ψ`.

    Attributes:
        kept: 1 for each function that the level uses, and 0 for the others, whose weights come out as 0.
        values: `ψ` at the nodes.
        test: The test functions times the nodes' weights, so that `test @ f` is `⟨ψ, f⟩`.
        penalty: The matrix of the penalty on the squared weights.
        rate: That of the nodes' measure, which turns the penalty into a rate.
    """

    points: Collocation
    basis: ScatteredBasis
    kept: Float[jax.Array, " function"]
    values: Float[jax.Array, "node function"]
    gradient_of: GradientMap
    test: Float[jax.Array, "function node"]
    penalty: Float[jax.Array, "function function"]
    rate: Float[Array, ""]

    def matrices(
        self, t: ArrayLike, gram: Float[jax.Array, "function function"]
    ) -> Float[jax.Array, "2 function function"]:
        """Returns `⟨ψ, (β - L) ψ⟩` and `⟨ψ, (2β - L) ψ⟩`. If `β` is constant, `gram = ⟨ψ, ψ⟩` saves a product.

        They are the matrices of the mean's and the variance's equation. Each also has the walls' term, and `rate` times
        the penalty. A function that the level does not use has only the penalty in its row and its column: `test` masks
        the rows, and `kept` masks the columns.
        """
        points = self.points
        problem = points.problem
        reflection = points.reflection(self.basis, t).generator * jnp.outer(self.kept, self.kept)
        generator = (self.test @ points.generated(self.basis, t)) * self.kept + reflection - self.rate * self.penalty
        if problem.has_constant_discount:
            discount = problem.rate(Point(t, points.states[0])) * gram
        else:
            discount = ((self.test * points.at(problem.rate, t)) @ self.values) * self.kept
        return jnp.stack([discount - generator, 2 * discount - generator])

    def mean_source(self, t: ArrayLike) -> Float[jax.Array, " function"]:
        """Returns `⟨ψ, r⟩`, with what any reflection pays."""
        from_reward = self.test @ self.points.at(self.points.problem.reward, t)
        return from_reward + self.points.reflection(self.basis, t).income * self.kept

    def variance_source(self, mean: Float[Array, " function"], t: ArrayLike) -> Float[jax.Array, " function"]:
        """Returns `⟨ψ, |σᵀ∇V|²⟩`, from the weights of the mean `V`."""
        loadings = self.points.loadings(self.gradient_of(mean), t)
        return self.test @ (loadings**2).sum(1)


@jit_linear_algebra
def solve_moments(
    problem: FullProblem,
    basis: ScatteredBasis,
    nodes: ScatteredNodes,
    times: Float[jax.Array, " time"] | None,
    is_coarse: Bool[Array, ""],
) -> Float[jax.Array, "time 2 function"]:
    """Returns the weights of the mean and of the variance at each time. With no `times` there is one, stationary, pair.

    A coarse level uses half of the nodes and half of the ridges.
    """
    points = Collocation.on(problem, basis.coordinates, nodes.states, is_coarse)
    kept = basis.kept(is_coarse)
    values, gradient_of = values_and_gradient_map(basis, nodes.states)
    test = (values * kept).T * points.weights
    penalty = least_penalty() * jnp.eye(basis.count)
    equations = _MomentEquations(points, basis, kept, values, gradient_of, test, penalty, nodes.rate)
    return _stationary_moments(equations)[None] if times is None else _moments_in_time(equations, times)


def _stationary_moments(equations: _MomentEquations) -> Float[jax.Array, "2 function"]:
    """Returns the weights that solve `(β - L) V = r` and `(2β - L) s² = |σᵀ∇V|²`.

    The test functions are `ψ` plus a multiple of `(β - L) ψ`, which alone would give least squares. With those, a few
    stray nodes cannot make the system nearly singular.
    """
    points = equations.points
    problem = points.problem
    kept = equations.kept
    t = problem.t0
    discounted = points.at(problem.rate, t)[:, None] * equations.values * kept  # `β ψ`
    image = discounted - points.generated(equations.basis, t) * kept  # `(β - L) ψ`
    # Dividing by the rate gives both parts the same units.
    test = equations.test + _LEAST_SQUARES / equations.rate * image.T * points.weights
    reflection = points.reflection(equations.basis, t)

    mean_matrix = test @ image - reflection.generator * jnp.outer(kept, kept) + equations.rate * equations.penalty
    mean_source = test @ points.at(problem.reward, t) + reflection.income * kept
    mean = jnp.linalg.solve(mean_matrix, mean_source)

    # The variance has the operator `2β - L = (β - L) + β`, and the same test functions.
    variance_matrix = mean_matrix + test @ discounted
    variance_source = equations._replace(test=test).variance_source(mean, t)
    return jnp.stack([mean, jnp.linalg.solve(variance_matrix, variance_source)])


def _moments_in_time(
    equations: _MomentEquations, times: Float[jax.Array, " time"]
) -> Float[jax.Array, "time 2 function"]:
    """Returns the weights at each time, by SDIRK2 steps back from the last. A step may have the length 0.

    In the time `τ` that runs backwards, the weights `c` of each moment solve `M dc/dτ = b - A c`. There `M = ⟨ψ, ψ⟩`,
    `A` is from `matrices`, and `b` is the moment's source. A stage of a step of length `h` solves

        (M + GAMMA h A) c = M start + GAMMA h b.

    It solves for the mean first, since the variance's source depends on that.

    The level with half the steps has empty steps, so that its arrays keep their shapes.
    """
    problem = equations.points.problem
    gram = (equations.test @ equations.values) * equations.kept
    # The penalty keeps this regular, although the basis is nearly dependent and a coarse level masks some of it.
    mass = gram + equations.penalty
    fixed_matrices = None if operator_reads_time(problem) else equations.matrices(problem.t0, gram)

    def stage_factors(t: ArrayLike, length: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns the LU factors of a stage's matrix, for the mean and for the variance."""
        matrices = equations.matrices(t, gram) if fixed_matrices is None else fixed_matrices
        return [lu_factor(mass + GAMMA * length * matrix) for matrix in matrices]

    # If nothing depends on time, all steps that are not empty have one length, and share their factors.
    shared_factors = None if problem.changes_in_time else stage_factors(problem.t0, jnp.diff(times).max())

    def step_back(later: jax.Array, middle: jax.Array, length: jax.Array) -> jax.Array:
        """Returns the moments one step earlier. Both stages read the coefficients at the step's `middle`."""
        mean_factors, variance_factors = shared_factors or stage_factors(middle, length)
        mean_source = equations.mean_source(middle)

        def solve_stage(_stage: int, start: jax.Array) -> jax.Array:
            mean = lu_solve(mean_factors, mass @ start[0] + GAMMA * length * mean_source)
            variance_source = equations.variance_source(mean, middle)
            variance = lu_solve(variance_factors, mass @ start[1] + GAMMA * length * variance_source)
            return jnp.stack([mean, variance])

        return sdirk2_step(solve_stage, later)

    @jax.checkpoint
    def step_unless_empty(later: jax.Array, span: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        early, late = span
        length = late - early
        earlier = jax.lax.cond(length > 0, step_back, lambda later, *_: later, later, early + length / 2, length)
        return earlier, earlier

    final_mean = jnp.linalg.solve(mass, equations.test @ _final_mean(equations.points, times[-1]))
    # The variance at the last time is 0, since what is paid then is a function of the state.
    final = jnp.stack([final_mean, jnp.zeros_like(final_mean)])
    _, earlier = jax.lax.scan(step_unless_empty, final, (times[:-1], times[1:]), reverse=True)
    return jnp.concatenate([earlier, final[None]])


def _final_mean(points: Collocation, t: ArrayLike) -> Float[Array, " node"]:
    """Returns the mean return from each node at the last time `t`.

    That is the terminal reward. With no horizon it is `r / β`, as if the last reward went on for ever.
    """
    problem = points.problem
    terminal = problem.terminal
    if problem.horizon is None:
        return divide(points.at(problem.reward, t), points.at(problem.rate, t))
    if terminal is None:
        return jnp.zeros(len(points.states))
    unused_key_data = np.zeros(2, np.uint32)  # this form refuses a random terminal reward
    return points.at(lambda point: terminal.draw(point, unused_key_data), t)
