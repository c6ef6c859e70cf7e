"""The estimator of the generator form."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.halving import Cost, halved
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.returns import Diagnostics
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline, waits_for_values
from sdeprob.simulation.events import events_of
from sdeprob.simulation.state import Origin
from sdeprob.simulation.step import Stepper
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid, piece_weights
from sdeprob.solvers.bellman.check import MonteCarloCheck, irregularities
from sdeprob.solvers.bellman.generator.galerkin import moves_in_time
from sdeprob.solvers.bellman.generator.moments import placed_basis, solve_moments
from sdeprob.solvers.bellman.generator.operator import SHOWN, Representation
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis, Shapes, placed_shape_basis, solve_shapes, tabulate
from sdeprob.solvers.bellman.generator.solution import Expansion, GeneratorSolution
from sdeprob.solvers.bellman.generator.standardised import law_through
from sdeprob.solvers.bellman.nodes import Nodes, sample_nodes
from sdeprob.solvers.bellman.scattered_sizes import ScatteredSizes, unsupported_sizes

_MOST_STARTS = 2**16
_MOST_PIECES = 256
_MOST_VALUES = 1024
_MOST_STEPS = 2**13
_FIRST_BASIS = {1: 48, 2: 128, 3: 256, 4: 512}  # by dimension; beyond, few models are as rough in every direction
# with time in a coefficient and no horizon: the lifetimes that are solved, in steps that grow
_CUT = 10
_GROWTH = 4.0
_COMPILING = 8.0  # nominal seconds beyond Monte Carlo's, which count when a solver is chosen
# nominal seconds: in a product of matrices; for one entry of a table
_FLOP = 2e-11
_ENTRY = 6e-9


class GeneratorRun(NamedTuple):
    """The finest solve of a run, from which a solver makes its diagnostics. The first `nodes` are some of the starts."""

    problem: FullProblem
    functions: ShapeBasis
    nodes: Nodes
    finest: Expansion
    shapes: Shapes


class GeneratorMethod(Protocol):
    """A solver's own part in the generator form. `count` is the number of its particles or features."""

    @property
    def size(self) -> Size:
        """That of the particles or the features."""

    @property
    def stationary_steps(self) -> int:
        """The number of moves towards a stationary law that is tried first."""

    @property
    def sweeps(self) -> int:
        """The number of moves within one step in time."""

    def unsupported(self) -> str | None: ...

    def representation(self, count: int) -> Representation:
        """Returns what holds the law at a node, and moves it."""

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int) -> float:
        """Returns the nominal time of one move."""

    def diagnostics(self, count: int, run: GeneratorRun) -> Diagnostics: ...

    def exported_particles(self, count: int, law: QuantileFunction) -> Array | None:
        """Returns the particles that ArviZ gets as draws, or `None` if it is to get draws from the law."""


class GeneratorField(NamedTuple):
    """The `details` of a solution by `GeneratorEstimator`, which read at any state."""

    solution: GeneratorSolution
    floor: float  # the error that the check against Monte Carlo left at a start that it did not see
    least_spread: float  # of the laws in that check


