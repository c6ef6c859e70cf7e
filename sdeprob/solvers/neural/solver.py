"""`NeuralQuantiles`, and the estimator that trains its network and measures it.

A network has no size whose halving would show its error. So each run is compared with Monte Carlo at a few starts,
which is the `Reference`. The error is the distance to those laws, plus half of their own.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import Sizes, count_of, size
from sdeprob.accuracy.solution import Errors, ErrorSource, Solution, Task
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.costs import xla_step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.traced_grids import Windows
from sdeprob.solvers.bellman.ranges import clipped, return_range
from sdeprob.solvers.neural.network import QuantileNetwork, Scales
from sdeprob.solvers.neural.training import BATCH, ITERATIONS_AT_ONCE, TrainingTask, trained, visited_points
from sdeprob.solvers.reference import Reference, reference_for

_NETWORK = ErrorSource("network", "iterations")
_REFERENCE = ErrorSource("reference")
_DIVERGED = ErrorSource("divergence", advice="Training diverged, so the law means nothing: use another solver.")

_FIRST_WIDTH = 64
_FIRST_ITERATIONS = 1500
_MOST_WIDTH = 2048
_MOST_STARTS = 2**17
_USUAL_STEPS = 16  # in a transition, for the cost
_REFERENCE_WORK = 0.5  # over the work of training
_LEAST_REFERENCE_BUDGET = 2.0  # nominal seconds
_DIVERGED_SWINGS = 5  # a law that misses its reference by so many times `Scales.swing` shows that training diverged
_DEVIATION_PER_SPREAD = 1.25  # a Gaussian's standard deviation, over its mean absolute deviation


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NeuralQuantiles(BuiltIn):
    """Trains a monotone quantile network over the state, on multi-step Bellman targets. It takes any dimension.

    It fits the law of `G(x)` to that of `gain + discount * G(X')`, for short paths from `x` to `X'`, by the pinball
    loss. Choose it for a field in three or more dimensions with barriers or jumps. Each further digit costs about a
    hundredfold.

    Its error is measured against Monte Carlo, on fresh paths from up to 18 starts. Other starts are given the worst of
    those errors. Expect 0.02 to 0.1, so give a `tol` of that size.

    It blurs atoms, and in high dimension the corners of a region are neither trained nor checked. With no horizon, the
    model must not depend on the time.

    Args:
        width: The width of its two hidden layers.
        iterations: The number of gradient steps, each on 512 new targets.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.NeuralQuantiles(), tol=0.2).mean():.1f}")
        0.5
    """

    width: int | None = size(_FIRST_WIDTH, order=1)
    iterations: int | None = size(_FIRST_ITERATIONS, order=0.5)

    takes = MARKOV

    def estimator(self, task: Task) -> Estimator | None:
        """Returns its estimator for an SDE, or `None` for a Markov chain."""
        return None if task.is_chain else NeuralEstimator(self, task)


class TrainedNetwork(NamedTuple):
    """The `details` of a solution by `NeuralEstimator`: the network, its reference, and the returns' range."""

    network: QuantileNetwork
    reference: Reference
    limits: Float[np.ndarray, " 2"]


