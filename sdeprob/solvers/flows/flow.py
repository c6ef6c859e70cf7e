"""`Flow`, which is all that tells one particle flow from another, and what the steps of a flow are given.

**In generator form** the particles `z` hold the standardised return, `(G - mean) / deviation`. During one step the
other nodes are held fixed, and the law at each node follows that of the SDE

    dz = (source - κ z) ds + √D dW.

That is the Wasserstein gradient flow of a free energy. For particles with the masses `m` and the gaps `gⱼ = zⱼ₊₁ - zⱼ`,

    E(z) = Σₖ mₖ (κ zₖ² / 2 - sourceₖ zₖ) - Σⱼ cⱼ log gⱼ,        mₖ dzₖ/ds = -∂E/∂zₖ.

The second sum is the entropy, whose weights `c` are proportional to the temperature `D`. A flow supplies a
`GeneratorStep`, which follows this equation for a given time.

**In the transitions form** the particles have equal masses, and hold the return itself. A `TransitionOperator` turns
the particles at all nodes into draws of the backed-up law, which is the *Bellman target*. A flow supplies a
`ParticlePopulation`, which moves the particles to that target.

Most flows can use `partial(DescendingPopulation, step)` for that, and supply only `step(particles, sample)`. It is
given sorted particles `[node, particle]` and a `BackedUpSample`, and returns sorted particles with a lower value of
`sample.energy`, whose gradient is `sample.gradient`. The contract of that step is as follows.

- It is called on the host with NumPy arrays, for any number of nodes, and must keep no state.
- It is called once in each sweep towards a stationary law. For a step back in time, or to read a law at a start, it is
  called until the particles are within `descent._ARRIVED` of rest, and at most `descent._MOST_STEPS` times.
- So one call need not come to rest, but should remove at least a third of the distance to it. Any distance that is left
  at the end is reported as the error "flow".
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator, TransitionPlan
from sdeprob.solvers.flows.history import HistoryRecorder

TIMED_PARTICLES = 32  # the number of particles for which `Flow.step_seconds` holds

_LEAST_VARIANCE = 1e-6  # of `z` at rest; it keeps particles apart at a node that has no temperature
_TINY = 1e-15  # the least entropy weight and the least gap, which keep quotients and logarithms finite
_LEAST_GAP = 0.01  # to which `ordered` parts two particles, as a share of their gap in a standard Gaussian
_ROUNDING = 1e-13  # particles that differ by less than this share of their size count as equal


class GaussianCells(NamedTuple):
    """The cells of probability that the particles stand for in generator form. A particle is the mean of its cell.

    The levels between the cells have evenly spaced normal scores. The masses then resolve the tails, and the error
    falls as the square of the number of particles.

    Attributes:
        edges: The normal scores of the levels between the cells.
        masses: The probability of each cell.
        scores: The particles of a standard Gaussian.
        gap_masses: About the probability between each two particles. The entropy is `Σ gap_masses log(gaps)`, for which
            the particles of a Gaussian are exactly at rest.
    """

    edges: Float[np.ndarray, " gap"]
    masses: Float[np.ndarray, " particle"]
    scores: Float[np.ndarray, " particle"]
    gap_masses: Float[np.ndarray, " gap"]


@cache
def cells_of(count: int) -> GaussianCells:
    """Returns the cells of so many particles."""
    outer_edge = 1.2 + 0.4 * np.log2(count)  # the outer cells then hold about `1 / count²` each
    edges = np.linspace(-outer_edge, outer_edge, count - 1)
    masses = np.diff(ndtr(edges), prepend=0, append=1)
    density = np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
    scores = -np.diff(density, prepend=0, append=0) / masses  # since `∫ z φ(z) dz = -φ`
    return GaussianCells(edges, masses, scores, density * np.diff(scores))


class FlowCoefficients(NamedTuple):
    """The coefficients of `dz = (source - κ z) ds + √D dW` at each node, which are fixed during one step.

    Attributes:
        source: The drift that comes from the motion of the state.
        rate: `κ`, at which the particles are drawn to 0.
        temperature: `D`, between each two particles.
    """

    source: Float[Array, "node particle"]
    rate: Float[Array, "node 1"]
    temperature: Float[Array, "node gap"]

    def entropy_weight(self, cells: GaussianCells) -> Float[Array, "node gap"]:
        """Returns the weights `c` of the free energy: half the temperature, times the probability in each gap."""
        return cells.gap_masses * (self.temperature / 2 + _LEAST_VARIANCE * self.rate) + _TINY

    def energy(self, z: Float[Array, "node particle"], cells: GaussianCells) -> Float[Array, " node"]:
        """Returns the free energy `E(z)` at each node."""
        potential = ((self.rate * z / 2 - self.source) * z) @ cells.masses
        xp = namespace(z)
        log_gaps = xp.log(xp.diff(z).clip(_TINY))
        return potential - (self.entropy_weight(cells) * log_gaps).sum(-1)


# `step(z, coefficients, cells, length)` takes increasing particles `[node, particle]`, and returns them after about the
# time `length`. It must be stable at any length, and come to rest near the minimum of `E`. Where the equation is stiff
# it may cover less time, and it may let particles cross. It gets NumPy arrays on a CPU,
# and otherwise traced ones, through which it must be differentiable in reverse.
GeneratorStep: TypeAlias = Callable[[Array, FlowCoefficients, GaussianCells, Array], Array]


class ParticlePopulation(Protocol):
    """The sorted particles at all nodes in the transitions form. It gives each iteration to its `HistoryRecorder`."""

    @property
    def residual(self) -> float:
        """The error that it has made so far by stopping short of its targets, as a share of the return's spread."""

    def sweep(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Moves the particles towards the operator's fixed point, and returns them. It is called until they settle."""

    def step_back(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Moves the particles all the way to the backed-up law, one transition earlier in time, and returns them."""

    def read(self, returns: Float[np.ndarray, "state path"]) -> Float[np.ndarray, "state particle"]:
        """Returns the particles at other states than the nodes, from draws of the backed-up law at each."""


class Flow(NamedTuple):
    """One flow's steps, with their costs and the numbers of them that it needs.

    `population` and `transitions` are for the transitions form, and the rest for the generator form.

    The numbers are empirical. For a new flow start from those of `JKO`, and scale `step_seconds` and
    `transitions.seconds` by the time of its steps over the time of `JKO`'s. Wrong times do not bias a result: they only
    make a solve overrun its budget, or stop refining too soon.

    Too few `stationary_steps` show as `diagnostics.changes` that are still falling at the end, and as an error from
    `steps`, which costs a further run. No run raises `sweeps`. With too few, the shape lags behind its equation, so a
    problem with a horizon needs more `steps` than `JKO` does. A step that covers less time than it is asked to needs
    more of both: `SVGD` has twice as many as `JKO`.

    Attributes:
        step: Moves the particles at each node for a time.
        step_seconds: The nominal time of that step for each particle, when a node has `TIMED_PARTICLES`. Like all
            costs, it serves only to choose sizes within a budget.
        stationary_steps: The number of steps towards a stationary law that is tried first.
        sweeps: The number of steps that solve one implicit step in time well enough.
        population: Returns a new population, from the first particles `[node, particle]` and a recorder.
        transitions: The simulated transitions that this population needs. Only its `seconds`, the nominal time to move
            one particle through one sweep, has no default.
        lowers_energy: Whether `step` never raises the free energy, which the diagnostics then show.
        cost_exponent: The work of `step` grows as the number of particles to this power.
    """

    step: GeneratorStep
    step_seconds: float
    stationary_steps: int
    sweeps: int
    population: Callable[[np.ndarray, HistoryRecorder], ParticlePopulation]
    transitions: TransitionPlan
    lowers_energy: bool = False
    cost_exponent: float = 1.0


def padded(values: Array, before: int, after: int) -> Array:
    """Returns the values with so many zeros before and after them, along the last axis.

    From values on the gaps, `padded(values, 1, 0)` gives the one below each particle, and `padded(values, 0, 1)` the
    one above it.
    """
    return namespace(values).pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)])


def ordered(z: Float[Array, "node particle"], cells: GaussianCells) -> Float[Array, "node particle"]:
    """Returns increasing particles with the same mean, by opening each gap that is negative or nearly closed.

    The steps need it, since they divide by the gaps and the entropy takes their logarithms.
    """
    count = len(cells.scores)
    xp = namespace(z)
    shortfalls = xp.maximum(_LEAST_GAP * np.diff(cells.scores) - xp.diff(z), 0)
    # Opening a gap raises all particles above it, and then lowers all alike to restore the mean.
    is_above_gap = np.triu(np.ones((count - 1, count)), 1)
    shifts = is_above_gap - (is_above_gap @ cells.masses)[:, None]
    return z + shortfalls @ shifts


def mean_positive_part(middle: Array, half_width: Array) -> jax.Array:
    """Returns `E max(middle + U, 0)`, for `U` uniform within `half_width` of 0."""
    straddling = jnp.clip(middle + half_width, 0, 2 * half_width) ** 2 / (4 * half_width)
    return straddling + jnp.maximum(middle - half_width, 0)


def cell_means(draws: Float[np.ndarray, "state draw"], count: int) -> Float[np.ndarray, "state particle"]:
    """Returns the `count` particles of equal mass that are nearest in W₂ to each row of draws.

    They are the means of `count` equal groups of the sorted draws. Those that differ only by rounding are made equal,
    so that an atom stays one.

    The number of draws must be a multiple of `count`.
    """
    means = np.sort(draws, axis=-1).reshape(len(draws), count, -1).mean(-1)
    return np.take_along_axis(means, first_of_equals(means), -1)


def first_of_equals(values: Float[np.ndarray, "row value"]) -> Int[np.ndarray, "row value"]:
    """Returns, for each of these sorted values, the index of the first one that differs from it only by rounding."""
    is_new_value = np.diff(values, prepend=-np.inf) > _ROUNDING * np.abs(values)
    return np.maximum.accumulate(is_new_value * np.arange(values.shape[-1]), axis=-1)
