"""A field that a quantile network holds. It is trained on starts all over the region, and checked by Monte Carlo."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob._runtime.host_or_compiled import held_constant
from sdeprob._runtime.networks import Network
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.analysis.fields.regions import checked_starts, spanning_axes, spread_over
from sdeprob.analysis.fields.storage import restored_axes
from sdeprob.analysis.fields.table import FieldLaws
from sdeprob.laws import files
from sdeprob.solvers import choice
from sdeprob.solvers.bellman.ranges import UNBOUNDED, clipped
from sdeprob.solvers.neural.network import QuantileNetwork, Scales
from sdeprob.solvers.neural.solver import TrainedNetwork
from sdeprob.solvers.reference import MOST_CHECKS

_MOST_TRAINING_STARTS = 2**16
_MOST_TRAINING_NUMBERS = 2**21  # over all components of those starts, which makes them fewer in high dimension
_TRUSTED_SPREAD = 0.7  # of the least spread that was checked: the measured error holds for laws down to this spread


class NetworkTable(NamedTuple):
    """The laws of a field as a network, which is read and saved as a `LawTable` is.

    Attributes:
        axes: What the field covers, as `spanning_axes` gives it.
        network: It maps a time and a state to a law.
        error: The largest error at the starts that were checked, as a share of the spread.
        least_spread: The least spread of the laws at those starts.
        limits: The range of returns that the rewards allow.
    """

    axes: tuple[np.ndarray, ...]
    network: QuantileNetwork
    error: float
    least_spread: float
    limits: Float[np.ndarray, " 2"] = UNBOUNDED

    def at(self, points: Float[Array, "point 1+d"]) -> FieldLaws:
        """Returns the law and its error at each row, which is a time followed by a state.

        Near an ending the spread vanishes and the network's absolute error does not. So for a law that is narrower than
        all that were checked, the relative error grows in inverse proportion to its spread.
        """
        laws = clipped(self.network.laws(points), self.limits)
        # A point mass has no spread to divide by. Its error is unknown, unless one was among the checked laws.
        for_a_point_mass = np.inf if self.least_spread else 1
        growth = divide(_TRUSTED_SPREAD * self.least_spread, held_constant(laws).spread(), for_a_point_mass)
        return FieldLaws(
            laws, self.error * namespace(growth).maximum(growth, 1), interpolation_error=np.zeros(len(points))
        )

    def variables(self) -> files.Variables:
        """Returns the variables that store the table in a file."""
        weights = {f"weights_{name}": array for name, array in self.network.network.weights.items()}
        axes = {f"axis_{axis}_nodes": nodes for axis, nodes in enumerate(self.axes)}
        scales = self.network.scales._asdict()
        return files.with_own_dimensions(
            {**weights, **axes, **scales, "error": self.error, "least_spread": self.least_spread, "limits": self.limits}
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "NetworkTable":
        """Returns the table whose `variables` a file holds."""
        scales = Scales(*(arrays[name] for name in Scales._fields))
        perceptron = Network({**files.under("weights_", arrays)})
        network = QuantileNetwork(perceptron, scales)
        limits = arrays.get("limits", UNBOUNDED)
        return cls(restored_axes(arrays), network, float(arrays["error"]), float(arrays["least_spread"]), limits)


def network_table(
    solver: Solver, task: Task, over: Float[np.ndarray, "2 d"], budget: float, progress: bool | None
) -> tuple[NetworkTable, Outcome]:
    """Trains a network on the region, and returns it with the solver's outcome. The task's one start is `x0`."""
    problem = task.problem
    rng = np.random.default_rng(task.key)
    checked, times = checked_starts(problem, over, MOST_CHECKS, rng)
    training_count = min(_MOST_TRAINING_NUMBERS // problem.dimension, _MOST_TRAINING_STARTS)
    training_starts = spread_over(over, training_count, rng)
    over_the_region = task._replace(starts=checked, times=times, extra_starts=training_starts)

    outcome = solve(choice.estimator_of(solver, over_the_region), budget, progress)
    trained: TrainedNetwork = outcome.solution.details
    table = NetworkTable(
        axes=spanning_axes(problem, over, np.asarray(task.starts[0])),
        network=trained.network,
        error=float(outcome.solution.error.max()),
        least_spread=float(trained.reference.laws.spread().min()),
        limits=trained.limits,
    )
    return table, outcome
