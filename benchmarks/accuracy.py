"""One solver's true error beside its estimate, on each model with an exact law. It is a tool for work on a solver.

python -m benchmarks.accuracy [--solver NAME] [--tol T] [--seeds N] [CASE ...]
"""

import argparse
import time
import warnings

import numpy as np

import sdeprob as sp
from tests.families import CASES, case, true_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--solver", default="MonteCarlo")
    parser.add_argument("--tol", type=float, default=0.01)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore", sp.AccuracyWarning)

    print(f"{'case':20} {'true':>8} {'estimate':>8} {'first s':>8} {'warm s':>7}  solver")
    ratios, worst = [], 0.0
    for name in options.cases:
        model, quantiles = case(name)
        runs, seconds = [], []
        try:
            for seed in range(options.seeds):
                start = time.perf_counter()
                solver = getattr(sp, options.solver)()
                runs.append(model.evaluate_returns(solver=solver, tol=options.tol, seed=seed, progress=False))
                seconds.append(time.perf_counter() - start)
        except sp.SolverError as error:
            print(f"{name:20} refused: {str(error)[:120]}")
            continue
        errors = [true_error(returns, quantiles) for returns in runs]
        ratios += [error / max(returns.error, 1e-12) for error, returns in zip(errors, runs, strict=True)]
        worst, shown = max(worst, *errors), runs[np.argmax(errors)]
        flag = "" if all(returns.converged for returns in runs) else "  NOT CONVERGED"
        figures = f"{max(errors):8.5f} {shown.error:8.5f} {seconds[0]:8.2f} {seconds[-1]:7.2f}"
        print(f"{name:20} {figures}  {shown.solver}{flag}")
    print(
        f"{len(ratios)} runs; worst true error {worst:.5f}; true over estimated: median {np.median(ratios):.2f}, "
        f"at most 2 in {100 * np.mean(np.array(ratios) <= 2):.0f}%"
    )


if __name__ == "__main__":
    main()
