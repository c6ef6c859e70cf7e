"""Ridge regression of noisy values on a basis, with the penalty that makes them likeliest, and its logistic form.

The weights get a Gaussian prior, whose width maximises the marginal likelihood (MacKay, 1992). So a value that few
paths show is fitted by little more than a constant, and one that many show by the whole basis.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import expit, log_expit, logit

from sdeprob._runtime.arrays import Array
from sdeprob.solvers.bellman.basis import ScatteredBasis

_CONSTANT_WIDTH = 1e3  # of the prior on a weight, where that of a ridge has 1
_POLYNOMIAL_WIDTH = 2.0
_PENALTIES = np.logspace(-9, 3, 37)  # that are tried, over the sum of the nodes' weights

_MOST_NEWTON_STEPS = 40
_STEPS_THAT_CHOOSE = 12  # the penalty; later ones keep it, so that they settle
_SETTLED = 0.01  # a gain in the log likelihood
_LEAST_VARIANCE = 1e-9  # of an event, in a step of Newton's method
_STEP_SHARES = 0.5 ** np.arange(8)  # of a step, among which the best is taken


class Smoother:
    """The regression on a basis at some nodes, each of which has a weight that is inverse to its noise."""

    def __init__(self, basis: ScatteredBasis, values: Float[Array, "node function"], weights: np.ndarray):
        self._weights = weights
        widths = _prior_widths(basis)
        scaled = np.asarray(values) * widths
        self._eigenvalues, directions = np.linalg.eigh((scaled.T * weights) @ scaled)
        self._eigenvalues = self._eigenvalues.clip(0)
        self._to_weights = widths[:, None] * directions
        self._projection = directions.T @ (scaled.T * weights)

    def penalties(self, targets: Float[np.ndarray, "node n"], *, is_noise_known: bool = False) -> np.ndarray:
        """Returns the likeliest penalty for each column. If the noise is known, its variance is one over the weight."""
        tried = _PENALTIES * self._weights.sum()
        explained = (1 / (self._eigenvalues + tried[:, None])) @ (self._projection @ targets) ** 2
        complexity = np.log1p(self._eigenvalues / tried[:, None]).sum(1, keepdims=True)
        if is_noise_known:
            return tried[(complexity - explained).argmin(0)]
        total = self._weights @ targets**2
        left = np.maximum(total - explained, 1e-12 * total + np.finfo(float).tiny)
        return tried[(np.count_nonzero(self._weights) * np.log(left) + complexity).argmin(0)]

    def fit(self, targets: Float[np.ndarray, "node n"], penalties: np.ndarray) -> Float[np.ndarray, "function n"]:
        return self._to_weights @ ((self._projection @ targets) / (self._eigenvalues[:, None] + penalties))

    def __call__(self, targets: Float[np.ndarray, "node n"]) -> Float[np.ndarray, "function n"]:
        """Returns the weights for each column. A column that is the same at every node is fitted exactly."""
        typical = targets[self._weights.argmax()]
        weights = self.fit(targets - typical, self.penalties(targets - typical))
        weights[0] += typical  # the first function is the constant
        return weights


def logistic_weights(
    basis: ScatteredBasis, values: Float[np.ndarray, "node function"], events: np.ndarray, trials: np.ndarray
) -> Float[np.ndarray, " function"]:
    """Returns the weights of the log odds of an event, from how often it came in so many trials at each node."""
    widths = _prior_widths(basis)
    weights = np.zeros(basis.count)
    weights[0] = logit((events.sum() + 0.5) / (trials.sum() + 1))

    def objective(weights: np.ndarray, penalty: float) -> float:
        odds = values @ weights
        likelihood = events @ log_expit(odds) + (trials - events) @ log_expit(-odds)
        return float(likelihood - penalty * ((weights / widths) ** 2).sum() / 2)

    for step in range(_MOST_NEWTON_STEPS):
        odds = values @ weights
        chances = expit(odds)
        variances = np.maximum(chances * (1 - chances), _LEAST_VARIANCE)
        smoother = Smoother(basis, values, trials * variances)
        targets = (odds + (events / np.maximum(trials, 1) - chances) / variances)[:, None]
        if step < _STEPS_THAT_CHOOSE:
            penalty = smoother.penalties(targets, is_noise_known=True)
        change = smoother.fit(targets, penalty)[:, 0] - weights
        gains = [objective(weights + share * change, penalty[0]) for share in (0, *_STEP_SHARES)]
        weights = weights + np.r_[0, _STEP_SHARES][np.argmax(gains)] * change
        if max(gains) - gains[0] < _SETTLED:
            break
    return weights


def _prior_widths(basis: ScatteredBasis) -> Float[np.ndarray, " function"]:
    widths = np.where(np.arange(basis.count) < len(basis.pilot), _POLYNOMIAL_WIDTH, 1.0)
    widths[0] = _CONSTANT_WIDTH
    return widths
