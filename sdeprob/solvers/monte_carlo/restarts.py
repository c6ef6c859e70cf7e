"""Paths that start again from many states at a later time, for nested simulation."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Task
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo.planning import independent_key, plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe


class Arrival(NamedTuple):
    """Where restarted paths end up, and what they were paid on the way.

    Attributes:
        flat: The last state, with its running extremes.
        paid: The return, discounted to the time of the restart.
        weight: The discount factor since then, or 0 if the path has ended.
    """

    flat: Float[Array, "state path d"]
    paid: Float[Array, "state path"]
    weight: Float[Array, "state path"]


def restarted(task: Task, start: float, sizes: Sizes, stream: int, end: float | None = None) -> Simulation:
    """Returns the simulation from the time `start` to the horizon, or to an earlier `end` that pays nothing.

    Each `stream` has noise of its own. There is one scramble, so consecutive paths are consecutive Sobol points, and
    each state's own paths are evenly spread.
    """
    problem = task.problem.restarted(start)
    if end is not None:
        problem = dataclasses.replace(problem, horizon=np.asarray(end, float), terminal=None)
    task = task._replace(problem=problem, key=independent_key(task.key, stream))
    simulation = plan_simulation(task, sizes).simulation
    noise = simulation.noise
    assert noise.bridge is not None
    bridge = noise.bridge.trimmed()._replace(scrambles=np.uint32(1))
    return simulation._replace(noise=noise._replace(bridge=bridge))


def arrivals(simulation: Simulation, states: Float[np.ndarray, "state d"], paths: int) -> Arrival:
    """Simulates so many paths from each state, each with noise of its own, and returns where they end up."""
    arrived = simulate_all(simulation, states, range(paths), Platen(), _observe, shares_noise=False)
    if not np.isfinite(arrived.paid).all():
        raise SolverError("Paths became NaN or infinite. If a component cannot go below 0, declare it in nonnegative.")
    # `simulate_all` gives the axes `(d, state, path)`.
    return arrived._replace(flat=np.moveaxis(arrived.flat, 0, -1))


def _observe(problem: FullProblem, state: PathState) -> Arrival:
    """Returns the arrival of one path."""
    saved = observe(problem, state)
    return Arrival(problem.floored(state.point(problem)).flat, saved.value, jnp.asarray(saved.weight))
