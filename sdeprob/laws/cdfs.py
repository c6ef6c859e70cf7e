"""Laws made from the values of a CDF, which a numerical scheme may have left a little wrong."""

import numpy as np
from scipy.optimize import isotonic_regression

from sdeprob.laws.quantiles import QuantileFunction, concatenated

_NOISE = 1e-10
_LEAST_ATOM = 1e-6


def from_cdf(knots: np.ndarray, values: np.ndarray) -> QuantileFunction:
    """For each row, the nearest CDF that is linear between the knots. Flattening a dip keeps the mean."""
    knots = np.broadcast_to(knots, values.shape)
    widths = np.diff(knots, prepend=knots[:, :1], append=knots[:, -1:])
    weights = np.maximum(widths[:, 1:] + widths[:, :-1], np.finfo(float).tiny ** 0.5)
    levels = np.array([isotonic_regression(row, weights=weight).x for row, weight in zip(values, weights, strict=True)])
    levels = np.where(levels < _NOISE, 0, np.where(levels > 1 - _NOISE, 1, levels))
    levels[:, 0], levels[:, -1] = 0, 1
    first = np.where(levels == 0, knots, -np.inf).max(-1, keepdims=True)
    last = np.where(levels == 1, knots, np.inf).min(-1, keepdims=True)
    knots = np.clip(knots, first, last)
    return QuantileFunction(levels, knots[:, :-1], knots[:, 1:])


def with_atoms(laws: QuantileFunction, places: np.ndarray, masses: np.ndarray) -> QuantileFunction:
    """Laws from `from_cdf`, with the mass nearest each place gathered into its atom. `masses` is `[law, atom]`."""
    if not (masses > _LEAST_ATOM).any():
        return laws
    places, index = np.unique(places, return_inverse=True)
    masses = np.where(masses > _LEAST_ATOM, masses, 0) @ np.eye(len(places))[index]
    gathered = []
    for row, wanted in enumerate(masses):
        levels, knots = laws.edges[row], np.r_[laws.low[row], laws.high[row, -1]]
        if wanted.sum() > 1 - _LEAST_ATOM * len(wanted):
            levels = np.repeat(np.r_[0, np.cumsum(wanted[wanted > 0])], 2)[1:-1]
            levels, knots = levels / levels[-1], np.repeat(places[wanted > 0], 2)
        else:
            for place, mass in zip(places[wanted > 0], wanted[wanted > 0], strict=True):
                levels, knots = _gathered(levels, knots, place, mass)
        gathered.append(QuantileFunction(levels[None], knots[None, :-1], knots[None, 1:]))
    return concatenated(gathered)


def _gathered(levels: np.ndarray, knots: np.ndarray, place: float, mass: float) -> tuple[np.ndarray, np.ndarray]:
    radii = np.sort(abs(knots - place))
    lower, upper = np.interp(place - radii, knots, levels), np.interp(place + radii, knots, levels)
    radius, start = np.interp(mass, upper - lower, radii), np.interp(mass, upper - lower, lower)
    start = min(start, 1 - mass)
    end = start + mass
    before, after = levels < start, levels > end
    left, right = place - radius * before.any(), place + radius * after.any()
    return (
        np.r_[levels[before], start, start, end, end, levels[after]],
        np.r_[np.minimum(knots[before], left), left, place, place, right, np.maximum(knots[after], right)],
    )
