"""Paths that start again from many states at a later time, for nested simulation."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Task
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe


class Arrival(NamedTuple):
    """Axes `[state, path]`."""

    flat: Array  # with the running extremes, on a last axis
    paid: Array  # discounted to the restart
    weight: Array  # the discount since then, or 0 if the path has ended


def restarted(task: Task, start: float, sizes: Sizes, stream: int, end: float | None = None) -> Simulation:
    """From `start` to the horizon, or to an earlier `end` that pays nothing. Each `stream` has noise of its own.

    Consecutive paths are consecutive Sobol points, so each state's own paths are evenly spread.
    """
    problem = task.problem.restarted(start)
    if end is not None:
        problem = dataclasses.replace(problem, horizon=np.asarray(end, float), terminal=None)
    key = np.random.SeedSequence([*task.key, stream]).generate_state(2)
    simulation = plan_simulation(task._replace(problem=problem, key=key), sizes).simulation
    bridge = simulation.noise.bridge and simulation.noise.bridge.trimmed()._replace(scrambles=np.uint32(1))
    return simulation._replace(noise=simulation.noise._replace(bridge=bridge, stress=None))


def arrivals(simulation: Simulation, states: np.ndarray, paths: int) -> Arrival:
    found = simulate_all(simulation, states, range(paths), Platen(), _observe, shares_noise=False)
    if not np.isfinite(found.paid).all():
        raise SolverError("Paths became NaN or infinite. If a component cannot go below 0, declare it in nonnegative.")
    return found._replace(flat=np.moveaxis(found.flat, 0, -1))


def _observe(problem: FullProblem, state: PathState) -> Arrival:
    saved = observe(problem, state)
    return Arrival(problem.floored(state.point(problem)).flat, saved.value, jnp.asarray(saved.weight))
