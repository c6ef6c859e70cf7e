"""The fan chart."""

from typing import TYPE_CHECKING

import numpy as np

from sdeprob.laws.estimate import Estimate
from sdeprob.laws.plots import literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TAILS = (0.01, 0.05, 0.25)


def fan_chart(lines: list[Estimate], *, is_discrete: bool, error: float | None) -> "Figure":
    """Panel `i` shows a batch of starts that differ in component `i`."""
    import matplotlib.pyplot as plt

    size = (2 + 4 * len(lines), 3.6)
    figure, panels = plt.subplots(1, len(lines), figsize=size, sharey=True, layout="constrained", squeeze=False)
    for component, (axes, line) in enumerate(zip(panels[0], lines, strict=True)):
        law, places = line.law, line.starts[:, component]
        for rank, tail in enumerate(_TAILS, 1):
            low, high = law.quantile(law.for_each_law([tail, 1 - tail])).T
            style = {"color": "C0", "alpha": 0.14 * rank, "linewidth": 0, "label": f"{tail:.0%} to {1 - tail:.0%}"}
            if is_discrete:
                axes.bar(places, high - low, 0.6, low, **style)
            else:
                axes.fill_between(places, low, high, **style)
        axes.plot(places, law.median(), "o" if is_discrete else "-", color="C0", label="median")
        axes.plot(places, law.mean(), "x" if is_discrete else "--", color="C3", label="mean")
        others = [
            f"{line.names[other]} = {line.starts[0, other]:.3g}"
            for other in np.arange(len(lines))
            if other != component
        ]
        axes.set_xlabel(literal(f"start {line.names[component]}" + (f", at {others[0]}" if len(others) == 1 else "")))
    panels[0, 0].set_ylabel("return")
    panels[0, 0].legend(fontsize="small")
    if error is not None:
        figure.suptitle(f"Not converged: estimated error {error:.2g}", color="C3")
    return figure
