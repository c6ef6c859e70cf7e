"""The sizes of a search for a rare event, and the law that its tail makes with ordinary paths."""

import abc
import dataclasses
import math
from operator import itemgetter
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress, scaled
from sdeprob.accuracy.estimator import Estimator, Outcome
from sdeprob.accuracy.solution import Errors, ErrorSource, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.laws.statistics import CVaR, Probability, Quantile
from sdeprob.simulation.tilting import is_steered
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.planning import Sizes
from sdeprob.solvers.monte_carlo.sizing import even, fewest_steps, first_cut, last_step, span_of
from sdeprob.solvers.monte_carlo.splitting.aim import Aim
from sdeprob.solvers.monte_carlo.splitting.search import (
    FEWEST_REPLICAS,
    FEWEST_STAGES,
    LEAST_CHANCE,
    MOST_STAGES,
    ROUTES,
    Reading,
    Search,
    paths_in_a_replica,
    seconds_of_a_path,
)
from sdeprob.solvers.monte_carlo.splitting.tails import bridged, spliced

NOT_MET = ErrorSource(
    "no path met it",
    advice=f"The event may be impossible, rarer than {LEAST_CHANCE:g}, or due to one draw that cannot be steered.",
)
UNSTEERED = ErrorSource(
    "draws that are not steered",
    advice="The run may have missed a route through a far draw of a prior, of x0, of a payment, or of a jump whose "
    "distribution has no quantile function. If none of those can cause the event, trust the other errors.",
)
MOST_STARTS = 64
_COMMON, _FAR, _FARTHEST = (
    0.02,
    2e-3,
    1e-4,
)  # chances: ordinary paths serve above the first two, and never below the last
# for the ordinary paths, and the share of their law that the tail replaces
_BODY_TOL = 0.03
_SPLICED = 0.005
# nominal seconds, and replicas, before each measurement
_LEARNING = 4.0
_PREPARING = 10
# of the tolerance
_STEP_SHARE = 0.3
_CUT_SHARE = 0.3
_MOST_CUTS = 14


