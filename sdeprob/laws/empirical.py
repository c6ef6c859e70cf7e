"""Laws made from draws, or from a quantile function's values."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, divide, graded, is_traced, namespace, root
from sdeprob._runtime.devices import sorted_rows
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms

MOST_CELLS = 2048
_ROUNDING = 1e-12  # relative: what thousands of float64 steps can add up to


def from_draws(draws: Array) -> QuantileFunction:
    """The law of the draws on the last axis.

    Many draws are pooled into cells that keep their mean, are finest in the tails, and end at
    atoms and at wide gaps.
    """
    ordered = sorted_rows(namespace(draws).asarray(draws))
    count = draws.shape[-1]
    if not is_traced(draws):
        _join_rounded_atoms(ordered.reshape(-1, count))
    cells = int(np.clip(2**22 // math.prod(draws.shape[:-1]), 256, MOST_CELLS))
    if count <= cells or is_traced(draws):
        return equal_atoms(ordered)
    pooled = [_pooled(row, cells) for row in ordered.reshape(-1, count)]
    return QuantileFunction(*(np.reshape(part, (*draws.shape[:-1], -1)) for part in zip(*pooled, strict=True)))


def from_quantile_function(quantile: Callable[[np.ndarray], Array]) -> QuantileFunction:
    """The law with this quantile function, which is never asked for its ends, even in float32."""
    edges = graded_levels(2 * MOST_CELLS)
    centres = np.clip((edges[1:] + edges[:-1]) / 2, 1e-7, 1 - 1e-7)
    values = np.maximum.accumulate(np.asarray(quantile(centres), float), axis=-1)
    steps = np.diff(values, prepend=values[..., :1], append=values[..., -1:])
    reach = np.minimum(steps[..., 1:], steps[..., :-1]) / 2
    return QuantileFunction(np.broadcast_to(edges, steps.shape), values - reach, values + reach)


def from_particles(particles: Float[Array, "*batch particle"]) -> QuantileFunction:
    """Sorted particles of equal mass, each spread evenly over a cell whose mean it is."""
    xp = namespace(particles)
    count = particles.shape[-1]
    reach = half_widths(particles)
    high = particles + reach
    low = xp.maximum(particles - reach, xp.concatenate([particles[..., :1] - reach[..., :1], high[..., :-1]], -1))
    edges = xp.broadcast_to(xp.linspace(0, 1, count + 1), (*particles.shape[:-1], count + 1))
    return QuantileFunction(edges, low, xp.maximum(low, high))


def half_widths(particles: Array) -> Array:
    """Of each particle's cell: as wide as it can be without meeting a neighbour, so that atoms and gaps stay."""
    xp = namespace(particles)
    gaps = particles[..., 1:] - particles[..., :-1]
    if particles.shape[-1] == 1:
        return 0 * particles
    return xp.minimum(xp.concatenate([gaps[..., :1] / 3, gaps], -1), xp.concatenate([gaps, gaps[..., -1:] / 3], -1)) / 2


def from_masses(masses: np.ndarray, edges: np.ndarray) -> QuantileFunction:
    """The laws with these masses between fixed returns. Empty cells at either end are closed."""
    levels = np.cumsum(np.insert(masses, 0, 0, axis=-1), -1)
    levels /= levels[..., -1:]
    first = edges[(levels == 0).sum(-1) - 1]
    last = edges[-(levels == 1).sum(-1)]
    knots = np.clip(edges, first[..., None], last[..., None])
    return QuantileFunction(levels, knots[..., :-1], knots[..., 1:])


def from_ranges(masses: np.ndarray, ranges: Float[np.ndarray, "part 2"]) -> QuantileFunction:
    """A batch of one law, in which each mass is spread evenly between two returns. Negative ones are dropped."""
    is_kept = masses > 1e-15 * masses.sum()
    masses = masses[is_kept]
    (low, high) = np.sort(ranges[is_kept]).T
    high = np.where(high - low <= _ROUNDING * abs(low), low, high)
    places, index = np.unique(np.r_[low, high], return_inverse=True)
    (first, last) = index.reshape(2, -1)
    is_atom = low == high
    # Each part is added to the gaps that it spans. A running sum of densities would lose the small ones.
    part = np.repeat(np.arange(len(low)), last - first)
    gap = np.arange(len(part)) - np.repeat(np.cumsum(last - first) - last, last - first)
    spread = np.bincount(gap, masses[part] * np.diff(places)[gap] / (high - low)[part], len(places))
    cells = np.c_[np.bincount(first, masses * is_atom, len(places)), spread].ravel()[:-1]
    ends = places.repeat(2)
    is_used = cells > 0
    levels = np.r_[0, cells[is_used].cumsum()]
    return QuantileFunction(levels[None] / levels[-1], ends[None, :-1][:, is_used], ends[None, 1:][:, is_used])


