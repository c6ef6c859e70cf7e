"""The Brownian increments of two steps, and of the one coarse step that spans both."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from sdeprob._runtime.arrays import Array, divide, root


class Increments(NamedTuple):
    """What one step draws. All are standardised, and the last two are independent of the first."""

    brownian: Array
    area: Array  # the space-time Lévy areas, where the scheme uses them
    # For a channel and a unit direction: an exponential variable that fixes the bridge's maximum.
    peak: Callable[[int, Array], Array]

    def from_channel(self, first: int) -> "Increments":
        """With the channels of peaks counted from this one."""
        return self._replace(peak=lambda channel, direction: self.peak(first + channel, direction))


class Channels(NamedTuple):
    """How many random numbers of each kind a step needs."""

    motions: int
    areas: int
    peaks: int

    @property
    def total(self) -> int:
        return self.motions + self.areas + 2 * self.peaks

    def increments(self, normals: Array) -> Increments:
        start = self.motions + self.areas

        def peak(channel: int, _: Array) -> Array:
            return (normals[start + 2 * channel : start + 2 * channel + 2].astype(float) ** 2).sum() / 2

        return Increments(normals[: self.motions], normals[self.motions : start], peak)


def merged(first: Increments, second: Increments, first_length: Array, second_length: Array) -> Increments:
    """Those of the same Brownian path over both steps together."""
    share = divide(first_length, first_length + second_length, 1.0)
    early = root(share)
    late = root(1 - share)

    def combined(*terms: tuple[Array, Array]) -> Array:
        """The normals have only float32's digits, so they are combined in that type, which is twice as quick."""
        return functools.reduce(jnp.add, (jnp.asarray(weight, draw.dtype) * draw for weight, draw in terms)).astype(
            float
        )

    brownian = combined((early, first.brownian), (late, second.brownian))
    area = first.area.astype(float)
    if area.size:
        bend = math.sqrt(3) * early * late
        area = combined(
            (bend * late, first.brownian),
            (-bend * early, second.brownian),
            (early**3, first.area),
            (late**3, second.area),
        )

    def peak(channel: int, direction: Array) -> Array:
        one, two = ((direction * half.brownian.astype(float)).sum() for half in (first, second))
        highest = jnp.maximum(
            early * bridge_maximum(0.0, one, first.peak(channel, direction)),
            early * one + late * bridge_maximum(0.0, two, second.peak(channel, direction)),
        )
        return 2 * highest * (highest - early * one - late * two)

    return Increments(brownian, area, peak)


def bridge_maximum(start: Array, end: Array, energy: Array) -> Array:
    """The maximum of a Brownian bridge. `energy` is its variance times an exponential variable."""
    return (start + end + root((end - start) ** 2 + 2 * energy)) / 2
