"""Refusing observations that the model cannot produce, whatever its parameters.

The likelihood cannot be left to do so. It gives a transition the law of a family with the right moments, and a normal
law reaches everywhere.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.inference.jumps import JumpSource
from sdeprob.inference.likelihood import Params
from sdeprob.inference.moments import diffusion_matrix
from sdeprob.inference.observations import Observations
from sdeprob.inference.series import ObservedSeries
from sdeprob.inference.unknowns import parameter_draws
from sdeprob.problem.lookups import check_at
from sdeprob.problem.priors import supplied
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point

_DRAWS = 16  # from the priors, under all of which a step must be impossible
_MOST_SUSPECTS = 16  # steps that are examined closely
_BISECTIONS = 60  # which find the level where the noise vanishes, to rounding
_NEGLIGIBLE = 1e-9  # the share of a step's noise, drift or length that counts as 0
_LEAST_POWER = 0.9  # noise that vanishes as the first power of the distance keeps a path from reaching a level

_MEND = "Mend that row, make it NaN, or fit a model that can get there."


class _Steps(NamedTuple):
    """Steps between two rows, for each of which one component is examined. Each array has the steps first."""

    t: Float[Array, " step"]
    start: Float[Array, "step d"]
    change: Float[Array, "step d"]  # which is 0 in the other components
    inputs: Params


def check_states(series: ObservedSeries, observed: Observations) -> None:
    """Raises if an exact observation is where the model cannot be, or a coefficient indexes outside an array there."""
    problem = series.problem
    # Only exact values can be refused. A missing one is a placeholder, and noise may carry a measurement anywhere.
    is_exact = ~np.asarray(series.is_hidden)
    states = series.values.T
    for component in problem.nonnegative:
        is_negative = (observed.states[:, component] < 0) & is_exact[component]
        if is_negative.any():
            place = observed.describe_state(is_negative.argmax())
            raise ValueError(f"states puts {problem.layout.names[component]} below 0, against nonnegative: {place}.")

    def just_before_each_row(values: Array) -> Array:
        return values[1:] + 1e-9 * (values[:-1] - values[1:])

    # The likelihood reads coefficients only within the gaps, so a table may end exactly at the last observation.
    for coefficient in coefficients_in((problem.declared_drift, problem.noise)):
        check_at(coefficient, problem, just_before_each_row(observed.times), just_before_each_row(states))

    inputs = observed.inputs.at(observed.series, observed.times)
    draws = parameter_draws(problem.priors, _DRAWS) if problem.absorbers or _has_varying_noise(problem) else {}
    if problem.absorbers:
        has_ended = (
            np.asarray(_has_ended(problem, draws, observed.times, states, inputs)) & is_exact.all(0, keepdims=True).T
        )
        if has_ended.any():
            row, absorber = np.argwhere(has_ended)[0]
            raise ValueError(
                f"states is on or beyond {problem.absorbers[absorber].name}, where paths end, with "
                f"{observed.describe_state(row)}: keep the rows before."
            )
    if _has_varying_noise(problem):
        _check_steps(series, observed, draws)


def _has_varying_noise(problem: FullProblem) -> bool:
    return problem.noise is not None and problem.noise.amplitude.reads("x")


def _check_steps(series: ObservedSeries, observed: Observations, draws: Params) -> None:
    """Raises if a component is where its noise is undefined, or steps to or across a level that paths cannot pass.

    Such a level is one at which the component's noise vanishes, as a price's does at 0. It is looked for at 0, and
    wherever the noise changes its sign within a step.
    """
    problem = series.problem
    states = np.asarray(series.values).T
    for component, name in enumerate(problem.layout.names):
        rows = np.flatnonzero(~np.asarray(series.is_hidden[component]))
        is_a_step = np.diff(observed.series[rows]) == 0
        before, after = rows[:-1][is_a_step], rows[1:][is_a_step]
        if not len(before):
            continue
        changes = (states[after] - states[before]) * (np.arange(states.shape[1]) == component)
        inputs = observed.inputs.at(observed.series[before], observed.times[before])
        steps = _Steps((observed.times[before] + observed.times[after]) / 2, states[before], changes, inputs)

        is_undefined, is_suspect = jax.device_get(_screened(problem, draws, steps))
        if is_undefined.any():
            step, end = np.argwhere(is_undefined)[0]
            place = observed.describe_state((before, after)[end][step])
            raise ValueError(f"states has {place}, where the diffusion of {name} is not a number. {_MEND}")
        suspects = np.flatnonzero(is_suspect)[:_MOST_SUSPECTS]
        if not len(suspects):
            continue
        suspected = jax.tree.map(lambda array, suspects=suspects: array[suspects], steps)
        is_barred = np.asarray(_is_barred(problem, series.jumps, draws, suspected))
        if is_barred.any():
            step = suspects[is_barred.argmax()]
            raise ValueError(
                f"states goes from {observed.describe_state(before[step])} to {observed.describe_state(after[step])}. "
                f"The model cannot, since the noise of {name} vanishes on the way, and neither the drift nor a jump "
                f"carries a path past that level. {_MEND}"
            )


@jit
def _has_ended(
    problem: FullProblem, draws: Params, times: Array, states: Array, inputs: Params
) -> Bool[jax.Array, "row absorber"]:
    """Returns whether each state is on or beyond each absorber, under every draw of the parameters."""

    def at_a_row(t: Array, x: Array, row_inputs: Params) -> jax.Array:
        def under(params: Params) -> jax.Array:
            absorbers = supplied(problem.absorbers, {**params, **row_inputs})
            return jnp.stack([absorber.excess(Point(t, x)) >= 0 for absorber in absorbers])

        return jax.vmap(under)(draws).all(0)

    return jax.vmap(at_a_row)(times, states, inputs)


def _noise_along(problem: FullProblem, step: _Steps, share: Array | float) -> Float[Array, " motion"]:
    """Returns the examined component's row of `σ`, after this share of one step."""
    matrix = diffusion_matrix(problem, Point(step.t, step.start + share * step.change))
    return jnp.where(step.change[:, None] != 0, matrix, 0).sum(0)


