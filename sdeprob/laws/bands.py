"""Error bars along the curves of one law."""

import re

import numpy as np

from sdeprob.arrays import root
from sdeprob.laws.density import density, pieces_for
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import Quantile

_FEWEST_DRAWS, _LEAST_UNSAMPLED = 8, 1e-4  # beyond a level that has a bar


def least_chance(one: Estimate) -> float:
    """The smallest at which the whole law's errors mean something."""
    if one.particles is not None:
        return min(0.5 / one.particles.shape[-1], 0.25)
    return min(_FEWEST_DRAWS / one.draw_count, 0.25) if one.draw_count else _LEAST_UNSAMPLED


def target_point(one: Estimate) -> tuple[float, float, float] | None:
    """Where the law was made accurate: the level, and the bar across it or along it. A file has the target as text."""
    if not (found := re.fullmatch(r"(\w+)\((\w+)=(?:np.float\d+\()?([^,)]+).*", one.target or "")):
        return None
    kind, number = found[1], float(found[3])
    if kind == "CVaR":
        return 1 - number if "upper" in found[0] else number, 0.0, 0.0
    bar = float(one.reported_error) if one.error_unit is not None else 0.0
    return (number, bar, 0.0) if kind == "Quantile" else (float(one.law.cdf(np.array([number]))[0]), 0.0, bar)


def quantile_bars(one: Estimate, levels: np.ndarray) -> np.ndarray:
    """As in `summary`."""
    return np.array([Quantile(level)._error_bar(one.law, one.bias, one.sample) for level in levels])


def density_with_bars(one: Estimate, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bars add the effects of smoothing, of each bias, and of three standard errors."""
    law, draws, error = one.law, one.draw_count, float(one.error)
    heights = density(law, draws, error, z)
    bars = abs(density(law, draws, error, z, 0.5) - heights) / 2
    if np.isnan(error):
        return heights, np.nan * bars
    for shift in one.bias:
        low, high = np.maximum.accumulate(np.c_[law.low + shift, law.high + shift].ravel()).reshape(-1, 2).T
        if not law.mass[law.low == law.high].sum() < law.mass[low == high].sum() - 1e-3:  # or it made an atom
            bars += abs(density(QuantileFunction(law.edges, low, high), draws, error, z) - heights)
    if draws:
        levels = np.clip(law.cdf(z), 1 / (draws + 1), 1 - 1 / (draws + 1))
        bars += 3 * heights / root(draws * 3 * root(levels * (1 - levels)) / pieces_for(draws, error))
    return heights, np.convolve(np.pad(bars, 10, "edge"), np.full(21, 1 / 21), "valid")
