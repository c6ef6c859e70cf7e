"""Sketch-DP through transitions on scattered states: `U(x) ← E[B(gain, factor) U(X')]`, regressed on the basis."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from sdeprob.arrays import middle_levels
from sdeprob.grid.mesh import Grading
from sdeprob.grid.transitions import Transitions
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.sketch.diagnostics import Sketch
from sdeprob.sketch.features import Features, Spacer
from sdeprob.sketch.space import SketchSpace
from sdeprob.sketch.sweeps import relative_change
from sdeprob.solvers.bellman.iteration import fixed_point
from sdeprob.solvers.bellman.operators import Transitioning
from sdeprob.solvers.scattered.regression import RegressionBasis
from sdeprob.solvers.solution import ErrorSource

_SETTLED, _LIFETIMES = 2e-5, 0.7
_GAINS, _FACTORS = 2, 4  # at which Bellman matrices are fitted: for each feature; and if the discount varies
_TAIL = 2e-4  # the share of a law that the features need not reach
_STARTS_AT_ONCE, _STEEPEST = 64, 10


class _Backup(NamedTuple):
    """A transition's Bellman matrix is interpolated among `matrices`."""

    ends: np.ndarray  # `[matrix, state, function]`: the mean of the basis where its share of the transitions end
    matrices: np.ndarray
    ended: np.ndarray  # `[state, feature]`
    residual: float

    @classmethod
    def of(cls, transitions: Transitions, basis: RegressionBasis, space: SketchSpace) -> "_Backup":
        (states, paths), is_alive = transitions.gain.shape, transitions.factor > 0
        ended = (
            np.array([space.at(gain[~row]).sum(0) for gain, row in zip(transitions.gain, is_alive, strict=True)])
            / paths
        )
        (gains, by_gain), (factors, by_factor) = (
            _hats(array[is_alive], count)
            for array, count in ((transitions.gain, _GAINS * space.size), (transitions.factor, _FACTORS))
        )
        matrices, residual = space.matrices(np.repeat(gains, len(factors)), np.tile(factors, len(gains)))
        state, values = np.nonzero(is_alive)[0], basis.values(transitions.ends[:, is_alive].T)
        ends = sum(
            sparse.csr_array(
                (
                    (one * other).astype(np.float32),
                    ((gain * len(factors) + factor) * states + state, np.arange(len(state))),
                ),
                (len(matrices) * states, len(state)),
            )
            @ values
            for gain, one in by_gain
            for factor, other in by_factor
        )
        return cls(np.reshape(ends, (len(matrices), states, -1)) / np.float64(paths), matrices, ended, residual)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self.ended + np.tensordot(self.ends, weights @ self.matrices.swapaxes(1, 2), ((0, 2), (0, 1)))


def sketch_through_transitions(
    family: Features, paths: int, steps: int, setting: Transitioning, typical: QuantileFunction
) -> tuple[Callable[[np.ndarray, int], QuantileFunction], dict[ErrorSource, float], Sketch]:
    """As for the flows, but only at the first time. The `typical` laws show how far from its mean a return goes."""
    basis, last = cast(RegressionBasis, setting.basis), len(setting.times) - 2
    simulated = [setting.simulated(basis.points, last, paths, steps)]
    for index in range(last - 1, -1, -1):
        is_new = index == last - 1 or setting.problem.changes_in_time
        simulated.append(setting.simulated(basis.points, index, paths, steps) if is_new else simulated[-1])
    means = _means(simulated, basis, setting.is_stationary)
    space = SketchSpace(family, _spacer(means, typical))

    backup, unsettled = _Backup.of(simulated[0], basis, space), 0.0
    later = embeddings = space.at(means[-1])
    if setting.is_stationary:
        later, unsettled = fixed_point(
            lambda values: backup(basis.fit @ values), later, relative_change, _SETTLED, _LIFETIMES
        )
    for before, transitions in zip([simulated[0], *simulated], simulated, strict=False):
        backup = backup if transitions is before else _Backup.of(transitions, basis, space)
        later = later if setting.is_stationary else embeddings
        embeddings = backup(basis.fit @ later)

    def laws(states: np.ndarray, time: int) -> QuantileFunction:
        blocks = np.array_split(states, -(-len(states) // _STARTS_AT_ONCE))
        own = (_Backup.of(setting.simulated(block, 0, paths, steps), basis, space) for block in blocks)
        return space.imputed(np.nan_to_num(np.concatenate([one(basis.fit @ later) for one in own]), posinf=0, neginf=0))

    matrices = np.tensordot(backup.ends[..., 0].T, backup.matrices, 1)
    sketch = Sketch(space.features, basis.points, embeddings, matrices, space.readout, backup.residual)
    return laws, {ErrorSource("sweeps"): 10 * unsettled if unsettled < 1 else np.inf}, sketch


def _spacer(means: np.ndarray, typical: QuantileFunction) -> Spacer:
    """Over all likely returns, and closest where the nodes' means and the typical laws are."""
    quantiles = typical.quantile(typical.for_each_law(np.r_[_TAIL, middle_levels(64), 1 - _TAIL]))
    away = quantiles - typical.mean()[:, None]
    low, high = np.quantile(means, [0.01, 0.99]) + np.array([away.min(), away.max()])
    low, high = min(low, quantiles.min()), max(high, quantiles.max())
    knots = np.linspace(low, high if high > low else low + abs(low) + 1, 33)
    shares = np.sum([np.histogram(one, knots)[0] / one.size for one in (means, quantiles)], 0)
    return partial(Grading.sharing(knots, shares + 1 / len(shares), _STEEPEST).nodes, knots[0], knots[-1])


def _means(simulated: list[Transitions], basis: RegressionBasis, is_stationary: bool) -> np.ndarray:
    """`[time, point]`, roughly, from a few of the paths."""
    means = [np.zeros(len(basis.points))]
    for gain, factor, ends, *_ in (one.block(slice(64)) for one in simulated):
        values = basis.values(ends.reshape(len(ends), -1).T).reshape(*gain.shape, -1)
        onward = (factor[..., None] * values).mean(1) @ basis.fit
        for _ in range(30 if is_stationary else 1):
            means.append(gain.mean(1) + onward @ means[-1])
    return np.array(means[-1 if is_stationary else 1 :])


def _hats(values: np.ndarray, count: int) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """Knots, and the indices and weights that interpolate each value linearly between two of them."""
    if not len(values) or np.ptp(values) <= 1e-9 * abs(values).max():
        return values[:1] if len(values) else np.zeros(1), [(np.zeros(len(values), int), np.ones(len(values)))]
    knots = (np.linspace(values.min(), values.max(), count) + np.quantile(values, np.linspace(0, 1, count))) / 2
    place = np.interp(values, knots, np.arange(count))
    left = np.minimum(place.astype(int), count - 2)
    return knots, [(left, 1 - (place - left)), (left + 1, place - left)]
