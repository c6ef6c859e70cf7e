"""A filter on a grid, for rows that each hide at most one number, such as a variance (Kitagawa, 1987).

One filter lays each row's nodes where the rows before it point, and so holds for any parameters. With its nodes kept
fixed, the steps of all rows can be found together, which is several times as quick.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob._tracing.batching import over_paths
from sdeprob.inference.families import GAMMA, LOGNORMAL, NORMAL, marginal
from sdeprob.inference.likelihood import Likelihood, Params, Predicted, of_each_row
from sdeprob.inference.series import FIXED, Law, Series
from sdeprob.problem.priors import supplied
from sdeprob.problem.tracing import Point

COUNTS = (24, 32, 40, 48, 64, 96, 144)  # of nodes
# from which the moments of a step are interpolated, if it errs so little
_KNOTS = (3, 6, 12)
_KNOT_ERROR = 2e-3
_WORST_NODE = 0.03  # and by less than this at any node, whose variance could otherwise turn negative
# of the filter that lays its own, and of its search for where to
_OWN_NODES = 64
_SEARCHED = 96
# the chance beyond each end of a row's nodes, and the share of their span added there
_LEFT_OUT = 1e-6
_MARGIN = 0.06
# in standard deviations of a step: the midpoint rule errs by 3e-4, and at worst by 0.03
_SPACING = 1.5
_WIDEST = 2.2
_BLOCK = 2**16  # entries of kernels
_TINY = 1e-290


class Laid(NamedTuple):
    """For each row. A hidden number is held on a scale on which its noise is even: its root, or its log."""

    terms: Array
    ends: Array  # [row, 2]
    deviation: Array  # of a step


class Quadrature(Likelihood):
    series: Series
    ends: Array  # as in `Laid`
    first: Array  # [row, 2]: a wide range for a start that is random
    needed: Array = None  # nodes
    count: int = eqx.field(static=True, default=COUNTS[0])
    knots: int = eqx.field(static=True, default=0)  # or 0, to take a step from every node
    method = "filter on a grid"
    ladder = (1, 2, 4, 8, 16)
    first_steps = 1
    has_loop = False
    is_costly = True

    @classmethod
    def of(cls, series: Series, starts: np.ndarray) -> "Quadrature":
        """`starts` are draws of the state at the start."""
        blank = cls(series, np.zeros((len(series.owners), 2)), None)
        which = series.is_hidden.argmax(0)
        ends = np.asarray(blank._evened(np.array([starts.min(0)[which], starts.max(0)[which]]), blank._kinds)).T
        return dataclasses.replace(blank, first=ends + np.ptp(ends, axis=1, keepdims=True) * [-0.2, 0.2])

    def terms(self, params: Params, steps: int) -> Array:
        return self._filtered(params, steps)[0]

    def unadapted_terms(self, params: Params, steps: int) -> Array:
        return self._laid(params, steps).terms

    def adapted(self, params: Params) -> "Quadrature":
        laid = jax.device_get(_laid(dataclasses.replace(self, count=0, knots=0, needed=None), params, 1))
        if not np.isfinite(laid.ends).all():
            return self
        ends = laid.ends + np.ptp(laid.ends, axis=1, keepdims=True) * [-_MARGIN, _MARGIN]
        # A row's nodes must resolve the step into it, and the step out of it.
        spans = np.ptp(ends, axis=1) * ~np.asarray(self._is_fixed)
        deviations = np.nan_to_num(laid.deviation)
        widths = np.maximum(divide(spans, deviations), divide(spans, np.roll(deviations, -1)))
        widths *= np.asarray(self.series.is_hidden).any(0)
        needed = max(np.quantile(widths, 0.9) / _SPACING, widths.max() / _WIDEST)
        count = next((count for count in COUNTS if count >= needed), COUNTS[-1])
        count = self.count if 0.82 * self.count <= count <= self.count else count  # each is compiled anew
        laid_out = dataclasses.replace(self, ends=ends, count=0, knots=0, needed=np.asarray(needed))
        if np.any(np.asarray(self._kinds)[np.asarray(self.series.is_hidden).any(0)] == 2):
            return dataclasses.replace(laid_out, count=count)  # its variance spans decades, which no polynomial follows
        errors = _interpolation_errors(laid_out, params)
        knots = next((knots for knots, error in zip(_KNOTS, errors, strict=True) if error < _KNOT_ERROR), 0)
        return dataclasses.replace(laid_out, count=count, knots=knots)

    def predicted(self, params: Params, steps: int, key: Array) -> Predicted:
        terms, chances, laws, nodes = self._filtered(params, steps)
        first, second, third = jax.random.split(key, 3)
        laws = laws._replace(log_weights=laws.log_weights + jnp.log(jnp.roll(chances, 1, 0)))
        pooled = laws.map(lambda array: array.swapaxes(-1, -2).reshape(*array.shape[:-3], -1, len(terms)))
        # Spread over its cell, so that a last state has a continuous law.
        ranks = jax.random.categorical(second, jnp.log(chances)) + jax.random.uniform(third, terms.shape)
        drawn = self._nodes(self.series.values, self._rows, self.ends.T, (ranks / self.count)[:, None])[0][..., 0]
        states = jnp.where(self._is_fixed, nodes[..., 0], drawn)
        return Predicted(terms, *self.series.checks(pooled, self.series.deviations(params), first), states.T)

    @property
    def _kinds(self) -> Array:
        """For each row: the family of its hidden number, as 0 for normal, 1 for gamma and 2 for lognormal."""
        kinds = jnp.array([(NORMAL, GAMMA, LOGNORMAL).index(one) for one in self.series.families])
        return kinds[self.series.is_hidden.argmax(0)]

    @property
    def _rows(self) -> tuple[Array, Array]:
        return self.series.is_hidden, self._kinds

    @property
    def _is_fixed(self) -> Array:
        series = self.series
        return series.is_first & (series.is_hidden & (np.array(series.starts) == FIXED)[:, None]).any(0)

    @staticmethod
    def _evened(x: Array, kind: Array) -> Array:
        return jnp.where(kind == 0, x, jnp.where(kind == 1, jnp.sqrt(abs(x)), jnp.log(abs(x) + _TINY)))

    @staticmethod
    def _nodes(values: Array, rows: tuple[Array, Array], ends: Array, shares: Array) -> tuple[Array, Array]:
        """`[component, ..., node]`, and the width that each stands for."""
        is_hidden = rows[0][..., None]
        kind = rows[1][..., None]
        low = jnp.where(kind == 1, jnp.maximum(ends[0][..., None], 0), ends[0][..., None])
        high = ends[1][..., None]
        even = low + (high - low) * shares
        x = jnp.where(kind == 0, even, jnp.where(kind == 1, even**2, jnp.exp(even * (kind == 2))))
        widths = jnp.where(kind == 0, 1, jnp.where(kind == 1, 2 * even, x)) * (high - low) / shares.shape[-1]
        return jnp.where(is_hidden, x, values[..., None]), jnp.where(is_hidden.any(0), widths, 1 / shares.shape[-1])

    def _weighed(self, nodes: Array, values: Array, is_measured: Array, deviations: Array) -> Array:
        """The density of what was measured."""
        if not any(self.series.is_noisy):
            return 1.0
        logs = marginal(NORMAL, nodes, jnp.where(is_measured, deviations**2, 1)[..., None], values[..., None])[1]
        return jnp.exp((logs * is_measured[..., None]).sum(0))

    def _prior(self, start: Array, is_hidden: Array) -> Array:
        has_prior = is_hidden & (np.array(self.series.starts) > FIXED).reshape(-1, *[1] * (is_hidden.ndim - 1))
        return jnp.exp(jnp.where(has_prior[..., None], start[2], 0).sum(0))

    def _filtered(self, params: Params, steps: int) -> tuple[Array, Array, Law, Array]:
        series = self.series
        is_fixed = self._is_fixed[:, None]
        nodes, widths = self._nodes(series.values, self._rows, self.ends.T, _middles(self.count))
        start = series.starting(params, nodes)
        nodes = jnp.where(is_fixed & series.is_hidden[..., None], start[0], nodes)
        weights = jnp.where(is_fixed, 1 / self.count, widths) * jnp.where(
            series.is_first[:, None], self._prior(start, series.is_hidden), 1
        )
        weights *= self._weighed(nodes, series.values, series.is_seen & series.is_hidden, series.deviations(params))
        laws = self._interpolated(params, nodes, self.knots, steps) if self.knots else series.laws(params, nodes, steps)
        totals, chances = _forward(series, laws, nodes, weights)
        return jnp.log(totals), chances, laws, nodes

    def _interpolated(self, params: Params, nodes: Array, knots: int, steps: int) -> Law:
        """The laws from the nodes, as polynomials of the hidden number through Chebyshev's points."""
        places = np.cos(np.pi * (np.arange(knots) + 0.5) / knots)
        low = nodes[..., :1]
        reach = nodes[..., -1:] - nodes[..., :1]
        shares = self._before(_scaled(nodes))
        weights = [math.prod((shares - other) / (own - other) for other in places if other != own) for own in places]
        laws = self.series.laws(params, low + reach * (1 + places) / 2, steps)
        return laws.map(lambda array: sum(array[..., [at]] * weight for at, weight in enumerate(weights)))

    def _before(self, values: Array) -> Array:
        """Of the row from which each step starts."""
        return jnp.where(self.series.is_first[:, None], values, jnp.roll(values, 1, 0))

    def _laid(self, params: Params, steps: int) -> Laid:
        series = self.series
        shared, varied = of_each_row(params, series.varying, series.owners)

        def step(before: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple[Array, Array], Laid]:
            (nodes, chances) = before
            (own, values, is_seen, is_hidden, kind, edges, is_first, is_fixed, first, noise) = row
            given = supplied(series, shared | own)
            laws = over_paths(lambda start: given.law(start, edges, steps), nodes)
            mean, variance = ((is_hidden[:, None, None] * one).sum(0) for one in (laws.moments.mean, _diagonal(laws)))
            centre = self._evened(mean, kind)
            deviation = self._evened(mean + 1e-3 * jnp.sqrt(variance), kind) * 1e3 - centre * 1e3
            matters = chances * jnp.exp(laws.log_weights) > _LEFT_OUT / 100
            wide = jnp.stack(
                [
                    jnp.where(matters, centre - 7 * deviation, jnp.inf).min(),
                    jnp.where(matters, centre + 7 * deviation, -jnp.inf).max(),
                ]
            )
            value = (is_hidden * values).sum()
            reach = 7 * (is_hidden * is_seen * noise).sum()
            near = self._evened(
                jnp.maximum(value + reach * np.array([-1, 1]), jnp.where(kind > 0, 1e-3 * reach, -jnp.inf)), kind
            )
            wide = jnp.where(is_first, first, wide)
            wide = jnp.where((reach > 0) & (is_first | (jnp.diff(near)[0] < jnp.diff(wide)[0])), near, wide)

            def joint(ends: Array, count: int) -> tuple[Array, Array]:
                new, widths = self._nodes(values, (is_hidden, kind), ends, _middles(count))
                start = jax.vmap(lambda x: given.start(Point(0.0, x), jnp.zeros(2, np.uint32)), -1, -1)(new)
                new = jnp.where(is_fixed & is_hidden[:, None], start[0], new)
                moved = chances @ jnp.exp(series.log_density(laws.map(lambda array: array[..., None]), new[:, None]))
                weights = jnp.where(is_fixed, 1 / count, widths) * self._weighed(
                    new, values, is_seen & is_hidden, noise
                )
                return new, jnp.where(is_first, self._prior(start, is_hidden), moved) * weights + _TINY

            passed = joint(wide, _SEARCHED)[1].cumsum()
            ranks = jnp.stack(
                [(passed < _LEFT_OUT * passed[-1]).sum(), (passed < (1 - _LEFT_OUT) * passed[-1]).sum() + 1]
            )
            low = jnp.where(kind == 1, jnp.maximum(wide[0], 0), wide[0])
            ends = low + (wide[1] - low) * ranks / _SEARCHED
            new, found = joint(ends, _OWN_NODES)
            # What is observed may tell much of the hidden number's step, which is then narrower.
            covariance = laws.moments.covariance[:, :, 0, chances.argmax()]
            told = jnp.where(is_hidden, 0, divide((is_hidden @ covariance) ** 2, jnp.diag(covariance))).sum()
            narrowing = jnp.sqrt(jnp.clip(1 - divide(told, is_hidden @ covariance @ is_hidden), 0.05, 1))
            typical = deviation[0] @ chances * narrowing * is_hidden.any() * ~is_first
            return (new, found / found.sum()), Laid(jnp.log(found.sum()), ends, typical)

        columns = (
            series.values,
            series.is_seen,
            *self._rows,
            series.edges,
            series.is_first,
            self._is_fixed,
            self.first.T,
        )
        rows = (varied, *(jnp.moveaxis(one, -1, 0) for one in (*columns, series.deviations(params))))
        nodes = jnp.repeat(series.values[:, :1], _OWN_NODES, 1)
        return jax.lax.scan(step, (nodes, jnp.full(_OWN_NODES, 1 / _OWN_NODES)), rows)[1]


