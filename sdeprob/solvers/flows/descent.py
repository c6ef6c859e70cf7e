"""Flows down an energy whose minimum point is a Bellman target.

For standardised particles `z`, with gaps `g`, the energy is `½ Σ z² - Σ c log g`: a potential, and an entropy
at the temperature `2c`. The target sets `c`, as its own Stein kernel, which makes it the one minimum.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, chunk_rows, divide, middle_levels, namespace
from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.threads import in_threads
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator
from sdeprob.solvers.flows.history import Recorder

# at a time; one size, so that finer meshes compile nothing
_ROWS = 4
_ACCELERATED_ROWS = 256
_LEAST_GAP = 1e-5  # over the number of particles; the entropy needs distinct ones
_ARRIVED = 3e-4
_MOST_STEPS = 24
_AT_AN_ATOM = 2e-3


class Energy(NamedTuple):
    minimum: Array  # `[row, particle]`
    pressure: Array  # `[row, gap]`: `c / g` at the minimum point

    @classmethod
    def around(cls, targets: np.ndarray) -> "Energy":
        minimum = standardised(targets)
        below = -np.cumsum(minimum, -1)[:, :-1]
        above = np.cumsum(minimum[:, ::-1], -1)[:, -2::-1]
        return cls(minimum, np.where(minimum[:, 1:] < 0, below, above))

    @property
    def entropy_weight(self) -> Array:
        """`c`."""
        return self.pressure * (self.minimum[..., 1:] - self.minimum[..., :-1])

    def energy(self, z: Array) -> Array:
        logs = namespace(z).log(z[..., 1:] - z[..., :-1])
        return (z**2).sum(-1) / 2 - (self.entropy_weight * logs).sum(-1)


# Moves standardised particles, a row for each state.
DescentStep = Callable[[Array, Energy], Array]


def standardised(particles: np.ndarray) -> np.ndarray:
    """With mean 0 and variance near 1, and distinct. Equal particles become a Gaussian."""
    count = particles.shape[-1]
    deviation = (particles - particles[:, :1]).std(-1, keepdims=True)
    gaps = divide(np.diff(particles), deviation, np.diff(ndtri(middle_levels(count))))
    places = np.cumsum(np.maximum(gaps, _LEAST_GAP / count), -1)
    places = np.c_[np.zeros(len(places)), places]
    return places - places.mean(-1, keepdims=True)


class Descent:
    """The `Population` of a step that descends the energy."""

    def __init__(self, step: DescentStep, particles: np.ndarray, recorder: Recorder, *, records_energy: bool = False):
        self._step = step
        self._records_energy = records_energy
        self._recorder = recorder
        self._particles = particles
        self._z = standardised(particles)
        self.residual = 0.0

    def sweep(self, operator: TransitionOperator) -> np.ndarray:
        self._advance(operator(self._particles), steps=1)
        return self._particles

    def step_back(self, operator: TransitionOperator) -> np.ndarray:
        targets = self._advance(operator(self._particles), _MOST_STEPS)
        self.residual += self._recorder.distance(self._particles, targets)
        return self._particles

    def read(self, returns: np.ndarray) -> np.ndarray:
        targets = cell_means(returns, self._z.shape[-1])
        energy = Energy.around(targets)
        particles = _placed(self._moved(standardised(0 * targets), energy, _MOST_STEPS), targets)
        spread = abs(targets - np.median(targets, axis=-1, keepdims=True)).mean(-1)
        self.residual = max(self.residual, divide(abs(particles - targets).mean(-1), spread).max())
        return particles

    def _advance(self, returns: np.ndarray, steps: int) -> np.ndarray:
        targets = cell_means(returns, self._z.shape[-1])
        energy = Energy.around(targets)
        before = self._z
        self._z = self._moved(before, energy, steps)
        self._particles = _placed(self._z, targets)
        energies = np.c_[energy.energy(before), energy.energy(self._z)] if self._records_energy else None
        self._recorder.add(self._particles, energies)
        return targets

    def _moved(self, z: np.ndarray, energy: Energy, steps: int) -> np.ndarray:
        z, rows, size = z.copy(), np.arange(len(z)), _ACCELERATED_ROWS if is_accelerated() else _ROWS

        def move(chunk: np.ndarray) -> np.ndarray:
            return np.asarray(self._step(z[chunk], Energy(*(array[chunk] for array in energy))))

        for _ in range(steps):
            chunks = rows[chunk_rows(len(rows), size)]
            z[chunks.ravel()] = np.concatenate(list(in_threads(move, list(chunks), are_brief=True)))
            rows = np.flatnonzero(abs(z - energy.minimum).mean(-1) > _ARRIVED)
            if not len(rows):
                break
        return z


def _placed(z: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """On the targets' scale. The entropy keeps particles apart, so those that have reached an atom are put on it."""
    relative = targets - targets[:, :1]
    deviation = relative.std(-1, keepdims=True)
    particles = targets[:, :1] + (relative.mean(-1, keepdims=True) + deviation * z)
    is_tied = np.diff(targets) == 0
    is_atom = np.pad(is_tied, ((0, 0), (1, 0))) | np.pad(is_tied, ((0, 0), (0, 1)))
    return np.sort(np.where(is_atom & (abs(particles - targets) <= _AT_AN_ATOM * deviation), targets, particles))


def padded(values: Array, before: int, after: int) -> Array:
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)])


# MERGED:
# A law as sorted particles of equal mass, one row for each state, and what moves them.


_ROUNDING = 1e-13


class Population(Protocol):
    """Holds the particles at all points of a basis. `residual` is its largest miss of a target."""

    residual: float

    def sweep(self, operator: TransitionOperator) -> np.ndarray:
        """One step towards the operator's fixed point."""

    def step_back(self, operator: TransitionOperator) -> np.ndarray:
        """Move to the backed-up law, one transition earlier in time."""

    def read(self, returns: np.ndarray) -> np.ndarray:
        """The particles at other states, from draws of their backed-up law."""


def cell_means(draws: np.ndarray, count: int) -> np.ndarray:
    """The `count` particles nearest in W₂ to each row. Those that differ only by rounding are made equal."""
    means = np.sort(draws, axis=-1).reshape(len(draws), count, -1).mean(-1)
    is_new = np.diff(means, prepend=-np.inf) > _ROUNDING * abs(means)
    return np.take_along_axis(means, np.maximum.accumulate(is_new * np.arange(count), axis=-1), -1)
