"""Matplotlib figures of laws."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from sdeprob.laws import density
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.statistics import tail_mean

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LAWS = 10


def literal(text: str) -> str:
    """A user's text, which Matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def plot_laws(estimate: Estimate, alpha: float, tail: str) -> "Figure":
    import matplotlib.pyplot as plt

    size = math.prod(estimate.shape)
    if size > _MOST_LAWS:
        raise ValueError(f"plot shows at most {_MOST_LAWS} laws, and this batch has {size}: index it first.")
    batch = estimate.reshape((size,))
    law, level = batch.law, alpha if tail == "lower" else 1 - alpha
    quantiles = law.quantile(law.for_each_law(level))[:, 0]
    cvars = tail_mean(law, law.for_each_law(alpha), tail)[:, 0]
    shown = np.r_[law.quantile(law.for_each_law([0.002, 0.998])).ravel(), cvars]
    margin = 0.05 * np.ptp(shown) or 0.1 * abs(shown[0]) or 1.0
    grid = np.linspace(shown.min() - margin, shown.max() + margin, 600)

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharex=True, layout="constrained")
    lines = []
    for row in range(size):
        one, colour = batch.select(row), f"C{row}"
        lines.append(_draw_law(left, right, one, grid, colour))
        for axes in (left, right):
            marks = [
                axes.axvline(place, color=colour if estimate.shape else "C3", linestyle=style, linewidth=1)
                for place, style in ((quantiles[row], "--"), (cvars[row], ":"))
            ]
    labels = [f"{100 * level:g}% quantile", f"CVaR, worst {100 * alpha:g}%"]
    if estimate.shape:
        right.legend(lines + marks, [*map(literal, batch.start_labels()), *labels], fontsize="small")
    else:
        right.legend(marks, [f"{labels[0]}: {quantiles[0]:.4g}", f"{labels[1]}: {cvars[0]:.4g}"])
    left.set(xlabel="return", ylabel="density", xlim=grid[[0, -1]], ylim=(0, None))
    right.set(xlabel="return", ylabel="cumulative probability", ylim=(-0.02, 1.02))
    if not estimate.converged.all() and not np.isnan(estimate.error).all():
        figure.suptitle(f"Not converged: estimated error {estimate.reported_error.max():.2g}", color="C3")
    return figure


def _draw_law(left: Any, right: Any, one: Estimate, grid: np.ndarray, colour: str) -> Any:
    heights = density.density(one.law, one.draw_count, one.error, grid)
    left.fill_between(grid, heights, color=colour, alpha=0.2, linewidth=0)
    left.plot(grid, heights, color=colour)
    places, masses = density.atoms(one.law, one.draw_count)
    # An atom has no density: its stem is drawn against the height of the axes, and labelled.
    frame = left.get_xaxis_transform()
    left.vlines(places, 0, 0.85 * masses, color=colour, linewidth=3, transform=frame)
    for place, mass in zip(places[masses > 0.02], masses[masses > 0.02], strict=True):
        side = "left" if place < grid.mean() else "right"  # towards the middle, where there is room
        left.text(place, 0.85 * mass + 0.02, f"P = {mass:.2f}", ha=side, transform=frame, clip_on=True)
    z = np.sort(np.r_[grid, places, np.nextafter(places, -np.inf)])
    return right.plot(z, one.law.cdf(z), color=colour)[0]
