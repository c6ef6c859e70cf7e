"""Importance sampling along the routes from one start, until the tails that they lead to are known well enough."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.growth import INDEPENDENT_ORDER, growth_factor, step_factor
from sdeprob.accuracy.refinement import first_run_limit, refine
from sdeprob.accuracy.sizes import Sizes
from sdeprob.solvers.monte_carlo.steering.mixtures import Gaussian, Mixture, effective_count
from sdeprob.solvers.monte_carlo.steering.paths import PathEnds, batches, new_numbers
from sdeprob.solvers.monte_carlo.steering.routes import MAGNIFIED, MOST_RADIUS, Route, RouteSearch

REPLICAS = 32  # into which the paths are dealt, whose scatter gives the errors

_ROUND_PATHS = 4096  # in each round of fitting the mixture
_PATHS_PER_ROUTE = 64  # the same, where the routes are many
_FEWEST_ROUNDS = 2
_MOST_ROUNDS = 6
_MOST_RISING_ROUNDS = 16  # further ones, while the paths have yet to reach the outcome
_NEGLIGIBLE_SHARE = 1e-3  # of what the best route gives
_MATTERING_SHARE = 1e-2  # the same, from which a side is searched for further routes
_SAME_ROUTE = 1.0  # the distance between two means, within which one law serves for both
_MOST_ROUTES = 512
_MOST_COPIED = 4  # routes, to other jumps
_OUTLIER_SHARE = 0.1  # of the variance: a path that gives more is taken to have come by a route that the mixture lacks
_MOST_OUTLIERS = 4  # that become routes in one round
_STANDS_OUT = 2.5  # the size of a normal that is put down to such a route, and not to chance
_LOST_SHARE = 0.6  # of the goal as an earlier round measured it
_MOST_REFITS = 3
_MOST_PATHS = 2**23
_MOST_PATH_GROWTH = 16
_FAR_RADIUS = MOST_RADIUS - 0.7  # from which an outcome may go on beyond the end of a ray
_BIAS_SHARE = 0.4  # of the error that is allowed


class Goal(Protocol):
    """What is rare, and how much each path has of it."""

    @property
    def ladder_share(self) -> float:
        """As in `Mixture`."""

    @property
    def is_fixed(self) -> bool:
        """Whether its effects stay the same from one round of fitting to the next."""

    def effects(self, ends: PathEnds) -> Float[np.ndarray, " path"]:
        """Returns the size of each path's outcome, which is 0 for an ordinary path, and for one that has failed."""

    def stages(self, ends: PathEnds, weights: Float[np.ndarray, " path"]) -> tuple[np.ndarray, bool]:
        """Returns the effects to fit a mixture to, and whether those are the goal's own and not a step towards it."""


class WeightedPaths(NamedTuple):
    """Independent steered paths. A sum over them with the weights, divided by their number, is an expectation."""

    fine: PathEnds
    coarse: PathEnds
    weights: Float[np.ndarray, " path"]

    @classmethod
    def joined(cls, parts: list["WeightedPaths"]) -> "WeightedPaths":
        def ends(which: int) -> PathEnds:
            return PathEnds(*map(np.concatenate, zip(*(part[which][:4] for part in parts), strict=True)))

        return cls(ends(0), ends(1), np.concatenate([part.weights for part in parts]))


class Accuracy(NamedTuple):
    """How well some paths measure a goal. Both errors are shares of what is allowed, and `value` is the result."""

    noise: float
    bias: float
    value: object = None

    @property
    def error(self) -> float:
        return self.noise + self.bias


