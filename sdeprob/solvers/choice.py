"""Finding the estimator of a solver, and choosing a solver where the user gave none.

`solve` lists the estimators that are worth trying, and runs them in turn until one meets the tolerance. With no solver
the list is in the order of the estimators' own forecasts of their work.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np

from sdeprob.accuracy import solving
from sdeprob.accuracy.black_box import BlackBoxEstimator
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import CAPABILITIES, not_taken
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import one_budget, try_in_turn
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome
from sdeprob.errors import BudgetError, ModelError, SolverError
from sdeprob.laws.statistics import CVaR, Probability, Quantile
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import suggestion
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator
from sdeprob.solvers.chains.categorical import CategoricalDP
from sdeprob.solvers.disagreement import compared_with_paths
from sdeprob.solvers.flows import JKO, SVGD, Langevin
from sdeprob.solvers.flows.solver import ParticleSolver
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.estimator import PILOT_PATHS, PathEstimator
from sdeprob.solvers.monte_carlo.rare_targets import steered_target
from sdeprob.solvers.monte_carlo.splitting.estimator import RareEstimator
from sdeprob.solvers.monte_carlo.splitting.far_target import FarTarget, is_rare_target
from sdeprob.solvers.monte_carlo.steering.joining import checked_against
from sdeprob.solvers.monte_carlo.steering.screening import has_hidden_branches
from sdeprob.solvers.neural import NeuralQuantiles
from sdeprob.solvers.sketch_dp.chain import SketchTD
from sdeprob.solvers.sketch_dp.solver import SketchDP

SolverWithForms = ParticleSolver | SketchDP  # those that have a generator form and a transitions form

FOR_MODELS: tuple[type[BuiltIn], ...] = (MonteCarlo, HJB, SketchDP, JKO, SVGD, Langevin, NeuralQuantiles)
_FOR_CHAINS: tuple[type[BuiltIn], ...] = (MonteCarlo, SketchDP, CategoricalDP, SketchTD)
# The automatic choice is among the first so many of each list. The later ones were never the cheapest in benchmarks.
_AUTOMATIC = 2


def solve(solver: Solver | None, task: Task, budget: float, progress: bool | None) -> Outcome:
    """Runs the given solver. With `None` it runs the cheapest, and then the next if that cannot converge.

    A solver that has two forms may likewise be run in both. If no run converges, the best outcome is returned.
    """
    with one_budget(budget):  # choosing a method may simulate paths too
        return _solve(solver, task, budget, progress)


def _solve(solver: Solver | None, task: Task, budget: float, progress: bool | None) -> Outcome:
    # A return whose payments may die out by themselves can be finite with nothing to end it.
    if not task.is_chain and not task.problem.may_settle:
        require_an_end(task.problem)
    if outcome := _rare_target(MonteCarlo() if solver is None else solver, task, budget, progress):
        return outcome
    if solver is None and task.of_a_part:  # only paths give the joint law of the parts of a return
        solver = MonteCarlo()

    estimators = _cheapest_first(task, budget) if solver is None else _forms_of(solver, task, budget)
    methods = [partial(_solve_and_check, estimator, progress=progress) for estimator in estimators]
    outcomes, failures = try_in_turn(methods, budget)
    # `try_in_turn` stops at the first run that converges, so only the last one can have done so.
    by_paths = [outcome for outcome in outcomes[:-1] if isinstance(outcome.solver, MonteCarlo)]
    if by_paths and outcomes[-1].converged:
        outcomes[-1] = compared_with_paths(outcomes[-1], by_paths[0])
    if outcomes and outcomes[-1].converged:
        return outcomes[-1]

    # Paths that diverge or turn NaN are a fact about the model, which an unconverged grid does not outweigh.
    for index, failure in failures.items():
        if isinstance(estimators[index].given, MonteCarlo) and not isinstance(failure, BudgetError):
            raise failure
    if not outcomes:
        # The first estimator was the preferred one, so its failure is the one to report.
        raise failures[0]
    return _least_wrong(outcomes, task.tol)


def _solve_and_check(estimator: Estimator, budget: float, progress: bool | None) -> Outcome:
    """Runs an estimator. If it is not Monte Carlo's, and has converged, its tails are compared with steered paths.

    A grid or a basis can pass over a far or a narrow feature at every size, and so can a user's solver.
    """
    outcome = solving.solve(estimator, budget, progress)
    task = estimator.task
    if task.is_traced or task.is_chain or isinstance(estimator, PathEstimator) or not outcome.converged:
        return outcome
    if not task.problem.is_random or not has_hidden_branches(task.problem):
        return outcome
    paths = MonteCarlo().path_estimator(task)
    until = None if task.problem.horizon is not None else paths.first(budget).until
    everywhere = np.ones(len(task.starts), bool)
    findings = paths.rare_outcomes(until, budget / 2).findings(outcome.solution.law, PILOT_PATHS, everywhere, None)
    name = type(estimator.given).__name__
    solution = checked_against(outcome.solution, findings, task, name)
    if (solution.error > task.tol).any() and (law := estimator.finer_law(outcome.sizes, budget / 2)) is not None:
        solution = checked_against(outcome.solution, findings, task, name, law)
    if (solution.error <= task.tol).all():
        return outcome._replace(solution=solution)
    advice = str(list(solution.errors)[-1].advice)
    return outcome._replace(solution=solution, warning=solving.missed_tolerance(task, outcome.solver, solution, advice))


def require_an_end(problem: FullProblem) -> None:
    """Raises an error if the problem has no horizon, no discount and nothing that ends a path."""
    if problem.is_open_ended and not problem.can_end_early:
        raise ModelError("The return has no end: give a horizon, a positive discount_rate, or an Absorb in boundaries.")


def estimator_of(solver: Solver, task: Task) -> Estimator:
    """Returns the solver's estimator, or raises an error that says why it cannot take the task, and which can."""
    answer = estimator_or_reason(checked(solver), task)
    if isinstance(answer, Estimator):
        return answer
    names = ", ".join(f"sp.{estimator.given!r}" for estimator in _applicable(_solver_classes(task), task))
    alternatives = f" These can: {names}." if names else ""
    raise SolverError(f"{type(solver).__name__} cannot take this: {answer}.{alternatives}")


