"""Finding the estimator of a solver, and choosing a solver where the user gave none."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from sdeprob.accuracy import solving
from sdeprob.accuracy.black_box import BlackBoxEstimator
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import CAPABILITIES, not_taken
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import try_in_turn
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome
from sdeprob.errors import BudgetError, ModelError, SolverError
from sdeprob.laws.statistics import CVaR, Probability, Quantile
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import suggestion
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator
from sdeprob.solvers.chains.categorical import CategoricalDP
from sdeprob.solvers.flows import JKO, SVGD, Langevin
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.splitting.estimator import RareEstimator
from sdeprob.solvers.monte_carlo.splitting.far_target import FarTarget, needs_splitting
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
    """Runs the given solver. With `None` it runs the cheapest, and then the next if that cannot converge."""
    if not task.is_chain and not task.problem.may_settle:
        require_an_end(task.problem)
    if rare := _rare_estimator(MonteCarlo() if solver is None else solver, task, budget):
        return solving.solve(rare, budget, progress)
    if solver is None and task.of_a_part:  # only paths give the parts' joint law
        solver = MonteCarlo()
    estimators = _cheapest_first(task, budget) if solver is None else _forms_of(solver, task, budget)
    methods = [partial(solving.solve, estimator, progress=progress) for estimator in estimators]
    outcomes, failures = try_in_turn(methods, budget)
    if outcomes and outcomes[-1].converged:
        return outcomes[-1]
    # Paths that diverge or turn NaN are a fact about the model, which an unconverged grid does not outweigh.
    for index, failure in failures.items():
        if isinstance(estimators[index].given, MonteCarlo) and not isinstance(failure, BudgetError):
            raise failure
    if not outcomes:
        raise failures[0]
    # A grid that cut off too much is wrong even in the middle of the law, as paths are not.
    return min(
        outcomes, key=lambda outcome: (outcome.solution.worst(REGION) > task.tol, np.max(outcome.solution.error))
    )


def estimator_of(solver: Any, task: Task) -> Estimator:
    """Returns the solver's estimator, or raises an error that says why it cannot take the task, and which can."""
    estimator = estimator_or_reason(checked(solver), task)
    if isinstance(estimator, Estimator):
        return estimator
    names = ", ".join(f"sp.{able.given!r}" for able in _applicable(_kinds(task), task))
    others = f" These can: {names}." if names else ""
    raise SolverError(f"{type(solver).__name__} cannot take this: {estimator}.{others}")


def estimator_or_reason(solver: Solver, task: Task) -> Estimator | str:
    """Returns the solver's estimator, or the reason why it cannot take the task."""
    if not task.is_chain and (reason := not_taken(solver.takes, task)):
        return reason
    if isinstance(solver, BuiltIn) and type(solver).run is BuiltIn.run:  # a user's subclass may have its own `run`
        estimator = solver.estimator(task)
    else:
        estimator = None if task.is_chain else BlackBoxEstimator(solver, task)
    if estimator is None:
        return f"it needs an sp.{'Model' if task.is_chain else 'MarkovChain'}"
    reason = None if task.is_chain else solver.unsupported(Problem(task), task.starts)
    return reason or estimator.unsupported() or estimator


def checked(solver: Any) -> Solver:
    """Returns the argument `solver`, or raises an error for a usual slip in defining or passing one."""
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


def _rare_estimator(solver: Any, task: Task, budget: float) -> RareEstimator | None:
    """Returns one if the solver is Monte Carlo, and ordinary paths would be too many for the target."""
    if type(solver) is not MonteCarlo or task.is_traced:
        return None
    if task.is_chain or not isinstance(task.target, Probability | Quantile | CVaR):
        if solver.splitting:
            raise ValueError("splitting=True needs a Model, and a target that is a Probability, Quantile or CVaR.")
        return None
    plain = solver.path_estimator(task)
    if not needs_splitting(plain, solver.splitting, budget):
        return None
    estimator = RareEstimator(solver, task, plain, FarTarget(task.target))
    if reason := solver.unsupported(Problem(task), task.starts) or estimator.unsupported():
        raise SolverError(f"MonteCarlo cannot take this: {reason}.")
    return estimator


def _cheapest_first(task: Task, budget: float) -> list[Estimator]:
    """Returns the estimators to try in turn, where the user gave no solver."""
    able = _applicable(_kinds(task)[:_AUTOMATIC], task) or [estimator_of(MonteCarlo(), task)]
    if task.is_traced:
        return able[:1]
    if not (task.is_chain or task.target) and task.problem.dimension > 2:
        # The generator form's work hardly grows with the starts.
        generator = estimator_or_reason(JKO(form="generator"), task)
        is_cheaper = isinstance(generator, GeneratorEstimator) and generator.forecast() < min(
            able[0].forecast(), budget
        )
        if is_cheaper and isinstance(generator, GeneratorEstimator) and generator.holds_the_law(budget):
            able.append(generator)
    # A forecast may cost a trial run, so none is made where there is no choice.
    return able if len(able) == 1 else sorted(able, key=lambda estimator: estimator.forecast())


def _forms_of(solver: Any, task: Task, budget: float) -> list[Estimator]:
    """Returns the solver's estimators to try in turn. With no `form`, transitions follow the generator form."""
    first = estimator_of(solver, task)
    if not isinstance(first, GeneratorEstimator) or solver.form or task.is_traced:
        return [first]
    second = estimator_or_reason(dataclasses.replace(solver, form="transitions"), task)
    if isinstance(second, str):
        return [first]
    return [first, second] if first.holds_the_law(budget) else [second]


def _kinds(task: Task) -> tuple[type[BuiltIn], ...]:
    return _FOR_CHAINS if task.is_chain else FOR_MODELS


def _applicable(kinds: tuple[type[BuiltIn], ...], task: Task) -> list[Estimator]:
    answers = (estimator_or_reason(kind(), task) for kind in kinds)
    return [answer for answer in answers if isinstance(answer, Estimator)]