@dataclasses.dataclass(eq=False)
class TailSampler:
    """Draws paths from a mixture of the routes that lead to a goal, and keeps them for later calls.

    Attributes:
        place: The side that the largest share of the goal comes by, in the user's terms.
        doubt: Why the paths may miss some of the goal whatever their number, if there is a reason.
        seconds: The nominal time of all its paths.
    """

    search: RouteSearch
    goal: Goal
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.doubt: str | None = None
        self.place = ""
        self._paths = dataclasses.replace(self.search.paths, seconds=0.0)
        self._other_seconds = 0.0  # of weighing draws, and of paths on coarser grids
        self._drawn: list[WeightedPaths] = []
        self._outliers: list[tuple[float, np.ndarray]] = []
        self._refits = 0
        self._surest_goal = 0.0  # the largest estimate of the goal from a round with no outlier
        self._mixture = self._mixture_of_the_routes()

    def fit(self) -> "TailSampler":
        """Seeks further routes to the sides that matter, fits the mixture to the goal, and returns itself."""
        search = self.search
        if search.routes:
            _, contributions = self._contributions(search.routes)
            is_mattering = contributions > _MATTERING_SHARE * contributions.max()
            sides = {route.side for route, matters in zip(search.routes, is_mattering, strict=True) if matters}
            search.add_routes_to(sorted(side for side in sides if side is not None))
        self._drawn, self._outliers = [], []
        self._mixture = self._mixture_of_the_routes()
        if self._mixture is not None:
            self._fit(self._mixture)
            if (extended := self._with_other_jumps(self._mixture)) is not None:
                self._fit(extended)
        return self

    def _with_other_jumps(self, mixture: Mixture) -> Mixture | None:
        """Returns the mixture with its main routes copied to the other jumps of their kind, if it lacks any."""
        routes = list(mixture.routes)
        shares = list(mixture.shares / mixture.shares.sum())
        for main in np.argsort(-mixture.shares)[:_MOST_COPIED]:
            for mean, share in self._paths.at_other_jumps(routes[main].mean):
                is_new = min(np.linalg.norm(mean - route.mean) for route in routes) > _SAME_ROUTE
                if is_new and len(routes) < _MOST_ROUTES:
                    routes.append(Gaussian.shifted(mean))
                    shares.append(share)
        return mixture._replace(routes=routes, shares=np.array(shares)) if len(routes) > len(mixture.routes) else None

    @property
    def seconds(self) -> float:
        return self._other_seconds + self._paths.seconds

    @property
    def has_routes(self) -> bool:
        return self._mixture is not None

    def _contributions(self, routes: list[Route]) -> tuple[list[np.ndarray], Float[np.ndarray, " route"]]:
        """Returns the effects of each route's paths, and the expected effect that each route gives."""
        ends = PathEnds(*(np.concatenate(field) for field in zip(*(route.ends[:4] for route in routes), strict=True)))
        weights = np.concatenate([route.weights for route in routes])
        effects = self.goal.effects(ends)
        if not effects.any():
            effects, _ = self.goal.stages(ends, weights * len(weights))
        by_route = np.split(effects, np.cumsum([len(route.weights) for route in routes])[:-1])
        return by_route, np.array([route.weights @ own for route, own in zip(routes, by_route, strict=True)])

    def _mixture_of_the_routes(self) -> Mixture | None:
        """Returns the mixture of the search's routes that give any of the goal."""
        search = self.search
        if not search.routes:
            return None
        effects, contributions = self._contributions(search.routes)
        laws: list[Gaussian] = []
        shares = []
        count = np.count_nonzero(contributions > _NEGLIGIBLE_SHARE * contributions.max())
        means = np.zeros((count, self._paths.size))
        for index in np.argsort(-contributions)[:count]:
            route = search.routes[index]
            law = route.aimed(effects[index])
            distances = np.linalg.norm(means[: len(laws)] - law.mean, axis=1)
            if route.direction is not None and (distances < _SAME_ROUTE).any():
                continue
            means[len(laws)] = law.mean
            self.place = self.place or route.place
            laws.append(law)
            shares.append(contributions[index])
            if contributions[index] > _MATTERING_SHARE * contributions.max():
                self._note_any_doubt(route, effects[index])
        if len(laws) > _MOST_ROUTES:
            self.doubt = self.doubt or f"It comes by more than {_MOST_ROUTES} routes."
        return Mixture(laws[:_MOST_ROUTES], np.array(shares[:_MOST_ROUTES]), self.goal.ladder_share) if laws else None

    def _note_any_doubt(self, route: Route, effects: np.ndarray) -> None:
        importance = route.weights * effects
        inputs = self._paths.steered.inputs
        if route.direction is not None:
            radii = np.linalg.norm(route.law.mean + route.radii[:, None] * route.direction, axis=1)
            if importance[radii > _FAR_RADIUS].sum() > _MATTERING_SHARE * importance.sum():
                self.doubt = "It goes on growing out to chances below 1e-14, so the mean may be infinite."
        # Magnified normals cover every direction, so where they give the most, no route is missing.
        if self.place != MAGNIFIED and (route.has_siblings or route.place in self.search.unfinished):
            self.doubt = self.doubt or "It comes by more routes, or by narrower ones, than can be followed."
        is_by_a_draw = route.side is None or bool(inputs.hazards or inputs.draws)
        if not inputs.is_whole and (is_by_a_draw or not inputs.motions):
            self.doubt = self.doubt or "A path has more jumps, dates or Brownian motions than can be steered."

    def _fit(self, mixture: Mixture) -> None:
        """Fits the mixture to its own paths for as long as that lowers their variance, and keeps the best one."""
        count = max(_ROUND_PATHS, _PATHS_PER_ROUTE * len(mixture.routes))
        count = batches(count, self._paths.size // 4)[0]
        began = self.seconds
        best_share = 0.0
        rounds = 0
        for _ in range(_MOST_ROUNDS + _MOST_RISING_ROUNDS):
            draws = mixture.draws(self.rng, count)
            self._other_seconds += 2 * mixture.seconds_of(count)  # the fit takes about as long again
            ends = self._paths.ends(self.search.start[None], draws.normals, new_numbers(self.rng, count))
            effects, is_there = self.goal.stages(ends, draws.weights)
            importance = draws.weights * effects
            self._mixture = mixture if not best_share else self._mixture
            outliers = _outliers(importance, draws.normals)
            if is_there:
                rounds += 1
                share = effective_count(importance) / count
                has_gained = share > 1.2 * best_share
                if importance.mean() < _LOST_SHARE * self._surest_goal:
                    return  # the fit has lost a narrow route, without which the rest only looks easier
                if not outliers and self.goal.is_fixed:
                    self._surest_goal = max(self._surest_goal, importance.mean())
                # A mixture that has met an outlier is worse than those that have not yet only in appearance.
                if share > best_share or outliers:
                    self._mixture, best_share = mixture, share
                is_out_of_time = self.seconds - began > self.search.most_seconds
                if (
                    rounds >= _MOST_ROUNDS
                    or is_out_of_time
                    or (rounds >= _FEWEST_ROUNDS and not has_gained and not outliers)
                ):
                    return
            mixture = _with_routes_to(mixture.fitted(draws, importance), outliers)

    def shuffled_draws(self, count: int) -> tuple[Float[np.ndarray, "path normal"], Float[np.ndarray, " path"]]:
        """Returns the normals and the weights of so many paths, in an order that makes each replica a fair sample."""
        assert self._mixture is not None
        draws = self._mixture.draws(self.rng, count)
        self._other_seconds += self._mixture.seconds_of(count)
        order = self.rng.permutation(count)
        return draws.normals[order], draws.weights[order]

    def draw(self, count: int) -> WeightedPaths:
        """Returns at least so many paths, of which earlier calls may have drawn some."""
        assert self._mixture is not None
        missing = count - sum(len(part.weights) for part in self._drawn)
        size = max(self._paths.size, 3 * len(self._mixture.routes))
        for part in batches(missing, size) if missing > 0 else []:
            normals, weights = self.shuffled_draws(part)
            arguments = (self.search.start[None], normals, new_numbers(self.rng, part))
            fine = self._paths.ends(*arguments)
            coarse = self._paths.ends(*arguments, is_coarse=True) if self._paths.has_coarse_paths else fine
            importance = weights * self.goal.effects(fine)
            self._outliers += [(importance[path], normals[path].copy()) for path in np.argsort(-importance)[:2]]
            self._drawn.append(WeightedPaths(fine, coarse, weights))
        self._drawn = [WeightedPaths.joined(self._drawn)]
        return self._drawn[0]

    def first_paths(self) -> WeightedPaths:
        """Returns enough paths to show how large the goal is."""
        assert self._mixture is not None
        return self.draw(max(2 * _ROUND_PATHS, _PATHS_PER_ROUTE * len(self._mixture.routes)))

    def _seconds_of(self, count: int) -> float:
        assert self._mixture is not None
        return self._paths.seconds_of(count) + self._mixture.seconds_of(count)

    def seconds_for(self, excess: float) -> float:
        """Returns the nominal time that removing this excess of noise would take."""
        return self._seconds_of(math.ceil(len(self.first_paths().weights) * min(excess, 1e6) ** 2))

    def measure(self, judge: Callable[[WeightedPaths], Accuracy], budget: float) -> Accuracy:
        """Adds paths or steps until the judge finds an error of at most 1, or the budget is spent."""

        def run(sizes: Sizes, report: OnProgress) -> Accuracy:
            if sizes.steps != self._paths.sizes.steps:
                self._other_seconds = self.seconds
                self._paths = self._paths.with_steps(sizes.steps)
                self._drawn, self._outliers = [], []
            drawn = sum(len(part.weights) for part in self._drawn)
            for count in np.linspace(drawn, sizes.paths, 5)[1:]:  # in parts, between which the clock may end the run
                paths = self.draw(int(count))
                report(0.25)
            return judge(paths)

        def seconds(sizes: Sizes) -> float:
            kept = sum(len(part.weights) for part in self._drawn) * (sizes.steps == self._paths.sizes.steps)
            return self._seconds_of(max(sizes.paths - kept, 0)) * sizes.steps / self._paths.sizes.steps

        def finer(sizes: Sizes, accuracy: Accuracy, left: float) -> Sizes | None:
            if self._refit():
                return sizes if seconds(sizes) < left else None
            if accuracy.bias > max(_BIAS_SHARE, accuracy.noise / 2):
                factor = 2 ** math.ceil(math.log2(step_factor(accuracy.bias / _BIAS_SHARE)))  # so that the blocks stay
                more_steps = sizes.replace(steps=factor * sizes.steps)
                if seconds(more_steps) < left:
                    return more_steps
            excess = accuracy.noise / max(1 - accuracy.bias, 1 - _BIAS_SHARE)
            wanted = min(sizes.paths * growth_factor(excess, INDEPENDENT_ORDER, _MOST_PATH_GROWTH), _MOST_PATHS)
            affordable = sizes.paths * (1 + max(left, 0) / self._seconds_of(sizes.paths))
            paths = int(min(wanted, affordable))
            return sizes.replace(paths=paths) if paths > 1.2 * sizes.paths else None

        first = Sizes(paths=len(self.first_paths().weights), steps=self._paths.sizes.steps)
        limit = first_run_limit(budget)
        return refine(first, run, finer, 1.0, seconds=seconds, budget=budget, first_limit=limit).result

    def _refit(self) -> bool:
        """Adds routes for paths that make much of the variance, and drops all paths, if there are such paths."""
        assert self._mixture is not None
        paths = self._drawn[0]
        variance = ((paths.weights * self.goal.effects(paths.fine)) ** 2).sum()
        largest = sorted(self._outliers, key=lambda outlier: -outlier[0])[:_MOST_OUTLIERS]
        outliers = [normals for importance, normals in largest if importance**2 > _OUTLIER_SHARE * variance]
        if not outliers or self._refits == _MOST_REFITS:
            return False
        self._refits += 1
        self._drawn, self._outliers = [], []
        self._fit(_with_routes_to(self._mixture, outliers))
        return True


def _outliers(importance: Float[np.ndarray, " path"], normals: Float[np.ndarray, "path normal"]) -> list[np.ndarray]:
    """Returns the normals of the paths that each make much of the variance."""
    largest = np.argsort(-importance)[:_MOST_OUTLIERS]
    with np.errstate(over="ignore"):  # a path whose steps blew up shows no route
        squares = importance**2
    return [normals[path] for path in largest if squares[path] > _OUTLIER_SHARE * squares.sum()]


def _with_routes_to(mixture: Mixture, outliers: list[np.ndarray]) -> Mixture:
    """Returns the mixture with a route for each of these vectors of normals.

    Most of such a vector is chance. The new route keeps its part along the nearest route, and the entries that stand
    out beside that. In few dimensions it keeps all of them.
    """
    routes = list(mixture.routes)
    for normals in outliers:
        means = np.array([route.mean for route in mixture.routes])
        units = means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-9)
        along = units @ normals
        kept = max(along.max(), 0) * units[along.argmax()]
        rest = normals - kept
        least = 0.0 if len(normals) <= 4 else max(_STANDS_OUT, math.sqrt(2 * math.log(len(normals))))
        routes.append(Gaussian.shifted(kept + rest * (np.abs(rest) > least)))
    shares = mixture.shares / mixture.shares.sum()
    return mixture._replace(routes=routes, shares=np.r_[shares, [_OUTLIER_SHARE] * len(outliers)])
