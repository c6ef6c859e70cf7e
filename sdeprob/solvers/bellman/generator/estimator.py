"""The estimator of the generator form."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, count_of, resized
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.errors import SolverError
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline, waits_for_values
from sdeprob.simulation.events import events_of
from sdeprob.simulation.state import Origin
from sdeprob.simulation.step import Stepper
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid, piece_weights
from sdeprob.solvers.bellman.check import Checked, irregularities
from sdeprob.solvers.bellman.generator.galerkin import moves_in_time
from sdeprob.solvers.bellman.generator.moments import placed_basis, solve_moments
from sdeprob.solvers.bellman.generator.operator import SHOWN
from sdeprob.solvers.bellman.generator.shapes import placed_shape_basis, solve_shapes, tabulate
from sdeprob.solvers.bellman.generator.solution import GeneratorSolution, Level
from sdeprob.solvers.bellman.generator.standardised import law_through
from sdeprob.solvers.bellman.nodes import sample_nodes

if TYPE_CHECKING:
    from sdeprob.solvers.bellman.forms import BellmanSolver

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


class GeneratorEstimator(Checked["BellmanSolver"]):
    is_traceable = True
    last: GeneratorSolution

    @cached_property
    def sizes(self) -> list[Size]:
        """The particles or the features, the basis, and the steps."""
        problem = self.task.problem
        dimension = self.task.problem.dimension
        (held, steps) = self.given._generator_sizes()
        basis = _FIRST_BASIS.get(dimension, 256 if dimension <= 60 else 2 ** math.ceil(math.log2(4 * dimension)))
        basis = int(min(basis // (2 if self.task.tol > 0.015 and 1 < dimension < 5 else 1), self.most_functions()))
        in_time = Size("steps", 2 * FIRST_PAIRS, 2, 2, 0.5)
        return [held, Size("basis", basis, 1, 4, 0.5), in_time if problem.is_timed else steps]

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
            f"it takes up to {_MOST_VALUES} particles": count_of(given, self.sizes[0].name) > _MOST_VALUES,
            f"it takes up to {_MOST_STEPS} steps": count_of(given, "steps") > _MOST_STEPS,
            "it needs at least 4 functions in basis, and twice as many nodes": not (
                4 <= (given.basis or 4) <= (given.nodes or math.inf) / 2
            ),
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None)
        reason = reason or given._unsupported_by_generator() or self._unsupported_times() or super().unsupported()
        return reason and f'in form="generator", {reason}'

    def holds_the_law(self, budget: float) -> bool:
        """By a first look with Monte Carlo. If that fails, the solver that takes over says why."""
        self.budget = budget
        try:
            return not any(irregularities(self.reference.laws).values())
        except SolverError:
            return False

    def forecast(self) -> float:
        return _COMPILING + super().forecast()

    def cost(self, solver: "BellmanSolver") -> Cost:
        problem = self.task.problem
        functions = solver.basis or 0
        nodes = self.nodes(solver)
        (few, near) = _shape_sizes(functions, nodes)
        values = count_of(solver, self.sizes[0].name)
        motions = problem.motions
        steps = count_of(solver, "steps")
        sweeps = steps * (solver._representation_sweeps if problem.is_timed else 1)
        tables = (nodes + 2 * near) * functions * (motions + 2) * (_ENTRY + 4 * _FLOP * problem.dimension) / 2
        forming = (tables + 4 * _FLOP * nodes * functions**2) * (steps if moves_in_time(problem) else 1)
        marching = steps * problem.is_timed * functions * (2 * _ENTRY * nodes + 2 * _FLOP * functions**2)
        seconds = forming + marching + sweeps * solver._move_seconds(near, few, motions)
        memory = 40 * nodes * functions + 24 * near * motions * (few + values + steps) + 16 * steps * few * values
        return Cost(seconds, memory + len(self.task.starts) * (8 * functions + 8000))

    def seconds(self, solver: "BellmanSolver") -> float:
        return (3.5 if self.task.problem.is_timed else 2.2) * self.cost(solver).seconds + 4e-5 * len(self.task.starts)

    def run(self, solver: "BellmanSolver", report: OnProgress) -> Solution:
        task = self.task
        held = self.sizes[0]
        problem, starts = guarded(task.problem, task.starts) if task.is_traced else (task.problem, task.starts)
        starts, paid = within_walls(problem, starts)
        sources = starts if task.extra_starts is None else task.extra_starts
        nodes = sample_nodes(problem, sources, self.nodes(solver), task.key)
        few, near = _shape_sizes(solver.basis or 0, len(nodes.states))
        shown = jax.lax.stop_gradient(starts[np.linspace(0, len(starts) - 1, SHOWN).astype(int)])
        nearby = nodes._replace(states=namespace(nodes, shown).concatenate([shown, nodes.states[SHOWN:near]]))
        times = self._times(problem, solver, nodes.rate)
        steps = 0 if problem.is_timed else count_of(solver, "steps")
        wide = placed_basis(problem, nodes, solver.basis)
        moments = solve_moments(problem, wide, nodes, times, np.False_)
        functions = placed_shape_basis(wide, nearby.states, moments, few)

        def solved(moments: Array, times: Array, tables: Any, representation: Any) -> tuple[Level, Any]:
            shapes = solve_shapes(tables, times, representation, steps)
            level = Level(problem.t0[None] if times is None else times, moments, shapes.weights, representation.readout)
            report(0.24)
            return (level, shapes) if task.is_traced else jax.tree.map(np.asarray, (level, shapes))

        def coarse(times: Array) -> Level:
            moments = solve_moments(problem, wide, nodes, times, np.True_)
            return solved(moments, times, tabulate(problem, functions, nearby, moments, times, np.True_), fewer)[0]

        tables = tabulate(problem, functions, nearby, moments, times, np.False_)
        count = count_of(solver, held.name)
        fewer = resized(solver, {held.name: count // 2 if count // 2 >= held.least else 2 * count})._representation()
        finest, shapes = solved(moments, times, tables, solver._representation())
        levels = [finest, solved(moments, times, tables, fewer)[0], coarse(times)]
        # In time the coarse level repeats every other time, which makes that step empty, and compiles nothing new.
        levels += [] if times is None else [coarse(times[np.arange(len(times)) // 2 * 2])]
        last = finest._replace(shapes=shapes.history[steps // 2, None]) if times is None else levels[3]

        self.last = GeneratorSolution(functions, [*levels[:3], last], np.array([size.factor for size in self.sizes]))
        quantiles, halved = self.last.read(starts, task.times)
        law = law_through(quantiles + paid[:, None])
        errors = {size.source: halved[n] for n, size in enumerate(self.sizes)}
        errors = self.with_check(law, errors, checked := self.checked_laws(nodes.rate))
        for name, is_found in irregularities(checked[1]).items():
            advice = (
                f'The law has {name}, which form="generator" cannot hold: use form="transitions" or sp.MonteCarlo().'
            )
            errors[ErrorSource(name, advice=advice)] = is_found * np.full(len(starts), max(1.0, 20 * task.tol))
        if task.is_traced:
            return Solution(law, errors)
        diagnostics = solver._generator_diagnostics(problem, functions, nearby, finest, shapes)
        return Solution(law, errors, particles=solver._exported_particles(law), diagnostics=diagnostics)

    def _times(self, problem: FullProblem, solver: "BellmanSolver", rate: Array) -> Array | None:
        """An even number of steps between any two switches."""
        if not problem.is_timed:
            return None
        end, growth = (problem.t0 + _CUT / rate, _GROWTH) if problem.horizon is None else (problem.horizon, 1.0)
        pairs = -(-count_of(solver, "steps") // 2)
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
