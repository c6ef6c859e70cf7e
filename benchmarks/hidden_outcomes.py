"""Default calls on models with a rare outcome that they do not name: how many are right, and how many wrong.

A result is right if its mean is within its error bar of the exact one.

python -m benchmarks.hidden_outcomes [FIRST [LAST]]
"""

import collections
import sys
import time
import warnings

import numpy as np

import sdeprob as sp
from benchmarks.timing import machine
from tests.exact.hidden import random_model

if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    first, last = (*map(int, sys.argv[1:]), *(0, 112)[len(sys.argv) - 1 :])
    verdicts = collections.Counter()
    seconds = []
    for number in range(first, last):
        model, mean, description = random_model(number)
        began = time.perf_counter()
        returns = model.evaluate_returns(seed=number, progress=False)
        seconds.append(time.perf_counter() - began)
        value, bar = returns.summary().loc["mean"]
        verdict = "converged" if returns.converged else "unconverged"
        verdict += ", right" if abs(value - mean) <= bar else ", WRONG"
        verdicts[verdict] += 1
        method = type(returns.solver).__name__
        print(
            f"{number} {description}: {value:.4g} ± {bar:.2g} for {mean:.4g}; {verdict}; {method}, {seconds[-1]:.1f} s"
        )
    print(dict(verdicts), f"median {np.median(seconds):.1f} s, longest {max(seconds):.0f} s")
