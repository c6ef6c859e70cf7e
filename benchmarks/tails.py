"""Rare events: the time from a cold start, the error, how often bars cover, and the gain over ordinary paths.

python -m benchmarks.tails [SEEDS [CASE ...]]
"""

import sys
import warnings
from functools import partial

import jax
import numpy as np

import sdeprob as sp
from benchmarks.timing import first_and_best, machine
from tests.exact.rare import CASES, MODELS

PLAIN = {"ruin at 1e-8": {"steps": 142, "until": 1000.0}, "Gaussian, d = 10": {"steps": 32}}
PATHS = 2**15


def seconds_for_plain_paths(name, chance):
    """To the same bar: three standard errors within 5%."""
    solver = sp.MonteCarlo(paths=PATHS, **PLAIN[name])
    return first_and_best(partial(MODELS[name].evaluate_returns, solver=solver), 1)[1] / PATHS * 60**2 / chance


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "MonteCarlo.paths=32768")  # those ordinary paths are only timed
    print(machine())
    for name in sys.argv[2:] or CASES:
        find, truth = CASES[name]
        jax.clear_caches()
        found, seeds, exact = [], iter(range(10**6)), truth()
        first, warm = first_and_best(lambda: found.append(find(next(seeds))), int((sys.argv[1:] or [10])[0]) - 1)  # noqa: B023
        errors, bars = (np.array(found) / exact - [1, 0]).T
        gain = f"; {seconds_for_plain_paths(name, exact) / first:.0e} times plain paths" if name in PLAIN else ""
        print(
            f"{name}: chance {exact:.3g}, first call {first:.0f} s, warm {warm:.0f} s, worst error "
            f"{abs(errors).max():.1%}, widest bar {bars.max():.1%}, "
            f"{(abs(errors) <= bars).sum()} of {len(bars)} cover{gain}",
            flush=True,
        )
