"""Reading what a problem's coefficients do in time, at any number of times."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob.problem import priors
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import MOST_CLOCK_STARTS, Clocks
from sdeprob.problem.time.dependence import branch_taken, dependence_of, values_in
from sdeprob.problem.tracing import Point, Traced

_CHUNK = 2048  # one size, so that a probe compiles once
_STATES = 4
_PRIOR_DRAWS = 16
_MOST_MARGINS = 64  # of one comparison


class Samples(NamedTuple):
    """Each array has a row for each time."""

    branches: Array  # a hash of every branch that is taken
    signals: Array
    margins: Array  # the difference between the two sides of each comparison


class Probe(eqx.Module):
    """The coefficients that may change in time, read at a few states and summed with random weights."""

    coefficients: list[Traced]
    t0: Array
    states: Array
    velocity: Array | None
    priors: dict[str, Any]  # that may move a feature

    @classmethod
    def of(cls, problem: FullProblem, starts: np.ndarray, clocks: Clocks | None) -> "Probe":
        """Constants that are traced are left out, with all that depends on them."""
        found = [
            dataclasses.replace(one, constants=[None if is_traced(value) else value for value in one.constants])
            for one in problem.continuous
            if one.reads("t") or (clocks is not None and one.reads("x"))
        ]
        shaping = shaping_constants(found, has_clocks=clocks is not None)
        moving = {one.name for one in shaping if priors.is_open(one)} & problem.priors.keys()
        count = _PRIOR_DRAWS if moving else _STATES
        starts = starts[:, : problem.layout.size]
        if clocks is not None:
            starts = clocks.among(starts)
            count = count if len(starts) <= count else MOST_CLOCK_STARTS
        states = starts[np.linspace(0, len(starts) - 1, count).round().astype(int)]
        # A factor of the state would hide everything at 0.
        moved = (states + 0.1 * (states == 0)) * (1 + 0.3 * np.sin(np.arange(states.size))).reshape(states.shape)
        states = moved if clocks is None else np.where(clocks.is_clock, states, moved)
        return cls(found, problem.t0, states, clocks and clocks.velocity, problem.priors if moving else {})

    def __call__(self, times: np.ndarray) -> Samples:
        padded = np.pad(times, (0, -len(times) % _CHUNK), "edge").reshape(-1, _CHUNK)
        parts = [_read(self, chunk) for chunk in padded]
        return Samples(*(np.concatenate(column)[: len(times)] for column in zip(*parts, strict=True)))

    @property
    def time_rounding(self) -> float:
        """The relative rounding of the time that the coefficients are given."""
        slots = [one.program.jaxpr.invars[len(one.constants)] for one in self.coefficients]
        return float(np.finfo(slots[0].aval.dtype if slots else float).eps)

    @property
    def rounding(self) -> float:
        """The relative rounding of the coarsest type of number that the coefficients compute in."""
        jaxprs = [dependence_of(one).closed.jaxpr for one in self.coefficients]
        slots = [slot for jaxpr in jaxprs for equation in jaxpr.eqns for slot in equation.outvars]
        return float(np.finfo(np.float32 if any(slot.aval.dtype == np.float32 for slot in slots) else float).eps)


def shaping_constants(coefficients: Any, *, has_clocks: bool = False) -> list[Any]:
    """The constants of these coefficients that may move a switch or a pulse."""
    return [
        one.constants[index]
        for one in coefficients
        if one.reads("t") or has_clocks
        for index in dependence_of(one, has_clocks=has_clocks).shaping
    ]


@jit
def _read(probe: Probe, times: Array) -> Samples:
    rng = np.random.default_rng(0)

    def hashed(branches: Array) -> Array:
        return (branches.astype(np.int32) * (rng.integers(2**31, size=branches.shape, dtype=np.int32) | 1)).sum()

    def summed(values: Array) -> Array:
        finite = jnp.nan_to_num(jnp.real(values).astype(float), posinf=0, neginf=0)
        return (finite * rng.uniform(0.5, 1.5, finite.shape)).sum()

    def in_one_state(t: Array, x: Array, params: dict[str, Array]) -> Samples:
        x = x if probe.velocity is None else x + probe.velocity * (t - probe.t0)
        branches = jnp.zeros((), int)
        signals = []
        margins = [jnp.zeros(0)]
        for traced in priors.supplied(probe.coefficients, params):
            slots = traced.program.jaxpr.invars[len(traced.constants) + len(Point._fields) - 1 :]
            tracked, *extra = (jnp.zeros(slot.aval.shape, slot.aval.dtype) for slot in slots)
            for has_clocks in (False, True)[: 1 + (probe.velocity is not None)]:
                found = dependence_of(traced, has_clocks=has_clocks)
                read = values_in(found.closed, traced.inputs(Point(t, x, tracked=tracked), *extra))
                branches += sum(hashed(branch_taken(equation, read)) for equation in found.branching)
                signals += [summed(jnp.asarray(read(signal))) for signal in found.signals]
                margins += [
                    jnp.ravel(jnp.subtract(*map(read, equation.invars)))[:_MOST_MARGINS]
                    for equation in found.branching
                    if equation.primitive.name in ("lt", "le", "gt", "ge")
                ]
        return Samples(branches, jnp.array(signals, float), jnp.concatenate(margins))

    def at(t: Array) -> Samples:
        each = jax.vmap(in_one_state, (None, 0, 0))(t, probe.states, params)
        return Samples(hashed(each.branches), rng.uniform(0.5, 1.5, len(probe.states)) @ each.signals, each.margins[0])

    key_data = np.arange(2 * len(probe.states), dtype=np.uint32).reshape(-1, 2)
    params = jax.vmap(lambda key_data: priors.drawn(probe.priors, key_data))(key_data) if probe.priors else {}
    return jax.vmap(at)(times)
