"""The estimator of the generator form.

A run draws nodes, places the two bases, and solves for the moments and the shape at four levels of size. The changes
between the levels, and the residuals of the moments' equations, estimate the error. Where they can, the
residuals also correct the moments. Monte Carlo at a few starts checks the result.
"""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.host_or_compiled import held_constant
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.halving import Cost, halved
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import Errors, ErrorSource, Solution, Task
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
from sdeprob.solvers.bellman.check import ALL_CHECKED, STEP_GROWTH, MonteCarloCheck, irregularities, shortfall
from sdeprob.solvers.bellman.generator.correction import VISITS_PER_START, LawsAtStarts, can_correct, corrected_laws
from sdeprob.solvers.bellman.generator.jumps import FEW_DRAWS, most_draws
from sdeprob.solvers.bellman.generator.moments import placed_basis, solve_moments
from sdeprob.solvers.bellman.generator.operator import SHOWN_STARTS, ShapeRepresentation
from sdeprob.solvers.bellman.generator.residual import FittedMoments, probe_count
from sdeprob.solvers.bellman.generator.shape_equation import (
    ShapeBasis,
    ShapeEquation,
    placed_shape_basis,
    shape_equation,
)
from sdeprob.solvers.bellman.generator.shapes import ShapeSolution, solve_shapes
from sdeprob.solvers.bellman.generator.solution import GeneratorLevel, GeneratorSolution
from sdeprob.solvers.bellman.generator.standardised import law_through
from sdeprob.solvers.bellman.generator.tables import TabulatedModel, operator_reads_time
from sdeprob.solvers.bellman.nodes import ScatteredNodes, sample_nodes
from sdeprob.solvers.bellman.ranges import clipped, return_range
from sdeprob.solvers.bellman.scattered_sizes import ScatteredSizes, unsupported_sizes

_MOST_STARTS = 2**16
_MOST_SWITCHES = 256
_MOST_VALUES = 1024  # particles or features
_MOST_STEPS = 2**13

_FIRST_BASIS = {1: 48, 2: 128, 3: 256, 4: 512}  # functions, by dimension
_FIRST_BASIS_BEYOND = 256  # in more dimensions, since few such models are as rough in every direction
_MANY_DIMENSIONS = 60  # beyond which the first basis has at least four functions for each dimension
_LOOSE_TOLERANCE = 0.015  # above which half of the first basis is tried, in two to four dimensions, and of the steps
_NODES_PER_FUNCTION = 16
_FEWEST_NODES = 4096
_NODES_PER_SHAPE_FUNCTION = 24
_FEWEST_SHAPE_NODES = 512
_LIFETIMES = 10  # for which a problem is solved, if a coefficient depends on time and there is no horizon

_IRREGULAR_ERROR = 20  # in tolerances: the error of a law that this form cannot hold, at which refining is given up
_RESIDUAL = ErrorSource("residual", "basis")
_PROGRESS_PER_SOLVE = 0.24  # of a run, which has up to four solves

# The terms of the cost, in nominal seconds.
_STARTING_SECONDS = 2.0  # to compile and to check, beyond Monte Carlo's; they count only when a solver is chosen
_FLOP_SECONDS = 2e-11  # for one operation in a product of matrices
_ENTRY_SECONDS = 2e-8  # for one entry of a table
_RESIDUALS_PER_PROBE = 45  # states along its paths
_START_SECONDS = 4e-5  # to read the levels at one start
_STATIONARY_RUN_COST = 2.2  # that of all levels, over that of the finest
_TIMED_RUN_COST = 3.5  # the same if time matters, when halving the steps needs a solve of its own


class GeneratorRun(NamedTuple):
    """The finest solve of a run, from which a solver makes its diagnostics.

    Attributes:
        functions: The shape's basis, which holds that of the moments too.
        nodes: Those of the shape's equation. The first `SHOWN_STARTS` of them are starts of the task.
        finest: The weights of the moments and of the shape.
        shapes: The shape's weights again, with their history.
    """

    model: TabulatedModel
    functions: ShapeBasis
    nodes: ScatteredNodes
    finest: GeneratorLevel
    shapes: ShapeSolution


