"""The transitions form of a flow that descends an energy, whose minimum is the Bellman target.

The flow moves standardised particles `z`, and takes their mean and their scale from the target. With the gaps
`gⱼ = zⱼ₊₁ - zⱼ`, the energy is a potential less an entropy:

    E(z) = ½ Σₖ zₖ² - Σⱼ cⱼ log gⱼ,        ∂E/∂zₖ = zₖ + cₖ / gₖ - cₖ₋₁ / gₖ₋₁.

It is strictly convex. The weights `c` are chosen so that its gradient vanishes at the target: they are the target's own
Stein kernel.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, chunk_rows, divide, middle_levels, namespace
from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.threads import in_threads
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator
from sdeprob.solvers.flows.flow import cell_means
from sdeprob.solvers.flows.history import HistoryRecorder

_NODES_AT_ONCE = 4  # a fixed number, so that finer meshes compile nothing
_ACCELERATED_NODES_AT_ONCE = 256
_LEAST_GAP = 1e-5  # in standard deviations, over the number of particles; the entropy needs distinct particles
_ARRIVED = 3e-4  # the mean distance from the target, in standard deviations, within which a node takes no more steps
_MOST_STEPS = 24  # towards one target
_AT_AN_ATOM = 2e-3  # the distance from an atom of the target, in standard deviations, within which a particle joins it


class TargetEnergy(NamedTuple):
    """The energy `E` at each node.

    Attributes:
        minimum: The particles at which it is least, which are the standardised target.
        pressure: `c / g` at that minimum: the force with which each gap pushes its two particles apart.
    """

    minimum: Float[Array, "*node particle"]
    pressure: Float[Array, "*node gap"]

    @classmethod
    def around(cls, targets: Float[np.ndarray, "node particle"]) -> "TargetEnergy":
        """Returns the energy that is least at these sorted particles, once they are standardised."""
        minimum = standardised(targets)
        # The gradient vanishes if each pressure is minus the sum of the particles below its gap. That equals the sum of
        # those above it, and the sum over the nearer tail has the smaller rounding error.
        from_below = -np.cumsum(minimum, -1)[:, :-1]
        from_above = np.cumsum(minimum[:, ::-1], -1)[:, -2::-1]
        return cls(minimum, np.where(minimum[:, 1:] < 0, from_below, from_above))

    @property
    def entropy_weight(self) -> Float[Array, "*node gap"]:
        """The weights `c`."""
        return self.pressure * (self.minimum[..., 1:] - self.minimum[..., :-1])

    def at(self, z: Float[Array, "*node particle"]) -> Float[Array, " *node"]:
        """Returns `E(z)`."""
        log_gaps = namespace(z).log(z[..., 1:] - z[..., :-1])
        return (z**2).sum(-1) / 2 - (self.entropy_weight * log_gaps).sum(-1)


# `step(z, energy)` takes standardised particles `[node, particle]`, and returns them moved down the energy.
# The docstring of `flow.py` has its contract.
DescentStep: TypeAlias = Callable[[np.ndarray, TargetEnergy], Array]


class DescendingPopulation:
    """The `ParticlePopulation` of a flow whose `step` descends the energy.

    Args:
        particles: The first particles at each node.
        records_energy: Whether the diagnostics show the energy before and after each move.
    """

    def __init__(
        self,
        step: DescentStep,
        particles: Float[np.ndarray, "node particle"],
        recorder: HistoryRecorder,
        *,
        records_energy: bool = False,
    ):
        self._step = step
        self._recorder = recorder
        self._records_energy = records_energy
        self._count = particles.shape[-1]
        self._particles = particles
        self._z = standardised(particles)
        self.residual = 0.0

    def sweep(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Takes one step towards the backed-up law, and returns the particles.

        One step is enough, since the next sweep changes the target, and sweeps go on until the particles settle.
        """
        targets = cell_means(operator(self._particles), self._count)
        self._move_towards(targets, most_steps=1)
        return self._particles

    def step_back(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Steps until the particles reach the backed-up law, and returns them. Any miss adds to the `residual`."""
        targets = cell_means(operator(self._particles), self._count)
        self._move_towards(targets, _MOST_STEPS)
        self.residual += self._recorder.distance(self._particles, targets)
        return self._particles

    def read(self, returns: Float[np.ndarray, "state path"]) -> Float[np.ndarray, "state particle"]:
        """Returns particles that have descended from a Gaussian to each row's law. The `residual` covers their miss."""
        targets = cell_means(returns, self._count)
        gaussian = standardised(np.zeros_like(targets))
        z = self._descended(gaussian, TargetEnergy.around(targets), _MOST_STEPS)
        particles = _on_the_scale_of(targets, z)

        misses = np.abs(particles - targets).mean(-1)
        spreads = np.abs(targets - np.median(targets, axis=-1, keepdims=True)).mean(-1)
        # The misses of steps in time add up, since each feeds the next. A reading feeds nothing, so the worst counts.
        self.residual = max(self.residual, divide(misses, spreads).max())
        return particles

    def _move_towards(self, targets: Float[np.ndarray, "node particle"], most_steps: int) -> None:
        """Moves the population's own particles towards the targets, and records the move."""
        energy = TargetEnergy.around(targets)
        before = self._z
        self._z = self._descended(before, energy, most_steps)
        self._particles = _on_the_scale_of(targets, self._z)
        energies = np.column_stack([energy.at(before), energy.at(self._z)]) if self._records_energy else None
        self._recorder.add(self._particles, energies)

    def _descended(
        self, start: Float[np.ndarray, "node particle"], energy: TargetEnergy, most_steps: int
    ) -> Float[np.ndarray, "node particle"]:
        """Returns the particles after up to so many steps. A node stops once it has arrived at the minimum."""
        z = start.copy()
        chunk_size = _ACCELERATED_NODES_AT_ONCE if is_accelerated() else _NODES_AT_ONCE

        def step_at(nodes: np.ndarray) -> np.ndarray:
            return np.asarray(self._step(z[nodes], TargetEnergy(energy.minimum[nodes], energy.pressure[nodes])))

        moving = np.arange(len(z))
        for _ in range(most_steps):
            # The last node is repeated to fill the last chunk, so that a compiled step sees only one shape.
            chunks = moving[chunk_rows(len(moving), chunk_size)]
            moved = list(in_threads(step_at, list(chunks), are_brief=True))
            z[chunks.ravel()] = np.concatenate(moved)
            moving = np.flatnonzero(np.abs(z - energy.minimum).mean(-1) > _ARRIVED)
            if not len(moving):
                break
        return z


def standardised(particles: Float[np.ndarray, "node particle"]) -> Float[np.ndarray, "node particle"]:
    """Returns each row of sorted particles with the mean 0, a variance near 1, and no two equal.

    A row whose particles are all equal becomes a standard Gaussian.
    """
    count = particles.shape[-1]
    # Measured from the first particle, equal particles have a deviation of exactly 0.
    deviation = (particles - particles[:, :1]).std(-1, keepdims=True)
    gaussian_gaps = np.diff(ndtri(middle_levels(count)))
    gaps = np.maximum(divide(np.diff(particles), deviation, gaussian_gaps), _LEAST_GAP / count)
    places = np.column_stack([np.zeros(len(gaps)), np.cumsum(gaps, -1)])
    return places - places.mean(-1, keepdims=True)


def _on_the_scale_of(
    targets: Float[np.ndarray, "node particle"], z: Float[np.ndarray, "node particle"]
) -> Float[np.ndarray, "node particle"]:
    """Returns the standardised particles `z` as sorted returns, with the mean and the deviation of the targets.

    The entropy keeps particles apart, so those that have come close to an atom of the target are put exactly on it.
    """
    # Measured from the lowest, equal targets have a deviation of exactly 0, so a certain return stays exact.
    lowest = targets[:, :1]
    offsets = targets - lowest
    deviation = offsets.std(-1, keepdims=True)
    particles = lowest + (offsets.mean(-1, keepdims=True) + deviation * z)

    is_tied = np.diff(targets) == 0
    is_in_an_atom = np.pad(is_tied, ((0, 0), (1, 0))) | np.pad(is_tied, ((0, 0), (0, 1)))
    is_close = np.abs(particles - targets) <= _AT_AN_ATOM * deviation
    return np.sort(np.where(is_in_an_atom & is_close, targets, particles))
