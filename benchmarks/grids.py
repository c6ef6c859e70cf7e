"""The HJB solver at a tight tolerance, and beside PyDDM."""

from functools import partial

import numpy as np
import pyddm

import sdeprob as sp
from benchmarks.timing import first_and_best, rounded
from tests import families
from tests.exact import linear

TOL = 0.001
STARTS = np.linspace(-2, 2, 100)
BOUNDS = {"Fixed": lambda t: 1 + 0 * t, "Collapsing": lambda t: 1 / (1 + t)}
PYDDM_STEPS = ((0.01, 0.01), (0.01, 0.004), (0.005, 0.002), (0.01, 0.001), (0.002, 0.001))  # in space and in time


def beside_peers():
    yield _many_starts()
    for name, bound in BOUNDS.items():
        yield _decision_times(name, bound)


def _many_starts():
    model, _ = families.case("quadratic")
    solve = partial(model.evaluate_returns, STARTS, solver=sp.HJB(), tol=TOL, progress=False)
    first, warm = first_and_best(solve)
    batch = solve()
    worst = max(sp.distance(batch[index], linear.lq_cost(s=0.5, x0=STARTS[index])) for index in range(0, 100, 9))
    return _row(f"Quadratic cost, 100 starts, `tol={TOL}`", worst, first, warm)


def _decision_times(name, bound):
    """The return is the time of the decision, with the sign of the choice."""
    walls = [sp.Absorb(above=bound, reward=lambda t: t), sp.Absorb(below=lambda t: -bound(t), reward=lambda t: -t)]
    model = sp.Model(x0=0.0, drift=0.5, diffusion=1.0, boundaries=walls)
    ours = partial(model.evaluate_returns, solver=sp.HJB(), progress=False)
    first, warm = first_and_best(ours, 9)
    reference = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.0005, budget=20, progress=False)
    truth = reference.quantile(families.LEVELS)
    error = families.true_error(ours(), truth)
    theirs = [_by_pyddm(bound, truth, *steps) for steps in PYDDM_STEPS]
    their_error, their_seconds = min(theirs, key=lambda run: abs(np.log(run[0] / error)))
    peer = {"PyDDM's error": rounded(their_error), "PyDDM, s": rounded(their_seconds)}
    return _row(f"Decision times, {name.lower()} bounds", error, first, warm) | peer


def _by_pyddm(bound, truth, dx, dt):
    model = pyddm.gddm(drift=0.5, noise=1.0, bound=bound, mixture_coef=0, dx=dx, dt=dt, T_dur=8.0)
    solution = model.solve()
    times = model.t_domain()
    levels = np.cumsum(np.r_[solution.pdf("error")[::-1], solution.pdf("correct")])
    quantiles = np.interp(families.LEVELS, levels / levels[-1], np.r_[-times[::-1], times])
    error = abs(quantiles - truth).mean() / abs(truth - np.median(truth)).mean()
    _, seconds = first_and_best(lambda: model.solve().prob("correct"), 9)
    return error, seconds


def _row(label, error, first, warm):
    return {"model": label, "true error": rounded(error), "first, s": rounded(first), "warm, s": rounded(warm)}
