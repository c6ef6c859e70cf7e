"""The randomness of two steps, and of the one double step that shadows them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from sdeprob.arrays import Array, divide, root


class Shock(NamedTuple):
    """What one step draws. All are standardised, and the last two are independent of the first."""

    increment: Array  # of the Brownian motions
    area: Array  # their space-time Lévy areas, where the scheme uses them
    # For a reflector and a unit direction: an exponential variable that fixes the bridge's maximum.
    peak: Callable[[int, Array], Array]


class Channels(NamedTuple):
    """How many random numbers of each kind a step needs."""

    increments: int
    areas: int
    peaks: int

    @property
    def total(self) -> int:
        return self.increments + self.areas + 2 * self.peaks

    def shock(self, normals: Array) -> Shock:
        start = self.increments + self.areas

        def peak(reflector: int, _: Array) -> Array:
            return (normals[start + 2 * reflector] ** 2 + normals[start + 2 * reflector + 1] ** 2) / 2

        return Shock(normals[: self.increments], normals[self.increments : start], peak)


def merged(first: Shock, second: Shock, first_length: Array, second_length: Array) -> Shock:
    """The shock of the same Brownian path over both steps together."""
    share = divide(first_length, first_length + second_length, 1.0)
    early, late = root(share), root(1 - share)
    increment = early * first.increment + late * second.increment
    area = first.area
    if area.size:
        bend = late * first.increment - early * second.increment
        area = math.sqrt(3) * early * late * bend + early**3 * first.area + late**3 * second.area

    def peak(reflector: int, direction: Array) -> Array:
        one, two = (direction * first.increment).sum(), (direction * second.increment).sum()
        highest = jnp.maximum(
            early * bridge_maximum(0.0, one, first.peak(reflector, direction)),
            early * one + late * bridge_maximum(0.0, two, second.peak(reflector, direction)),
        )
        return 2 * highest * (highest - early * one - late * two)

    return Shock(increment, area, peak)


def bridge_maximum(start: Array, end: Array, energy: Array) -> Array:
    """The maximum of a Brownian bridge. `energy` is its variance times an exponential variable."""
    return (start + end + root((end - start) ** 2 + 2 * energy)) / 2
