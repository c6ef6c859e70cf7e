"""Plots of the density, the CDF and the tail of laws, and the error bands around those curves.

Like an error bar, a band covers the estimated biases and three standard errors. Except for `plot_laws`, each function
takes the estimate of one law, and not a batch.
"""

import math
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, root
from sdeprob.laws.axes import AxesLike, finished, literal, next_colour, panels
from sdeprob.laws.density import atoms, density, spline_pieces
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import STANDARD_ERRORS, CVaR, Quantile, measured_tails

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

_MOST_LAWS = 10  # in one call, which is as many as Matplotlib's default cycle has colours
_Y_LABELS = {
    "density": "density",
    "cdf": "cumulative probability",
    "tail": "chance of exceeding",
    "lower_tail": "chance of falling below",
}
_PANEL_WIDTH = 3.7  # inches
_MARGIN_WIDTH = 1.6  # inches, which a new figure has besides its panels
_FIGURE_HEIGHT = 3.3  # inches
_MOST_X_INTERVALS = 6  # between the ticks of a linear axis of returns
_BAND_OPACITY = 0.25
_DARK_GREY = "0.25"  # the colour of the marks of a law that has a figure to itself

_CURVE_POINTS = 600
_X_MARGIN = 0.05  # of a curve's range of returns, added at each end
_HIDDEN_TAIL = 0.002  # the chance beyond each end of a curve, on a linear scale
_HIDDEN_OTHER_TAIL = 0.05  # on a log scale, the chance beyond the end that the scale does not magnify
_PAST_TARGET = 3  # a log scale goes on to a chance this many times smaller than the target's
_FEWEST_DRAWS_BEYOND = 8  # on a log scale, the band of a sampled law ends where fewer draws lie beyond
_LEAST_UNSAMPLED_CHANCE = 1e-4  # on a log scale, the band of a law that was not sampled ends at this chance
_GREATEST_LEAST_CHANCE = 0.25  # a band goes down this far, however few draws or particles there are

# A tail gets a panel of its own if it reaches so many widths of the body beyond that.
_FAR_WIDTHS = 6
_BODY_LEVEL = 0.1
_FAR_LEVEL = 5e-4

_HIGHEST_BAND = 1.25  # of a density's peak; its band is cut off there
_STEM_HEIGHT = 0.85  # of the axes' height, for an atom of mass 1 beside a density
_MOST_ATOM_LABELS = 2
_LEAST_LABELLED_MASS = 0.02  # of an atom
_LABEL_OFFSET = 5  # points, from an atom's stem to its label
_SPLINE_RESOLUTIONS = np.linspace(0.55, 1, 8)  # shares of the usual number of pieces, over which a density is averaged
_NEW_ATOM_MASS = 1e-3  # a bias that adds this much mass to the atoms is left out of a density's band
_BAND_SMOOTHING = 21  # points of the curve, in the moving average of a density's error bars

# This matches the `repr` of a target with arguments, such as `CVaR(alpha=0.05, ...)` or `Quantile(u=np.float64(0.9))`.
_TARGET_PATTERN = r"(?P<kind>\w+)\(\w+=(?:np.float\d+\()?(?P<number>[^,)]+).*"


class _TargetPoint(NamedTuple):
    """The point of the CDF at which a target made the law accurate. A bar that is not known, or not there, is 0."""

    level: float
    return_bar: float  # the error bar of a quantile
    chance_bar: float  # the error bar of a probability


