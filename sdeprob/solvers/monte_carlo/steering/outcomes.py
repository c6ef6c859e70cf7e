"""The rare outcomes of one task: whether they matter, the tails that they give, and the error that is left."""

import copy
import dataclasses
import math
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.caching import kept_with_first
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ErrorSource, Task
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import CVaR, Mean
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.time_scales import Rates, rates_at
from sdeprob.solvers.monte_carlo.planning import independent_key
from sdeprob.solvers.monte_carlo.steering.many_starts import FIRST_STARTS, along_rays, first_starts
from sdeprob.solvers.monte_carlo.steering.paths import PathEnds, SteeredPaths
from sdeprob.solvers.monte_carlo.steering.routes import Route, RouteSearch
from sdeprob.solvers.monte_carlo.steering.sampler import Accuracy, Goal, TailSampler, WeightedPaths
from sdeprob.solvers.monte_carlo.steering.splicing import Tail, bars_of, law_with, measured_tail

TAIL_SHARE = 0.02  # of the law on each side, beyond which an outcome may be rare
SIGNS = (-1, 1)  # of the lower tail and the upper one

_ANY_KEY = np.zeros(2, np.uint32)  # the paths' own numbers give them fresh randomness
_STEERING_STREAM = 2**20  # of the task's key
_LEAST_SEARCH_SECONDS = 3.0  # nominal, however small the budget
_SEARCH_SHARE = 0.3  # of the budget
_SAMPLING_SHARE = 0.6  # of the budget
_MOST_NEW_BEGINNINGS = 3  # of a search, each with more steps

# Ordinary paths serve while these errors of theirs stay within these shares of what is allowed.
_MOST_TAIL_NOISE = 0.6
_MOST_UNSEEN = 0.1
_MOST_UNSEEN_IN_DOUBT = 0.3  # the same, where steered paths may lack a route and so would serve no better
_DOUBT_MARGIN = 1.5  # on what those paths show to be unseen
_SURE = 0.8  # of those shares, within which a mixture need not be fitted to make sure
_LOST = 10  # times what the steered paths measure, from which a route has seen something that they miss
_RAY_MARGIN = 5  # by which one ray may understate what is unseen, since it shows only one of several routes
_NOISE_OF_A_LAW = 1.5  # the sampling error of a typical law, in spreads, times the root of the paths
_LOOSE_TOL = 0.05  # for the law, when only a quantile or a probability must be accurate
_TAILS_SHARE = 0.5  # of what is allowed, for the error of the measured tails
TYPICAL_ERRORS = 2  # standard errors of the tails, that count in the error of the whole law

_HARMLESS_IN_A_ROW = 3  # of the suspect starts, after which those that are less suspect are not searched
_UNSETTLED_SHARE = 0.02  # of the rare outcomes, that may still come after the earlier cut
_LATE_SHARE = 0.1  # of the paths that reach a side: if fewer have done so by the early cut, it is a late one


class BeyondTheBody(NamedTuple):
    """This `Goal` is the part of the return that lies beyond two of its quantiles."""

    low: float
    high: float
    ladder_share: float = 0.1
    is_fixed: bool = True

    @classmethod
    def of(cls, returns: Float[np.ndarray, " path"]) -> "BeyondTheBody":
        """Returns the goal for a law that has given these returns, of which some must be finite."""
        return cls(*np.quantile(returns[np.isfinite(returns)], [TAIL_SHARE, 1 - TAIL_SHARE], method="nearest"))

    def excesses(self, ends: PathEnds) -> Float[np.ndarray, "2 path"]:
        """Returns how far each path's return lies in the lower tail, and in the upper one."""
        values = np.where(np.isfinite(ends.value), ends.value, self.low)
        return np.maximum([self.low - values, values - self.high], 0)

    def effects(self, ends: PathEnds) -> Float[np.ndarray, " path"]:
        return self.excesses(ends).sum(0)

    def stages(self, ends: PathEnds, weights: Float[np.ndarray, " path"]) -> tuple[np.ndarray, bool]:
        return self.effects(ends), True


class _Body(NamedTuple):
    """What so many ordinary paths show of the law from one start."""

    goal: BeyondTheBody
    median: float
    spread: float
    paths: int

    @classmethod
    def of(cls, returns: Float[np.ndarray, " path"], paths: int) -> "_Body":
        goal = BeyondTheBody.of(returns)
        returns = returns[np.isfinite(returns)]
        median = float(np.median(returns))
        # The returns are clipped, since one rare path among the ordinary ones would swell their spread.
        return cls(goal, median, float(np.abs(returns.clip(goal.low, goal.high) - median).mean()), paths)