def estimator_or_reason(solver: Solver, task: Task) -> Estimator | str:
    """Returns the solver's estimator, or the reason why it cannot take the task.

    It raises no error for a refusal, so callers can use it to choose among solvers. The reason is the first of these:
    the model has a feature that `takes` does not list; the solver is for the other kind of problem; its `unsupported`
    refuses; or its estimator's does. `takes` and the solver's `unsupported` describe an SDE, so a chain skips them.
    """
    if not task.is_chain and (reason := not_taken(solver.takes, task)):
        return reason

    if isinstance(solver, BuiltIn) and type(solver).run is BuiltIn.run:  # a user's subclass may have its own `run`
        estimator = solver.estimator(task)
    else:
        estimator = None if task.is_chain else BlackBoxEstimator(solver, task)
    if estimator is None:
        return "it needs an sp.Model" if task.is_chain else "it needs an sp.MarkovChain"

    if not task.is_chain and (reason := solver.unsupported(Problem(task), task.starts)):
        return reason
    return estimator.unsupported() or estimator


def checked(solver: object) -> Solver:
    """Returns the user's argument `solver`, or raises an error for a usual slip in defining or passing one."""
    if isinstance(solver, type) and issubclass(solver, Solver):
        raise ValueError(f"solver must be an instance, and not a class: give {solver.__name__}().")
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an sp.Solver, such as sp.MonteCarlo() or sp.HJB(); got {solver!r}.")

    name = type(solver).__name__
    if _has_unprocessed_fields(type(solver)):
        raise ValueError(f"{name} has sizes, and is no dataclass: put @dataclasses.dataclass(frozen=True) above it.")
    if isinstance(solver.takes, str):
        raise ValueError(f"{name}.takes must be a tuple of names: give ({solver.takes!r},).")
    for taken in solver.takes:
        if taken not in CAPABILITIES:
            raise ValueError(f"{name}.takes has {taken!r}, which is unknown. {suggestion(taken, CAPABILITIES)}")
    if not isinstance(solver, BuiltIn):
        Solver.__post_init__(solver)  # this checks the sizes, and a user's own `__post_init__` may not have called it
    return solver


def _has_unprocessed_fields(solver_class: type[Solver]) -> bool:
    """Returns whether an attribute of the class is still a `Field`, which `dataclass` would have replaced."""
    return any(isinstance(getattr(solver_class, name, None), dataclasses.Field) for name in dir(solver_class))


