"""The estimator of a user's solver, of which nothing is known but its `run`, its `cost` and its declared sizes.

Each round of refinement calls `run` at several sizes and keys, and checks what it gives. `ConvergenceStudy` then turns
those runs into errors. A user's `cost` may be far too low, so the runs are timed as well.

A *round* is one call of `BlackBoxEstimator.run`, and a *level* is one set of sizes within it, as in `halving.py`. A
*replicate* is a further run at the coarsest level with another key. *Nominal* seconds are computed from the sizes, and
not read from a clock.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import as_key
from sdeprob._runtime.clock import Stopwatch
from sdeprob._runtime.hosts import as_on_the_first_host
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.convergence_study import ConvergenceStudy, SolverRun
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.refinement import JITTER
from sdeprob.accuracy.sizes import Sizes, sizes_of
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Solution
from sdeprob.errors import InvalidLawError, SolverError
from sdeprob.laws.returns import Returns

_REPLICATES = 3  # the number of runs at the coarsest level, each with a key of its own
_COST_OF_A_DRAW = Cost(seconds=3e-7, memory=64)  # for sorting it and comparing it with other runs
_WITH_QUARTERED = 1.5  # the work of a halved level and its quartered one together, over that of the halved level
_MOST_WORK_GROWTH = 32  # from one round to the next, so that a wrong `cost` shows before it is paid in full
_MOST_BUDGETS = 3  # the clock limits the work to so many times the budget
_RUNS_SHARE = 0.9  # the share of the progress bar that the runs fill; comparing them takes the rest
_DOUBLING_SLACK = 0.25  # doublings, by which the wanted growth may pass a power of two without being rounded up
_STEPS_OF_SIMULATE = ErrorSource(
    "steps of simulate", size="", advice="Pass steps= to problem.simulate, and declare it with sp.size."
)


@dataclasses.dataclass(eq=False)
class BlackBoxEstimator(Estimator):
    """The estimator of any solver that has only `run`. It learns the solver's true cost from one round to the next."""

    is_traceable = True

    def __post_init__(self) -> None:
        task = self.task
        problem = task.problem
        starts = task.starts
        if task.is_traced:
            problem, starts = guarded(problem, starts)
        self._problem = Problem(task._replace(problem=problem))
        # The solver sees each start with its running extremes appended.
        self._starts = jax.vmap(lambda x: problem.point(problem.t0, x).flat)(jnp.asarray(starts))
        sizes = [size._replace(grown=_grown_by_doubling) for size in sizes_of(self.given).values()]
        self._halving = Halving(self, sizes, self._cost)

        # Each round updates these, for choosing the sizes of the next.
        self._draws_per_unit: dict[str, float] = {}  # of the size that sets the number of draws, under its name
        self._slowness = 0.0  # the seconds by the clock that one nominal second takes
        self._seconds_by_the_clock = 0.0  # of all rounds so far

    def unsupported(self) -> str | None:
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of one round: its finest, halved and quartered levels, and its replicates."""
        finest_first = [self._cost(level).seconds for level in self._halving.levels(sizes).values()]
        coarser_levels = _WITH_QUARTERED * sum(finest_first[1:])
        further_replicates = (_REPLICATES - 1) * finest_first[-1]
        return finest_first[0] + coarser_levels + further_replicates

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns what `Halving.finer` does, for a budget that is cut down in case the solver's `cost` is too low."""
        # Both limits are in nominal seconds, as the budget is. The slowness is 0 until a run has been long enough to
        # time.
        allowed_by_the_clock = math.inf
        if self._slowness:
            allowed_by_the_clock = (_MOST_BUDGETS * budget - self._seconds_by_the_clock) / self._slowness
        most_growth = max(_MOST_WORK_GROWTH, 2 ** len(sizes))  # it must be possible to double every size at once
        allowed_by_growth = most_growth * self.seconds(sizes)
        return self._halving.finer(sizes, solution, min(budget, allowed_by_the_clock, allowed_by_growth))

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Returns the solver's laws at these sizes, with the errors that one round of runs shows."""
        study = self._study(sizes, report)
        solution = study.solution()
        # `estimate.sample` is set if the solver gave draws and not quantiles, and `counting_size` is the size that sets
        # their number, such as `paths`. From their ratio, `_cost` predicts the draws of later rounds.
        if study.estimate.sample and study.counting_size:
            name = study.counting_size.name
            self._draws_per_unit = {name: study.finest.value_count / sizes[name]}

        # A law with no spread, in which all draws or quantiles are equal, may have missed a rare outcome if the model
        # can pay at random. It then gets an error of 1, a whole scale, so that it does not count as converged. A
        # horizon at `t0` is exempt, as nothing can happen. Under a transformation those two times may be traced, so
        # time is assumed to pass.
        has_time = self.task.is_traced or self._problem.horizon != self._problem.t0
        may_hide_outcomes = (solution.law.spread() == 0) & self.task.problem.may_pay_at_random & has_time
        further_errors = {
            # If the runs above called `problem.simulate` without `steps`, a pilot run chose those, and recorded their
            # error. They are the same at every level, so the study cannot see that error.
            _STEPS_OF_SIMULATE: np.full(len(self._starts), self._problem._error_of_chosen_steps),
            UNSEEN: 1.0 * may_hide_outcomes,
        }
        return solution._replace(errors=solution.errors | further_errors)

    def _study(self, sizes: Sizes, report: OnProgress) -> ConvergenceStudy:
        """Runs the solver with each size quartered, with other keys, with each size halved, and last at these sizes.

        The finest run comes last, after any code that the levels share has been compiled. This method also updates the
        slowness by which `finer` limits the next round.

        For example, the runs for `(paths, steps) = (1024, 16)` are, in order:

            quartered     (1024, 4) and (256, 8)
            replicates    (512, 8) twice, with the keys 1 and 2
            levels        (512, 8), (1024, 8) and (1024, 16)

        All but the replicates have the key 0. Any run at other sizes than the finest may fail, and then has no laws.
        """
        levels = self._halving.levels(sizes)
        last_halved = list(levels)[-1]  # its level is the coarsest
        round_seconds = self.seconds(sizes)

        def timed_run(level: Sizes, replicate: int = 0) -> SolverRun:
            stopwatch = Stopwatch()
            returns = self._checked_run(level, replicate, may_fail=level != sizes)
            finished = SolverRun(level, returns, as_on_the_first_host(stopwatch.seconds()))
            share_of_round = 0 if self.task.is_traced else min(self._cost(level).seconds / (round_seconds or 1), 1)
            report(_RUNS_SHARE * share_of_round)
            return finished

        quartered = {}
        for size, level in levels.items():
            if size is None:
                continue
            # A quartered run differs from the size's halved level in that size alone.
            count = level[size.name]
            was_halved = count < sizes[size.name]  # one that is too small has been doubled instead
            if was_halved and count >= 2 * size.least:
                quartered[size] = timed_run(level.replace(**{size.name: count // 2}))
        replicates = [timed_run(levels[last_halved], replicate) for replicate in range(1, _REPLICATES)]
        coarsest_first = {size: timed_run(level) for size, level in reversed(levels.items())}
        runs = {size: coarsest_first[size] for size in levels}

        # Each size may compile anew, so only the finest level's time beyond the coarsest one's counts.
        extra_seconds = max(runs[None].seconds - runs[last_halved].seconds - JITTER, 0)
        self._slowness = extra_seconds / (self._cost(sizes).seconds or math.inf)
        # The round's time is inferred from the slowness, so it leaves out compiling too.
        self._seconds_by_the_clock += self._slowness * round_seconds
        return ConvergenceStudy(runs, quartered, replicates, self.task.is_traced)

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of one run: what the solver declares, plus that of handling its draws."""
        draws_per_start = sum(sizes[name] * per_unit for name, per_unit in self._draws_per_unit.items())
        draws = len(self._starts) * draws_per_start
        declared_seconds = self.solver_at(sizes).cost(self._problem, self._starts)
        return Cost(declared_seconds + _COST_OF_A_DRAW.seconds * draws, _COST_OF_A_DRAW.memory * draws)

    def _checked_run(self, sizes: Sizes, replicate: int, *, may_fail: bool) -> Returns | None:
        """Returns the solver's laws at these sizes, or raises an error that says what is wrong with its result.

        A coarse level may be unstable and give NaN, which only shows that it is too coarse. So if it `may_fail`, the
        result is then `None`. Each `replicate` has a key of its own.
        """
        solver = self.solver_at(sizes)
        count = len(self._starts)
        # The key does not depend on the sizes, so all the levels of a round share it.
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


def _grown_by_doubling(count: int, factor: float) -> int:
    """Returns about `count * factor`, and at least twice the count. It only doubles, so a power of two stays one."""
    doublings = max(math.ceil(math.log2(factor) - _DOUBLING_SLACK), 1)
    return count * 2**doublings