class _Screened(NamedTuple):
    """What the rays from one start show.

    Attributes:
        suspicion: From 1 on, an outcome may matter, and only a mixture of the routes can tell.
        unseen: As in `Findings`.
    """

    suspicion: float
    unseen: Float[np.ndarray, " 2"]

    @classmethod
    def of(cls, misses: Float[np.ndarray, "route 3 2"]) -> "_Screened":
        noise, largest_share, _ = misses.max(0, initial=0)
        _, unseen_share, unseen = misses.sum(0)
        unseen_share = np.maximum(unseen_share, _RAY_MARGIN * largest_share)
        return cls(max(2 * noise.max() / _MOST_TAIL_NOISE, unseen_share.max() / _MOST_UNSEEN), unseen)


class Findings(NamedTuple):
    """What was found from one start.

    Attributes:
        tails: The measured tails. Ordinary paths serve for any other.
        unseen: For each side that has no such tail, the part of the mean that ordinary paths are too few to meet.
        place: The branch that most of it comes by, in the user's terms.
        doubt: Why something that matters may still be missing, if there is a reason.
        starts_late: Whether a common side that matters is first reached after the usual cut.
        rough_tails: Tails that matter, but that ordinary paths measure better. Only another solver is held to them.
    """

    tails: tuple[Tail, ...] = ()
    unseen: Float[np.ndarray, " 2"] = np.zeros(2)
    place: str = ""
    doubt: str | None = None
    starts_late: bool = False
    rough_tails: tuple[Tail, ...] = ()

    @property
    def matters(self) -> bool:
        """Whether a method that knows only ordinary paths would be wrong."""
        return bool(self.tails) or self.doubt is not None

    @property
    def cause(self) -> str:
        """The beginning of a warning."""
        return f"An outcome that ordinary paths hardly meet matters, through {self.place}."


def error_source(findings: list[Findings]) -> ErrorSource:
    """Returns the source of the measured tails' error, whose advice points to the user's own line."""
    first = next(found for found in findings if found.matters)
    return ErrorSource("rare outcomes", "", f"{first.cause} Raise budget or tol.", is_of_tails=True)


def doubt_source(findings: list[Findings]) -> ErrorSource:
    """Returns the source of an error that could not be measured."""
    first = next(found for found in findings if found.doubt)
    ask = "Ask for its chance with target=sp.Probability(...), or for a quantile, which it does not move."
    return ErrorSource("unresolved outcomes", "", f"{first.cause} {first.doubt} {ask}")


