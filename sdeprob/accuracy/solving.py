"""Taking one estimator to its task's tolerance, or running it once under a transformation."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.devices import call_on_the_host
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob._tracing.jaxprs import without_gradient
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.gradients import with_first_order_only
from sdeprob.accuracy.refinement import first_run_limit, refine
from sdeprob.accuracy.sizes import Sizes, count_of, sizes_of
from sdeprob.accuracy.solution import ALL_SOURCES, STOPPING_RULE, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import BudgetError, SolverError, warn
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, padded
from sdeprob.laws.returns import Returns

_CELLS_FROM_THE_HOST = 512  # of each law, since a callback must declare its shapes before it runs


class Outcome(NamedTuple):
    """The last run of a solver.

    Attributes:
        task: What the solver was asked.
        solver: The given solver, with that run's `sizes` filled in.
        sizes: The sizes of that run.
        solution: What it found.
        seconds: The nominal time of all the runs.
        warning: Why the tolerance was missed, and what to raise. It is `None` if the tolerance was met.
    """

    task: Task
    solver: Solver
    sizes: Sizes
    solution: Solution
    seconds: float = 0.0
    warning: str | None = None

    @property
    def converged(self) -> bool:
        """Whether the tolerance was met. A traced run, whose error is not known yet, counts as having met it."""
        return self.warning is None

    def as_returns(self, shape: tuple[int, ...]) -> Returns:
        """Returns the result that users see, as a batch of this shape, and warns if it missed the tolerance."""
        if self.warning:
            warn(self.warning)
        return self.solution.as_returns(self.task, self.solver, shape)


def solve(estimator: Estimator, budget: float, progress: bool | None) -> Outcome:
    """Grows the estimator's sizes until its error meets the tolerance, or the budget is spent."""
    task = estimator.task
    first = estimator.first(budget)
    # Traced errors cannot steer a loop in Python, so there is one run, at the sizes that the user fixed.
    if task.is_traced:
        solution = traced_run(estimator, first).with_shortfall(task).for_target(task)
        law, draws = with_first_order_only(task.problem, (solution.law, solution.draws))
        return Outcome(task, estimator.solver_at(first), first, solution._replace(law=law, draws=draws))

    def run(sizes: Sizes, report: OnProgress) -> Solution:
        return estimator.run(sizes, report).with_shortfall(task).for_target(task)

    def finer(sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return None if _is_out_of_reach(task, solution) else estimator.finer(sizes, solution, budget)

    # If the user gave any size, the first run is made whatever it costs. The budget still limits the later runs.
    is_sized = any(count_of(estimator.given, name) for name in sizes_of(estimator.given))
    limit = math.inf if is_sized else first_run_limit(budget)
    if (needed := estimator.seconds(first)) > limit:
        solver = estimator.solver_at(first)
        raise BudgetError(f"{solver!r} needs about {needed:.2g} s for its coarsest run: raise budget to that.")
    sizes, solution, seconds, converged = refine(
        first,
        run,
        finer,
        task.tol,
        seconds=estimator.seconds,
        budget=budget,
        progress=progress,
        first_limit=limit,
        label=lambda sizes: repr(estimator.solver_at(sizes)),
    )
    warning = None if converged else _warning(estimator, sizes, solution)
    return Outcome(task, estimator.solver_at(sizes), sizes, solution, seconds, warning)


def traced_run(estimator: Estimator, sizes: Sizes) -> Solution:
    """Returns one run under `jit`, `vmap` or `grad`. An estimator that is not pure JAX runs on the host.

    A run on the host has no gradient, and only its law and its total error come back through the callback.
    """
    if estimator.is_traceable:
        return estimator.run(sizes, no_progress)
    task = estimator.task
    solver = estimator.solver_at(sizes)
    dtype = jnp.result_type(float)

    def on_the_host(problem: Any, starts: Any, key: Any) -> tuple[QuantileFunction, np.ndarray]:
        """Runs the estimator in float64 on concrete values, and returns its laws and errors in the declared shapes."""
        problem, starts = jax.tree.map(_in_float64, (problem, starts))
        concrete = task._replace(problem=problem, starts=starts, key=np.asarray(key), is_traced=False)
        with jax.enable_x64(True):
            solution = dataclasses.replace(estimator, given=solver, task=concrete).run(sizes, no_progress)
        law = padded(rebinned(solution.law, _CELLS_FROM_THE_HOST), _CELLS_FROM_THE_HOST)
        return jax.tree.map(lambda array: np.asarray(array, dtype), (law, solution.error))

    def for_each_start(*shape: int) -> Any:
        return jax.ShapeDtypeStruct((len(task.starts), *shape), dtype)

    cells = for_each_start(_CELLS_FROM_THE_HOST)
    law_shapes = QuantileFunction(edges=for_each_start(_CELLS_FROM_THE_HOST + 1), low=cells, high=cells)
    refusal = SolverError(
        f"{type(solver).__name__} has no gradient: differentiate sp.MonteCarlo, with its sizes fixed."
    )
    inputs = without_gradient((task.problem, task.starts, task.key), refusal)
    law, error = call_on_the_host(on_the_host, (law_shapes, for_each_start()), *inputs)
    return Solution(law, {ALL_SOURCES: error})


def _in_float64(leaf: object) -> np.ndarray:
    """Returns a leaf as a NumPy array, which is in float64 if it holds floats."""
    array = np.asarray(leaf)
    return array.astype(float) if array.dtype.kind == "f" else array


def _is_out_of_reach(task: Task, solution: Solution) -> bool:
    """Returns whether more work is futile: only `rtol` is given, and no value that misses it can be told from 0."""
    if not (task.bound and task.target) or solution.error_unit is None:
        return False
    value = task.target._of(solution.law)
    bar = solution.error * solution.error_unit
    is_zero = task.bound.is_out_of_reach(value, bar, task.target._reach(solution.law))
    return bool((is_zero | (solution.error <= task.tol)).all())


def _warning(estimator: Estimator, sizes: Sizes, solution: Solution) -> str:
    is_of_the_rule = max(solution.errors, key=solution.worst) is STOPPING_RULE
    advice = str(STOPPING_RULE.advice) if is_of_the_rule else estimator.advice(sizes, solution)
    return missed_tolerance(estimator.task, estimator.solver_at(sizes), solution, advice)


def missed_tolerance(task: Task, solver: Solver, solution: Solution, advice: str) -> str:
    """Returns the message for a missed tolerance, with the errors at the worst start, and this advice."""
    start = int(np.argmax(solution.error))
    unit = 1.0 if solution.error_unit is None else solution.error_unit[start]
    errors = {source.label: unit * error[start] for source, error in solution.errors.items() if error[start]}
    total = float(sum(errors.values()))
    by_source = ", ".join(f"{label} {error:.2g}" for label, error in errors.items())

    goal = str(task.bound) if task.bound else f"tol={task.tol:g}"
    if task.target:
        goal += f" on {task.target}"
    advice = _reworded(advice, task, solution, start, total)
    return f"{solver!r} missed {goal}: its estimated error is {total:.2g} ({by_source}). {advice}"


def _reworded(advice: str, task: Task, solution: Solution, start: int, bar: float) -> str:
    """Returns an estimator's advice, put in terms of `atol` or `rtol` if the user gave those.

    `start` is the index of the worst start, and `bar` is the target's error bar there.
    """
    if task.bound is None:
        return advice
    # Advice that a source carries names a cause of its own, which giving `atol` would not mend.
    has_special_advice = any(source.advice and solution.worst(source) for source in solution.errors)
    if task.target and not has_special_advice:
        value = task.target._of(solution.law)[start]
        reach = task.target._reach(solution.law)[start]
        if task.bound.may_be_share_of_zero(value, bar, reach):
            return "It cannot be told from 0, of which no rtol can be met: give atol."
    # Estimators word their advice in terms of `tol`, as in "Raise budget or tol."
    return advice.replace(" tol", " atol" if task.bound.atol else " rtol")
