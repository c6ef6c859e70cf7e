"""The log likelihood of observed states, from `fit`'s own likelihoods, for parameters and data that may be traced.

The rows are the observations after a first row for `x0` at `t0`. A row that is a gap repeats the last state that was
seen, and the next transition sets out from the time of that.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.devices import full_precision
from sdeprob.errors import ModelError
from sdeprob.inference.complete import CompleteDataLikelihood
from sdeprob.inference.families import NORMAL, Families, families_of
from sdeprob.inference.fitting import check_model
from sdeprob.inference.gaps import cuts_of
from sdeprob.inference.jumps import JumpSource
from sdeprob.inference.kalman import KalmanFilter
from sdeprob.inference.moments import SQUARINGS, diffusion_matrix
from sdeprob.inference.series import FIXED, MOST_JUMPS, ObservedSeries
from sdeprob.inference.sites.motion import is_linear, with_stand_ins
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline
from sdeprob.problem.tracing import Point, Traced, trace

_DEFAULT_STEPS = 4  # in a gap, as in the first search of `fit`
_SQUARINGS_IN_FLOAT32 = 9  # each doubles the rounding error, which these leave below 1e-4
_TOLERABLE_SHIFT = 0.5  # of the posterior, in its standard deviations, as `peak.steps_needed` bounds it


class Rows(dist.Distribution):
    """The law of each row of a series given the rows before it, with the rows on the first axis of the batch."""

    support = dist.constraints.real_vector
    pytree_aux_fields = ("terms_of",)

    def __init__(self, terms_of: Callable[[Array], Array], shape: tuple[int, ...]):
        self.terms_of = terms_of
        super().__init__(shape[:-1], shape[-1:], validate_args=False)

    def log_prob(self, value: Array) -> Array:  # type: ignore[override]
        return self.terms_of(value)


class Plan(NamedTuple):
    """What is chosen before the parameters are known. It is static under `jit`."""

    families: Families
    steps: int
    is_linear: bool
    is_exact: bool
    uses_kalman: bool


def check_observed(problem: FullProblem) -> None:
    """Raises if the model's states have no likelihood."""
    check_model("sample with obs=", problem)
    if problem.noise is None:
        raise ModelError(
            "sample with obs= needs a diffusion. For an ODE that is measured with noise, leave obs= out, and observe "
            "a NumPyro distribution around the path."
        )


def plan_for(
    problem: FullProblem,
    start: Float[Array, " d"],
    states: Float[Array, "unit time d"],
    steps: int | None,
) -> Plan:
    """Returns the likelihood's choices, by the rules of `fit` as far as the numbers are known."""
    is_a_linear_model = is_linear(problem)
    is_exact = is_a_linear_model and not problem.changes_in_time
    problem, start = with_stand_ins((dataclasses.replace(problem, priors={}), start))
    with jax.core.eval_context():
        if is_traced(states):
            typical = np.asarray(start)
            is_positive = (typical > 0) & _cannot_pass_zero(problem, typical)
            uses_kalman = is_a_linear_model and len(typical) > 1
        else:
            values = np.asarray(states).reshape(-1, len(start))
            is_seen = ~np.isnan(values)
            typical = np.where(is_seen.any(0), np.nanmedian(np.where(is_seen.any(0), values, 0), axis=0), start)
            is_positive = (np.nan_to_num(values, nan=1.0) > 0).all(0) & (typical > 0)
            uses_kalman = _needs_a_filter(is_seen, is_a_linear_model)
        families = families_of(problem, float(problem.t0), typical, is_positive)
    return Plan(families, steps or (1 if is_exact else _DEFAULT_STEPS), is_a_linear_model, is_exact, uses_kalman)


def _cannot_pass_zero(problem: FullProblem, typical: Float[np.ndarray, " d"]) -> Bool[np.ndarray, " d"]:
    """Returns whether each component is declared `nonnegative`, or has no noise at 0."""
    at_zero = typical * (1 - np.eye(len(typical)))
    rows = [diffusion_matrix(problem, Point(problem.t0, x))[component] for component, x in enumerate(at_zero)]
    return np.isin(np.arange(len(typical)), problem.nonnegative) | ~np.any(rows, axis=1)


def _needs_a_filter(is_seen: Bool[np.ndarray, "row d"], is_a_linear_model: bool) -> bool:
    """Returns whether Kalman's filter is to use the rows that lack some values. Otherwise a few of those are gaps."""
    is_partial = is_seen.any(1) & ~is_seen.all(1)
    if is_a_linear_model or not is_partial.any():
        return bool(is_partial.any())
    if is_partial.sum() >= is_seen.all(1).sum():
        raise ValueError(
            "obs lacks a component in most of its rows, and the model is not linear. Leave obs= out, and observe a "
            "NumPyro distribution around the components of the path that were seen."
        )
    return False


