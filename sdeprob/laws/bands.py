"""Error bars along the curves of one law."""

import re

import numpy as np

from sdeprob.arrays import root
from sdeprob.laws.density import density, pieces_for
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction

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


def chance_band(one: Estimate, z: np.ndarray, is_tail: bool) -> np.ndarray:
    """The least and the greatest chance at each `z`: from the biases, and then three standard errors."""
    laws = (_moved(one.law, sign * abs(one.bias).sum(0)) for sign in (-1, 1))
    ends = np.sort([(law.sf if is_tail else law.cdf)(z) for law in laws], axis=0)
    share = 9 / (one.draw_count or np.inf)  # Wilson's interval, which holds for a few draws too
    return (ends + share / 2 + [[-1], [1]] * root(share * ends * (1 - ends) + share**2 / 4)) / (1 + share)


def density_with_bars(one: Estimate, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bars add the effects of smoothing, of each bias, and of three standard errors."""
    law, draws, error = one.law, one.draw_count, float(one.error)

    def averaged(law: QuantileFunction, share: float) -> np.ndarray:
        """Over several sets of knots, since each has bumps of its own."""
        return np.mean([density(law, draws, error, z, share * each) for each in np.linspace(0.55, 1, 8)], 0)

    heights = averaged(law, 1.0)
    if np.isnan(error):
        return heights, np.nan * heights
    bars = abs(averaged(law, 0.5) - heights) / 2
    for moved in (_moved(law, shift) for shift in one.bias if shift.any()):
        if moved.mass[moved.low == moved.high].sum() < law.mass[law.low == law.high].sum() + 1e-3:  # no new atom
            bars += abs(averaged(moved, 1.0) - heights)
    if draws:
        levels = np.clip(law.cdf(z), 1 / (draws + 1), 1 - 1 / (draws + 1))
        bars += 3 * heights / root(draws * 4 * root(levels * (1 - levels)) / pieces_for(draws, error))
    return heights, np.convolve(np.pad(bars, 10, "edge"), np.full(21, 1 / 21), "valid")


def _moved(law: QuantileFunction, shift: np.ndarray) -> QuantileFunction:
    ends = np.maximum.accumulate(np.c_[law.low + shift, law.high + shift].ravel())
    return QuantileFunction(law.edges, ends[::2], ends[1::2])