def _share_at_zero(step: _Steps) -> jax.Array:
    """Returns the share of one step after which the examined component is 0."""
    return -jnp.where(step.change != 0, step.start, 0).sum() / step.change.sum()


@jit
def _screened(
    problem: FullProblem, draws: Params, steps: _Steps
) -> tuple[Bool[jax.Array, "step end"], Bool[jax.Array, " step"]]:
    """Returns whether the noise is NaN at each end of each step, and whether it may vanish within the step."""

    def of_one_step(params: Params, step: _Steps) -> tuple[jax.Array, jax.Array]:
        given = supplied(problem, {**params, **step.inputs})
        first, last = _noise_along(given, step, 0.0), _noise_along(given, step, 1.0)
        zero = _share_at_zero(step)
        vanishes_at_zero = (zero >= 0) & (zero <= 1) & _is_negligible(_noise_along(given, step, zero), first, last)
        may_vanish = vanishes_at_zero | (first @ last <= 0)
        return jnp.stack([jnp.isnan(first).any(), jnp.isnan(last).any()]), may_vanish & jnp.any(step.change)

    is_undefined, is_suspect = jax.lax.map(lambda params: jax.vmap(of_one_step, (None, 0))(params, steps), draws)
    return is_undefined.all(0), is_suspect.all(0)


def _is_negligible(value: Array, first: Array, last: Array) -> jax.Array:
    return jnp.abs(value).sum() <= _NEGLIGIBLE * (jnp.abs(first) + jnp.abs(last)).sum()


@jit
def _is_barred(
    problem: FullProblem, jumps: tuple[JumpSource, ...], draws: Params, steps: _Steps
) -> Bool[jax.Array, " step"]:
    """Returns whether each step ends on or beyond a level that no path reaches, under every draw of the parameters."""

    def of_one_step(params: Params, step: _Steps) -> jax.Array:
        given, sources = supplied((problem, jumps), {**params, **step.inputs})
        first, last = _noise_along(given, step, 0.0), _noise_along(given, step, 1.0)

        def halved(_: int, ends: jax.Array) -> jax.Array:
            middle = ends.mean()
            return ends.at[jnp.where(_noise_along(given, step, middle) @ first > 0, 0, 1)].set(middle)

        root = jax.lax.fori_loop(0, _BISECTIONS, halved, jnp.array([0.0, 1.0]))[1]
        level = jnp.where(first @ last <= 0, root, _share_at_zero(step))  # as a share of the step
        vanishes = _is_negligible(_noise_along(given, step, level), first, last) & first.any()

        def progress(displacement: Array) -> jax.Array:
            """Returns the examined component of a displacement, as a share of the step."""
            return jnp.where(step.change != 0, displacement, 0).sum(-1) / step.change.sum()

        drift_at_start, drift = (
            progress(given.drift(Point(step.t, step.start + at * step.change))) for at in (0, level)
        )
        is_carried = drift > _NEGLIGIBLE * jnp.abs(drift_at_start)
        # A jump may set out from anywhere before the level, and one of a fixed size then passes it.
        for source in sources:
            for share in (0, (1 - 1e-6) * level):
                sizes = source.size_table(Point(step.t, step.start + share * step.change))[..., 1:]
                is_carried |= (share + progress(sizes) > level + _NEGLIGIBLE).any()

        # A step that ends exactly on the level is possible if the noise vanishes as slowly as a root does.
        near, nearer = (jnp.abs(_noise_along(given, step, level * (1 - gap))).sum() for gap in (1e-3, 1e-6))
        is_out_of_reach = jnp.log(near / nearer) > _LEAST_POWER * np.log(1e3)
        return vanishes & ~is_carried & ((level < 1 - _NEGLIGIBLE) | is_out_of_reach)

    return jax.vmap(jax.vmap(of_one_step, (None, 0)), (0, None))(draws, steps).all(0)
