"""The neural solver's public face."""

import dataclasses

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import BuiltIn, Estimator
from sdeprob.accuracy.sizes import resized, size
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

    def _estimator(self, task: Task) -> Estimator | None:
        return None if task.is_chain else NeuralEstimator(self, task)


class NeuralEstimator(Estimator[NeuralQuantiles]):
    network: QuantileNetwork
    reference: Reference

    def unsupported(self) -> str | None:
        reasons = {
            "the model depends on t and has no horizon": self.task.problem.reads("t")
            and self.task.problem.horizon is None,
            f"width is above the limit of {_MOST_WIDTH}": (self.given.width or 0) > _MOST_WIDTH,
            f"there are more than {_MOST_STARTS} starts; use solve": len(self.task.starts) > _MOST_STARTS,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def first(self, budget: float) -> NeuralQuantiles:
        self.require_fixed(["width", "iterations"])
        given = self.given
        solver = resized(
            given, {"width": given.width or _FIRST_WIDTH, "iterations": given.iterations or _FIRST_ITERATIONS}
        )
        return solver if given.iterations else self._within(solver, budget, _FIRST_ITERATIONS)

    def seconds(self, solver: NeuralQuantiles) -> float:
        problem = self.task.problem
        width = solver.width or 0
        each = 2e-10 * width * (width + 2 * problem.dimension + 30) + 1e-6 + 16 * xla_step_seconds(problem, Platen())
        return (1 + _CHECKING) * BATCH * each * (solver.iterations or 0)

    def run(self, solver: NeuralQuantiles, report: OnProgress) -> Solution:
        task = self.task
        problem = self.task.problem
        if not hasattr(self, "reference") or self.reference.errors.max() > task.tol / 3:
            budget = max(self.seconds(solver) * _CHECKING / (1 + _CHECKING), 2.0)
            self.reference = reference_for(task, task.tol / 3, budget)
        reference = self.reference
        starts = task.starts if task.extra_starts is None else task.extra_starts
        timeline = find_timeline(problem, problem.t0 if problem.horizon is None else problem.horizon, starts)
        sizes = map(np.asarray, (reference.duration, reference.pairs, task.times is not None))
        training = TrainingTask(problem, starts, Windows.of(timeline, reference.duration), *sizes)
        scales = _scales(visited(training, task.key), reference)
        network = QuantileNetwork.untrained(scales, solver.width or 0, np.random.default_rng(task.key))
        self.network = trained(network, training, solver.iterations or 0, task.key, report)

        law = self.network.laws(np.c_[task.start_times, task.starts])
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
        return Solution(law, errors)

    def finer(self, solver: NeuralQuantiles, solution: Solution, budget: float) -> NeuralQuantiles | None:
        if self.given.iterations or not np.isfinite(solution.error).all():
            return None
        done = solver.iterations or 0
        excess = solution.error.max() / self.task.tol
        finer = self._within(solver, budget, done * float(np.clip(2 * excess**2, 3, 16)))
        return finer if (finer.iterations or 0) > 1.5 * done else None

    def advice(self, solver: NeuralQuantiles, solution: Solution) -> str:
        if _DIVERGED in solution.errors:
            return super().advice(solver, solution)
        return f"{super().advice(solver, solution)} A network blurs atoms and kinks, and seldom gets below 0.02."

    def _within(self, solver: NeuralQuantiles, budget: float, wanted: float) -> NeuralQuantiles:
        affordable = (solver.iterations or 0) * budget / self.seconds(solver)
        return resized(solver, {"iterations": max(int(min(wanted, affordable)) // 100, 1) * 100})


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
