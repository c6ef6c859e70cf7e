"""`NeuralQuantiles` against exact answers in 10 and 50 dimensions.

python -m benchmarks.high_dimension
"""

import time
from functools import partial

import numpy as np

import sdeprob as sp
from benchmarks.timing import first_and_best, machine
from tests.exact import linear
from tests.families import quadratic


def field(d, tol):
    model, starts = quadratic(d=d)[0], np.r_[np.random.default_rng(1).uniform(-1.5, 1.5, (18, d)), np.ones((2, d))]
    starts[-1] = 0
    begun = time.perf_counter()
    solved = model.solve(sp.NeuralQuantiles(), over=(-1.5, 1.5), tol=tol, progress=False)
    seconds = time.perf_counter() - begun
    errors = [sp.distance(solved(x), linear.lq_cost(s=1.0, x0=np.sqrt(np.mean(x**2)), d=d)) for x in starts]
    print(
        f"d = {d}: {seconds:.0f} s, {solved.solver}; estimate {solved.error:.3f}, worst of 20 starts {max(errors):.3f}"
    )
    paths = partial(model.evaluate_returns, starts, solver=sp.MonteCarlo(), tol=solved.error, progress=False)
    each = first_and_best(paths, 1)[1] / len(starts)
    print(f"  Monte Carlo takes {each:.3f} s a start to that estimate, so the network wins from {seconds / each:.0f}")


if __name__ == "__main__":
    print(machine())
    field(10, 0.05)
    field(50, 0.1)
