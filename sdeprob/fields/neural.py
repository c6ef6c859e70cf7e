"""A field that a quantile network holds, in place of a table."""

from typing import Any, NamedTuple, cast

import numpy as np

from sdeprob.arrays import divide
from sdeprob.laws import files
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.networks.network import Network
from sdeprob.paths.sample_paths import sample_paths
from sdeprob.paths.time_scales import rates_at
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers import choice
from sdeprob.solvers.estimator import Outcome
from sdeprob.solvers.neural.network import QuantileNetwork, Scales
from sdeprob.solvers.neural.solver import NeuralEstimator
from sdeprob.solvers.reference import MOST_CHECKS
from sdeprob.solvers.solution import Task
from sdeprob.timing.timeline import find_timeline

_TRAINING_NUMBERS = 2**21


class NetworkTable(NamedTuple):
    axes: tuple[np.ndarray, ...]  # the ends of time's range, and of each component's with `x0` between
    network: QuantileNetwork
    error: float
    least_spread: float  # of the laws on which that error was measured

    def at(self, points: np.ndarray) -> tuple[QuantileFunction, np.ndarray, np.ndarray]:
        """Near an ending the spread vanishes and a network's misses do not, so their share of it grows."""
        laws = self.network.laws(points)
        growth = np.maximum(divide(0.7 * self.least_spread, laws.spread(), np.inf if self.least_spread else 1), 1)
        return laws, self.error * growth, np.zeros(len(points))

    def variables(self) -> files.Variables:
        arrays = {f"weights_{name}": array for name, array in self.network.network.weights.items()}
        arrays |= {f"axis_{axis}_nodes": nodes for axis, nodes in enumerate(self.axes)}
        measured = {"error": self.error, "least_spread": self.least_spread}
        return files.with_own_dimensions(arrays | self.network.scales._asdict() | measured)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "NetworkTable":
        scales = Scales(*(arrays[name] for name in Scales._fields))
        axes = tuple(arrays[f"axis_{axis}_nodes"] for axis in range(len(scales.centre)))
        network = QuantileNetwork(Network(files.under("weights_", arrays)), scales)
        return cls(axes, network, float(arrays["error"]), float(arrays["least_spread"]))


def network_table(
    solver: Any, task: Task, over: np.ndarray, start: np.ndarray, budget: float, progress: bool | None
) -> tuple[NetworkTable, Outcome]:
    problem, rng, centre = task.problem, np.random.default_rng(task.key), np.clip(start, over[0], over[1])
    span = np.unique([problem.t0, problem.t0 if problem.horizon is None else problem.horizon])
    checks, times = _spread_over(over, MOST_CHECKS, rng), None
    if problem.dimension == 1:  # just inside a boundary the spread vanishes
        checks = np.linspace(over[0], over[1], 2 * MOST_CHECKS + 1)[1::2]
    if len(span) > 1:
        times = span[0] + np.ptp(span) * np.resize([0.0, 0.35, 0.7], MOST_CHECKS)
        # A network blurs a fast change in time, so it is also checked where there are any.
        if len(inner := find_timeline(problem, span[1], over).times[1:-1]):
            times[MOST_CHECKS // 2 :] = np.quantile(inner, np.linspace(0, 1, MOST_CHECKS // 2), method="nearest")
    pool = _spread_over(over, min(_TRAINING_NUMBERS // problem.dimension, 2**16), rng)
    estimator = cast(
        NeuralEstimator, choice.estimator_of(solver, task._replace(starts=checks, times=times, extra_starts=pool))
    )
    outcome = estimator.solve(budget, progress)
    axes = (span, *map(np.unique, np.c_[over[0], centre, over[1]]))
    error, least_spread = float(outcome.solution.error.max()), estimator.reference.laws.spread().min()
    return NetworkTable(axes, estimator.network, error, least_spread), outcome


def visited_region(problem: FullProblem, start: np.ndarray, key: np.ndarray) -> np.ndarray:
    """`[side, axis]`: where 95% of paths from the start are, over the first two lifetimes of the discount."""
    discount = rates_at(problem, start[None]).discount
    span = min(
        2 / discount if discount > 0 else np.inf, np.inf if problem.horizon is None else problem.horizon - problem.t0
    )
    times = problem.t0 + np.linspace(0, span if span < np.inf else 1.0, 9)[:-1]
    states = sample_paths(problem, start, times, 512, key)._flat[..., : len(start)].reshape(-1, len(start))
    low, high = np.quantile(states, [0.025, 0.975], axis=0)
    return np.array([np.minimum(low, start), np.maximum(high, start)])


def _spread_over(over: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Even draws in high dimension all lie on one shell, so half are drawn in towards places on the diagonal."""
    even, anchors = rng.random((count, over.shape[1])), rng.random((count, 1))
    kept = np.where(np.arange(count)[:, None] % 2, rng.random((count, 1)), 1) if over.shape[1] > 2 else 1
    return over[0] + (over[1] - over[0]) * (anchors + kept * (even - anchors))