def plot_laws(
    labelled: Collection[tuple[str | None, Estimate]], kind: str | None, risk: CVaR | None, ax: AxesLike
) -> "Figure":
    """Draws each law in its own colour, and returns the figure.

    Args:
        labelled: Pairs of a label and a law, or a batch of laws.
        kind: The one panel to draw. With `None`, there is one for the density and one for the CDF, and a further one
            for each tail that holds a small, far mode.
        risk: A CVaR to mark on every panel, together with its quantile.
    """
    if kind not in (None, *_Y_LABELS):
        raise ValueError(f"kind must be 'density', 'cdf', 'tail' or 'lower_tail'; got {kind!r}.")
    law_count = sum(math.prod(batch.shape) for _, batch in labelled)
    if law_count > _MOST_LAWS:
        raise ValueError(f"plot shows at most {_MOST_LAWS} laws, and this has {law_count}: index it first.")
    kinds = [kind] if kind else ["density", "cdf"]
    if kind is None and ax is None:
        far_modes = {tail for _, estimate in _single_laws(labelled) for tail in _tails_with_a_far_mode(estimate.law)}
        kinds += sorted(far_modes)
    size = (_MARGIN_WIDTH + _PANEL_WIDTH * len(kinds), _FIGURE_HEIGHT)
    all_axes = panels(ax, 1, len(kinds), size, sharex=len(kinds) <= 2)
    legend_axes = all_axes[: min(len(kinds), 2)][-1]
    is_alone_in_figure = law_count == 1 and ax is None

    for label, estimate in _single_laws(labelled):
        colour = next_colour(all_axes[0])
        for panel_kind, axes in zip(kinds, all_axes, strict=False):  # the user may have given fewer axes
            has_legend = axes is legend_axes
            _draw_panel(axes, panel_kind, estimate, colour, label if has_legend else "")
            if risk is not None:
                mark_colour = _DARK_GREY if is_alone_in_figure else colour
                _mark_risk(axes, estimate.law, risk, mark_colour, is_in_legend=has_legend and law_count == 1)
    return finished(legend_axes)


def _single_laws(labelled: Collection[tuple[str | None, Estimate]]) -> Iterator[tuple[str, Estimate]]:
    """Yields each law of each batch with its legend entry: the label, its start, and a warning if not converged."""
    for label, batch in labelled:
        for index, start_label in zip(np.ndindex(batch.shape), batch.start_labels(), strict=True):
            estimate = batch.select(index)
            texts = [label]
            if batch.shape:
                texts.append(start_label)
            # A law with no error estimate, such as an agent's, never counts as converged, and gets no warning.
            if not estimate.converged and not np.isnan(estimate.error):
                texts.append(f"not converged: error {estimate.reported_error:.2g}")
            yield literal(*texts), estimate


def _tails_with_a_far_mode(law: QuantileFunction) -> list[str]:
    """Returns the tails that hold too little to show as a density, and lie far beyond the rest, as a crash does."""
    least, low, high, greatest = law.quantile(np.array([_FAR_LEVEL, _BODY_LEVEL, 1 - _BODY_LEVEL, 1 - _FAR_LEVEL]))
    reach = _FAR_WIDTHS * (high - low)
    distances = {"lower_tail": low - least, "tail": greatest - high}
    return [kind for kind, distance in distances.items() if distance > reach]


def _draw_panel(axes: "Axes", kind: str, estimate: Estimate, colour: "ColorType", label: str) -> None:
    """Draws one law's curve of this kind, and labels each axis that has no label yet."""
    if kind == "density":
        _draw_density(axes, estimate, colour, label)
    else:
        if kind == "lower_tail":
            axes.set_yscale("log")
        _draw_chances(axes, estimate, colour, label, is_tail=kind == "tail")
    if not axes.get_xlabel():
        axes.set_xlabel("return")
    if not axes.get_ylabel():
        axes.set_ylabel(_Y_LABELS[kind])
    if axes.get_xscale() == "linear":
        axes.locator_params("x", nbins=_MOST_X_INTERVALS)


def _draw_density(axes: "Axes", estimate: Estimate, colour: "ColorType", label: str) -> None:
    """Draws the density in its error band, and the atoms as stems."""
    z = _returns_between(estimate.law, _HIDDEN_TAIL, 1 - _HIDDEN_TAIL)
    heights, bars = _density_with_bars(estimate, z)
    axes.plot(z, heights, color=colour, label=label)
    bottom = np.maximum(heights - bars, 0)
    top = np.minimum(heights + bars, _HIGHEST_BAND * heights.max())
    band = axes.fill_between(z, bottom, top, color=colour, alpha=_BAND_OPACITY, linewidth=0)
    band.sticky_edges.y.append(0)  # the axis then starts at 0, with no margin below

    has_density = bool(heights.any())
    _draw_atoms(axes, estimate, colour, has_density, middle=z.mean())
    if not has_density and not axes.get_ylabel():
        axes.set_ylabel("probability")


