"""Time grids, as functions from a step's index to the time elapsed. No clock is ever accumulated."""

from typing import NamedTuple

import jax.numpy as jnp

from sdeprob.arrays import Array, divide, namespace


class GradedClock(NamedTuple):
    """Steps that grow geometrically, the last about `growth` times the first."""

    span: Array
    steps: Array
    growth: Array

    def __call__(self, index: Array) -> Array:
        xp = namespace(self, index)
        share, rate = xp.minimum(index / self.steps, 1), xp.log(self.growth)
        return self.span * xp.where(share < 1, divide(xp.expm1(rate * share), xp.expm1(rate), share), 1)


class TabledClock(NamedTuple):
    """Equal steps between given times, which fall on given indices."""

    indices: Array
    times: Array

    def __call__(self, index: Array) -> Array:
        return jnp.interp(index, self.indices, self.times)


Clock = GradedClock | TabledClock
