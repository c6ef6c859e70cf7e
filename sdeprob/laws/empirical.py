"""Laws made from draws, particles, masses or the values of a quantile function; and the distance between paired draws.

`from_draws`, `from_particles`, `half_widths`, `score_weights`, `from_scores` and `paired_distance` can be traced. The
rest run on the host.
"""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, divide, graded, is_traced, namespace, root, running_maximum
from sdeprob._runtime.devices import sorted_rows
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms

MOST_CELLS = 2048  # of one law that is made from draws
_FEWEST_CELLS = 256  # of one such law, however large its batch is
_MOST_CELLS_IN_BATCH = 2**22  # of all its laws together, which bounds their memory
_SCORE_CELLS = 256  # of a law that is made from quantiles at normal scores
_ROUNDING = 1e-12  # relative: what the rounding of thousands of float64 steps can add up to
_LEAST_LEVEL = 1e-7  # the nearest that a level comes to 0 or 1; float32 can still tell it from both
_NEGLIGIBLE_SHARE = 1e-15  # of a total mass: a part with no more is rounding error
_CORE_TAIL = 1e-3  # the mass beyond each end of the range in which `rebinned` looks for gaps
_EDGE_MARGIN = 1e-6  # of a cell's mass: a quantile is read this far inside an edge, at which it may jump

# `_join_rounded_atoms` tells an atom from a continuous law with these.
_ATOM_PROBES = 256  # evenly spaced draws of each row are compared with their neighbours
_WIDER_WINDOW = 8  # times the rounding error: the window in which a continuous law would have many more draws
_MOST_GROWTH = 1.5  # of the number of draws, from the narrow window to the wider one, for an atom

# `paired_distance` marks each draw with a tag of two bits.
_FIRST_SAMPLE_BIT = 1  # the draw belongs to the first sample
_LOWER_BIT = 2  # the draw is the lower of its pair
_TAG_BITS = _FIRST_SAMPLE_BIT | _LOWER_BIT
# For each tag, the real part is +1 or -1 as the first bit is set or not, and the imaginary part is so for the second.
_STEPS_BY_TAG = np.array([-1 - 1j, 1 - 1j, -1 + 1j, 1 + 1j])


