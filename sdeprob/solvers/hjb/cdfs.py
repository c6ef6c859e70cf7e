"""Laws made from the values of a CDF, which a numerical scheme may have left a little wrong.

Within this module a CDF is linear between its `knots`, which are returns, and takes the values `levels` at them.
"""

import numpy as np
import scipy
from jaxtyping import Float

from sdeprob.laws.quantiles import QuantileFunction, concatenated

_NOISE = 1e-10  # a probability below this is taken for rounding
_LEAST_ATOM = 1e-6  # the least probability that is kept as an atom
_LEAST_WEIGHT = np.finfo(float).tiny ** 0.5  # isotonic regression needs positive weights, even where knots coincide


def from_cdf(knots: Float[np.ndarray, "*law knot"], values: Float[np.ndarray, "law knot"]) -> QuantileFunction:
    """Returns, for each row of values, the law with the nearest CDF that is linear between the knots.

    That CDF is the isotonic regression of the row. Each knot is weighted by the width around it, so that flattening a
    dip keeps the law's mean.

    Along the last axis the knots must not decrease. The first and the last value are taken to be 0 and 1.
    """
    knots = np.broadcast_to(knots, values.shape)
    widths = np.diff(knots, prepend=knots[:, :1], append=knots[:, -1:])
    weights = np.maximum(widths[:, 1:] + widths[:, :-1], _LEAST_WEIGHT)
    levels = np.array([_isotonic(row, row_weights) for row, row_weights in zip(values, weights, strict=True)])
    levels[levels < _NOISE] = 0
    levels[levels > 1 - _NOISE] = 1
    levels[:, 0] = 0
    levels[:, -1] = 1

    # The knots outside a law's support move onto its ends.
    lowest = np.where(levels == 0, knots, -np.inf).max(-1, keepdims=True)
    highest = np.where(levels == 1, knots, np.inf).min(-1, keepdims=True)
    knots = np.clip(knots, lowest, highest)
    return QuantileFunction(levels, knots[:, :-1], knots[:, 1:])


def with_atoms(
    laws: QuantileFunction, places: Float[np.ndarray, " atom"], masses: Float[np.ndarray, "law atom"]
) -> QuantileFunction:
    """Returns laws from `from_cdf`, with so much of the mass nearest to each place gathered into an atom there.

    A scheme smears an atom over the cells around it, and this undoes that.
    """
    if not (masses > _LEAST_ATOM).any():
        return laws
    # Atoms at the same place are added up.
    places, place_of_atom = np.unique(places, return_inverse=True)
    masses = np.where(masses > _LEAST_ATOM, masses, 0) @ np.eye(len(places))[place_of_atom]

    sharpened = []
    for row, law_masses in enumerate(masses):
        is_atom = law_masses > 0
        # The atoms hold all the mass if no more is missing than the small atoms that were dropped could have had.
        if law_masses.sum() > 1 - _LEAST_ATOM * len(law_masses):
            levels, knots = _only_atoms(places[is_atom], law_masses[is_atom])
        else:
            smeared_knots = np.r_[laws.low[row], laws.high[row, -1]]
            levels, knots = _gathered(np.asarray(laws.edges[row]), smeared_knots, places[is_atom], law_masses[is_atom])
        sharpened.append(QuantileFunction(levels[None], knots[None, :-1], knots[None, 1:]))
    return concatenated(sharpened)


def _only_atoms(
    places: Float[np.ndarray, " atom"], masses: Float[np.ndarray, " atom"]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the levels and the knots of a law that consists of these atoms, scaled to a total mass of 1."""
    # Each place is a knot twice. Masses of 0.3 and 0.7 at `a` and `b` give the levels (0, 0.3, 0.3, 1) at the knots (a,
    # a, b, b).
    levels = np.repeat(np.r_[0, np.cumsum(masses)], 2)[1:-1]
    return levels / levels[-1], np.repeat(places, 2)


def _gathered(
    levels: Float[np.ndarray, " knot"],
    knots: Float[np.ndarray, " knot"],
    places: Float[np.ndarray, " atom"],
    masses: Float[np.ndarray, " atom"],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the levels and the knots of one law, after each atom has taken the range of levels nearest its place.

    Where the ranges of two atoms would overlap, both give way. The places are sorted.

    For example, take the uniform law on `[0, 1]`, and an atom of mass 0.2 at 0.5. The atom takes the levels from 0.4 to
    0.6, whose quantiles all become 0.5. The other levels keep their quantiles.
    """
    if not len(places):
        return levels, knots
    wanted_starts = [_first_level(levels, knots, place, mass) for place, mass in zip(places, masses, strict=True)]
    # The ranges are disjoint if the mass below each atom that belongs to no atom never falls from one to the next.
    atoms_below = np.cumsum(masses) - masses
    rest_below = _isotonic(wanted_starts - atoms_below, masses).clip(0, 1 - masses.sum())
    starts = atoms_below + rest_below
    ends = starts + masses

    # The new law alternates between a stretch of the old one and an atom. Each stretch is clipped to lie between its
    # two atoms, so that the quantiles still increase where an atom has given way.
    limits = np.r_[-np.inf, places, np.inf]
    new_levels = []
    new_knots = []
    for index, (low, high) in enumerate(zip(np.r_[0, ends], np.r_[starts, 1], strict=True)):
        if high - low > _NOISE:
            is_inside = (low < levels) & (levels < high)
            first, last = np.interp([low, high], levels, knots)
            new_levels.append(np.r_[low, levels[is_inside], high])
            new_knots.append(np.r_[first, knots[is_inside], last].clip(limits[index], limits[index + 1]))
        if index < len(places):
            new_levels.append(np.array([starts[index], ends[index]]))
            new_knots.append(np.full(2, places[index]))
    # Where one part ends and the next begins, rounding can put two levels out of order.
    inner_levels = np.maximum.accumulate(np.concatenate(new_levels)[1:-1]).clip(0, 1)
    return np.r_[0, inner_levels, 1], np.concatenate(new_knots)


def _first_level(
    levels: Float[np.ndarray, " knot"], knots: Float[np.ndarray, " knot"], place: float, mass: float
) -> float:
    """Returns the CDF at the low end of the narrowest interval that is centred on the place and holds this mass.

    An atom that takes the levels from there upwards takes the mass that is nearest to its place.
    """
    radii = np.sort(abs(knots - place))
    lower = np.interp(place - radii, knots, levels)
    upper = np.interp(place + radii, knots, levels)
    return float(np.interp(mass, upper - lower, lower))


def _isotonic(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the non-decreasing sequence that is nearest to the values, in weighted least squares."""
    return scipy.optimize.isotonic_regression(values, weights=weights).x
