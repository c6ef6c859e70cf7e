"""Time and memory at the limits: budgets, Ctrl-C, many models, large states, and reading a field.

python -m benchmarks.limits [budgets | interrupts | models | sizes | fields] ...
"""

import contextlib
import os
import signal
import sys
import threading
import time
import warnings
from functools import partial

import numpy as np

import sdeprob as sp
from benchmarks.timing import first_and_best, in_new_process, machine
from models import perpetuity, quadratic_cost
from sdeprob.solvers.choice import FOR_MODELS

TRANSITIONS = [kind(form="transitions") for kind in (sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin)]


def budgets(budget=2.0):
    """The tolerance is out of reach, so each solver spends what it may."""
    for solver in (*(kind() for kind in FOR_MODELS), *TRANSITIONS):
        run = partial(perpetuity.model.evaluate_returns, solver=solver, tol=1e-4, budget=budget)
        seconds = first_and_best(run, 1)[1]
        print(f"{solver!r:30} {seconds / budget:.2f} budgets", flush=True)


def interrupts(after=8.0):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for solver in (
        sp.MonteCarlo(paths=8192, steps=50_000_000),
        sp.HJB(),
        sp.NeuralQuantiles(iterations=10**6),
        *TRANSITIONS[:2],
    ):
        began = time.perf_counter()
        threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
        with contextlib.suppress(KeyboardInterrupt):
            while True:  # a call may end before the signal comes
                quadratic_cost.model.evaluate_returns(solver=solver, tol=1e-6, budget=1000)
        stopped, used = time.perf_counter(), time.process_time()
        time.sleep(2)
        print(f"{solver!r:45} stopped in {stopped - began - after:.2f} s, then used {time.process_time() - used:.2f} s")


def models(count=1000, programs=100):
    """First they differ in a number within a lambda, and then in their operations."""
    for times, reward in ((count, "x * (3 + k / 7)"), (programs, "x + 0 * x ** (k + 3)")):
        run = in_new_process(f"""
import sdeprob as sp
for k in range({times}):
    model = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: {reward}, horizon=1.0)
    model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.05)""")
        print(f"{times} models with the reward {reward}: {run.seconds:.0f} s, {run.megabytes:.0f} MB")


def sizes():
    for arguments in ("x0=np.zeros(100_000)", "x0=np.zeros(4096), correlation=0.3"):
        run = in_new_process(f"""
import numpy as np, sdeprob as sp
model = sp.Model({arguments}, diffusion=1.0, reward=lambda x: x.mean(), horizon=1.0)
model.evaluate_returns(budget=1, tol=0.5)""")
        print(f"{arguments}: {run.seconds:.0f} s from a cold start, {run.megabytes:.0f} MB")


def fields(count=4000):
    line = sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, horizon=1.0)
    cases = {
        "smooth": line,
        "with an atom": line.replace(reward=0.0, terminal_reward=lambda x: x.clip(0)),
        "two dimensions": line.replace(x0=np.zeros(2), reward=lambda x: x.sum()),
    }
    for name, model in cases.items():
        field = model.solve(sp.HJB(), over=(-1, 1), tol=0.05)
        starts = np.random.default_rng(0).uniform(-1, 1, (count, *np.shape(model.x0)))
        print(f"{name:15} {first_and_best(partial(field, starts, 0.33))[1]:.2f} s for {count} states")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for part in sys.argv[1:] or ("budgets", "interrupts", "models", "sizes", "fields"):
        globals()[part]()
