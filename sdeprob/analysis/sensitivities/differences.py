"""Derivatives by differences. Each number gets its own bump and its own sizes, and all share one budget."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.error_rules import bias_and_chance
from sdeprob.accuracy.refinement import first_run_limit, refine
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import UNSEEN, Errors, ErrorSource
from sdeprob.analysis.sensitivities.inputs import Bumps, Input
from sdeprob.analysis.sensitivities.rows import Row, Rows
from sdeprob.analysis.sensitivities.valuations import Valuation
from sdeprob.errors import BudgetError, SolverError
from sdeprob.laws.targets import Bound
from sdeprob.solvers.monte_carlo.errors import SAMPLING

BUMP = ErrorSource("bump")
_BUMP_SHARE = 0.25  # of the bound
# of the first bump
_NARROWEST = 1e-4
_WIDEST = 64
_SET_UP = 0.03  # seconds, to trace a bumped model


# MERGED:
# Differences through seven evenly spaced points, with their error from those through five.


_POINTS = 7
_CENTRED = 3
_MOST_HALVINGS = 24


class Stencil(NamedTuple):
    bump: float
    below: int = _CENTRED  # how many of its points are below the number itself

    @classmethod
    def fitting(cls, bumps: Bumps, one: Input, bump: float) -> "Stencil":
        """With valid points. One side alone is far noisier, so a centred stencil may be up to eight times as narrow."""
        for halvings in range(_MOST_HALVINGS):
            options = [cls(bump / 2**halvings)]
            options += [cls(bump / 2 ** (halvings - 3), below) for below in (0, _POINTS - 1)] * (halvings >= 3)
            for option in options:
                if all(bumps.moved(one, by) for by in option.moves[[0, -1]]):
                    return option
        raise SolverError(f"wrt names {one.label!r}, and the model is not valid on either side of its value.")

    @property
    def moves(self) -> np.ndarray:
        return self.bump * (np.arange(_POINTS) - self.below)

    @property
    def weights(self) -> np.ndarray:
        """`[kind, order, point]`. The kinds give the derivative, its error, and what a kink would add to that."""
        return _weights(self.below) / self.bump ** np.array([1, 2])[:, None]


@functools.cache
def _weights(below: int) -> np.ndarray:
    offsets = np.arange(_POINTS) - below

    def through(count: int) -> np.ndarray:
        used = np.argsort(abs(offsets), kind="stable")[:count]
        weights = np.zeros((2, _POINTS))
        weights[:, used] = np.linalg.inv(np.vander(offsets[used], increasing=True))[1:3] * [[1], [2]]
        return weights

    # Centred differences of odd order cannot see a kink at the centre. For |x| the sixth difference is 12.
    sixth = np.array([(-1) ** point * math.comb(6, point) for point in range(_POINTS)]) / 12
    return np.array([through(7), through(7) - through(5), [sixth * (below == _CENTRED), 0 * sixth]])


class SensitivityTask(NamedTuple):
    """What every method is asked."""

    bumps: Bumps
    order: int
    bound: Bound
    scale: float  # of the statistic
    lifetime: float
    rare_effect: (
        float  # the most that one path, unlike all that were seen, may change the statistic, times their number
    )
    progress: bool | None

    def sizes(self, one: Input) -> np.ndarray:
        return self.scale / (3 * self.bumps.first_bump(one, self.lifetime)) ** np.array([1, 2])


class _Attempt(NamedTuple):
    one: Input
    stencil: Stencil
    sizes: Sizes
    widest: float  # bump that may still be tried

    def __repr__(self) -> str:
        return self.one.label


def by_differences(
    valuation: Valuation, question: SensitivityTask, inputs: list[Input], budget: float
) -> tuple[list[Row], float]:
    """The rows, and the seconds spent."""
    bumps = question.bumps
    bound = question.bound
    sizes = valuation.first
    done = dict[_Attempt, Row]()

    def seconds(attempts: tuple[_Attempt, ...]) -> float:
        return sum(7 * (valuation.seconds(one.sizes) + _SET_UP) for one in attempts if one not in done)

    def run(attempts: tuple[_Attempt, ...], report: OnProgress) -> Rows:
        total = seconds(attempts)
        for attempt in (one for one in attempts if one not in done):
            share = seconds((attempt,)) / total
            done[attempt] = _row(valuation, question, attempt)
            report(share)
        return Rows([done[one] for one in attempts], bound)

    def finer(attempts: tuple[_Attempt, ...], found: Rows, left: float) -> tuple[_Attempt, ...] | None:
        following = list(attempts)
        waiting = sorted(np.flatnonzero(found.error > 1), key=lambda at: valuation.seconds(attempts[at].sizes))
        for turn, at in enumerate(waiting):
            for damping in (1.0, 0.7, 0.4, 0.0):
                option = _next(valuation, question, attempts[at], found.rows[at], damping)
                if option not in done and (cost := seconds((option,))) <= left / (len(waiting) - turn):
                    following[at] = option
                    left = left - cost
                    break
        return None if tuple(following) == attempts else tuple(following)

    limit = first_run_limit(budget)
    if (needed := 7 * len(inputs) * (valuation.seconds(sizes) + _SET_UP)) > limit:
        raise BudgetError(
            f"{len(inputs)} sensitivities by differences need about {needed:.2g} s: raise budget to that."
        )
    firsts = [bumps.first_bump(one, question.lifetime) for one in inputs]
    first = tuple(
        _Attempt(one, Stencil.fitting(bumps, one, bump), sizes, _WIDEST * bump)
        for one, bump in zip(inputs, firsts, strict=True)
    )
    refined = refine(
        first, run, finer, 1.0, seconds=seconds, budget=budget, progress=question.progress, first_limit=limit
    )
    return refined.result.rows, refined.seconds


def _row(valuation: Valuation, question: SensitivityTask, attempt: _Attempt) -> Row:
    settings = [question.bumps.moved(attempt.one, by) for by in attempt.stencil.moves]
    weights = attempt.stencil.weights
    size = question.sizes(attempt.one)
    order = question.order
    values = valuation.values([one for one in settings if one], attempt.sizes) if all(settings) else np.nan
    if not np.isfinite(values).all():
        return Row.of([(np.nan, {BUMP: np.inf})] * order, size, valuation.name)
    # Differences from one of them are exactly 0 wherever a bump changes nothing.
    changes = values - np.asarray(values)[attempt.stencil.below]
    readings = []
    for own, (derivative, truncation, kink) in zip(
        weights[0, :order], np.tensordot(weights, changes, 1).swapaxes(0, 1), strict=False
    ):
        value, errors = valuation.read(derivative)
        (missed, noise), (bend, bend_noise) = (valuation.read(part) for part in (truncation, kink))
        chance = SAMPLING if valuation.is_noisy else max(noise, key=noise.__getitem__)
        # A narrower bump would only make the part that is due to chance larger.
        truncation_error, by_chance = bias_and_chance(missed, noise[chance])
        errors[chance] += by_chance
        errors[BUMP] = max(truncation_error, abs(bend) - sum(bend_noise.values()))
        if valuation.is_noisy:
            errors = with_unseen(errors, question.rare_effect * abs(own).max(), attempt.sizes.paths)
        readings.append((value, errors))
    return Row.of(readings, size, valuation.name)


def with_unseen(errors: Errors, effect: float, paths: int) -> Errors:
    """Replicates can all agree, on a change that no path met or on one that Sobol points count alike."""
    return errors | {UNSEEN: max(2 * effect / paths - errors[SAMPLING], 0.0)}


def _next(valuation: Valuation, question: SensitivityTask, attempt: _Attempt, row: Row, damping: float) -> _Attempt:
    """A bump is narrowed while its own error shows, and widened while noise hides that."""
    excess = row.excess(question.bound)
    (one, stencil, sizes, widest) = attempt
    of_bump = excess.pop(BUMP)
    rest = sum(excess.values())
    bump = stencil.bump
    if of_bump > max(_BUMP_SHARE, rest / 8) or not excess:
        bump = widest = bump * float(
            np.clip((0.5 * max(_BUMP_SHARE, rest / 8) / max(of_bump, 1e-9)) ** 0.25, 0.25, 0.8)
        )
        if bump < _NARROWEST * question.bumps.first_bump(one, question.lifetime):
            return attempt
    elif valuation.is_noisy and not of_bump and excess[SAMPLING] + excess[UNSEEN] > 4:
        bump = min(bump * (2 if excess[UNSEEN] else math.sqrt(2)), widest)
    if rest + min(of_bump, _BUMP_SHARE) > 1 and damping and (bump >= stencil.bump or rest > of_bump):
        sizes = valuation.grown(sizes, excess, damping)
    if bump != stencil.bump:
        fitted = Stencil.fitting(question.bumps, one, bump)
        # A wider stencil that no longer fits on both sides is worse than the last one.
        stencil = fitted if bump < stencil.bump or fitted == stencil._replace(bump=bump) else stencil
    return _Attempt(one, stencil, sizes, widest)