def score_weights(scores: np.ndarray, wanted: Array) -> Array:
    """`[score, wanted]`: the weights that interpolate linearly, and carry the end pieces on."""
    xp = namespace(wanted)
    index = np.arange(len(scores))[:, None]
    piece = (wanted >= scores[1:-1, None]).sum(0)
    share = (wanted - xp.asarray(scores)[piece]) / xp.diff(scores)[piece]
    return (index == piece) * (1 - share) + (index == piece + 1) * share


def from_scores(knots: np.ndarray, scores: np.ndarray) -> QuantileFunction:
    """The laws whose quantiles at these normal scores are the knots. Knots on a line give a Gaussian."""
    edges = graded_levels(256)
    values = knots @ score_weights(scores, ndtri(np.clip(edges, edges[1] / 4, 1 - edges[1] / 4)))
    values = np.maximum.accumulate(values, axis=-1)
    return QuantileFunction(np.tile(edges, (*knots.shape[:-1], 1)), values[..., :-1], values[..., 1:])


def rebinned(laws: QuantileFunction, cells: int) -> QuantileFunction:
    """A batch of laws in at most so many cells, which keep their means. The heaviest atoms stay whole."""
    if laws.low.shape[-1] <= cells:
        return laws
    kept = cells // 16
    heaviest = np.argpartition(laws.mass * (laws.low == laws.high), -kept)[..., -kept:]
    ends = np.take_along_axis(laws.edges, np.concatenate([heaviest, heaviest + 1], -1), -1)
    # Edges that are even in the return fall into any wide gap, so that no cell straddles it.
    core = laws.quantile(laws.for_each_law([1e-3, 1 - 1e-3]))
    across = laws.cdf(np.linspace(core[..., 0], core[..., 1], 4 * kept, axis=-1))
    edges = np.sort(np.concatenate([laws.for_each_law(graded_levels(cells - 6 * kept)), ends, across], -1))
    return on_levels(laws, edges)


def on_levels(laws: QuantileFunction, edges: np.ndarray) -> QuantileFunction:
    """In cells between these levels, which keep their means."""
    centre = laws.median()
    mass = np.diff(edges)
    lowest = laws.quantile(edges[..., :-1] + 1e-6 * mass)
    highest = laws.quantile(edges[..., 1:] - 1e-6 * mass)
    means = np.clip(centre[..., None] + divide(np.diff(laws.integral(edges, centre)), mass), lowest, highest)
    reach = np.minimum(means - lowest, highest - means)
    low = np.maximum.accumulate(means - reach, axis=-1)
    return QuantileFunction(edges, low, np.maximum(means + reach, low))


def paired_distance(first: Array, second: Array) -> Array:
    """W₁ between the laws behind two samples whose draws come in pairs, less what chance explains.

    At each `z` the two CDFs differ by the mean of a variable in {-1, 0, 1}, whose variance follows
    from the share of pairs that straddle `z`.
    """
    xp = namespace(first, second)
    count = first.shape[-1]
    if xp is np and first.size == count:
        # An equal pair adds nothing, and where paths end early nearly all pairs may be equal.
        (differing,) = np.nonzero((first != second).ravel())
        if len(differing) < count / 2:
            first = first[..., differing]
            second = second[..., differing]
    # A draw's tag has one bit for whether it is of the first sample, and one for whether it is the lower of its pair.
    is_lower = (first < second).astype(np.int8)
    tags = xp.concatenate([1 + 2 * is_lower, 2 - 2 * is_lower], axis=-1)
    places, tags = _sorted_with(xp.concatenate([first, second], axis=-1), tags)
    widths = places[..., 1:] - places[..., :-1]
    difference, straddling = _running_counts(tags[..., :-1])
    observed = (abs(difference) * widths).sum(-1) / count
    chance = (root(straddling - difference * difference / count) * widths).sum(-1) / count
    return root(observed - chance) * root(observed + chance)


