"""Errors that were measured at some times and states, and that stand for the errors near them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob._runtime.host_or_compiled import held_constant, in_batches

_NEIGHBOURS = 6  # whose greatest error a point takes
_POINTS_AT_ONCE = 512


class ErrorMap(NamedTuple):
    """Its field names are part of the format of a saved field. A *point* is a time followed by a state.

    Attributes:
        probes: The points at which the errors were measured, less `centre` and times `scale`.
    """

    centre: Float[Array, " 1+d"]
    scale: Float[Array, " 1+d"]
    probes: Float[Array, "probe 1+d"]
    errors: Float[Array, " probe"]

    @classmethod
    def of(cls, points: Float[np.ndarray, "probe 1+d"], errors: Float[np.ndarray, " probe"]) -> "ErrorMap":
        centre = points.mean(0)
        scale = divide(1.0, points.std(0) * (np.ptp(points, axis=0) > 0))
        return cls(centre, scale, (points - centre) * scale, errors)

    def at(self, points: Float[Array, "point 1+d"], neighbours: int = _NEIGHBOURS) -> Float[Array, " point"]:
        """Returns the greatest error among the nearest probes to each point."""
        xp = namespace(points)
        last = min(neighbours, len(self.errors)) - 1

        def of_batch(scaled: Array) -> Array:
            # The point's own squared length is left out, since it is the same for every probe.
            distances = (self.probes**2).sum(1) - 2 * scaled @ self.probes.T
            farthest = xp.partition(distances, last, axis=1)[:, last, None]
            return xp.where(distances <= farthest, self.errors, 0).max(1)

        return in_batches(of_batch, (held_constant(points) - self.centre) * self.scale, _POINTS_AT_ONCE)
