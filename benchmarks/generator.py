"""The generator form, and transitions on scattered states: accuracy, calibration, memory and speed.

python -m benchmarks.generator [accuracy | scattered | jumps | calibration | start | cart_pole | memory | dimension] ...
"""

import sys
import warnings
from functools import partial
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np

import sdeprob as sp
from benchmarks.calibration import show
from benchmarks.speed import first_call
from benchmarks.timing import first_and_best, in_new_process, machine
from sdeprob.solvers.bellman import check
from tests import families, smooth_models
from tests.smooth_models import quadratic, quadratic_law, true_errors

TOLERANCES = {sp.JKO: 0.01, sp.SketchDP: 0.01, sp.SVGD: 0.02, sp.Langevin: 0.02}


def accuracy():
    for name in ("quadratic-1", "quadratic-4", "quadratic-10", "double-well", "pendulum", "duffing", "heston"):
        model, starts, quantiles = smooth_models.case(name)
        for kind, tol in TOLERANCES.items():
            report(name, model.evaluate_returns(starts, solver=kind(form="generator"), tol=tol), quantiles)


def scattered():
    ball, quantiles = families.case("ball-5d")
    jumping, starts, finer = smooth_models.case("jumps")
    for kind in TOLERANCES:
        report("ball-5d", ball.evaluate_returns(ball.x0[None], solver=kind(), tol=0.05), [quantiles])
        report("jumps", jumping.evaluate_returns(starts, solver=kind(form="transitions"), tol=0.05), finer)


def report(name, returns, quantiles):
    figures = f"true {true_errors(returns, quantiles).max():.4f}, estimated {returns.error.max():.4f}"
    print(f"{name:15} {figures}{'' if returns.converged.all() else ', NOT converged'}  {returns.solver}", flush=True)


def jumps():
    """Every solver in its default form."""
    for name in ("shot-noise", "merton", "jumps-5", "jumps-20", "ring-100"):
        model, starts, quantiles = smooth_models.case(name)
        for kind in TOLERANCES:
            report(name, model.evaluate_returns(starts, solver=kind(), tol=0.02), quantiles)


def calibration(models=12, tol=0.02, judged=8):
    """Each solver takes 64 starts of each model, and is judged by finer Monte Carlo at those that it did not check.

    The same few starts serve all the solvers, since their true laws take most of the time.
    """
    rng, rows = np.random.default_rng(0), {kind: [] for kind in TOLERANCES}
    for seed in range(models):
        d, horizon = [(1, None), (3, None), (5, 1.5)][seed % 3]
        model, _ = smooth_models.random_model(rng, d, horizon)
        starts = rng.uniform(-1, 1, (64, d))
        truth = model.evaluate_returns(starts[:judged], solver=sp.MonteCarlo(), tol=tol / 4, seed=seed + 1000)
        print(f"model {seed}, d = {d}: the true laws are within {truth.error.max():.4f}", flush=True)
        for kind, found in rows.items():
            with mock.patch.object(check, "reference_for", wraps=check.reference_for) as looks:
                returns = model.evaluate_returns(starts, solver=kind(), tol=tol, seed=seed, progress=False)
            unseen = np.setdiff1d(np.arange(judged), [row for look in looks.call_args_list for row in look.args[3]])
            returns = returns[unseen]
            new = list(zip(sp.distance(returns, truth[unseen]), returns.error, returns.converged, strict=True))
            show(f"  {kind.__name__}", new)
            found += new
    for kind, found in rows.items():
        show(kind.__name__, found)


def start():
    """First calls in new processes, with compiling and without imports."""
    peer = first_call("Diffrax", name="quadratic-6d", sizes=(65536, 256))
    for name in ("JKO", "SketchDP", "SVGD", "Langevin"):
        seconds = first_call("sdeprob", repeats=1, name="quadratic-6d", solver=f"sp.{name}()", tol=0.01)
        print(f"d = 6, {name}: {seconds:.1f} s, which is {seconds / peer:.1f} times Diffrax's {peer:.1f} s", flush=True)
    script = """
import time, numpy as np, sdeprob as sp
from tests.smooth_models import ring
starts = np.random.default_rng(1).uniform(-1, 1, ({}, 10))
began = time.perf_counter()
returns = ring(10)[0].evaluate_returns(starts, solver=sp.{}(), tol=0.02, budget=300, progress=False)
assert returns.converged.all()
print(time.perf_counter() - began)
"""
    paths = float(in_new_process(script.format(1000, "MonteCarlo")).output)
    for name in ("JKO", "SketchDP"):
        seconds = float(in_new_process(script.format(1000, name)).output)
        print(f"1,000 starts at d = 10, {name}: {seconds:.1f} s, and Monte Carlo {paths / seconds:.1f} times that")


def cart_pole():
    """Fields in new processes, judged at twelve starts that are not their own."""
    script = """
import time, warnings, numpy as np
from tests.plants import *
from tests.smooth_models import true_errors
warnings.simplefilter("ignore")
began = time.perf_counter()
field = cart_pole({}).solve(over=(-REGION, REGION), tol={}, progress=False)
seconds = time.perf_counter() - began
returns = field(unseen_starts())
errors = true_errors(returns, true_quantiles({!r}))
print(f"{{seconds:.0f}} s; field.error {{field.error:.3f}}")
print(f"true errors {{errors.round(3)}}; estimates {{returns.error.round(3)}}")
"""
    for arguments in (("", 0.03, "plain"), ("boundaries=[CRASH]", 0.1, "crash")):
        print(arguments[2], in_new_process(script.format(*arguments)).output, flush=True)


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
    for part in sys.argv[1:] or (
        "accuracy",
        "scattered",
        "jumps",
        "calibration",
        "start",
        "cart_pole",
        "memory",
        "dimension",
    ):
        globals()[part]()