def _draw_atoms(axes: "Axes", estimate: Estimate, colour: "ColorType", has_density: bool, middle: float) -> None:
    """Draws a stem for each atom. Labels point towards the return `middle`, where there is room for them."""
    places, masses = atoms(estimate.law, estimate.draw_count)
    if has_density:
        # A mass cannot be read on the scale of a density, so the stems are drawn against the height of the axes.
        transform = axes.get_xaxis_transform()
        tops = _STEM_HEIGHT * masses
    else:
        transform = axes.transData
        tops = masses
    axes.vlines(places, 0, tops, color=colour, linewidth=3, transform=transform)

    if not has_density and len(places) > _MOST_ATOM_LABELS:
        return  # the axis shows the masses
    for atom in np.argsort(-masses)[:_MOST_ATOM_LABELS]:
        if masses[atom] > _LEAST_LABELLED_MASS:
            is_left_of_middle = places[atom] < middle
            axes.annotate(
                f"P = {masses[atom]:.2f}",
                xy=(places[atom], tops[atom]),
                xycoords=transform,
                xytext=(_LABEL_OFFSET if is_left_of_middle else -_LABEL_OFFSET, 0),
                textcoords="offset points",
                ha="left" if is_left_of_middle else "right",
                color=colour,
            )


def _draw_chances(axes: "Axes", estimate: Estimate, colour: "ColorType", label: str, is_tail: bool) -> None:
    """Draws the CDF, or for a tail the chance of exceeding, in its error band.

    A tail has a log scale, and so has a CDF on axes that already have one. There the band goes down as far as the whole
    law is known. The curve goes on past a target that lies farther out, which shows its own error bar.
    """
    law = estimate.law
    target = _target_point(estimate)
    target_chance = 0.0
    if target is not None:
        target_chance = 1 - target.level if is_tail else target.level

    is_log = is_tail or axes.get_yscale() == "log"
    if is_log:
        axes.set_yscale("log")
        band_floor = _least_known_chance(estimate, is_tail)
        curve_floor = min(band_floor, target_chance / _PAST_TARGET) if target_chance > 0 else band_floor
        levels = (_HIDDEN_OTHER_TAIL, 1 - curve_floor) if is_tail else (curve_floor, 1 - _HIDDEN_OTHER_TAIL)
    else:
        band_floor = 0.0
        curve_floor = 0.0
        levels = (_HIDDEN_TAIL, 1 - _HIDDEN_TAIL)

    # A point at each atom and another just below it make the jump there vertical.
    atom_places, _ = atoms(law, estimate.draw_count)
    z = np.sort(np.r_[_returns_between(law, *levels), atom_places, np.nextafter(atom_places, -np.inf)])
    chances = _chances(law, z, is_tail)
    is_shown = chances >= 0.99 * curve_floor  # the slack keeps a chance that is at the floor but for rounding
    axes.plot(z, np.where(is_shown, chances, np.nan), color=colour, label=label)
    if not np.isnan(estimate.error):
        bottom, top = _chance_band(estimate, z, is_tail)
        bottom = np.maximum(bottom, curve_floor)
        is_known = (chances >= band_floor).tolist()
        axes.fill_between(z, bottom, top, where=is_known, color=colour, alpha=_BAND_OPACITY, linewidth=0)

    # The bar is drawn only if the target lies in the tail that the log scale magnifies.
    if is_log and target is not None and 0 < target_chance < 0.5 and (target.return_bar or target.chance_bar):
        place = law.quantile(np.array([target.level]))
        axes.errorbar(
            place, target_chance, xerr=target.return_bar, yerr=target.chance_bar, color=colour, marker=".", capsize=2
        )


