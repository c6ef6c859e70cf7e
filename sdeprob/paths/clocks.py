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


class LeadClock(NamedTuple):
    """Equal steps up to a time at which coefficients jump, two tiny ones across it, and then another clock."""

    lead: Array
    steps: Array
    rest: GradedClock

    def __call__(self, index: Array) -> Array:
        xp = namespace(self, index)
        across = xp.clip(index - self.steps, 0, 2) - 1
        early = self.lead * xp.minimum(index / self.steps, 1) * (1 + 1e-6 * across * (self.rest.span > 0))
        later = self.rest(xp.maximum(index - self.steps - 2, 0))
        return xp.where(later > 0, self.lead + later, early)


class TabledClock(NamedTuple):
    """Equal steps between given times, which fall on given indices."""

    indices: Array
    times: Array

    def __call__(self, index: Array) -> Array:
        return jnp.interp(index, self.indices, self.times)


Clock = GradedClock | LeadClock | TabledClock
