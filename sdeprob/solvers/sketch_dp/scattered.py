"""Sketch-DP through transitions on scattered states: `U(x) ← E[B(gain, factor) U(X')]`, regressed on the basis.

The sketch is of the return less its mean, which changes far more slowly with the state.
"""

from functools import partial
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from sdeprob._runtime.arrays import middle_levels
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.mesh import Grading
from sdeprob.pde.transitions import Transitions
from sdeprob.solvers.bellman.transitions.bases import RegressionBasis
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan, TransitionSetting, TransitionSolution
from sdeprob.solvers.iteration import fixed_point
from sdeprob.solvers.sketch_dp.diagnostics import restated
from sdeprob.solvers.sketch_dp.features import Features, Spacer
from sdeprob.solvers.sketch_dp.space import SketchSpace
from sdeprob.solvers.sketch_dp.sweeps import relative_change

_SETTLED = 2e-5
_LIFETIMES = 0.7
# at which Bellman matrices are fitted; the second if the discount varies
_GAINS = 96
_FACTORS = 4
_TAIL = 2e-4  # the share of a law that the features need not reach
_WIDER = 1.3
_STEEPEST = 10
_STARTS_AT_ONCE = 64
_PATHS_FOR_MEANS = 256
_SHOWN = 16


class _Backup(NamedTuple):
    """A transition's Bellman matrix is interpolated among `matrices`."""

    ends: np.ndarray  # `[matrix, state, function]`: the mean of the basis where its share of the transitions end
    matrices: np.ndarray
    ended: np.ndarray  # `[state, feature]`

    @classmethod
    def of(
        cls, transitions: Transitions, means: np.ndarray, later: np.ndarray, basis: RegressionBasis, space: SketchSpace
    ) -> "_Backup":
        """`means` are those at the states, and `later` the weights of the mean where the transitions end."""
        (states, paths) = transitions.gain.shape
        is_alive = transitions.factor > 0
        state = np.nonzero(is_alive)[0]
        values = basis.values(transitions.ends[:, is_alive].T)
        surplus = transitions.gain - means[:, None]
        factor = transitions.factor[is_alive]
        ended = np.array([space.at(gain[~row]).sum(0) for gain, row in zip(surplus, is_alive, strict=True)]) / paths
        gains, by_gain = _hats(surplus[is_alive] + factor * (values @ later), _GAINS)
        factors, by_factor = _hats(factor, _FACTORS)
        matrices = space.matrices(np.repeat(gains, len(factors)), np.tile(factors, len(gains)))[0]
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
        return cls(np.reshape(ends, (len(matrices), states, -1)) / np.float64(paths), matrices, ended)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        embeddings = self.ended + np.tensordot(self.ends, weights @ self.matrices.swapaxes(1, 2), ((0, 2), (0, 1)))
        embeddings[:, 0] = 1  # no discount shrinks an error in the total mass
        return embeddings


class SketchesOnTransitions(NamedTuple):
    """The `TransitionMethod` of Sketch-DP."""

    family: Features
    plan: TransitionPlan = TransitionPlan(seconds=0.0, paths=16)

    @property
    def size(self) -> Size:
        return Size("features", self.family._FIRST, 1.5, 2, 0.45, most=self.family._MOST)

    def solve(self, sizes: Sizes, setting: TransitionSetting, typical: QuantileFunction) -> TransitionSolution:
        paths = self.plan.paths * max(sizes.features, 16)
        return _through_transitions(self.family._resized(sizes.features), paths, sizes.steps, setting, typical)


