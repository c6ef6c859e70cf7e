"""Laws held as quantiles at the middles of equal shares."""

import numpy as np
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob.agents.setting import Scales
from sdeprob.laws.empirical import from_scores
from sdeprob.laws.quantiles import QuantileFunction


def laws_of(scales: Scales, quantiles: Array) -> QuantileFunction:
    """From a network's quantiles, which may cross."""
    return from_scores(
        scales["unit"] * np.sort(np.asarray(quantiles, float)), ndtri(middle_levels(quantiles.shape[-1]))
    )
