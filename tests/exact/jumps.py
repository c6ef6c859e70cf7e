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


def ruin_with_pareto_claims(capital, premium, shape=3.0, cells=2**13):
    """By Pollaczek and Khinchine's formula, for claims at rate 1 whose tail is `(1 + x / (shape - 1)) ** -shape`."""
    edges = np.r_[0, np.arange(cells) + 0.5] * capital / (cells - 0.5)
    ladder, masses = -np.diff((1 + edges / (shape - 1)) ** (1 - shape)) / premium, np.zeros(cells)
    for cell in range(cells):  # Panjer's recursion for a geometric sum
        earlier = ladder[1 : cell + 1] @ masses[:cell][::-1] if cell else 1 - 1 / premium
        masses[cell] = earlier / (1 - ladder[0])
    return 1 - masses.sum()
