"""Solving for the *shape*: the law of the standardised return, whose equation is in `operator.py`.

One *backup* moves the law at each node by the solver's own step, and carries that move back to the basis implicitly. A
stationary shape is the backup's fixed point. In time, a few backups solve each step of the backward differentiation
formula BDF2.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jaxtyping import Float, PyTree

from sdeprob._runtime.arrays import Array, ArrayLike, divide, namespace, root
from sdeprob._runtime.host_or_compiled import held_constant, host_or_compiled, recomputed, scan, solver_of
from sdeprob.solvers.bellman.generator.operator import ShapeRepresentation
from sdeprob.solvers.bellman.generator.shape_equation import ShapeEquation, StepCoefficients, just_inside_steps
from sdeprob.solvers.iteration import anderson, differentiable_fixed_point

_FASTEST_RATE = 16  # times `1 / step`: at such a rate the shape is at its local balance, and more only adds stiffness
_MOST_STEP_RATIO = 2.4  # of a step in time to the one before, up to which BDF2 is stable
_SWEEPS_FOR_JUMPS = 2  # times the usual, since a move takes the spread from jumps as it was before that move


class ShapeSolution(NamedTuple):
    """The weights of the shape on a `ShapeBasis`, and how they were reached.

    Attributes:
        weights: Those at each time. A stationary solution has one time.
        history: Those before each backup. If time matters, those at each time from the last back to the first.
        records: What the representation recorded of each backup, or of the last backup of each step in time.
    """

    weights: Float[Array, "time function value"]
    history: Float[Array, "iteration function value"]
    records: PyTree


@partial(host_or_compiled, static_argnames="steps")
def solve_shapes(
    equation: ShapeEquation, times: Float[Array, " time"] | None, representation: ShapeRepresentation, steps: int
) -> ShapeSolution:
    """Returns the shape at each of the times, or with none, the stationary shape after `steps` backups."""
    if times is None:
        return _stationary_shape(equation, representation, steps)
    return _shapes_in_time(equation, representation, times)


class _BackupStep(NamedTuple):
    """The time over which a backup moves the laws, and the coefficients that hold during it."""

    t: ArrayLike  # at which the generator is read
    length: Float[Array, ""]
    coefficients: StepCoefficients


def _backup(
    equation: ShapeEquation, representation: ShapeRepresentation, step: _BackupStep, target: Array | None
) -> Callable[[Array], tuple[Array, tuple[Array, PyTree]]]:
    """Returns the backup of the weights `c`. Its record is the weights that it was given, and the move's own record.

    With the step's length `h`, the damping `R` and the projection `A` of `transported`, the backup is

        c + (I - h (A - R))⁻¹ (move(c) - h R c).

    There `move(c)` is the change that the solver's own step makes, projected onto the basis. So the backup is implicit
    in the terms that link the nodes, which are stiff. Its fixed point solves `move(c) = h R c`: the inverse affects
    only whether and how fast that is reached. With a `target`, the move has the further drift `(target - c) / h`, and
    the fixed point is one implicit Euler step from the target.
    """
    length = step.length
    operator = equation.operator(step.t, step.coefficients)
    operator = operator.slowed(1 / (length * operator.rate[:, None] / _FASTEST_RATE).clip(1))
    move = representation.mover(operator, length)
    linear_part = equation.test @ operator.transported() - equation.damping
    identity = namespace(linear_part).eye(len(linear_part))
    implicit = solver_of(identity - length * linear_part)(identity)

    def backup(weights: Array) -> tuple[Array, tuple[Array, PyTree]]:
        drift = None if target is None else (target - weights) / length
        moved, record = move(weights, drift)
        change = implicit @ (moved - (length * equation.damping) @ weights)
        return weights + change, (weights, record)

    return backup


def _stationary_shape(equation: ShapeEquation, representation: ShapeRepresentation, steps: int) -> ShapeSolution:
    """Returns the fixed point of the backup, as far as so many accelerated backups find it."""
    mean, variance = equation.moments
    # The fixed point does not depend on the first weights, and a stationary generator does not depend on `t`.
    first = held_constant(equation.test @ representation.initial(mean, root(variance)))
    coefficients = StepCoefficients(*(array[0] for array in equation.coefficients))
    step = _BackupStep(0.0, representation.length / equation.rate, coefficients)
    backup = _backup(equation, representation, step, target=None)
    weights, (history, records) = differentiable_fixed_point(backup, first, steps)
    return ShapeSolution(equation.whitening @ weights[None], equation.whitening @ history, records)


class _Bdf2State(NamedTuple):
    """What the march back in time keeps from one step to the next."""

    weights: Float[Array, "function value"]
    weights_before: Float[Array, "function value"]  # from which the last step started
    last_length: Float[Array, ""]  # of that step, or 0 before the first


def _shapes_in_time(
    equation: ShapeEquation, representation: ShapeRepresentation, times: Float[Array, " time"]
) -> ShapeSolution:
    """Returns the shape at each time, by BDF2 back from a Gaussian at the last time.

    For `dc/dτ = f(c)`, a step of length `h` that is `ω` times as long as the one before solves

        c' = c + ω² / (1 + 2ω) (c - c_before) + h (1 + ω) / (1 + 2ω) f(c').

    That is an implicit Euler step, of the length `h (1 + ω) / (1 + 2ω)`, from the sum of the first two terms. So that
    sum is the `target` of `_backup`. The time `τ` runs backwards, and weights of 0 stand for a standard Gaussian.
    """
    xp = namespace(equation.test)
    sweeps = representation.sweeps * (_SWEEPS_FOR_JUMPS if equation.coefficients.shifts.shape[-1] else 1)

    def step_back(state: _Bdf2State, step: _BackupStep) -> tuple[_Bdf2State, tuple[Array, PyTree]]:
        # The ratio 0 gives implicit Euler, which takes the first step, and any that is too long for BDF2.
        is_stable = step.length < _MOST_STEP_RATIO * state.last_length
        ratio = xp.where(is_stable, divide(step.length, state.last_length), 0)
        target = state.weights + ratio**2 / (1 + 2 * ratio) * (state.weights - state.weights_before)
        implicit_step = step._replace(length=step.length * (1 + ratio) / (1 + 2 * ratio))
        backup = _backup(equation, representation, implicit_step, target)
        weights, (_, records) = anderson(backup, state.weights, sweeps)
        last_record = jax.tree.map(lambda array: array[-1], records)
        return _Bdf2State(weights, state.weights, step.length), (weights, last_record)

    # At the last time the variance is 0, and the return has no shape. A Gaussian stands in for it, and is soon
    # forgotten, since `κ` is large while the variance is small.
    gaussian = xp.zeros((len(equation.test), len(representation.readout.matrix)))
    steps = _BackupStep(just_inside_steps(times), xp.diff(times), equation.coefficients)
    final = _Bdf2State(gaussian, gaussian, 0 * times[0])
    _, (earlier, records) = scan(recomputed(step_back), final, steps, reverse=True)
    weights = equation.whitening @ xp.concatenate([earlier, gaussian[None]])
    return ShapeSolution(weights, weights[::-1], jax.tree.map(lambda array: array[::-1], records))
