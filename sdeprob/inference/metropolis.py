"""Metropolis and Hastings' sampler, with a Student proposal that is fitted to the posterior during the warm-up.

For a few parameters and much data it needs two values of the likelihood for each draw, where NUTS needs about five
gradients. Every fourth move is a step of a random walk, which frees a chain from wherever the proposal is thin.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob._runtime.threads import in_threads, stop_if_abandoned

_FREEDOM = 7
_PRIOR_DRAWS = 10  # for each unknown: what the last proposal counts for, beside the warm-up's draws


class _Proposal(NamedTuple):
    centre: np.ndarray
    factor: np.ndarray

    def drawn(self, rng: np.random.Generator) -> np.ndarray:
        return (
            self.centre + self.factor @ rng.normal(size=len(self.centre)) * (_FREEDOM / rng.chisquare(_FREEDOM)) ** 0.5
        )

    def log_density(self, position: np.ndarray) -> float:
        white = np.linalg.solve(self.factor, position - self.centre)
        return -(_FREEDOM + len(white)) / 2 * np.log1p(white @ white / _FREEDOM)

    def refitted(self, positions: np.ndarray) -> "_Proposal":
        share = len(positions) / (len(positions) + _PRIOR_DRAWS * len(self.centre))
        apart = positions - positions.mean(0)
        covariance = share * apart.T @ apart / len(apart) + (1 - share) * self.factor @ self.factor.T
        return _Proposal(self.centre + share * (positions.mean(0) - self.centre), np.linalg.cholesky(covariance))


def metropolis(
    potential: Callable[[np.ndarray], float],
    peak: np.ndarray,
    factor: np.ndarray,
    rng: np.random.Generator,
    chains: int,
    warmup: int,
    draws: int,
    moves: int,
    report: OnProgress,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The positions `[chain, draw]`, and their statistics. A proposal whose density is NaN counts as a divergence."""

    def run(proposal: _Proposal, count: int, moves: int, own: tuple[np.ndarray, np.random.Generator]) -> np.ndarray:
        (position, rng) = own
        rows = []
        value = np.nan_to_num(potential(position), nan=np.inf)
        for move in range(moves * count):
            stop_if_abandoned()
            if move % 4 == 3:
                tried = position + 2 / len(peak) ** 0.5 * proposal.factor @ rng.normal(size=len(peak))
                bias = 0.0
            else:
                tried = proposal.drawn(rng)
                bias = proposal.log_density(position) - proposal.log_density(tried)
            if (found := potential(tried)) < value + bias + rng.exponential():
                position = tried
                value = found
            rows += [np.r_[np.isnan(found), value, position]] * (move % moves == moves - 1)
            report(1 / moves / chains / (warmup + draws))
        return np.array(rows)

    proposal = _Proposal(peak, 1.2 * factor)
    streams = rng.spawn(chains)
    positions = [proposal.drawn(rng) for _ in range(chains)]
    for count, each in ((warmup // 3, moves // 2), (warmup - warmup // 3, moves // 2), (draws, moves)):
        if count:
            found = np.array(
                list(in_threads(partial(run, proposal, count, each), list(zip(positions, streams, strict=True))))
            )
            positions = list(found[:, -1, 2:])
            proposal = proposal.refitted(found[:, count // 8 :, 2:].reshape(-1, len(peak)))
    return found[..., 2:], {"lp": -found[..., 1], "diverging": found[..., 0] > 0}
