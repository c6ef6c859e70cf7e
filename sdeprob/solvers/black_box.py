"""The estimator of a solver that offers only `run`.

Each size is halved twice, which shows its bias and checks its declared order (Roache, 1994). Runs with other keys show
the noise, and a difference that noise explains is not counted as bias.
"""

import itertools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, as_key, divide, namespace, root
from sdeprob.errors import InvalidLawError, SolverError
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import Sample
from sdeprob.refinement import OnProgress
from sdeprob.solvers.halving import Cost, Halving
from sdeprob.solvers.monte_carlo.gradients import guarded
from sdeprob.solvers.problem import Problem
from sdeprob.solvers.protocol import Solver
from sdeprob.solvers.sizes import Size, count_of, resized
from sdeprob.solvers.solution import UNSEEN, Errors, Solution, Source, Task

_REPLICATES = 3
_MEAN_DISTANCE = math.sqrt(2 / math.pi)  # of a sample from its law, over `sampling_distance`
_CHANCE = 1.5  # times the mean distance between two noisy runs, which nine pairs in ten stay within
_SLOWEST = 1.2  # the least factor by which halving a size is taken to raise its error
_DRAW = Cost(seconds=3e-7, memory=64)  # of sorting and comparing one
_MOST_GROWTH = 32  # of the work from one level to the next, so that a wrong `cost` shows before it is paid
_OVERRUN, _JITTER = 3, 0.25  # the clock limits the work to this many budgets, and ignores this many seconds
_SIMULATION = Source("steps of simulate", "", "Give simulate steps= of your own, as a size.")
_QUANTILES = Source("quantiles", "", "No size sets the number of quantiles: give more, or declare one.")


class _Level(NamedTuple):
    solver: Solver
    returns: Returns | None  # none where a coarse level gave NaN
    seconds: float  # by the clock


