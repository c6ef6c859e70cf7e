"""True error against time for every solver. It also draws `docs/solvers.png`."""

from functools import partial

import matplotlib.pyplot as plt

import sdeprob as sp
from benchmarks.pages import ROOT
from benchmarks.timing import rounded, timed
from tests.families import case, true_error

MODELS = {"Quadratic cost": "quadratic", "Two barriers": "two-barrier"}
SHOWN_TOL = 0.01  # the one that the table has
TOLERANCES = {
    sp.MonteCarlo: (0.04, 0.01, 0.003),
    sp.HJB: (0.04, 0.01, 0.003, 0.0005),
    sp.SketchDP: (0.04, 0.01),
    sp.JKO: (0.04, 0.01),
    sp.SVGD: (0.04, 0.01),
    sp.Langevin: (0.04, 0.01),
}


def one_start():
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
    for axes, (label, name) in zip(panels, MODELS.items(), strict=True):
        model, quantiles = case(name)
        row = {"model": label}
        for kind, tolerances in TOLERANCES.items():
            runs = [partial(model.evaluate_returns, solver=kind(), tol=tol, progress=False) for tol in tolerances]
            errors = [true_error(run(), quantiles) for run in runs]
            seconds = [timed(run)[0] for run in runs]
            axes.loglog(seconds, errors, "o-", label=kind.__name__)
            row[f"`{kind.__name__}`"] = rounded(seconds[tolerances.index(SHOWN_TOL)])
        axes.set(title=label, xlabel="seconds, once compiled")
        yield row
    panels[0].set_ylabel("true error")
    panels[1].legend(fontsize="small")
    figure.savefig(ROOT / "docs" / "solvers.png", dpi=110)
