"""The fan chart."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sdeprob.axes import finished, literal, next_colour, panels
from sdeprob.laws.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TAILS = (0.01, 0.05, 0.25)


def fan_chart(lines: list[Estimate], *, is_discrete: bool, error: float | None, ax: Any, label: str | None) -> "Figure":
    """Panel `i` shows a batch of starts that differ in component `i`."""
    from matplotlib.ticker import MaxNLocator

    drawn = panels(ax, 1, len(lines), (2 + 3.5 * len(lines), 3.5), sharey=True)
    colour, flag = next_colour(drawn[0]), "" if error is None else f"not converged: error {error:.2g}"
    for component, (axes, line) in enumerate(zip(drawn, lines, strict=False)):
        law, places = line.law, line.starts[:, component]
        for rank, tail in enumerate(_TAILS, 1):
            low, high = law.quantile(law.for_each_law([tail, 1 - tail])).T
            style = {"color": colour, "alpha": 0.12 * rank, "linewidth": 0}
            style["label"] = f"{tail:.0%} to {1 - tail:.0%}" * (label is None)
            if is_discrete:
                axes.bar(places, high - low, 0.6, low, **style)
            else:
                axes.fill_between(places, low, high, **style)
        axes.plot(
            places, law.median(), "_" if is_discrete else "-", color=colour, label=literal(label or "median", flag)
        )
        axes.plot(places, law.mean(), "x" if is_discrete else "--", color=colour, label="mean" * (label is None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_discrete, steps=[1, 2, 5, 10]))
        others = [
            f"{line.names[other]} = {line.starts[0, other]:.3g}"
            for other in np.arange(len(lines))
            if other != component
        ]
        axes.set_xlabel(literal(f"start {line.names[component]}" + (f", at {others[0]}" if len(others) == 1 else "")))
    drawn[0].set_ylabel("return")
    return finished(drawn[0])
