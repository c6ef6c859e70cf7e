"""Estimating the errors of a user's solver, from its laws at several sizes and keys.

Each size is halved twice, which shows its bias and checks its declared order (Roache, 1994). Runs with other keys show
the noise, and a difference that noise explains is not counted as bias. All distances here are W₁, as a share of the
scale of the finest run's law.
"""

import itertools
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob.accuracy.error_rules import distance_beyond_chance
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import Errors, ErrorSource, Solution
from sdeprob.laws.empirical import half_widths
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import Sample

_MEAN_DISTANCE = math.sqrt(2 / math.pi)  # E|Z|: a sample's mean distance from its law, over its `sampling_distance`
_NOISE_MARGIN = 1.5  # nine pairs of noisy runs in ten are within this many times their mean distance of each other
_SAMPLING_MARGIN = 1.5  # multiplies that for the size that sets the noise, from which nothing but chance is expected
_LEAST_ERROR_RATIO = 1.2  # the least factor by which halving a size is taken to raise its error
_HIGHEST_ORDER = 4  # a declared order counts as this at most
_ROUNDING = 1e-12  # an error below this is taken to be 0

_FEW_QUANTILES = ErrorSource(
    "quantiles", size="", advice="No size sets the number of values: give more, or declare one with sp.size."
)
_NO_SIZE_SETS_THE_DRAWS = "No size sets the number of draws: make more, or declare one with sp.size."


class SolverRun(NamedTuple):
    """One call of a solver's `run`.

    Attributes:
        sizes: The sizes that the solver had.
        returns: What it gave, or `None` if it was so coarse that it gave NaN.
        seconds: The time that it took by the clock.
    """

    sizes: Sizes
    returns: Returns | None
    seconds: float = 0.0

    @property
    def value_count(self) -> int:
        """The number of draws or quantiles in each of its laws, or 0 if it failed."""
        if self.returns is None:
            return 0
        estimate = self.returns._stored
        # `given_values` is the number that the user passed to `from_draws` or `from_quantiles`. A built-in solver's
        # result lacks it, and has its draws or else its cells counted.
        return estimate.given_values or estimate.draw_count or estimate.law.low.shape[-1]


