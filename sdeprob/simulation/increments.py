"""The Brownian increments of two steps, and of the one coarse step that spans both."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide, root

Normals: TypeAlias = tuple[Float[Array, " channel"], Float[Array, " channel"]]  # for the two steps of a pair


class Increments(NamedTuple):
    """The random numbers of one step, as if its length were 1. The last two are independent of the first.

    Attributes:
        brownian: The increment of each Brownian motion, which is a standard normal.
        area: The space-time Lévy area of each, scaled to a standard normal. It is empty if nothing uses it.
        peak: Takes the number of a bridge maximum, and a unit direction among the motions. It gives the standard
            exponential variable that fixes the maximum of the bridge in that direction: see `bridge_maximum`.
    """

    brownian: Float[Array, " motion"]
    area: Float[Array, " area"]
    peak: Callable[[int, Float[Array, " motion"]], Float[Array, ""]]

    def from_channel(self, first: int) -> "Increments":
        """Returns the increments with their bridge maxima numbered from this one, so that each event has its own."""
        return self._replace(peak=lambda channel, direction: self.peak(first + channel, direction))


class Channels(NamedTuple):
    """How many Brownian increments, Lévy areas and bridge maxima a step needs. Its normals come in that order."""

    motions: int
    areas: int
    peaks: int

    @property
    def total(self) -> int:
        """The number of normals in a step. Each bridge maximum takes two."""
        return self.motions + self.areas + 2 * self.peaks

    def increments(self, normals: Float[Array, " channel"]) -> Increments:
        """Divides the normals of one step among their uses."""
        first_of_peaks = self.motions + self.areas

        def peak(channel: int, direction: Array) -> Array:
            # Half the sum of two squared normals is a standard exponential, which serves for any direction.
            first = first_of_peaks + 2 * channel
            two_normals = normals[first : first + 2].astype(float)
            return (two_normals**2).sum() / 2

        return Increments(normals[: self.motions], normals[self.motions : first_of_peaks], peak)


def merged(first: Increments, second: Increments, first_length: ArrayLike, second_length: ArrayLike) -> Increments:
    """Returns the increments of the same Brownian path over two consecutive steps together.

    Let the steps take the shares `a²` and `b²` of the whole, with the increments `W₁, W₂` and the areas `H₁, H₂`. Then

        W = a W₁ + b W₂,    H = √3 a b (b W₁ - a W₂) + a³ H₁ + b³ H₂,

    and the path's maximum is the greater of the two steps' maxima. A step of length 0 leaves the other's as they are.

    The time loop also gives one length as 0 to select a single step, so that fine and coarse steps share their code.
    """
    first_share = divide(first_length, first_length + second_length, 1.0)
    first_scale = root(first_share)
    second_scale = root(1 - first_share)

    brownian = _weighted_sum((first_scale, first.brownian), (second_scale, second.brownian))
    area = first.area.astype(float)
    if area.size:
        cross_weight = math.sqrt(3) * first_scale * second_scale
        area = _weighted_sum(
            (cross_weight * second_scale, first.brownian),
            (-cross_weight * first_scale, second.brownian),
            (first_scale**3, first.area),
            (second_scale**3, second.area),
        )

    def peak(channel: int, direction: Array) -> Array:
        first_rise = (direction * first.brownian.astype(float)).sum()
        second_rise = (direction * second.brownian.astype(float)).sum()
        first_maximum = first_scale * bridge_maximum(0.0, first_rise, first.peak(channel, direction))
        middle = first_scale * first_rise
        second_maximum = middle + second_scale * bridge_maximum(0.0, second_rise, second.peak(channel, direction))
        maximum = jnp.maximum(first_maximum, second_maximum)
        # This inverts `bridge_maximum`: a bridge from 0 to `W` has the maximum `M` for the variable `2 M (M - W)`.
        return 2 * maximum * (maximum - first_scale * first_rise - second_scale * second_rise)

    return Increments(brownian, area, peak)


def _weighted_sum(*terms: tuple[Array, Array]) -> jax.Array:
    """Returns the sum of each weight times its normals.

    The normals have only float32's digits, so they are combined in that type, which is twice as quick.
    """
    (weight, normals), *later_terms = terms
    total = jnp.asarray(weight, normals.dtype) * normals
    for weight, normals in later_terms:
        total = jnp.add(total, jnp.asarray(weight, normals.dtype) * normals)
    return total.astype(float)


def bridge_maximum(start: Array | float, end: Array, scaled_exponential: Array) -> Array:
    """Returns the maximum of a Brownian bridge from `a` to `b`, which is `(a + b + √((b - a)² + 2 v E)) / 2`.

    `scaled_exponential` is `v E`: the variance of the Brownian motion over the step, times a standard exponential.
    """
    return (start + end + root((end - start) ** 2 + 2 * scaled_exponential)) / 2
