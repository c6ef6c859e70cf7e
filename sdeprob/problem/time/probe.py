"""Reading what a problem's coefficients do in time, at any number of times."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob.problem import priors
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import MOST_CLOCK_STARTS, Clocks
from sdeprob.problem.time.dependence import dependence_of
from sdeprob.problem.tracing import Point, Traced

_CHUNK = 2048  # times in each compiled call; there is one size, so that a probe compiles once
_STATES = 4  # at which the coefficients are read
_STATES_WITH_PRIORS = 16  # if an uncertain parameter may move a feature, since each state has its own draw of it
_MOST_MARGINS = 64  # that are kept of one comparison of arrays, at each time
_IN_PLACE_OF_ZERO = 0.1  # for a component of a start, since a factor of the state would hide everything at 0
_STATE_SPREAD = 0.3  # the greatest share by which a component is moved from its start
_ROUNDINGS_IN_A_SIGNAL = 64  # machine epsilons of a signal's size that are put down to rounding

_Reading = tuple[jax.Array, jax.Array, jax.Array]  # the fields of `ProbeReadings` for one time, while they are traced


class ProbeReadings(NamedTuple):
    """What a probe reads at some times."""

    branches: Int[np.ndarray, " time"]  # a hash of every branch that is taken, which changes at each switch
    signals: Float[np.ndarray, "time signal"]  # the values that depend on time
    margins: Float[np.ndarray, "time margin"]  # as in `Readings`: a switch or a narrow pulse lies near a 0 of one


class Probe(eqx.Module):
    """The coefficients that may change in time, read at a few states and summed with random weights.

    It is all that the search for switches and pulses sees of a problem. The sums reduce the branches to one hash for
    each time, and each signal to one number, however large the state is.

    Attributes:
        states: The states at `t0`. Their clocks run with `velocity`, which is `None` if there are no clocks.
        priors: Those of the uncertain parameters, if any of them may move a switch or a pulse.
    """

    coefficients: list[Traced]
    t0: Array
    states: Float[Array, "state d"]
    velocity: np.ndarray | None
    priors: dict[str, Any]

    @classmethod
    def of(cls, problem: FullProblem, starts: Float[np.ndarray, "start d"], clocks: Clocks | None) -> "Probe":
        """Returns a probe near these starts. Constants that are traced are left out, with all that depends on them.

        A path draws its own uncertain parameters, so if one may move a switch or a pulse, each state gets a draw of
        them.
        """
        has_clocks = clocks is not None
        coefficients = [
            _without_traced_constants(coefficient)
            for coefficient in problem.continuous
            if coefficient.reads("t") or (has_clocks and coefficient.reads("x"))
        ]
        shaping = shaping_constants(coefficients, has_clocks=has_clocks)
        needs_priors = any(priors.is_open(constant) and constant.name in problem.priors for constant in shaping)
        count = _STATES_WITH_PRIORS if needs_priors else _STATES
        return cls(
            coefficients,
            problem.t0,
            _states_near(starts[:, : problem.layout.size], count, clocks),
            None if clocks is None else clocks.velocity,
            problem.priors if needs_priors else {},
        )

    def __call__(self, times: Float[np.ndarray, " time"]) -> ProbeReadings:
        """Returns the readings at these times, of which there must be at least one."""
        chunks = np.pad(times, (0, -len(times) % _CHUNK), "edge").reshape(-1, _CHUNK)
        readings = [_read(self, chunk) for chunk in chunks]
        return ProbeReadings(*(np.concatenate(field)[: len(times)] for field in zip(*readings, strict=True)))

    @property
    def time_rounding(self) -> float:
        """The relative rounding of the time that the coefficients are given."""
        dtype: np.dtype[Any] = self.coefficients[0].type_of("t").dtype if self.coefficients else np.dtype(float)
        return float(np.finfo(dtype).eps)

    @property
    def signal_rounding(self) -> float:
        """The relative error that rounding may leave in a signal, in the coarsest dtype that a coefficient uses."""
        uses_float32 = any(dependence_of(coefficient).uses_float32 for coefficient in self.coefficients)
        return _ROUNDINGS_IN_A_SIGNAL * float(np.finfo(np.dtype("float32" if uses_float32 else "float64")).eps)


def shaping_constants(coefficients: Iterable[Traced], *, has_clocks: bool = False) -> list[Any]:
    """Returns the constants of these coefficients that may move a switch or a pulse."""
    constants = []
    for coefficient in coefficients:
        if coefficient.reads("t") or has_clocks:
            places = dependence_of(coefficient, has_clocks=has_clocks).shaping
            constants += [coefficient.constants[place] for place in places]
    return constants


def _without_traced_constants(coefficient: Traced) -> Traced:
    """Puts `None` for each constant that has no value yet, which `dependence_of` then takes as unknown."""
    constants = [None if is_traced(constant) else constant for constant in coefficient.constants]
    return dataclasses.replace(coefficient, constants=constants)


def _states_near(
    starts: Float[np.ndarray, "start d"], count: int, clocks: Clocks | None
) -> Float[np.ndarray, "state d"]:
    """Returns so many states near the starts, or more if the clocks have more settings. Clocks are not moved.

    Each other component is scaled by a factor of its own, so that the states differ even if there is only one start.
    The starts are picked evenly, with repeats if there are too few. Of more than `MOST_CLOCK_STARTS` settings some are
    left out, which `find_timeline` warns of if it matters.
    """
    if clocks is not None:
        starts = clocks.among(starts)
        # Each setting needs a state. Going straight to the limit gives every such probe one shape to compile.
        if len(starts) > count:
            count = MOST_CLOCK_STARTS
    picked = starts[np.linspace(0, len(starts) - 1, count).round().astype(int)]
    nonzero = picked + np.where(picked == 0, _IN_PLACE_OF_ZERO, 0.0)
    factors = 1 + _STATE_SPREAD * np.sin(np.arange(picked.size))
    moved = nonzero * factors.reshape(picked.shape)
    return moved if clocks is None else np.where(clocks.is_clock, picked, moved)


class _RandomWeights:
    """Sums arrays with random weights, so that changes in different entries are unlikely to cancel.

    The weights are drawn while a function is traced, so they are constants of its compiled code.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def positive(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns weights near 1."""
        return self._rng.uniform(0.5, 1.5, shape)

    def sum(self, values: jax.Array) -> jax.Array:
        """Returns a weighted sum of the values that are finite."""
        finite = jnp.nan_to_num(jnp.real(values).astype(float), posinf=0, neginf=0)
        return (finite * self.positive(finite.shape)).sum()

    def hash(self, whole_numbers: jax.Array) -> jax.Array:
        """Returns a hash of the numbers. Its weights are odd, so no overflow can hide a change in one of them."""
        odd_weights = self._rng.integers(2**31, size=whole_numbers.shape, dtype=np.int32) | 1
        return (whole_numbers.astype(np.int32) * odd_weights).sum()


@jit
def _read(probe: Probe, times: Float[jax.Array, " time"]) -> _Reading:
    """Returns a `_Reading`. Branches and signals are summed over the states, and margins are the first state's."""
    weights = _RandomWeights()
    state_count = len(probe.states)
    params = {}
    if probe.priors:
        # Each state has a fixed key of two words, so its parameters are the same at all times and in every call.
        key_data = np.arange(2 * state_count, dtype=np.uint32).reshape(-1, 2)
        params = jax.vmap(lambda key_data: priors.drawn(probe.priors, key_data))(key_data)

    def at_time(t: jax.Array) -> _Reading:
        in_each_state = jax.vmap(lambda x, params: _read_in_one_state(probe, weights, t, x, params))
        branches, signals, margins = in_each_state(probe.states, params)
        return weights.hash(branches), weights.positive((state_count,)) @ signals, margins[0]

    return jax.vmap(at_time)(times)


def _read_in_one_state(
    probe: Probe, weights: _RandomWeights, t: jax.Array, start: jax.Array, params: dict[str, Array]
) -> _Reading:
    """Reads every coefficient at the time `t`, for a path from this start with these uncertain parameters."""
    if probe.velocity is None:
        x = start
        clock_options = [False]
    else:
        x = start + probe.velocity * (t - probe.t0)
        clock_options = [False, True]  # the time is followed alone, and then with the clocks
    branches = jnp.zeros((), int)
    signals = []
    margins = [jnp.zeros(0)]
    for coefficient in priors.supplied(probe.coefficients, params):
        # Zeros will do for the running extremes, the key and the mark, since nothing that depends on them is read.
        tracked = jnp.zeros(coefficient.type_of("tracked").shape)
        no_extras = [None] * len(coefficient.extra_types)
        inputs = coefficient.inputs(Point(t, x, tracked=tracked), *no_extras)
        for has_clocks in clock_options:
            readings = dependence_of(coefficient, has_clocks=has_clocks).read(inputs)
            branches += sum(weights.hash(branch) for branch in readings.branches)
            signals += [weights.sum(signal) for signal in readings.signals]
            margins += map(_nearest_margins, readings.margins)
    return branches, jnp.array(signals, float), jnp.concatenate(margins)


def _nearest_margins(margins: jax.Array) -> jax.Array:
    """Returns the margins as a vector. Too many are dealt into groups, each of which gives the one nearest to 0."""
    if margins.size <= _MOST_MARGINS:
        return jnp.ravel(margins)
    padded = jnp.pad(jnp.ravel(margins).astype(float), (0, -margins.size % _MOST_MARGINS), constant_values=np.inf)
    groups = padded.reshape(-1, _MOST_MARGINS)
    return jnp.take_along_axis(groups, jnp.abs(groups).argmin(0, keepdims=True), 0)[0]
