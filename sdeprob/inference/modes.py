"""The search for all of the posterior's modes that hold a share of its mass.

The potential is minimised from three kinds of start:

- Draws from the priors find modes with wide basins.
- Scans find narrow ones, such as that of a frequency. Each follows one coordinate across its prior, through the best
  mode so far, and takes more points wherever the likelihood oscillates. They are repeated while they find better modes.
- Images of a mode, in which parameters have changed places or signs, find the copies that a symmetry makes.

No search can be sure of every mode, but one that was cut short gives a warning.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr, softmax

from sdeprob._runtime.arrays import middle_levels
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.metropolis import Mode
from sdeprob.inference.peak import (
    NoFiniteLikelihood,
    Peak,
    Position,
    Target,
    laplace_factor,
    minimised,
    potential_anywhere,
    recentred,
    steps_needed,
)
from sdeprob.inference.unknowns import Unknowns
from sdeprob.problem.priors import shape_of


class _Effort(NamedTuple):
    """The sizes of a search, which keep it well below the cost of sampling."""

    candidates: int  # draws from the priors at which the potential is evaluated
    starts: int  # of those, from which it is minimised in one round
    coordinates: int  # that are scanned
    first_points: int  # of a scan
    most_points: int  # to which a scan may be refined
    failures: int  # minima of the scans in a row that lead to no mode, after which the higher ones are left
    line_points: int  # at which a barrier between two positions is looked for
    images: int  # of a mode, at which the potential is evaluated


_FOR_CHEAP = _Effort(256, 12, 64, 48, 2**15, 8, 15, 1024)
_FOR_COSTLY = _Effort(16, 4, 16, 12, 2**11, 3, 3, 12)

_PRIOR_DRAWS = 4096  # whose quantiles place a scan; they reach about 3.6 standard deviations
_MOST_NUMBERS = 2**22  # in those draws, if the unknowns are many
_SCAN_REACH = 3.7  # the normal score of each end of a scan
_LEAST_TURN = 0.01  # a smaller change of the log likelihood between two points is taken for numerical noise
_TURN_WINDOW = 9  # points, among which three turns show that a scan has fewer than about eight points in a period
_MOST_REFINEMENTS = 14  # halvings of a scan's spacing
_MOST_IMAGES = 1024  # of each kind, of which the priors rule out most at no cost
_MOST_ROUNDS = 6
_MOST_MODES = 48
_LEAST_BARRIER = 1.0  # by which the potential must rise between two minima; chains cross a lower one freely
_LEAST_GAIN = 0.5  # the fall of the potential that makes a minimum better than the best so far
_NEGLIGIBLE = 25.0  # a minimum this far above the best has no mass, even if it is a million times as wide
_LEAST_WEIGHT = 3e-4  # by Laplace's approximation, of a mode that is sampled; it would get less than one draw
_SAME_POINT = 1e-3  # the distance in each coordinate within which two minimisations found one minimum


class _Minimum(NamedTuple):
    value: float
    position: Position
    target: Target  # with its grid, if it has one, adapted there


class _Start(NamedTuple):
    value: float
    position: Position
    first_step: float  # a longer one could leave the basin


class _Search:
    """The distinct minima that have been found so far, from the lowest up, and the resolution at which they were."""

    def __init__(self, target: Target, key: jax.Array):
        self.effort = _FOR_COSTLY if target.likelihood.is_costly else _FOR_CHEAP
        self.target = target
        self.steps = target.likelihood.first_steps
        self.is_resolved = True
        self.minima: list[_Minimum] = []
        self.warning: str | None = None
        count = int(np.clip(_MOST_NUMBERS // target.unknowns.size, self.effort.candidates, _PRIOR_DRAWS))
        self.draws = np.asarray(_prior_draws(target.unknowns, jax.random.split(key, count)))

    @property
    def modes(self) -> list[_Minimum]:
        """The minima that may hold some mass."""
        return [minimum for minimum in self.minima if minimum.value < self.minima[0].value + _NEGLIGIBLE]

    def evaluated(self, positions: Iterable[Position]) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """Returns the potential and minus the log likelihood at each position, with infinity for NaN."""
        target = jax.device_put(self.target)

        def evaluate(position: Position) -> tuple[float, float]:
            value, terms = potential_anywhere(target, position, self.steps)
            return float(value), -float(terms.sum()) if np.isfinite(value) else np.inf

        first, *others = positions
        results = np.array([evaluate(first), *in_threads(evaluate, others)])  # the first compiles the potential
        results = np.where(np.isfinite(results), results, np.inf)
        return results[:, 0], results[:, 1]

    def candidates(self) -> list[_Start]:
        """Returns those of some draws from the priors whose potential is finite, from the lowest up."""
        positions = self.draws[: self.effort.candidates]
        values, _ = self.evaluated(positions)
        if not np.isfinite(values).any():
            terms = [potential_anywhere(self.target, position, self.steps)[1] for position in positions[:16]]
            raise NoFiniteLikelihood(min(terms, key=lambda row_terms: (~np.isfinite(row_terms)).sum()))
        return [_Start(values[index], positions[index], 1.0) for index in np.argsort(values) if values[index] < np.inf]

    def has_a_barrier(self, first: _Minimum | _Start, second: _Minimum) -> bool:
        """Returns whether the potential rises above its value at both ends, on the line between two positions."""
        if np.abs(first.position - second.position).max() < _SAME_POINT:
            return False
        # Levels that crowd at the ends do not fall in step with a periodic potential.
        levels = (1 - np.cos(np.pi * middle_levels(self.effort.line_points))) / 2
        values, _ = self.evaluated(first.position + levels[:, None] * (second.position - first.position))
        return bool(values.max() > max(first.value, second.value) + _LEAST_BARRIER)

    def descend(self, start: _Start) -> bool:
        """Minimises the potential from a start, and returns whether that found a new mode."""
        target, position, value = minimised(self.target, start.position, self.steps, start.first_step)
        found = _Minimum(value, position, target)
        is_new = not self.minima or value < self.minima[0].value + _NEGLIGIBLE
        if is_new and self.minima:
            # Only the nearest is compared, since a line to any other mode is likely to have a barrier too.
            nearest = min(self.modes, key=lambda mode: np.linalg.norm(mode.position - position))
            is_new = self.has_a_barrier(found, nearest)
            if not is_new:
                if value >= nearest.value:
                    return False
                self.minima = [minimum for minimum in self.minima if minimum is not nearest]
        self.minima = sorted([*self.minima, found], key=lambda minimum: minimum.value)
        self.target = self.minima[0].target
        return is_new

    def resolve(self) -> None:
        """Chooses the resolution that every mode needs.

        The modes move with the resolution, and a false one, such as an alias of a frequency, may vanish. So they may
        need another resolution afterwards. It changes at most three times.
        """
        for _ in range(3):
            needs = [steps_needed(mode.target, mode.position) for mode in self.modes]
            needed = max(steps for steps, _ in needs)
            self.is_resolved = all(is_resolved for _, is_resolved in needs)
            if needed == self.steps:
                return
            self.steps = needed
            modes, self.minima = self.modes, []
            for mode in modes:
                self.descend(_Start(mode.value, mode.position, 1.0 if len(modes) == 1 else _SAME_POINT))

    def scans(self, centre: Position) -> list[_Start]:
        """Returns the other local minima along each coordinate through a position, from the lowest up."""
        # The draws leave at 0 the coordinates of series and of hidden values, whose scale is about 1.
        has_a_prior = np.ptp(self.draws, axis=0) > 0
        coordinates = np.flatnonzero(has_a_prior).tolist()
        if not (self.target.likelihood.samples_states or self.target.likelihood.is_costly):
            coordinates += np.flatnonzero(~has_a_prior).tolist()

        count = self.effort.first_points
        # Uneven points cannot fall in step with an oscillation, and so hide it.
        levels = (np.arange(count) + np.random.default_rng(0).uniform(-0.4, 0.4, count)) / (count - 1)
        scores = _SCAN_REACH * (2 * levels - 1)
        starts = []
        for coordinate in coordinates[: self.effort.coordinates]:
            points = np.quantile(self.draws[:, coordinate], ndtr(scores)) if has_a_prior[coordinate] else scores
            starts += self._scan(centre, coordinate, np.unique([*points, centre[coordinate]]))
        return sorted(starts, key=lambda start: start.value)

    def _scan(self, centre: Position, coordinate: int, points: Float[np.ndarray, " point"]) -> list[_Start]:
        """Refines one scan where the likelihood oscillates, and returns its local minima other than the centre's."""

        def position_at(point: float) -> Position:
            return np.where(np.arange(len(centre)) == coordinate, point, centre)

        values, misfits = self.evaluated(map(position_at, points))
        for _ in range(_MOST_REFINEMENTS):
            middles = ((points[1:] + points[:-1]) / 2)[_is_too_coarse(misfits)]
            if len(points) + len(middles) > self.effort.most_points:
                self.warning = (
                    f"The likelihood oscillates in {self.target.unknowns.name_of(coordinate)} too often to search "
                    "all of its prior, so a better mode may have been missed: narrow that prior."
                )
            if not len(middles) or len(points) + len(middles) > self.effort.most_points:
                break
            order = np.argsort(np.r_[points, middles])
            more_values, more_misfits = self.evaluated(map(position_at, middles))
            points = np.r_[points, middles][order]
            values = np.r_[values, more_values][order]
            misfits = np.r_[misfits, more_misfits][order]

        padded = np.pad(values, 1, constant_values=np.inf)
        is_a_minimum = (values < padded[:-2]) & (values <= padded[2:]) & (points != centre[coordinate])
        spacings = np.gradient(points)
        return [_Start(values[at], position_at(points[at]), spacings[at]) for at in np.flatnonzero(is_a_minimum)]

    def follow_scans(self) -> None:
        """Descends from the minima of the scans through the best mode, until several in a row lead to nothing new."""
        self.warning = None
        failures = 0
        for start in self.scans(self.minima[0].position):
            if failures == self.effort.failures or len(self.modes) > _MOST_MODES:
                break
            failures = 0 if self.descend(start) else failures + 1

    def follow_draws(self, starts: Sequence[_Start]) -> None:
        """Descends from draws from the priors. If that is costly, it skips those that slope down to a known mode."""
        for start in starts:
            is_costly = self.target.likelihood.is_costly
            if not is_costly or all(self.has_a_barrier(start, mode) for mode in self.modes):
                self.descend(start)

    def follow_images(self) -> None:
        """Descends from the likely images of the best mode, and then from those of each mode that this finds."""
        unknowns = self.target.unknowns
        count = sum(math.prod(shape_of(unknowns.priors[name])) for name in unknowns.plain_names)
        if not 1 < count <= self.effort.coordinates:  # a scan has found the one image of a single number
            return
        orders, signs = _symmetries(count)
        waiting = [self.minima[0].position]
        while waiting and len(self.modes) <= _MOST_MODES:
            images, log_priors = jax.device_get(_images(unknowns, waiting.pop(), orders, signs))
            # The first image is the mode itself.
            images = images[1:][log_priors[1:] > log_priors[0] - _NEGLIGIBLE / 2][: self.effort.images]
            values = self.evaluated(images)[0] if len(images) else np.zeros(0)
            for value, image in zip(values, images, strict=True):
                is_likely = value < self.minima[0].value + _NEGLIGIBLE
                is_known = any(np.abs(image - mode.position).max() < _SAME_POINT for mode in self.modes)
                if is_likely and not is_known and self.descend(_Start(value, image, _SAME_POINT)):
                    waiting.append(image)

    @property
    def is_rugged(self) -> bool:
        """Whether some minimum other than the best has been found, so that there may be more."""
        return any(minimum.value < np.inf for minimum in self.minima[1:])


