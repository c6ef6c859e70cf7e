"""Checking that no coefficient takes an index out of range where paths go.

`problem/lookups.py` tries each coefficient at scattered points. An index that fails at one of those may still be sound
in every state that a path can reach. So here a few paths are simulated, and the indices are checked along them.

JAX raises no error for an index that is out of range, so without this check the law would be silently wrong.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, ArrayLike, Tree, is_traced
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.errors import SolverError
from sdeprob.problem.lookups import (
    IndexOutOfRange,
    check_dates,
    lookups_of,
    misread,
    misreads_on_dates,
    refuse,
    scattered,
)
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Traced
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_all, simulate_traced
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo.planning import path_sizes, plan_simulation
from sdeprob.solvers.monte_carlo.solver import MonteCarlo

_PATHS = 256  # from each start
_TRACED_PATHS = 64  # from each start, in a traced call, where they add to the cost of every evaluation
_STARTS = 4  # that are spread evenly through the task's
_SAVES = 128  # times at which each path is checked
_TOL = 0.1  # of the rough solution that chooses the paths' steps and cut
_BUDGET = 2.0  # nominal seconds, for that solution
_FADED = 1e-4  # a discount factor below which nothing matters
_MOMENT = 1e-9  # as a share of the time elapsed


def check_lookups_on_paths(task: Task, end: float | None = None) -> None:
    """Raises a `ModelError` if a coefficient takes an index out of range on a path or on a date, up to `end` if given.

    Paths are simulated only if an index could be out of range somewhere, or if they must show which dates matter.

    A traced task has no values to look at, and is left to `with_misreads_as_nan`. Nothing is checked if no horizon,
    discount, absorber or `end` limits the time, since there is then no last time up to which an index must hold.
    """
    problem = task.problem
    indexing = [coefficient for coefficient in problem.coefficients if lookups_of(coefficient.program)]
    has_no_end = problem.is_open_ended and not problem.can_end_early and end is None
    if task.is_traced or not indexing or has_no_end:
        return
    if end is not None:  # it stands in for the horizon, at which nothing is then paid
        problem = dataclasses.replace(problem, horizon=np.asarray(end), terminal=None)
    is_suspect = any(scattered(coefficient, problem, task.starts[0]).matters.any() for coefficient in indexing)
    if not is_suspect and not problem.dated:
        return

    task = Task(problem, task.starts[_spread_rows(task)], _TOL, task.key)
    last_time = problem.horizon
    # Paths are needed to check a suspect index, or with no horizon, to find the last time at which a date matters.
    if is_suspect or last_time is None:
        try:
            sizes = solve(MonteCarlo(paths=_PATHS).estimator(task), _BUDGET, progress=False).sizes
        except SolverError:  # the solver that was asked for will say why
            return
        last_time = _check_paths(task, sizes)
    check_dates(problem, task.starts[0], float(last_time))


def with_misreads_as_nan(outcome: Outcome) -> Outcome:
    """Returns a traced outcome whose laws are NaN, and whose error is infinite, if an index is out of range.

    A traced call can raise no error. The flag is computed with the result, from the dates and from a few paths.
    """
    task = outcome.task
    if not any(lookups_of(coefficient.program) for coefficient in task.problem.coefficients):
        return outcome
    task = task._replace(problem=_without_derivatives(task.problem), starts=_without_derivatives(task.starts))
    is_misread = jnp.any(jnp.array([False, *_traced_misreads(task, outcome)]))
    # A factor makes the gradients NaN too, where a selection would make them 0.
    factor = jnp.where(is_misread, np.nan, 1.0)
    solution = outcome.solution
    solution = solution._replace(
        law=solution.law._replace(low=factor * solution.law.low, high=factor * solution.law.high),
        draws=None if solution.draws is None else factor * solution.draws,
        errors={source: jnp.where(is_misread, np.inf, error) for source, error in solution.errors.items()},
    )
    return outcome._replace(solution=solution)


def _without_derivatives(tree: Tree) -> Tree:
    """Stops the gradient of each traced leaf. The others stay concrete, which `stop_gradient` would not leave them."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def _traced_misreads(task: Task, outcome: Outcome) -> Iterator[Array]:
    """Yields, for each coefficient that takes an index, whether it misreads on a date or on a path."""
    problem = task.problem
    if problem.horizon is not None and not is_traced(problem.t0, problem.horizon, problem.schedules):
        for _, misreads, _ in misreads_on_dates(problem, task.starts[0], float(problem.horizon)):
            yield jnp.any(misreads.matters)

    if isinstance(outcome.solver, MonteCarlo):
        sizes = outcome.sizes
    elif problem.horizon is not None or problem.discount_rate is not None:
        sizes = path_sizes(_PATHS, 2 * _SAVES)
    else:  # nothing says for how long paths would have to be followed
        return
    simulation = _saving_often(task, sizes)
    starts = jnp.asarray(task.starts)[_spread_rows(task)]
    _, on_paths = simulate_traced(simulation, starts, _TRACED_PATHS, Platen(), _observe, levels=1)
    for misreads in on_paths:
        yield jnp.any(misreads.matters)


