"""Finding the likeliest routes from one start to the sides of branches that few paths reach.

The likeliest route to a side is the nearest point at which its margin is positive, as in the first-order reliability
method (Hasofer and Lind, 1974). The gradient of the margin points to it. That gradient is taken by differences, with a
path for each normal: the kernel runs those at once, through barriers and jumps, and nothing more has to be compiled.

Paths are then sent along the route's *ray*, at radii out to `MOST_RADIUS`. Their returns show what the side can do.
Four more kinds of route cover what a gradient cannot show:

- Counts and categories have no gradient. So each drawn number, and each count of jumps, has a ray of its own.
- A window or a conjunction may lie on no ray. The cross-entropy method closes in on it.
- An outcome may lie equally in all directions, as the outside of a ball does. So some paths have all their normals
  magnified.
- An outcome may need two rare things. So the search is repeated from the rare sides that it has reached.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, UInt32
from scipy.special import chdtri

from sdeprob._tracing.branches import Kind
from sdeprob.simulation.steering.inputs import Inputs
from sdeprob.simulation.steering.watching import Side
from sdeprob.solvers.monte_carlo.steering.mixtures import Gaussian, tempered
from sdeprob.solvers.monte_carlo.steering.paths import PathEnds, SteeredPaths, batches, new_numbers
from sdeprob.solvers.monte_carlo.steering.screening import RARE_SHARE

LEAST_RADIUS = 1.5  # of a ray from the origin, within which ordinary paths serve
MOST_RADIUS = 8.3  # standard deviations, beyond which a chance is lost in the rounding of 1

Effect: TypeAlias = Callable[[PathEnds], Float[np.ndarray, " path"]]  # the size of each path's outcome, if it is rare

_PILOT_PATHS = 1024
_RAY_PATHS = 96
_DIFFERENCE = 1e-4  # of a normal, over which a gradient is taken
_TURNS = 3  # of taking a gradient and following it
_PARALLEL = 0.9  # the cosine from which two directions count as one route
_FIRST_GRADIENTS = 16  # that are shared among the sides, each of which gets at least one
_FIRST_GRADIENT_PATHS = 4096  # that those may take, at a path for each normal
_FURTHER_GRADIENTS = 16  # for a side that matters, in each round
_MOST_ROUTES = 256  # to the sides that matter
_MOST_AXES = 512  # rays of single normals
_MOST_OF_A_JUMP = 32  # such normals of one kind of jump; a route that they show is later copied to the other jumps
_NO_GAIN = 0.3  # the effects at the beginning of a ray, over those along all of it
_RUN_LENGTHS = 12  # of early jumps, that each have a ray
_STRAIGHT_HITS = 0.25  # the share of a ray's paths beyond its first hit that must hit too, for it to serve as it is

_FEWEST_MAGNIFIED = 3  # normals; with fewer, rays cover all directions
_MAGNIFIED_CHANCES = (1e-6, 1e-13)
MAGNIFIED = "large noise in many directions at once"

_ELITE = 0.1  # the share of the paths to which the cross-entropy method is fitted
_MOST_LEVELS = 20
_LEAST_CHANCE = 1e-17
_MOST_CLOSED_IN = 8  # sides for the cross-entropy method, from one base
_MOST_ENTRIES_CLOSED_IN = 8  # of a branch; larger ones are layers of a network, whose margins have no order
_ZOOM_POINTS = 17

_MOST_DEPTH = 3  # rare things that one outcome may need
_BASES_PER_BRANCH = 2
_MOST_BASES = 16
_BASE_PATHS = 256
_FARTHEST_BASE = 6.5  # its radius

_MOST_FAILED = 64  # paths whose returns were not finite, that are kept to be tried with more steps
_FAILED_PER_RUN = 4  # of those, so that they come from all parts of the search
_STEP_FACTORS = (4, 8, 16, 32)  # by which the steps are multiplied in turn

_RETURN = Side("the return's own tail", Kind.DIRECTION, -1)


class Route(NamedTuple):
    """Weighted paths that were sent one way.

    Attributes:
        side: The index of the side that they were sent to, or `None` if they were sent to none.
        place: That side, or that number, in the user's terms.
        law: The law of their normals, at the radius 0 if they lie on a ray.
        direction: That of the ray, if any.
        radii: Each path's distance along the ray.
        weights: With these, sums over the paths estimate expectations over the region that they cover.
        has_siblings: Whether it stands for others like it, which were not followed.
    """

    side: int | None
    place: str
    law: Gaussian
    direction: Float[np.ndarray, " normal"] | None
    radii: Float[np.ndarray, " path"]
    weights: Float[np.ndarray, " path"]
    ends: PathEnds
    has_siblings: bool = False

    def aimed(self, effects: Float[np.ndarray, " path"]) -> Gaussian:
        """Returns the law that is centred where its paths' weighted effects lie."""
        if self.direction is None:
            return self.law
        is_near = np.abs(self.radii) < LEAST_RADIUS
        if is_near.any() and effects[is_near].mean() > _NO_GAIN * effects.mean():
            return self.law  # its base already gives the outcome, and the ray adds nothing
        importance = self.weights * effects
        return Gaussian.shifted(self.law.mean + (importance @ self.radii / importance.sum()) * self.direction)