class GeneratorMethod(Protocol):
    """A solver's own part in the generator form. `count` is the number of its particles or features."""

    @property
    def size(self) -> Size:
        """How the number of particles or features affects the error."""

    @property
    def stationary_steps(self) -> int:
        """The number of moves towards a stationary law that is tried first."""

    @property
    def sweeps(self) -> int:
        """The number of moves within one step in time."""

    def unsupported(self) -> str | None:
        """Returns a reason if the solver's own arguments rule this form out."""

    def representation(self, count: int, has_jumps: bool) -> ShapeRepresentation:
        """Returns what holds the law at a node, and moves it."""

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int, draws: int) -> float:
        """Returns the nominal time of one move of the shape, with so many Brownian motions and draws of jumps."""

    def diagnostics(self, count: int, run: GeneratorRun) -> Diagnostics:
        """Returns what the user gets as `returns.diagnostics`."""

    def exported_particles(self, count: int, law: QuantileFunction) -> Array | None:
        """Returns the particles that ArviZ gets as draws, or `None` if it is to get draws from the law."""


class GeneratorField(NamedTuple):
    """The `details` of a solution by `GeneratorEstimator`, from which a field is made.

    Attributes:
        solution: It gives the law and its errors at any state.
        floor: The least error that the check against Monte Carlo allows at a start that it did not see.
        least_spread: The least spread among the laws at the starts.
        residual_errors: The error that the residuals show at each start.
        limits: The range of returns that the rewards allow.
    """

    solution: GeneratorSolution
    floor: float
    least_spread: float
    residual_errors: Float[np.ndarray, " start"]
    limits: Float[np.ndarray, " 2"]