def _sorted_with(values: Array, tags: Array) -> tuple[Array, Array]:
    """Returns both in the order of the values. The tags are from 0 to 3."""
    if is_traced(values):
        return jax.lax.sort_key_val(values, tags)
    # Numbers are sorted several times as fast as their order is found, so the tags replace their last two bits.
    bits = np.asarray(values, float).view(np.int64) & ~3
    bits |= tags
    bits = sorted_rows(bits.view(float)).view(np.int64)
    return (bits & ~3).view(float), bits & 3


def _running_counts(tags: Array) -> tuple[Array, Array]:
    """Returns, after each draw, the first sample's lead over the second, and the number of pairs that are open."""
    if is_traced(tags):
        return tuple((2 * bit - 1.0).cumsum(-1) for bit in (tags & 1, tags >> 1))
    both = np.array([-1 - 1j, 1 - 1j, -1 + 1j, 1 + 1j]).take(tags).cumsum(-1)  # one pass takes half the time of two
    return both.real, both.imag


def _join_rounded_atoms(rows: np.ndarray) -> None:
    """Make equal, in place, each crowd of sorted draws that differ only by rounding."""
    run = min(max(rows.shape[1] // 256, 2), rows.shape[1] - 1)
    if run == 0:
        return
    probes = rows[:, ::run]
    near = np.diff(probes) <= _ROUNDING * np.abs(probes[:, 1:])
    for index in np.flatnonzero(near.any(axis=1)):
        row = rows[index]
        for value in np.unique(probes[index, 1:][near[index]]):
            reach = np.array([-1, 1]) * abs(value) * _ROUNDING
            start, stop = np.searchsorted(row, value + reach)
            # A continuous law far from 0 is crowded too, but its crowd has no edge.
            if np.ptp(np.searchsorted(row, value + 8 * reach)) < 1.5 * (stop - start):
                row[start:stop] = row[(start + stop) // 2]


def _pooled(ordered: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count = len(ordered)
    chosen = cells // 8
    ranks = np.rint(count * graded_levels(cells - chosen)).astype(int)
    ranks = np.sort(np.concatenate([ranks, _natural_edges(ordered, chosen)]))
    sizes = np.diff(ranks)
    first = np.minimum(ranks[:-1], count - 1)
    lowest = ordered[first]
    highest = ordered[np.maximum(ranks[1:] - 1, first)]
    centre = ordered[count // 2]
    means = np.clip(centre + np.add.reduceat(ordered - centre, first) / np.maximum(sizes, 1), lowest, highest)
    reach = np.minimum(means - lowest, highest - means)
    return ranks / count, np.maximum(means - reach, lowest), np.minimum(means + reach, highest)


def _natural_edges(ordered: np.ndarray, wanted: int) -> np.ndarray:
    """The ranks at which atoms begin and end, then those of the widest gaps."""
    run = max(4 * len(ordered) // wanted, 2)
    probes = ordered[:: run // 2]
    atoms = np.unique(probes[1:][probes[1:] == probes[:-1]])
    ends = [np.searchsorted(ordered, atoms, side) for side in ("left", "right")]  # type: ignore[call-overload]
    gaps = np.diff(ordered)
    # Each of so many runs has a gap that is at least this wide, so narrower ones need not be partitioned.
    narrowest = np.maximum.reduceat(gaps, np.arange(wanted) * len(gaps) // wanted).min()
    candidates = np.flatnonzero(gaps >= narrowest if narrowest else gaps)
    if len(candidates) < wanted:
        candidates = np.arange(len(gaps))
    widest = candidates[np.argpartition(gaps[candidates], -wanted)[-wanted:]]
    return np.concatenate([*ends, widest[np.argsort(-gaps[widest])] + 1])[:wanted]


def graded_levels(cells: int) -> np.ndarray:
    return _graded_levels(cells).copy()


@functools.lru_cache(16)
def _graded_levels(cells: int) -> np.ndarray:
    return graded(np.linspace(0, 1, cells + 1))
