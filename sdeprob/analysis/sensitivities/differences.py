"""Derivatives by finite differences of a valuation, through seven evenly spaced values of an input.

The truncation error is the change when only five of those are used. A narrower bump lowers it, and magnifies the
valuation's noise, so the bump is tuned along with the valuation's sizes. Each input has a bump and sizes of its own,
and all share one budget.

A *bump* is the spacing of those values. An *excess* is an error over what the user's bound allows.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.error_rules import bias_and_chance
from sdeprob.accuracy.refinement import Measured, first_run_limit, refine
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import UNSEEN, ErrorSource
from sdeprob.analysis.sensitivities.derivatives import (
    DAMPINGS,
    ORDERS,
    Derivatives,
    SensitivityRequest,
    ValueWithErrors,
    with_largest_excess,
)
from sdeprob.analysis.sensitivities.inputs import BumpableModel, Input
from sdeprob.analysis.sensitivities.valuations import NOISE_OVER_BIAS, Valuation
from sdeprob.errors import BudgetError, SolverError
from sdeprob.solvers.monte_carlo.errors import SAMPLING

BUMP = ErrorSource("bump")  # the truncation error of the differences

_POINTS = 7
_CENTRED = _POINTS // 2  # the number of points on each side of a centred stencil
_TRUNCATION_ORDER = 4  # the error of differences through five centred points falls as the bump to this power
_MOST_HALVINGS = 24  # of a bump, in the search for a stencil whose points are all valid
_ONE_SIDED_AFTER = 3  # halvings: a one-sided stencil is so much noisier that a centred one may be 8 times as narrow

_BUMP_SHARE = 0.25  # of the bound, that the truncation error may have
_NARROWEST = 1e-4  # of the first bump
_WIDEST = 64  # times the first bump
_NOISE_TO_WIDEN = 4  # times the bound: a bump is widened only against more noise than this
_TRACING_SECONDS = 0.03  # nominal, for each bumped model


class Stencil(NamedTuple):
    """Seven evenly spaced points, of which one is the input's own value."""

    bump: float  # the spacing of the points
    below: int = _CENTRED  # how many of them are below the input's own value

    @classmethod
    def fitting(cls, model: BumpableModel, wrt: Input, bump: float) -> "Stencil":
        """Returns the best stencil, with at most this bump, at both ends of which the bumped model is valid.

        A centred stencil is preferred, and is halved until it fits. Beside a limit of the input, such as a rate of 0, a
        one-sided stencil is taken once the centred one would be too narrow. For a bump `h`, the order of trial is
        centred at `h`, `h/2`, `h/4` and `h/8`, one-sided at `h`, centred at `h/16`, one-sided at `h/2`, and so on.

        Each test may trace the model, so only the two ends are tested. `_derivatives` notices an invalid inner point.
        """
        for halvings in range(_MOST_HALVINGS):
            options = [cls(bump / 2**halvings)]
            if halvings >= _ONE_SIDED_AFTER:
                one_sided_bump = bump / 2 ** (halvings - _ONE_SIDED_AFTER)
                options += [cls(one_sided_bump, below=0), cls(one_sided_bump, below=_POINTS - 1)]
            for stencil in options:
                if all(model.bumped(wrt, end) is not None for end in stencil.moves[[0, -1]]):
                    return stencil
        raise SolverError(f"wrt names {wrt.label!r}, and the model is not valid on either side of its value.")

    @property
    def moves(self) -> Float[np.ndarray, " point"]:
        """What is added to the input at each point."""
        return self.bump * (np.arange(_POINTS) - self.below)

    @property
    def weights(self) -> Float[np.ndarray, "3 order point"]:
        """The points' weights in the derivatives, in their truncation errors, and in what a kink adds to those."""
        return _unit_weights(self.below) / self.bump ** ORDERS[:, None]


class _DifferencePlan(NamedTuple):
    """How the derivatives in one input are to be found in one run."""

    wrt: Input
    stencil: Stencil
    sizes: Sizes  # of the valuation
    widest_bump: float  # that a later run may try

    def __repr__(self) -> str:
        return self.wrt.label  # which is what a progress bar shows


_Plans = tuple[_DifferencePlan, ...]  # one for each input


