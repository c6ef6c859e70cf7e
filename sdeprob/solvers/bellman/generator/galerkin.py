"""Inner products over the collocation states, and the generator applied to a basis there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.devices import is_accelerated
from sdeprob.problem.generator import apply_generator
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point

Functions = Callable[[Float[Array, " d"]], Float[Array, " function"]]
_NUMBERS = 2**18  # of a table at a time, so that it stays in the cache
_NEAR_A_WALL = 8  # one node in so many


class Collocation(NamedTuple):
    problem: FullProblem
    states: Float[Array, "node d"]
    weights: Float[Array, " node"]  # which add up to 1

    def at(self, coefficient: Callable[[Point], Array], t: Array) -> Array:
        return jax.vmap(lambda x: coefficient(Point(t, x)))(self.states)

    def generated(self, functions: Functions, t: Array) -> Float[Array, "node function"]:
        """`L ψ`."""
        return self._table(lambda x: apply_generator(self.problem, functions, Point(t, x)), functions)

    def slopes(self, functions: Functions, t: Array) -> Float[Array, "node motion function"]:
        """`σᵀ∇ψ`."""

        def at(x: Array) -> Array:
            return jax.vmap(lambda column: jax.jvp(functions, (x,), (column,))[1], 1)(self._diffusion(Point(t, x)))

        return self._table(at, functions)

    def loadings(self, gradients: Float[Array, "node d"], t: Array) -> Float[Array, "node motion"]:
        """`σᵀ` times each gradient."""
        return jax.vmap(lambda x, gradient: self.problem.loading(Point(t, x), gradient))(self.states, gradients)

    def walls(self, functions: Functions, t: Array) -> tuple[Array, Array]:
        """What reflection adds to `⟨ψ, L ψ⟩` and to `⟨ψ, r⟩`: `⟨ψ, ∂ψ/∂n⟩` and `⟨ψ, price⟩` under its local time.

        That is half the variance across the wall, times the density of the nodes beside it. An error in it leaves the
        solution as it is, since the two terms cancel there.
        """
        matrix = income = jnp.zeros(())
        for reflector in self.problem.reflectors:
            level = reflector.level
            inward = -reflector.level.normal(self.states.shape[1])
            depths = -self.at(level, t)
            order = jax.lax.stop_gradient(jnp.where(self.weights > 0, depths, jnp.inf))
            nearest = jax.lax.top_k(-order, max(len(depths) // _NEAR_A_WALL, 2))[1]
            depths = order[nearest]
            # A narrow kernel, unless the wall is so far that it hardly matters.
            width = jnp.minimum(depths[-1], jax.lax.stop_gradient(self.states[:, level.component].std()) / 2)
            density = self.weights[nearest] * divide(2 * jnp.maximum(width - depths, 0), width**2)

            def on_the_wall(x: Array, reflector: Any = reflector, inward: Array = inward) -> tuple[Array, ...]:
                point = reflector.level.onto(Point(t, x))
                variance = (self.problem.loading(point, inward) ** 2).sum()
                return *jax.jvp(functions, (point.x,), (inward.astype(x.dtype),)), variance, reflector.reward(point)

            values, slopes, variance, price = jax.vmap(on_the_wall)(self.states[nearest])
            test = values.T * density * variance / 2
            matrix = matrix + test @ slopes
            income = income + test @ price
        return matrix, income

    def _diffusion(self, point: Point) -> Array:
        noise = self.problem.noise
        return jnp.zeros((len(point.x), 1)) if noise is None else noise.matrix(point)

    def _table(self, row: Callable[[Array], Array], functions: Functions) -> Array:
        (count,) = jax.eval_shape(functions, self.states[0]).shape
        motions = self.problem.noise.count if self.problem.noise else 1
        numbers = 2**8 * _NUMBERS if is_accelerated() else _NUMBERS
        rows = 2 ** int(np.log2(max(numbers // (count * motions), 8)))
        return jax.lax.map(jax.checkpoint(row), self.states, batch_size=min(rows, len(self.states)))


def moves_in_time(problem: FullProblem) -> bool:
    """Whether the generator or the discount does."""
    parts = (problem.declared_drift, problem.noise, problem.discount_rate)
    return any(one.reads("t") for one in coefficients_in(parts))


def penalty() -> float:
    """On the weights of a basis, whose functions are nearly dependent."""
    return max(1e-8, 100 * float(jnp.finfo(jnp.result_type(float)).eps))