def _rare_target(solver: Solver, task: Task, budget: float, progress: bool | None) -> Outcome | None:
    """Returns the outcome of steering or splitting paths, if the solver is Monte Carlo and the target is too rare.

    `is_rare_target` decides that, unless the user gave `splitting`. A traced task is never rare, since the decision
    needs values, and nor is the task of a subclass of `MonteCarlo`. Once the target counts as rare, a refusal is raised
    as an error, and no other solver is tried.
    """
    if type(solver) is not MonteCarlo or task.is_traced:
        return None
    if task.is_chain or not isinstance(task.target, Probability | Quantile | CVaR):
        if solver.splitting:
            raise ValueError("splitting=True needs a Model, and a target that is a Probability, Quantile or CVaR.")
        return None
    plain = solver.path_estimator(task)
    if not is_rare_target(plain, solver.splitting, budget):
        return None
    if not solver.splitting or not task.problem.moves_at_random:  # the copies of such a path could not part
        outcome = steered_target(plain, budget)
        if outcome is not None or not task.problem.moves_at_random:
            return outcome
    estimator = RareEstimator(solver, task, plain, FarTarget(task.target))
    if reason := solver.unsupported(Problem(task), task.starts) or estimator.unsupported():
        raise SolverError(f"MonteCarlo cannot take this: {reason}.")
    return solving.solve(estimator, budget, progress)


def _cheapest_first(task: Task, budget: float) -> list[Estimator]:
    """Returns the estimators to try in turn, where the user gave no solver."""
    candidates = _applicable(_solver_classes(task)[:_AUTOMATIC], task)
    if not candidates:
        candidates = [estimator_of(MonteCarlo(), task)]  # which raises the error that says why
    if task.is_traced:
        # Forecasts need values, which a traced model lacks. The first candidate is Monte Carlo, if that applies.
        return candidates[:1]
    if generator := _cheaper_generator_form(task, candidates[0], budget):
        candidates.append(generator)
    if len(candidates) == 1:  # a forecast may cost a trial run, so none is made where there is no choice
        return candidates
    return sorted(candidates, key=lambda estimator: estimator.forecast())


def _cheaper_generator_form(task: Task, rival: Estimator, budget: float) -> GeneratorEstimator | None:
    """Returns the estimator of `JKO` in generator form, if it suits the task and should cost less than the rival.

    It is considered for whole laws in the dimensions that no grid reaches, since its work hardly grows with the starts.
    """
    if task.is_chain or task.target or task.problem.dimension <= 2:
        return None
    generator = estimator_or_reason(JKO(form="generator"), task)
    if not isinstance(generator, GeneratorEstimator):
        return None
    is_cheaper = generator.forecast() < min(rival.forecast(), budget)
    # `holds_the_law` simulates paths, so it is asked last.
    return generator if is_cheaper and generator.holds_the_law(budget) else None


def _forms_of(solver: Solver, task: Task, budget: float) -> list[Estimator]:
    """Returns the estimators of a given solver, to try in turn.

    There are two only for a flow or `SketchDP` whose `form` was left out: the generator form, and then transitions.

    The generator form is skipped if Monte Carlo shows a law that it cannot hold. That test needs values, so a traced
    task keeps the first form.
    """
    first = estimator_of(solver, task)
    if not isinstance(solver, SolverWithForms) or solver.form:
        return [first]
    if not isinstance(first, GeneratorEstimator) or task.is_traced:
        return [first]
    on_transitions = estimator_or_reason(dataclasses.replace(solver, form="transitions"), task)
    if isinstance(on_transitions, str):
        return [first]
    return [first, on_transitions] if first.holds_the_law(budget) else [on_transitions]


def _least_wrong(outcomes: Sequence[Outcome], tol: float) -> Outcome:
    """Returns the best of several outcomes that all missed the tolerance, which is as a rule that of least error.

    A grid that cut off too many states comes last, since it is wrong even in the middle of the law, as paths are not.
    So does a method that is known to miss an outcome, by an amount that may be far above its error.
    """

    def rank(outcome: Outcome) -> tuple[bool, float]:
        solution = outcome.solution
        grave_sources = [source for source in solution.errors if source == REGION or source.is_a_floor]
        return any(solution.worst(source) > tol for source in grave_sources), np.max(solution.error)

    return min(outcomes, key=rank)


def _solver_classes(task: Task) -> tuple[type[BuiltIn], ...]:
    """Returns the built-in solvers for the task's kind of problem, which is a chain or an SDE."""
    return _FOR_CHAINS if task.is_chain else FOR_MODELS


def _applicable(solver_classes: Sequence[type[BuiltIn]], task: Task) -> list[Estimator]:
    """Returns the estimators of those solvers that can take the task, with all their arguments left out."""
    answers = (estimator_or_reason(solver_class(), task) for solver_class in solver_classes)
    return [answer for answer in answers if isinstance(answer, Estimator)]
