"""True error over estimated error, for every solver on every family that it takes; the flows in transitions form.

python -m benchmarks.calibration [SOLVER ...]
"""

import sys
import warnings

import numpy as np

import sdeprob as sp
from tests.families import CASES, case, true_error

TOL, BUDGET = 0.02, 3.0
SEEDS = {"MonteCarlo": 3, "HJB": 1, "SketchDP": 1, "JKO": 1, "SVGD": 1, "Langevin": 1, "NeuralQuantiles": 1}
FORMS = {name: {"form": "transitions"} for name in ("SketchDP", "JKO", "SVGD", "Langevin")}
FOR_THE_NETWORK = ["ou", "quadratic", "perpetuity", "asian", "heston", "two-barrier", "munos", "linear-3d", "claims"]


def runs(name):
    """The true error, the estimate, and whether it converged."""
    for family in FOR_THE_NETWORK if name == "NeuralQuantiles" else CASES:
        model, quantiles = case(family)
        for seed in range(SEEDS[name]):
            try:
                returns = model.evaluate_returns(
                    solver=getattr(sp, name)(**FORMS.get(name, {})), tol=TOL, seed=seed, budget=BUDGET, progress=False
                )
            except sp.SolverError:
                break
            yield true_error(returns, quantiles), returns.error, returns.converged
            if true_error(returns, quantiles) > 2 * returns.error + 1e-9:
                print(f"  {name} on {family}: true {true_error(returns, quantiles):.2g}, estimated {returns.error:.2g}")


def show(label, rows):
    true, estimated, converged = np.array(rows).T
    ratios = true / np.maximum(estimated, 1e-9)
    print(
        f"{label:16} {len(rows):4} runs, {converged.sum():4.0f} converged; within twice {np.mean(ratios <= 2):.1%}; "
        f"median ratio {np.median(ratios):.2f}; worst converged {true.max(where=converged > 0, initial=0):.4f}",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    everything, names = [], sys.argv[1:] or list(SEEDS)
    for name in names:
        show(name, rows := list(runs(name)))
        everything += rows
    show("all", everything)