@dataclasses.dataclass(eq=False)
class GeneratorEstimator(Estimator):
    """Finds its errors by halving the particles or features, the basis and the steps, and checks them on paths.

    Attributes:
        method: The solver's own part.
    """

    method: GeneratorMethod

    def __post_init__(self) -> None:
        basis = Size("basis", first=_first_basis(self.task), order=1, least=4, factor=0.5)
        if self.task.problem.is_timed:
            is_rough = (self.task.tol > _LOOSE_TOLERANCE and self.task.times is None) or bool(self.task.problem.jumps)
            steps = Size("steps", first=FIRST_PAIRS + 1 if is_rough else 2 * FIRST_PAIRS, order=2, least=2, factor=0.5)
        else:
            steps = Size("steps", first=self.method.stationary_steps, order=2, least=1, factor=0.7)
        sizes = [self.method.size, basis, steps]  # in the order in which `GeneratorSolution` halves them
        self._sizing = ScatteredSizes(
            self, sizes, self._cost, nodes_per_function=_NODES_PER_FUNCTION, fewest_nodes=_FEWEST_NODES
        )
        self._check = MonteCarloCheck(self.task)

    @property
    def is_traceable(self) -> bool:  # type: ignore[override]
        """The sums that stand for jumps are chosen from the model's values, so those run on the host."""
        return not self.task.problem.jumps

    def first(self, budget: float) -> Sizes:
        self._check.budget = budget
        return self._sizing.first()

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._sizing.finer(sizes, solution, budget)

    def unsupported(self) -> str | None:
        reason = (
            self._unsupported_task()
            or unsupported_sizes(self.given)
            or self.method.unsupported()
            or _unsupported_switches(self.task)
            or self._sizing.halving.unsupported()
        )
        return f'in form="generator", {reason}' if reason else None

    def holds_the_law(self, budget: float) -> bool:
        """Returns whether Monte Carlo at a few starts shows laws with no atom, no gap and no heavy tail."""
        self._check.budget = budget
        try:
            return not any(self._irregularities().values())
        except SolverError:
            return False  # the solver that takes over will say what is wrong

    def _irregularities(self) -> dict[str, Array | np.bool]:
        return irregularities(self._check.reference.laws, self._check.reference.paths)

    def forecast(self) -> float:
        return _STARTING_SECONDS + super().forecast()

    def seconds(self, sizes: Sizes) -> float:
        run_cost = _TIMED_RUN_COST if self.task.problem.is_timed else _STATIONARY_RUN_COST
        probes = probe_count(self.task) if len(self.task.starts) > ALL_CHECKED else 0
        visits = _RESIDUALS_PER_PROBE * probes
        if probes and can_correct(self.task):
            visits = max(visits, VISITS_PER_START * len(self.task.starts))
        residuals = visits * self._row_seconds(sizes.basis)
        return run_cost * self._cost(sizes).seconds + residuals + _START_SECONDS * len(self.task.starts)

    def _row_seconds(self, functions: int) -> float:
        """Returns the nominal time to apply the generator to a basis of so many functions at one state."""
        problem = self.task.problem
        squares = problem.dimension**2
        return (1 + most_draws(problem) / 2) * functions * _ENTRY_SECONDS + squares * (
            _ENTRY_SECONDS + functions * _FLOP_SECONDS
        )

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Solves at all levels, reads the laws at the starts, and adds what Monte Carlo shows to their errors."""
        task = self.task
        problem, starts = guarded(task.problem, task.starts) if task.is_traced else (task.problem, task.starts)
        # The equations hold only within any reflecting walls. A start outside is pushed in, and what that push pays is
        # added to its law.
        starts, paid_at_start = within_walls(problem, starts)
        solution, run, nodes = self._solve_levels(problem, starts, sizes, report)
        quantiles, halving_errors = solution.read(starts, task.times)
        if task.is_traced:
            law = law_through(quantiles + paid_at_start[:, None])
            errors = self._by_source(halving_errors)
            checked = self._check.checked_laws(nodes.rate, errors)
            errors, _ = self._check.with_check(law, errors, checked)
            return Solution(law, errors | _errors_of_irregular_laws(task, irregularities(checked.laws)))

        starts = np.asarray(starts)
        laws = LawsAtStarts(np.asarray(quantiles), np.asarray(halving_errors), np.zeros(len(starts)))
        if len(starts) > ALL_CHECKED:  # otherwise Monte Carlo measures the error at every start
            fitted = FittedMoments(run.model, run.functions.basis, run.finest, nodes)
            if can_correct(task):
                laws = corrected_laws(solution, fitted, task, starts, laws)
            else:
                laws = laws._replace(residual_errors=fitted.errors(task, starts, law_through(quantiles)))
        quantiles, halving_errors, residual_errors = laws
        limits = return_range(problem, np.concatenate([starts, nodes.states]))
        law = clipped(law_through(quantiles + paid_at_start[:, None]), limits)
        errors = self._by_source(halving_errors) | {_RESIDUAL: shortfall(halving_errors.sum(0), residual_errors)}
        checked = self._check.confirmed(law, errors, self._check.checked_laws(nodes.rate, errors))
        errors, (floor, growth) = self._check.with_check(law, errors, checked)
        least_spread = float(law.spread().min())
        grown = solution._replace(factors=growth * solution.factors)
        count = sizes[self.method.size.name]
        return Solution(
            law,
            errors | _errors_of_irregular_laws(task, self._irregularities()),
            particles=self.method.exported_particles(count, law),
            diagnostics=self.method.diagnostics(count, run),
            details=GeneratorField(grown, float(floor), least_spread, float(growth) * residual_errors, limits),
        )

    def _by_source(self, halving_errors: Float[Array, "3 start"]) -> Errors:
        return {size.source: halving_errors[index] for index, size in enumerate(self._sizing.halving.sizes)}

    def _solve_levels(
        self, problem: FullProblem, starts: Float[Array, "start d"], sizes: Sizes, report: OnProgress
    ) -> tuple[GeneratorSolution, GeneratorRun, ScatteredNodes]:
        """Returns the four levels of a run, the finest level's details, and the nodes. All levels share the bases.

        `GeneratorSolution._errors` compares the levels in pairs that differ in one size alone:

            level                       particles   basis and nodes   steps
            finest                      all         all               all
            half_particles              half        all               all
            half_basis                  half        half              all
            half_steps, in time         half        half              half
            half_steps, if stationary   all         all               half

        The size `steps` counts steps in time if time matters, and otherwise the backups towards the stationary shape.
        """
        nodes, shape_nodes = self._nodes(problem, starts, sizes)
        times = self._times(problem, sizes.steps, nodes.rate) if problem.is_timed else None
        stationary_steps = 0 if problem.is_timed else sizes.steps
        count = sizes[self.method.size.name]
        full_representation = self.method.representation(count, bool(problem.jumps))
        half_representation = self.method.representation(halved(count, self.method.size), bool(problem.jumps))

        model = TabulatedModel.of(problem, nodes.states)
        basis = placed_basis(model, nodes, sizes.basis)
        moments = solve_moments(model, basis, nodes, times)
        shape_count = _shape_function_count(sizes.basis)
        functions = placed_shape_basis(basis, shape_nodes.states, moments, shape_count)
        equation = shape_equation(model, functions, shape_nodes, moments, times, count=shape_count)

        def solve_level(
            moments: Array, equation: ShapeEquation, times: Array | None, representation: ShapeRepresentation
        ) -> tuple[GeneratorLevel, ShapeSolution]:
            shapes = solve_shapes(equation, times, representation, stationary_steps)
            held_times = problem.t0[None] if times is None else times
            report(_PROGRESS_PER_SOLVE)
            return GeneratorLevel(held_times, moments, shapes.weights, representation.readout), shapes

        def solve_on_half_the_basis(times: Array | None) -> GeneratorLevel:
            moments = solve_moments(model, basis.coarse(), _first_half(nodes), times)
            moments = namespace(moments).pad(moments, ((0, 0), (0, 0), (0, basis.count - moments.shape[-1])))
            half = max(shape_count // 2, 1)
            equation = shape_equation(model, functions, _first_half(shape_nodes), moments, times, count=half)
            level, _ = solve_level(moments, equation, times, half_representation)
            return level

        finest, shapes = solve_level(moments, equation, times, full_representation)
        half_particles, _ = solve_level(moments, equation, times, half_representation)
        half_basis = solve_on_half_the_basis(times)
        if times is None:
            # The iterate halfway through the finest solve is the result of half the steps, so no solve is needed.
            half_steps = finest._replace(shapes=shapes.history[stationary_steps // 2, None])
        else:
            half_steps = solve_on_half_the_basis(times[::2])

        factors = np.array([size.factor for size in self._sizing.halving.sizes])
        solution = GeneratorSolution(functions, [finest, half_particles, half_basis, half_steps], factors)
        return solution, GeneratorRun(model, functions, shape_nodes, finest, shapes), nodes

    def _nodes(
        self, problem: FullProblem, starts: Float[Array, "start d"], sizes: Sizes
    ) -> tuple[ScatteredNodes, ScatteredNodes]:
        """Returns the nodes of the moments, and the fewer nodes of the shape, which begin with some starts.

        Those starts take the place of as many drawn nodes, so that the diagnostics can show a move at the starts
        themselves.
        """
        task = self.task
        sources = starts if task.extra_starts is None else task.extra_starts
        nodes = sample_nodes(problem, sources, self._sizing.nodes(sizes), task.key)
        shown_rows = np.linspace(0, len(starts) - 1, SHOWN_STARTS).astype(int)
        shown = held_constant(starts[shown_rows])
        others = nodes.states[SHOWN_STARTS : _shape_node_count(sizes.basis, len(nodes.states))]
        return nodes, nodes._replace(states=namespace(nodes, shown).concatenate([shown, others]))

    def _times(self, problem: FullProblem, steps: int, rate: Array) -> Float[Array, " time"]:
        """Returns the ends of about so many steps in time. There is an even number between any two switches.

        A *switch* is a time at which a coefficient is discontinuous. With even numbers, the level that keeps every
        other time still lands on each switch. With no horizon the steps grow, and end after `_LIFETIMES / rate`.
        """
        end = problem.t0 + _LIFETIMES / rate if problem.horizon is None else problem.horizon
        growth = STEP_GROWTH if problem.horizon is None else 1.0
        pairs = math.ceil(steps / 2)
        # A traced number may hide the switches. `_unsupported_switches` has then refused any model that may have one.
        if not problem.changes_in_time or waits_for_values(problem, end):
            shares = TimeGrid.graded(1.0, 2 * pairs, growth).elapsed(np.arange(2 * pairs + 1))
            return problem.t0 + (end - problem.t0) * shares
        # Under `jit` the starts may be traced, which `find_timeline` allows for.
        timeline = find_timeline(problem, float(end), self.task.starts)  # type: ignore[arg-type]
        grid = TimeGrid.over(timeline, 2 * round(pairs * piece_weights(timeline, growth).sum()), growth)
        return problem.t0 + grid.elapsed(np.arange(2 * int(grid.pairs) + 1))

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of the finest solve. It serves only to choose sizes and solvers, and so is rough."""
        problem = self.task.problem
        motions = problem.motions
        steps = sizes.steps
        count = sizes[self.method.size.name]
        functions = sizes.basis
        nodes = self._sizing.nodes(sizes)
        shape_functions = _shape_function_count(functions)
        shape_nodes = _shape_node_count(functions, nodes)

        # The tables of the generator and the moments' matrices are formed once, or for each step if they change.
        tabulating = 2 * (nodes + shape_nodes) * self._row_seconds(functions)
        projecting = 4 * _FLOP_SECONDS * nodes * functions**2
        forming = (tabulating + projecting) * (steps if operator_reads_time(problem) else 1)

        steps_in_time = steps if problem.is_timed else 0
        marching = steps_in_time * functions * _FLOP_SECONDS * (8 * nodes * problem.dimension + 2 * functions**2)
        draws = min(most_draws(problem), FEW_DRAWS * len(problem.jumps))
        moves = steps * self.method.sweeps if problem.is_timed else steps
        moving = moves * self.method.move_seconds(count, shape_nodes, shape_functions, motions, draws)

        # The factors are rough counts of bytes for each entry, with its temporary copies.
        moment_bytes = 40 * nodes * (functions + most_draws(problem) * problem.dimension)
        shape_bytes = 24 * shape_nodes * (motions + draws) * (shape_functions + count + steps_in_time)
        history_bytes = 16 * steps * shape_functions * count
        reading_bytes = len(self.task.starts) * (8 * functions + 8000)
        return Cost(forming + marching + moving, moment_bytes + shape_bytes + history_bytes + reading_bytes)

    def _unsupported_task(self) -> str | None:
        """Returns a reason if the model has something that this form cannot take, or a count is beyond its limit.

        The equation of the shape divides by the return's standard deviation, so that must not be 0 everywhere, as it is
        if nothing random pays or if the horizon is `t0`. The march of the moments starts from a variance of 0, which
        rules out a random terminal reward. `Collocation.reflection` has no term for the velocity of a wall.
        """
        task = self.task
        problem = task.problem
        if problem.absorbers:
            return "an Absorb leaves gaps and atoms in a law"
        if not problem.may_pay_at_random:
            return "it needs noise or jumps, and a reward that follows the state"
        if problem.terminal and problem.terminal.is_random:
            return "it needs a terminal_reward that is not random"
        if any(level.position.reads("t") for level in problem.levels):
            return "it needs Reflect levels that stay"
        if not task.is_traced and problem.horizon == problem.t0:
            return "the horizon is t0"
        if len(task.starts) > _MOST_STARTS:
            return f"there are more than {_MOST_STARTS} starts; use solve"
        if count_of(self.given, self.method.size.name) > _MOST_VALUES:
            return f"it takes up to {_MOST_VALUES} particles"
        if count_of(self.given, "steps") > _MOST_STEPS:
            return f"it takes up to {_MOST_STEPS} steps"
        return None


