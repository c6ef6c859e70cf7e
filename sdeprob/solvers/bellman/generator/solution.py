"""A solution in generator form. It gives the law and its errors at any state and time, and needs no model for that.

The field names of its classes are part of the format of a saved field.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide, is_traced, namespace, root
from sdeprob._runtime.devices import full_precision
from sdeprob._runtime.host_or_compiled import held_constant, in_batches
from sdeprob.solvers.bellman.generator.shape_equation import ShapeBasis
from sdeprob.solvers.bellman.generator.standardised import Readout, relative_distance

_STATES_AT_ONCE = 1024  # which bounds the memory of reading


class BasisValues(NamedTuple):
    """The functions of the moments' basis and those of the shape's basis, at some states."""

    for_moments: Float[Array, "state function"]
    for_shapes: Float[Array, "state shape_function"]


class GeneratorLevel(NamedTuple):
    """The outcome of one solve, as weights on the two bases.

    Attributes:
        times: Those at which it is held, between which it is linear. A stationary solution has one.
        moments: The weights of the mean and of the variance.
        shapes: The weights of the values that hold the law of the standardised return.
        readout: The map from those values to quantiles.
    """

    times: Float[Array, " time"]
    moments: Float[Array, "time 2 function"]
    shapes: Float[Array, "time shape_function value"]
    readout: Readout

    def quantiles(self, values: BasisValues, t: ArrayLike | None = None) -> Float[Array, "state level"]:
        """Returns the quantiles `V + s z` where the bases have these values, by default at the first time."""
        moments, shapes = self._weights_at(t)
        mean, variance = moments @ values.for_moments.T
        standardised = self.readout(values.for_shapes @ shapes)
        return mean[:, None] + root(variance)[:, None] * standardised

    def _weights_at(
        self, t: ArrayLike | None
    ) -> tuple[Float[Array, "2 function"], Float[Array, "shape_function value"]]:
        """Returns the weights of the moments and of the shape, interpolated linearly in time.

        In a file of format 2, the level with half the steps has `t₀, t₀, t₂, t₂, ...`, with equal weights at equal
        times. The search from the right passes over those empty steps. Outside the times it extrapolates the first or
        the last step, or takes that step's weights as they are if it is empty.
        """
        if t is None or len(self.times) == 1:
            return self.moments[0], self.shapes[0]
        xp = namespace(t)
        times, moments, shapes = map(xp.asarray, (self.times, self.moments, self.shapes))
        later = xp.clip(xp.searchsorted(times, t, "right"), 1, len(times) - 1)
        earlier = later - 1
        share = divide(t - times[earlier], times[later] - times[earlier], 1.0)
        return (1 - share) * moments[earlier] + share * moments[later], (1 - share) * shapes[earlier] + share * shapes[
            later
        ]


class GeneratorSolution(NamedTuple):
    """The four solves of one run, whose differences show its errors.

    Attributes:
        functions: The shape's basis, which holds that of the moments too.
        levels: The finest solve; one with half the particles or features; one with half the basis too; and one with
            half the steps. That last halves the first level's steps if the problem is stationary, and else the third's.
        factors: For each of the three halvings, the error over the change that it makes (Richardson's factor).
    """

    functions: ShapeBasis
    levels: list[GeneratorLevel]
    factors: Float[Array, " 3"]

    def read(
        self, states: Float[Array, "state d"], times: Float[Array, " state"] | None
    ) -> tuple[Float[Array, "state level"], Float[Array, "3 state"]]:
        """Returns the quantiles at each state and its time, and the errors from the particles, the basis and the steps.

        With no `times`, all states are read at the first time.
        """
        values = values_at(self.functions, states)
        with np.errstate(all="ignore"), full_precision():  # a solve that has diverged shows as an infinite error
            quantiles = [_quantiles_at_own_times(level, values, times) for level in self.levels]
            errors = self._errors(held_constant(quantiles))
        # Zeros stand in for quantiles that diverged, so that the result is still a law. Its error is infinite.
        return namespace(quantiles).nan_to_num(quantiles[0], posinf=0, neginf=0), errors

    def shape_errors(self, states: Float[np.ndarray, "state d"]) -> Float[np.ndarray, "3 state"]:
        """Returns the errors that `read` would give at the first time, if the mean and the variance had none."""
        values = values_at(self.functions, states)
        with np.errstate(all="ignore"):
            shapes = [level.readout(values.for_shapes @ level.shapes[0]) for level in self.levels]
            return np.asarray(self._errors(shapes))

    def _errors(self, quantiles: list[Float[Array, "state level"]]) -> Float[Array, "3 state"]:
        """Returns the error that each halving shows, from the quantiles of each level.

        Each change is between two levels that differ in one size alone, as `levels` lists them.
        """
        finest, half_particles, half_basis, half_steps = quantiles
        is_stationary = len(self.levels[0].times) == 1
        changes = [
            relative_distance(finest, half_particles),
            relative_distance(half_particles, half_basis),
            relative_distance(finest if is_stationary else half_basis, half_steps),
        ]
        return self.factors[:, None] * namespace(quantiles).stack(changes)


def _quantiles_at_own_times(
    level: GeneratorLevel, values: BasisValues, times: Float[Array, " state"] | None
) -> Float[Array, "state level"]:
    """Returns one level's quantiles at each state's own time, or with no `times` at the first time.

    It reads all states at each distinct time, so it suits few of those. Traced times must all be the same.
    """
    if times is None:
        return level.quantiles(values)
    if is_traced(times):
        return level.quantiles(values, times[0])
    distinct_times, time_of_state = np.unique(times, return_inverse=True)
    at_each_time = np.array([level.quantiles(values, t) for t in distinct_times])
    return at_each_time[time_of_state, np.arange(len(times))]


def values_at(functions: ShapeBasis, states: Float[Array, "state d"]) -> BasisValues:
    """Returns both bases at these states. Unless something is traced, the values are NumPy's, in float64."""
    with np.errstate(all="ignore"), full_precision():
        return in_batches(lambda rows: BasisValues(functions.basis(rows), functions(rows)), states, _STATES_AT_ONCE)
