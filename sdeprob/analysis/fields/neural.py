"""A field that a quantile network holds, in place of a table."""

from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.networks import Network
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.analysis.fields.regions import checked_starts, spanning_axes, spread_over
from sdeprob.laws import files
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers import choice
from sdeprob.solvers.neural.network import QuantileNetwork, Scales
from sdeprob.solvers.neural.solver import TrainedNetwork
from sdeprob.solvers.reference import MOST_CHECKS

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
    problem = task.problem
    rng = np.random.default_rng(task.key)
    checks, times = checked_starts(problem, over, MOST_CHECKS, rng)
    pool = spread_over(over, min(_TRAINING_NUMBERS // problem.dimension, 2**16), rng)
    estimator = choice.estimator_of(solver, task._replace(starts=checks, times=times, extra_starts=pool))
    outcome = solve(estimator, budget, progress)
    trained: TrainedNetwork = outcome.solution.details
    error = float(outcome.solution.error.max())
    least_spread = trained.reference.laws.spread().min()
    return NetworkTable(spanning_axes(problem, over, start), trained.network, error, least_spread), outcome