def edges_between(
    problem: FullProblem, times: Float[Array, " time"], timeline: Timeline | None, is_whole: Bool[Array, "unit time"]
) -> Float[Array, "unit time edge"]:
    """Returns the edges of the gap before each row, which begins at the last whole row before it, or at `t0`."""
    ends = namespace(times, problem.t0).append(problem.t0, times)
    xp = namespace(ends, is_whole)
    begins = xp.asarray(ends)[_last_whole_rows(is_whole)[..., :-1]]
    if timeline is None:  # the lengths alone matter, and keep their digits in float32
        return xp.stack([0 * begins, times - begins], -1)
    cuts = cuts_of(timeline, np.unique(ends))
    # A cut may fall on the time of a row that is a gap, where `cuts_of` sees no need for one.
    cuts = np.union1d(cuts, timeline.times[timeline.is_sharp])
    if is_traced(begins):
        count = len(cuts)
    else:
        count = max((np.searchsorted(cuts, times) - np.searchsorted(cuts, begins, "right")).max(), 0)
    following = xp.searchsorted(cuts, begins, "right")[..., None] + np.arange(count + 1)
    inner = xp.minimum(xp.asarray(np.r_[cuts, np.inf])[xp.minimum(following, len(cuts))], times[:, None])
    return xp.concatenate([begins[..., None], inner], -1)


def _last_whole_rows(is_whole: Bool[Array, "*unit time"]) -> Array:
    """Returns the last whole row up to each, where the row 0 is the start and comes before the observations."""
    xp = namespace(is_whole)
    rows = xp.where(is_whole, np.arange(1, is_whole.shape[-1] + 1), 0)
    return xp.maximum.accumulate(xp.concatenate([0 * rows[..., :1], rows], -1), axis=-1)


def states_before(start: Float[Array, " d"], states: Float[Array, "time d"]) -> Float[jax.Array, "time d"]:
    """Returns the state from which each row's transition sets out: the last whole row before it, or else the start."""
    rows = jnp.concatenate([start[None], states])
    return rows[_last_whole_rows(~jnp.isnan(states).any(1))[:-1]]


def squarings_in(dtype: np.dtype) -> int:
    """Returns the number of squarings in a matrix exponential at this precision."""
    return SQUARINGS if dtype == np.float64 else _SQUARINGS_IN_FLOAT32


@partial(jit, static_argnames="plan")
def row_terms(
    problem: FullProblem,
    jumps: tuple[JumpSource, ...],
    start: Float[Array, " d"],
    states: Float[Array, "time d"],
    edges: Float[Array, "time edge"],
    plan: Plan,
) -> Float[jax.Array, " time"]:
    """Returns the log likelihood of each row of one series. That of a gap is 0, and so is that of a row at `t0`."""
    is_seen = ~jnp.isnan(states)
    takes_no_time = edges[:, -1] == edges[:, 0]
    # Only the first row can be at `t0`. What was seen of it then takes the place of `x0`.
    start = jnp.where(takes_no_time[0] & is_seen[0], states[0], start)
    is_seen = is_seen & ~takes_no_time[:, None]
    rows = jnp.concatenate([start[None], jnp.where(is_seen, states, start)])
    if plan.uses_kalman:
        likelihood = KalmanFilter
    else:
        likelihood = CompleteDataLikelihood  # type: ignore[assignment]
        is_seen = is_seen & is_seen.all(1, keepdims=True)
        rows = rows[_last_whole_rows(is_seen.all(1))]
        # A transition of no length has no density, and its NaN would reach the gradient although its term is dropped.
        edges = jnp.where(takes_no_time[:, None], edges[-1], edges)

    series = ObservedSeries(
        problem=problem,
        jumps=jumps,
        start=_known_start(problem, start),
        noise=trace("noise", lambda *_: jnp.zeros(len(start)), (), problem.layout),
        values=rows.T,
        is_seen=jnp.concatenate([jnp.zeros((1, len(start)), bool), is_seen]).T,
        is_first=np.arange(len(rows)) == 0,
        series_of_row=np.zeros(len(rows), int),
        edges=jnp.concatenate([edges[-1:], edges]).T,
        row_inputs={},
        piece_inputs={},
        families=plan.families,
        start_kinds=(FIXED,) * len(start),
        is_noisy=(False,) * len(start),
        varying=(),
        most_jumps=MOST_JUMPS,  # the rates are not known beforehand
        squarings=squarings_in(rows.dtype),
    )
    with full_precision():
        terms = likelihood(series).terms({}, plan.steps)[1:]
    # A positive family has no density at 0 or below, where its formula gives NaN.
    is_impossible = (is_seen & (np.array(plan.families) != NORMAL) & (states <= 0)).any(1)
    return jnp.where(is_seen.any(1), jnp.where(is_impossible, -jnp.inf, terms), 0)


def step_error(terms_with: Callable[[Plan], Array], plan: Plan) -> Float[jax.Array, ""]:
    """Returns how far twice the steps could move the posterior, as a share of what is tolerable."""
    if plan.is_exact:
        return jnp.zeros(())
    changes = terms_with(plan) - terms_with(plan._replace(steps=2 * plan.steps))
    return jax.lax.stop_gradient(changes.std() * changes.size**0.5 / _TOLERABLE_SHIFT)


def _known_start(problem: FullProblem, start: Float[Array, " d"]) -> Traced:
    """Returns `ObservedSeries.start` for a series that starts at this state."""

    def fields(start: Array, *_: object) -> jax.Array:
        return jnp.stack([start, 0 * start, 0 * start])

    return trace("x0", fields, start, problem.layout, jax.ShapeDtypeStruct((2,), np.uint32))
