"""Runs with more draws than memory should hold.

The law of the first block of draws sets some bins. Each later block is counted into those bins, and then dropped.
Such tallies add exactly, so any number of draws fits in bounded memory, and threads and hosts can share the blocks.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, count_below, divide, is_traced, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.devices import is_accelerated, sorted_rows
from sdeprob._runtime.hosts import from_each_host, own_share
from sdeprob._runtime.threads import THREADS, in_threads
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.monte_carlo.errors import by_scramble, cell_means, replicates_of
from sdeprob.solvers.monte_carlo.return_sampler import ReturnSampler

_BLOCK_ON_A_CPU = 2**20  # draws over all starts, whose arrays the allocator reuses
_FEWEST_IN_A_BLOCK = 2**12  # paths, which is as many as there are bins
_MANY_FOR_EACH_BIN = 64  # draws, from which a tally of each scramble costs less than one more sort


class Tally(NamedTuple):
    """The draws in each bin of a batch of laws.

    Attributes:
        counts: Their number.
        sums: The sum of their distances from `Bins.centre`.
        least: The least of them, which is +∞ in an empty bin.
        most: The greatest of them, which is -∞ in an empty bin.
    """

    counts: Int[Array, "start bin"]
    sums: Float[Array, "start bin"]
    least: Float[Array, "start bin"]
    most: Float[Array, "start bin"]

    def merged(self, other: "Tally") -> "Tally":
        """Returns the tally of the draws of both."""
        return Tally(
            counts=np.add(self.counts, other.counts),
            sums=np.add(self.sums, other.sums),
            least=np.minimum(self.least, other.least),
            most=np.maximum(self.most, other.most),
        )

    def emptied(self) -> "Tally":
        """Returns a tally that adds nothing when it is merged with this one.

        `least` and `most` can stay, since a minimum or a maximum does not change when it is taken twice.
        """
        return self._replace(counts=0 * self.counts, sums=0 * self.sums)


class Bins(NamedTuple):
    """Fixed bins of the return, for each start.

    Attributes:
        tops: The upper end of each bin, which belongs to it. One more bin lies above them all.
        centre: The point from which sums are taken, so that they keep their digits.
    """

    tops: Float[np.ndarray, "start top"]
    centre: Float[Array, "start 1"]

    @classmethod
    def of(cls, laws: QuantileFunction) -> "Bins":
        """Returns bins that end where the laws' cells do. One more ends just below each atom, to keep that apart.

        A cell that is no atom repeats its top, which makes an empty bin. So every start has two tops for each cell.
        """
        below_atoms = np.where(laws.low == laws.high, np.nextafter(laws.low, -np.inf), laws.high)
        return cls(np.sort(np.c_[below_atoms, laws.high]), laws.median()[:, None])

    def tally(self, ordered: Float[Array, "start row rank"]) -> Tally:
        """Returns the tally of all the rows of draws from each start. Each row must be sorted, and may be traced."""
        xp = namespace(ordered)
        count = ordered.shape[-1]
        tops = xp.broadcast_to(self.tops[:, None], (*ordered.shape[:-1], self.tops.shape[-1]))
        up_to_tops = count_below(ordered, tops, inclusive=True)
        # Bin `k` has the draws from `ranks[k]` to before `ranks[k + 1]`.
        ranks = xp.pad(up_to_tops, ((0, 0), (0, 0), (1, 1)), constant_values=(0, count))
        counts = xp.diff(ranks)
        is_used = counts > 0
        # The modulo only keeps the index of an empty bin in range. What is read there is masked below.
        first_draws = xp.take_along_axis(ordered, ranks[..., :-1] % count, -1)
        last_draws = xp.take_along_axis(ordered, (ranks[..., 1:] - 1) % count, -1)
        least = xp.where(is_used, first_draws, np.inf)
        most = xp.where(is_used, last_draws, -np.inf)
        sums = _sums_between(ordered - self.centre[:, None], ranks)
        return Tally(counts.sum(1), sums.sum(1), least.min(1), most.max(1))

    def laws(self, tally: Tally) -> QuantileFunction:
        """Returns the laws of the tallied draws, in as many cells as the laws that set the bins had.

        Each bin first becomes a cell that is centred on its draws' mean, and as wide as it can be within their range.
        """
        # An empty bin shrinks to the last draw before it, or if there is none, to the first draw of all.
        most = np.maximum(np.maximum.accumulate(tally.most, -1), tally.least.min(-1, keepdims=True))
        least = np.minimum(tally.least, most)
        means = np.clip(self.centre + divide(tally.sums, tally.counts), least, most)
        half_widths = np.minimum(means - least, most - means)
        levels = np.cumsum(tally.counts, -1) / tally.counts.sum(-1, keepdims=True)
        edges = np.pad(levels, ((0, 0), (1, 0)))
        return rebinned(QuantileFunction(edges, means - half_widths, means + half_widths), self.tops.shape[-1] // 2)


def _sums_between(
    values: Float[Array, "start row rank"], ranks: Int[Array, "start row bin+1"]
) -> Float[Array, "start row bin"]:
    """Returns the sums of the values between consecutive ranks. A running sum would lose the small ones' digits."""
    count = values.shape[-1]
    if is_traced(values):
        own_ranks = jnp.broadcast_to(jnp.arange(count), values.shape)
        bins = count_below(ranks[..., 1:], own_ranks, inclusive=True)
        starts, rows, _ = jnp.indices(values.shape, sparse=True)
        return jnp.zeros(ranks[..., 1:].shape, values.dtype).at[starts, rows, bins].add(values)
    # One call of `reduceat` takes all the rows end to end. It cannot give an empty sum, so empty bins are left out.
    is_used = np.diff(ranks) > 0
    row_offsets = np.arange(0, values.size, count).reshape(*values.shape[:-1], 1)
    bin_offsets = ranks[..., :-1] + row_offsets
    sums = np.zeros(is_used.shape)
    sums[is_used] = np.add.reduceat(values.ravel(), bin_offsets[is_used])
    return sums


