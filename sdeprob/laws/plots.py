"""The density, the CDF and the tail of laws, each in its error band."""

import math
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from sdeprob._runtime.arrays import root
from sdeprob.laws.axes import finished, literal, next_colour, panels
from sdeprob.laws.density import atoms, density, pieces_for
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import CVaR, Quantile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# the last is the chance beyond each end of a linear scale
_MOST_LAWS = 10
_SHOWN = 0.002
_MOST_LABELS = 2  # of atoms
_AXIS_LABELS = {"density": "density", "cdf": "cumulative probability", "tail": "chance of exceeding"}
_BAND = {"alpha": 0.25, "linewidth": 0}


def plot_laws(named: dict[Any, Estimate], kind: str | None, risk: CVaR | None, ax: Any) -> "Figure":
    """`named` has a law or a batch under each label. `risk` is marked."""
    if kind not in (None, *_AXIS_LABELS):
        raise ValueError(f"kind must be 'density', 'cdf' or 'tail'; got {kind!r}.")
    if (size := sum(math.prod(one.shape) for one in named.values())) > _MOST_LAWS:
        raise ValueError(f"plot shows at most {_MOST_LAWS} laws, and this has {size}: index it first.")
    kinds = [kind] if kind else ["density", "cdf"]
    drawn = dict(zip(kinds, panels(ax, 1, len(kinds), (1.6 + 3.7 * len(kinds), 3.3), sharex=True), strict=False))
    first = next(iter(drawn.values()))
    last = [*drawn.values()][-1]
    for label, batch in named.items():
        for index, start in zip(np.ndindex(batch.shape), batch.start_labels(), strict=True):
            one = batch.select(index)
            colour = next_colour(first)
            is_flagged = not one.converged and not np.isnan(one.error)
            flag = f"not converged: error {one.reported_error:.2g}" * is_flagged
            for own, axes in drawn.items():
                style = {"color": colour, "label": literal(label, start * bool(batch.shape), flag) * (axes is last)}
                (_draw_density if own == "density" else _draw_chances)(axes, one, own == "tail", style)
                axes.set(xlabel=axes.get_xlabel() or "return", ylabel=axes.get_ylabel() or _AXIS_LABELS[own])
                axes.locator_params("x", **{"nbins": 6} if axes.get_xscale() == "linear" else {})
                if risk:
                    _mark(axes, one, risk, "0.25" if size == 1 and ax is None else colour, size == 1 and axes is last)
    return finished(last)


def _draw_density(axes: Any, one: Estimate, _: bool, style: dict[str, Any]) -> None:
    z = _across(one, _SHOWN, 1 - _SHOWN)
    colour = style["color"]
    heights, bars = density_with_bars(one, z)
    axes.plot(z, heights, **style)
    top = np.minimum(heights + bars, 1.25 * heights.max())
    axes.fill_between(z, np.maximum(heights - bars, 0), top, color=colour, **_BAND).sticky_edges.y.append(0)
    places, masses = atoms(one.law, one.draw_count)
    # An atom has no density: beside one, its stem is drawn against the height of the axes.
    frame, tops = (axes.get_xaxis_transform(), 0.85 * masses) if heights.any() else (axes.transData, masses)
    axes.vlines(places, 0, tops, color=colour, linewidth=3, transform=frame)
    for at in np.argsort(-masses)[: _MOST_LABELS * (heights.any() or len(places) <= _MOST_LABELS)]:
        side = 1 if places[at] < z.mean() else -1
        where = {"xycoords": frame, "textcoords": "offset points"}
        if masses[at] > 0.02:  # towards the middle, where there is room
            text = f"P = {masses[at]:.2f}"
            align = "left" if side > 0 else "right"
            axes.annotate(text, (places[at], tops[at]), (5 * side, 0), ha=align, color=colour, **where)
    if not heights.any() and not axes.get_ylabel():
        axes.set_ylabel("probability")


def _draw_chances(axes: Any, one: Estimate, is_tail: bool, style: dict[str, Any]) -> None:
    """On a log scale it goes as far as the law is known."""
    law = one.law
    least = least_chance(one)
    target = target_point(one)
    is_far = is_tail or axes.get_yscale() == "log"
    low = _SHOWN
    high = 1 - _SHOWN
    aimed = abs(is_tail - target[0]) if target else 0
    depth = min(least, aimed / 3 or 1) if is_far else 0
    if is_far:
        low, high = (0.05, 1 - depth) if is_tail else (depth, 0.95)
        axes.set_yscale("log")
    places = atoms(law, one.draw_count)[0]
    z = np.sort(np.r_[_across(one, low, high), places, np.nextafter(places, -np.inf)])
    chances = (law.sf if is_tail else law.cdf)(z)
    axes.plot(z, np.where(chances >= depth * 0.99, chances, np.nan), **style)
    if not np.isnan(one.error):
        low_band, high_band = chance_band(one, z, is_tail)
        is_known = chances >= least * is_far
        axes.fill_between(z, np.maximum(low_band, depth), high_band, where=is_known, color=style["color"], **_BAND)
    if is_far and target and 0 < aimed < 0.5 and any(target[1:]):
        place = law.quantile(np.array(target[:1]))
        axes.errorbar(place, aimed, xerr=target[1], yerr=target[2], color=style["color"], marker=".", capsize=2)


def _across(one: Estimate, low: float, high: float) -> np.ndarray:
    ends = one.law.quantile(np.array([low, high]))
    margin = 0.05 * np.ptp(ends) or 0.1 * abs(ends[0]) or 1.0
    return np.linspace(ends[0] - margin, ends[1] + margin, 600)


def _mark(axes: Any, one: Estimate, risk: CVaR, colour: Any, is_named: bool) -> None:
    level = np.clip(risk.alpha if risk.tail == "lower" else 1 - risk.alpha, 1e-15, 1 - 1e-15)
    names = f"{100 * level:.10g}% quantile", f"CVaR, worst {100 * risk.alpha:g}%"
    for name, statistic, style in zip(names, (Quantile(level), risk), ("--", ":"), strict=True):
        place = statistic._of(one.law)
        axes.axvline(place, color=colour, linestyle=style, linewidth=1, label=f"{name}: {place:.4g}" * is_named)


# MERGED:
# Error bars along the curves of one law.


# beyond a level that has a bar
_FEWEST_DRAWS = 8
_LEAST_UNSAMPLED = 1e-4


def least_chance(one: Estimate) -> float:
    """The smallest at which the whole law's errors mean something."""
    if one.particles is not None:
        return min(0.5 / one.particles.shape[-1], 0.25)
    return min(_FEWEST_DRAWS / one.draw_count, 0.25) if one.draw_count else _LEAST_UNSAMPLED


def target_point(one: Estimate) -> tuple[float, float, float] | None:
    """Where the law was made accurate: the level, and the bar across it or along it. A file has the target as text."""
    if not (found := re.fullmatch(r"(\w+)\((\w+)=(?:np.float\d+\()?([^,)]+).*", one.target or "")):
        return None
    kind = found[1]
    number = float(found[3])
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
    law = one.law
    draws = one.draw_count
    error = float(one.error)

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