def _mark_risk(axes: "Axes", law: QuantileFunction, risk: CVaR, colour: "ColorType", is_in_legend: bool) -> None:
    """Draws a dashed vertical line at the quantile where the risk's tail begins, and a dotted one at its CVaR."""
    level = risk.alpha if risk.tail == "lower" else 1 - risk.alpha
    level = np.clip(level, 1e-15, 1 - 1e-15)  # `alpha` may be 1, and a `Quantile` cannot be at 0 or 1
    marks = [
        (f"{100 * level:.10g}% quantile", Quantile(level)._of(law), "--"),
        (f"CVaR, worst {100 * risk.alpha:g}%", risk._of(law), ":"),
    ]
    for name, place, linestyle in marks:
        label = f"{name}: {place:.4g}" if is_in_legend else ""
        axes.axvline(float(place), color=colour, linestyle=linestyle, linewidth=1, label=label)


def _returns_between(law: QuantileFunction, low_level: float, high_level: float) -> Float[np.ndarray, " point"]:
    """Returns the evenly spaced returns at which to draw a curve: those between two quantiles, and a margin."""
    low, high = law.quantile(np.array([low_level, high_level]))
    margin = _X_MARGIN * (high - low)
    if margin == 0:  # the range is one atom
        margin = 0.1 * abs(low) if low else 1.0
    return np.linspace(low - margin, high + margin, _CURVE_POINTS)


def _chances(law: QuantileFunction, z: Float[np.ndarray, " point"], is_tail: bool) -> Float[Array, " point"]:
    """Returns the chance of exceeding each `z` for a tail, and otherwise the CDF."""
    return law.sf(z) if is_tail else law.cdf(z)


def _least_known_chance(estimate: Estimate, is_tail: bool) -> float:
    """Returns the smallest tail probability at which the errors of the whole law mean something.

    On a log scale the error band ends there, since it would say nothing of the rarer outcomes.
    """
    if estimate.particles is not None:
        return min(0.5 / estimate.particles.shape[-1], _GREATEST_LEAST_CHANCE)  # the level of the outermost particle
    tails = measured_tails(estimate.sample)
    if tails is not None and np.isfinite(tails.limits[int(is_tail)]):
        chances = 1 - estimate.law.edges if is_tail else estimate.law.edges
        bars = tails.bars[int(is_tail)]
        return min(float(chances[(bars > 0) & (bars < chances / 2)].min(initial=1)), _GREATEST_LEAST_CHANCE)
    if estimate.draw_count:
        return min(_FEWEST_DRAWS_BEYOND / estimate.draw_count, _GREATEST_LEAST_CHANCE)
    return _LEAST_UNSAMPLED_CHANCE


def _target_point(estimate: Estimate) -> _TargetPoint | None:
    """Returns the point of the CDF that the estimate's target is about, or `None` for the mean or no target.

    The target is parsed from its `repr`, since that is all that a file keeps of it.
    """
    match = re.fullmatch(_TARGET_PATTERN, estimate.target or "")
    if match is None:
        return None
    number = float(match["number"])
    if match["kind"] == "CVaR":  # its bar is not that of any point of the curve
        level = 1 - number if "upper" in match.string else number
        return _TargetPoint(level, return_bar=0.0, chance_bar=0.0)
    # Only with `atol` or `rtol` is the reported error a bar in the target's own units.
    bar = 0.0 if estimate.error_unit is None else float(estimate.reported_error)
    if match["kind"] == "Quantile":
        return _TargetPoint(number, return_bar=bar, chance_bar=0.0)
    level = float(estimate.law.cdf(np.array([number]))[0])  # the number is the threshold of a `Probability`
    return _TargetPoint(level, return_bar=0.0, chance_bar=bar)