def from_draws(draws: Float[Array, "*batch draw"]) -> QuantileFunction:
    """Returns the law of the draws on the last axis.

    Few draws, or traced ones, each become an atom. Many are pooled into cells that keep their mean, are finest in the
    tails, and end at atoms and at wide gaps.

    Traced draws are not pooled, since pooling chooses its cells from the draws' values, on the host.
    """
    ordered = sorted_rows(namespace(draws).asarray(draws))
    if is_traced(draws):
        return equal_atoms(ordered)
    batch_shape = draws.shape[:-1]
    count = draws.shape[-1]
    _join_rounded_atoms(ordered.reshape(-1, count))
    cells = int(np.clip(_MOST_CELLS_IN_BATCH // math.prod(batch_shape), _FEWEST_CELLS, MOST_CELLS))
    if count <= cells:
        return equal_atoms(ordered)
    laws = [_pooled(row, cells) for row in ordered.reshape(-1, count)]
    edges, low, high = zip(*laws, strict=True)
    shape = (*batch_shape, -1)
    return QuantileFunction(np.reshape(edges, shape), np.reshape(low, shape), np.reshape(high, shape))


def from_quantile_function(quantile: Callable[[np.ndarray], Array]) -> QuantileFunction:
    """Returns the laws with this quantile function, which maps a vector of levels to an array `batch + (level,)`.

    The function is read at the middle of each cell. It is never asked for the levels 0 and 1, even in float32.
    """
    edges = graded_levels(2 * MOST_CELLS)
    levels = np.clip((edges[1:] + edges[:-1]) / 2, _LEAST_LEVEL, 1 - _LEAST_LEVEL)
    # A numerical quantile function may fall slightly, and cells must be in increasing order.
    middles = np.maximum.accumulate(np.asarray(quantile(levels), float), axis=-1)
    # A cell reaches halfway to its nearer neighbour, so that atoms and gaps stay. The two end cells are flat.
    gaps = np.diff(middles, prepend=middles[..., :1], append=middles[..., -1:])
    half_width = np.minimum(gaps[..., 1:], gaps[..., :-1]) / 2
    return QuantileFunction(np.broadcast_to(edges, gaps.shape), middles - half_width, middles + half_width)


def from_particles(particles: Float[Array, "*batch particle"]) -> QuantileFunction:
    """Returns the laws in which sorted particles have equal mass, each spread evenly over a cell whose mean it is."""
    xp = namespace(particles)
    count = particles.shape[-1]
    half_width = half_widths(particles)
    high = particles + half_width
    # Rounding must not make a cell begin before the previous one ends.
    previous_high = xp.concatenate([particles[..., :1] - half_width[..., :1], high[..., :-1]], -1)
    low = xp.maximum(particles - half_width, previous_high)
    edges = xp.broadcast_to(xp.linspace(0, 1, count + 1), (*particles.shape[:-1], count + 1))
    return QuantileFunction(edges, low, xp.maximum(low, high))


def half_widths(particles: Float[Array, "*batch particle"]) -> Float[Array, "*batch particle"]:
    """Returns half the width of the cell around each sorted particle.

    A cell reaches halfway to the nearer neighbour, so that no cells overlap, and atoms and gaps stay. The first and the
    last reach only a third as far as that.
    """
    if particles.shape[-1] == 1:
        return 0 * particles
    xp = namespace(particles)
    gaps = particles[..., 1:] - particles[..., :-1]
    gap_below = xp.concatenate([gaps[..., :1] / 3, gaps], -1)
    gap_above = xp.concatenate([gaps, gaps[..., -1:] / 3], -1)
    return xp.minimum(gap_below, gap_above) / 2


def from_masses(masses: Float[Array, "*batch cell"], edges: Float[Array, " edge"]) -> QuantileFunction:
    """Returns the laws of histograms whose bins lie between the returns `edges`. The masses need not add up to 1.

    Empty bins at either end shrink to a point, so that a law's extreme quantiles are the ends of its support.
    """
    levels = np.cumsum(np.insert(masses, 0, 0, axis=-1), -1)
    levels /= levels[..., -1:]
    support_low = edges[(levels == 0).sum(-1) - 1]
    support_high = edges[-(levels == 1).sum(-1)]
    knots = np.clip(edges, support_low[..., None], support_high[..., None])
    return QuantileFunction(levels, knots[..., :-1], knots[..., 1:])


def from_ranges(masses: Float[np.ndarray, " part"], ranges: Float[np.ndarray, "part 2"]) -> QuantileFunction:
    """Returns a mixture of uniform laws, as a batch of one law. Each part spreads its mass between two returns.

    The ranges may overlap, and their ends may be in either order. A range with no width is an atom. Parts with a
    negative or negligible mass are dropped.

    The grid solver's first-passage laws are built with this, in solvers/hjb/passage.py.
    """
    is_kept = masses > _NEGLIGIBLE_SHARE * masses.sum()
    masses = masses[is_kept]
    low, high = np.sort(ranges[is_kept]).T
    high = np.where(high - low <= _ROUNDING * abs(low), low, high)

    # The ends of all the ranges cut the line into intervals. Interval `k` runs from `places[k]` to `places[k + 1]`.
    places, place_indices = np.unique(np.r_[low, high], return_inverse=True)
    first_place, last_place = place_indices.reshape(2, -1)
    atom_masses = np.bincount(first_place, masses * (low == high), len(places))

    # Each part is added to every interval that it spans, since a running sum of densities would lose the small ones.
    # `part` and `interval` list all such pairs. For parts from the places 0 to 2 and 1 to 4, they are `[0, 0, 1, 1, 1]`
    # and `[0, 1, 1, 2, 3]`. An atom spans no interval, so its width of 0 is never a divisor.
    spans = last_place - first_place
    part = np.repeat(np.arange(len(low)), spans)
    interval = np.arange(len(part)) - np.repeat(np.cumsum(spans) - last_place, spans)
    pair_masses = masses[part] * np.diff(places)[interval] / (high - low)[part]
    interval_masses = np.bincount(interval, pair_masses, len(places))

    # The cells alternate between the atom at a place and the interval after it. Empty ones are left out.
    cell_masses = np.c_[atom_masses, interval_masses].ravel()[:-1]
    cell_ends = places.repeat(2)
    is_used = cell_masses > 0
    levels = np.r_[0, cell_masses[is_used].cumsum()]
    cell_low = cell_ends[None, :-1][:, is_used]
    cell_high = cell_ends[None, 1:][:, is_used]
    return QuantileFunction(levels[None] / levels[-1], cell_low, cell_high)


def score_weights(scores: Float[np.ndarray, " score"], wanted: Float[Array, " wanted"]) -> Float[Array, "score wanted"]:
    """Returns the matrix `W` for which `values @ W` interpolates linearly from the sorted `scores` to the wanted ones.

    Beyond the first and the last score, it extrapolates the end pieces.

    A score is the standard normal quantile `Φ⁻¹(u)` of a level `u`. There must be at least two.
    """
    xp = namespace(wanted)
    piece = (wanted >= scores[1:-1, None]).sum(0)
    share = (wanted - xp.asarray(scores)[piece]) / xp.diff(scores)[piece]
    row = np.arange(len(scores))[:, None]
    is_left_end = row == piece
    is_right_end = row == piece + 1
    return is_left_end * (1 - share) + is_right_end * share


def from_scores(knots: Float[Array, "*batch score"], scores: Float[np.ndarray, " score"]) -> QuantileFunction:
    """Returns the laws whose quantiles at the levels `Φ(scores)` are the knots, and are linear in the score between.

    So knots that lie on a line give a Gaussian.
    """
    edges = graded_levels(_SCORE_CELLS)
    least_level = edges[1] / 4  # the levels 0 and 1 have infinite scores
    edge_scores = ndtri(np.clip(edges, least_level, 1 - least_level))
    quantiles = running_maximum(knots @ score_weights(scores, edge_scores))
    return QuantileFunction(np.tile(edges, (*knots.shape[:-1], 1)), quantiles[..., :-1], quantiles[..., 1:])


def rebinned(laws: QuantileFunction, cells: int) -> QuantileFunction:
    """Returns a batch of laws in at most this many cells, which keep their means. The heaviest atoms stay whole.

    An eighth of the new edges are the ends of atoms, and a quarter are evenly spaced in the return. The rest are levels
    that crowd towards both tails.

    It bounds the size of a law that is to be stored or computed with. A law that is small enough is returned as it is,
    so use `padded` for an exact size. `cells` must be at least 16, which leaves room for one atom.
    """
    if laws.low.shape[-1] <= cells:
        return laws
    atom_count = cells // 16
    atom_masses = laws.mass * (laws.low == laws.high)
    heaviest = np.argpartition(atom_masses, -atom_count)[..., -atom_count:]
    atom_edges = np.take_along_axis(laws.edges, np.concatenate([heaviest, heaviest + 1], -1), -1)

    # Some of the evenly spaced returns fall into any wide gap, so that no cell straddles it.
    even_count = 4 * atom_count
    core = laws.quantile(laws.for_each_law([_CORE_TAIL, 1 - _CORE_TAIL]))
    even_edges = laws.cdf(np.linspace(core[..., 0], core[..., 1], even_count, axis=-1))

    graded_edges = laws.for_each_law(graded_levels(cells - 2 * atom_count - even_count))
    edges = np.sort(np.concatenate([graded_edges, atom_edges, even_edges], -1))
    return on_levels(laws, edges)


def on_levels(laws: QuantileFunction, edges: Float[Array, "*batch edge"]) -> QuantileFunction:
    """Returns the laws in new cells, which lie between these levels.

    Each cell is centred on the old law's mean over its levels, and is as wide as it can be within their returns.
    """
    centre = laws.median()
    mass = np.diff(edges)
    lowest = laws.quantile(edges[..., :-1] + _EDGE_MARGIN * mass)
    highest = laws.quantile(edges[..., 1:] - _EDGE_MARGIN * mass)
    means = centre[..., None] + divide(np.diff(laws.integral(edges, centre)), mass)
    # The clip mends rounding and the margin at the edges, and puts a cell with no mass at its own quantile.
    means = np.clip(means, lowest, highest)
    half_width = np.minimum(means - lowest, highest - means)
    low = np.maximum.accumulate(means - half_width, axis=-1)
    return QuantileFunction(edges, low, np.maximum(means + half_width, low))


def graded_levels(cells: int) -> Float[np.ndarray, " edge"]:
    """Returns the edges of this many cells: levels from 0 to 1 that crowd towards both ends."""
    return _cached_graded_levels(cells).copy()  # the caller may write to it


@functools.lru_cache(16)
def _cached_graded_levels(cells: int) -> np.ndarray:
    return graded(np.linspace(0, 1, cells + 1))


def paired_distance(first: Float[Array, "*batch draw"], second: Float[Array, "*batch draw"]) -> Float[Array, " *batch"]:
    """Returns W₁ between the laws behind two samples whose draws come in pairs, less what chance explains.

    At each `z`, the two empirical CDFs differ by the mean over the `n` pairs of `1{first <= z} - 1{second <= z}`. Let
    `D(z)` be the sum of those terms, and `S(z)` the sum of their squares, which counts the pairs that straddle `z`.
    Then `observed = ∫ |D| dz / n` is W₁ between the samples, and `chance = ∫ √(S - D² / n) dz / n` integrates the
    standard error. The result is `√(observed² - chance²)`, or 0 if chance explains it all.

    Solvers measure a bias with it, from the same paths simulated in two ways, such as with fine and coarse time steps.
    Two samples of one law are some distance apart too, and that noise must not count as bias.
    """
    xp = namespace(first, second)
    count = first.shape[-1]
    if xp is np and first.size == count:
        # An equal pair adds nothing, and where paths end early nearly all pairs may be equal. So they are dropped
        # before the sort, while `count` still includes them. The laws of a batch would keep unequal numbers of pairs.
        (differing,) = np.nonzero((first != second).ravel())
        if len(differing) < count / 2:
            first = first[..., differing]
            second = second[..., differing]

    first_is_lower = (first < second).astype(np.int8)
    first_tags = _FIRST_SAMPLE_BIT + _LOWER_BIT * first_is_lower
    second_tags = _LOWER_BIT - _LOWER_BIT * first_is_lower
    tags = xp.concatenate([first_tags, second_tags], axis=-1)
    places, tags = _sorted_with_tags(xp.concatenate([first, second], axis=-1), tags)

    # `D` and `S` are constant between neighbouring draws.
    widths = places[..., 1:] - places[..., :-1]
    difference, straddling = _running_counts(tags[..., :-1])
    observed = (xp.abs(difference) * widths).sum(-1) / count
    chance = (root(straddling - difference * difference / count) * widths).sum(-1) / count
    return root(observed - chance) * root(observed + chance)


def _sorted_with_tags(values: Float[Array, "*batch draw"], tags: Int[Array, "*batch draw"]) -> tuple[Array, Array]:
    """Returns the values in order along the last axis, and their tags, which are from 0 to 3, in the same order.

    On the host the values lose their last two bits in float64, which is negligible in a distance.
    """
    if is_traced(values):
        return jax.lax.sort_key_val(values, tags)  # type: ignore[arg-type]  # they are tracers here
    # `sort` is several times as fast as `argsort`, so the tags replace the last two bits of the values.
    bits = np.asarray(values, float).view(np.int64) & ~_TAG_BITS
    bits |= tags
    bits = sorted_rows(bits.view(float)).view(np.int64)
    return (bits & ~_TAG_BITS).view(float), bits & _TAG_BITS


def _running_counts(tags: Int[Array, "*batch draw"]) -> tuple[Array, Array]:
    """Returns `D` and `S` of `paired_distance` just after each of the sorted draws that have these tags.

    `D` rises at a draw of the first sample, and falls at one of the second. `S` rises at the lower draw of a pair, and
    falls at the higher one.
    """
    if is_traced(tags):
        is_first = tags & _FIRST_SAMPLE_BIT
        is_lower = tags >> 1
        return (2 * is_first - 1.0).cumsum(-1), (2 * is_lower - 1.0).cumsum(-1)
    sums = _STEPS_BY_TAG.take(tags).cumsum(-1)  # one complex pass takes half the time of two real ones
    return sums.real, sums.imag


def _join_rounded_atoms(rows: Float[np.ndarray, "law draw"]) -> None:
    """Makes equal, in place, each cluster of sorted draws that differ only by rounding, so that it forms one atom.

    Paths that earn the same amount can sum it with different rounding, and only equal draws make a flat cell. To save
    time, only clusters that cover two neighbouring probes, which are evenly spaced draws, are found.
    """
    count = rows.shape[1]
    stride = min(max(count // _ATOM_PROBES, 2), count - 1)
    if stride == 0:
        return
    probes = rows[:, ::stride]
    is_near_previous = np.diff(probes) <= _ROUNDING * np.abs(probes[:, 1:])
    for index in np.flatnonzero(is_near_previous.any(axis=1)):
        row = rows[index]
        for value in np.unique(probes[index, 1:][is_near_previous[index]]):
            window = np.array([-1, 1]) * abs(value) * _ROUNDING
            start, stop = np.searchsorted(row, value + window)
            # The draws of a continuous law far from 0 are as close, but a wider window then holds many more of them.
            in_wider_window = np.ptp(np.searchsorted(row, value + _WIDER_WINDOW * window))
            if in_wider_window < _MOST_GROWTH * (stop - start):
                row[start:stop] = row[(start + stop) // 2]


def _pooled(ordered: Float[np.ndarray, " draw"], cells: int) -> QuantileFunction:
    """Returns the law of one row of sorted draws, in this many cells.

    Each cell is centred on the mean of its draws, and is as wide as it can be within their range. An eighth of the
    edges are at atoms and gaps, and the rest crowd towards both tails.
    """
    count = len(ordered)
    break_count = cells // 8
    graded_ranks = np.rint(count * graded_levels(cells - break_count)).astype(int)
    edge_ranks = np.sort(np.concatenate([graded_ranks, _ranks_of_atoms_and_gaps(ordered, break_count)]))

    # Where two edges coincide, the empty cell between them sits at the next draw.
    sizes = np.diff(edge_ranks)
    first_ranks = np.minimum(edge_ranks[:-1], count - 1)
    lowest = ordered[first_ranks]
    highest = ordered[np.maximum(edge_ranks[1:] - 1, first_ranks)]
    centre = ordered[count // 2]  # sums of distances from it keep digits when the law lies far from 0
    sums = np.add.reduceat(ordered - centre, first_ranks)
    means = np.clip(centre + sums / np.maximum(sizes, 1), lowest, highest)
    half_width = np.minimum(means - lowest, highest - means)
    low = np.maximum(means - half_width, lowest)
    high = np.minimum(means + half_width, highest)
    return QuantileFunction(edge_ranks / count, low, high)


def _ranks_of_atoms_and_gaps(ordered: Float[np.ndarray, " draw"], wanted: int) -> Int[np.ndarray, " wanted"]:
    """Returns so many ranks at which cells should end: where large atoms begin and end, and then at the widest gaps.

    A cell spreads its mass evenly, so one that went past such a rank would blur the atom, or put mass in the gap. A
    rank is an index into `ordered`.
    """
    # An atom of at least this many draws covers two neighbouring probes.
    atom_size = max(4 * len(ordered) // wanted, 2)
    probes = ordered[:: atom_size // 2]
    atoms = np.unique(probes[1:][probes[1:] == probes[:-1]])
    atom_starts = np.searchsorted(ordered, atoms, "left")
    atom_stops = np.searchsorted(ordered, atoms, "right")
    return np.concatenate([atom_starts, atom_stops, _ranks_after_widest_gaps(ordered, wanted)])[:wanted]


def _ranks_after_widest_gaps(ordered: Float[np.ndarray, " draw"], wanted: int) -> Int[np.ndarray, " wanted"]:
    """Returns the rank of the draw just above each of so many of the widest gaps, with the widest first.

    There must be at least `wanted` gaps, so that no block below is empty.
    """
    gaps = np.diff(ordered)
    # The gaps are cut into `wanted` blocks. Each block has a gap that is at least as wide as the threshold, so narrower
    # gaps are not among the widest, and need not be partitioned.
    block_starts = np.arange(wanted) * len(gaps) // wanted
    threshold = np.maximum.reduceat(gaps, block_starts).min()
    # Ties can make the threshold 0, which would exclude nothing. The positive gaps are then the candidates.
    candidates = np.flatnonzero(gaps >= threshold) if threshold else np.flatnonzero(gaps)
    # With too few positive gaps, gaps of 0 make up the number.
    if len(candidates) < wanted:
        candidates = np.arange(len(gaps))
    widest = candidates[np.argpartition(gaps[candidates], -wanted)[-wanted:]]
    return widest[np.argsort(-gaps[widest])] + 1
