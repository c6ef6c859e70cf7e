"""A solution in generator form, which reads at any state and time with no model."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, in_chunks, is_staging, is_traced, namespace, root
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis
from sdeprob.solvers.bellman.generator.standardised import Readout, apart

_BLOCK = 256  # states at a time, so that other numbers of them compile nothing


class Expansion(NamedTuple):
    """One solve. A stationary one has one time."""

    times: Float[Array, " time"]
    moments: Float[Array, "time 2 function"]
    shapes: Float[Array, "time shape_function value"]
    readout: Readout

    def quantiles(self, values: tuple[Array, Array], t: float | None = None) -> Float[Array, "n edge"]:
        """From both bases' values at some states. By default at the first time."""
        moments = self.moments[0]
        shapes = self.shapes[0]
        if t is not None and len(self.times) > 1:
            later = np.clip(np.searchsorted(self.times, t, "right"), 1, len(self.times) - 1)
            share = divide(t - self.times[later - 1], self.times[later] - self.times[later - 1], 1.0)
            moments, shapes = ((1 - share) * one[later - 1] + share * one[later] for one in (self.moments, self.shapes))
        mean, variance = moments @ values[0].T
        return mean[:, None] + root(variance)[:, None] * self.readout(values[1] @ shapes)


class GeneratorSolution(NamedTuple):
    """Its levels are the finest; that with half the particles; that with half the basis too; one with half the steps.

    A stationary problem halves the finest level's steps, and any other the third level's.
    """

    functions: ShapeBasis
    levels: list[Expansion]
    factors: Float[Array, " 3"]  # Richardson's, for each of those halvings

    def read(self, states: Array, times: np.ndarray | None) -> tuple[Float[Array, "n edge"], Float[Array, "3 n"]]:
        """The quantiles, and the error that each halving shows."""
        values = values_at(self.functions, states)

        def of(level: Expansion) -> Array:
            if times is None:
                return level.quantiles(values)
            distinct, index = np.unique(times, return_inverse=True)
            return np.array([level.quantiles(values, t) for t in distinct])[index, np.arange(len(index))]

        with np.errstate(all="ignore"):
            quantiles = [of(level) for level in self.levels]
            fixed = jax.lax.stop_gradient(quantiles) if is_traced(quantiles) else quantiles
            pairs = (fixed[:2], fixed[1:3], fixed[::3] if len(self.levels[0].times) == 1 else fixed[2:])
            xp = namespace(quantiles)
            errors = self.factors[:, None] * xp.stack([apart(*pair) for pair in pairs])
        return xp.nan_to_num(quantiles[0], posinf=0, neginf=0), errors


def values_at(functions: ShapeBasis, states: Float[Array, "n d"]) -> tuple[Array, Array]:
    """Of the moments' basis, and of the shape's."""
    if is_staging() or is_traced(functions, states):
        return _values(functions, states)
    with jax.enable_x64(True):
        return in_chunks(partial(_values, functions), states, size=_BLOCK)


@jit_linear_algebra
def _values(functions: ShapeBasis, states: Array) -> tuple[Array, Array]:
    return jax.vmap(functions.basis)(states), jax.vmap(functions)(states)
