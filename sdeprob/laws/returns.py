"""`Returns`: the law that every solver gives back."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Protocol

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_key, as_key_data, is_traced, namespace, root, whole_number
from sdeprob._tracing.jaxprs import first_order_only, may_bend, may_jump, without_gradient
from sdeprob.errors import SolverError, warn
from sdeprob.laws import density, display, export, files, given, gradients, joint, plots
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.given import from_distribution
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein
from sdeprob.laws.statistics import CVaR, check_levels, check_tail, may_lack_mean, may_lack_variance, tail_mean

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Diagnostics(Protocol):
    """What a solver shows of its work."""

    def _stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """For a file: JSON, and arrays."""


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

    _stored: Estimate
    solver: Any = eqx.field(static=True)
    diagnostics: Any = None

    @classmethod
    def from_draws(
        cls, draws: Float[Array, "*batch draw"], weights: Float[Array, "*batch draw"] | None = None
    ) -> "Returns":
        """The law of the draws on the last axis. Any other axes are a batch.

        Its `error` is that of independent draws with no bias, and `converged` says whether that is within 0.01.

        Args:
            weights: For each draw, at least 0. They need not add up to 1.

        Example:
            >>> float(sp.Returns.from_draws([0.0, 4.0], weights=[3, 1]).mean().round(9))
            1.0
        """
        return cls(given.of_draws(draws, weights), None)

    @classmethod
    def from_quantiles(cls, quantiles: Float[Array, "*batch level"]) -> "Returns":
        """The law with `m` quantiles on the last axis, at the levels `(k + 0.5) / m`. Equal ones make an atom.

        Any that cross are sorted. Its `error` is that of having only `m`, and `converged` is as for `from_draws`.

        Example:
            >>> float(sp.Returns.from_quantiles([1.0, 2.0, 4.0]).quantile(0.5))
            2.0
        """
        return cls(given.of_quantiles(quantiles), None)

    @property
    def _estimate(self) -> Estimate:
        # Arrays that come out of `jit` are float32, in which sums over many cells lose digits.
        return self._stored if is_traced(self._stored) else self._stored.in_numpy()

    @property
    def _law(self) -> QuantileFunction:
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
    def converged(self) -> Array:
        """Whether `error` met the tolerance."""
        converged = self._estimate.converged
        return converged if self.shape or is_traced(converged) else bool(converged)

    @property
    def unfinished(self) -> Array:
        """The share of paths that were still going when they were cut. What that leaves out is counted in `error`.

        It is 0 with a horizon, and for a solver that follows no paths.
        """
        shares = self._estimate.unfinished
        return (np.zeros(self.shape) if shares is None else shares)[()]

    @property
    def parts(self) -> dict[str, "Returns"]:
        """Where rewards are dicts: the law of the return from each key, on the paths that gave the total."""
        parts = joint.parts_of(self._estimate)
        return {name: Returns(one, self.solver) for name, one in zip(parts.names, parts.estimates, strict=True)}

    def covariance(self) -> "pd.DataFrame":
        """Of the `parts`. Its `attrs["error"][a][b]` is each entry's error bar."""
        return joint.covariance(self._estimate)

    def contributions(self, risk: CVaR) -> "pd.Series":
        """The mean of each part within the total's tail. They sum to its CVaR, and `attrs["error"]` has their bars.

        Example:
            >>> split = model.replace(reward=lambda x: {"fee": 0.1, "stock": x}).evaluate_returns()
            >>> split.contributions(sp.CVaR(0.5)).round(1).to_dict()
            {'fee': 0.1, 'stock': 0.4}
        """
        return joint.contributions(self._estimate, risk)

    def mean(self) -> Array:
        """The mean."""
        return self._law.mean()[()]

    def var(self) -> Array:
        """The variance. It warns if a tail is so heavy that there may be none."""
        law = self._law
        if not is_traced(law) and may_lack_variance(law, self._stored.sample).any():
            if may_lack_mean(law, self._stored.sample).any():
                warn(
                    "The law's tail is so heavy that its mean and its variance may be infinite: use quantiles instead."
                )
            else:
                warn("The law's tail is so heavy that its variance may be infinite: use quantiles or cvar instead.")
        return law.central_moment(2)[()]

    def variance_shares(self) -> dict[str, Array]:
        """The shares of the variance that come from uncertain `"parameters"`, and from the `"noise"`."""
        if is_traced(self._stored):
            raise ValueError("variance_shares needs a result from outside jit, vmap and grad.")
        by_draw = self._estimate.by_draw
        share = np.zeros(self.shape) if by_draw is None else by_draw.share
        return {"parameters": share[()], "noise": (1 - share)[()]}

    def std(self) -> Array:
        """The standard deviation."""
        return root(self.var())[()]

    def quantile(self, u: Any) -> Array:
        """The least return `z` with `cdf(z) >= u`."""
        check_levels("u", u)
        return self._at(gradients.quantile if is_traced(self._stored, u) else QuantileFunction.quantile, u)

    def cdf(self, z: Any) -> Array:
        """The chance that the return is at most `z`."""
        return self._at(gradients.cdf if is_traced(self._stored, z) else QuantileFunction.cdf, z)

    def sf(self, z: Any) -> Array:
        """The chance that the return is above `z`."""
        return 1 - self.cdf(z) if is_traced(self._stored, z) else self._at(QuantileFunction.sf, z)

    def pdf(self, z: Any) -> Array:
        """A smooth estimate of the density at `z`. It leaves out the `atoms`."""
        if is_traced(self._stored, z):
            raise ValueError("pdf runs on the host. Under jit, vmap or grad, use to_numpyro().log_prob.")
        z = np.asarray(z, float)
        laws = [self._estimate.select(index) for index in np.ndindex(self.shape)]
        values = [density.density(one.law, one.draw_count, one.error, z) for one in laws]
        return np.reshape(values, self.shape + z.shape)[()]

    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        """The returns that have a probability of their own, and those probabilities. For one law."""
        if self.shape:
            raise ValueError(f"atoms needs one law, and this is a batch of shape {self.shape}: index it.")
        return density.atoms(self._law, self._estimate.draw_count)

    def cvar(self, alpha: Any, tail: Literal["lower", "upper"] = "lower") -> Array:
        """The mean of the worst share `alpha` of returns: the lowest, or for costs `tail="upper"`."""
        check_tail(alpha, tail)
        return first_order_only(self._at(lambda law, share: tail_mean(law, share, tail), alpha), gradients.REORDERING)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """The mean of `f(G)`. `f` is given an array, and acts on each entry."""
        law = self._law
        if is_traced(law) and may_jump(f, law.low[..., None]):
            law = without_gradient(
                law, SolverError("f may jump, so its gradient would miss a term: use cdf, or smooth f.")
            )
        if is_traced(law) and may_bend(f, law.low[..., None]):
            law = first_order_only(law, "f has a kink")
        return law.expect(f)[()]

    def sample(self, n: int, seed: Any = 0) -> Array:
        """`n` independent draws from each law, on a last axis."""
        shape = (*self.shape, whole_number("n", n, least=0))
        key_data = as_key_data(seed)
        levels: Array
        if is_traced(key_data):
            levels = jax.random.uniform(as_key(key_data), shape)
        else:
            levels = np.random.default_rng(key_data).random(shape)
        return first_order_only(self._law.quantile(levels), gradients.REORDERING)

    def summary(self) -> "pd.DataFrame":
        """Statistics with error bars: three standard errors of sampling, plus the estimated bias.

        The columns are `value` and `error`. A batch has its starts as the first level of the index.
        """
        return display.summary(self._estimate)

    def plot(
        self,
        *,
        kind: Literal["density", "cdf", "tail"] | None = None,
        alpha: float = 0.05,
        tail: Literal["lower", "upper"] = "lower",
        ax: Any = None,
        label: str | None = None,
    ) -> "Figure":
        """The density and the CDF in their error bands, with the quantile and CVaR of the worst share `alpha` marked.

        Args:
            kind: One panel alone. `"tail"` is the chance of exceeding, on a log scale. For the lower tail, give
                `"cdf"` an `ax` with a log scale.
            ax: The axes to draw on, or one for each panel, such as an earlier figure's `axes`. On these, and on a
                tail, there are marks only for another `alpha` or `tail` than the default.
            label: For the legend.
        """
        risk = CVaR(alpha, tail)
        is_marked = (ax is None and kind != "tail") or risk != CVaR(0.05)
        return plots.plot_laws({label: self._estimate}, kind, risk if is_marked else None, ax)

    def to_arviz(self, *, alpha: float = 0.05, tail: Literal["lower", "upper"] = "lower") -> Any:
        """Draws, as the variable `returns` of the group `posterior`, whose `attrs` say what they can show.

        Monte Carlo's paths make four independent chains. Any other law makes one chain, of stratified draws.
        Rewards that are dicts add `parts`. With uncertain parameters, each draw also has their values, and the
        `returns_mean` and the `returns_cvar` of the worst share `alpha` that those values give.
        """
        return export.returns_to_arviz(self._estimate, self.solver, CVaR(alpha, tail))

    def to_numpyro(self) -> Any:
        """A NumPyro distribution. Its `log_prob` is smooth, and finite for every return; an atom becomes a peak."""
        from sdeprob.laws.distribution import ReturnDistribution

        return ReturnDistribution(self._law, self._stored.draw_count)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `sp.load`. If that fails, an older file at `path` stays whole."""
        arrays, header = files.estimate_contents(self._estimate)
        files.write(path, "returns", arrays, self._stored.names, self.solver, self.diagnostics, header)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This is one law, not a batch: it has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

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

    def _at(self, method: Callable[[QuantileFunction, Array], Array], argument: Any) -> Array:
        law = self._law
        argument = namespace(argument).asarray(argument, float)
        return method(law, law.for_each_law(argument)).reshape(self.shape + argument.shape)[()]


def distance(ours: Any, truth: Any) -> Array:
    """`W₁(ours, truth) / E|G - median G|`: the share of `truth`'s spread that `ours` gets wrong.

    A point mass at the median scores 1. Where `truth` has no spread the scale is `|mean|`, and 0/0
    is 0. Each law is a `Returns`, an array of draws on its last axis, a NumPyro distribution, or an
    object with a method `quantile`, `ppf` or `icdf`, such as a SciPy distribution.

    Example:
        >>> float(sp.distance([0.0, 2.0], [1.0, 3.0]))
        1.0
    """
    first = _as_law("ours", ours)
    second = _as_law("truth", truth)
    return first_order_only(relative(wasserstein(first, second), second.scale())[()], gradients.REORDERING)


def _as_law(name: str, law: Any) -> QuantileFunction:
    if isinstance(law, Returns):
        return law._law
    if (found := from_distribution(name, law)) is not None:
        return found
    draws = namespace(law).atleast_1d(namespace(law).asarray(law, float))
    if not is_traced(draws) and not (draws.size and np.isfinite(draws).all()):
        raise ValueError(f"{name} must hold at least one draw, and no NaN or infinity.")
    return from_draws(draws)