class _Paths(NamedTuple):
    """Some paths with all that they were run from. Their margins include those of the return's two tails."""

    normals: Float[np.ndarray, "path normal"]
    numbers: UInt32[np.ndarray, " path"]
    ends: PathEnds

    @property
    def margins(self) -> Float[np.ndarray, "side path"]:
        assert self.ends.margins is not None
        return self.ends.margins


class _Base(NamedTuple):
    """A shift of the normals from which a search begins, and how many rare things it has brought about."""

    shift: Float[np.ndarray, " normal"]
    depth: int = 0
    has_siblings: bool = False


@dataclasses.dataclass(eq=False)
class RouteSearch:
    """The search from one start. Its random numbers are its own, so the routes do not depend on a call's seed.

    Attributes:
        most_seconds: The nominal time after which it follows no further side.
        threshold: A return whose passing is sought as a side of its own, with 1 for upwards and -1 for downwards.
        routes: Those that it has found.
        unfinished: The places of the sides that it could not follow to their end.
        pilot: How some ordinary paths ended.
    """

    paths: SteeredPaths
    start: Float[np.ndarray, " d"]
    most_seconds: float
    threshold: tuple[float, int] | None = None

    def __post_init__(self) -> None:
        self.routes: list[Route] = []
        self.unfinished: list[str] = []
        self.sides = [*self.paths.sides, _RETURN, _RETURN]
        if self.threshold is not None:
            self.sides[self._side_of_the_threshold] = _RETURN._replace(kind=Kind.THRESHOLD)
        self._rng = np.random.default_rng(0)
        self._failed: tuple[tuple[np.ndarray, np.uint32], ...] = ()  # the normals and the numbers of some such paths
        self._began = self.paths.seconds
        origin = self._origin = _Base(np.zeros(self.paths.size))
        pilot = self._around(Gaussian.shifted(origin.shift), _PILOT_PATHS)
        self.pilot = pilot.ends
        if not self.paths.size:
            return
        self._magnify()
        bases = self._search_from(origin, pilot)
        for _ in range(_MOST_BASES):
            if not bases or self._is_out_of_time:
                break
            bases.sort(key=lambda base: np.linalg.norm(base.shift))
            base = bases.pop(0)
            bases += self._search_from(base, self._around(Gaussian.shifted(base.shift), _BASE_PATHS))

    def detach(self) -> None:
        """Makes a shallow copy of a search independent of the original."""
        self.routes = list(self.routes)
        self.unfinished = list(self.unfinished)
        self.paths = copy.copy(self.paths)
        self._rng = copy.deepcopy(self._rng)

    def stable_paths(self) -> SteeredPaths | None:
        """Returns paths with more steps, if the returns that were not finite in this search are all finite on them.

        Such a return came from unstable steps, which also give huge finite ones that would pass for a rare outcome.
        """
        if not self._failed:
            return None
        normals, numbers = map(np.array, zip(*self._failed, strict=True))
        for factor in _STEP_FACTORS:
            paths = self.paths.with_steps(factor * self.paths.sizes.steps)
            # The coarse paths must be stable too, which leaves the fine ones a margin.
            if np.isfinite(paths.ends(self.start[None], normals, numbers, is_coarse=True).value).all():
                return paths
        return None

    @property
    def _side_of_the_threshold(self) -> int:
        assert self.threshold is not None
        return len(self.sides) - (2 if self.threshold[1] > 0 else 1)

    @property
    def _is_out_of_time(self) -> bool:
        return self.paths.seconds - self._began > self.most_seconds

    def _run(self, normals: np.ndarray, numbers: np.ndarray) -> _Paths:
        parts = np.cumsum(batches(len(normals), self.paths.size))[:-1]
        pieces = [
            self.paths.ends(self.start[None], *piece, with_margins=True)
            for piece in zip(np.split(normals, parts), np.split(numbers, parts), strict=True)
        ]
        ends = PathEnds(*(np.concatenate(fields, -1) for fields in zip(*pieces, strict=True)))
        failed = np.flatnonzero(~np.isfinite(ends.value))[: min(_FAILED_PER_RUN, _MOST_FAILED - len(self._failed))]
        self._failed += tuple(zip(normals[failed], numbers[failed], strict=True))
        level = 0.0 if self.threshold is None else self.threshold[0] * self.threshold[1]
        assert ends.margins is not None
        margins = np.vstack([ends.margins, ends.value - level, level - ends.value])
        # A path that has failed says nothing of where a side lies.
        is_sound = np.isfinite(ends.value) & ~np.isnan(margins)
        return _Paths(normals, numbers, ends._replace(margins=np.where(is_sound, margins, -np.inf)))

    def _around(self, law: Gaussian, count: int) -> _Paths:
        """Runs so many paths with normals from this law."""
        normals = law.from_standard(self._rng.standard_normal((count, self.paths.size)))
        return self._run(normals, new_numbers(self._rng, count))

    def _magnify(self) -> None:
        """Adds routes of paths whose normals are all magnified, by as much as gives their length a rare size."""
        size = self.paths.size
        if size < _FEWEST_MAGNIFIED:
            return
        for chance in _MAGNIFIED_CHANCES:
            law = Gaussian.shifted(self._origin.shift)._replace(width=math.sqrt(chdtri(size, chance) / size))
            paths = self._around(law, _BASE_PATHS)
            weights = np.exp(-law.log_ratio(paths.normals)) / _BASE_PATHS
            self.routes.append(Route(None, MAGNIFIED, law, None, np.zeros(_BASE_PATHS), weights, paths.ends))

    # One search.

    def _search_from(self, base: _Base, around: _Paths) -> list[_Base]:
        """Follows every side that is rare around this base, and returns the bases for further searches."""
        kinds = np.array([side.kind for side in self.sides])
        has_threshold = np.array([kind.has_threshold for kind in kinds])
        is_rare = ((around.margins > 0).mean(1) < RARE_SHARE) & has_threshold
        is_sought = is_rare | ~has_threshold
        sought = [int(side) for side in np.flatnonzero(is_sought & np.isfinite(around.margins).any(1))]
        if base.depth:
            sought = self._few_of_each_branch(sought)
        first_route = len(self.routes)

        for axis in axes_of(self.paths.steered.inputs, _MOST_AXES // 2):
            if not self._is_out_of_time:
                self._follow_ray(self._with_enough_jumps(base, axis), axis.direction, None, axis.place)
        gradients = min(_FIRST_GRADIENTS, _FIRST_GRADIENT_PATHS // self.paths.size)
        starts_each = max(gradients // max(len(sought), 1), 1) if not base.depth else 1
        not_on_a_ray = []
        for side in sought:
            if self._is_out_of_time:
                self.unfinished += [] if base.depth else [self.sides[side].place]
                continue
            last_rays = [
                self._follow_gradient(base, side, around, path) for path in _nearest(around, side, starts_each)
            ]
            if kinds[side] == Kind.THRESHOLD and not any(_leads_straight(ray, side) for ray in last_rays if ray):
                not_on_a_ray.append(side)

        for side in self._worth_closing_in(not_on_a_ray, self.routes[first_route:]):
            self._close_in(base, side, around)
        return list(self._further_bases(base, self.routes[first_route:], is_rare))

    def _with_enough_jumps(self, base: _Base, axis: "Axis") -> _Base:
        """Returns the base with its jumps brought forward, if few paths would make the one whose draw the axis is."""
        if axis.jump is None or base.depth:
            return base
        shift = self.paths.with_enough_jumps(base.shift, *axis.jump)
        return _Base(shift) if 0 < np.linalg.norm(shift) < _FARTHEST_BASE else base

    def _few_of_each_branch(self, sides: list[int]) -> list[int]:
        """Returns the first few of these sides in each branch. Every pair of the entries of two arrays is too many."""
        branches = [self.sides[side].branch for side in sides]
        return [side for place, side in enumerate(sides) if branches[:place].count(branches[place]) < _BASES_PER_BRANCH]

    # Gradients and rays.

    def _follow_gradient(self, base: _Base, side: int, among: _Paths, path: int) -> Route | None:
        """Follows the side's gradient at this path, and then its gradient where that ray comes nearest to the side.

        It returns the route that it arrives at, which may be one that was known, or `None` if there is no gradient.
        """
        route = None
        for _ in range(_TURNS):
            direction = self._gradient(side, among.normals[path], among.numbers[path])
            if direction is None or (direction := _across(direction, base.shift)) is None:
                return route
            if known := self._known_route(base, side, direction):
                return known
            if route is not None and _is_inferior(route, side):
                self.routes.pop()
            among = self._follow_ray(base, direction, side, self.sides[side].place)
            route = self.routes[-1]
            path = _turning_point(among.margins[side], self.sides[side].kind)
        return route

    def _known_route(self, base: _Base, side: int, direction: np.ndarray) -> Route | None:
        for route in self.routes:
            is_alike = route.side == side and route.direction is not None and route.law.mean is base.shift
            if is_alike and route.direction @ direction > _PARALLEL:  # type: ignore[operator]
                return route
        return None

    def _gradient(self, side: int, normals: np.ndarray, number: np.uint32) -> np.ndarray | None:
        """Returns the direction of the margin's gradient, or `None` if it is 0. Its paths share what is not steered."""
        size = len(normals)
        margins = []
        for rows in np.array_split(np.arange(size + 1), len(batches(size + 1, size))):
            moved = np.tile(normals, (len(rows), 1))
            is_moved = rows < size  # the last row is the path itself
            moved[is_moved, rows[is_moved]] += _DIFFERENCE
            margins.append(self._run(moved, np.full(len(rows), number)).margins[side])
        *at_moved, at_path = np.concatenate(margins)
        with np.errstate(invalid="ignore"):
            gradient = np.nan_to_num(np.array(at_moved) - at_path, posinf=0, neginf=0)
        # Only the direction counts. Scaling it keeps its length from overflowing, beside a path that blew up.
        return gradient / np.abs(gradient).max() if gradient.any() else None

    def _follow_ray(self, base: _Base, direction: np.ndarray, side: int | None, place: str) -> _Paths:
        """Adds the route of paths at even radii along this direction, whose other normals are drawn around the base."""
        offset = float(base.shift @ direction)
        across = base.shift - offset * direction
        farthest = math.sqrt(max(MOST_RADIUS**2 - across @ across, 4.0))
        nearest = offset if base.depth else LEAST_RADIUS
        nearest = min(nearest, farthest - 1)
        spacing = (farthest - nearest) / _RAY_PATHS
        radii = nearest + spacing * (np.arange(_RAY_PATHS) + 0.5)
        noise = self._rng.standard_normal((_RAY_PATHS, len(direction)))
        noise -= np.outer(noise @ direction, direction)
        paths = self._run(across + noise + np.outer(radii, direction), new_numbers(self._rng, _RAY_PATHS))
        log_weights = -(radii**2 + across @ across) / 2 - noise @ across
        weights = np.exp(log_weights) * spacing / math.sqrt(2 * math.pi)
        law = Gaussian.shifted(base.shift)
        self.routes.append(Route(side, place, law, direction, radii - offset, weights, paths.ends, base.has_siblings))
        return paths

    # Windows and conjunctions.

    def _worth_closing_in(self, sides: list[int], routes: list[Route]) -> list[int]:
        """Returns those of the sides that no ray leads straight to, as far as they are few."""
        entries = np.bincount([side.branch + 1 for side in self.sides])
        is_reached = [any(_hits_straight(route, side) for route in routes) for side in sides]
        rest = [side for side, reached in zip(sides, is_reached, strict=True) if not reached]
        rest.sort(key=lambda side: entries[self.sides[side].branch + 1])
        small = [side for side in rest if entries[self.sides[side].branch + 1] <= _MOST_ENTRIES_CLOSED_IN]
        return (small or rest[:1])[:_MOST_CLOSED_IN]

    def _close_in(self, base: _Base, side: int, around: _Paths) -> None:
        """Adds the route that the cross-entropy method finds to the side, if it gets there.

        Each level fits the law to the paths with the greatest margins, so that its chance falls about tenfold.
        """
        count = int(np.clip(8 * self.paths.size, 2 * _PILOT_PATHS, 8 * _PILOT_PATHS))
        law = Gaussian.shifted(base.shift)
        paths = around
        chance = math.inf
        stalls = 0
        for _ in range(_MOST_LEVELS):
            margins = paths.margins[side]
            weights = np.exp(-law.log_ratio(paths.normals))
            is_hit = margins > 0
            if is_hit.mean() > _ELITE / 2 or (stalls == 2 and is_hit.any()):
                self._add_fitted(base, side, law.fitted(paths.normals[is_hit], tempered(weights[is_hit])), count)
                # A law that is fitted to a few lucky hits of a narrow window may never hit it again.
                if stalls < 2 or (_margins(self.routes[-1], side) > 0).any():
                    return
                self.routes.pop()
                break
            level = np.quantile(margins, 1 - _ELITE, method="lower")
            # A count may have one value on most paths, and then only those above it have come nearer.
            is_elite = margins > level
            if not is_elite.any() or self._is_out_of_time:
                return
            earlier_chance = chance
            chance = float(weights[is_elite].sum()) / len(margins)
            if chance < _LEAST_CHANCE:
                return
            stalls = stalls + 1 if chance > earlier_chance / 2 else 0
            if stalls > 2:
                break
            law = law.fitted(paths.normals[is_elite], tempered(weights[is_elite]))
            paths = self._around(law, count)
        self._zoom_in(base, side, law, paths, chance)

    def _add_fitted(self, base: _Base, side: int, law: Gaussian, count: int) -> None:
        paths = self._around(law, count)
        weights = np.exp(-law.log_ratio(paths.normals)) / count
        place = self.sides[side].place
        self.routes.append(Route(side, place, law, None, np.zeros(count), weights, paths.ends, base.has_siblings))

    def _zoom_in(self, base: _Base, side: int, law: Gaussian, paths: _Paths, chance: float) -> None:
        """Adds a route of one path to a window that is too narrow for the randomness that is not steered.

        That path keeps all its other randomness, and is moved along the gradient until its margin is greatest. Its
        weight is the chance of the last level, times the share of that level which the window takes.
        """
        margins = paths.margins[side]
        best = int(margins.argmax())
        direction = self._gradient(side, paths.normals[best], paths.numbers[best])
        if direction is None:
            return
        direction /= np.linalg.norm(direction)
        low, high = -0.5, 0.5
        while high - low > 1e-13:
            moves = np.linspace(low, high, _ZOOM_POINTS)
            line = self._run(paths.normals[best] + np.outer(moves, direction), np.full(len(moves), paths.numbers[best]))
            peak = int(line.margins[side].argmax())
            low, high = moves[max(peak - 1, 0)], moves[min(peak + 1, _ZOOM_POINTS - 1)]
        depth = line.margins[side, peak]
        if depth > 0:
            level = -np.quantile(margins, 1 - _ELITE, method="lower")
            weights = np.array([chance * min(depth / (depth + abs(level)), 1)])
            place = self.sides[side].place
            self.routes.append(Route(side, place, law, None, np.zeros(1), weights, line.ends.take([peak]), True))

    # Several rare things.

    def _further_bases(self, base: _Base, routes: list[Route], is_rare: np.ndarray) -> Iterator[_Base]:
        """Yields the likeliest points of the rare sides that these routes have reached, and of rare jumps."""
        if base.depth + 1 >= _MOST_DEPTH:
            return
        by_branch: dict[int, list[np.ndarray]] = {}
        for side in np.flatnonzero(is_rare[:-2]).tolist():
            arrivals = [point for route in routes if (point := _arrival(route, side)) is not None]
            if arrivals:
                by_branch.setdefault(self.sides[side].branch, []).append(min(arrivals, key=np.linalg.norm))
        if not base.depth:
            by_branch |= {-1 - kind: [shift] for kind, shift in enumerate(self.paths.first_rare_jumps())}
        # A second rare thing would be another branch, a drawn number or a jump.
        inputs = self.paths.steered.inputs
        rare_branches = {self.sides[side].branch for side in np.flatnonzero(is_rare[:-2])}
        if len(rare_branches) < 2 and not (inputs.draws or inputs.hazards):
            return
        taken: list[np.ndarray] = []
        for points in by_branch.values():
            for point in sorted(points, key=np.linalg.norm)[:_BASES_PER_BRANCH]:
                is_new = all(np.linalg.norm(point - other) > 1 for other in [base.shift, *taken])
                if is_new and np.linalg.norm(point) < _FARTHEST_BASE:
                    taken.append(point)
                    yield _Base(point, base.depth + 1, base.has_siblings or len(points) > _BASES_PER_BRANCH)

    # All the routes to what matters.

    def add_routes_to(self, sides: list[int]) -> None:
        """Follows the gradients of these sides from further paths, for as long as that shows new routes.

        A side may be reached at many times, or by many components. If routes are still being found when there are too
        many, or when the time is spent, the side is noted as unfinished.
        """
        origin = self._origin
        self._began = self.paths.seconds
        # With jumps, each path's gradient of the return is a new one, and the rays of the jumps cover those already.
        sides = [side for side in sides if self.sides[side] is not _RETURN or not self.paths.steered.inputs.hazards]
        while sides:
            pilot = self._around(Gaussian.shifted(origin.shift), _PILOT_PATHS)
            still_new = []
            for side in sides:
                known = len(self.routes)
                for path in _nearest(pilot, side, max(_FURTHER_GRADIENTS // len(sides), 2)):
                    self._follow_gradient(origin, side, pilot, path)
                if len(self.routes) > known:
                    still_new.append(side)
            sides = still_new
            if sides and (self._is_out_of_time or sum(route.side in sides for route in self.routes) > _MOST_ROUTES):
                self.unfinished += [self.sides[side].place for side in sides]
                return


class Axis(NamedTuple):
    """A direction that is followed whatever the branches are.

    Attributes:
        jump: For a number that a jump draws, the kind of that jump, and how many of the kind come before it.
    """

    place: str
    direction: Float[np.ndarray, " normal"]
    jump: tuple[int, int] | None = None


def axes_of(inputs: Inputs, most_draws: int, longest_run: float = math.inf) -> Iterator[Axis]:
    """Yields the directions in which runs of jumps come early, and both directions of so many drawn numbers."""

    def along(indices: np.ndarray | int, sign: float = 1.0) -> np.ndarray:
        direction = np.zeros(inputs.size)
        direction[indices] = sign / math.sqrt(np.size(indices))
        return direction

    for slot in inputs.hazards:
        for count in np.unique(np.geomspace(1, min(slot.occurrences, longest_run), _RUN_LENGTHS).round().astype(int)):
            yield Axis(slot.name, along(slot.indices[:count, 0]))
    # The first occurrences come first, since those are the likeliest to happen.
    singles = [
        (occurrence, index, slot)
        for slot in inputs.draws
        for occurrence, row in enumerate(slot.indices)
        for index in row
        if slot.jump is None or occurrence * slot.size < _MOST_OF_A_JUMP
    ]
    for occurrence, index, slot in sorted(singles)[:most_draws]:
        jump = None if slot.jump is None else (slot.jump, occurrence)
        for sign in (1.0, -1.0):
            yield Axis(slot.name.removeprefix("normals of "), along(index, sign), jump)


def _nearest(paths: _Paths, side: int, count: int) -> list[int]:
    """Returns so many of the paths that came nearest to the side, without those that never read it."""
    margins = paths.margins[side]
    return [int(path) for path in np.argsort(-margins)[:count] if np.isfinite(margins[path])]


def _across(gradient: np.ndarray, shift: np.ndarray) -> np.ndarray | None:
    """Returns the unit vector along the gradient, without any part that would undo the shift."""
    if shift.any():
        gradient = gradient - min(gradient @ shift, 0) / (shift @ shift) * shift
    length = np.linalg.norm(gradient)
    return gradient / length if 0 < length < np.inf else None


def _turning_point(margins: Float[np.ndarray, " radius"], kind: Kind) -> int:
    """Returns the path of a ray at which to take the next gradient: just short of the side, or else half way out."""
    if not kind.has_threshold:
        return len(margins) // 2
    hits = np.flatnonzero(margins > 0)
    return int(margins[: max(hits[0], 1)].argmax() if len(hits) else margins.argmax())


def _margins(route: Route, side: int) -> Float[np.ndarray, " path"]:
    assert route.ends.margins is not None
    return route.ends.margins[side]


def _hits_straight(route: Route, side: int) -> bool:
    """Returns whether a good share of a ray's paths reach the side, once the first has."""
    hits = np.flatnonzero(_margins(route, side) > 0)
    return len(hits) > 2 and len(hits) > _STRAIGHT_HITS * (len(route.radii) - hits[0])


def _leads_straight(route: Route, side: int) -> bool:
    """Returns whether a ray reaches the side, or still comes steadily nearer to it where the ray ends."""
    *_, earlier, last = np.array_split(_margins(route, side), 4)
    with np.errstate(invalid="ignore"):
        noise = math.sqrt((np.diff(earlier).var() + np.diff(last).var()) / 2 / len(last))
        is_approaching = last.mean() - earlier.mean() > 3 * noise and not (_margins(route, side) > 0).any()
    return _hits_straight(route, side) or bool(is_approaching)


def _is_inferior(route: Route, side: int) -> bool:
    """Returns whether a ray that a later gradient improves on can be dropped, since it shows nothing of the side."""
    return not (_margins(route, side) > 0).any() and route.place != _RETURN.place


def _arrival(route: Route, side: int) -> Float[np.ndarray, " normal"] | None:
    """Returns a point of the route around which most paths are on the side, if there is one."""
    if not _hits_straight(route, side):
        return None
    if route.direction is None:
        return route.law.mean
    first = np.flatnonzero(_margins(route, side) > 0)[0]
    return route.law.mean + (route.radii[first] + 0.5) * route.direction
