"""The generator form, and transitions on scattered states: accuracy, calibration, memory and speed.

python -m benchmarks.generator [accuracy | scattered | calibration | memory | speed | dimension] ...
"""

import sys
import warnings
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import sdeprob as sp
from benchmarks.calibration import show
from benchmarks.timing import first_and_best, in_new_process, machine
from tests import families, smooth_models
from tests.smooth_models import quadratic, quadratic_law, true_errors

TOLERANCES = {sp.JKO: 0.01, sp.SketchDP: 0.01, sp.SVGD: 0.02, sp.Langevin: 0.02}


def accuracy(names=tuple(name for name in smooth_models.MODELS if name not in ("quadratic-50", "jumps"))):
    for name in names:
        model, starts, quantiles = smooth_models.case(name)
        for kind, tol in TOLERANCES.items():
            report(name, model.evaluate_returns(starts, solver=kind(form="generator"), tol=tol), quantiles)


def scattered():
    ball, quantiles = families.case("ball-5d")
    jumping, starts, finer = smooth_models.case("jumps")
    for kind in TOLERANCES:
        report("ball-5d", ball.evaluate_returns(ball.x0[None], solver=kind(), tol=0.05), [quantiles])
        report("jumps", jumping.evaluate_returns(starts, solver=kind(), tol=0.05), finer)


def report(name, returns, quantiles):
    figures = f"true {true_errors(returns, quantiles).max():.4f}, estimated {returns.error.max():.4f}"
    print(f"{name:15} {figures}{'' if returns.converged.all() else ', NOT converged'}  {returns.solver}", flush=True)


def calibration(models=24, tol=0.02):
    """Each model is solved at two starts by every solver, and by Monte Carlo at a fifth of the tolerance."""
    rng, rows = np.random.default_rng(0), {kind: [] for kind in TOLERANCES}
    for seed in range(models):
        model, starts = smooth_models.random_model(rng, *[(1, None), (3, None), (5, 1.5)][seed % 3])
        truth = model.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=tol / 5, seed=seed + 1000)
        for kind, found in rows.items():
            returns = model.evaluate_returns(starts, solver=kind(form="generator"), tol=tol, seed=seed, budget=5)
            found += zip(sp.distance(returns, truth), returns.error, returns.converged, strict=True)
    for kind, found in rows.items():
        show(kind.__name__, found)


def memory():
    script = """
import sdeprob as sp
from tests.smooth_models import case, true_errors
model, starts, quantiles = case("quadratic-50")
for kind in (sp.JKO, sp.SketchDP, sp.SVGD, sp.Langevin):
    returns = model.evaluate_returns(starts, solver=kind(), tol=0.05, progress=False)
    print(returns.solver, true_errors(returns, quantiles).max(), returns.error.max())
"""
    run = in_new_process(script)
    print(f"{run.output}\nd = 50: {run.megabytes:.0f} MB")


def timed(label, run, starts, repeats=1):
    """The warm time, and the worst true error at some of the starts."""
    results = []
    first, warm = first_and_best(lambda: results.append(run()), repeats)
    error = max(sp.distance(results[-1][row], quadratic_law(starts[row])) for row in range(min(len(starts), 16)))
    print(f"{label:28} {warm:6.2f} s warm, {first - warm:4.0f} s compiling; true error {error:.4f}", flush=True)
    return warm, error


def many_starts(d, solver, count, tol):
    starts = np.random.default_rng(1).uniform(-1.5, 1.5, (count, d))
    run = partial(
        quadratic(d)[0].evaluate_returns, starts[:, 0] if d == 1 else starts, solver=solver, tol=tol, budget=300
    )
    return timed(f"d = {d}, {count} x {type(solver).__name__}", run, starts)


def speed():
    """Monte Carlo's time is in proportion to the starts, so 64 of them stand for 1,000."""
    for solver in (sp.JKO(), sp.SketchDP(), sp.SVGD(), sp.Langevin()):
        many_starts(10, solver, 1000, 0.02)
    many_starts(10, sp.MonteCarlo(), 64, 0.02)
    model, starts = quadratic(10)[0], np.random.default_rng(1).uniform(-1.5, 1.5, (1000, 10))
    model.solve(sp.NeuralQuantiles(iterations=100), over=(-1.5, 1.5), tol=0.5)  # which compiles it

    def read(solver):
        return model.solve(solver, over=(-1.5, 1.5), tol=0.04)(starts)

    for solver, repeats in ((sp.JKO(), 1), (sp.NeuralQuantiles(), 0)):
        timed(f"field, {solver}", partial(read, solver), starts, repeats)


def dimension(path="dimension.png"):
    """Monte Carlo's time is in proportion to the starts, and is scaled from 16 of them."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    dimensions = (1, 4, 10, 50)
    for solver, count in ((sp.MonteCarlo(), 16), (sp.JKO(), 1000), (sp.SketchDP(), 1000)):
        seconds, errors = np.transpose([many_starts(d, solver, count, 0.04) for d in dimensions])
        left.loglog(dimensions, seconds * 1000 / count, "o-", label=type(solver).__name__)
        right.loglog(dimensions, errors, "o-")
    left.set(xlabel="dimension", ylabel="seconds for 1,000 starts, once compiled")
    right.set(xlabel="dimension", ylabel="true error at tol=0.04")
    left.legend(fontsize="small")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for part in sys.argv[1:] or ("accuracy", "scattered", "calibration", "memory", "speed", "dimension"):
        globals()[part]()
