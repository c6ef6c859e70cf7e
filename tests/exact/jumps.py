"""Exact laws and closed forms for models with jumps."""

import math

import numpy as np
from scipy import stats

from tests.exact.law import Law, frozen


def compound_poisson(*, rate: float, jump_mean: float, beta: float) -> Law:
    """The discounted sum of exponential claims at Poisson times."""
    return frozen(stats.gamma(rate / beta, scale=jump_mean))


def regime_switching(*, q01: float, q10: float, beta: float, start: int) -> Law:
    """The discounted time that a chain on {0, 1} spends at 1."""
    return frozen(stats.beta(q01 / beta + start, q10 / beta + 1 - start, scale=1 / beta))


def ruin_probability(*, surplus: float, premium: float, rate: float, claim: float) -> float:
    """Of the classical insurer, with exponential claims of this mean."""
    return rate * claim / premium * math.exp(-(1 / claim - rate / premium) * surplus)


def mean_dividends(*, surplus: float, premium: float, rate: float, claim: float, beta: float, barrier: float) -> float:
    """Of the same insurer, until ruin (Gerber, 1969)."""
    roots = np.roots([premium, premium / claim - rate - beta, -beta / claim])
    weights = (roots + 1 / claim) * [1, -1]
    return weights @ np.exp(roots * surplus) / (weights @ (roots * np.exp(roots * barrier)))
