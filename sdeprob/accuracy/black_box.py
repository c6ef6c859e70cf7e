"""Running a user's solver at several sizes and keys, and checking what it gives."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import as_key
from sdeprob._runtime.clock import Stopwatch
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.convergence_study import ConvergenceStudy, Level
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.sizes import count_of, resized
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import InvalidLawError, SolverError
from sdeprob.laws.returns import Returns

_REPLICATES = 3
_DRAW = Cost(seconds=3e-7, memory=64)  # of sorting and comparing one
_MOST_GROWTH = 32  # of the work from one round to the next, so that a wrong `cost` shows before it is paid
# the clock limits the work to this many budgets, and ignores this many seconds
_OVERRUN = 3
_JITTER = 0.25
_SIMULATION = ErrorSource("steps of simulate", "", "Pass steps= to problem.simulate, and declare it with sp.size.")


class BlackBoxEstimator(Halving[Solver]):
    is_traceable = True

    def __init__(self, given: Solver, task: Task):
        super().__init__(given, task)
        problem, starts = guarded(task.problem, task.starts) if task.is_traced else (task.problem, task.starts)
        self._problem = Problem(task._replace(problem=problem))
        self._starts = jax.vmap(lambda x: problem.point(problem.t0, x).flat)(jnp.asarray(starts))
        self._draws: dict[str, float] = {}  # the size that sets their number, and how many it gives for each
        self._slowness = self._clocked = 0.0  # seconds by the clock: for each nominal one, and so far

    def cost(self, solver: Solver) -> Cost:
        draws = len(self._starts) * sum(count_of(solver, name) * each for name, each in self._draws.items())
        return Cost(solver.cost(self._problem, self._starts) + _DRAW.seconds * draws, _DRAW.memory * draws)

    def seconds(self, solver: Solver) -> float:
        costs = [self.cost(level).seconds for level in self.levels(solver).values()]
        return costs[0] + 1.5 * sum(costs[1:]) + (_REPLICATES - 1) * costs[-1]

    def grown(self, name: str, count: int, factor: float) -> int:
        """By doubling, so that a power of two stays one."""
        return count * 2 ** max(math.ceil(math.log2(factor) - 0.25), 1)

    def finer(self, solver: Solver, solution: Solution, budget: float) -> Solver | None:
        by_the_clock = (_OVERRUN * budget - self._clocked) / self._slowness if self._slowness else math.inf
        most = max(_MOST_GROWTH, 2 ** len(self.sizes)) * self.seconds(solver)
        return super().finer(solver, solution, min(budget, by_the_clock, most))

    def run(self, solver: Solver, report: OnProgress) -> Solution:
        solvers = self.levels(solver)
        total = self.seconds(solver)
        clocked = list[float]()
        coarsest = list(solvers.values())[-1]

        def level(one: Solver, replicate: int = 0) -> Level:
            stopwatch = Stopwatch()
            returns = self._checked_run(one, replicate, may_fail=one is not solver)
            clocked.append(stopwatch.seconds())
            report(0 if self.task.is_traced else 0.9 * min(self.cost(one).seconds / (total or 1), 1))
            return Level(one, returns)

        quartered = {
            size: level(resized(one, {size.name: count // 2}))
            for size, one in solvers.items()
            if size and 2 * size.least <= (count := count_of(one, size.name)) < count_of(solver, size.name)
        }
        others = [level(coarsest, number) for number in range(1, _REPLICATES)]
        # The finest comes last. Each size may compile anew, so only its time beyond a coarser one's counts.
        halved = dict(reversed([(size, level(one)) for size, one in reversed(solvers.items())]))
        extra = clocked[-1] - clocked[-len(solvers)] - _JITTER
        self._slowness = max(extra, 0) / (self.cost(solver).seconds or math.inf)
        self._clocked += self._slowness * total

        study = ConvergenceStudy(halved, quartered, others, self.task.is_traced)
        solution = study.solution()
        count = len(self._starts)
        if study.estimate.sample and (size := study.resolution):
            self._draws = {size.name: halved[None].values / count_of(solver, size.name)}
        stepping = max((pilot.error for pilot in self._problem._pilot_runs.values()), default=0)
        is_over = not self.task.is_traced and self._problem.horizon == self._problem.t0
        is_unseen = (solution.law.spread() == 0) & self.task.problem.may_pay_at_random & (not is_over)
        return solution._replace(
            errors=solution.errors | {_SIMULATION: np.full(count, stepping), UNSEEN: 1.0 * is_unseen}
        )

    def _checked_run(self, solver: Solver, replicate: int, *, may_fail: bool) -> Returns | None:
        """A coarse level may be unstable and give NaN, which only shows that it is too coarse."""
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
