"""One law split into its atoms and a smooth density."""

import numpy as np

from sdeprob._runtime.arrays import root
from sdeprob.laws.quantiles import QuantileFunction


def atoms(law: QuantileFunction, draws: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The places and masses of the atoms. A lone draw is no evidence of one."""
    flat = law.low == law.high
    places, index = np.unique(law.low[flat], return_inverse=True)
    masses = np.bincount(index, law.mass[flat], len(places))
    # Less than one draw's mass comes from weights, where a lone draw's cell is not flat.
    enough = (masses > 1.5 / draws) | ((masses > 0) & (masses < 0.5 / draws)) if draws else masses > 1e-9
    if draws and len(places) > 2 and np.array_equal(places, places.astype(np.float32)):
        # Draws in float32 tie by chance, about as often as their neighbours are one step of it away.
        ends = np.unique(np.r_[law.low, law.high])
        steps = np.spacing(abs(places).astype(np.float32))
        near = np.clip(np.searchsorted(ends, places) + np.array([[-8], [8]]), 0, len(ends) - 1)
        chance = draws * (np.diff(law.cdf(ends[near].ravel()).reshape(2, -1), axis=0)[0] - masses) * steps
        chance /= np.diff(ends[near], axis=0)[0]
        enough &= (chance * draws < 1e-2) | (masses * draws > chance + 6 * root(chance) + 6)
    return places[enough], masses[enough]


def pieces_for(draws: float | None, error: float) -> int:
    """Of the spline: as many as the number of draws can resolve, or with none the error."""
    return max(int(1.5 * (draws or (3 / np.clip(np.nan_to_num(error, nan=1.0), 3e-4, 0.03)) ** 2) ** 0.27), 2)


def density(law: QuantileFunction, draws: int | None, error: float, z: np.ndarray, share: float = 1.0) -> np.ndarray:
    """The density of all but the atoms: the slope of a monotone spline through the CDF, in a `share` of its pieces."""
    from scipy.interpolate import PchipInterpolator

    keep = (law.mass > 0) & ~((law.low == law.high) & np.isin(law.low, atoms(law, draws)[0]))
    if not keep.any():
        return np.where(np.isnan(z), np.nan, 0.0)
    total = law.mass[keep].sum()
    rest = QuantileFunction(np.r_[0, np.cumsum(law.mass[keep])] / total, law.low[keep], law.high[keep])
    pieces = max(int(share * pieces_for(draws and draws * total, error)), 2)
    even = np.linspace(0, 1, pieces + 1)
    knots = rest.quantile(even**2 / (even**2 + (1 - even) ** 2))
    # A gap that fills most of the distance between two knots gets knots of its own.
    starts = rest.high[:-1]
    ends = rest.low[1:]
    piece = np.clip(np.searchsorted(knots, starts, "right") - 1, 0, pieces - 1)
    wide = (ends - starts > np.diff(knots)[piece] / 4) & (piece > 0) & (piece < pieces - 1)
    knots = np.unique(np.r_[knots, starts[wide], ends[wide]])
    knots = knots[np.diff(knots, append=np.inf) > 4 * np.spacing(abs(knots))]  # cut paths tie but for rounding
    if len(knots) < 2:
        return np.where(np.isnan(z), np.nan, 0.0)
    spline = PchipInterpolator(knots, np.r_[0, rest.cdf(knots[1:])])
    inside = np.clip(z, knots[0], knots[-1])
    return np.where((z < knots[0]) | (z > knots[-1]), 0.0, total * np.maximum(spline(inside, 1), 0))