def by_differences(
    valuation: Valuation, request: SensitivityRequest, inputs: list[Input], budget: float
) -> tuple[list[Derivatives], float]:
    """Returns the derivatives in each input, and the nominal seconds that were spent.

    The sizes that `refine` grows are a tuple with one plan for each input, and its error is the largest excess, so its
    tolerance is 1. Results are kept by plan, so an input whose plan has not changed costs nothing in a later run.
    """
    finished: dict[_DifferencePlan, Derivatives] = {}

    def seconds(plans: Sequence[_DifferencePlan]) -> float:
        """Returns the nominal time of those plans that no run has yet carried out."""
        return sum(_seconds_per_stencil(valuation, plan.sizes) for plan in plans if plan not in finished)

    def run(plans: _Plans, report: OnProgress) -> Measured[list[Derivatives]]:
        total_seconds = seconds(plans)
        for plan in plans:
            if plan not in finished:
                share = seconds([plan]) / total_seconds
                finished[plan] = _derivatives(valuation, request, plan)
                report(share)
        return with_largest_excess([finished[plan] for plan in plans], request.bound)

    def finer(plans: _Plans, _: Measured[list[Derivatives]], seconds_left: float) -> _Plans | None:
        """Returns better plans for the inputs that need them. From the cheapest on, each gets its share of the time."""
        waiting = [plan for plan in plans if finished[plan].needs_work(request.bound).any()]
        waiting.sort(key=lambda plan: valuation.seconds(plan.sizes))
        improved = {}
        for turn, plan in enumerate(waiting):
            affordable = seconds_left / (len(waiting) - turn)
            for damping in (*DAMPINGS, 0.0):  # with the last, only the bump may change
                option = _next_plan(valuation, request, plan, finished[plan], damping)
                # This also rejects the unchanged plan, which `_next_plan` returns if nothing would help.
                if option not in finished and (cost := seconds([option])) <= affordable:
                    improved[plan] = option
                    seconds_left -= cost
                    break
        return tuple(improved.get(plan, plan) for plan in plans) if improved else None

    limit = first_run_limit(budget)
    if (needed := len(inputs) * _seconds_per_stencil(valuation, valuation.first)) > limit:
        raise BudgetError(
            f"{len(inputs)} sensitivities by differences need about {needed:.2g} s: raise budget to that."
        )
    first = tuple(_first_plan(valuation, request, wrt) for wrt in inputs)
    refined = refine(
        first, run, finer, tol=1.0, seconds=seconds, budget=budget, progress=request.progress, first_limit=limit
    )
    return refined.result.value, refined.seconds


@functools.cache
def _unit_weights(below: int) -> Float[np.ndarray, "3 order point"]:
    """Returns `Stencil.weights` for a bump of 1."""
    offsets = np.arange(_POINTS) - below
    through_seven = _differentiation_weights(offsets, 7)
    through_five = _differentiation_weights(offsets, 5)

    # A centred first difference cannot see a kink at its centre, where there is no derivative. The sixth difference
    # can: that of `a |x|` is `12 a`, and `a` is how far each one-sided slope is from their mean.
    kink = np.zeros((2, _POINTS))
    if below == _CENTRED:
        kink[0] = [(-1) ** point * math.comb(6, point) / 12 for point in range(_POINTS)]
    return np.array([through_seven, through_seven - through_five, kink])


def _differentiation_weights(offsets: np.ndarray, count: int) -> Float[np.ndarray, "order point"]:
    """Returns the weights for `p'(0)` and `p''(0)`, where the polynomial `p` fits the `count` offsets nearest to 0."""
    nearest = np.argsort(np.abs(offsets), kind="stable")[:count]
    # Row `k` of the inverse Vandermonde matrix gives the coefficient of `xᵏ`.
    coefficients = np.linalg.inv(np.vander(offsets[nearest], increasing=True))
    weights = np.zeros((2, len(offsets)))
    weights[0, nearest] = coefficients[1]
    weights[1, nearest] = 2 * coefficients[2]
    return weights


def _seconds_per_stencil(valuation: Valuation, sizes: Sizes) -> float:
    """Returns the nominal time to value the model at all the points of one stencil."""
    return _POINTS * (valuation.seconds(sizes) + _TRACING_SECONDS)


def _derivatives(valuation: Valuation, request: SensitivityRequest, plan: _DifferencePlan) -> Derivatives:
    """Carries out one plan. If some point has no finite value, the derivatives are NaN, and the bump is to blame."""
    stencil = plan.stencil
    natural_sizes = request.natural_sizes(plan.wrt)
    bumped = [request.model.bumped(plan.wrt, move) for move in stencil.moves]
    scenarios = [scenario for scenario in bumped if scenario is not None]
    raw = valuation.raw_estimates(scenarios, plan.sizes) if len(scenarios) == _POINTS else None
    if raw is None or not np.isfinite(raw).all():
        unknown = ValueWithErrors(np.nan, {BUMP: np.inf})
        return Derivatives.of([unknown] * request.order, natural_sizes, valuation.name)

    # Changes from the unbumped point are exactly 0 wherever a bump changes nothing, and so then are their sums.
    changes = raw - raw[stencil.below]
    weights = stencil.weights
    differences, truncations, kinks = np.tensordot(weights, changes, 1)
    by_order = []
    for index in range(request.order):
        derivative = _read_difference(valuation, differences[index], truncations[index], kinks[index])
        if valuation.is_noisy:
            # An unseen path may change the value at just one point, which moves the derivative by that point's weight.
            largest_weight = np.abs(weights[0, index]).max()
            derivative = derivative.with_unseen_outcomes(request.unseen_change(plan.sizes.paths) * largest_weight)
        by_order.append(derivative)
    return Derivatives.of(by_order, natural_sizes, valuation.name)


