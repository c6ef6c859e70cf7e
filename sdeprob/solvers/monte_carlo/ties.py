"""Paths that are cut before anything has happened to them have equal returns, which are no atom of the law."""

import numpy as np

from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.monte_carlo.errors import SLOWEST_FADING
from sdeprob.solvers.monte_carlo.saved import SavedPath

_MOST_TIES = 32
_LASTING = 0.05  # the most of a tie that may still leave it, for it to count as an atom


def without_false_atoms(law: QuantileFunction, saved: SavedPath, rounding: float) -> QuantileFunction:
    """A tie that paths are still leaving gets the least width that a number can have."""
    heavy, low = (law.low == law.high) * law.mass * saved.value.shape[-1] > 1.5, law.low.copy()
    if not heavy.any():
        return law
    for start in np.flatnonzero(heavy.any(-1) & (law.spread() > 0)):
        values, is_cut = saved.value[:, 0, start], saved.absorber[start] < 0
        for place in np.unique(law.low[start, heavy[start]])[:_MOST_TIES]:
            is_tied = np.isclose(values[-1], place, rtol=rounding, atol=0)
            if (members := np.flatnonzero(is_tied & is_cut)).size < max(is_tied.sum() / 2, 1):
                continue
            # Those that were with these paths at the two earlier saves, and have parted from them since.
            was_tied = np.isclose(values[:2], np.median(values[:2, members], -1, keepdims=True), rtol=1e-11, atol=0)
            earlier, later = (was_tied[0] & ~was_tied[1]).sum(), (was_tied[1] & ~is_tied).sum()
            fading = min(later / (earlier + 1), SLOWEST_FADING)
            if later * fading / (1 - fading) > _LASTING * len(members):
                low[start, (law.low[start] == place) & (law.high[start] == place)] = np.nextafter(place, -np.inf)
    return law._replace(low=low)
