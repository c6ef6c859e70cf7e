"""How long the common tasks take, with no settings but those that are shown. Each runs in a new process."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import sdeprob as sp
from benchmarks import plants
from benchmarks.timing import in_new_process, rounded, timed
from models import bermudan_put, quadratic_cost, regulator
from tests import series, smooth_models
from tests.exact import options, rare

REGION = np.array([0.3, 0.3, 0.08, 0.3])  # of the cart-pole's field
MOST_REPEATED = 15.0  # seconds, past which compiling is a small part and a call is not timed again


class Task(NamedTuple):
    """A row of the table. `shown` is the call as a user would write it."""

    problem: str
    shown: str
    run: Callable[..., object]


def _tasks():
    small = quadratic_cost.model
    crashing = plants.cart_pole(crashes=True)
    ring, _ = smooth_models.ring(4)
    reverting = series.mean_reverting(is_square_root=False)
    rng = np.random.default_rng(0)
    times, states = series.series(rng, 1000, **series.drawn_from_the_priors(reverting, 0), is_square_root=False)
    starts = rng.uniform(-1, 1, (100, 4))
    env = regulator.model.to_gymnasium(0.1, over=(-2, 2))
    return [
        Task("[The law](results.md) from one start", "evaluate_returns()", small.evaluate_returns),
        Task("From 100 starts, in four dimensions", "evaluate_returns(starts)", partial(ring.evaluate_returns, starts)),
        Task("[From every start](results.md#fields), in one", "solve(over=)", partial(small.solve, over=(-2, 2))),
        Task("Four dimensions, a network, a crash: one start", "evaluate_returns()", crashing.evaluate_returns),
        Task(
            "The same, roughly",
            "evaluate_returns(tol=0.05)",
            partial(crashing.evaluate_returns, tol=0.05),
        ),
        Task(
            "The same, every start", "solve(over=, tol=0.1)", partial(crashing.solve, over=(-REGION, REGION), tol=0.1)
        ),
        Task(
            "The same, [a safer network](worked/cart-pole.md)",
            "optimize_policy(objective=sp.CVaR(0.1))",
            partial(crashing.optimize_policy, objective=sp.CVaR(0.1)),
        ),
        Task("[The best policy](control.md), in one dimension", "optimize_policy()", regulator.model.optimize_policy),
        Task(
            "[A price](pricing.md) under Heston's model",
            "evaluate_returns(target=sp.Mean(), rtol=0.01)",
            partial(options.HESTON.evaluate_returns, target=sp.Mean(), rtol=0.01),
        ),
        Task(
            "A call's delta and vega",
            'sensitivities(["x0", "vol"])',
            partial(options.CALL.sensitivities, ["x0", "vol"]),
        ),
        Task("[When to exercise](pricing.md#stopping) a put", "optimize_policy()", bermudan_put.model.optimize_policy),
        Task(
            "[A chance of ruin](tails.md) of 10⁻⁴",
            'exit_times(target="ruin")',
            partial(rare.insurer(54.0).exit_times, target="ruin"),
        ),
        Task(
            "[A posterior](inference.md) from 1,000 rows", "fit(states, times)", partial(reverting.fit, states, times)
        ),
        Task(
            "[A policy from a simulator](agents.md) alone",
            "sp.agents.DEICIDE().train(env, 40_000)",
            partial(sp.agents.DEICIDE().train, env, 40_000),
        ),
    ]


def times():
    for index, task in enumerate(_tasks()):
        remark, first, *warm = in_new_process(f"import {__name__}; {__name__}.print_times({index})").output.split("\n")
        yield {"problem": task.problem + remark, "call": f"`{task.shown}`", "first, s": first, "warm, s": "".join(warm)}


def print_times(index):
    """Prints a remark if the call warned, and then the time of a first call and of a second with another seed."""
    run = partial(_tasks()[index].run, progress=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sp.AccuracyWarning)
        first, _ = timed(run)
    for warning in caught:
        print(warning.message, file=sys.stderr)
    print(" (it warns)" if any(warning.category is sp.AccuracyWarning for warning in caught) else "")
    print(rounded(first))
    if first < MOST_REPEATED:
        print(rounded(timed(run, seed=1)[0]))