@dataclasses.dataclass(eq=False)
class RareOutcomes:
    """The searches and the steered paths of one task, which it keeps for all the runs of a solver.

    Attributes:
        sizes: Those of a stable run of ordinary paths, whose cut is late enough for any reward.
        seconds: The nominal time that has been spent.
    """

    task: Task
    scheme: Scheme
    sizes: Sizes
    budget: float

    def __post_init__(self) -> None:
        self._rates = rates_at(self.task.problem, self.task.starts)
        self._paths = SteeredPaths.of(self.task._replace(key=_ANY_KEY), self.sizes, self.scheme, self._rates)
        self._samplers: list[TailSampler] = []
        self._searches: dict[int, RouteSearch] = {}
        self._findings: dict[int, Findings] = {}
        self._screened: dict[int, _Screened] = {}
        self._is_cut_early = False

    @property
    def seconds(self) -> float:
        searching = sum(search.paths.seconds for search in self._searches.values())
        return self._paths.seconds + searching + sum(sampler.seconds for sampler in self._samplers)

    def search(self, start: int, threshold: tuple[float, int] | None = None) -> RouteSearch:
        """Returns the search from the start with this index. A model that is evaluated again is searched once."""
        task = self.task
        most_seconds = max(_SEARCH_SHARE * self.budget, _LEAST_SEARCH_SECONDS)
        arguments = (np.asarray(task.starts[start]), self._paths.sizes, self.scheme, self._rates)
        search = copy.copy(_search(task.problem, *arguments, most_seconds, threshold))
        if (steps := search.paths.sizes.steps) > self._paths.sizes.steps:  # the other starts will need them too
            self._paths = dataclasses.replace(self._paths.with_steps(steps), seconds=self._paths.seconds)
        # Further routes are added to the copy, so that a later call begins from the same ones.
        search.detach()
        self._searches[start] = search
        return search

    def rng(self, start: int) -> np.random.Generator:
        return np.random.default_rng(independent_key(self.task.key, _STEERING_STREAM + start))

    def sampler(self, start: int, goal: Goal | None = None) -> TailSampler:
        """Returns a sampler from this start, which has yet to be fitted. By default its goal is the return's tails."""
        search = self._searches.get(start) or self.search(start)
        self._samplers.append(TailSampler(search, goal or BeyondTheBody.of(search.pilot.value), self.rng(start)))
        return self._samplers[-1]

    def findings(
        self, law: QuantileFunction, paths: int, is_suspect: Bool[np.ndarray, " start"], until: float | None
    ) -> list[Findings]:
        """Returns what is found from each start, whose law from so many ordinary paths, cut at `until`, is given.

        Of many starts a few are searched first, and then those from which their routes lead to anything that matters.
        """
        self._is_cut_early = until is not None and until < self.sizes.until and not self.task.problem.is_open_ended
        suspects = np.flatnonzero(is_suspect)
        first = suspects[first_starts(self._paths, np.asarray(self.task.starts)[suspects])].tolist()
        for start in first:
            self._find(start, law.map(itemgetter(start)), paths, len(suspects))
        others = np.setdiff1d(suspects, first)
        if any(self._findings[start].starts_late for start in first):
            unsearched = dict.fromkeys(others.tolist(), Findings(starts_late=True))
        else:
            unsearched = self._screen(others, law, paths, first)
        findings = unsearched | self._findings
        return [findings.get(start, Findings()) for start in range(len(is_suspect))]

    def _screen(
        self, starts: np.ndarray, law: QuantileFunction, paths: int, searched: list[int]
    ) -> dict[int, Findings]:
        """Follows the routes of the searched starts from these too, and searches those where they may matter.

        It returns what the routes show from the rest. The starts are searched from the most suspect on, until a few in
        a row have shown nothing, or the budget is spent.
        """
        if new := [start for start in starts.tolist() if start not in self._screened]:
            routes = self._routes_by_importance(searched)
            rays = along_rays(self._paths, np.asarray(self.task.starts)[new], routes, paths)
            laws = law.map(itemgetter(new))
            bodies = zip(
                *np.asarray(laws.quantile(laws.for_each_law([TAIL_SHARE, 0.5, 1 - TAIL_SHARE]))).T, strict=True
            )
            self._screened |= dict.fromkeys(new, _Screened(0.0, np.zeros(2)))
            for start, (low, median, high), spread, (ends, weights) in zip(
                new, bodies, laws.spread(), rays, strict=False
            ):
                misses = self._misses(_Body(BeyondTheBody(low, high), median, spread, paths), ends, weights)
                self._screened[start] = _Screened.of(misses)

        findings = {start: Findings(unseen=self._screened[start].unseen) for start in starts.tolist()}
        suspects = [start for start in findings if self._screened[start].suspicion >= 1]
        doubt = "There are too many starts to search them all within the budget: give fewer at a time, or raise budget."
        place = next((found.place for found in self._findings.values() if found.matters), "a branch of the model")
        harmless = 0
        for start in sorted(suspects, key=lambda start: -self._screened[start].suspicion):
            if harmless == _HARMLESS_IN_A_ROW:
                break
            if start not in self._findings and self.seconds > self.budget:
                findings[start] = Findings(place=place, doubt=doubt)
                continue
            self._find(start, law.map(itemgetter(start)), paths, len(starts))
            harmless = 0 if self._findings[start].matters else harmless + 1
        return findings

    def _routes_by_importance(self, searched: list[int]) -> list[Route]:
        """Returns the routes from these starts. Those that lead furthest beyond the body of their law come first."""
        scored = []
        for start in searched:
            search = self._searches[start]
            if np.isfinite(search.pilot.value).any():
                goal = BeyondTheBody.of(search.pilot.value)
                width = goal.high - goal.low or 1.0
                scored += [(goal.effects(route.ends).max() / width, route) for route in search.routes]
        return [route for _, route in sorted(scored, key=lambda pair: -pair[0])]

    def _find(self, start: int, law: QuantileFunction, paths: int, starts: int) -> None:
        """Searches from one start, and measures the tails that matter. It does so once."""
        earlier = self._findings.get(start)
        if earlier is not None and not earlier.starts_late:
            return
        search = self._searches.get(start) or self.search(start)
        if not np.isfinite(search.pilot.value).any():
            self._findings[start] = Findings()
        elif self._is_cut_early and _starts_late(search):
            self._findings[start] = Findings(starts_late=True)
        else:
            budget = _SAMPLING_SHARE * self.budget / min(starts, FIRST_STARTS)
            self._findings[start] = self._judged(start, _Body.of(search.pilot.value, paths), law, budget)

    def _judged(self, start: int, body: _Body, law: QuantileFunction, budget: float) -> Findings:
        """Returns what the routes from one start show, by the cheapest means that can tell whether they matter."""
        search = self._searches[start]
        by_route = np.array([self._misses(body, route.ends, route.weights) for route in search.routes]).reshape(
            -1, 3, 2
        )
        screened = _Screened.of(by_route)
        if screened.suspicion < 1:
            doubt = "The search for it did not end within the budget." if search.unfinished else None
            return Findings(unseen=screened.unseen, place=next(iter(search.unfinished), ""), doubt=doubt)

        sampler = self.sampler(start)
        noise, largest_share, _ = by_route.max(0)
        if noise.max() <= _MOST_TAIL_NOISE and largest_share.max() <= _MOST_UNSEEN:
            # Routes that overlap count one outcome many times, which the weights of their mixture do not.
            noise, unseen_share, unseen = self._misses_of(body, sampler)
            if noise.max() < _SURE * _MOST_TAIL_NOISE and unseen_share.max() < _SURE * _MOST_UNSEEN:
                return Findings(unseen=unseen)

        found = self._measured(sampler.fit(), body, law, budget)
        # A window that is too narrow for any of these paths was seen by the search alone. A route that has met only a
        # little of what they measure is judged on their scale, since on its own any outcome would look large.
        paths = sampler.first_paths()
        measured = _mean_excesses(body.goal.excesses(paths.fine), paths.weights / len(paths.weights)).sum()
        lost_share = max(self._misses(body, route.ends, route.weights, measured)[1].max() for route in search.routes)
        if lost_share > max(_MOST_UNSEEN, _LOST * self._misses_of(body, sampler)[:2].max()):
            return found._replace(doubt=sampler.doubt or "The search met it, and the steered paths did not.")
        return found

    def _measured(self, sampler: TailSampler, body: _Body, law: QuantileFunction, budget: float) -> Findings:
        """Returns the findings of a fitted sampler, with the tails that matter measured."""
        noise, unseen_share, unseen = self._misses_of(body, sampler)
        matters = (noise > _MOST_TAIL_NOISE) | (unseen_share > _MOST_UNSEEN)
        found = Findings(unseen=unseen * ~matters, place=sampler.place)
        if not matters.any():
            return found
        if self._is_unsettled(body.goal, sampler.first_paths()):
            return found._replace(doubt="It goes on growing with time, so the mean may be infinite.")
        signs = [sign for sign, flag in zip(SIGNS, matters, strict=True) if flag]
        accuracy_of = partial(self._accuracy, law, body.paths, signs)
        if sampler.doubt and unseen_share.max() < _MOST_UNSEEN_IN_DOUBT:
            # Ordinary paths see nearly all of these tails, and no route can be missing from them.
            rough_tails = accuracy_of(sampler.first_paths()).value
            return found._replace(unseen=_DOUBT_MARGIN * unseen, rough_tails=rough_tails)  # type: ignore[arg-type]
        accuracy = sampler.measure(accuracy_of, budget)
        return found._replace(tails=accuracy.value, doubt=sampler.doubt)  # type: ignore[arg-type]

    def _is_unsettled(self, goal: BeyondTheBody, paths: WeightedPaths) -> bool:
        """Returns whether the rare returns still change when the discount should have left nothing of them."""
        if self.task.problem.is_open_ended:  # the measured tails then have an error for the cut
            return False
        effects = goal.effects(paths.fine)
        changes = np.abs(effects - goal.effects(paths.fine._replace(value=paths.fine.early_value)))
        return bool(paths.weights @ changes > _UNSETTLED_SHARE * (paths.weights @ effects))

    def _allowed(self, mean: float, scale: float) -> float:
        """Returns the error of the mean that the task's tolerance allows, for a law with this mean and this scale."""
        task = self.task
        if task.target is None:
            return task.tol * scale
        if not isinstance(task.target, Mean | CVaR):
            return _LOOSE_TOL * scale
        # A bar has three standard errors, where the error of a law has two.
        of_the_target = task.tol * scale if task.bound is None else 2 / 3 * float(task.bound.allowed(mean, 0.0))
        return min(of_the_target * task.target._share, _LOOSE_TOL * scale)

    def _misses_of(self, body: _Body, sampler: TailSampler) -> Float[np.ndarray, "3 2"]:
        paths = sampler.first_paths()
        return self._misses(body, paths.fine, paths.weights / len(paths.weights))

    def _misses(
        self, body: _Body, ends: PathEnds, weights: np.ndarray, least_scale: float = 0.0
    ) -> Float[np.ndarray, "*route 3 2"]:
        """Returns what ordinary paths would get wrong of each tail, as these weighted paths show it.

        Where the chance `S` of exceeding is above one over their number `N`, they err by `√(S / N)`, and beyond that
        they miss all of it. The rows are the integrals of those two as shares of what is allowed, and then the second
        in the return's units.
        """
        excesses = body.goal.excesses(ends)
        lower, upper = _mean_excesses(excesses, weights)
        scale = max(body.spread + lower + upper, least_scale) or abs(body.median)
        allowed = self._allowed(body.median - lower + upper, scale)
        # The ordinary paths will be about as many as the body alone needs.
        paths = max(body.paths, int(min(float(divide(_NOISE_OF_A_LAW * body.spread, allowed)), 2**13) ** 2))
        order = np.argsort(-excesses)
        widths = -np.diff(np.take_along_axis(excesses, order, -1), append=0)
        chances = np.take_along_axis(weights[None], order, -1).cumsum(-1)
        is_unseen = chances * paths < 1
        noise = (widths * np.sqrt(chances / paths) * ~is_unseen).sum(-1)
        unseen = (widths * chances * is_unseen).sum(-1)
        rows = np.array([divide(noise, allowed, 1e9 * noise), divide(unseen, allowed, np.sign(unseen)), unseen])
        return np.moveaxis(rows, (0, 1), (-2, -1))

    def _accuracy(
        self, body: QuantileFunction, ordinary_paths: int, signs: list[int], paths: WeightedPaths
    ) -> Accuracy:
        """Returns the tails that these paths give, and their errors."""
        measured = (tail_of_returns(self.task.problem, paths, body, sign, ordinary_paths) for sign in signs)
        tails = tuple(tail for tail in measured if tail is not None)
        law = law_with(body, tails)
        allowed = _TAILS_SHARE * self._allowed(float(law.mean()), float(law.scale()))
        noise = bars_of(law, tails, noise=TYPICAL_ERRORS, bias=0).distance(law)
        bias = bars_of(law, tails, noise=0).distance(law)
        return Accuracy(float(divide(noise, allowed)), float(divide(bias, allowed)), tails)


