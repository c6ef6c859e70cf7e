"""Policies that are trained by gradients, at the defaults, over several seeds.

python -m benchmarks.control [--seeds N] [cart_pole] [crash] [quadrotor] [regulator] [swing]

Each policy is judged on fresh paths. A time is that of `optimize_policy`, and only a part's first run compiles it all.
"""

import argparse
import time
import warnings

import numpy as np

import sdeprob as sp
from benchmarks import plants
from benchmarks.agents import report
from benchmarks.timing import machine
from models import balancing
from sdeprob.control.actor import Objective
from sdeprob.control.task import ControlTask
from sdeprob.control.training.regulators import regulators
from sdeprob.problem.build import build_problem
from tests.exact.linear import lq_regulator


def law_of(model, paths=2**14, steps=400):
    endless = {"until": 14.0, "growth": 3.0} if model.horizon is None else {}
    return model.evaluate_returns(solver=sp.MonteCarlo(paths=paths, steps=steps, **endless), seed=1000, progress=False)


def trained(model, seed, objective=None, **sizes):
    began = time.perf_counter()
    best = model.optimize_policy(objective=objective, seed=seed, progress=False)
    seconds = time.perf_counter() - began
    return figures(best, **sizes) | {"seconds": seconds}


def figures(model, **sizes):
    law = law_of(model, **sizes)
    return {"mean": float(law.mean()), "CVaR 10%": float(law.cvar(0.1))}


def cart_pole(seeds):
    model = plants.cart_pole()
    gain = balancing.regulator_gain()
    print("Riccati's gain", figures(model.replace(policy=lambda x: -gain @ x)))
    report("cart-pole, from its network", seeds, lambda seed: trained(model, seed, paths=2**12))
    report("cart-pole, from none", seeds, lambda seed: trained(model.replace(policy=None), seed, paths=2**12))


def crash(seeds):
    model = plants.cart_pole(crashes=True)
    gain = balancing.regulator_gain()
    print("Riccati's gain", figures(model.replace(policy=lambda x: -gain @ x), paths=2**16))
    for objective in (None, sp.CVaR(0.1)):
        report(f"crash, for {objective}", seeds, lambda seed, goal=objective: trained(model, seed, goal, paths=2**15))


def quadrotor(seeds):
    model = plants.quadrotor()
    task = ControlTask(model, Objective(), model.x0, None, build_problem(model))
    hover, slope = regulators(task, np.zeros(2), np.full(2, 10.0), 0.5)[0]
    print("Riccati's gain", figures(model.replace(policy=lambda x: hover + slope @ (x - model.x0))))
    report("quadrotor", seeds, lambda seed: trained(model, seed))


def regulator(seeds, d=50):
    print("exact", -d * lq_regulator().value)
    report(f"regulator, d = {d}", seeds, lambda seed: trained(plants.regulators(d), seed, paths=2**11, steps=256))


def swing(seeds):
    report("swing option", seeds, lambda seed: trained(plants.swing_option(), seed, paths=2**19, steps=62))


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    parts = ["cart_pole", "crash", "quadrotor", "regulator", "swing"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print(machine())
    for name in options.parts:
        globals()[name](options.seeds)
