"""The density, the CDF and the tail of laws, each in its error band."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from sdeprob.axes import finished, literal, next_colour, panels
from sdeprob.laws import bands, density
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.statistics import CVaR, Quantile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LAWS, _SHOWN = 10, 0.002  # the last is the chance beyond each end of a linear scale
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
    first, last = next(iter(drawn.values())), [*drawn.values()][-1]
    for label, batch in named.items():
        for index, start in zip(np.ndindex(batch.shape), batch.start_labels(), strict=True):
            one, colour = batch.select(index), next_colour(first)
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
    z, colour = _across(one, _SHOWN, 1 - _SHOWN), style["color"]
    heights, bars = bands.density_with_bars(one, z)
    axes.plot(z, heights, **style)
    top = np.minimum(heights + bars, 1.25 * heights.max())
    axes.fill_between(z, np.maximum(heights - bars, 0), top, color=colour, **_BAND).sticky_edges.y.append(0)
    places, masses = density.atoms(one.law, one.draw_count)
    # An atom has no density: beside one, its stem is drawn against the height of the axes.
    frame, tops = (axes.get_xaxis_transform(), 0.85 * masses) if heights.any() else (axes.transData, masses)
    axes.vlines(places, 0, tops, color=colour, linewidth=3, transform=frame)
    for at in np.argsort(-masses)[: _MOST_LABELS * (heights.any() or len(places) <= _MOST_LABELS)]:
        side, where = 1 if places[at] < z.mean() else -1, {"xycoords": frame, "textcoords": "offset points"}
        if masses[at] > 0.02:  # towards the middle, where there is room
            text, align = f"P = {masses[at]:.2f}", "left" if side > 0 else "right"
            axes.annotate(text, (places[at], tops[at]), (5 * side, 0), ha=align, color=colour, **where)
    if not heights.any() and not axes.get_ylabel():
        axes.set_ylabel("probability")


def _draw_chances(axes: Any, one: Estimate, is_tail: bool, style: dict[str, Any]) -> None:
    """On a log scale it goes as far as the law is known."""
    law, least, target = one.law, bands.least_chance(one), bands.target_point(one)
    is_far, low, high = is_tail or axes.get_yscale() == "log", _SHOWN, 1 - _SHOWN
    aimed = abs(is_tail - target[0]) if target else 0
    depth = min(least, aimed / 3 or 1) if is_far else 0
    if is_far:
        low, high = (0.05, 1 - depth) if is_tail else (depth, 0.95)
        axes.set_yscale("log")
    places = density.atoms(law, one.draw_count)[0]
    z = np.sort(np.r_[_across(one, low, high), places, np.nextafter(places, -np.inf)])
    chances = (law.sf if is_tail else law.cdf)(z)
    axes.plot(z, np.where(chances >= depth * 0.99, chances, np.nan), **style)
    if not np.isnan(one.error):
        low_band, high_band = bands.chance_band(one, z, is_tail)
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
