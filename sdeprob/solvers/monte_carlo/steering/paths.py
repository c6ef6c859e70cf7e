"""Running steered paths from the host, for any matrix of normals."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, UInt32
from numpy.typing import ArrayLike
from scipy.special import ndtri, pdtrc

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import kept_with_first
from sdeprob.accuracy.sizes import Sizes, even
from sdeprob.accuracy.solution import Task
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.costs import chunk_size, chunk_step_seconds, forecast
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import PathState
from sdeprob.simulation.steering.inputs import SteeredProblem, steered_problem
from sdeprob.simulation.steering.paths import SteeredPath
from sdeprob.simulation.steering.watching import Side, Watch
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import Rates, rates_at
from sdeprob.simulation.xla_backend import run_on_xla
from sdeprob.solvers.monte_carlo.planning import bridge_decay, plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.monte_carlo.sizing import span_of
from sdeprob.solvers.monte_carlo.steering.screening import RARE_JUMPS, jump_counts

MOST_NORMALS = 2**22  # that are held at a time
EARLY_SHARE = 1 / 6  # of the span, at which paths with no horizon are saved as well as at their cut

_SETTLED_SHARE = 2 / 3  # of the span, by which a discount should have left nothing of a return
_STEPS_PER_JUMP = 8  # so that few pairs of steps are cut short by a jump, after which their noise is not steered
_MOST_STEPS_FOR_JUMPS = 512
_FAR_DRAW = 2.5  # the length of one draw's normals
_LEAST_LIKELY_JUMP = 1e-4  # over the chance of the first
_NORMAL_SECONDS = 1.5e-8  # nominal, for the host to draw one normal and to weigh it
_CALL_SECONDS = 3e-4  # nominal, for any call of a back end
_XLA_CHUNK = 128  # paths; the search makes many small calls, which would be mostly padding in a larger chunk


class PathEnds(NamedTuple):
    """How some steered paths ended.

    Attributes:
        value: The return.
        early_value: With no horizon, the return as an earlier cut would give it.
        ending: The index of the absorber that ended the path, or a negative number.
        elapsed: The path's length.
        margins: The greatest margin of each side, if they were asked for.
        early_margins: The same up to `EARLY_SHARE` of the span.
    """

    value: Float[np.ndarray, " path"]
    early_value: Float[np.ndarray, " path"]
    ending: Int[np.ndarray, " path"]
    elapsed: Float[np.ndarray, " path"]
    margins: Float[np.ndarray, "side path"] | None = None
    early_margins: Float[np.ndarray, "side path"] | None = None

    def take(self, paths: Any) -> "PathEnds":
        """Returns the paths that this NumPy index picks."""
        return jax.tree.map(lambda array: array[..., paths], self)


@dataclasses.dataclass(eq=False)
class SteeredPaths:
    """Steered paths of one problem on one time grid.

    Attributes:
        seconds: The nominal time of all the paths that have been run.
    """

    task: Task
    sizes: Sizes
    scheme: Scheme
    steered: SteeredProblem
    seconds: float = 0.0

    @classmethod
    def of(cls, task: Task, sizes: Sizes, scheme: Scheme, rates: Rates) -> "SteeredPaths":
        """Returns paths with at least the steps of these sizes, and with enough of them to be steered.

        The `rates` set the number of normals, so paths that are to share routes must be given the same ones.
        """
        problem = task.problem
        span = span_of(problem, sizes.until)
        steered = _steered(problem, span, rates.drift * span, rates.jumps * span)
        for_jumps = min(_STEPS_PER_JUMP * rates.jumps * span, _MOST_STEPS_FOR_JUMPS) if problem.motions else 0
        steps = even(max(sizes.steps, 2 * steered.inputs.blocks, for_jumps))
        return cls(task, sizes.replace(steps=steps, paths=None), scheme, steered)

    def __post_init__(self) -> None:
        self._watch = Watch.of(self.steered.problem)
        self.simulation = self._simulation()

    def _simulation(self) -> Simulation:
        plan = plan_simulation(self.task, self.sizes)
        grid = plan.simulation.grid
        save_pairs = [plan.pairs]
        if self.task.problem.horizon is None:
            times = grid.elapsed(2 * np.arange(plan.pairs + 1))
            shares = np.array([EARLY_SHARE, EARLY_SHARE if self.task.problem.is_open_ended else _SETTLED_SHARE])
            save_pairs = [*np.searchsorted(times, shares * times[-1]).tolist(), plan.pairs]
        return self.simulation_on(grid, save_pairs)

    def simulation_on(self, grid: TimeGrid, save_pairs: ArrayLike) -> Simulation:
        """Returns the simulation of these paths on any time grid, over which the blocks of the normals are spread."""
        inputs = self.steered.inputs
        decay = bridge_decay(self.task.problem, self.sizes.growth)
        bridge = SobolBridge.on(grid, inputs.motions, decay, 1, inputs.blocks)
        noise = NoiseSource(self.task.key, bridge)
        return Simulation(self.steered.problem, grid, noise, np.array(save_pairs, np.int32))

    def with_steps(self, steps: int) -> "SteeredPaths":
        """Returns the same paths on a finer grid. The normals keep their meaning."""
        return dataclasses.replace(self, sizes=self.sizes.replace(steps=steps), seconds=0.0)

    @property
    def size(self) -> int:
        """The number of normals that a path takes."""
        return self.steered.inputs.size

    @property
    def sides(self) -> list[Side]:
        """The sides whose margins the paths give, in order."""
        return list(self._watch.sides(self.steered.problem))

    @property
    def has_coarse_paths(self) -> bool:
        return not has_exact_steps(self.task.problem)

    @cached_property
    def expected_jumps(self) -> list[float]:
        """About how many jumps of each kind count towards a path's return."""
        return jump_counts(self.task.problem, self.task.starts, self.sizes.until)

    def first_rare_jumps(self) -> list[Float[np.ndarray, " normal"]]:
        """Returns, for each kind of jump that few paths make, the shift of the normals under which many make one."""
        shifts = []
        for slot, count in zip(self.steered.inputs.hazards, self.expected_jumps, strict=True):
            if 0 < count < RARE_JUMPS:
                shifts.append(np.zeros(self.size))
                shifts[-1][slot.first] = 0.5 - ndtri(count)
        return shifts

    def with_enough_jumps(self, shift: np.ndarray, kind: int, earlier: int) -> Float[np.ndarray, " normal"]:
        """Returns the shift of the normals under which many paths make a jump of this kind after so many others."""
        hazards = self.steered.inputs.hazards[kind].indices[:, 0]
        typical_hazard = self.expected_jumps[kind] / (earlier + 1)
        shift = shift.copy()
        shift[hazards] = 0
        if typical_hazard > 0:
            shift[hazards[: earlier + 1]] = max(ndtri(math.exp(-typical_hazard)), 0)
        return shift

    def at_other_jumps(self, shift: np.ndarray) -> Iterator[tuple[Float[np.ndarray, " normal"], float]]:
        """Yields this shift with the far draw of one jump moved to each other jump, and that one's share of the jumps.

        The jumps of one kind are alike, so an outcome that the first can bring may come by a later one too.
        """
        for slot in self.steered.inputs.draws:
            rows = shift[slot.indices]
            sizes = np.linalg.norm(rows, axis=1)
            if slot.jump is None or np.count_nonzero(sizes > _FAR_DRAW) != 1:
                continue
            chances = pdtrc(np.arange(slot.occurrences), self.expected_jumps[slot.jump])
            for other in np.flatnonzero(chances > _LEAST_LIKELY_JUMP * chances[0]):
                moved = self.with_enough_jumps(shift, slot.jump, int(other))
                moved[slot.indices] = 0
                moved[slot.indices[other]] = rows[sizes.argmax()]
                yield moved, float(chances[other] / chances.sum())

    def seconds_of(self, paths: int) -> float:
        """Returns the nominal time of so many paths with their coarse paths."""
        problem = self.task.problem
        steps = 2 * int(self.simulation.save_pairs[-1])
        jumps = rates_at(problem, self.task.starts).jumps * span_of(problem, self.sizes.until) / steps
        return forecast(problem, self.scheme, paths, steps, jumps).seconds + _NORMAL_SECONDS * paths * self.size

    def ends(
        self,
        starts: Float[np.ndarray, "start d"],
        normals: Float[np.ndarray, "path normal"],
        numbers: UInt32[np.ndarray, " path"],
        *,
        is_coarse: bool = False,
        with_margins: bool = False,
    ) -> PathEnds:
        """Returns how these paths end. Each of the starts serves an equal run of them."""
        simulation = self.simulation.at_level(int(is_coarse))

        def pick(results: Any) -> Any:
            return results if with_margins else (results[0], None)

        (value, ending, elapsed), margins = self.run(simulation, _observe_end, starts, normals, numbers, pick)
        ends = PathEnds(value[-1], value[len(value) // 2], ending[-1], elapsed[-1])
        return ends._replace(margins=margins[-1], early_margins=margins[0]) if with_margins else ends

    def run(
        self,
        simulation: Simulation,
        observer: Callable[[FullProblem, PathState], Any],
        starts: Float[np.ndarray, "start d"],
        normals: Float[np.ndarray, "path normal"],
        numbers: UInt32[np.ndarray, " path"],
        pick: Callable[[Any], Any],
    ) -> Any:
        """Returns what `pick` chooses of the observations and the margins, with the axes `(save, ..., path)`."""
        problem, *other_fields = simulation
        count = len(normals)
        seconds = self.seconds_of(count)
        self.seconds += seconds + _CALL_SECONDS
        function = SteeredPath(self.steered.inputs, self._watch, self.scheme, observer)
        per_path = (np.ascontiguousarray(starts.T, float), np.ascontiguousarray(normals.T), numbers)
        job = PathMap(function, problem, (other_fields, self.steered.priors), per_path, count, seconds, pick)
        size = min(chunk_size(self.task.problem), _XLA_CHUNK)

        def on_xla() -> Any:
            # XLA steps whole chunks, and so takes far longer over a few paths than the kernel that was forecast.
            steps = 2 * int(simulation.save_pairs[-1])
            padded = math.ceil(count / size) * steps * chunk_step_seconds(self.task.problem, self.scheme, size, 0.0)
            self.seconds += max(padded - seconds, 0)
            return run_on_xla(job, bool, size)

        with np.errstate(all="ignore"):
            return map_paths(job, on_xla=on_xla)


def new_numbers(rng: np.random.Generator, count: int) -> UInt32[np.ndarray, " path"]:
    """Returns numbers that give so many paths fresh randomness where they are not steered."""
    return rng.integers(2**32, size=count, dtype=np.uint32)


def batches(count: int, size: int) -> list[int]:
    """Returns how many of so many paths, with so many normals each, to take at a time."""
    parts = math.ceil(count * max(size, 1) / MOST_NORMALS)
    return [len(part) for part in np.array_split(range(count), parts)] if parts > 1 else [count]


@kept_with_first
def _steered(problem: FullProblem, span: float, time_scales: float, jumps: float) -> SteeredProblem:
    # If one step is exact and nothing happens on the way, only the last value of each Brownian motion counts.
    needs_one_block = has_exact_steps(problem) and not (problem.absorbers or problem.jumps)
    return steered_problem(problem, span, None if needs_one_block else time_scales, jumps)


def _observe_end(problem: FullProblem, state: PathState) -> tuple[Array, Array, Array]:
    return observe(problem, state).value, state.ending, state.elapsed
