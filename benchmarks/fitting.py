"""How often 90% intervals cover parameters drawn from their priors, and how a fit's time grows with the data.

python -m benchmarks.fitting
"""

import warnings
from functools import partial

import numpy as np

import sdeprob as sp
from benchmarks.timing import first_and_best, machine
from tests.series import mean_reverting, series

FITS, OBSERVATIONS = 50, 100


def coverage(is_square_root):
    model, rng, covered = mean_reverting(is_square_root=is_square_root), np.random.default_rng(0), []
    for seed in range(FITS):
        truth = {name: rng.lognormal(prior.loc, prior.scale) for name, prior in model.params.items()}
        times, states = series(rng, OBSERVATIONS, **truth, is_square_root=is_square_root)
        fit = model.fit(states, times, seed=seed, chains=2, warmup=100, draws=200, progress=False)
        ends = {name: np.quantile(fit.model.params[name].values, [0.05, 0.95]) for name in truth}
        covered += [ends[name][0] < value < ends[name][1] for name, value in truth.items()]
    print(f"{'CIR' if is_square_root else 'OU'}: {np.mean(covered):.1%} of {len(covered)} intervals", flush=True)


def growth(is_square_root, count):
    times, states = series(np.random.default_rng(0), count, 1.3, 0.8, 0.6, is_square_root=is_square_root)
    fit = partial(mean_reverting(is_square_root=is_square_root).fit, states, times, progress=False)
    first, again = first_and_best(fit, 1)
    print(f"{'CIR' if is_square_root else 'OU'}, {count} observations: {first:.1f} s, {again:.1f} s once compiled")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for case in ((False, 1000), (False, 4000), (True, 1000)):
        growth(*case)
    coverage(False)
    coverage(True)