def find_peak(target: Target, key: jax.Array) -> Peak:
    """Finds the posterior's modes, their curvatures and weights, and the resolution that they need."""
    search = _Search(target, key)
    best_candidate, *candidates = search.candidates()
    if target.likelihood.samples_states:
        # The joint peak of the states and the parameters is where the noise vanishes, so it is no place to start.
        # The median of the priors' draws is taken if its potential is finite. The resolution is not checked here.
        median = np.median(search.draws, axis=0)
        is_possible = np.isfinite(search.evaluated([median])[0][0])
        return Peak(target, median if is_possible else best_candidate.position, None, search.steps, is_resolved=True)

    search.descend(best_candidate)
    if not np.isfinite(search.minima[0].value):
        raise NoFiniteLikelihood(potential_anywhere(search.target, search.minima[0].position, search.steps)[1])
    search.resolve()
    count = search.effort.starts
    for round_ in range(_MOST_ROUNDS):
        before = search.minima[0]
        search.follow_draws(candidates[round_ * count : (round_ + 1) * count])
        if round_ == 0 and search.is_rugged:
            # The best draws may all lie in one wide basin, so the others get a turn too.
            search.follow_draws(candidates[_MOST_ROUNDS * count :: 8])
        is_scanned = search.minima[0]
        search.follow_scans()
        has_moved = search.minima[0].value < is_scanned.value - _LEAST_GAIN
        steps = search.steps
        if len(search.modes) > 1 or search.minima[0].value < before.value - _LEAST_GAIN:
            search.resolve()
        if not has_moved and search.steps <= steps:
            break
    else:
        search.warning = (
            "The search still found better modes when it ended, so it may have missed one: narrow the priors."
        )
    search.follow_images()
    if len(search.modes) > _MOST_MODES:
        search.warning = (
            f"The posterior has over {_MOST_MODES} modes, and only some were sampled: narrow the priors, to one period "
            "of a phase for example."
        )
    return _weighed(search)