class _BlockSummary(NamedTuple):
    """All that is kept of a block, or of several together.

    Attributes:
        replicates: The sum over the whole blocks of the law of each scramble, as `replicates_of` gives it.
        failures: The number of paths that are NaN or infinite.
    """

    tally: Tally
    replicates: Float[Array, "start scramble cell"] | float
    failures: Int[Array, ""]

    def merged(self, other: "_BlockSummary") -> "_BlockSummary":
        """Returns the summary of the blocks of both."""
        tally = self.tally.merged(other.tally)
        return _BlockSummary(tally, self.replicates + other.replicates, self.failures + other.failures)


def paths_in_a_block(draws: int, starts: int) -> int:
    """Returns the largest power of two of paths from each start that fits in `draws`, which is a power of two."""
    return draws >> (starts - 1).bit_length()


def with_later_blocks(
    sampler: ReturnSampler,
    starts: Float[Array, "start d"],
    paths: int,
    report: Callable[[int], None],
    first_draws: Float[np.ndarray, "start path"],
    first_law: QuantileFunction,
) -> tuple[QuantileFunction, Float[np.ndarray, "start scramble cell"]]:
    """Returns the law and the replicates of so many paths from each start, of which the first have been drawn.

    Hosts take the later blocks in turn, and exchange only their summaries. `report` is told of paths as they finish.

    The *replicates* are the laws of the independent scrambles, whose differences give the sampling error. They are
    averaged over the whole blocks, so a last, shorter block counts in the law alone. `first_law` is that of
    `first_draws`, whose number must be a power of two.
    """
    bins = Bins.of(first_law)
    held = first_draws.shape[-1]
    size_on_a_cpu = max(paths_in_a_block(_BLOCK_ON_A_CPU, len(starts)), _FEWEST_IN_A_BLOCK)
    # `held` and `size` are powers of two, so `size` divides `held`.
    size = held if is_accelerated() else min(size_on_a_cpu, held)

    def summary_from(begin: int, sampler: ReturnSampler = sampler) -> _BlockSummary:
        numbers = range(begin, min(begin + size, paths))
        draws = sampler.raw_returns(starts, numbers, alone=True, stays_on_device=is_accelerated())
        summarise = _summary if isinstance(draws, np.ndarray) else _summary_on_the_device
        summary = jax.device_get(summarise(bins, draws, len(numbers) == size))
        if summary.failures and sampler.in_float64 is not None:  # float32 may have overflowed
            return summary_from(begin, sampler.in_float64)
        return summary

    # Every host has the first draws. So each host's sum starts empty, and they are added once, at the end.
    first = _summary(bins, first_draws, is_whole=True)
    of_this_host = _BlockSummary(first.tally.emptied(), 0 * first.replicates, np.zeros((), int))
    begins = own_share(range(held, paths, size))
    # On a CPU each thread takes whole blocks, so that the sorting is shared too.
    threads = 1 if is_accelerated() else THREADS
    for begin, block in zip(begins, in_threads(summary_from, begins, threads), strict=True):
        of_this_host = of_this_host.merged(block)
        report(len(starts) * min(size, paths - begin))

    # The first draws count for as many blocks as they would fill.
    first = first._replace(replicates=first.replicates * (held // size))
    total = reduce(_BlockSummary.merged, from_each_host(of_this_host), first)
    if total.failures:
        raise SolverError(f"{total.failures} paths became NaN or infinite, and none may be dropped. Raise steps.")
    whole_blocks = paths // size
    return bins.laws(total.tally), np.asarray(total.replicates / whole_blocks)


def _summary(bins: Bins, draws: Float[Array, "start path"], is_whole: bool) -> _BlockSummary:
    """Returns the summary of one block. One that is not whole adds nothing to the replicates, as its cells differ."""
    failures = (~namespace(draws).isfinite(draws)).sum()
    with np.errstate(invalid="ignore"):
        # The replicates need each scramble sorted, and the tally can use those rows too, which saves a second sort.
        if is_whole and draws.shape[-1] >= _MANY_FOR_EACH_BIN * bins.tops.shape[-1]:
            ordered = by_scramble(draws).astype(float)
            return _BlockSummary(bins.tally(ordered), cell_means(ordered), failures)
        draws = draws.astype(float)
        tally = bins.tally(sorted_rows(draws)[:, None])
        replicates = replicates_of(draws) if is_whole else 0.0
        assert replicates is not None  # a whole block has many draws in each scramble
        return _BlockSummary(tally, replicates, failures)


_summary_on_the_device = jit(_summary, static_argnums=2)