class ConvergenceStudy:
    """The runs of one solver at several sizes and keys, from which `solution` estimates the finest one's errors.

    Args:
        levels: The finest run under `None`, and under each size the run in which that size is halved too, in the order
            of `Halving.levels`. So the last run is the coarsest.
        quartered: For each size that could be halved once more, the run in which it was.
        replicates: Further runs at the coarsest sizes, each with another key.
        is_traced: Whether the runs are under `jit`, `vmap` or `grad`, where no branch may depend on their values.

    Attributes:
        finest: The run whose errors are estimated.
        estimate: Its laws, with the error that the result itself reports.
        counting_size: The size that sets the number of draws or quantiles, if any does.
    """

    def __init__(
        self,
        levels: dict[Size | None, SolverRun],
        quartered: dict[Size, SolverRun],
        replicates: list[SolverRun],
        is_traced: bool,
    ):
        self.finest = levels[None]
        assert self.finest.returns is not None
        self._returns = self.finest.returns
        self.estimate = self._returns._estimate
        self._scale = self.estimate.law.scale()
        self._xp = namespace(self.estimate)
        self._is_traced = is_traced

        halved_sizes = [size for size in levels if size is not None]
        last_halved = halved_sizes[-1] if halved_sizes else None
        # For each size, these are the finer and the coarser of the two runs that differ in it alone.
        self._pairs = dict(zip(halved_sizes, itertools.pairwise(levels.values()), strict=True))
        self._quartered = quartered
        self._coarsest = levels[last_halved]
        self._replicates = replicates

        self.counting_size = next((size for size in halved_sizes if _differ_in_count(*self._pairs[size])), None)
        # This size reduces the noise. Where there are no draws to count, it is taken to be the one that was halved
        # last, since `Halving.levels` puts a number of samples there.
        self._sampling_size = self.counting_size if self.estimate.sample else last_halved

    def solution(self) -> Solution:
        """Returns the finest run's laws, with the errors from each size, from noise, and from the result itself."""
        xp = self._xp
        errors: Errors = {}
        hidden_bias: Array = np.zeros(len(self._scale))
        for size in self._pairs:
            errors[size.source], hidden_by_noise = self._bias(size)
            # What noise hides for the sampling size is that noise itself, which is counted below as sampling error.
            is_another_size = size is not self._sampling_size
            hidden_bias = hidden_bias + hidden_by_noise * is_another_size

        sample = None
        # There is noise to report if the values are draws, even from a fixed seed, or if they change with the key, as
        # quantiles of a simulation do. Traced values cannot be tested for that, so they always get these sources.
        if self._is_sample or self._is_traced or self._replicate_noise.any():
            size_name = self._sampling_size.name if self._sampling_size else ""
            advice = None if self._sampling_size else _NO_SIZE_SETS_THE_DRAWS
            # `_noise` is a mean absolute distance, and every solver reports its sampling error as a standard error.
            sampling_error = self._noise(self.finest) / _MEAN_DISTANCE
            errors[ErrorSource("sampling", size_name, advice, is_sampling=self._is_sample)] = sampling_error
            errors[ErrorSource("bias that sampling error could hide", size_name, advice)] = hidden_bias
            if self._is_sample:
                sample = self._effective_sample(sampling_error)

        source, own_error = self._own_error()
        # The source may be the counting size, which has an error from halving already. Both then estimate the effect of
        # having too few values, so their sum would count it twice.
        errors[source] = xp.maximum(errors.get(source, 0), own_error)
        return Solution(
            self.estimate.law,
            errors,
            draws=self.estimate.draws,
            particles=self.estimate.particles,
            diagnostics=self._returns.diagnostics,
            sample=sample,
        )

    def _own_error(self) -> tuple[ErrorSource, Float[Array, " start"]]:
        """Returns the source and the size of the error that the finest result has by itself, apart from its noise.

        It is that of a built-in solver which the user's has called, or that of having only so many values.
        """
        law = self.estimate.law
        error = self.estimate.error
        if self.estimate.sample:
            # The result's error includes that of independent draws, which `solution` replaces by the measured noise.
            error = error - self._error_if_independent(self._returns)
            if not self._is_sample:  # it is a quadrature rule, whose values stand for the cells around them
                # Mass that is spread evenly over a cell lies half of the half-width from its middle, on average.
                distance_to_cells = (law.mass * half_widths(law.middle)).sum(-1) / 2
                error = error + relative(distance_to_cells, self._scale)

        # Only the result of a built-in solver names its solver.
        if self._returns.solver is not None:
            source = ErrorSource(type(self._returns.solver).__name__)
        else:
            source = self.counting_size.source if self.counting_size else _FEW_QUANTILES
        return source, self._xp.where(error > _ROUNDING, error, 0)

    def _bias(self, size: Size) -> tuple[Float[Array, " start"], Float[Array, " start"]]:
        """Returns the bias that this size leaves in the finest run, and how much more the noise could hide.

        If the bias is `e`, and halving the size multiplies it by `r`, then the first halving changes the law by
        `change = (r - 1) e`, and the second by `coarser_change = r (r - 1) e`. `size.factor` stands for `1 / (r - 1)`.
        With a quartered run, the largest of three estimates of `e` counts, and otherwise only the first:

            factor * change                 Richardson's rule, at the declared order
            change / (observed_ratio - 1)   in case the declared order is too high
            factor * coarser_change / r     in case the two finer runs agree by accident

        The observed ratio is `coarser_change / change`. It has a floor above 1, so that the second estimate stays
        finite and positive where the changes do not shrink.
        """
        xp = self._xp
        fine, coarse = self._pairs[size]
        declared_ratio = 2 ** min(size.order, _HIGHEST_ORDER)
        factor = size.factor
        if coarse.sizes[size.name] > fine.sizes[size.name]:  # the size was too small to halve, and was doubled
            # `fine` is then the less accurate of the two runs, with `r` times the error of the other.
            factor *= declared_ratio
        change, chance = self._change(size, fine, coarse)
        coarser = self._quartered.get(size)
        if coarser is None or coarser.returns is None or coarse.returns is None:
            return factor * change, factor * chance

        coarser_change, _ = self._change(size, coarse, coarser)
        observed_ratio = xp.maximum(divide(coarser_change, change, np.inf), _LEAST_ERROR_RATIO)
        # A ratio of changes that are mostly noise says nothing of the order, so the declared `r` then stands.
        is_clear_of_noise = change > chance
        observed_factor = is_clear_of_noise / (observed_ratio - 1)
        from_the_finer_pair = xp.maximum(factor, observed_factor) * change
        from_the_coarser_pair = factor * coarser_change / declared_ratio
        # The coarser pair shows a bias that many times magnified, so the noise can hide that much less.
        return xp.maximum(from_the_finer_pair, from_the_coarser_pair), factor * chance / declared_ratio

    def _change(
        self, size: Size, fine: SolverRun, coarse: SolverRun
    ) -> tuple[Float[Array, " start"], Float[Array, " start"]]:
        """Returns how far apart two runs that differ in this size are beyond chance, and how far by chance alone."""
        chance = self._xp.hypot(self._noise(fine), self._noise(coarse))
        margin = _NOISE_MARGIN * (_SAMPLING_MARGIN if size is self._sampling_size else 1)
        return distance_beyond_chance(self._distance(fine, coarse), margin * chance), chance

    def _distance(self, first: SolverRun, second: SolverRun) -> Float[Array, " start"]:
        """Returns the distance between the laws of two runs, which is infinite if either failed."""
        if first.returns is None or second.returns is None:
            return np.full(len(self._scale), np.inf)
        return relative(wasserstein(first.returns._law, second.returns._law), self._scale)

    @cached_property
    def _replicate_noise(self) -> Float[Array, " start"]:
        """The noise of the coarsest run, as the runs with other keys show it. It is 0 if any of them failed.

        Two independent runs are `√2` times as far from each other as either is from the law that they sample.
        """
        pairs = itertools.combinations([self._coarsest, *self._replicates], 2)
        distances = [self._distance(first, second) for first, second in pairs]
        noise = sum(distances) / len(distances) / 2**0.5
        return self._xp.where(self._xp.isfinite(noise), noise, 0)

    @cached_property
    def _is_sample(self) -> bool:
        """Whether the finest run's values are random draws, and not quantiles or the nodes of a quadrature rule.

        A solver may pass any of these to `Returns.from_draws`, and only random draws have a sampling error. Values that
        no key changes are taken to be such nodes if they are sorted, and otherwise draws from a fixed seed. Traced
        values cannot be tested, and count as draws.
        """
        if self.estimate.sample is None:
            return False
        if self._is_traced or self._replicate_noise.any():
            return True
        draws = self.estimate.draws
        return draws is not None and bool((np.diff(draws) < 0).any())

    def _noise(self, run: SolverRun) -> Float[Array, " start"]:
        """Returns the mean distance of a run from the law that it samples, by scaling the noise of the coarsest run.

        For draws, it falls as the square root of their number, and is never less than that of independent draws.
        That floor is the only measure of draws from a fixed seed, whose replicates are all equal. For other values, it
        falls at the declared order of the size that reduces it.
        """
        if self._is_sample and run.returns is not None:
            scaled_noise = self._replicate_noise * (self._coarsest.value_count / run.value_count) ** 0.5
            return self._xp.maximum(scaled_noise, _MEAN_DISTANCE * self._error_if_independent(run.returns))
        size = self._sampling_size
        if size is None:
            return self._replicate_noise
        return self._replicate_noise * (self._coarsest.sizes[size.name] / run.sizes[size.name]) ** size.order

    def _error_if_independent(self, returns: Returns) -> Float[Array, " start"]:
        """Returns the sampling error that these laws would have if their draws were independent."""
        estimate = returns._estimate
        return relative(estimate.law.sampling_distance(estimate.draw_count or 1), self._scale)

    def _effective_sample(self, sampling_error: Float[Array, " start"]) -> Sample | None:
        """Returns a sample of as many independent draws as would have this error, at the start where that is fewest.

        Correlated draws then count as fewer in the error bars too.
        """
        sample = self.estimate.sample
        if self._is_traced or sample is None:
            return sample
        error_ratios = divide(self._error_if_independent(self._returns), sampling_error, 1.0)
        # The error falls as the root of the count, hence the square. The count is never raised above the true one.
        effective_share = min(float(error_ratios.min() ** 2), 1)
        return Sample(max(round(sample.count * effective_share), 1))


def _differ_in_count(first: SolverRun, second: SolverRun) -> bool:
    """Returns whether both runs succeeded, and gave different numbers of draws or quantiles."""
    have_succeeded = first.value_count > 0 and second.value_count > 0
    return have_succeeded and first.value_count != second.value_count
