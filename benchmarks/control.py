"""Policies that are trained by gradients, at the defaults, over several seeds. Each is judged on fresh paths."""

import numpy as np

import sdeprob as sp
from benchmarks import plants
from benchmarks.timing import over_seeds, rounded, timed
from models import balancing
from sdeprob.control.actor import Objective
from sdeprob.control.task import ControlTask
from sdeprob.control.training.regulators import regulators
from sdeprob.problem.build import build_problem
from tests.exact.linear import lq_regulator

SEEDS = 5
ALPHA = 0.1
SWING_PRICE = 65.32  # from Lemaire, Pagès and Yeo (2023)


def for_the_mean():
    cart_pole = plants.cart_pole()
    riccati = f"Riccati's gain: {_law(_with_riccatis_gain(cart_pole), 2**12).mean():.3f}"
    yield _row("Cart-pole, from its network", cart_pole, riccati, paths=2**12)
    yield _row("Cart-pole, from no policy", cart_pole.replace(policy=None), riccati, paths=2**12)

    quadrotor = plants.quadrotor()
    task = ControlTask(quadrotor, Objective(), quadrotor.x0, None, build_problem(quadrotor))
    hover, slope = regulators(task, np.zeros(2), np.full(2, 10.0), 0.5)[0]
    linear = quadrotor.replace(policy=lambda x: hover + slope @ (x - quadrotor.x0))
    yield _row("Planar quadrotor with a floor", quadrotor, f"Riccati's gain: {_law(linear).mean():.3f}")

    exact = f"Exact: {-50 * lq_regulator().value:.2f}"
    yield _row("Regulator, d = 50", plants.regulators(50), exact, digits=4, paths=2**11, steps=256)
    yield _row("Swing option, 31 days", plants.swing_option(), f"Published: {SWING_PRICE}", 4, paths=2**19, steps=62)


def through_a_crash():
    model = plants.cart_pole(crashes=True)
    yield {"policy": "Riccati's gain"} | _mean_and_cvar([_with_riccatis_gain(model)])
    for label, objective in (("Trained for the mean", None), ("Trained for the CVaR", sp.CVaR(ALPHA))):
        seconds, trained = _trained(model, objective)
        yield {"policy": label} | _mean_and_cvar(trained) | {"seconds": seconds}


def _with_riccatis_gain(cart_pole):
    gain = balancing.regulator_gain()
    return cart_pole.replace(policy=lambda x: -gain @ x)


def _trained(model, objective=None):
    """Returns the longest time, which is usually the first seed's since that compiles all, and each seed's model."""
    runs = [timed(model.optimize_policy, objective=objective, seed=seed, progress=False) for seed in range(SEEDS)]
    seconds, models = zip(*runs, strict=True)
    return rounded(max(seconds)), models


def _law(model, paths=2**14, steps=400):
    endless = {"until": 14.0, "growth": 3.0} if model.horizon is None else {}
    return model.evaluate_returns(solver=sp.MonteCarlo(paths=paths, steps=steps, **endless), seed=1000, progress=False)


def _row(label, model, comparison, digits=3, **sizes):
    seconds, trained = _trained(model)
    means = [_law(one, **sizes).mean() for one in trained]
    return {"problem": label, "mean": over_seeds(means, digits), "for comparison": comparison, "seconds": seconds}


def _mean_and_cvar(models):
    laws = [_law(model, paths=2**16) for model in models]
    return {"mean": over_seeds([law.mean() for law in laws]), "CVaR": over_seeds([law.cvar(ALPHA) for law in laws])}
