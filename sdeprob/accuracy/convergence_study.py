"""A solver's errors, from its laws at several sizes and keys.

Each size is halved twice, which shows its bias and checks its declared order (Roache, 1994). Runs with other keys show
the noise, and a difference that noise explains is not counted as bias.
"""

import itertools
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob.accuracy.error_rules import distance_beyond_chance
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.laws.empirical import half_widths
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import Sample

_MEAN_DISTANCE = math.sqrt(2 / math.pi)  # of a sample from its law, over `sampling_distance`
_NOISE_MARGIN = 1.5  # times the mean distance between two noisy runs, which nine pairs in ten stay within
_SLOWEST = 1.2  # the least factor by which halving a size is taken to raise its error
_QUANTILES = ErrorSource("quantiles", "", "No size sets the number of values: give more, or declare one with sp.size.")
_NO_DRAWS_SIZE = "No size sets the number of draws: make more, or declare one with sp.size."


class Trial(NamedTuple):
    """One run of the solver."""

    sizes: Sizes
    returns: Returns | None  # none where a coarse level gave NaN

    @property
    def values(self) -> int:
        """The number of draws or quantiles of each law; 0 if it failed."""
        stored = None if self.returns is None else self.returns._stored
        return 0 if stored is None else stored.given_values or stored.draw_count or stored.law.low.shape[-1]


class ConvergenceStudy:
    """`halved` is keyed as `Halving.levels` is. `quartered` halves each again, and `others` repeat the coarsest."""

    def __init__(
        self, halved: dict[Size | None, Trial], quartered: dict[Size, Trial], others: list[Trial], is_traced: bool
    ):
        self.finest = halved[None]
        self._quartered = quartered
        self._is_traced = is_traced
        self._replicates = [list(halved.values())[-1], *others]
        self._pairs = dict(zip(filter(None, halved), itertools.pairwise(halved.values()), strict=True))
        assert self.finest.returns is not None
        self._returns, self.estimate = self.finest.returns, self.finest.returns._estimate
        self._scale, self._xp = self.estimate.law.scale(), namespace(self.estimate)
        # The size that sets the number of draws or quantiles, and the one that reduces the noise.
        changing = (size for size, pair in self._pairs.items() if len({level.values for level in pair} - {0}) > 1)
        self.resolution = next(changing, None)
        self._sampling = self.resolution if self.estimate.sample else list(halved)[-1]

    def solution(self) -> Solution:
        estimate = self.estimate
        errors = dict[ErrorSource, Array]()
        hidden = np.zeros(len(self._scale))
        sample = None
        for size in self._pairs:
            errors[size.source], concealed = self._bias(size)
            hidden = hidden + concealed * (size is not self._sampling)
        if self._is_sample or self._is_traced or self._replicate_noise.any():
            name, advice = (self._sampling.name, None) if self._sampling else ("", _NO_DRAWS_SIZE)
            noise = errors[ErrorSource("sampling", name, advice, self._is_sample)] = (
                self._noise(self.finest) / _MEAN_DISTANCE
            )
            errors[ErrorSource("bias that sampling error could hide", name, advice)] = hidden
            sample = self._effective_sample(noise) if self._is_sample else None
        # The result's own error: that of another solver which it called, or of having only so many quantiles.
        own = estimate.error - (self._independent_error(self._returns) if estimate.sample else 0)
        if estimate.sample and not self._is_sample:  # a quadrature rule, whose values stand for the cells around them
            own += relative((estimate.law.mass * half_widths(estimate.law.middle)).sum(-1) / 2, self._scale)
        source = self.resolution.source if self.resolution else _QUANTILES
        source = source if self._returns.solver is None else ErrorSource(type(self._returns.solver).__name__)
        errors[source] = self._xp.maximum(errors.get(source, 0), self._xp.where(own > 1e-12, own, 0))
        return Solution(
            estimate.law, errors, None, estimate.draws, estimate.particles, self._returns.diagnostics, sample
        )

    def _bias(self, size: Size) -> tuple[Array, Array]:
        """The error that this size leaves, and how much more the noise could conceal."""
        xp = self._xp
        (fine, coarse) = self._pairs[size]
        factor = size.factor
        gain = 2 ** min(size.order, 4)
        if coarse.sizes[size.name] > fine.sizes[size.name]:
            factor *= gain  # it was too small to halve, and was doubled
        change, chance = self._change(size, fine, coarse)
        coarser = self._quartered.get(size)
        if coarser is None or coarser.returns is None or coarse.returns is None:
            return factor * change, factor * chance
        earlier, _ = self._change(size, coarse, coarser)
        # Richardson's factor for the order that was observed, where the change is clear of the noise.
        observed = (change > chance) / (xp.maximum(divide(earlier, change, np.inf), _SLOWEST) - 1)
        return xp.maximum(xp.maximum(factor, observed) * change, factor * earlier / gain), factor * chance / gain

    def _change(self, size: Size, fine: Trial, coarse: Trial) -> tuple[Array, Array]:
        """How far two levels are apart beyond chance, and how far chance alone would set them."""
        chance = self._xp.hypot(self._noise(fine), self._noise(coarse))
        # Nothing but chance is expected from the number of samples, so it takes more to show a bias there.
        margin = _NOISE_MARGIN * (1.5 if size is self._sampling else 1)
        return distance_beyond_chance(self._distance(fine, coarse), margin * chance), chance

    def _distance(self, one: Trial, other: Trial) -> Array:
        if one.returns is None or other.returns is None:
            return np.full(len(self._scale), np.inf)
        return relative(wasserstein(one.returns._law, other.returns._law), self._scale)

    @cached_property
    def _replicate_noise(self) -> Array:
        """The `_noise` of the coarsest level, as its replicates show it."""
        distances = list(itertools.starmap(self._distance, itertools.combinations(self._replicates, 2)))
        scatter = sum(distances) / len(distances) / 2**0.5
        return self._xp.where(self._xp.isfinite(scatter), scatter, 0)

    @cached_property
    def _is_sample(self) -> bool:
        """Values that no key changes are a quadrature rule if sorted, and otherwise draws from a fixed seed."""
        draws = self.estimate.draws
        is_random = self._is_traced or self._replicate_noise.any() or (draws is not None and (np.diff(draws) < 0).any())
        return self.estimate.sample is not None and bool(is_random)

    def _noise(self, level: Trial) -> Array:
        """The mean distance of a run from the law that it samples."""
        coarsest = self._replicates[0]
        size = self._sampling
        if self._is_sample and level.returns is not None:
            measured = self._replicate_noise * (coarsest.values / level.values) ** 0.5
            return self._xp.maximum(measured, _MEAN_DISTANCE * self._independent_error(level.returns))
        if size is None:
            return self._replicate_noise
        return self._replicate_noise * (coarsest.sizes[size.name] / level.sizes[size.name]) ** size.order

    def _independent_error(self, returns: Returns) -> Array:
        estimate = returns._estimate
        return relative(estimate.law.sampling_distance(estimate.draw_count or 1), self._scale)

    def _effective_sample(self, error: Array) -> Sample | None:
        """Correlated draws count as fewer, in the error bars too."""
        if self._is_traced or self.estimate.sample is None:
            return self.estimate.sample
        share = divide(self._independent_error(self._returns), error, 1.0).min() ** 2
        return Sample(max(round(self.estimate.sample.count * min(share, 1)), 1))