def _forward(series: Series, laws: Law, nodes: Array, weights: Array) -> tuple[Array, Array]:
    """Each row's likelihood, and the chances of its nodes. The kernels of a block of rows stay in the cache."""
    rows, count = weights.shape
    size = min(max(_BLOCK // count**2 // len(laws.log_weights), 1), rows)

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, -rows % size), (0, 0)], "edge")
        return jnp.moveaxis(padded.reshape(*array.shape[:-2], -1, size, array.shape[-1]), -3, 0)

    def step(chances: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        joint = (chances @ row[0]) * row[1] + _TINY
        return joint / joint.sum(), (joint.sum(), joint / joint.sum())

    def block(chances: Array, parts: tuple[Law, Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        laws, nodes, weights, is_first = parts
        logs = series.log_density(laws.map(lambda array: array[..., None]), nodes[:, :, None])
        return jax.lax.scan(step, chances, (jnp.exp(jnp.where(is_first[..., None], 0, logs)), weights))

    blocks = jax.tree.map(in_blocks, (laws, nodes, weights, series.is_first[:, None]))
    totals, chances = jax.lax.scan(block, jnp.full(count, 1 / count), blocks)[1]
    return totals.ravel()[:rows], chances.reshape(-1, count)[:rows]


def _interpolation_errors(likelihood: Quadrature, params: Params) -> list[float]:
    """For each number of knots: the error of a step's mean or deviation, over that deviation."""
    means, variances, scaled, is_skipped = jax.device_get(_moments_at_nodes(likelihood, params))
    values = np.r_[means, variances]
    units = np.r_[np.sqrt(abs(variances)), 2 * variances]
    errors = []
    for knots in _KNOTS:  # a least-squares fit stands for the interpolation, so that steps are compiled once
        basis = np.linalg.qr(np.polynomial.chebyshev.chebvander(scaled, knots - 1))[0]
        missed = values - (basis @ (basis.swapaxes(1, 2) @ values[..., None]))[..., 0]
        missed = np.where(is_skipped[:, None], 0, abs(divide(missed, units)))
        errors.append(np.quantile(missed.mean(-1), 0.99) if missed.max() < _WORST_NODE else np.inf)
    return errors


@eqx.filter_jit
def _moments_at_nodes(likelihood: Quadrature, params: Params) -> tuple[Array, ...]:
    series = likelihood.series
    nodes = likelihood._nodes(series.values, likelihood._rows, likelihood.ends.T, _middles(COUNTS[0]))[0]
    laws = series.laws(params, nodes, 1)
    is_skipped = jnp.roll(likelihood._is_fixed, 1) | series.is_first
    return laws.moments.mean, _diagonal(laws), likelihood._before(_scaled(nodes)), is_skipped


def squarings_for(rate: float, gap: float) -> int:
    """Few, since this filter takes a step from every node. A rate eight times as high would still be followed."""
    return int(np.clip(math.ceil(math.log2(max(8 * rate * gap / 0.3, 1))), 0, 14))


def _scaled(nodes: Array) -> Array:
    """`[row, node]`: the hidden number, from -1 to 1."""
    return 2 * divide((nodes - nodes[..., :1]).sum(0), (nodes[..., -1:] - nodes[..., :1]).sum(0)) - 1


def _diagonal(law: Law) -> Array:
    return jnp.stack([law.moments.covariance[at, at] for at in range(len(law.moments.mean))])


def _middles(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


_laid = eqx.filter_jit(Quadrature._laid)
