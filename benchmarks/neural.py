"""`NeuralQuantiles` against exact answers in 10 and 50 dimensions."""

import numpy as np

import sdeprob as sp
from benchmarks.timing import rounded, timed
from tests.exact import linear
from tests.families import quadratic


def fields():
    for dimension, tol in ((10, 0.05), (50, 0.1)):
        model, _ = quadratic(d=dimension)
        starts = [*np.random.default_rng(1).uniform(-1.5, 1.5, (18, dimension)), np.ones(dimension), 0 * model.x0]
        seconds, field = timed(model.solve, sp.NeuralQuantiles(), over=(-1.5, 1.5), tol=tol, progress=False)
        errors = [sp.distance(field(x), linear.lq_cost(s=1.0, x0=np.sqrt(np.mean(x**2)), d=dimension)) for x in starts]
        yield {
            "dimension": dimension,
            "`tol`": tol,
            "seconds": rounded(seconds),
            "`field.error`": rounded(field.error),
            "worst true error": rounded(max(errors)),
        }
