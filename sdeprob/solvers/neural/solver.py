"""The neural solver's public face."""

import dataclasses
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import Sizes, count_of, size
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.costs import xla_step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.traced_grids import Windows
from sdeprob.solvers.neural.network import QuantileNetwork, Scales
from sdeprob.solvers.neural.training import BATCH, TrainingTask, trained, visited
from sdeprob.solvers.reference import Reference, reference_for

_FIRST_WIDTH = 64
_FIRST_ITERATIONS = 1500
_MOST_WIDTH = 2048
_MOST_STARTS = 2**17
_CHECKING = 0.5  # the work of the reference, over that of training
_DIVERGED = ErrorSource("divergence", advice="Training diverged, so the law means nothing: use another solver.")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NeuralQuantiles(BuiltIn):
    """Trains a monotone quantile network over the state, on multi-step Bellman targets. It takes any dimension.

    Its error is measured against Monte Carlo, on fresh paths from up to 18 starts. Other starts are
    given the worst of those errors. Expect 0.02 to 0.1, so give a `tol` of that size.

    Args:
        width: Of its two hidden layers.
        iterations: The number of gradient steps, each on 512 new targets.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.NeuralQuantiles(), tol=0.2).mean():.1f}")
        0.5
    """

    width: int | None = size(_FIRST_WIDTH, order=1)
    iterations: int | None = size(_FIRST_ITERATIONS, order=0.5)

    takes = MARKOV

    def estimator(self, task: Task) -> Estimator | None:
        return None if task.is_chain else NeuralEstimator(self, task)


class TrainedNetwork(NamedTuple):
    """The `details` of a solution by `NeuralEstimator`."""

    network: QuantileNetwork
    reference: Reference  # against which its error was measured


@dataclasses.dataclass(eq=False)
class NeuralEstimator(Estimator):
    """Each run trains a network afresh, and measures it against Monte Carlo."""

    def __post_init__(self) -> None:
        self._reference: Reference | None = None  # which later runs keep, if it is accurate enough

    def unsupported(self) -> str | None:
        reasons = {
            "the model depends on t and has no horizon": self.task.problem.reads("t")
            and self.task.problem.horizon is None,
            f"width is above the limit of {_MOST_WIDTH}": count_of(self.given, "width") > _MOST_WIDTH,
            f"there are more than {_MOST_STARTS} starts; use solve": len(self.task.starts) > _MOST_STARTS,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def first(self, budget: float) -> Sizes:
        self.require_fixed(["width", "iterations"])
        iterations = count_of(self.given, "iterations")
        sizes = Sizes(width=count_of(self.given, "width") or _FIRST_WIDTH, iterations=iterations or _FIRST_ITERATIONS)
        return sizes if iterations else self._within(sizes, budget, _FIRST_ITERATIONS)

    def seconds(self, sizes: Sizes) -> float:
        problem = self.task.problem
        width = sizes.width
        each = 2e-10 * width * (width + 2 * problem.dimension + 30) + 1e-6 + 16 * xla_step_seconds(problem, Platen())
        return (1 + _CHECKING) * BATCH * each * sizes.iterations

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        problem = self.task.problem
        if self._reference is None or self._reference.errors.max() > task.tol / 3:
            budget = max(self.seconds(sizes) * _CHECKING / (1 + _CHECKING), 2.0)
            self._reference = reference_for(task, task.tol / 3, budget)
        reference = self._reference
        starts = task.starts if task.extra_starts is None else task.extra_starts
        timeline = find_timeline(problem, problem.t0 if problem.horizon is None else problem.horizon, starts)
        lengths = map(np.asarray, (reference.duration, reference.pairs, task.times is not None))
        training = TrainingTask(problem, starts, Windows.of(timeline, reference.duration), *lengths)
        scales = _scales(visited(training, task.key), reference)
        network = QuantileNetwork.untrained(scales, sizes.width, np.random.default_rng(task.key))
        network = trained(network, training, sizes.iterations, task.key, report)

        law = network.laws(np.c_[task.start_times, task.starts])
        checked = law.map(lambda array: array[reference.rows])
        missed = relative(wasserstein(checked, reference.laws), reference.laws.scale())
        errors = {}
        if wasserstein(checked, reference.laws).max() > 5 * scales.swing:
            errors[_DIVERGED] = np.full(len(task.starts), np.inf)
        for source, measured in (
            (ErrorSource("network", "iterations"), missed),
            (ErrorSource("reference"), reference.errors / 2),
        ):
            errors[source] = np.full(len(task.starts), measured.max())
            errors[source][reference.rows] = measured
        return Solution(law, errors, details=TrainedNetwork(network, reference))

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        if count_of(self.given, "iterations") or not np.isfinite(solution.error).all():
            return None
        done = sizes.iterations
        excess = solution.error.max() / self.task.tol
        finer = self._within(sizes, budget, done * float(np.clip(2 * excess**2, 3, 16)))
        return finer if finer.iterations > 1.5 * done else None

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        if _DIVERGED in solution.errors:
            return super().advice(sizes, solution)
        return f"{super().advice(sizes, solution)} A network blurs atoms and kinks, and seldom gets below 0.02."

    def _within(self, sizes: Sizes, budget: float, wanted: float) -> Sizes:
        affordable = sizes.iterations * budget / self.seconds(sizes)
        return sizes.replace(iterations=max(int(min(wanted, affordable)) // 100, 1) * 100)


def _scales(points: np.ndarray, reference: Reference) -> Scales:
    if not np.isfinite(points).all():
        raise SolverError("Paths from some starts became NaN or infinite: give a smaller over=.")
    lowest, low, centre, high, highest = np.quantile(points, [0.005, 0.16, 0.5, 0.84, 0.995], axis=0)
    reach = np.max([(high - low) / 2, (highest - lowest) / 6, np.ptp(points, axis=0) / 30], axis=0)
    medians = reference.laws.median()
    spread = 1.25 * np.median(reference.laws.spread())
    spread = spread or medians.std() + 0.1 * abs(medians).mean() or 1.0
    scales = (centre, np.where(reach > 0, reach, 1), np.median(medians), np.hypot(medians.std(), spread), spread)
    return Scales(*map(np.asarray, scales))
