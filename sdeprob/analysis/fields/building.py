"""Choosing the methods that may give a field, and trying them in turn until one meets the tolerance.

With no solver given, in one or two dimensions, they are `HJB` on a grid, Sketch-DP in generator form, and Monte Carlo
from each node of a lattice. Past two dimensions they are JKO in generator form, and then a quantile network. With
an `Absorb` there, it is JKO through transitions, or if the law depends on time, the network.

A solver's *generator form* fits the law over the whole region to the equation that the SDE's generator gives. Its other
form, `"transitions"`, takes finite steps in time, and gives a field through a lattice, in one or two dimensions. Past
two it does so only for a stationary model with an `Absorb`.

In this file a task has the model's `x0` as its one start, and `over` is the region to cover.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.capabilities import not_taken
from sdeprob.accuracy.refinement import try_in_turn
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.analysis.fields.endings import ending_table
from sdeprob.analysis.fields.field import SolvedField
from sdeprob.analysis.fields.lattice import solve_on_a_lattice
from sdeprob.analysis.fields.neural import network_table
from sdeprob.analysis.fields.regions import default_region
from sdeprob.analysis.fields.scattered import scattered_table, scattered_task
from sdeprob.errors import BudgetError, SolverError
from sdeprob.solvers import choice
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator, within_walls
from sdeprob.solvers.bellman.transitions.estimator import ScatteredTransitionsEstimator
from sdeprob.solvers.bellman.transitions.field_estimator import MixtureEstimator
from sdeprob.solvers.flows import JKO
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.neural import NeuralQuantiles
from sdeprob.solvers.neural.solver import NeuralEstimator
from sdeprob.solvers.sketch_dp.solver import SketchDP

_NETWORKS_ERROR = 0.1  # about the least that a network reaches at the worst start of a region

_FieldMethod = Callable[[float], SolvedField | None]  # it takes a budget, and declines by returning `None`


def solve_field(
    solver: Solver | None, task: Task, over: Float[Array, "2 d"] | None, budget: float, progress: bool | None
) -> SolvedField:
    """Returns the most accurate field that the user's solver, or else the automatic ones, give within the budget."""
    generator_solver = _solver_in_generator_form(solver, task)
    mixture_estimator = _mixture_estimator(solver, task)
    refusal = _refusal_of_other_methods(solver, task)
    if refusal and generator_solver is None and mixture_estimator is None:
        raise refusal
    over = default_region(task.problem, np.asarray(task.starts[0]), task.key) if over is None else np.asarray(over)

    methods: list[_FieldMethod]
    if mixture_estimator is not None:
        methods = [partial(_as_a_mixture, mixture_estimator, over, progress)]
    elif generator_solver is None:
        methods = _other_methods(solver, task, over, progress)
    # Either no other method applies, or the user asked for this form by name.
    elif refusal or (solver is not None and generator_solver.form == "generator"):
        methods = [partial(_in_generator_form, generator_solver, task, over, progress, has_fallback=False)]
    else:
        # The user's own solver falls back on its other form. With none, the automatic methods follow.
        fallback = None if solver is None else dataclasses.replace(generator_solver, form="transitions")
        first = partial(_in_generator_form, generator_solver, task, over, progress, has_fallback=True)
        methods = [first, *_other_methods(fallback, task, over, progress)]

    # Past two dimensions the only later method is a network, which would not improve on a field that is this near.
    near_enough = _NETWORKS_ERROR if task.problem.dimension > 2 else 0.0
    attempts, failures = try_in_turn(methods, budget, is_final=lambda attempt: attempt.error < near_enough)
    # A fault of the model, such as paths that are not finite, outweighs a field that missed the tolerance.
    faults = {index: failure for index, failure in failures.items() if not isinstance(failure, BudgetError)}
    if faults and not any(attempt.converged for attempt in attempts):
        raise faults[min(faults)]
    if not attempts:
        raise failures[min(failures)]
    return min(attempts, key=lambda attempt: attempt.error)


def _solver_in_generator_form(solver: Solver | None, task: Task) -> choice.SolverWithForms | None:
    """Returns the solver whose generator form is to be tried first, if there is one that takes the task.

    With no solver given, this form comes first only past two dimensions. In one or two, `_other_methods` tries it after
    `HJB`.
    """
    if solver is None:
        if task.starts.shape[1] <= 2:
            return None
        solver = JKO(form="generator")
    estimator = choice.estimator_or_reason(choice.checked(solver), task)
    if isinstance(solver, choice.SolverWithForms) and isinstance(estimator, GeneratorEstimator):
        return solver
    return None


def _mixture_estimator(solver: Solver | None, task: Task) -> MixtureEstimator | None:
    """Returns the estimator of a mixture over the endings, if the task needs one and the solver has one."""
    problem = task.problem
    solver = JKO() if solver is None else solver
    if problem.dimension <= 2 or not problem.absorbers or problem.is_timed:
        return None
    if not isinstance(choice.checked(solver), choice.SolverWithForms) or not_taken(solver.takes, task):
        return None
    estimator = solver.estimator(task)  # type: ignore[attr-defined]
    if not isinstance(estimator, ScatteredTransitionsEstimator):
        return None
    return MixtureEstimator(estimator.given, task, estimator.method)