class RareEstimator(Estimator[MonteCarlo], abc.ABC):
    """One search from each start, all at the same sizes. `paths` counts those of all replicas."""

    searches: list[Search]
    body: Outcome  # of ordinary paths

    @abc.abstractmethod
    def prepare(self, budget: float) -> None:
        """Sets `body` and `searches`."""

    def unsupported(self) -> str | None:
        if len(self.task.starts) > MOST_STARTS:
            return f"a rare event is searched for from each start, and the limit is {MOST_STARTS} starts"
        return PathEstimator(self.given, self.task).unsupported()

    def first(self, budget: float) -> MonteCarlo:
        """With no horizon, exploring shows for how long paths must be followed."""
        self.prepare(budget / 8)
        task = self.task
        self._cuts = set[float | None]()
        until = self.body.solver.until
        share = task.bound.rtol if task.bound and task.bound.rtol else task.tol
        if task.problem.is_open_ended and not self.given.until:
            rates = rates_at(task.problem, task.starts)
            until = max(first_cut(task, 0.0, is_noisy=True), float(divide(16.0, rates.jumps)))
        for search in self.searches if until and not self.given.until else ():
            chance = 0.0
            for _ in range(_MOST_CUTS):
                earlier = chance
                (chance, cut) = search.explore(self._sizes(until))
                later = float(f"{until * (4 if cut >= chance / 2 else 2 if cut > 0.1 * chance else 1.5):.3g}")
                is_settled = cut < 0.8 * _CUT_SHARE * share * chance or (not chance and not task.problem.is_open_ended)
                # A few early hits show nothing of the cut, so a shorter run must have found much the same.
                is_settled &= not task.problem.is_open_ended or chance > _FAR or earlier > chance / 8
                if is_settled or self.seconds(self._solver(self._sizes(later))) > (1.5 if chance else 0.5) * budget:
                    break
                until = later
        return self._solver(self._sizes(until))

    def seconds(self, solver: MonteCarlo) -> float:
        sizes = Sizes.of(solver)
        is_new = solver.until not in self._cuts
        paths = sizes.paths + is_new * _PREPARING * paths_in_a_replica(self.task)
        return len(self.task.starts) * (
            is_new * _LEARNING + paths * seconds_of_a_path(self.task, sizes, solver._scheme)
        )

    def finer(self, solver: MonteCarlo, solution: Solution, budget: float) -> MonteCarlo | None:
        tol = self.task.tol
        sizes = Sizes.of(solver)
        unit = paths_in_a_replica(self.task)
        mendable = solution.error - solution.errors.get(UNSTEERED, 0)
        if solution.worst(NOT_MET) or mendable.max() <= tol:
            return None
        noise = solution.errors[SAMPLING] + solution.errors[ROUTES]
        options = []
        if solution.worst(HORIZON_CUT) > max(2 * _CUT_SHARE * tol, noise.max() / 4) and not self.given.until:
            longer = self._sizes(float(f"{2 * sizes.until:.3g}"))
            options.append(longer._replace(steps=max(longer.steps, self.given.steps or even(1.5 * sizes.steps))))
        if solution.worst(TIME_STEP) > max(_STEP_SHARE * tol, noise.max() / 4) and not self.given.steps:
            factor = np.clip(1.2 * math.sqrt(solution.worst(TIME_STEP) / (_STEP_SHARE * tol)), 1.5, 4)
            options.append(sizes._replace(steps=even(factor * sizes.steps), paths=self._sizes(sizes.until).paths))
        for option in map(self._solver, options):
            if self.seconds(option) <= budget:
                return option
        if self.given.paths:
            return None
        # Earlier replicas are kept, so only the further ones need the budget.
        factor = np.clip(1.1 * np.max(noise / np.maximum(tol - (mendable - noise), tol / 3)) ** 2, 1.3, 8)
        further = min(factor - 1, 0.5 * budget / self.seconds(solver)) * sizes.paths // unit * unit
        return self._solver(sizes._replace(paths=sizes.paths + int(further))) if further > 0.15 * sizes.paths else None

    def advice(self, solver: MonteCarlo, solution: Solution) -> str:
        largest = max(solution.errors, key=solution.worst)
        if largest is HORIZON_CUT:
            return f"The event still happens after until={solver.until:g}. Raise budget, or give a horizon."
        return largest.advice or super().advice(solver, solution._replace(errors={largest: solution.errors[largest]}))

    def _measured(self, solver: MonteCarlo, report: OnProgress) -> list[Any]:
        self._cuts.add(solver.until)
        return [one.measure(Sizes.of(solver), scaled(report, 1 / len(self.searches))) for one in self.searches]

    def _bars(self, reading: Reading | None, chance: float, solver: MonteCarlo) -> dict[ErrorSource, float]:
        bars = dict.fromkeys((SAMPLING, TIME_STEP, HORIZON_CUT, ROUTES, UNSTEERED, NOT_MET), 0.0)
        if reading is None:
            return bars | {NOT_MET: np.inf}
        bars |= reading.errors
        bars[SAMPLING] += (3 if self.task.bound else 2) * reading.noise
        problem = self.task.problem
        is_blind = problem.priors or problem.start is not None or any(one.is_random for one in problem.payments)
        if (is_blind or not all(map(is_steered, problem.jumps))) and chance * (solver.paths or 0) < 10:
            bars[UNSTEERED] = reading.value
        return bars

    def _sizes(self, until: float | None) -> Sizes:
        task = self.task
        given = Sizes.of(self.given)
        body = Sizes.of(self.body.solver)
        rates = rates_at(task.problem, task.starts)
        span = span_of(task.problem, until)
        growth = given.growth or (3.0 if task.problem.is_open_ended else min(body.growth, 8.0))
        steps = max(
            2 * np.clip(2 * rates.drift * span, FEWEST_STAGES, MOST_STAGES),
            span * max(2 * rates.drift, rates.jumps / 24) * last_step(growth),
            fewest_steps(task, until, growth),
            0 if task.problem.is_open_ended else body.steps * (until / body.until if until else 1),
        )
        return Sizes(
            given.paths or FEWEST_REPLICAS * paths_in_a_replica(task), given.steps or even(steps), until, growth
        )

    def _solver(self, sizes: Sizes) -> MonteCarlo:
        return dataclasses.replace(self.given, **sizes._asdict(), splitting=True)

    def _plain(self) -> MonteCarlo:
        return dataclasses.replace(self.given, paths=None, steps=None, until=None, growth=None, splitting=None)

    def _search(self, start: int, aim: Aim, share: float | None, first: float) -> Search:
        key = np.random.SeedSequence([*self.task.key, start]).generate_state(2)
        own = self.task._replace(starts=self.task.starts[[start]], key=key)
        return Search(own, self.given._scheme, aim, share, first)


def stacked(bars: list[dict[ErrorSource, float]]) -> Errors:
    return {source: np.array([one[source] for one in bars]) for source in bars[0]}


