"""The law of the return as a mixture over how the first transition ends, with each part a function of the state.

A crash with a chance of a few percent makes a far second mode, and its quantiles leap as that chance changes. But the
chance itself is smooth in the state, and so is the law given the crash, and that given none. So these are held apart,
and mixed on reading. The field names and the formulas here are part of the format of a saved field.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob.laws.empirical import score_weights
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.bellman.basis import ScatteredBasis
from sdeprob.solvers.bellman.generator.standardised import EDGES, LEVELS, made_monotone
from sdeprob.solvers.bellman.smoothing import Smoother, logistic_weights

_SCORES = np.linspace(-2.5, 2.5, 17)  # the normal scores at which the law given an ending is held
_TO_LEVELS = score_weights(_SCORES, ndtri(LEVELS))
_ROUNDS = 3  # of fitting its location and then its scale
_SHAPE_STEPS = 4  # down the pinball loss
_MOST_SCALE_STEP = 3.0  # of the logarithm of the scale, that one node may ask for
_SCALE_RANGE = 5.0  # of that logarithm, to either side of its typical value
_MOST_WEIGHT = 100  # of a path from where the law is narrow, over that of a typical one


class EndingLaws(NamedTuple):
    """The chance of each ending within one transition, and the law of the return given it, as weights on a basis.

    Attributes:
        logits: The log odds of each ending, given that none of those before it comes.
        scales: The logarithm of each law's scale, over its `typical_scales`.
        shapes: The quantiles at `_SCORES`, less the location and over the scale.
        ranges: The least and the greatest return that each ending was seen to give.
    """

    logits: Float[Array, "function ending"]
    locations: Float[Array, "function ending"]
    scales: Float[Array, "function ending"]
    typical_scales: Float[Array, " ending"]
    shapes: Float[Array, "ending function score"]
    ranges: Float[Array, "2 ending"]

    @classmethod
    def fitted(
        cls, basis: ScatteredBasis, values: np.ndarray, gains: Float[np.ndarray, "node path"], endings: np.ndarray
    ) -> "EndingLaws":
        """Returns the laws of the endings that some path met. `endings` numbers each path's, or is negative."""
        logits = np.zeros((basis.count, 0))
        laws = []
        trials = np.full(len(values), gains.shape[1])
        for ending in np.unique(endings[endings >= 0]):
            is_met = endings == ending
            logits = np.c_[logits, logistic_weights(basis, values, is_met.sum(1), trials)]
            trials = trials - is_met.sum(1)
            rows = is_met.any(1)
            laws.append(_law_given(basis, values[rows], gains[rows], is_met[rows]))
        shapes = [(basis.count,), (basis.count,), (), (basis.count, len(_SCORES)), (2,)]
        fields = [np.reshape([law[field] for law in laws], (-1, *shape)) for field, shape in enumerate(shapes)]
        return cls(logits, fields[0].T, fields[1].T, fields[2], fields[3], fields[4].T)

    def chances(self, values: Float[Array, "state function"]) -> Float[Array, "state ending+1"]:
        """Returns the chance of each ending, and last that of none."""
        xp = namespace(values)
        given_no_earlier = (1 + xp.tanh(values @ self.logits.astype(values.dtype) / 2)) / 2
        ones = xp.ones((len(values), 1))
        no_earlier = xp.concatenate([ones, xp.cumprod(1 - given_no_earlier, 1)], 1)
        return no_earlier * xp.concatenate([given_no_earlier, ones], 1)

    def means(self, values: Float[np.ndarray, "state function"]) -> Float[np.ndarray, "state ending"]:
        """Returns about the mean return given each ending."""
        return np.clip(values @ self.locations.astype(values.dtype), *self.ranges)

    def quantiles(self, values: Float[Array, "state function"], ending: int) -> Float[Array, "state level"]:
        """Returns the quantiles at `LEVELS`, given this ending."""
        xp = namespace(values)
        scales = self.typical_scales[ending] * xp.exp(
            xp.clip(values @ self.scales[:, ending], -_SCALE_RANGE, _SCALE_RANGE)
        )
        standardised = made_monotone(values @ self.shapes[ending]) @ _TO_LEVELS
        quantiles = (values @ self.locations[:, ending])[:, None] + scales[:, None] * standardised
        return xp.clip(quantiles, *self.ranges[:, ending])