def _spread_rows(task: Task) -> np.ndarray:
    return np.unique(np.linspace(0, len(task.starts) - 1, _STARTS).astype(int))


def _saving_often(task: Task, sizes: Sizes) -> Simulation:
    """Returns the simulation at these sizes, with `_SAVES` save times from its start to its end."""
    plan = plan_simulation(task, sizes)
    return plan.simulation._replace(save_pairs=np.rint(np.linspace(0, plan.pairs, _SAVES)).astype(int))


def _check_paths(task: Task, sizes: Sizes) -> float:
    """Refuses an index that is out of range on a path. Returns the last time at which any path still matters."""
    problem = task.problem
    simulation = _saving_often(task, sizes)
    observed = simulate_all(simulation, task.starts, range(_PATHS), Platen(), _observe, lambda saved: saved.always)
    # The axes of the starts and of the paths become one.
    times, misreads = jax.tree.map(lambda array: array.reshape(*array.shape[:-2], -1), observed)
    for (coefficient, _), its_misreads in zip(_indexing_coefficients(problem), misreads, strict=True):
        refuse(coefficient, its_misreads, times)
    return max(problem.t0, times.max())


def _indexing_coefficients(problem: FullProblem, state: PathState | None = None) -> list[tuple[Traced, ArrayLike]]:
    """Returns each coefficient that takes an index, with whether the path in this state uses it.

    With no state it returns the same coefficients in the same order, and the flags mean nothing. `_check_paths` relies
    on that order to match them with what `_observe` found.

    For example, an absorber's payment is used only by a path that ended there, so its index may be out of range in any
    other state. Payments on dates are left to `check_dates`.
    """
    is_alive = True if state is None else state.is_alive
    ending = 0 if state is None else state.ending
    elapsed = 0.0 if state is None else state.elapsed

    barriers = [barrier.excess for barrier in problem.barriers]
    walls = [reflector.level for reflector in problem.reflectors]
    rates = (problem.declared_drift, problem.noise, problem.reward, problem.discount_rate)
    uses: list[tuple[object, ArrayLike]] = [((rates, problem.tracks, barriers, walls), is_alive)]
    for index, absorber in enumerate(problem.absorbers):
        uses.append((absorber.payment.draw, ending == index))
    for jump in problem.jumps:
        can_jump = state is None or jump.rate(problem.confined(state.point(problem))) > 0
        uses.append((jump.rate, is_alive))
        uses.append(((jump.size.draw, jump.reward.draw), is_alive & can_jump))
    if problem.terminal is not None:
        assert problem.horizon is not None
        uses.append((problem.terminal.draw, is_alive & (elapsed >= problem.horizon - problem.t0)))

    return [
        (coefficient, is_used)
        for part, is_used in uses
        for coefficient in coefficients_in(part)
        if lookups_of(coefficient.program)
    ]


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, list[IndexOutOfRange]]:
    """Returns a path's time, and for each of `_indexing_coefficients` its first index that is out of range there.

    Once the discount has faded, the time counts as `t0`, and no index matters.
    """
    point = problem.confined(state.point(problem))
    key_data = jnp.stack(state.origin.key_data)
    # A table may end just where time does, so what acts all the time is read a moment earlier.
    moment = _MOMENT * state.elapsed
    earlier = point._replace(t=point.t - moment, x=point.x - moment * problem.declared_drift(point))
    # A jump's reward may read the jump's size, which is drawn from another key.
    jump_sizes = {id(jump.reward.draw): jump.size.draw(point, ~key_data) for jump in problem.jumps}
    still_matters = state.discount > _FADED

    misreads = []
    for coefficient, is_used in _indexing_coefficients(problem, state):
        is_payment = any(coefficient is payment.draw for payment in problem.payments)
        read_at = point if is_payment else earlier
        first = misread(coefficient, problem, read_at.t, read_at.flat, key_data, jump_sizes.get(id(coefficient)))
        misreads.append(first._replace(matters=first.matters & is_used & still_matters))
    return jnp.where(still_matters, point.t, problem.t0), misreads
