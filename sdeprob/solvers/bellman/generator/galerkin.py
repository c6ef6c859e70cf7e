"""The terms of Galerkin's method: a basis `ψ` and the model's coefficients, tabulated at weighted nodes.

The inner product `⟨f, g⟩` is the weighted sum of `f g` over the nodes. All derivatives of the basis come from autodiff.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, divide
from sdeprob._runtime.devices import is_accelerated
from sdeprob.problem.generator import apply_generator
from sdeprob.problem.parts import Level, Reflector
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.basis import Coordinates

BasisFunctions: TypeAlias = Callable[[Float[Array, " d"]], Float[Array, " function"]]

_ENTRIES_AT_ONCE = 2**18  # of a table, so that they stay in a processor's cache
_ACCELERATED_ENTRIES_AT_ONCE = 2**26
_FEWEST_ROWS_AT_ONCE = 8
_NODES_PER_WALL_NODE = 8  # one node in this many, the nearest to a wall, serves to estimate the density there


class ReflectionTerms(NamedTuple):
    """What reflection adds to Galerkin's equations. Both are 0 if the model has none.

    Attributes:
        generator: The addition to `⟨ψ, L ψ⟩`. It is `ψ ∂ψ/∂n` on the walls, for the inward normal `n`.
        income: The addition to `⟨ψ, r⟩`. It is `ψ` times the reward for each unit that a wall pushes.
    """

    generator: Float[Array, "function function"]
    income: Float[Array, " function"]


class Collocation(NamedTuple):
    """A problem at weighted nodes. Its methods return tables with a row for each node.

    Attributes:
        weights: Those of the nodes in an inner product, which add up to 1.
    """

    problem: FullProblem
    states: Float[Array, "node d"]
    weights: Float[Array, " node"]

    @classmethod
    def on(
        cls, problem: FullProblem, coordinates: Coordinates, states: Float[Array, "node d"], is_coarse: ArrayLike
    ) -> "Collocation":
        """Returns the collocation on these states. Far ones weigh less, and a coarse level uses every other one.

        The others get the weight 0 and are not removed, so that both levels run one compiled program.
        """
        is_used = jnp.where(is_coarse, np.arange(len(states)) % 2, 1)
        weights = jax.vmap(coordinates.weight)(states) * is_used
        return cls(problem, states, weights / weights.sum())

    def at(self, coefficient: Callable[[Point], Array], t: ArrayLike) -> Float[Array, " node"]:
        """Returns a coefficient's value at each node."""
        return jax.vmap(lambda x: coefficient(Point(t, x)))(self.states)

    def generated(self, functions: BasisFunctions, t: ArrayLike) -> Float[jax.Array, "node function"]:
        """Returns `L ψ` at each node, for the generator `L f = b·∇f + ½ tr(σσᵀ ∇²f)`."""
        return self._table(lambda x: apply_generator(self.problem, functions, Point(t, x)), functions)

    def slopes(self, functions: BasisFunctions, t: ArrayLike) -> Float[jax.Array, "node motion function"]:
        """Returns `σᵀ∇ψ` at each node: the derivative of each function along each column of `σ`."""
        noise = self.problem.noise

        def slopes_at(x: Array) -> jax.Array:
            def slope_along(column: Array) -> jax.Array:
                _, slope = jax.jvp(functions, (x,), (column,))
                return slope

            # With no noise, one column of zeros keeps the tables' shapes.
            sigma = jnp.zeros((len(x), 1)) if noise is None else noise.matrix(Point(t, x))
            return jax.vmap(slope_along, in_axes=1)(sigma)

        return self._table(slopes_at, functions)

    def loadings(self, gradients: Float[Array, "node d"], t: ArrayLike) -> Float[Array, "node motion"]:
        """Returns `σᵀ∇f` at each node, from the gradients `∇f` of one function there."""
        return jax.vmap(lambda x, gradient: self.problem.loading(Point(t, x), gradient))(self.states, gradients)

    def reflection(self, functions: BasisFunctions, t: ArrayLike) -> ReflectionTerms:
        """Returns the terms of all the reflecting walls together."""
        generator: Array = jnp.zeros(())
        income: Array = jnp.zeros(())
        for reflector in self.problem.reflectors:
            wall = self._terms_of_a_wall(reflector, functions, t)
            generator = generator + wall.generator
            income = income + wall.income
        return ReflectionTerms(generator, income)

    def _terms_of_a_wall(self, reflector: Reflector, functions: BasisFunctions, t: ArrayLike) -> ReflectionTerms:
        """Returns the terms of one wall, as sums over the nearest nodes, each of which is moved onto the wall.

        A node's weight is the rate at which the wall pushes there: half the variance across the wall, times the density
        of the nodes beside it. An error in that rate leaves the solution as it is, since the two terms cancel under
        the boundary condition `∂V/∂n + reward = 0`.
        """
        inward = -reflector.level.normal(self.states.shape[1])

        def on_the_wall(x: Array) -> tuple[Array, Array, Array, Array]:
            point = reflector.level.onto(Point(t, x))
            values, slopes = jax.jvp(functions, (point.x,), (inward.astype(x.dtype),))
            variance = (self.problem.loading(point, inward) ** 2).sum()
            return values, slopes, variance, reflector.reward(point)

        nearest, density = self._density_beside(reflector.level, t)
        values, slopes, variance, reward = jax.vmap(on_the_wall)(self.states[nearest])
        test = values.T * density * variance / 2
        return ReflectionTerms(test @ slopes, test @ reward)

    def _density_beside(self, level: Level, t: ArrayLike) -> tuple[Int[jax.Array, " near"], Float[Array, " near"]]:
        """Returns the nodes nearest to a wall, and each one's term in a triangular kernel estimate of the density."""
        depths = -self.at(level, t)
        # Nodes that a coarse level does not use count as infinitely far.
        depths = jax.lax.stop_gradient(jnp.where(self.weights > 0, depths, jnp.inf))
        _, nearest = jax.lax.top_k(-depths, max(len(depths) // _NODES_PER_WALL_NODE, 2))
        near_depths = depths[nearest]
        # The kernel spans these nodes, unless the wall is so far from them that it hardly matters.
        spread = jax.lax.stop_gradient(self.states[:, level.component].std())
        width = jnp.minimum(near_depths[-1], spread / 2)
        # All nodes are on one side of the wall, so the factor 2 makes the kernel integrate to 1 over that side.
        kernel = divide(2 * jnp.maximum(width - near_depths, 0), width**2)
        return nearest, self.weights[nearest] * kernel

    def _table(self, row_at: Callable[[Array], Array], functions: BasisFunctions) -> jax.Array:
        """Returns `row_at` of each node, in batches. A row has an entry for each function and Brownian motion.

        The checkpoint makes a gradient compute each batch again, in place of keeping the intermediate values of all.
        """
        function_count = jax.eval_shape(functions, self.states[0]).size
        motions = self.problem.noise.count if self.problem.noise else 1
        entries = _ACCELERATED_ENTRIES_AT_ONCE if is_accelerated() else _ENTRIES_AT_ONCE
        most_rows = max(entries // (function_count * motions), _FEWEST_ROWS_AT_ONCE)
        rows = min(2 ** int(np.log2(most_rows)), len(self.states))
        return jax.lax.map(jax.checkpoint(row_at), self.states, batch_size=rows)


def operator_reads_time(problem: FullProblem) -> bool:
    """Returns whether the generator or the discount depends on time, so that each step needs tables of its own."""
    parts = (problem.declared_drift, problem.noise, problem.discount_rate)
    return any(coefficient.reads("t") for coefficient in coefficients_in(parts))


def least_penalty() -> float:
    """Returns the penalty on squared weights that this precision needs, since a basis is nearly dependent."""
    epsilon = float(jnp.finfo(jnp.result_type(float)).eps)
    return max(1e-8, 100 * epsilon)