def _as_a_mixture(
    estimator: MixtureEstimator, over: Float[np.ndarray, "2 d"], progress: bool | None, budget: float
) -> SolvedField:
    """Returns the field from that estimator, whose task has yet to be spread over the region."""
    task = estimator.task
    estimator = dataclasses.replace(estimator, task=scattered_task(task, over))
    if reason := estimator.unsupported():
        raise SolverError(f"{type(estimator.given).__name__} cannot give this field: {reason}.")
    table, outcome = ending_table(estimator, over, np.asarray(task.starts[0]), budget, progress)
    return SolvedField(table, float(outcome.solution.error.max()), task.tol, outcome)


def _refusal_of_other_methods(solver: Solver | None, task: Task) -> SolverError | None:
    """Returns an error to raise if nothing but the generator form could give this field, and otherwise `None`.

    That happens past two dimensions, if a network cannot take the task or the user has asked for another solver.
    """
    dimension = task.starts.shape[1]
    if dimension <= 2:
        return None
    if isinstance(reason := choice.estimator_or_reason(NeuralQuantiles(), task), str):
        return SolverError(f"No solver gives this field, since {reason}. Give evaluate_returns a batch of starts.")
    if solver is None or isinstance(solver, NeuralQuantiles):
        return None

    why_not_the_generator_form = ""
    if isinstance(solver, choice.SolverWithForms):
        reason = choice.estimator_or_reason(dataclasses.replace(solver, form="generator"), task)
        if isinstance(reason, str):
            why_not_the_generator_form = f" ({reason})"
    return SolverError(
        f"There are {dimension} state dimensions, and past two only sp.NeuralQuantiles() and "
        f'form="generator" give a field{why_not_the_generator_form}, or with an Absorb and no horizon, transitions. '
        "Leave the solver out, or give evaluate_returns a batch of starts."
    )


def _other_methods(
    solver: Solver | None, task: Task, over: Float[np.ndarray, "2 d"], progress: bool | None
) -> list[_FieldMethod]:
    """Returns the methods to try in turn, apart from that of `_solver_in_generator_form`."""
    # `_refusal_of_other_methods` has checked that a network applies past two dimensions, so no lattice is tried there.
    if solver is None and over.shape[1] > 2:
        solver = NeuralQuantiles()
    if solver is not None and isinstance(choice.estimator_of(solver, task), NeuralEstimator):
        return [partial(_by_a_network, solver, task, over, progress)]
    # The region's two corners replace `x0`, so that a solver is asked whether it takes the region.
    from_the_corners = task._replace(starts=over)

    def on_a_lattice(solver: Solver) -> _FieldMethod:
        return partial(solve_on_a_lattice, solver, from_the_corners, over, progress=progress)

    if solver is not None:
        return [on_a_lattice(solver)]
    if isinstance(choice.estimator_or_reason(HJB(), from_the_corners), str):
        return [on_a_lattice(MonteCarlo())]
    by_sketches = partial(_by_sketches_in_generator_form, task, over, progress)
    return [on_a_lattice(HJB()), by_sketches, on_a_lattice(MonteCarlo())]


def _in_generator_form(
    solver: Solver,
    task: Task,
    over: Float[np.ndarray, "2 d"],
    progress: bool | None,
    budget: float,
    *,
    has_fallback: bool,
) -> SolvedField | None:
    """Returns the field from the solver's generator form.

    That form cannot hold starts beyond a reflecting wall, and is poor for laws that are not smooth. If there is another
    method to fall back on, it then returns `None`.
    """
    estimator = choice.estimator_of(solver, scattered_task(task, over))
    reflected_corners, _ = within_walls(task.problem, over)
    if not np.array_equal(reflected_corners, over):
        if has_fallback:
            return None
        raise SolverError('over reaches past a Reflect, and in form="generator" a field ends there: narrow over.')
    assert isinstance(estimator, GeneratorEstimator)
    if has_fallback and not estimator.holds_the_law(budget):
        return None
    table, outcome = scattered_table(estimator, over, np.asarray(task.starts[0]), budget, progress)
    return SolvedField(table, float(outcome.solution.error.max()), task.tol, outcome)


def _by_sketches_in_generator_form(
    task: Task, over: Float[np.ndarray, "2 d"], progress: bool | None, budget: float
) -> SolvedField | None:
    """Returns the field from Sketch-DP in generator form, or `None` if that does not apply or fails.

    It follows `HJB`, whose one axis of returns needs very many cells if each law is narrow beside the range of them
    all. The generator form standardises each law, and so does not.
    """
    solver = SketchDP(form="generator")
    if isinstance(choice.estimator_or_reason(solver, task), str):
        return None
    try:
        return _in_generator_form(solver, task, over, progress, budget, has_fallback=True)
    except SolverError:  # the user did not ask for this solver, so its failure is not worth reporting
        return None


def _by_a_network(
    solver: Solver, task: Task, over: Float[np.ndarray, "2 d"], progress: bool | None, budget: float
) -> SolvedField:
    """Returns the field from a quantile network."""
    table, outcome = network_table(solver, task, over, budget, progress)
    return SolvedField(table, table.error, task.tol, outcome)