class TailEstimator(RareEstimator):
    """For a target far out in the law of the return."""

    @classmethod
    def if_needed(cls, given: MonteCarlo, task: Task, budget: float) -> "TailEstimator | None":
        """Where ordinary paths would be too many."""
        target = task.target
        if task.is_traced or task.is_chain or not isinstance(target, Probability | Quantile | CVaR):
            if given.splitting and not task.is_traced:
                raise ValueError("splitting=True needs a Model, and a target that is a Probability, Quantile or CVaR.")
            return None
        if given.splitting is False or not task.problem.moves_at_random or (given.paths and not given.splitting):
            return None
        plain = PathEstimator(given, task)
        if given.splitting or target._share < _FARTHEST:
            return cls(given, task)
        if len(task.starts) > MOST_STARTS or plain.unsupported():
            return None
        if not isinstance(target, Probability):
            return cls(given, task) if target._share < _FAR and plain.forecast() > budget / 3 else None
        trial = plain.first(budget / 8)
        if (solution := plain.run(trial, lambda share: None)).failure:
            return None
        value, chance = (one(solution.law) + 1 / (trial.paths or 1) for one in (target._of, target._scale))
        value = np.where(target._scale(solution.law) > 0, value, np.rint(value))
        allowed = task.bound.allowed(value, 0.0) if task.bound else 1.5 * task.tol * target._scale(solution.law)
        return (
            cls(given, task)
            if is_too_rare(chance, allowed, plain.seconds(trial) / (trial.paths or 1), budget)
            else None
        )

    def prepare(self, budget: float) -> None:
        task = self.task
        target = self.task.target
        own = task._replace(target=None, bound=None, tol=max(task.tol, _BODY_TOL))
        self.body = PathEstimator(self._plain(), own).solve(budget, False)
        self.searches = []
        for start in range(len(task.starts)):
            law = self.body.solution.law.map(itemgetter(start))
            share = None
            if isinstance(target, Probability):
                sign = 1.0 if law.sf(np.array([target._level]))[0] < 0.5 else -1.0
                level = target._level if sign > 0 else np.nextafter(-target._level, -np.inf)
            else:
                is_upper = target.tail == "upper" if isinstance(target, CVaR) else target.u > 0.5  # type: ignore[union-attr]
                sign, level, share = 2.0 * is_upper - 1, np.inf, target._share  # type: ignore[union-attr]
            first = (law if sign > 0 else law.negated()).quantile(
                np.array([1 - max(_SPLICED, min(4 * (share or 0), 0.9))])
            )
            self.searches.append(self._search(start, Aim(np.asarray(sign), np.asarray(level)), share, first[0]))

    def run(self, solver: MonteCarlo, report: OnProgress) -> Solution:
        body = self.body.solution
        laws, bars = zip(
            *map(
                self._law_and_bars,
                range(len(self.searches)),
                self._measured(solver, report),
                [solver] * len(self.searches),
            ),
            strict=True,
        )
        law = concatenated([one.map(lambda array: array[None]) for one in laws])
        errors = stacked(list(bars))
        # The ordinary paths' biases belong to their own cells.
        middles = law.edges[:, :-1] + law.mass / 2
        cells = np.array(
            [np.searchsorted(edges[1:-1], own) for edges, own in zip(body.law.edges, middles, strict=True)]
        )
        shifts = {source: np.take_along_axis(one, cells[:, None], -1) for source, one in body.shifts().items()}
        kept = {name: getattr(body, name) for name in ("sample", "by_draw", "unfinished", "parts")}
        return Solution(law, {SAMPLING: 0 * errors[SAMPLING]}, lambda: shifts, of_the_target=errors, **kept)

    def _law_and_bars(self, start: int, found: Any, solver: MonteCarlo) -> tuple[QuantileFunction, dict[Any, float]]:
        search = self.searches[start]
        target = self.task.target
        sizes = Sizes.of(solver)
        body = self.body.solution.law.map(lambda array: array[start])
        is_upper = search.aim.sign > 0
        if found is None:
            return body, self._bars(None, 0.0, solver)
        tail, knots = found
        share: float = target._share  # type: ignore[union-attr]
        body = body if is_upper else body.negated()
        passed = tail.masses[:, 0, ::-1].mean(0).cumsum()
        aimed = (
            (knots < search.aim.level).sum() if isinstance(target, Probability) else (passed > 1.5 * share).sum() - 1
        )
        law = spliced(body, knots[0], *bridged(body, tail, knots, max(aimed, 0)))
        level = float(search.aim.level) if isinstance(target, Probability) else law.quantile(np.array([1 - share]))[0]
        chances, excess = tail.beyond(knots, level if isinstance(target, Probability) else np.nextafter(level, -np.inf))
        chance = chances[:, 0].mean()
        reading = search.read(sizes, tail, excess / share if isinstance(target, CVaR) else chances, chances)
        bars = self._bars(reading if chance else None, chance, solver)
        if isinstance(target, Quantile) and chance:
            total = sum(bars.values()) / chance
            moved = abs(
                law.quantile(1 - np.clip(share * np.array([1 + total, max(1 - total, 0.1)]), 0, 1)) - level
            ).max()
            bars = {source: float(moved * divide(bar / chance, total)) for source, bar in bars.items()}
        return law if is_upper else law.negated(), bars


def is_too_rare(chance: np.ndarray, allowed: np.ndarray, seconds_of_one: float, budget: float) -> bool:
    """For ordinary paths to bring three standard errors within what is allowed."""
    return bool(((chance < _COMMON) & (9 * chance * seconds_of_one > budget / 3 * allowed**2)).any())
