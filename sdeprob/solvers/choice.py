"""The list of solvers, and the choice among them."""

import dataclasses
from typing import Any

import numpy as np

from sdeprob.errors import ModelError, SolverError, UndefinedCoefficientError
from sdeprob.problem.finite import FiniteProblem
from sdeprob.problem.problem import Problem
from sdeprob.solvers.base import Solver, Task
from sdeprob.solvers.finite import CategoricalDP, ChainMonteCarlo, ChainSketchDP, SketchTD
from sdeprob.solvers.flows import JKO, SVGD, Langevin
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.neural import NeuralQuantiles
from sdeprob.solvers.refiner import Outcome, refine
from sdeprob.solvers.sketch_dp import SketchDP

FOR_MODELS: tuple[type[Solver], ...] = (MonteCarlo, HJB, SketchDP, JKO, SVGD, Langevin, NeuralQuantiles)
_FOR_CHAINS: tuple[type[Solver], ...] = (ChainMonteCarlo, ChainSketchDP, CategoricalDP, SketchTD)
_AUTOMATIC = 2  # of each list; the later ones were never the cheapest in the benchmarks
SOLVERS = {kind._name: kind for kind in FOR_MODELS + _FOR_CHAINS[_AUTOMATIC:]}


def applicable(task: Task) -> list[Solver]:
    """Each solver that can take the task, with no size given."""
    return [kind() for kind in _kinds(task) if not kind()._objection(task)]


def require_an_end(problem: Problem) -> None:
    if problem.is_open_ended and not problem.absorbers:
        raise ModelError("The return has no end: give a horizon, a positive discount_rate, or an Absorb in boundaries.")


def solve(solver: Any, task: Task, budget: float, progress: bool | None) -> Outcome:
    """Run the given solver, or with `None` the cheapest, and then the next if that cannot converge."""
    if not isinstance(task.problem, FiniteProblem):
        require_an_end(task.problem)
    if solver is not None:
        outcome = refine(_able(solver, task), task, budget, progress)
    else:
        outcome = _first_to_converge(candidates(task), task, budget, progress)
    return outcome._replace(solver=_as(SOLVERS[outcome.solver._name], outcome.solver))


def candidates(task: Task) -> list[Solver]:
    """The solvers to try, cheapest first."""
    kinds = _kinds(task)[:_AUTOMATIC]
    able = [kind() for kind in kinds if not kind()._objection(task)] or [_able(kinds[0](), task)]
    return able[:1] if task.is_traced else sorted(able, key=lambda solver: solver._forecast(task))


def _kinds(task: Task) -> tuple[type[Solver], ...]:
    return _FOR_CHAINS if isinstance(task.problem, FiniteProblem) else FOR_MODELS


def _as(kind: type[Solver], solver: Solver) -> Solver:
    return kind(**{field.name: getattr(solver, field.name) for field in dataclasses.fields(solver)})


def _able(solver: Any, task: Task) -> Solver:
    """The solver in its form for this kind of problem."""
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be one of {', '.join(f'sp.{name}()' for name in SOLVERS)}; got {solver!r}.")
    forms = [_as(kind, solver) for kind in _kinds(task) if kind._name == solver._name]
    other = "an sp.Model" if isinstance(task.problem, FiniteProblem) else "an sp.MarkovChain"
    if unsupported := forms[0]._objection(task) if forms else f"it needs {other}":
        names = ", ".join(f"sp.{one._name}()" for one in applicable(task))
        raise SolverError(f"{solver._name} cannot take this: {unsupported}." + (names and f" These can: {names}."))
    return forms[0]


def _first_to_converge(solvers: list[Solver], task: Task, budget: float, progress: bool | None) -> Outcome:
    outcomes, failures = [], []
    for solver in solvers:
        try:
            outcome = refine(solver, task, budget * (1 if solver is solvers[-1] else 0.7), progress)
        except UndefinedCoefficientError:
            raise
        except SolverError as error:
            failures.append((solver, error))
            continue
        if outcome.warning is None:
            return outcome
        outcomes.append(outcome)
        budget = max(budget - outcome.seconds, 0.3 * budget)
    # Paths that diverge or turn NaN are a fact about the model, which an unconverged grid does not outweigh.
    for solver, failure in failures:
        if isinstance(solver, MonteCarlo):
            raise failure
    if not outcomes:
        raise failures[0][1]
    return min(outcomes, key=lambda outcome: _doubt(outcome, task))


def _doubt(outcome: Outcome, task: Task) -> tuple[bool, float]:
    """A grid that cut off too much is wrong even in the middle of the law, as paths are not."""
    solution = outcome.solution
    return bool(np.max(solution.errors.get("region", 0.0)) > task.tol), float(solution.error.max())
