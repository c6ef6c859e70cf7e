"""True error against time for every solver, and the cost of an SVGD step as particles are added.

python -m benchmarks.solvers [PNG]
"""

import sys
import warnings
from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np

import sdeprob as sp
from benchmarks.timing import first_and_best, machine
from sdeprob.solvers.flows import descent, svgd
from tests.families import case, true_error

TOLERANCES = {
    sp.MonteCarlo: (0.04, 0.01, 0.003),
    sp.HJB: (0.04, 0.003, 0.0005),
    sp.SketchDP: (0.04, 0.01),
    sp.JKO: (0.04, 0.01),
    sp.SVGD: (0.04, 0.01),
    sp.Langevin: (0.04, 0.02),
}


def error_against_time(path):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
    for axes, name in zip(panels, ("quadratic", "two-barrier"), strict=True):
        model, quantiles = case(name)
        for kind, tolerances in TOLERANCES.items():
            runs = [partial(model.evaluate_returns, solver=kind(), tol=tol, progress=False) for tol in tolerances]
            errors = [true_error(run(), quantiles) for run in runs]
            seconds = [first_and_best(run, repeats=0)[0] for run in runs]
            print(f"{name:12} {kind.__name__:10}", *map("{:6.2f} s {:.5f}".format, seconds, errors), flush=True)
            axes.loglog(seconds, errors, "o-", label=kind.__name__)
        axes.set(title=name, xlabel="seconds, once compiled")
    panels[0].set_ylabel("true error")
    panels[1].legend(fontsize="small")
    figure.savefig(path, dpi=110)


def stein_step_cost():
    for count in (2**8, 2**10, 2**12, 2**14):
        targets = np.sort(np.random.default_rng(0).gamma(2, size=(4, count)))
        with jax.enable_x64(True):
            run = partial(svgd.stein_steps, descent.standardised(0 * targets), descent.TargetEnergy.around(targets))
            seconds = first_and_best(run)[1] / svgd.STEPS
        print(f"SVGD, {count:5} particles: {1e9 * seconds / targets.size:.0f} ns a step for each")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    stein_step_cost()
    error_against_time(sys.argv[1] if sys.argv[1:] else "solvers.png")