def _chance_band(estimate: Estimate, z: Float[np.ndarray, " point"], is_tail: bool) -> Float[np.ndarray, "2 point"]:
    """Returns the least and the greatest chance at each `z` that the errors allow.

    The law is moved down and up by all its biases together. Each resulting chance `p` is then widened to the end of
    Wilson's interval, which holds for a few draws too. For three standard errors and `c = 3² / draws`, its ends are
    `(p + c / 2 ± √(c p (1 - p) + c² / 4)) / (1 + c)`. A tail that was measured apart has bars of its own.
    """
    total_bias = np.abs(estimate.bias).sum(0)
    # The upward move mirrors the downward one. Otherwise a wide bar in the lower tail would raise all the cells above.
    moved_up = _with_cells_moved(estimate.law.negated(), -total_bias[::-1]).negated()
    moved_laws = [_with_cells_moved(estimate.law, -total_bias), moved_up]
    p = np.sort([_chances(law, z, is_tail) for law in moved_laws], axis=0)
    c = STANDARD_ERRORS**2 / estimate.draw_count if estimate.draw_count else 0.0
    signs = np.array([[-1], [1]])
    band = (p + c / 2 + signs * root(c * p * (1 - p) + c**2 / 4)) / (1 + c)
    tails = measured_tails(estimate.sample)
    if tails is None:
        return band
    measured = [_chances(law, z, is_tail) for pair in tails.moved(estimate.law) for law in pair]
    return np.where(tails.hold(z), [np.min(measured, 0), np.max(measured, 0)], band)


def _density_with_bars(estimate: Estimate, z: Float[np.ndarray, " point"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the density at each `z`, and its error bars, which are NaN if the law's error is not known.

    A bar adds the effects of smoothing, of each source of bias, and of three standard errors.
    """
    draws = estimate.draw_count
    error = float(estimate.error)

    def averaged_density(law: QuantileFunction, resolution: float = 1.0) -> np.ndarray:
        """Averages over splines with several numbers of pieces, since each has bumps of its own."""
        return np.mean([density(law, draws, error, z, resolution * share) for share in _SPLINE_RESOLUTIONS], 0)

    heights = averaged_density(estimate.law)
    if np.isnan(error):
        return heights, np.nan * heights

    # The effect of smoothing is taken as half the change that halving the number of pieces makes.
    bars = abs(averaged_density(estimate.law, resolution=0.5) - heights) / 2
    for shift in estimate.bias:
        if shift.any():
            moved_law = _with_cells_moved(estimate.law, shift)
            # Cells that a shift moves past each other become flat. `density` leaves those out as atoms, so the change
            # in the density would come from that, and not from the bias.
            if _mass_of_flat_cells(moved_law) < _mass_of_flat_cells(estimate.law) + _NEW_ATOM_MASS:
                bars += abs(averaged_density(moved_law) - heights)
    if draws:
        # The relative standard error is one over the root of the number of draws in a piece of the spline. Pieces hold
        # fewer draws towards the tails. With the knots of `density._knots`, one at the level `p` holds about the share
        # `4 √(p (1 - p)) / pieces` near the median, and down to half of that far out.
        levels = np.clip(estimate.law.cdf(z), 1 / (draws + 1), 1 - 1 / (draws + 1))
        draws_in_piece = draws * 4 * root(levels * (1 - levels)) / spline_pieces(draws, error)
        bars += STANDARD_ERRORS * heights / root(draws_in_piece)

    padded_bars = np.pad(bars, _BAND_SMOOTHING // 2, "edge")
    return heights, np.convolve(padded_bars, np.full(_BAND_SMOOTHING, 1 / _BAND_SMOOTHING), "valid")


def _mass_of_flat_cells(law: QuantileFunction) -> float:
    return float(law.mass[law.low == law.high].sum())


def _with_cells_moved(law: QuantileFunction, shift: Float[Array, " cell"]) -> QuantileFunction:
    """Returns the law with each cell moved by its shift. An end that falls below an earlier one is raised to it.

    Cells must stay in increasing order for the CDF to be read, and shifts that differ can break that order.
    """
    ends = np.maximum.accumulate(np.c_[law.low + shift, law.high + shift].ravel())
    return QuantileFunction(law.edges, ends[::2], ends[1::2])
