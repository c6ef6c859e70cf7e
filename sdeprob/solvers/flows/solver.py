"""The arguments that the particle flows share."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, divide, middle_levels
from sdeprob.accuracy.sizes import Size, size
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.bellman.forms import BellmanSolver
from sdeprob.solvers.bellman.generator.operator import SHOWN
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis, Shapes
from sdeprob.solvers.bellman.generator.solution import Level, values_at
from sdeprob.solvers.bellman.nodes import Nodes
from sdeprob.solvers.bellman.transitions.operator import Transitioning
from sdeprob.solvers.flows.descent import Flow
from sdeprob.solvers.flows.generator import Particles, Step, cells_of
from sdeprob.solvers.flows.history import FlowHistory, Recorder
from sdeprob.solvers.flows.transitions import FlowEstimator, through_transitions

_FEWEST_EXPORTED = 128  # particles; with fewer, ArviZ gets draws from their law


class GeneratorStep(NamedTuple):
    """A flow's step in generator form."""

    step: Step
    seconds: float  # nominal, for each of 32 particles
    first_steps: int  # towards a stationary law
    has_energy: bool = False  # whether it never raises the free energy
    power: float = 1.0  # of the number of particles, as which its work grows


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ParticleSolver(BellmanSolver):
    particles: int | None = size(256, order=0.8, least=4, factor=1.0)
    steps: int | None = size(24, order=1.5, factor=0.5)
    nodes: int | None = size(20, order=2.5, least=8, factor=0.35)
    initial: Any = None

    _generator_step: ClassVar[GeneratorStep]
    _on_a_mesh = FlowEstimator  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(_initial_returns, "initial")

    @abc.abstractmethod
    def _flow(self, particles: np.ndarray, recorder: Recorder) -> Flow:
        """In the transitions form."""

    def _transition_size(self) -> Size:
        return Size("particles", 64, 0.8, 4, 1.0)

    def _on_transitions(self, setting: Transitioning, typical: QuantileFunction) -> tuple[Any, Any, Any]:
        return through_transitions(self, setting)

    def _generator_sizes(self) -> tuple[Size, Size]:
        return Size("particles", 32, 1.5, 4, 0.7), Size("steps", self._generator_step.first_steps, 2, 1, 0.7)

    def _representation(self) -> Particles:
        count = self.particles or 0
        first = self.initial and np.quantile(self.initial, np.cumsum(masses := cells_of(count).masses) - masses / 2)
        return Particles(first, self._generator_step.step, count, self._representation_sweeps)

    def _move_seconds(self, nodes: int, functions: int, motions: int) -> float:
        count = self.particles or 0
        step = self._generator_step
        return nodes * (
            32 * step.seconds * (count / 32) ** step.power + count * (motions + 3) * (2e-9 + 5e-11 * functions)
        )

    def _generator_diagnostics(
        self, problem: FullProblem, functions: ShapeBasis, nodes: Nodes, level: Level, shapes: Shapes
    ) -> FlowHistory:
        states, chosen = np.unique(nodes.states[:SHOWN], axis=0, return_index=True)
        (wide, values) = values_at(functions, states)
        particles = self._representation()
        history = shapes.history if problem.is_timed else np.r_[shapes.history, level.shapes]
        mean, variance = (level.moments[::-1] @ wide.T).swapaxes(0, 1)[..., None]
        z = np.sort(particles.cells.scores + values @ history / particles.units)
        snapshots = mean + np.sqrt(variance.clip(0)) * z
        spread = abs(snapshots[-1] - mean[-1]) @ particles.cells.masses
        changes = divide(abs(np.diff(snapshots, axis=0)) @ particles.cells.masses, spread).mean(-1)
        energies = shapes.records[:, chosen] if self._generator_step.has_energy else None
        return FlowHistory(states, snapshots[..., :: -(-particles.count // 256)], changes, energies)

    def _exported_particles(self, law: QuantileFunction) -> Array | None:
        count = self.particles or 0
        return law.quantile(law.for_each_law(middle_levels(count))) if count >= _FEWEST_EXPORTED else None


def _initial_returns(name: str, value: Any) -> tuple[float, ...]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite return, or a list of them; got {value!r}.")
    return tuple(np.ravel(array).astype(float).tolist())
