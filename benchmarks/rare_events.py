"""Rare events that are asked for, and rare outcomes that a model does not name."""

import jax
import numpy as np

from benchmarks.timing import rounded, timed
from tests.exact.hidden import random_model
from tests.exact.rare import CASES

SEEDS = 3
HIDDEN_MODELS = range(112, 224)  # the tests use the earlier ones


def targets():
    for name, (find, truth) in CASES.items():
        jax.clear_caches()
        chance = truth()
        seconds, found = zip(*(timed(find, seed) for seed in range(SEEDS)), strict=True)
        errors, bars = (np.array(found) / chance - [1, 0]).T
        yield {
            "event": name[0].upper() + name[1:],
            "chance": f"{chance:.1e}",
            "first, s": rounded(seconds[0]),
            "warm, s": rounded(np.median(seconds[1:])),
            "worst error": f"{abs(errors).max():.1%}",
            "widest bar": f"{bars.max():.1%}",
            "bars that cover": f"{(abs(errors) <= bars).sum()}/{SEEDS}",
        }


def hidden():
    """A result is right if its mean is within its error bar of the exact one."""
    runs = []
    for number in HIDDEN_MODELS:
        model, mean, _ = random_model(number)
        seconds, returns = timed(model.evaluate_returns, seed=number, progress=False)
        value, bar = returns.summary().loc["mean"]
        runs.append((seconds, returns.converged, abs(value - mean) <= bar))
    seconds, is_converged, is_right = map(np.array, zip(*runs, strict=True))
    yield {
        "converged and right": (is_converged & is_right).sum(),
        "converged and wrong": (is_converged & ~is_right).sum(),
        "unconverged": (~is_converged).sum(),
        "median, s": rounded(np.median(seconds)),
        "longest, s": rounded(seconds.max()),
    }
