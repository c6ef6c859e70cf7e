"""Finding the estimator of a solver, and choosing a solver where the user gave none."""

import dataclasses
from typing import Any

import numpy as np

from sdeprob.accuracy.black_box import BlackBoxEstimator
from sdeprob.accuracy.capabilities import CAPABILITIES, not_taken
from sdeprob.accuracy.estimator import BuiltIn, Estimator, Outcome
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import BudgetError, ModelError, SolverError, UndefinedCoefficientError
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import suggestion
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator
from sdeprob.solvers.chains.categorical import CategoricalDP
from sdeprob.solvers.flows import JKO, SVGD, Langevin
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.splitting.estimator import TailEstimator
from sdeprob.solvers.neural import NeuralQuantiles
from sdeprob.solvers.sketch_dp.chain import SketchTD
from sdeprob.solvers.sketch_dp.solver import SketchDP

FOR_MODELS: tuple[type[BuiltIn], ...] = (MonteCarlo, HJB, SketchDP, JKO, SVGD, Langevin, NeuralQuantiles)
_FOR_CHAINS: tuple[type[BuiltIn], ...] = (MonteCarlo, SketchDP, CategoricalDP, SketchTD)
_AUTOMATIC = 2  # of each list; the later ones were never the cheapest in the benchmarks


def require_an_end(problem: FullProblem) -> None:
    if problem.is_open_ended and not problem.can_end_early:
        raise ModelError("The return has no end: give a horizon, a positive discount_rate, or an Absorb in boundaries.")


def solve(solver: Any, task: Task, budget: float, progress: bool | None) -> Outcome:
    """Run the given solver, or with `None` the cheapest, and then the next if that cannot converge."""
    if not task.is_chain and not task.problem.may_settle:
        require_an_end(task.problem)
    if type(paths := MonteCarlo() if solver is None else solver) is MonteCarlo and (
        rare := TailEstimator.if_needed(paths, task, budget)
    ):
        if reason := rare.given.unsupported(Problem(task), task.starts) or rare.unsupported():
            raise SolverError(f"MonteCarlo cannot take this: {reason}.")
        return rare.solve(budget, progress)
    if solver is None and task.of_a_part:  # only paths give the parts' joint law
        solver = MonteCarlo()
    if solver is not None:
        estimators = forms_of(solver, task, budget)
        return (
            _first_to_converge(estimators, budget, progress)
            if estimators[1:]
            else estimators[0].solve(budget, progress)
        )
    able = _applicable(_kinds(task)[:_AUTOMATIC], task) or [estimator_of(MonteCarlo(), task)]
    if not (task.is_chain or task.is_traced or task.target) and task.problem.dimension > 2:
        # The generator form's work hardly grows with the starts.
        generator = estimator_or_reason(JKO(form="generator"), task)
        if isinstance(generator, GeneratorEstimator) and generator.forecast() < min(able[0].forecast(), budget):
            able += [generator] if generator.holds_the_law(budget) else []
    ordered = able[:1] if task.is_traced or not able[1:] else sorted(able, key=lambda estimator: estimator.forecast())
    return _first_to_converge(ordered, budget, progress)


def forms_of(solver: Any, task: Task, budget: float) -> list[Estimator]:
    """Those to try in turn. With no `form` given, transitions take over where the generator form fails."""
    first = estimator_of(solver, task)
    if not isinstance(first, GeneratorEstimator) or solver.form or task.is_traced:
        return [first]
    if isinstance(second := estimator_or_reason(dataclasses.replace(solver, form="transitions"), task), str):
        return [first]
    return [first, second] if first.holds_the_law(budget) else [second]


def estimator_of(solver: Any, task: Task) -> Estimator:
    """Or an error that says why the solver cannot take the task, and which can."""
    if isinstance(found := estimator_or_reason(checked(solver), task), str):
        names = ", ".join(f"sp.{estimator.given!r}" for estimator in _applicable(_kinds(task), task))
        raise SolverError(f"{type(solver).__name__} cannot take this: {found}." + (names and f" These can: {names}."))
    return found


def estimator_or_reason(solver: Solver, task: Task) -> Estimator | str:
    is_chain = task.is_chain
    if not is_chain and (reason := not_taken(solver.takes, task)):
        return reason
    if isinstance(solver, BuiltIn) and type(solver).run is BuiltIn.run:
        estimator = solver._estimator(task)
    else:
        estimator = None if is_chain else BlackBoxEstimator(solver, task)
    if estimator is None:
        return f"it needs an sp.{'Model' if is_chain else 'MarkovChain'}"
    reason = None if is_chain else solver.unsupported(Problem(task), task.starts)
    return reason or estimator.unsupported() or estimator


def checked(solver: Any) -> Solver:
    if isinstance(solver, type) and issubclass(solver, Solver):
        raise ValueError(f"solver must be an instance, and not a class: give {solver.__name__}().")
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an sp.Solver, such as sp.MonteCarlo() or sp.HJB(); got {solver!r}.")
    name = type(solver).__name__
    if any(isinstance(getattr(type(solver), key, None), dataclasses.Field) for key in dir(solver)):
        raise ValueError(f"{name} has sizes, and is no dataclass: put @dataclasses.dataclass(frozen=True) above it.")
    if isinstance(solver.takes, str):
        raise ValueError(f"{name}.takes must be a tuple of names: give ({solver.takes!r},).")
    for unknown in set(solver.takes) - set(CAPABILITIES):
        raise ValueError(f"{name}.takes has {unknown!r}, which is unknown. {suggestion(unknown, CAPABILITIES)}")
    if not isinstance(solver, BuiltIn):
        Solver.__post_init__(solver)  # a `__post_init__` of its own may not have called this
    return solver


def _kinds(task: Task) -> tuple[type[BuiltIn], ...]:
    return _FOR_CHAINS if task.is_chain else FOR_MODELS


def _applicable(kinds: tuple[type[BuiltIn], ...], task: Task) -> list[Estimator]:
    return [found for kind in kinds if isinstance(found := estimator_or_reason(kind(), task), Estimator)]


def _first_to_converge(estimators: list[Estimator], budget: float, progress: bool | None) -> Outcome:
    outcomes = []
    failures = []
    for estimator in estimators:
        try:
            outcome = estimator.solve(budget * (1 if estimator is estimators[-1] else 0.7), progress)
        except UndefinedCoefficientError:
            raise
        except SolverError as error:
            failures.append((estimator, error))
            continue
        if outcome.warning is None:
            return outcome
        outcomes.append(outcome)
        budget = max(budget - outcome.seconds, 0.3 * budget)
    # Paths that diverge or turn NaN are a fact about the model, which an unconverged grid does not outweigh.
    for estimator, failure in failures:
        if isinstance(estimator.given, MonteCarlo) and not isinstance(failure, BudgetError):
            raise failure
    if not outcomes:
        raise failures[0][1]
    # A grid that cut off too much is wrong even in the middle of the law, as paths are not.
    tol = estimators[0].task.tol
    return min(outcomes, key=lambda one: (one.solution.worst(REGION) > tol, np.max(one.solution.error)))