def _unsupported_switches(task: Task) -> str | None:
    """Returns a reason if the steps in time could not land on every time at which a coefficient switches."""
    problem = task.problem
    if not problem.changes_in_time:
        return None
    if task.is_traced:
        may_switch = any(coefficient.reads("t") and coefficient.is_piecewise for coefficient in problem.continuous)
        # `_times` needs a concrete end to find the switches. With no horizon the end follows from the nodes' rate,
        # which is traced.
        if may_switch and (problem.horizon is None or waits_for_values(problem, problem.horizon)):
            return "a switch in time needs a horizon, and no traced number may move it"
        return None
    timeline = likely_timeline(problem, np.asarray(task.starts))
    if timeline.warning or timeline.pieces > _MOST_SWITCHES:
        return f"it follows up to {_MOST_SWITCHES} switches in time"
    return None


def _errors_of_irregular_laws(task: Task, found: dict[str, Array | np.bool]) -> Errors:
    """Returns an error for each irregularity. It is large at all starts if Monte Carlo saw that, and else 0.

    Halving cannot show this error, since every level smooths such a law alike. It is a product and not a branch, since
    under `jit` the finding is traced.
    """
    large_errors = np.full(len(task.starts), max(1.0, _IRREGULAR_ERROR * task.tol))
    errors: Errors = {}
    for name, is_found in found.items():
        advice = f'The law has {name}, which form="generator" cannot hold: use form="transitions" or sp.MonteCarlo().'
        errors[ErrorSource(name, advice=advice)] = is_found * large_errors
    return errors