def _weighed(search: _Search) -> Peak:
    """Returns the peak, with the modes that hold some mass by Laplace's approximation. The heaviest comes first."""
    minima = search.modes
    factors = [laplace_factor(minimum.target, minimum.position, search.steps) for minimum in minima]
    weights = softmax(
        [np.linalg.slogdet(factor)[1] - minimum.value for minimum, factor in zip(minima, factors, strict=True)]
    )
    # The lowest minimum is always kept, since the approximation may overrate a wide one.
    kept = [index for index in np.argsort(-weights) if weights[index] > _LEAST_WEIGHT or index == 0]
    modes = tuple(Mode(minima[index].position, factors[index], weights[index]) for index in kept)
    target = minima[kept[0]].target
    if len(modes) == 1 and target.unknowns.pseudo_observations:
        target, position = recentred(target, modes[0].position, search.steps)
        modes = (Mode(position, laplace_factor(target, position, search.steps), 1.0),)
    return Peak(target, modes[0].position, modes[0].factor, search.steps, search.is_resolved, modes, search.warning)


def missed_mode_warning(peak: Peak, positions: Float[np.ndarray, "draw unknown"], key: jax.Array) -> str | None:
    """Warns if a scan through the last draw finds a likely mode that no draw is near.

    It serves where hidden states are sampled. There is no peak then, so modes can be detected but not weighed.
    """
    search = _Search(peak.target, key)
    centre = _Minimum(search.evaluated(positions[-1:])[0][0], positions[-1], peak.target)
    for start in search.scans(centre.position):
        is_outside = (start.position < positions.min(0)) | (start.position > positions.max(0))
        if start.value < centre.value + _NEGLIGIBLE / 2 and is_outside.any() and search.has_a_barrier(start, centre):
            name = peak.target.unknowns.name_of(int(is_outside.argmax()))
            return (
                f"The posterior has another mode in {name}, which the chains did not reach: narrow that prior to "
                "one mode, and compare the fits."
            )
    return search.warning