def _law_given(
    basis: ScatteredBasis, values: np.ndarray, gains: Float[np.ndarray, "node path"], is_met: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, np.ndarray, np.ndarray]:
    """Returns one ending's part of each field of `EndingLaws` but the logits, from the paths that met it.

    Most nodes have few of those, so the shape is fitted to them all together, by the pinball loss.
    """
    counts = is_met.sum(1)
    extremes = np.array([gains[is_met].min(), gains[is_met].max()])

    def at_nodes(by_path: np.ndarray) -> np.ndarray:
        return (np.einsum("np,np...->n...", 1.0 * is_met, by_path).T / counts).T

    by_count = Smoother(basis, values, 1.0 * counts)
    log_scales = np.zeros(len(values))
    typical = 0.0
    for _ in range(_ROUNDS):
        precisions = counts * np.minimum(np.exp(-2 * log_scales), _MOST_WEIGHT)
        location = Smoother(basis, values, precisions)(extremes[0] + at_nodes(gains - extremes[0])[:, None])[:, 0]
        deviations = gains - (values @ location)[:, None]
        sizes = at_nodes(np.abs(deviations))
        typical = typical or float(counts @ sizes / counts.sum())
        # This is a step of Fisher's scoring, for a gamma law with a logarithmic link.
        steps = np.minimum(divide(sizes, typical * np.exp(log_scales), 1.0) - 1, _MOST_SCALE_STEP)
        scale = by_count((log_scales + steps)[:, None])[:, 0]
        log_scales = np.clip(values @ scale, -_SCALE_RANGE, _SCALE_RANGE)

    standardised = divide(deviations, typical * np.exp(log_scales)[:, None])
    levels = ndtr(_SCORES)
    pooled = np.quantile(standardised[is_met], levels)
    quantiles = np.tile(pooled, (len(values), 1))
    for _ in range(_SHAPE_STEPS):
        below = at_nodes(standardised[..., None] <= quantiles[:, None])
        shape = by_count(quantiles + (levels - below) * np.gradient(pooled, levels) / 2)
        quantiles = values @ shape
    return location, scale, typical, shape, extremes


class MixtureLaws(NamedTuple):
    """The whole law at any state, as weights on a basis.

    Attributes:
        baseline: About the mean return, given that the first transition does not end the path.
        survivors: The quantiles at `LEVELS` of that return, less the baseline.
    """

    endings: EndingLaws
    baseline: Float[Array, " function"]
    survivors: Float[Array, "few_functions level"]

    def at(self, values: Float[Array, "state any_function"]) -> QuantileFunction:
        """Returns the law at each state, from the values there of a basis that begins with its own functions."""
        values = values[:, : len(self.baseline)]
        offsets = made_monotone(values[:, : len(self.survivors)] @ self.survivors)
        parts = [self.endings.quantiles(values, ending) for ending in range(len(self.endings.shapes))]
        parts.append((values @ self.baseline)[:, None] + offsets)
        return mixed(namespace(values).stack(parts, 1), self.endings.chances(values))


def mixed(quantiles: Float[Array, "law part level"], chances: Float[Array, "law part"]) -> QuantileFunction:
    """Returns the mixtures of parts that are linear between these quantiles at `EDGES`. Atoms and gaps stay."""
    xp = namespace(quantiles, chances)
    count = len(EDGES)
    flat = quantiles.reshape(len(quantiles), -1)
    order = xp.argsort(flat, axis=1, stable=True)
    knots = xp.take_along_axis(flat, order, 1)
    levels = 0 * knots
    for part in range(quantiles.shape[1]):
        passed = xp.cumsum(order // count == part, 1)  # of this part's own knots
        cell = xp.clip(passed - 1, 0, count - 2)
        low, high = (xp.take_along_axis(quantiles[:, part], cell + side, 1) for side in (0, 1))
        share = xp.where(passed == count, 1, xp.clip(divide(knots - low, high - low), 0, 1))
        levels = levels + chances[:, part, None] * (xp.asarray(EDGES)[cell] + share * xp.asarray(np.diff(EDGES))[cell])
    return QuantileFunction(levels / levels[:, -1:], knots[:, :-1], knots[:, 1:])
