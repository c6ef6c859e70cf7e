"""Laws made from the values of a CDF, which a numerical scheme may have left a little wrong."""

import numpy as np
import scipy

from sdeprob.laws.quantiles import QuantileFunction, concatenated

_NOISE = 1e-10
_LEAST_ATOM = 1e-6


def from_cdf(knots: np.ndarray, values: np.ndarray) -> QuantileFunction:
    """For each row, the nearest CDF that is linear between the knots. Flattening a dip keeps the mean."""
    knots = np.broadcast_to(knots, values.shape)
    widths = np.diff(knots, prepend=knots[:, :1], append=knots[:, -1:])
    weights = np.maximum(widths[:, 1:] + widths[:, :-1], np.finfo(float).tiny ** 0.5)
    levels = np.array(
        [scipy.optimize.isotonic_regression(row, weights=weight).x for row, weight in zip(values, weights, strict=True)]
    )
    levels = np.where(levels < _NOISE, 0, np.where(levels > 1 - _NOISE, 1, levels))
    levels[:, 0] = 0
    levels[:, -1] = 1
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
        levels = laws.edges[row]
        knots = np.r_[laws.low[row], laws.high[row, -1]]
        if wanted.sum() > 1 - _LEAST_ATOM * len(wanted):
            levels = np.repeat(np.r_[0, np.cumsum(wanted[wanted > 0])], 2)[1:-1]
            levels = levels / levels[-1]
            knots = np.repeat(places[wanted > 0], 2)
        else:
            levels, knots = _gathered(levels, knots, places[wanted > 0], wanted[wanted > 0])
        gathered.append(QuantileFunction(levels[None], knots[None, :-1], knots[None, 1:]))
    return concatenated(gathered)


def _gathered(
    levels: np.ndarray, knots: np.ndarray, places: np.ndarray, masses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each atom takes the levels nearest its place. Where those of two overlap, both give way."""
    if not len(places):
        return levels, knots
    wanted = [_nearest_level(levels, knots, *atom) for atom in zip(places, masses, strict=True)]
    below = np.cumsum(masses) - masses
    starts = below + scipy.optimize.isotonic_regression(wanted - below, weights=masses).x.clip(0, 1 - masses.sum())
    ends = starts + masses
    bounds = np.r_[-np.inf, places, np.inf]
    pieces = []
    for which, (low, high) in enumerate(zip(np.r_[0, ends], np.r_[starts, 1], strict=True)):
        if high - low > _NOISE:
            is_inside = (low < levels) & (levels < high)
            (first, last) = np.interp([low, high], levels, knots)
            own = np.r_[first, knots[is_inside], last].clip(*bounds[which : which + 2])
            pieces.append((np.r_[low, levels[is_inside], high], own))
        if which < len(places):
            pieces.append((np.array([starts[which], ends[which]]), np.full(2, places[which])))
    levels, knots = map(np.concatenate, zip(*pieces, strict=True))
    return np.r_[0, np.maximum.accumulate(levels[1:-1]).clip(0, 1), 1], knots


def _nearest_level(levels: np.ndarray, knots: np.ndarray, place: float, mass: float) -> float:
    """Where the narrowest interval about the place that holds this mass begins."""
    radii = np.sort(abs(knots - place))
    lower = np.interp(place - radii, knots, levels)
    upper = np.interp(place + radii, knots, levels)
    return float(np.interp(mass, upper - lower, lower))