class BlackBox(Halving[Solver]):
    is_traceable = True

    def __init__(self, given: Solver, task: Task):
        super().__init__(given, task)
        problem, starts = guarded(task.problem, task.starts) if task.is_traced else (task.problem, task.starts)
        self._problem = Problem(task._replace(problem=problem))
        self._starts = jax.vmap(lambda x: problem.point(problem.t0, x).flat)(jnp.asarray(starts))
        self._draws: tuple[Size, float] | None = None  # the size that sets their number, and how many it gives for each
        self._slowness = self._clocked = 0.0  # seconds by the clock: for each nominal one, and so far

    def unsupported(self) -> None:
        return None

    def cost(self, solver: Solver) -> Cost:
        draws = len(self._starts) * count_of(solver, self._draws[0].name) * self._draws[1] if self._draws else 0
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
        plans, total = self.levels(solver), self.seconds(solver)
        coarsest = list(plans.values())[-1]

        def level(plan: Solver, replicate: int = 0) -> _Level:
            found = self._level(plan, replicate, may_fail=plan is not solver)
            report(0 if self.task.is_traced else min(self.cost(plan).seconds / total, 1) * 0.9)
            return found

        # The finest comes last, so that what is done only once does not count as its time.
        halved = {size: level(plan) for size, plan in reversed(plans.items())}
        quartered = {
            size: level(resized(plan, {size.name: count // 2}))
            for size, plan in plans.items()
            if size and size.least <= (count := count_of(plan, size.name)) // 2 and count < count_of(solver, size.name)
        }
        replicates = [halved[list(plans)[-1]], *(level(coarsest, number) for number in range(1, _REPLICATES))]
        # Each size may compile anew, so only the time beyond that of the first runs at the other sizes counts.
        others = [one.seconds for size, one in (*halved.items(), *quartered.items()) if size]
        extra = max(halved[None].seconds - min(others, default=math.inf) - _JITTER, 0)
        self._slowness = extra / (self.cost(solver).seconds or math.inf)
        self._clocked += self._slowness * total
        return self._solution(dict(reversed(halved.items())), quartered, replicates)

    def _solution(
        self, halved: dict[Size | None, _Level], quartered: dict[Size, _Level], replicates: list[_Level]
    ) -> Solution:
        finest = halved[None].returns
        assert finest is not None
        estimate, problem = finest._estimate, self.task.problem
        law, scale, xp = estimate.law, estimate.law.scale(), namespace(estimate)
        pairs = dict(zip(filter(None, halved), itertools.pairwise(halved.values()), strict=True))

        def apart(one: _Level, other: _Level) -> Array:
            if one.returns is None or other.returns is None:
                return np.full(len(scale), np.inf)
            return relative(wasserstein(one.returns._law, other.returns._law), scale)

        scatter = (
            sum(itertools.starmap(apart, itertools.combinations(replicates, 2))) / math.comb(_REPLICATES, 2) / 2**0.5
        )
        scatter = xp.where(xp.isfinite(scatter), scatter, 0)
        is_sample = estimate.sample is not None and (self.task.is_traced or scatter.any() or _is_shuffled(estimate))
        resolving = next((size for size, pair in pairs.items() if len(set(map(_values, pair)) - {0}) > 1), None)
        sampling = resolving if estimate.sample else list(halved)[-1]
        if estimate.sample and resolving:
            self._draws = resolving, _values(halved[None]) / count_of(halved[None].solver, resolving.name)

        def noise(level: _Level) -> Array:
            """The mean distance of a run from the law that it samples."""
            if is_sample and level.returns is not None:
                measured = scatter * (_values(replicates[0]) / _values(level)) ** 0.5
                return xp.maximum(measured, _MEAN_DISTANCE * _independent_error(level.returns._estimate, scale))
            counts = [count_of(one.solver, sampling.name) for one in (replicates[0], level)] if sampling else [1, 1]
            return scatter * (counts[0] / counts[1]) ** (sampling.order if sampling else 0)

        errors: Errors = {}
        hidden = np.zeros(len(scale))  # the biases that the noise could conceal
        for size, (fine, coarse) in pairs.items():
            # Nothing but chance is expected from the number of samples, so it takes more to show a bias there.
            margin, gain = _CHANCE * (1.5 if size is sampling else 1), 2 ** min(size.order, 4)
            chance = xp.hypot(noise(fine), noise(coarse))
            change, factor = root(apart(fine, coarse) ** 2 - (margin * chance) ** 2), size.factor
            if count_of(coarse.solver, size.name) > count_of(fine.solver, size.name):
                factor *= gain  # it was too small to halve, and was doubled
            error = factor * change
            if (coarser := quartered.get(size)) and coarser.returns is not None and coarse.returns is not None:
                earlier = root(apart(coarse, coarser) ** 2 - (margin * xp.hypot(noise(coarse), noise(coarser))) ** 2)
                observed = (change > chance) / (xp.maximum(divide(earlier, change, np.inf), _SLOWEST) - 1)
                error, chance = xp.maximum(xp.maximum(error, observed * change), factor * earlier / gain), chance / gain
            errors[size.source], hidden = error, hidden + factor * chance * (size is not sampling)

        own, sample = estimate.error, None
        if estimate.sample:
            own = own - _independent_error(estimate, scale)
        if is_sample or self.task.is_traced or scatter.any():
            advice = None if sampling else "No size sets the number of draws: make more, or declare one with sp.size."
            name, error = sampling.name if sampling else "", noise(halved[None]) / _MEAN_DISTANCE
            errors[Source("sampling", name, advice, is_sample)] = error
            errors[Source("bias within the noise", name, advice)] = hidden
            sample = self._effective_sample(estimate, error) if is_sample else None
        # That of a run by another solver falls with all its sizes. That of quantiles falls with their number.
        own = xp.where(own > 1e-12, own, 0)
        if finest.solver is not None:
            errors[Source(type(finest.solver).__name__)] = own
        elif resolving:
            errors[resolving.source] = xp.maximum(errors[resolving.source], own)
        else:
            errors[_QUANTILES] = own
        errors[_SIMULATION] = np.full(
            len(scale), max((run.error for run in self._problem._pilot_runs.values()), default=0)
        )
        errors[UNSEEN] = 1.0 * ((law.spread() == 0) & problem.may_pay_at_random)
        return Solution(law, errors, None, estimate.draws, estimate.particles, finest.diagnostics, sample)

    def _effective_sample(self, estimate: Estimate, error: Array) -> Sample | None:
        """Correlated draws count as fewer, in the error bars too."""
        if self.task.is_traced or estimate.sample is None:
            return estimate.sample
        share = divide(_independent_error(estimate, estimate.law.scale()), error, 1.0).min() ** 2
        return Sample(max(round(estimate.sample.count * min(share, 1)), 1))

    def _level(self, solver: Solver, replicate: int, *, may_fail: bool) -> _Level:
        key, began, count = as_key(self.task.key), time.perf_counter(), len(self._starts)
        returns: Any = None
        try:
            returns = solver.run(self._problem, self._starts, jax.random.fold_in(key, replicate))
        except InvalidLawError as error:
            if not may_fail:
                raise SolverError(f"{solver!r} gave no law: {error}") from error
            return _Level(solver, None, time.perf_counter() - began)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            if self.task.is_traced:
                raise SolverError(f"{solver!r} cannot run under jit, vmap or grad: its run is not pure JAX.") from error
            raise
        if not isinstance(returns, Returns):
            raise SolverError(
                f"{solver!r} gave {type(returns).__name__} from run: give sp.Returns.from_draws(draws) or from_quantiles."
            )
        if returns.shape != (count,):
            raise SolverError(
                f"{solver!r} gave a batch of shape {returns.shape} for {count} starts. Give one law for each: "
                f"the draws or quantiles must have shape ({count}, number)."
            )
        return _Level(solver, returns, time.perf_counter() - began)


def _values(level: _Level) -> int:
    """The number of draws or quantiles of each law; 0 if it failed."""
    stored = None if level.returns is None else level.returns._stored
    return 0 if stored is None else stored.given_values or stored.draw_count or stored.law.low.shape[-1]


def _independent_error(estimate: Estimate, scale: Array) -> Array:
    return relative(estimate.law.sampling_distance(estimate.draw_count or 1), scale)


def _is_shuffled(estimate: Estimate) -> bool:
    """Values that no key changes are a quadrature rule if they are sorted, and otherwise draws from a fixed seed."""
    return estimate.draws is not None and bool((np.diff(estimate.draws) < 0).any())
