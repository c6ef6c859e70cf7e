"""A solution in generator form, which reads at any state and time with no model."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob.arrays import Array, divide, is_staging, is_traced, root
from sdeprob.laws.standardised import Readout
from sdeprob.solvers.scattered.compiling import compiled
from sdeprob.solvers.scattered.shapes import ShapeBasis

_BLOCK = 256  # states at a time, so that other numbers of them compile nothing


class Level(NamedTuple):
    """One solve. A stationary one has one time."""

    times: Float[Array, " time"]
    moments: Float[Array, "time 2 function"]
    shapes: Float[Array, "time shape_function value"]
    readout: Readout

    def quantiles(self, values: tuple[Array, Array], t: float | None = None) -> Float[Array, "n edge"]:
        """From both bases' values at some states. By default at the first time."""
        moments, shapes = self.moments[0], self.shapes[0]
        if t is not None and len(self.times) > 1:
            later = np.clip(np.searchsorted(self.times, t, "right"), 1, len(self.times) - 1)
            share = divide(t - self.times[later - 1], self.times[later] - self.times[later - 1], 1.0)
            moments, shapes = ((1 - share) * one[later - 1] + share * one[later] for one in (self.moments, self.shapes))
        mean, variance = moments @ values[0].T
        return mean[:, None] + root(variance)[:, None] * self.readout(values[1] @ shapes)


def values_at(functions: ShapeBasis, states: Float[Array, "n d"]) -> tuple[Array, Array]:
    """Of the moments' basis, and of the shape's."""
    if is_staging() or is_traced(functions, states):
        return _values(functions, states)
    return in_blocks(lambda block: _values(functions, block), states, _BLOCK)


def in_blocks(function: Any, states: np.ndarray, size: int) -> Any:
    blocks = np.resize(states, (-(-len(states) // size), size, states.shape[1]))
    with jax.enable_x64(True):
        parts = [jax.tree.map(np.asarray, function(block)) for block in blocks]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(states)], *parts)


@compiled
def _values(functions: ShapeBasis, states: Array) -> tuple[Array, Array]:
    return jax.vmap(functions.basis)(states), jax.vmap(functions)(states)
