"""Running a user's solver at several sizes and keys, and checking what it gives."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import as_key
from sdeprob._runtime.clock import Stopwatch
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.convergence_study import ConvergenceStudy, Trial
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import JITTER
from sdeprob.accuracy.sizes import Sizes, sizes_of
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Solution
from sdeprob.errors import InvalidLawError, SolverError
from sdeprob.laws.returns import Returns

_REPLICATES = 3  # runs of the coarsest level, each with a key of its own
_DRAW = Cost(seconds=3e-7, memory=64)  # of sorting and comparing one
_WITH_QUARTERED = 1.5  # the work of a halved level and its quartered one, over that of the first
_MOST_GROWTH = 32  # of the work from one round to the next, so that a wrong `cost` shows before it is paid
_OVERRUN = 3  # budgets, to which the clock limits the work
_SIMULATION = ErrorSource("steps of simulate", "", "Pass steps= to problem.simulate, and declare it with sp.size.")


@dataclasses.dataclass(eq=False)
class BlackBoxEstimator(Estimator):
    """The estimator of any solver that has only `run`. `ConvergenceStudy` turns its runs into errors."""

    is_traceable = True

    def __post_init__(self) -> None:
        task = self.task
        problem, starts = guarded(task.problem, task.starts) if task.is_traced else (task.problem, task.starts)
        self._problem = Problem(task._replace(problem=problem))
        self._starts = jax.vmap(lambda x: problem.point(problem.t0, x).flat)(jnp.asarray(starts))
        sizes = [size._replace(grown=_doubled) for size in sizes_of(self.given).values()]
        self._halving = Halving(self, sizes, self._cost)
        self._draws_per_unit: dict[str, float] = {}  # for the size that sets the number of draws, once that is known
        self._slowness = 0.0  # seconds by the clock for each nominal one
        self._clocked = 0.0  # seconds by the clock so far

    def unsupported(self) -> str | None:
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        costs = [self._cost(level).seconds for level in self._halving.levels(sizes).values()]
        return costs[0] + _WITH_QUARTERED * sum(costs[1:]) + (_REPLICATES - 1) * costs[-1]

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        by_the_clock = (_OVERRUN * budget - self._clocked) / self._slowness if self._slowness else math.inf
        most = max(_MOST_GROWTH, 2 ** len(sizes)) * self.seconds(sizes)
        return self._halving.finer(sizes, solution, min(budget, by_the_clock, most))

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        study = self._study(sizes, report)
        solution = study.solution()
        if study.estimate.sample and study.resolution:
            name = study.resolution.name
            self._draws_per_unit = {name: study.finest.values / sizes[name]}
        stepping = max((pilot.error for pilot in self._problem._pilot_runs.values()), default=0)
        has_time = self.task.is_traced or self._problem.horizon != self._problem.t0
        is_unseen = (solution.law.spread() == 0) & self.task.problem.may_pay_at_random & has_time
        further = {_SIMULATION: np.full(len(self._starts), stepping), UNSEEN: 1.0 * is_unseen}
        return solution._replace(errors=solution.errors | further)

    def _study(self, sizes: Sizes, report: OnProgress) -> ConvergenceStudy:
        """Runs the solver with each size quartered and halved, with other keys, and last at these sizes."""
        levels = self._halving.levels(sizes)
        total = self.seconds(sizes)
        clocked: list[float] = []

        def trial(level: Sizes, replicate: int = 0) -> Trial:
            stopwatch = Stopwatch()
            returns = self._checked_run(level, replicate, may_fail=level != sizes)
            clocked.append(stopwatch.seconds())
            report(0 if self.task.is_traced else 0.9 * min(self._cost(level).seconds / (total or 1), 1))
            return Trial(level, returns)

        quartered = {}
        for size, level in levels.items():
            if size and 2 * size.least <= level[size.name] < sizes[size.name]:
                quartered[size] = trial(level.replace(**{size.name: level[size.name] // 2}))
        coarsest = list(levels.values())[-1]
        replicates = [trial(coarsest, number) for number in range(1, _REPLICATES)]
        trials = {size: trial(level) for size, level in reversed(levels.items())}
        # Each size may compile anew, so only the finest level's time beyond the coarsest one's counts.
        extra = clocked[-1] - clocked[-len(levels)] - JITTER
        self._slowness = max(extra, 0) / (self._cost(sizes).seconds or math.inf)
        self._clocked += self._slowness * total
        return ConvergenceStudy({size: trials[size] for size in levels}, quartered, replicates, self.task.is_traced)

    def _cost(self, sizes: Sizes) -> Cost:
        draws = len(self._starts) * sum(sizes[name] * count for name, count in self._draws_per_unit.items())
        running = self.solver_at(sizes).cost(self._problem, self._starts)
        return Cost(running + _DRAW.seconds * draws, _DRAW.memory * draws)

    def _checked_run(self, sizes: Sizes, replicate: int, *, may_fail: bool) -> Returns | None:
        """A coarse level may be unstable and give NaN, which only shows that it is too coarse. It then gives `None`."""
        solver = self.solver_at(sizes)
        count = len(self._starts)
        key = jax.random.fold_in(as_key(self.task.key), replicate)
        try:
            returns = solver.run(self._problem, self._starts, key)
        except InvalidLawError as error:
            if may_fail:
                return None
            raise SolverError(f"{solver!r} gave no law: {error}") from error
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            if self.task.is_traced:
                raise SolverError(f"{self.given!r} cannot run under jit, vmap or grad: run is not pure JAX.") from error
            raise
        if not isinstance(returns, Returns):
            raise SolverError(
                f"{type(solver).__name__}.run gave {type(returns).__name__}: give sp.Returns.from_draws(draws), "
                "or from_quantiles."
            )
        if returns.shape != (count,):
            raise SolverError(
                f"{type(solver).__name__}.run gave a batch of shape {returns.shape} for {count} starts. Give one law "
                f"for each: the draws or quantiles must have shape ({count}, number)."
            )
        return returns


def _doubled(count: int, factor: float) -> int:
    """Grows a count by doubling, so that a power of two stays one."""
    return count * 2 ** max(math.ceil(math.log2(factor) - 0.25), 1)