def _through_transitions(
    family: Features, paths: int, steps: int, setting: TransitionSetting, typical: QuantileFunction
) -> TransitionSolution:
    """As for the flows, but only at the first time. The `typical` laws show how far from its mean a return goes."""
    basis = cast(RegressionBasis, setting.basis)
    last = len(setting.times) - 2
    simulated = [setting.simulated(basis.points, last, paths, steps)]
    for index in range(last - 1, -1, -1):
        is_new = index == last - 1 or setting.problem.changes_in_time
        simulated.append(setting.simulated(basis.points, index, paths, steps) if is_new else simulated[-1])
    means = _means(simulated, basis, setting.is_stationary)
    space = SketchSpace(family, _spacer(typical))
    at_points = basis.values(basis.points)
    unsettled = 0.0
    later = embeddings = space.at(np.zeros(len(at_points)))
    for transitions, after, now in zip(simulated, means, means[1:], strict=False):
        backup = _Backup.of(transitions, at_points @ now, after, basis, space)
        later = embeddings
        if setting.is_stationary:
            sweep = partial(lambda backup, values: backup(basis.fit @ values), backup)
            later, unsettled = fixed_point(sweep, later, relative_change, _SETTLED, _LIFETIMES)
        embeddings = backup(basis.fit @ later)

    def imputed(embeddings: np.ndarray, states: np.ndarray) -> QuantileFunction:
        return space.imputed(np.nan_to_num(embeddings, posinf=0, neginf=0)).shifted(basis.values(states) @ means[-1])

    def at(states: np.ndarray) -> np.ndarray:
        transitions = setting.simulated(states, 0, paths, steps)
        return _Backup.of(transitions, basis.values(states) @ means[-1], means[-2], basis, space)(basis.fit @ later)

    def laws(states: np.ndarray, time: int) -> QuantileFunction:
        return imputed(
            np.concatenate(list(map(at, np.array_split(states, -(-len(states) // _STARTS_AT_ONCE))))), states
        )

    shown = np.s_[:_SHOWN]
    (gain, factor, *_) = simulated[-1].block(np.s_[:_SHOWN])
    sketch = restated(
        family, basis.points[shown], imputed(embeddings[shown], basis.points[shown]), gain[shown], factor[shown]
    )
    return TransitionSolution(laws, {ErrorSource("sweeps"): 10 * unsettled if unsettled < 1 else np.inf}, sketch)


def _spacer(typical: QuantileFunction) -> Spacer:
    """Closest where the typical laws have their mass, and wider than they are, since other states' may be."""
    away = typical.quantile(typical.for_each_law(np.r_[_TAIL, middle_levels(64), 1 - _TAIL])) - typical.mean()[:, None]
    reach = _WIDER * np.array([away.min(), away.max()]) + (typical.scale().max() or 1.0) * np.array([-1, 1])
    knots = np.linspace(reach[0], reach[1], 33)
    shares = np.histogram(away, knots)[0] / away.size
    return partial(Grading.sharing(knots, shares + 1 / len(shares), _STEEPEST).nodes, knots[0], knots[-1])


def _means(simulated: list[Transitions], basis: RegressionBasis, is_stationary: bool) -> list[np.ndarray]:
    """The weights of the mean return, roughly, from the last time back. A stationary one is given twice."""
    means = [np.zeros(len(basis.fit))]
    for gain, factor, ends, *_ in (one.block(np.s_[:_PATHS_FOR_MEANS]) for one in simulated):
        values = basis.values(ends.reshape(len(ends), -1).T).reshape(*gain.shape, -1)
        onward = (factor[..., None] * values).mean(1)
        for _ in range(30 if is_stationary else 1):
            means.append(basis.fit @ (gain.mean(1) + onward @ means[-1]))
    return means[-1:] * 2 if is_stationary else means


def _hats(values: np.ndarray, count: int) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """Knots, and the indices and weights that interpolate each value linearly between two of them."""
    if not len(values) or np.ptp(values) <= 1e-9 * abs(values).max():
        return values[:1] if len(values) else np.zeros(1), [(np.zeros(len(values), int), np.ones(len(values)))]
    knots = (np.linspace(values.min(), values.max(), count) + np.quantile(values, np.linspace(0, 1, count))) / 2
    place = np.interp(values, knots, np.arange(count))
    left = np.minimum(place.astype(int), count - 2)
    return knots, [(left, 1 - (place - left)), (left + 1, place - left)]
