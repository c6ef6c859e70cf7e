"""A flow's part in the generator form: its sizes, its cost and its diagnostics. `generator.py` has the particles."""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, divide, middle_levels
from sdeprob.accuracy.sizes import Size
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.bellman.generator.estimator import GeneratorRun
from sdeprob.solvers.bellman.generator.operator import SHOWN
from sdeprob.solvers.bellman.generator.solution import values_at
from sdeprob.solvers.flows.flow import Flow
from sdeprob.solvers.flows.generator import Particles, cells_of
from sdeprob.solvers.flows.history import FlowHistory

_FEWEST_EXPORTED = 128  # particles; with fewer, ArviZ gets draws from their law
_MOST_SHOWN = 256  # particles in each snapshot of the diagnostics


class ParticlesInGeneratorForm(NamedTuple):
    """The `GeneratorMethod` of a flow. `initial` are the returns whose quantiles are the first particles."""

    flow: Flow
    initial: tuple[float, ...] | None

    @property
    def size(self) -> Size:
        return Size("particles", 32, 1.5, 4, 0.7)

    @property
    def stationary_steps(self) -> int:
        return self.flow.stationary_steps

    @property
    def sweeps(self) -> int:
        return self.flow.sweeps

    def unsupported(self) -> str | None:
        return None

    def representation(self, count: int) -> Particles:
        first = None
        if self.initial:
            masses = cells_of(count).masses
            first = np.quantile(self.initial, np.cumsum(masses) - masses / 2)
        return Particles(first, self.flow.step, count, self.flow.sweeps)

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int) -> float:
        stepping = 32 * self.flow.step_seconds * (count / 32) ** self.flow.power
        return nodes * (stepping + count * (motions + 3) * (2e-9 + 5e-11 * functions))

    def diagnostics(self, count: int, run: GeneratorRun) -> FlowHistory:
        """Returns the particles after each iteration at a few starts, in the return's own units."""
        states, chosen = np.unique(run.nodes.states[:SHOWN], axis=0, return_index=True)
        moment_values, shape_values = values_at(run.functions, states)
        particles = self.representation(count)
        history = run.shapes.history if run.problem.is_timed else np.r_[run.shapes.history, run.finest.shapes]
        mean, variance = (run.finest.moments[::-1] @ moment_values.T).swapaxes(0, 1)[..., None]
        standardised = np.sort(particles.cells.scores + shape_values @ history / particles.units)
        snapshots = mean + np.sqrt(variance.clip(0)) * standardised
        spread = abs(snapshots[-1] - mean[-1]) @ particles.cells.masses
        changes = divide(abs(np.diff(snapshots, axis=0)) @ particles.cells.masses, spread).mean(-1)
        energies = run.shapes.records[:, chosen] if self.flow.lowers_energy else None
        return FlowHistory(states, snapshots[..., :: -(-count // _MOST_SHOWN)], changes, energies)

    def exported_particles(self, count: int, law: QuantileFunction) -> Array | None:
        return law.quantile(law.for_each_law(middle_levels(count))) if count >= _FEWEST_EXPORTED else None