def _first_half(nodes: ScatteredNodes) -> ScatteredNodes:
    """Returns half of the nodes. The starts take turns, so every other node could come from only some of them."""
    return nodes._replace(states=nodes.states[: len(nodes.states) // 2])


def _first_basis(task: Task) -> int:
    """Returns the number of functions in the moments' basis that is tried first."""
    dimension = task.problem.dimension
    if dimension > _MANY_DIMENSIONS:
        return 2 ** math.ceil(math.log2(4 * dimension))
    if dimension not in _FIRST_BASIS:
        return _FIRST_BASIS_BEYOND
    is_halved = dimension > 1 and task.tol > _LOOSE_TOLERANCE
    return _FIRST_BASIS[dimension] // 2 if is_halved else _FIRST_BASIS[dimension]


def _shape_function_count(functions: int) -> int:
    """Returns the size of the shape's basis: a quarter of the moments' basis, or up to half of a small one.

    The shape changes more slowly with the state than the moments do. The numbers are empirical.
    """
    return max(functions // 4, min(functions // 2, 32))


def _shape_node_count(functions: int, nodes: int) -> int:
    """Returns how many nodes the shape's equation uses, when the moments have so many functions and nodes."""
    wanted = max(_NODES_PER_SHAPE_FUNCTION * _shape_function_count(functions), _FEWEST_SHAPE_NODES)
    return min(nodes, wanted)


def within_walls(
    problem: FullProblem, starts: Float[Array, "start d"]
) -> tuple[Float[Array, "start d"], Float[Array, " start"]]:
    """Returns each start after any `Reflect` has pushed it back inside, and the reward that this push pays."""
    if not problem.reflectors:
        return starts, np.zeros(len(starts))
    pushed = _pushed_inside(problem, starts)
    return pushed if is_traced(pushed) else jax.tree.map(np.asarray, pushed)


@jit
def _pushed_inside(problem: FullProblem, starts: Float[jax.Array, "start d"]) -> tuple[Array, Array]:
    """Returns the state and the return so far with which the path engine begins a path from each start."""

    def begin_path(x: jax.Array) -> tuple[Array, Array]:
        state = Stepper(problem, events_of(problem), Origin.at(x)).started()
        return state.x, state.accrued

    return jax.vmap(begin_path)(starts)