@dataclasses.dataclass(eq=False)
class GeneratorEstimator(Estimator):
    """It finds its errors by halving the particles or features, the basis and the steps, and checks them on paths."""

    method: GeneratorMethod

    is_traceable = True

    def __post_init__(self) -> None:
        problem = self.task.problem
        dimension = problem.dimension
        basis = _FIRST_BASIS.get(dimension, 256 if dimension <= 60 else 2 ** math.ceil(math.log2(4 * dimension)))
        if self.task.tol > 0.015 and 1 < dimension < 5:
            basis //= 2
        if problem.is_timed:
            steps = Size("steps", 2 * FIRST_PAIRS, 2, 2, 0.5)
        else:
            steps = Size("steps", self.method.stationary_steps, 2, 1, 0.7)
        sizes = [self.method.size, Size("basis", basis, 1, 4, 0.5), steps]
        self._sizing = ScatteredSizes(self, sizes, self._cost, nodes_each=16, fewest_nodes=4096)
        self._check = MonteCarloCheck(self.task)

    def first(self, budget: float) -> Sizes:
        self._check.budget = budget
        return self._sizing.first()

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._sizing.finer(sizes, solution, budget)

    def unsupported(self) -> str | None:
        task = self.task
        problem = self.task.problem
        given = self.given
        reasons = {
            "an Absorb or a jump leaves gaps and atoms in a law": problem.absorbers or problem.jumps,
            "it needs noise, and a reward that follows the state": not problem.may_pay_at_random,
            "it needs a terminal_reward that is not random": problem.terminal and problem.terminal.is_random,
            "it needs Reflect levels that stay": any(level.position.reads("t") for level in problem.levels),
            "the horizon is t0": not task.is_traced and problem.horizon == problem.t0,
            f"there are more than {_MOST_STARTS} starts; use solve": len(task.starts) > _MOST_STARTS,
            f"it takes up to {_MOST_VALUES} particles": count_of(given, self.method.size.name) > _MOST_VALUES,
            f"it takes up to {_MOST_STEPS} steps": count_of(given, "steps") > _MOST_STEPS,
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None)
        reason = reason or unsupported_sizes(given) or self.method.unsupported() or self._unsupported_times()
        reason = reason or self._sizing.halving.unsupported()
        return reason and f'in form="generator", {reason}'

    def holds_the_law(self, budget: float) -> bool:
        """By a first look with Monte Carlo. If that fails, the solver that takes over says why."""
        self._check.budget = budget
        try:
            return not any(irregularities(self._check.reference.laws).values())
        except SolverError:
            return False

    def forecast(self) -> float:
        return _COMPILING + super().forecast()

    def _cost(self, sizes: Sizes) -> Cost:
        problem = self.task.problem
        functions = sizes.basis
        nodes = self._sizing.nodes(sizes)
        (few, near) = _shape_sizes(functions, nodes)
        values = sizes[self.method.size.name]
        motions = problem.motions
        steps = sizes.steps
        sweeps = steps * (self.method.sweeps if problem.is_timed else 1)
        tables = (nodes + 2 * near) * functions * (motions + 2) * (_ENTRY + 4 * _FLOP * problem.dimension) / 2
        forming = (tables + 4 * _FLOP * nodes * functions**2) * (steps if moves_in_time(problem) else 1)
        marching = steps * problem.is_timed * functions * (2 * _ENTRY * nodes + 2 * _FLOP * functions**2)
        seconds = forming + marching + sweeps * self.method.move_seconds(values, near, few, motions)
        memory = 40 * nodes * functions + 24 * near * motions * (few + values + steps) + 16 * steps * few * values
        return Cost(seconds, memory + len(self.task.starts) * (8 * functions + 8000))

    def seconds(self, sizes: Sizes) -> float:
        return (3.5 if self.task.problem.is_timed else 2.2) * self._cost(sizes).seconds + 4e-5 * len(self.task.starts)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        held = self.method.size
        problem, starts = guarded(task.problem, task.starts) if task.is_traced else (task.problem, task.starts)
        starts, paid = within_walls(problem, starts)
        sources = starts if task.extra_starts is None else task.extra_starts
        nodes = sample_nodes(problem, sources, self._sizing.nodes(sizes), task.key)
        few, near = _shape_sizes(sizes.basis, len(nodes.states))
        shown = jax.lax.stop_gradient(starts[np.linspace(0, len(starts) - 1, SHOWN).astype(int)])
        nearby = nodes._replace(states=namespace(nodes, shown).concatenate([shown, nodes.states[SHOWN:near]]))
        times = self._times(problem, sizes, nodes.rate)
        steps = 0 if problem.is_timed else sizes.steps
        wide = placed_basis(problem, nodes, sizes.basis)
        moments = solve_moments(problem, wide, nodes, times, np.False_)
        functions = placed_shape_basis(wide, nearby.states, moments, few)

        def solved(moments: Array, times: Array, tables: Any, representation: Any) -> tuple[Expansion, Any]:
            shapes = solve_shapes(tables, times, representation, steps)
            level = Expansion(
                problem.t0[None] if times is None else times, moments, shapes.weights, representation.readout
            )
            report(0.24)
            return (level, shapes) if task.is_traced else jax.tree.map(np.asarray, (level, shapes))

        def coarse(times: Array) -> Expansion:
            moments = solve_moments(problem, wide, nodes, times, np.True_)
            return solved(moments, times, tabulate(problem, functions, nearby, moments, times, np.True_), fewer)[0]

        tables = tabulate(problem, functions, nearby, moments, times, np.False_)
        count = sizes[held.name]
        fewer = self.method.representation(halved(count, held))
        finest, shapes = solved(moments, times, tables, self.method.representation(count))
        levels = [finest, solved(moments, times, tables, fewer)[0], coarse(times)]
        # In time the coarse level repeats every other time, which makes that step empty, and compiles nothing new.
        levels += [] if times is None else [coarse(times[np.arange(len(times)) // 2 * 2])]
        last = finest._replace(shapes=shapes.history[steps // 2, None]) if times is None else levels[3]

        solution = GeneratorSolution(
            functions, [*levels[:3], last], np.array([size.factor for size in self._sizing.sizes])
        )
        quantiles, by_halving = solution.read(starts, task.times)
        law = law_through(quantiles + paid[:, None])
        errors = {size.source: by_halving[n] for n, size in enumerate(self._sizing.sizes)}
        checked = self._check.checked_laws(nodes.rate)
        errors, floor = self._check.with_check(law, errors, checked)
        for name, is_found in irregularities(checked[1]).items():
            advice = (
                f'The law has {name}, which form="generator" cannot hold: use form="transitions" or sp.MonteCarlo().'
            )
            errors[ErrorSource(name, advice=advice)] = is_found * np.full(len(starts), max(1.0, 20 * task.tol))
        if task.is_traced:
            return Solution(law, errors)
        return Solution(
            law,
            errors,
            particles=self.method.exported_particles(count, law),
            diagnostics=self.method.diagnostics(count, GeneratorRun(problem, functions, nearby, finest, shapes)),
            details=GeneratorField(solution, float(floor), float(checked[1].spread().min())),
        )

    def _times(self, problem: FullProblem, sizes: Sizes, rate: Array) -> Array | None:
        """An even number of steps between any two switches."""
        if not problem.is_timed:
            return None
        end, growth = (problem.t0 + _CUT / rate, _GROWTH) if problem.horizon is None else (problem.horizon, 1.0)
        pairs = -(-sizes.steps // 2)
        if not problem.changes_in_time or waits_for_values(problem, end):
            return problem.t0 + (end - problem.t0) * TimeGrid.graded(1.0, 2 * pairs, growth).elapsed(
                np.arange(2 * pairs + 1)
            )
        timeline = find_timeline(problem, float(end), self.task.starts)
        grid = TimeGrid.over(timeline, 2 * round(pairs * piece_weights(timeline, growth).sum()), growth)
        return problem.t0 + grid.elapsed(np.arange(2 * grid.pairs + 1))

    def _unsupported_times(self) -> str | None:
        problem = self.task.problem
        if not problem.changes_in_time:
            return None
        if self.task.is_traced:
            may_switch = any(one.reads("t") and one.is_piecewise for one in problem.continuous)
            is_hidden = may_switch and (problem.horizon is None or waits_for_values(problem, problem.horizon))
            return "a switch in time needs a horizon, and no traced number may move it" if is_hidden else None
        timeline = likely_timeline(problem, self.task.starts)
        return (
            f"it follows up to {_MOST_PIECES} switches in time"
            if timeline.warning or timeline.pieces > _MOST_PIECES
            else None
        )


def _shape_sizes(functions: int, nodes: int) -> tuple[int, int]:
    """The functions and the nodes of the shape's equation."""
    few = max(functions // 4, min(functions // 2, 32))
    return few, min(nodes, max(24 * few, 1024))


def within_walls(problem: FullProblem, starts: Array) -> tuple[Array, Array]:
    """Each start, once any Reflect has pushed it back, and what that pays."""
    if not problem.reflectors:
        return starts, np.zeros(len(starts))
    placed = _started(problem, starts)
    return placed if is_traced(placed) else jax.tree.map(np.asarray, placed)


@jit
def _started(problem: FullProblem, starts: Array) -> tuple[Array, Array]:
    def started(x: Array) -> tuple[Array, Array]:
        state = Stepper(problem, events_of(problem), Origin.at(x)).started()
        return state.x, state.accrued

    return jax.vmap(started)(starts)
