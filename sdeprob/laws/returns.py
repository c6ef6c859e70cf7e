"""`Returns`, the law that every solver gives back, and the `distance` between two laws.

Results are indexed with `[()]` throughout. That turns a NumPy array with no axes into a scalar, and changes no other.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_key, as_key_data, is_traced, namespace, root, whole_number
from sdeprob._runtime.entry import public_class
from sdeprob._tracing.jaxprs import first_order_only, may_bend, may_jump, without_gradient
from sdeprob.errors import SolverError, warn
from sdeprob.laws import density, display, export, files, given, gradients, joint, plots
from sdeprob.laws.axes import AxesLike
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import Numbers, QuantileFunction, relative, wasserstein
from sdeprob.laws.statistics import CVaR, check_levels, check_tail, may_lack_mean, may_lack_variance, tail_mean

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from numpyro.distributions import Distribution


class Diagnostics(Protocol):
    """What a solver shows of its work. It must be able to go into a file."""

    def _stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns what a file keeps of it: entries for the JSON header, and arrays by name."""


@public_class
class Returns(eqx.Module):
    """The law of the discounted return, or a batch of them, one for each start.

    A batch is indexed like an array. Results have shape `batch + the argument's shape`, and are
    NumPy float64 unless a JAX transformation is tracing them.

    Attributes:
        solver: The solver with every size filled in, ready to pass back.
        diagnostics: What the solver shows of its work: the embeddings and matrices of a sketch, or
            the history of a particle flow. Other solvers leave `None`.

    Example:
        >>> returns = model.evaluate_returns()
        >>> print(f"{returns.quantile(0.5):.1f} {returns.std():.2f} {returns.cdf(0.5):.1f}")
        0.5 0.18 0.5
    """

    _stored: Estimate  # with its arrays as the solver or `jit` left them; compute with `_estimate` instead
    solver: Any = eqx.field(static=True)
    diagnostics: Any = None

    @classmethod
    def from_draws(
        cls,
        draws: Float[Array, "*batch draw"] | Sequence[Any],
        weights: Float[Array, "*batch draw"] | Sequence[Any] | None = None,
    ) -> "Returns":
        """Makes the law of the draws on the last axis. Any other axes are a batch.

        Its `error` is that of independent draws with no bias, and `converged` says whether that is within 0.01.

        Args:
            weights: For each draw, at least 0. They need not add up to 1.

        Example:
            >>> float(sp.Returns.from_draws([0.0, 4.0], weights=[3, 1]).mean().round(9))
            1.0
        """
        return cls(given.estimate_of_draws(draws, weights), solver=None)

    @classmethod
    def from_quantiles(cls, quantiles: Float[Array, "*batch level"] | Sequence[Any]) -> "Returns":
        """Makes the law with `m` quantiles on the last axis, at the levels `(k + 0.5) / m`. Equal ones make an atom.

        Any that cross are sorted. Its `error` is that of having only `m`, and `converged` is as for `from_draws`.

        Example:
            >>> float(sp.Returns.from_quantiles([1.0, 2.0, 4.0]).quantile(0.5))
            2.0
        """
        return cls(given.estimate_of_quantiles(quantiles), solver=None)

    @property
    def _estimate(self) -> Estimate:
        """The estimate to compute with: in NumPy float64, unless it is traced.

        Arrays that come out of `jit` are float32, in which sums over many cells lose digits.
        """
        return self._stored if is_traced(self._stored) else self._stored.in_numpy()

    @property
    def _law(self) -> QuantileFunction:
        """The quantile function of `_estimate`, without its errors."""
        return self._estimate.law

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch's shape: `()` for one law."""
        return self._stored.law.batch_shape

    @property
    def error(self) -> Array:
        """The estimated `distance` from the true law, from all sources together.

        With a `target` it is that statistic's error, and with `atol` or `rtol` its error bar in its own units.
        """
        return self._estimate.reported_error[()]

    @property
    def converged(self) -> Array | bool:
        """Whether `error` met the tolerance."""
        converged = self._estimate.converged
        if self.shape or is_traced(converged):
            return converged
        return bool(converged)

    @property
    def unfinished(self) -> Array:
        """The share of paths that were still going when they were cut. What that leaves out is counted in `error`.

        It is 0 with a horizon, and for a solver that follows no paths.

        The ties of such paths are no atom, unless paths have stopped leaving them.
        """
        shares = self._estimate.unfinished
        if shares is None:
            shares = np.zeros(self.shape)
        return shares[()]

    @property
    def parts(self) -> dict[str, "Returns"]:
        """Where rewards are dicts: the law of the return from each key, on the paths that gave the total.

        They come from up to 2²⁰ ordinary paths of `MonteCarlo`, and a tail needs 64 of those to be split. Other
        solvers, traced calls and a policy that reads `accrued` give the total alone.
        """
        parts = joint.parts_of(self._estimate)
        return {name: Returns(part, self.solver) for name, part in zip(parts.names, parts.estimates, strict=True)}

    def covariance(self) -> "pd.DataFrame":
        """Returns the covariance matrix of the `parts`. Its `attrs["error"][a][b]` is each entry's error bar."""
        return joint.covariance(self._estimate)

    def contributions(self, risk: CVaR) -> "pd.Series":
        """Returns the mean of each part within the total's tail.

        They sum to its CVaR, and `attrs["error"]` has their bars.

        Example:
            >>> split = model.replace(reward=lambda x: {"fee": 0.1, "stock": x}).evaluate_returns()
            >>> split.contributions(sp.CVaR(0.5)).round(1).to_dict()
            {'fee': 0.1, 'stock': 0.4}
        """
        return joint.contributions(self._estimate, risk)

    def mean(self) -> Array:
        """Returns the mean."""
        return self._law.mean()[()]

    def var(self) -> Array:
        """Returns the variance. It warns if a tail is so heavy that there may be none."""
        law = self._law
        sample = self._stored.sample
        if not is_traced(law) and may_lack_variance(law, sample).any():
            if may_lack_mean(law, sample).any():
                warn(
                    "The law's tail is so heavy that its mean and its variance may be infinite: use quantiles instead."
                )
            else:
                warn("The law's tail is so heavy that its variance may be infinite: use quantiles or cvar instead.")
        return law.central_moment(2)[()]

    def variance_shares(self) -> dict[str, Array]:
        """Returns the shares of the variance that come from uncertain `"parameters"`, and from the `"noise"`."""
        if is_traced(self._stored):
            raise ValueError("variance_shares needs a result from outside jit, vmap and grad.")
        by_draw = self._estimate.by_draw
        share = np.zeros(self.shape) if by_draw is None else by_draw.share
        return {"parameters": share[()], "noise": (1 - share)[()]}

    def std(self) -> Array:
        """Returns the standard deviation."""
        return root(self.var())[()]

    def quantile(self, u: Numbers) -> Array:
        """Returns the least return `z` with `cdf(z) >= u`."""
        check_levels("u", u)
        if is_traced(self._stored, u):
            # The value is the same, but the derivative is smoothed: that of a single draw is too noisy to use.
            return self._at(gradients.quantile, u)
        return self._at(QuantileFunction.quantile, u)

    def cdf(self, z: Numbers) -> Array:
        """Returns the chance that the return is at most `z`."""
        if is_traced(self._stored, z):
            # The value is the same, but the derivative is smoothed: a count of draws has none.
            return self._at(gradients.cdf, z)
        return self._at(QuantileFunction.cdf, z)

    def sf(self, z: Numbers) -> Array:
        """Returns the chance that the return is above `z`."""
        if is_traced(self._stored, z):
            # This has the smoothed derivative of `cdf`, at the cost of some digits far in the upper tail.
            return 1 - self.cdf(z)
        return self._at(QuantileFunction.sf, z)

    def pdf(self, z: Numbers) -> np.ndarray:
        """Returns a smooth estimate of the density at `z`. It leaves out the `atoms`."""
        if is_traced(self._stored, z):
            raise ValueError("pdf runs on the host. Under jit, vmap or grad, use to_numpyro().log_prob.")
        points = np.asarray(z, float)
        densities = []
        for index in np.ndindex(self.shape):
            estimate = self._estimate.select(index)
            densities.append(density.density(estimate.law, estimate.draw_count, float(estimate.error), points))
        return np.reshape(densities, self.shape + points.shape)[()]

    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        """Gives the returns that have a probability of their own, and those probabilities. It needs one law."""
        if self.shape:
            raise ValueError(f"atoms needs one law, and this is a batch of shape {self.shape}: index it.")
        return density.atoms(self._law, self._estimate.draw_count)

    def cvar(self, alpha: Numbers, tail: Literal["lower", "upper"] = "lower") -> Array:
        """Returns the mean of the worst share `alpha` of returns: the lowest, or for costs `tail="upper"`.

        Above 0.5 it warns, since that looks like a confidence level.
        """
        check_tail(alpha, tail)
        means = self._at(lambda law, shares: tail_mean(law, shares, tail), alpha)
        return first_order_only(means, gradients.REORDERING)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """Returns the mean of `f(G)`. `f` is given an array, and acts on each entry."""
        law = self._law
        if is_traced(law):
            # Pathwise derivatives are wrong from the first order if `f` jumps, and from the second if it has a kink.
            example = law.low[..., None]
            if may_jump(f, example):
                refusal = SolverError("f may jump, so its gradient would miss a term: use cdf, or smooth f.")
                law = without_gradient(law, refusal)
            if may_bend(f, example):
                law = first_order_only(law, "f has a kink")
        return law.expect(f)[()]

    def sample(self, n: int, seed: int | Array = 0) -> Array:
        """Returns `n` independent draws from each law, on a last axis."""
        shape = (*self.shape, whole_number("n", n, least=0))
        key_data = as_key_data(seed)
        levels: Array
        if is_traced(key_data):
            levels = jax.random.uniform(as_key(key_data), shape)
        else:
            levels = np.random.default_rng(key_data).random(shape)
        return first_order_only(self._law.quantile(levels), gradients.REORDERING)

    def summary(self, *, alpha: float = 0.05, tail: Literal["lower", "upper"] = "lower") -> "pd.DataFrame":
        """Returns statistics with error bars: three standard errors of sampling, plus the estimated bias.

        The columns are `value` and `error`. A batch has its starts as the first level of the index. The outer
        quantiles leave the share `alpha` on each side, and the CVaR is that of this share in the `tail`.

        The bar of a quantile spans a gap in the law if the mass before that gap is in doubt.
        """
        return display.summary(self._estimate, CVaR(alpha, tail))

    def plot(
        self,
        *,
        kind: Literal["density", "cdf", "tail", "lower_tail"] | None = None,
        alpha: float = 0.05,
        tail: Literal["lower", "upper"] = "lower",
        ax: AxesLike = None,
        label: str | None = None,
    ) -> "Figure":
        """Plots the density and the CDF in error bands, and marks the quantile and CVaR of the worst share `alpha`.

        The marks are two vertical lines. If `ax` is given, or `kind` is a tail, they are left out while `alpha` and
        `tail` have their default values. So `plot(ax=ax)` draws neither line, and `plot(ax=ax, alpha=0.01)` draws both.

        It draws up to ten laws. A band covers the estimated bias and three standard errors of independent draws. On a
        log scale it ends where fewer than eight draws lie beyond, or at 10⁻⁴ for a law that was not sampled, unless
        steered paths measured that tail. A density's band adds the effect of smoothing, and is only a guide beside a
        sharp edge.

        Args:
            kind: One panel alone. `"tail"` is the chance of exceeding, and `"lower_tail"` that of falling below, on a
                log scale. With no `kind`, a small, far mode such as a crash gets such a panel too.
            ax: The axes to draw on, or one for each panel, such as an earlier figure's `axes`.
            label: For the legend.
        """
        risk = CVaR(alpha, tail)
        is_marked_by_default = ax is None and kind not in ("tail", "lower_tail")
        is_marked = is_marked_by_default or risk != CVaR(0.05)
        return plots.plot_laws([(label, self._estimate)], kind, risk if is_marked else None, ax)

    def to_arviz(self, *, alpha: float = 0.05, tail: Literal["lower", "upper"] = "lower") -> Any:
        """Returns draws, as the variable `returns` of the group `posterior`, whose `attrs` say what they can show.

        Monte Carlo's paths make four independent chains. Any other law makes one chain: of the unweighted draws that
        it was made from, or else of stratified draws. At most 131,072 draws of each law are exported.
        Rewards that are dicts add `parts`. With uncertain parameters, each draw also has their values, and the
        `returns_mean` and the `returns_cvar` of the worst share `alpha` that those values give. There are then up to
        1,000 draws, which are resampled, so check R-hat on the original posterior. Each has a quarter of the run's own
        paths if they are cheap, and otherwise as few as 1,024. `error` leaves out their noise, which the draws of one
        chain share.

        ArviZ's MCSE overstates the noise of Sobol points. Stratified draws number up to 8,192, and a flow gives its own
        particles if it has 128 or more.
        """
        return export.returns_to_arviz(self._estimate, self.solver, CVaR(alpha, tail))

    def to_numpyro(self) -> "Distribution":
        """Returns the law as a NumPyro distribution.

        Its `log_prob` is smooth, and finite for every return; an atom becomes a peak.
        """
        from sdeprob.laws.distribution import ReturnDistribution  # NumPyro is imported only when it is needed

        return ReturnDistribution(self._law, self._stored.draw_count)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a netCDF file for `sp.load`. If that fails, an older file at `path` stays whole."""
        variables, header = files.estimate_contents(self._estimate)
        files.write(path, "returns", variables, self._stored.names, self.solver, self.diagnostics, header)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This is one law, not a batch: it has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length, which one law does not have

    def __iter__(self) -> Iterator["Returns"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Returns":
        if not self.shape:
            raise IndexError("This is one law, not a batch: it cannot be indexed.")
        return Returns(self._stored.select(index), self.solver, self.diagnostics)

    def __repr__(self) -> str:
        if is_traced(self._stored):
            return f"Returns(shape={self.shape}, traced)"
        return display.as_text(self._estimate, repr(self.solver))

    def _repr_html_(self) -> str:
        return display.as_html(self._estimate, repr(self.solver))

    def _at(self, method: Callable[[QuantileFunction, Array], Array], argument: Numbers) -> Array:
        """Returns `method(law, argument)` for every law and every entry, in the shape `batch + argument's shape`."""
        law = self._law
        points = namespace(argument).asarray(argument, float)
        values = method(law, law.for_each_law(points))
        return values.reshape(self.shape + points.shape)[()]


def distance(ours: Any, truth: Any) -> Array:
    """Returns `W₁(ours, truth) / E|G - median G|`: the share of `truth`'s spread that `ours` gets wrong.

    A point mass at the median scores 1. Where `truth` has no spread the scale is `|mean|`, and 0/0
    is 0. Each law is a `Returns`, an array of draws on its last axis, a NumPyro distribution, or an
    object with a method `quantile`, `ppf` or `icdf`, such as a SciPy distribution.

    Example:
        >>> float(sp.distance([0.0, 2.0], [1.0, 3.0]))
        1.0
    """
    our_law = _as_law("ours", ours)
    true_law = _as_law("truth", truth)
    share = relative(wasserstein(our_law, true_law), true_law.scale())
    return first_order_only(share[()], gradients.REORDERING)


def _as_law(name: str, value: Any) -> QuantileFunction:
    """Returns the law of the argument `name` of `distance`, which is a `Returns`, a distribution, or draws."""
    if isinstance(value, Returns):
        return value._law
    law = given.law_of_distribution(name, value)
    if law is not None:
        return law
    xp = namespace(value)
    draws = xp.atleast_1d(xp.asarray(value, float))
    if not is_traced(draws) and (draws.size == 0 or not np.isfinite(draws).all()):
        raise ValueError(f"{name} must hold at least one draw, and no NaN or infinity.")
    return from_draws(draws)
