"""One Monte Carlo run at fixed sizes, with the estimate of each of its errors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide, namespace
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import from_draws, paired_distance
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.paths.barriers import Luck
from sdeprob.paths.chunks import chunk_size, walk_chunks, walk_traced
from sdeprob.paths.clocks import GradedClock
from sdeprob.paths.failure import explain_failure
from sdeprob.paths.kernel import Walk
from sdeprob.paths.scheme import Scheme
from sdeprob.paths.walker import Reading, terminal_payment
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Point
from sdeprob.solvers.base import Attempt, Report, Task

_STUDIED = 2**19  # errors other than sampling are estimated from this many paths, over all starts
_SLOWEST_FADING = 0.98


class Sizes(NamedTuple):
    paths: Any
    steps: Any
    until: Any
    growth: Any


class Seen(NamedTuple):
    """What is kept of a path at one time."""

    value: Array  # the return, with the part still to come extrapolated
    absorber: Array
    elapsed: Array
    weight: Array  # the discount, or 0 once the path has ended
    stake: Array  # what a later ending could change
    position: Array  # any summary of the state, to tell whether paths differ at all


class Findings(NamedTuple):
    """What a run shows about the sizes that the next one needs."""

    sizes: Sizes
    seen: Seen
    failure: Callable[[], SolverError] | None = None  # explains NaN paths, if there were any
    unfinished: float = 0.0  # the largest share of paths still going at the end
    weight: float = 0.0  # their mean discount
    typical_end: float = math.inf
    last_end: float = 0.0
    is_growing: bool = False  # whether a typical path's return changes ever faster


def sample(task: Task, sizes: Sizes, scheme: Scheme, report: Report, previous: Attempt | None) -> Attempt:
    problem, count = task.problem, len(task.starts)
    walk = _walk(task, sizes)
    if task.is_traced:
        guarded = _refusing_biased_gradients(problem, (walk, task.starts))
        seen = walk_traced(guarded[0], guarded[1], sizes.paths, scheme, _observe, tuple(walk.marks.tolist()))
        seen = jax.tree.map(lambda array: array.reshape(*array.shape[:-1], count, sizes.paths), seen)
        draws = seen.value[-1, 0]
        # Sorting would move NaN paths to the top, where quantiles would not show them.
        draws = jnp.where(jnp.isfinite(draws).all(-1, keepdims=True), draws, jnp.nan)
        law = from_draws(draws)
        return Attempt(law, *_errors(*jax.lax.stop_gradient((problem, law, seen)), sizes.paths), draws)

    studied = min(sizes.paths, max(min(max(sizes.paths // 4, 2**15), _STUDIED // count), 2**11))
    if previous is not None and previous.findings.sizes == sizes._replace(paths=previous.findings.sizes.paths):
        known = (previous.draws, previous.findings.seen)
        fresh = range(known[0].shape[-1], sizes.paths)
        more = _collect(walk, task.starts, fresh, studied - known[1].value.shape[-1], scheme, report)
        draws, seen = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), known, more)
    else:
        draws, seen = _collect(walk, task.starts, range(sizes.paths), studied, scheme, report)
    is_finite = np.isfinite(draws).reshape(-1)
    if not is_finite.all():
        explain = partial(explain_failure, walk, task.starts, sizes.paths, scheme, is_finite)
        return Attempt(
            from_draws(np.zeros((count, 1))),
            {"failure": np.full(count, np.inf)},
            list,
            None,
            Findings(sizes, seen, explain),
        )
    law = from_draws(draws)
    with np.errstate(all="ignore"):  # twins may have overflowed, which counts as an infinite error
        errors, bias = _errors(problem, law, seen, sizes.paths)
        return Attempt(law, errors, bias, draws if problem.is_random else None, _findings(sizes, seen))


def _walk(task: Task, sizes: Sizes) -> Walk:
    problem = task.problem
    if problem.horizon is not None:
        span = problem.horizon - problem.t0
    else:
        span = sizes.until or 8 / jax.lax.stop_gradient(problem.rate(Point(problem.t0, task.starts[0])))
    # Paths are read near half time, at the end, and midway between, to see how fast returns settle.
    pairs = -(-sizes.steps // 2)
    late_share = math.log(2 / (1 + 1 / sizes.growth)) / math.log(sizes.growth) if sizes.growth > 1 else 0.5
    window = max(round(pairs * late_share / 2), 1)
    marks = np.array([pairs] if problem.horizon is not None else [max(pairs - k * window, 0) for k in (2, 1, 0)])
    as_float = namespace(span).asarray
    return Walk(
        problem,
        GradedClock(*(as_float(v, float) for v in (span, sizes.steps, sizes.growth))),
        marks,
        task.key,
    )


def _observe(problem: Problem, reading: Reading, start: Array, luck: Luck) -> Seen:
    point = reading.point
    weight = jnp.where(reading.absorber < 0, point.discount, 0)
    stake = rest = jnp.zeros(())
    if problem.horizon is not None:
        value = point.accrued + terminal_payment(problem, reading, luck)
    else:
        if problem.has_constant_discount:
            rest = divide(reading.reward, problem.rate(point))
        value = point.accrued + jnp.where(reading.absorber < 0, weight * rest, 0)
        for absorber in problem.absorbers:
            change = abs(absorber.payment.draw(problem.floored(point), jnp.stack(luck.words)) - rest)
            # With no discount, a path that has moved away from a boundary may never come back.
            is_nearer = absorber.excess(point) > absorber.excess(Point(problem.t0, start))
            counts = jnp.isfinite(change) & (is_nearer | (problem.discount_rate is not None))
            stake = jnp.maximum(stake, jnp.where(counts, weight * change, 0))
    value = jnp.where(jnp.isfinite(point.x).all(), value, jnp.nan)
    return Seen(value, reading.absorber, point.t - problem.t0, weight, stake, abs(point.x).sum())


def _collect(
    walk: Walk, starts: np.ndarray, numbers: range, studied: int, scheme: Scheme, report: Report
) -> tuple[np.ndarray, Seen]:
    """The return of each numbered path, and all that was seen of the first few from each start."""
    count, paths, studied = len(starts), len(numbers), min(studied, len(numbers))
    draws, values = np.empty(count * paths), np.empty((len(walk.marks), 2, count * studied))
    others = np.empty((len(Seen._fields) - 1, 1, 1, count * studied))
    filled = 0
    for place, seen in walk_chunks(walk, starts, numbers, scheme, _observe, chunk_size(walk.problem)):
        draws[place] = seen.value[-1, 0]
        kept = np.flatnonzero(np.arange(place.start, place.stop) % paths < studied)
        into = slice(filled, filled + len(kept))
        values[..., into] = seen.value.take(kept, axis=-1)
        others[:, 0, 0, into] = [array[-1, 0, kept] for array in seen[1:]]
        filled += len(kept)
        report((place.stop - place.start) / draws.size)
    return draws.reshape(count, paths), Seen(*(a.reshape(*a.shape[:-1], count, studied) for a in (values, *others)))


def _errors(
    problem: Problem, law: QuantileFunction, seen: Seen, paths: int
) -> tuple[dict[str, Array], Callable[[], Array]]:
    xp, scale = namespace(law, seen), law.scale()
    fine, coarse = seen.value[-1]
    rivals = []

    def against(other: Array, factor: Array) -> Array:
        is_sound = xp.isfinite(other).all(-1)
        other = xp.where(is_sound[:, None], other, fine)
        distance = xp.where(is_sound, factor * paired_distance(fine, other), xp.inf)
        rivals.append((other, factor))
        return relative(distance, scale)

    def bias() -> Array:
        studied = from_draws(fine)
        return xp.stack(
            [factor[:, None] * law.cell_shifts(studied, from_draws(other)) for other, factor in rivals],
            axis=-2,
        )

    errors = {"sampling": relative(law.sampling_distance(paths), scale)}
    # The twin's distance equals the bias at order 1, which barriers have, and triples it at order 2.
    errors["time step"] = against(coarse, xp.ones_like(scale))
    if problem.horizon is None:
        early, middle = seen.value[:2, 0]
        fading = xp.minimum(divide(abs(fine - middle).mean(-1), abs(middle - early).mean(-1), 1.0), _SLOWEST_FADING)
        extrapolated = against(middle, fading / (1 - fading))
        errors["horizon cut"] = xp.maximum(extrapolated, _unsettled(problem, seen, scale))
    errors["unseen outcomes"] = xp.where((law.spread() == 0) & _may_hide_outcomes(problem, seen, paths), 1.0, 0.0)
    return errors, bias


def _unsettled(problem: Problem, seen: Seen, scale: Array) -> Array:
    """A floor on the cut's error, for returns that are quiet now but may change later."""
    xp, weight = namespace(seen), seen.weight[-1, 0].mean(-1)
    floor = relative(seen.stake[-1, 0].mean(-1), scale)
    if not problem.has_constant_discount:
        floor = xp.maximum(floor, weight / 10)
    return xp.where(weight >= 0.9999, xp.inf, floor)