@dataclasses.dataclass(eq=False)
class NeuralEstimator(Estimator):
    """The estimator of `NeuralQuantiles`. Each run trains a network afresh, and only `iterations` ever grows."""

    def __post_init__(self) -> None:
        self._reference: Reference | None = None  # which later runs keep, if it is accurate enough

    def unsupported(self) -> str | None:
        """Returns a reason if the time has no bound for the network to learn within, or if a limit is exceeded."""
        problem = self.task.problem
        if problem.reads("t") and problem.horizon is None:
            return "the model depends on t and has no horizon"
        if count_of(self.given, "width") > _MOST_WIDTH:
            return f"width is above the limit of {_MOST_WIDTH}"
        if len(self.task.starts) > _MOST_STARTS:
            return f"there are more than {_MOST_STARTS} starts; use solve"
        return None

    def first(self, budget: float) -> Sizes:
        """Returns the given sizes, or else the usual ones with no more iterations than the budget pays for."""
        self.require_fixed(["width", "iterations"])
        width = count_of(self.given, "width") or _FIRST_WIDTH
        if iterations := count_of(self.given, "iterations"):
            return Sizes(width=width, iterations=iterations)
        return self._with_iterations(Sizes(width=width, iterations=_FIRST_ITERATIONS), _FIRST_ITERATIONS, budget)

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of training and of the reference. The coefficients are empirical."""
        problem = self.task.problem
        network_seconds = 2e-10 * sizes.width * (sizes.width + 2 * problem.dimension + 30) + 1e-6
        target_seconds = network_seconds + _USUAL_STEPS * xla_step_seconds(problem, Platen())
        return (1 + _REFERENCE_WORK) * BATCH * target_seconds * sizes.iterations

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns sizes with 3 to 16 times the iterations, or as many of those as the budget pays for.

        It returns `None` if they were given, if training diverged, or if the budget cannot pay for half as many again.
        """
        if count_of(self.given, "iterations") or not np.isfinite(solution.error).all():
            return None
        # The error falls as the square root of the iterations, and twice what that asks for leaves a margin.
        excess = solution.error.max() / self.task.tol
        growth = float(np.clip(2 * excess**2, 3, 16))
        finer = self._with_iterations(sizes, sizes.iterations * growth, budget)
        return finer if finer.iterations > 1.5 * sizes.iterations else None

    def _with_iterations(self, sizes: Sizes, wanted: float, budget: float) -> Sizes:
        """Returns the sizes with the wanted iterations, or as many as the budget pays for, in whole compiled calls."""
        affordable = sizes.iterations * budget / self.seconds(sizes)
        calls = max(int(min(wanted, affordable)) // ITERATIONS_AT_ONCE, 1)
        return sizes.replace(iterations=calls * ITERATIONS_AT_ONCE)

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        """Returns the usual advice, and unless training diverged, how small an error a network can reach."""
        usual = super().advice(sizes, solution)
        if _DIVERGED in solution.errors:
            return usual
        return f"{usual} A network blurs atoms and kinks, and seldom gets below 0.02."

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Trains a new network, and returns its laws at the starts with their measured errors."""
        task = self.task
        reference = self._accurate_reference(sizes)
        training = _training_task(task, reference)
        visited = visited_points(training, task.key)
        scales = _scales(visited, reference)
        limits = return_range(task.problem, visited[:, 1:])
        network = QuantileNetwork.untrained(scales, sizes.width, np.random.default_rng(task.key))
        network = trained(network, training, sizes.iterations, task.key, report)
        law = clipped(network.laws(np.c_[task.start_times, task.starts]), limits)
        details = TrainedNetwork(network, reference, limits)
        return Solution(law, _measured_errors(law, reference, scales), details=details)

    def _accurate_reference(self, sizes: Sizes) -> Reference:
        """Returns the last run's reference if it is within a third of the tolerance, and otherwise a new one."""
        tol = self.task.tol / 3
        if self._reference is None or self._reference.errors.max() > tol:
            budget = self.seconds(sizes) * _REFERENCE_WORK / (1 + _REFERENCE_WORK)
            self._reference = reference_for(self.task, tol, max(budget, _LEAST_REFERENCE_BUDGET))
        return self._reference


def _training_task(task: Task, reference: Reference) -> TrainingTask:
    """Returns what to train on. A field's paths begin at its `extra_starts`, and its starts are for checking."""
    problem = task.problem
    starts = np.asarray(task.starts if task.extra_starts is None else task.extra_starts)
    # With no horizon the model does not read the time, so the timeline may be empty.
    end = problem.t0 if problem.horizon is None else problem.horizon
    return TrainingTask(
        problem,
        starts,
        Windows.of(find_timeline(problem, end, starts), reference.duration),
        duration=np.asarray(reference.duration),
        pairs=np.asarray(reference.pairs),
        is_timed=np.asarray(task.times is not None),
    )


def _measured_errors(law: QuantileFunction, reference: Reference, scales: Scales) -> Errors:
    """Returns the errors of the network's laws at all the starts. An unchecked start gets the worst of them."""
    [starts] = law.batch_shape

    def at_all_starts(at_checked: Float[Array, " check"]) -> Float[np.ndarray, " start"]:
        errors = np.full(starts, at_checked.max())
        errors[reference.rows] = at_checked
        return errors

    distances = wasserstein(law.map(lambda array: array[reference.rows]), reference.laws)
    errors: Errors = {}
    if distances.max() > _DIVERGED_SWINGS * scales.swing:
        errors[_DIVERGED] = np.full(starts, np.inf)
    errors[_NETWORK] = at_all_starts(relative(distances, reference.laws.scale()))
    # The distance above already holds some of the reference's noise, so only half of its error is added.
    errors[_REFERENCE] = at_all_starts(reference.errors / 2)
    return errors


def _scales(points: Float[np.ndarray, "point 1+d"], reference: Reference) -> Scales:
    """Returns the scales of the inputs from the points that training meets, and of the outputs from the reference."""
    if not np.isfinite(points).all():
        raise SolverError("Paths from some starts became NaN or infinite: give a smaller over=.")
    # A reach is a standard deviation judged by the middle 68% of the points. It is larger if the middle 99% would
    # otherwise span over 6 reaches, or all of them over 30, so that a heavy tail gives the network no huge inputs.
    lowest, low, centre, high, highest = np.quantile(points, [0.005, 0.16, 0.5, 0.84, 0.995], axis=0)
    reach = np.max([(high - low) / 2, (highest - lowest) / 6, np.ptp(points, axis=0) / 30], axis=0)

    # There is one median for each checked start. `swing` adds their scatter to `spread` in squares, and so is never 0.
    medians = np.asarray(reference.laws.median())
    spread = _DEVIATION_PER_SPREAD * np.median(reference.laws.spread())
    if spread == 0:  # most returns are certain, so their sizes give the scale
        spread = (medians.std() + 0.1 * abs(medians).mean()) or 1.0
    return Scales(
        centre=centre,
        # A coordinate that never varies, such as the time with no horizon, needs any scale but 0.
        reach=np.where(reach > 0, reach, 1),
        level=np.asarray(np.median(medians)),
        swing=np.asarray(np.hypot(medians.std(), spread)),
        spread=np.asarray(spread),
    )
