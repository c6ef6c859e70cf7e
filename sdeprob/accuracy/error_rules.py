"""The rules by which the change between two runs becomes an estimate of error."""

import numpy as np

from sdeprob._runtime.arrays import Array, ArrayLike, divide, namespace, root

SLOWEST_FADING = 0.98  # the largest ratio of one change to the one before that is believed; at 1 the sum is infinite
_LEAST_FACTOR = 0.5  # above the 1/3 of order 2, since a run is seldom so fine that its order holds exactly


def richardson_factor(order: float) -> float:
    """Returns a run's error over its change when a size is halved, if the error falls as `size ** -order`.

    That is Richardson's `1 / (2 ** order - 1)`, with a floor.

    It is 1 at order 1, and 0.5 from about order 1.6 upwards.
    """
    return max(1 / (2 ** min(order, 2) - 1), _LEAST_FACTOR)


def geometric_tail(later: ArrayLike, earlier: ArrayLike, slowest: float = SLOWEST_FADING) -> Array:
    """Returns the sum of all further changes over the `later` one, if they go on shrinking as it did.

    That is `r / (1 - r)` for the ratio `r = later / earlier`, which counts as `slowest` at most.

    For example, changes of 4 and then 2 are followed by `1 + 0.5 + ... = 2`, so the result is 1. Both must be
    nonnegative. If `earlier` is 0, nothing shows that the changes shrink, and the ratio is `slowest`.
    """
    ratio = namespace(later, earlier).minimum(divide(later, earlier, 1.0), slowest)
    return ratio / (1 - ratio)


def distance_beyond_chance(distance: Array, chance: Array) -> Array:
    """Returns the part of a distance between two laws that their noise does not explain. The two add in squares."""
    return root(distance**2 - chance**2)


def bias_and_chance(change: float | np.floating, noise: float | np.floating) -> tuple[float, float]:
    """Splits the change in one number into a bias, and the part that its noise explains, which more paths mend."""
    chance = min(abs(float(change)), float(noise))
    return abs(float(change)) - chance, chance
