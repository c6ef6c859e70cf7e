"""The gradient along simulated paths, which is sound if a path's return is continuous in the policy."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Adam
from sdeprob.accuracy.gradients import bias_of_gradients
from sdeprob.control.spans import growth_of
from sdeprob.control.task import ControlTask
from sdeprob.control.training.first_policy import Start
from sdeprob.control.training.rollouts import Rollouts
from sdeprob.control.training.trainable import Trainable
from sdeprob.problem.build import build_problem
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.values import Function
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.solvers.monte_carlo.saved import observe

_UPDATES = 400  # in all, at an effort of 1
_LEARNING_RATE = 0.005  # from a policy that is a feedback already
_RATE_FROM_A_CONSTANT = 0.03
_USUAL_COST = 1e6  # arithmetic operations in a path, for which the numbers of updates and of paths are meant
_LARGEST_BONUS = 5.0  # the factor on the updates and the paths, where paths are cheaper
_PATHS = 128  # in each update, for the mean
_TAIL_SHARE = 0.25  # a CVaR gets enough paths for its tail to hold this share of that number
_MOST_PATHS = 4096  # in each update, however small the CVaR's level
_STEPS_PER_TIME_SCALE = 1.5  # the least number of steps in the time scale of the drift
_LEEWAY = 1.5  # the factor by which the steps may later fall short of that
_FEWEST_STEPS = 32
_MOST_STEPS = 512
_STEP_COST = 500  # arithmetic operations in a step, beside those of the coefficients
_STAGES_OF_A_STEP = 3  # at each of which the coefficients are read
_LEAST_SPREAD = 0.01  # the share of the mean return that is added to its deviation, in case that is 0


def is_sound(task: ControlTask, policy: Function) -> bool:
    """Returns whether the paths' own gradients miss no term."""
    problem = task.open_problem
    # Listed actions are mixed to give a gradient, and a mixture has no action at any one instant.
    if task.has_listed_actions and task.reads_action((problem.payments, problem.jumps)):
        return False
    return bias_of_gradients(build_problem(task.model._with_policy(policy))) is None


class PathwiseGradient:
    """Differentiates fresh paths in reverse, for each update."""

    largest_rate = np.inf  # to which the loop may raise the learning rate

    def __init__(self, task: ControlTask, start: Start, rng: np.random.Generator):
        self._task = task
        self._rollouts = start.rollouts
        self._rng = rng
        # Cheap paths buy more of them, and more updates.
        bonus = float(np.clip(_USUAL_COST / _path_cost(task, start), 1, _LARGEST_BONUS))
        self._paths = min(round(_PATHS * max(_TAIL_SHARE / task.objective.alpha, bonus)), _MOST_PATHS)
        self.updates = round(_UPDATES * bonus)
        # A path that runs away has a huge gradient, which says little, so gradients are clipped.
        self.adam = Adam(rate=_RATE_FROM_A_CONSTANT if start.is_constant else _LEARNING_RATE, memory=0.95, clip=1.0)
        self._steps = 0
        # The model's functions are traced within this program, and may read a global that changes before the next call
        # of `optimize_policy`. So each instance compiles a function of its own.
        self._compiled = eqx.filter_jit(lambda *arguments: _gradient(task, *arguments))

    def begin_stage(self, policy: Function, share_done: float) -> None:
        """Chooses enough steps to resolve the drift. Each number is compiled anew, so it is seldom raised."""
        rollouts = self._rollouts
        if _STEPS_PER_TIME_SCALE * rollouts.drift_rate * rollouts.span >= _LEEWAY * self._steps:
            self._steps = _steps_for(rollouts)
        growth = growth_of(self._task.timed)
        # Each piece of the timeline needs a pair of steps at least.
        for_pieces = round(_FEWEST_STEPS * piece_weights(rollouts.timeline, growth, _FEWEST_STEPS / 2).sum())
        self._grid = TimeGrid.over(rollouts.timeline, max(self._steps, for_pieces), growth)

    def __call__(self, trainable: Trainable, weights: Any) -> Any:
        starts = self._task.starts(self._paths, self._rng)
        key_data = self._rng.integers(2**32, size=2, dtype=np.uint32)
        return self._compiled(trainable, weights, self._grid, starts, key_data, int(self._grid.pairs))


def _steps_for(rollouts: Rollouts) -> int:
    """Returns a power of two of steps that resolves the drift on the latest paths."""
    wanted = max(_STEPS_PER_TIME_SCALE * rollouts.drift_rate * rollouts.span, 1)
    return int(np.clip(2 ** np.ceil(np.log2(wanted)), _FEWEST_STEPS, _MOST_STEPS))


def _path_cost(task: ControlTask, start: Start) -> float:
    """Returns a rough count of the arithmetic operations in a path."""
    problem = build_problem(task.model._with_policy(start.trainable.policy))
    rollouts = start.rollouts
    rollouts.adapt(start.trainable.policy)
    steps = max(_steps_for(rollouts), 2 * rollouts.timeline.pieces)
    for_a_step = _STEP_COST + _STAGES_OF_A_STEP * sum(coefficient.program.cost for coefficient in problem.continuous)
    for_a_date = sum(coefficient.program.cost for coefficient in coefficients_in(problem.dated))
    return steps * for_a_step + rollouts.timeline.is_date.sum() * for_a_date


def _returns(problem: FullProblem, state: PathState) -> Array:
    return observe(problem, state).value


def _gradient(
    task: ControlTask,
    trainable: Trainable,
    weights: Any,
    grid: TimeGrid,
    starts: Float[Array, "d path"],
    key_data: Array,
    pairs: int,
) -> Any:
    """Returns the gradient of the objective, in units of the returns' spread.

    `pairs` is the number of pairs of steps in the grid. It is static, so that paths can be differentiated in reverse.
    """
    objective = task.objective
    numbers = np.arange(starts.shape[1], dtype=np.uint32)

    def utility(weights: Any) -> Array:
        problem = task.from_its_starts(build_problem(task.model._with_policy(trainable.with_weights(weights))))
        simulation = Simulation(problem, grid, NoiseSource(key_data), np.array([pairs]))
        (returns,) = simulate_batch(simulation, starts, numbers, Platen(), _returns, pairs)  # at the one save time
        gains = objective.sense * returns
        # The spread is held constant in the gradient, or training would also gain by changing it.
        held = jax.lax.stop_gradient(gains)
        spread = held.std() + _LEAST_SPREAD * abs(held.mean())
        threshold = objective.threshold(held)
        shortfalls = jnp.where(held <= threshold, threshold - gains, 0)
        return jnp.mean(objective.utility(gains, shortfalls)) / jnp.where(spread > 0, spread, 1)

    return jax.grad(utility)(weights)
