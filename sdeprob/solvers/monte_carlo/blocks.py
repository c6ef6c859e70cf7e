"""Runs with more draws than memory should hold. Those after the first block are tallied, and then dropped."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.devices import is_accelerated, sorted_rows
from sdeprob._runtime.hosts import from_each_host, own_share
from sdeprob._runtime.threads import THREADS, in_threads
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.monte_carlo.errors import by_scramble, cell_means, replicates_of
from sdeprob.solvers.monte_carlo.return_sampler import ReturnSampler
from sdeprob.solvers.monte_carlo.tally import Bins, Tally

_BLOCK_ON_A_CPU = 2**20  # draws over all starts, whose arrays the allocator reuses
_FEWEST_IN_A_BLOCK = 2**12  # paths, which is as many as there are bins
_MANY_FOR_EACH_BIN = 64  # draws, from which a tally of each scramble costs less than one more sort


class _Summary(NamedTuple):
    """All that is kept of a block."""

    tally: Tally
    replicates: Array
    failures: Array  # the number of paths that are NaN or infinite


def with_later_blocks(
    bulk: ReturnSampler,
    starts: np.ndarray,
    paths: int,
    done: Callable[[int], None],
    first: np.ndarray,
    law: QuantileFunction,
) -> tuple[QuantileFunction, np.ndarray]:
    """Returns the law and the replicates of so many paths, of which the `first` have been drawn and have this law.

    That law sets the bins. Hosts take later blocks in turn, and exchange only their tallies.
    """
    bins = Bins.of(law)
    held = first.shape[-1]
    size_on_a_cpu = max(_BLOCK_ON_A_CPU >> (len(starts) - 1).bit_length(), _FEWEST_IN_A_BLOCK)
    size = held if is_accelerated() else min(size_on_a_cpu, held)

    def summarise(begin: int) -> _Summary:
        numbers = range(begin, min(begin + size, paths))
        for precision in filter(None, (bulk, bulk.in_float64)):  # float64 takes over if float32 overflows
            draws = precision.raw_returns(starts, numbers, alone=True, stays_on_device=is_accelerated())
            summary = _summary if isinstance(draws, np.ndarray) else _summary_on_the_device
            found = jax.device_get(summary(bins, draws, len(numbers) == size))
            if not found.failures:
                break
        return found

    opening = _summary(bins, first, True)
    total = _Summary(opening.tally.emptied(), 0 * opening.replicates, np.zeros((), int))
    begins = own_share(range(held, paths, size))
    # On a CPU each thread takes whole blocks, so that the sorting is shared too.
    for begin, block in zip(begins, in_threads(summarise, begins, 1 if is_accelerated() else THREADS), strict=True):
        total = _added(total, block)
        done(len(starts) * min(size, paths - begin))
    total = reduce(_added, from_each_host(total), opening._replace(replicates=opening.replicates * (held // size)))
    if total.failures:
        raise SolverError(f"{total.failures} paths became NaN or infinite, and none may be dropped. Raise steps.")
    return bins.laws(total.tally), total.replicates / (paths // size)


def _summary(bins: Bins, draws: Array, is_whole: bool) -> _Summary:
    """A block that is not whole adds nothing to the replicates, whose cells would differ."""
    failures = (~namespace(draws).isfinite(draws)).sum()
    with np.errstate(invalid="ignore"):
        if is_whole and draws.shape[-1] >= _MANY_FOR_EACH_BIN * bins.tops.shape[-1]:
            ordered = by_scramble(draws).astype(float)
            return _Summary(bins.tally(ordered), cell_means(ordered), failures)
        draws = draws.astype(float)
        return _Summary(bins.tally(sorted_rows(draws)[:, None]), replicates_of(draws) if is_whole else 0.0, failures)


_summary_on_the_device = jit(_summary, static_argnums=2)


def _added(first: _Summary, second: _Summary) -> _Summary:
    return _Summary(
        first.tally.merged(second.tally), first.replicates + second.replicates, first.failures + second.failures
    )
