"""Time and memory at the limits: budgets, Ctrl-C, many models, many paths, large states, and reading a field."""

import contextlib
import os
import signal
import threading
import time
from functools import partial

import numpy as np

import sdeprob as sp
from benchmarks.timing import SETUP, first_and_best, in_new_process, rounded
from models import perpetuity, quadratic_cost
from sdeprob.solvers.choice import FOR_MODELS

BUDGET = 2.0
INTERRUPTED_AFTER = 8.0  # seconds
TRANSITIONS = [kind(form="transitions") for kind in (sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin)]
MANY_MODELS = """
for k in range(1000):
    model.replace(reward=lambda x: x * (3 + k / 7)).evaluate_returns(solver=sp.MonteCarlo(), tol=0.05)"""
BILLION_PATHS = "model.evaluate_returns(solver=sp.MonteCarlo(paths=10**9, steps=8, until=1), tol=100)"
LARGE_STATE = """
import numpy as np
sp.Model({}, diffusion=1.0, reward=lambda x: x.mean(), horizon=1.0).evaluate_returns(budget=1, tol=0.5)"""
FROM_A_COLD_START = {
    "Imports and a default call": "model.evaluate_returns()",
    "1,000 models that differ in a number within a lambda": MANY_MODELS,
    "A billion paths of 8 steps": BILLION_PATHS,
    "100,000 components, at `budget=1`": LARGE_STATE.format("x0=np.zeros(100_000)"),
    "4,096 correlated components, at `budget=1`": LARGE_STATE.format("x0=np.zeros(4096), correlation=0.3"),
}


def extremes():
    for name, script in FROM_A_COLD_START.items():
        run = in_new_process(SETUP + "pass\n" + script)
        yield {"what": name, "seconds": rounded(run.seconds), "MB": f"{run.megabytes:.0f}"}
    yield {"what": "Reading a field with an atom at 4,000 states", "seconds": rounded(_reading_a_field())}

    spent = {solver: _spending_a_budget(solver) for solver in (*(kind() for kind in FOR_MODELS), *TRANSITIONS)}
    slowest = max(spent, key=spent.get)
    name = f"`budget={BUDGET:g}` with a `tol` out of reach, for the slowest solver, `{type(slowest).__name__}`"
    yield {"what": name, "seconds": rounded(spent[slowest])}

    solvers = [sp.MonteCarlo(paths=8192, steps=50_000_000), sp.HJB(), sp.NeuralQuantiles(iterations=10**6)]
    delay = max(map(_stopping, solvers + TRANSITIONS[:2]))
    yield {"what": "From Ctrl-C to the return, for the slowest solver", "seconds": rounded(delay)}


def _spending_a_budget(solver):
    run = partial(perpetuity.model.evaluate_returns, solver=solver, tol=1e-4, budget=BUDGET, progress=False)
    _, warm = first_and_best(run, 1)
    return warm


def _stopping(solver):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.perf_counter()
    threading.Timer(INTERRUPTED_AFTER, os.kill, (os.getpid(), signal.SIGINT)).start()
    with contextlib.suppress(KeyboardInterrupt):
        while True:  # a call may end before the signal comes
            quadratic_cost.model.evaluate_returns(solver=solver, tol=1e-6, budget=1000, progress=False)
    return time.perf_counter() - began - INTERRUPTED_AFTER


def _reading_a_field():
    model = sp.Model(x0=0.0, diffusion=1.0, terminal_reward=lambda x: x.clip(0), horizon=1.0)
    field = model.solve(sp.HJB(), over=(-1, 1), tol=0.05, progress=False)
    _, warm = first_and_best(partial(field, np.random.default_rng(0).uniform(-1, 1, 4000), 0.33))
    return warm