def _read_difference(
    valuation: Valuation, raw_difference: np.ndarray, raw_truncation: np.ndarray, raw_kink: np.ndarray
) -> ValueWithErrors:
    """Returns one derivative, with the valuation's errors and that of the bump.

    The arguments are raw estimates that have been summed with each of the three kinds of `Stencil.weights`.
    """
    value, errors = valuation.read(raw_difference)
    truncation = valuation.read(raw_truncation)
    kink = valuation.read(raw_kink)

    # What the valuation's own error explains of the truncation is charged to that source, since a narrower bump would
    # only make it larger.
    noise = SAMPLING if valuation.is_noisy else max(truncation.errors, key=lambda source: truncation.errors[source])
    truncation_error, explained_by_noise = bias_and_chance(truncation.value, truncation.errors[noise])
    errors[noise] += explained_by_noise
    kink_beyond_its_bar = abs(kink.value) - sum(kink.errors.values())
    # A kink counts only by as much as the valuation's errors cannot explain. Both figures measure how far the points
    # are from a smooth curve, so the larger is taken and not their sum.
    errors[BUMP] = max(truncation_error, kink_beyond_its_bar)
    return ValueWithErrors(value, errors)


def _first_plan(valuation: Valuation, request: SensitivityRequest, wrt: Input) -> _DifferencePlan:
    """Returns the plan for an input's first run."""
    bump = request.first_bump(wrt)
    return _DifferencePlan(wrt, Stencil.fitting(request.model, wrt, bump), valuation.first, _WIDEST * bump)


def _next_plan(
    valuation: Valuation, request: SensitivityRequest, plan: _DifferencePlan, found: Derivatives, damping: float
) -> _DifferencePlan:
    """Returns the plan to follow one whose result missed the bound, or the same plan if no other would help.

    The bump is narrowed while its own error is too large, and widened while noise hides that error altogether. The
    valuation's sizes grow if its errors are too large, unless a narrower bump is about to mend a larger one.

    `damping` is that of `grown_sizes`, and 0 keeps the sizes as they are.
    """
    valuation_excess = found.excess_by_source(request.bound)
    bump_excess = valuation_excess.pop(BUMP)
    valuation_total = sum(valuation_excess.values())
    # A narrower bump magnifies the valuation's errors, so it is of no use while those are far larger than its own.
    allowed_bump_excess = max(_BUMP_SHARE, valuation_total / NOISE_OVER_BIAS)
    has_failed = not valuation_excess  # some point had no finite value

    bump = plan.stencil.bump
    widest_bump = plan.widest_bump
    if bump_excess > allowed_bump_excess or has_failed:
        bump *= _narrowing_factor(bump_excess, allowed_bump_excess)
        # A bump that was too wide is never tried again, so narrowing and widening cannot alternate.
        widest_bump = bump
        if bump < _NARROWEST * request.first_bump(plan.wrt):
            return plan
    elif valuation.is_noisy and bump_excess == 0:
        # The excess is exactly 0 when `_read_difference` has put the whole truncation down to noise. Noise falls as
        # the bump widens, and the truncation error grows as its fourth power, so the bump widens by small factors.
        unseen_excess = valuation_excess[UNSEEN]
        if valuation_excess[SAMPLING] + unseen_excess > _NOISE_TO_WIDEN:
            bump = min(bump * (2 if unseen_excess else math.sqrt(2)), widest_bump)

    sizes = plan.sizes
    # This is the total excess once the bump's error has been brought within its share.
    would_still_miss = valuation_total + min(bump_excess, _BUMP_SHARE) > 1
    narrows_first = bump < plan.stencil.bump and bump_excess >= valuation_total
    if damping > 0 and would_still_miss and not narrows_first:
        sizes = valuation.grown(sizes, valuation_excess, damping)
    return _DifferencePlan(plan.wrt, _stencil_with_bump(request.model, plan, bump), sizes, widest_bump)


def _narrowing_factor(excess: float, allowed: float) -> float:
    """Returns the factor for a bump that should bring its excess to half of what is allowed, from 0.25 to 0.8."""
    factor = (0.5 * allowed / max(excess, 1e-9)) ** (1 / _TRUNCATION_ORDER)
    return float(np.clip(factor, 0.25, 0.8))


def _stencil_with_bump(model: BumpableModel, plan: _DifferencePlan, bump: float) -> Stencil:
    """Returns the stencil for a new bump. The plan's own stays if a wider one would not fit in the same shape.

    A bump is widened only to lower the noise. That is lost if `Stencil.fitting` halves it again, or takes a one-sided
    stencil, which is noisier. A narrower bump is needed for the truncation error, so any stencil that fits is taken.
    """
    old = plan.stencil
    if bump == old.bump:
        return old
    fitted = Stencil.fitting(model, plan.wrt, bump)
    is_narrower = bump < old.bump
    return fitted if is_narrower or fitted == Stencil(bump, old.below) else old
