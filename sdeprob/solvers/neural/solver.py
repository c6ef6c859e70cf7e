"""The neural solver's public face."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from sdeprob.arrays import whole_number
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import relative, stretches, wasserstein
from sdeprob.paths.chunks import step_seconds
from sdeprob.paths.scheme import Platen
from sdeprob.paths.windows import Windows
from sdeprob.solvers.base import OnProgress, Solution, Solver, Task
from sdeprob.solvers.hosted import on_the_host
from sdeprob.solvers.neural.network import QuantileNetwork, Scales
from sdeprob.solvers.neural.reference import Reference, reference_for
from sdeprob.solvers.neural.training import BATCH, TrainingTask, trained, visited
from sdeprob.timing.timeline import find_timeline

_FIRST_ITERATIONS, _MOST_WIDTH, _MOST_STARTS = 1500, 2048, 2**17
_CHECKING = 0.5  # the work of the reference, over that of training


class Findings(NamedTuple):
    network: QuantileNetwork
    reference: Reference


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NeuralQuantiles(Solver):
    """Trains a monotone quantile network over the state, on multi-step Bellman targets. It takes any dimension.

    Its error is measured against Monte Carlo, on fresh paths from up to 18 starts. Other starts are
    given the worst of those errors. Expect 0.02 to 0.1, so give a `tol` of that size.

    Args:
        width: Of its two hidden layers.
        iterations: The number of gradient steps, each on 512 new targets.
    """

    width: int | None = None
    iterations: int | None = None

    def __post_init__(self) -> None:
        self._check(whole_number, "width", "iterations")

    def _objection(self, task: Task) -> str | None:
        problem = task.problem
        reasons = {
            "it takes no dates (At, or an Absorb with at or every)": problem.schedules,
            "it takes no running extremes (track)": problem.tracks,
            "it has uncertain parameters": problem.priors,
            "an action is held": problem.hold is not None,
            "the policy reads accrued or discount": problem.reads("accrued", "discount"),
            "the model depends on t and has no horizon": problem.reads("t") and problem.horizon is None,
            f"width is above the limit of {_MOST_WIDTH}": (self.width or 0) > _MOST_WIDTH,
            f"there are more than {_MOST_STARTS} starts; use solve": len(task.starts) > _MOST_STARTS,
        }
        return next((unsupported for unsupported, applies in reasons.items() if applies), None)

    def _first(self, task: Task, budget: float) -> Self:
        if task.is_traced and (missing := [name for name in ("width", "iterations") if not getattr(self, name)]):
            raise SolverError(self._lacking(missing))
        plan = dataclasses.replace(self, width=self.width or 64, iterations=self.iterations or _FIRST_ITERATIONS)
        return plan if self.iterations else plan._within(task, budget, _FIRST_ITERATIONS)

    def _seconds(self, task: Task) -> float:
        width, inputs = self.width or 0, 2 * task.problem.dimension + 30
        each = 2e-10 * width * (width + inputs) + 1e-6 + 16 * step_seconds(task.problem, Platen())
        return (1 + _CHECKING) * BATCH * each * (self.iterations or 0)

    def _forecast(self, task: Task) -> float:
        return self._first(task, np.inf)._seconds(task) * max((0.05 / task.tol) ** 2, 1)

    def _run(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        if task.is_traced:
            return on_the_host(self._name, lambda concrete: self._run(concrete, report, None), task)
        reference = None if previous is None else previous.findings.reference
        if reference is None or reference.errors.max() > task.tol / 3:
            reference = reference_for(task, task.tol / 3, max(self._seconds(task) * _CHECKING / (1 + _CHECKING), 2.0))
        starts = task.starts if task.covered is None else task.covered
        problem = task.problem
        timeline = find_timeline(problem, problem.t0 if problem.horizon is None else problem.horizon, starts)
        task = TrainingTask(
            problem,
            starts,
            Windows.of(timeline, reference.hop),
            *map(np.asarray, (*reference[-2:], task.times is not None)),
        )
        network = QuantileNetwork.untrained(
            _scales(visited(task, task.key), reference), self.width or 0, np.random.default_rng(task.key)
        )
        network = trained(network, task, self.iterations or 0, task.key, report)

        law = network.laws(np.c_[task.start_times, task.starts])
        checked = law.map(lambda array: array[reference.rows])
        missed = relative(wasserstein(checked, reference.laws), reference.laws.scale())
        errors = {}
        for source, measured in (("network", missed), ("reference", reference.errors / 2)):
            errors[source] = np.full(len(task.starts), measured.max())
            errors[source][reference.rows] = measured
        return Solution(
            law,
            errors,
            lambda: {"all sources": stretches(law, sum(errors.values()))},
            findings=Findings(network, reference),
        )

    def _next(self, given: Self, task: Task, solution: Solution, budget: float) -> Self | None:
        if given.iterations or not np.isfinite(solution.error).all():
            return None
        done = self.iterations or 0
        plan = self._within(task, budget, done * float(np.clip(2 * (solution.error.max() / task.tol) ** 2, 3, 16)))
        return plan if (plan.iterations or 0) > 1.5 * done else None

    def _advice(self, given: Self, task: Task, solution: Solution) -> str:
        raising = "Raise iterations, or leave it out." if given.iterations else "Raise budget or tol."
        return f"{raising} A network blurs atoms and kinks, and seldom gets below 0.02."

    def _within(self, task: Task, budget: float, wanted: float) -> Self:
        affordable = (self.iterations or 0) * budget / self._seconds(task)
        return dataclasses.replace(self, iterations=max(int(min(wanted, affordable)) // 100, 1) * 100)


def _scales(points: np.ndarray, reference: Reference) -> Scales:
    if not np.isfinite(points).all():
        raise SolverError("Paths from some starts became NaN or infinite: give a smaller over=.")
    low, centre, high = np.quantile(points, [0.16, 0.5, 0.84], axis=0)
    reach = np.maximum((high - low) / 2, np.ptp(points, axis=0) / 30)
    medians, spread = reference.laws.median(), 1.25 * np.median(reference.laws.spread())
    spread = spread or medians.std() + 0.1 * abs(medians).mean() or 1.0
    scales = (centre, np.where(reach > 0, reach, 1), np.median(medians), np.hypot(medians.std(), spread), spread)
    return Scales(*map(np.asarray, scales))