def _may_hide_outcomes(problem: Problem, seen: Seen, paths: int) -> Array:
    """Whether equal returns from all paths could be due to a rare event that none of them met."""
    xp, absorber = namespace(seen), seen.absorber[-1, 0]
    paying = [problem.reward, *(payment.draw for payment in problem.payments)]
    hidden = bool(problem.reflectors) or any(rate.is_piecewise and rate.follows_path for rate in paying)
    for ending in range(-1 if problem.horizon is not None else 0, len(problem.absorbers)):
        hidden = hidden | (absorber != ending).all(-1)
    paths_differ = (xp.ptp(seen.position[-1, 0], axis=-1) > 0) | (xp.ptp(seen.elapsed[-1, 0], axis=-1) > 0)
    has_lottery = any(payment.is_random and payment.draw.may_jump for payment in problem.payments)
    return (hidden & paths_differ) | has_lottery | (problem.is_random and paths < 16)


def _findings(sizes: Sizes, seen: Seen) -> Findings:
    is_going, elapsed = seen.absorber[-1, 0] < 0, seen.elapsed[-1, 0]
    ends = np.where(is_going | (elapsed == 0), np.inf, elapsed)
    ended = np.isfinite(ends).sum(-1, keepdims=True)
    medians = np.take_along_axis(np.sort(ends), ended // 2 * (ended > 1), axis=-1) if ended.any() else np.inf
    changes = np.median(np.abs(np.diff(seen.value[:, 0, :, :2048], axis=0)), axis=-1)
    is_growing = len(changes) == 2 and np.any(
        (changes[1] > changes[0]) & (changes[1] > 1e-6 * np.median(np.abs(seen.value[-1, 0, :, :2048]), axis=-1))
    )
    return Findings(
        sizes,
        seen,
        None,
        float(is_going.mean(-1).max()),
        float(seen.weight[-1, 0].mean(-1).max()),
        float(np.min(medians)),
        float(elapsed.max()),
        bool(is_growing),
    )


def _refusing_biased_gradients(problem: Problem, inputs: Any) -> Any:
    """The inputs, which refuse to be differentiated where a path's derivative misses a term."""
    if not (problem.absorbers or any(coefficient.may_jump for coefficient in problem.coefficients())):
        return inputs

    @jax.custom_jvp
    def guarded(values: Any) -> Any:
        return values

    @guarded.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise SolverError(
            "This gradient would miss a term: the model has an Absorb, or a coefficient that may jump "
            "(a comparison, jnp.where, jnp.sign), and paths do not feel a jump move. Smooth it, "
            "use jnp.maximum for a kink, or take finite differences with a fixed seed."
        )

    return guarded(inputs)
