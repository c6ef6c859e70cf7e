"""Checking the indices that coefficients take, where paths go."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import solve
from sdeprob.errors import SolverError
from sdeprob.problem.lookups import IndexOutOfRange, check_dates, lookups_of, misread, refuse, scattered
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Traced
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.solver import MonteCarlo

_PATHS = 256
_STARTS = 4
_LOOKS = 128
_FADED = 1e-4  # a discount below which nothing matters


def check_lookups_on_paths(task: Task, end: float | None = None) -> None:
    """Up to `end`, if that is given. Paths are simulated only if an index could be out of range somewhere."""
    problem = task.problem
    indexing = [one for one in problem.coefficients if lookups_of(one.program)]
    if task.is_traced or not indexing or (problem.is_open_ended and not problem.can_end_early and end is None):
        return
    if end is not None:
        problem = dataclasses.replace(problem, horizon=np.asarray(end), terminal=None)
    is_suspect = any(scattered(one, problem, task.starts[0]).matters.any() for one in indexing)
    if not is_suspect and not problem.dated:
        return
    starts = task.starts[np.unique(np.linspace(0, len(task.starts) - 1, _STARTS).astype(int))]
    task = Task(problem, starts, 0.1, task.key)
    last = problem.horizon
    if is_suspect or last is None:
        try:
            sizes = solve(MonteCarlo(paths=_PATHS).estimator(task), 2.0, False).sizes
        except SolverError:  # the solver that was asked for will say why
            return
        simulation = plan_simulation(task, sizes).simulation
        saves = np.rint(np.linspace(0, simulation.save_pairs[-1], _LOOKS)).astype(int)
        looking = simulation._replace(save_pairs=saves)
        seen = simulate_all(looking, starts, range(_PATHS), Platen(), _observe, lambda saved: saved.always)
        times, found = jax.tree.map(lambda array: array.reshape(*array.shape[:-2], -1), seen)
        for (traced, _), misreads in zip(_checked(problem, None), found, strict=True):
            refuse(traced, misreads, times)
        last = max(problem.t0, times.max())
    check_dates(problem, starts[0], float(last))


def _checked(problem: FullProblem, state: PathState | None) -> list[tuple[Traced, Array]]:
    """The coefficients that take an index, and whether this path uses each."""
    is_alive, ending, elapsed = (True, 0, 0.0) if state is None else (state.is_alive, state.ending, state.elapsed)
    watched = [barrier.excess for barrier in problem.barriers], [one.level for one in problem.reflectors]
    motion = (problem.declared_drift, problem.noise, problem.reward, problem.discount_rate, problem.tracks, watched)
    uses = [(motion, is_alive), *((one.payment.draw, ending == at) for at, one in enumerate(problem.absorbers))]
    for jump in problem.jumps:
        is_possible = state is None or jump.rate(problem.confined(state.point(problem))) > 0
        uses += [(jump.rate, is_alive), ((jump.size.draw, jump.reward.draw), is_alive & is_possible)]
    if problem.terminal is not None:
        uses.append((problem.terminal.draw, is_alive & (elapsed >= problem.horizon - problem.t0)))
    return [(one, is_used) for part, is_used in uses for one in coefficients_in(part) if lookups_of(one.program)]


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, list[IndexOutOfRange]]:
    point = problem.confined(state.point(problem))
    key_data = jnp.stack(state.origin.key_data)
    # A table may end just where time does, so what acts all the time is read a moment earlier.
    moment = 1e-9 * state.elapsed
    earlier = point._replace(t=point.t - moment, x=point.x - moment * problem.declared_drift(point))
    paid = [one.draw for one in problem.payments]
    marks = {id(jump.reward.draw): jump.size.draw(point, ~key_data) for jump in problem.jumps}
    found = []
    for traced, is_used in _checked(problem, state):
        at = point if any(traced is one for one in paid) else earlier
        one = misread(traced, problem, at.t, at.flat, key_data, marks.get(id(traced)))
        found.append(one._replace(matters=one.matters & is_used & (state.discount > _FADED)))
    return jnp.where(state.discount > _FADED, point.t, problem.t0), found