def _mean_excesses(excesses: Float[np.ndarray, "2 ... path"], weights: np.ndarray) -> Float[np.ndarray, " 2"]:
    """Returns what the lower and the upper tail add to the mean absolute return, by the route that shows the most."""
    return (excesses * weights).sum(-1).reshape(2, -1).max(-1)


def tail_of_returns(
    problem: FullProblem,
    paths: WeightedPaths,
    body: QuantileFunction,
    sign: int,
    ordinary_paths: int,
    threshold: float | None = None,
) -> Tail | None:
    """Returns the tail of the return that these paths give on one side of the single law `body`."""
    outcomes = [sign * values for values in (paths.fine.value, paths.coarse.value, paths.fine.early_value)]
    of_outcome = body if sign > 0 else body.negated()
    first = float(of_outcome.quantile(np.array([1 - TAIL_SHARE]))[0])
    first = first if threshold is None else min(first, threshold)
    return measured_tail(problem, paths, outcomes, sign, first, ordinary_paths, threshold)


@kept_with_first
def _search(
    problem: FullProblem,
    start: np.ndarray,
    sizes: Sizes,
    scheme: Scheme,
    rates: Rates,
    most_seconds: float,
    threshold: tuple[float, int] | None,
) -> RouteSearch:
    """Returns the search from one start. It begins again with more steps if those of `sizes` prove unstable.

    The steps were chosen for the drift at the starts, and a drift such as `-x³` is far stiffer where steered paths go.
    """
    task = Task(problem, start[None], math.inf, _ANY_KEY)
    search = RouteSearch(SteeredPaths.of(task, sizes, scheme, rates), start, most_seconds, threshold)
    for _ in range(_MOST_NEW_BEGINNINGS):
        if (paths := search.stable_paths()) is None:
            break
        search = RouteSearch(paths, start, most_seconds, threshold)
    return search


def _starts_late(search: RouteSearch) -> bool:
    """Returns whether many paths reach some side, and nearly all of them only after the early cut."""
    pilot = search.pilot
    assert pilot.margins is not None and pilot.early_margins is not None
    early_hits = (pilot.early_margins > 0).sum(-1)
    hits = (pilot.margins[: len(early_hits)] > 0).sum(-1)
    return bool((early_hits + 1 < _LATE_SHARE * hits).any())
