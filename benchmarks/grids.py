"""The HJB solver beside a Diffrax loop, its Asian prices, its agreement with PyDDM, and its growth with the mesh.

python -m benchmarks.grids [against_the_loop | asian_prices | against_pyddm | growth] ...

It needs the `bench` extra.
"""

import math
import sys
import warnings
from functools import partial

import numpy as np
import pyddm

import sdeprob as sp
from benchmarks import peers
from benchmarks.timing import SETUP, first_and_best, in_new_process, machine
from tests import families
from tests.exact import linear, positive

TOL, STARTS = 0.001, np.linspace(-2, 2, 100)
LOOP_PATHS, LOOP_STEPS = 2**16, 384  # the bias of these steps is near the tolerance


def against_the_loop():
    model, quantiles = families.case("quadratic")
    solve = partial(model.evaluate_returns, solver=sp.HJB(), tol=TOL, progress=False)
    first, one = first_and_best(solve)
    print(f"one start: {one:.2f} s, first call {first:.1f} s, true error {families.true_error(solve(), quantiles):.5f}")
    many, batch = first_and_best(partial(solve, STARTS))[1], solve(STARTS)
    worst = max(sp.distance(batch[index], linear.lq_cost(s=0.5, x0=STARTS[index])) for index in range(0, 100, 9))
    print(f"100 starts: {many:.2f} s, worst true error of twelve {worst:.5f}")

    loop = partial(peers.with_diffrax("quadratic", "vector"), LOOP_PATHS, LOOP_STEPS)
    seconds = first_and_best(partial(loop, 0))[1]
    # The sampling error is measured on small independent runs, where it dwarfs the bias.
    small = loop(1).reshape(64, -1)
    error = np.mean([sp.distance(draws, quantiles) for draws in small])
    paths = small.shape[1] * (error / TOL) ** 2
    scaled = len(STARTS) * seconds * paths / LOOP_PATHS
    print(f"Diffrax, scaled from {LOOP_PATHS} paths to {paths:.2g} for each start: {scaled:.0f} s")
    print(f"ratio {scaled / many:.0f}")


def asian_prices():
    misses = []
    for case in positive.ASIAN_TABLE:
        model = families.geometric(case.rate, case.s, case.x0, horizon=case.T)
        returns = model.evaluate_returns(solver=sp.HJB(), tol=TOL, progress=False)
        payoff = returns.expect(lambda total, case=case: np.maximum(total / case.T - case.strike, 0))
        misses.append(abs(math.exp(-case.rate * case.T) * payoff - case.price))
    print(f"seven Asian prices: largest miss {max(misses):.1e}")


def against_pyddm():
    """The return is the time of the decision, with the sign of the choice."""
    for name, bound in [("fixed", lambda t: 1 + 0 * t), ("collapsing", lambda t: 1 / (1 + t))]:
        model = sp.Model(
            x0=0.0,
            drift=0.5,
            diffusion=1.0,
            boundaries=[
                sp.Absorb(above=bound, reward=lambda t: t),
                sp.Absorb(below=lambda t, bound=bound: -bound(t), reward=lambda t: -t),
            ],
        )
        truth = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.0005, budget=60).quantile(families.LEVELS)
        ours = partial(model.evaluate_returns, solver=sp.HJB(), tol=0.01)
        print(f"{name} bounds: HJB {first_and_best(ours, 9)[1]:.3f} s, error {families.true_error(ours(), truth):.4f}")
        for dx, dt in ((0.01, 0.01), (0.01, 0.004), (0.005, 0.002), (0.01, 0.001), (0.002, 0.001)):
            theirs = pyddm.gddm(drift=0.5, noise=1.0, bound=bound, mixture_coef=0, dx=dx, dt=dt, T_dur=8.0)
            solution, times = theirs.solve(), theirs.t_domain()
            levels = np.cumsum(np.r_[solution.pdf("error")[::-1], solution.pdf("correct")])
            quantiles = np.interp(families.LEVELS, levels / levels[-1], np.r_[-times[::-1], times])
            error = abs(quantiles - truth).mean() / abs(truth - np.median(truth)).mean()
            seconds = first_and_best(lambda theirs=theirs: theirs.solve().prob("correct"), 9)[1]
            print(f"  PyDDM at dx={dx}, dt={dt}: {seconds:.3f} s, error {error:.4f}")


def growth():
    for nodes, cells in [(150, 40), (1500, 40), (1500, 400)]:
        solver = sp.HJB(nodes=nodes, cells=cells)
        seconds = first_and_best(partial(families.case("quadratic")[0].evaluate_returns, solver=solver, progress=False))
        script = SETUP + f"model.evaluate_returns(solver=sp.{solver}, progress=False)"
        print(f"{solver}: {seconds[1]:.2f} s, {in_new_process(script)[1]:.0f} MB for the whole process")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for part in sys.argv[1:] or ("against_the_loop", "asian_prices", "against_pyddm", "growth"):
        globals()[part]()