def _is_too_coarse(values: Float[np.ndarray, " point"]) -> Bool[np.ndarray, " interval"]:
    """Returns whether each interval of a scan lies among turns that are too close together to be resolved."""
    with np.errstate(invalid="ignore"):  # two infinite values have no difference
        changes = np.nan_to_num(np.diff(values), nan=0, posinf=0, neginf=0)
    signs = np.sign(changes) * (np.abs(changes) > _LEAST_TURN)
    is_a_turn = np.r_[signs[1:] * signs[:-1] < 0, False]

    def nearby(flags: np.ndarray) -> np.ndarray:
        return np.convolve(flags, np.ones(_TURN_WINDOW))[_TURN_WINDOW // 2 :][: len(flags)]

    return nearby(nearby(is_a_turn) >= 3) > 0


def _symmetries(count: int) -> tuple[Int[np.ndarray, "image number"], Float[np.ndarray, "image number"]]:
    """Returns the orders and the signs of so many numbers that a likelihood may not tell apart, the simplest first.

    They change some signs, or exchange up to three pairs, as two cycles do their amplitudes, periods and phases.
    """
    numbers = range(count)
    flips = (flip for size in range(count + 1) for flip in itertools.combinations(numbers, size))
    signs = [np.where(np.isin(numbers, flip), -1.0, 1.0) for flip in itertools.islice(flips, _MOST_IMAGES)]

    pairs = list(itertools.combinations(numbers, 2))
    exchanges = (chosen for size in (1, 2, 3) for chosen in itertools.combinations(pairs, size))
    disjoint = (np.array(chosen) for chosen in exchanges if len(set(itertools.chain(*chosen))) == 2 * len(chosen))
    orders = []
    for chosen in itertools.islice(disjoint, _MOST_IMAGES):
        order = np.arange(count)
        order[chosen] = chosen[:, ::-1]
        orders.append(order)
    return np.array([np.arange(count)] * len(signs) + orders), np.array(signs + [np.ones(count)] * len(orders))


@jit
def _images(unknowns: Unknowns, position: Position, orders: jax.Array, signs: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(unknowns.rearranged, (None, 0, 0))(position, orders, signs)


@jit
def _prior_draws(unknowns: Unknowns, keys: jax.Array) -> Float[jax.Array, "draw unknown"]:
    return jax.vmap(unknowns.prior_draw)(keys)
