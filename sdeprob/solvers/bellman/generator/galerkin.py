"""The terms of Galerkin's method: the generator's action on a basis `ψ`, at weighted nodes.

The inner product `⟨f, g⟩` is the weighted sum of `f g` over the nodes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, divide, is_staging, namespace
from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.host_or_compiled import held_constant, in_batches
from sdeprob.solvers.bellman.basis import BasisMotion, ScatteredBasis
from sdeprob.solvers.bellman.generator.tables import ModelTables, TabulatedModel, WallTables
from sdeprob.solvers.bellman.ito import ItoProcess

_ENTRIES_AT_ONCE = 2**18  # of a table, so that they stay in a processor's cache
_ACCELERATED_ENTRIES_AT_ONCE = 2**26
_FEWEST_ROWS_AT_ONCE = 128  # since some work is done once for each batch
_NODES_PER_WALL_NODE = 8  # one node in this many, the nearest to a wall, serves to estimate the density there


class _Motion(Protocol):
    @property
    def values(self) -> Float[Array, "node function"]: ...

    def drifts(self) -> Float[Array, "node function"]: ...


class ReflectionTerms(NamedTuple):
    """What reflection adds to Galerkin's equations. Both are 0 if the model has none.

    Attributes:
        generator: The addition to `⟨ψ, L ψ⟩`. It is `ψ ∂ψ/∂n` on the walls, for the inward normal `n`.
        income: The addition to `⟨ψ, r⟩`. It is `ψ` times the reward for each unit that a wall pushes.
    """

    generator: Float[Array, "function function"] | float
    income: Float[Array, " function"] | float


class Collocation(NamedTuple):
    """A model at weighted nodes.

    Attributes:
        weights: Those of the nodes in an inner product, which add up to 1.
    """

    model: TabulatedModel
    states: Float[Array, "node d"]
    weights: Float[Array, " node"]

    @classmethod
    def on(cls, model: TabulatedModel, states: Float[Array, "node d"], weights: Float[Array, " node"]) -> "Collocation":
        return cls(model, states, weights / weights.sum())

    def tables(self, t: ArrayLike) -> ModelTables:
        return self.model.at(t, self.states)

    def reflection(self, motion_of: Callable[[ItoProcess], _Motion], tables: ModelTables) -> ReflectionTerms:
        """Returns the terms of all the reflecting walls, as sums over the nearest nodes, each moved onto its wall.

        A node's weight is the rate at which the wall pushes there: half the variance across the wall, times the density
        of the nodes beside it. An error in that rate leaves the solution as it is, since the two terms cancel under
        the boundary condition `∂V/∂n + reward = 0`.
        """
        generator: Any = 0.0
        income: Any = 0.0
        for reflector, wall in zip(self.model.problem.reflectors, tables.walls, strict=True):
            inward = -reflector.level.normal(self.states.shape[1])
            nearest, density = self._density_beside(wall, reflector.level.component)
            on_the_wall = self.states[nearest] - wall.depth[nearest, None] * inward
            motion = motion_of(ItoProcess.moving_along(on_the_wall, inward))
            test = motion.values.T * density * wall.variance[nearest] / 2
            generator = generator + test @ motion.drifts()
            income = income + test @ wall.reward[nearest]
        return ReflectionTerms(generator, income)

    def _density_beside(self, wall: WallTables, component: int) -> tuple[Int[Array, " near"], Float[Array, " near"]]:
        """Returns the nodes nearest to a wall, and each one's term in a triangular kernel estimate of the density."""
        xp = namespace(wall, self.weights)
        depths = held_constant(xp.where(self.weights > 0, wall.depth, np.inf))
        nearest = xp.argsort(depths)[: max(len(depths) // _NODES_PER_WALL_NODE, 2)]
        near_depths = depths[nearest]
        # The kernel spans these nodes, unless the wall is so far from them that it hardly matters.
        width = xp.minimum(near_depths[-1], self.states[:, component].std() / 2)
        # All nodes are on one side of the wall, so the factor 2 makes the kernel integrate to 1 over that side.
        kernel = divide(2 * xp.maximum(width - near_depths, 0), width**2)
        return nearest, self.weights[nearest] * kernel


def over_nodes(function: Callable[[ModelTables], Any], tables: ModelTables, functions: int) -> Any:
    """Returns `function(tables)`, in batches that suit a basis of so many functions."""
    draws = sum(jumps.rates.shape[1] for jumps in tables.landings)
    entries = _ACCELERATED_ENTRIES_AT_ONCE if is_accelerated() else _ENTRIES_AT_ONCE
    rows = entries // max(functions * (1 + draws), tables.states.shape[1] ** 2)
    return in_batches(function, tables, max(rows, _FEWEST_ROWS_AT_ONCE))


def generated(
    model: TabulatedModel, basis: ScatteredBasis, tables: ModelTables
) -> tuple[Float[Array, "node function"], Float[Array, "node function"]]:
    """Returns `ψ` and `L ψ`, for `L f = b·∇f + ½ tr(σσᵀ ∇²f) + Σ rate E[f(x + size) - f(x)]`."""

    def of_batch(tables: ModelTables) -> tuple[Array, Array]:
        motion = BasisMotion(basis, model.state(tables))
        total = motion.drifts()
        for jumps in tables.landings:
            landed = (jumps.rates[:, None] @ basis(jumps.states))[:, 0]
            total = total + landed - jumps.rates.sum(1, keepdims=True) * motion.values
        return motion.values, total

    return over_nodes(of_batch, tables, basis.count)


def variance_rates(
    model: TabulatedModel, basis: ScatteredBasis, tables: ModelTables, means: Float[Array, "function mean"]
) -> Float[Array, "node mean"]:
    """Returns `|σᵀ∇V|² + Σ rate E[(reward + V(x + size) - V(x))²]`, for the weights of each of some means `V`."""

    def of_batch(tables: ModelTables) -> Array:
        motion = BasisMotion(basis, model.state(tables))
        total = (motion.loadings(means) ** 2).sum(1)
        for jumps in tables.landings:
            changes = jumps.rewards[..., None] + basis.combined(jumps.states, means) - (motion.values @ means)[:, None]
            total = total + (jumps.rates[..., None] * changes**2).sum(1)
        return total

    return over_nodes(of_batch, tables, basis.count)


def least_penalty() -> float:
    """Returns the penalty on squared weights that this precision needs, since a basis is nearly dependent."""
    dtype = jax.dtypes.canonicalize_dtype(float) if is_staging() else np.float64
    return max(1e-8, 100 * float(np.finfo(dtype).eps))
