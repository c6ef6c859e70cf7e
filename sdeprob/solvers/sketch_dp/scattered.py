"""Sketch-DP on scattered states, through simulated transitions. It takes barriers and jumps in any dimension.

A *transition* is a short path from a state `x`, which has a gain, a discount factor and an end `X'`. The embeddings are
known at some *points*, and are read elsewhere by regression on a *basis* of functions of the state. A sweep is

    U(x) ← E[B(gain, factor) U(X')].

The sketch is of the return less its mean `V(x)`, which changes far more slowly with the state. For that centred return
a transition has the gain `gain + factor V(X') - V(x)`. A rough `V` is enough, since it is added back exactly.

`bellman/transitions/estimator.py` runs it, and chooses the points, the basis and the spans of time.
"""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from sdeprob._runtime.arrays import middle_levels
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.mesh import Grading
from sdeprob.pde.transitions import Transitions
from sdeprob.solvers.bellman.transitions.bases import RegressionBasis
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan, TransitionSetting, TransitionSolution
from sdeprob.solvers.iteration import fixed_point
from sdeprob.solvers.reference import TRANSITION_LIFETIMES
from sdeprob.solvers.sketch_dp.diagnostics import restated
from sdeprob.solvers.sketch_dp.features import Features, Spacer
from sdeprob.solvers.sketch_dp.space import STEEPEST_GRADING, SketchSpace
from sdeprob.solvers.sketch_dp.sweeps import SETTLED, errors_of_stopping, relative_change, zeroed_if_diverged

# Bellman matrices are fitted on a lattice of so many gains and factors. A value that does not vary needs only one.
_GAINS = 96
_FACTORS = 4

_LEAST_COUNT_FOR_PATHS = 16  # fewer features than this still get the paths of so many
_PATHS_FOR_MEANS = 256  # from each point, which are enough for a rough mean
_SWEEPS_FOR_MEANS = 30  # of a stationary problem
_TAIL = 2e-4  # the share of a typical law, on each side, that the features need not reach
_WIDENING = 1.3  # of the typical laws' range, since the laws of other states may be wider
_STARTS_AT_ONCE = 64  # whose transitions are held together
_SHOWN = 16  # the points, and the paths from each, that the diagnostics show


class _Neighbours(NamedTuple):
    """One of the two knots between which each value is interpolated: its index, and its weight."""

    knot: Int[np.ndarray, " value"]
    weight: Float[np.ndarray, " value"]


class _RegressedBackup(NamedTuple):
    """One sweep through the transitions from some states, as a linear map of the embeddings' weights on the basis.

    Fitting a Bellman matrix for each transition would cost too much. So each is interpolated among those of a lattice,
    and the transitions are summed once, before any sweep.

    Attributes:
        matrices: The Bellman matrices of the lattice.
        basis_at_ends: For each of those and each state, the mean over its transitions of the basis where they end,
            times the weight that they give to that matrix.
        ended: For each state, the mean over its transitions of `φ(gain)`, where only those that end the path count.
    """

    matrices: Float[np.ndarray, "matrix feature feature"]
    basis_at_ends: Float[np.ndarray, "matrix state function"]
    ended: Float[np.ndarray, "state feature"]

    @classmethod
    def of(
        cls,
        transitions: Transitions,
        means: Float[np.ndarray, " state"],
        later_mean_weights: Float[np.ndarray, " function"],
        basis: RegressionBasis,
        space: SketchSpace,
    ) -> "_RegressedBackup":
        """Sums some transitions. `means` is `V` where they begin, and the weights give `V` where they end.

        With the basis `ψ` and the weights `W`, the embedding at an end is `U(X') = Wᵀ ψ(X')`. A transition's Bellman
        matrix is `Σₖ aₖ Bₖ`, for its bilinear weights `aₖ` on the lattice. So a sweep is

            U(x) = E[φ(gain - V(x)); the path ends] + Σₖ Bₖ Wᵀ E[aₖ ψ(X'); the path goes on],

        and the two expectations, which do not depend on `W`, are `ended` and `basis_at_ends`.
        """
        states, paths = transitions.gain.shape
        goes_on = transitions.factor > 0
        excess_gains = transitions.gain - means[:, None]
        ended = [space.at(gains[~is_going]).sum(0) for gains, is_going in zip(excess_gains, goes_on, strict=True)]

        # From here on, there is one entry for each transition that goes on.
        origins, _ = np.nonzero(goes_on)
        basis_values = basis.values(transitions.ends[:, goes_on].T)
        factors = transitions.factor[goes_on]
        centred_gains = excess_gains[goes_on] + factors * (basis_values @ later_mean_weights)
        gain_knots, gain_neighbours = _linear_interpolation(centred_gains, _GAINS)
        factor_knots, factor_neighbours = _linear_interpolation(factors, _FACTORS)
        matrices, _ = space.matrices(np.repeat(gain_knots, len(factor_knots)), np.tile(factor_knots, len(gain_knots)))

        # Each transition goes to the corners of its cell in the lattice, with bilinear weights.
        totals = np.zeros((len(matrices) * states, basis_values.shape[1]), basis_values.dtype)
        for by_gain, by_factor in itertools.product(gain_neighbours, factor_neighbours):
            matrix = by_gain.knot * len(factor_knots) + by_factor.knot
            weights = (by_gain.weight * by_factor.weight).astype(np.float32)
            rows = matrix * states + origins
            # This matrix adds each transition's weighted basis values to the row of its `(matrix, state)`.
            summation = sparse.csr_array((weights, (rows, np.arange(len(origins)))), (len(totals), len(origins)))
            totals += summation @ basis_values
        # The sums are in float32, as the basis' values are. The division takes them to float64 for the sweeps.
        basis_at_ends = totals.reshape(len(matrices), states, -1) / np.float64(paths)
        return cls(matrices, basis_at_ends, np.array(ended) / paths)

    def __call__(self, weights: Float[np.ndarray, "function feature"]) -> Float[np.ndarray, "state feature"]:
        """Returns the embeddings where the transitions begin, from the weights of those where they end."""
        # This has the axes `[matrix, function, feature]`, and the next line sums over the first two.
        through_each_matrix = weights @ self.matrices.swapaxes(1, 2)
        embeddings = self.ended + np.tensordot(self.basis_at_ends, through_each_matrix, ((0, 2), (0, 1)))
        embeddings[:, 0] = 1  # the constant feature is the total mass, whose error no discount would shrink
        return embeddings


class _PointSketches(NamedTuple):
    """The embeddings of the centred return at the basis' points.

    Attributes:
        first: Those at the first time.
        later: Those at the end of the first transition.
        unsettled: Their distance from the fixed point, which is 0 after a march in time.
    """

    first: Float[np.ndarray, "point feature"]
    later: Float[np.ndarray, "point feature"]
    unsettled: float


class SketchesOnTransitions(NamedTuple):
    """The `TransitionMethod` of Sketch-DP. Its `plan` asks for 16 paths from each state for each feature."""

    family: Features
    plan: TransitionPlan = TransitionPlan(seconds=0.0, paths=16)

    @property
    def size(self) -> Size:
        """How the number of features is halved and grown. The paths grow with it."""
        return Size("features", self.family._FIRST_COUNT, order=1.5, least=2, factor=0.45, most=self.family._MOST_COUNT)

    def for_a_field(self) -> "SketchesOnTransitions":
        return self

    def solve(self, sizes: Sizes, setting: TransitionSetting, typical: QuantileFunction) -> TransitionSolution:
        """Solves at the basis' points. A law at any other state takes one more backup, through its own transitions.

        The laws are always those at the first time, so `laws_at` ignores its `time`. The `typical` ones show how far
        from its mean a return goes, which places the features.
        """
        basis = setting.basis
        assert isinstance(basis, RegressionBasis)
        family = self.family._resized(sizes.features)
        space = SketchSpace(family, _spacer(typical))
        paths = self.plan.paths * max(sizes.features, _LEAST_COUNT_FOR_PATHS)
        by_span = _transitions_by_span(setting, basis, paths, sizes.steps)
        mean_weights = _mean_weights(by_span, basis, setting.is_stationary)
        at_points = _swept_back(by_span, mean_weights, basis, space, setting.is_stationary)

        # `mean_weights` runs back in time, so its last entry is for the start of the first transition, and the one
        # before it for that transition's end.
        def embeddings_at(states: Float[np.ndarray, "state d"]) -> Float[np.ndarray, "state feature"]:
            transitions = setting.simulated(states, 0, paths, sizes.steps)
            means = basis.values(states) @ mean_weights[-1]
            backup = _RegressedBackup.of(transitions, means, mean_weights[-2], basis, space)
            return backup(basis.fit @ at_points.later)

        def imputed(embeddings: np.ndarray, states: Float[np.ndarray, "state d"]) -> QuantileFunction:
            centred_laws = space.imputed(zeroed_if_diverged(embeddings))
            return centred_laws.shifted(basis.values(states) @ mean_weights[-1])

        def laws_at(states: Float[np.ndarray, "state d"], time: int) -> QuantileFunction:
            blocks = np.array_split(states, math.ceil(len(states) / _STARTS_AT_ONCE))
            return imputed(np.concatenate([embeddings_at(block) for block in blocks]), states)

        shown_states = basis.points[:_SHOWN]
        shown_laws = imputed(at_points.first[:_SHOWN], shown_states)
        shown_paths = by_span[-1].block(slice(_SHOWN))
        diagnostics = restated(family, shown_states, shown_laws, shown_paths.gain[:_SHOWN], shown_paths.factor[:_SHOWN])
        return TransitionSolution(
            laws_at,
            partial(imputed, at_points.first, basis.points),
            errors_of_stopping(at_points.unsettled),
            diagnostics,
        )


def _transitions_by_span(
    setting: TransitionSetting, basis: RegressionBasis, paths: int, steps: int
) -> list[Transitions]:
    """Returns the transitions from the basis' points over each span of time, from the last span back to the first.

    The last span is special, since the horizon ends its paths. The others are all alike unless the model reads the
    time.
    """
    spans = len(setting.times) - 1
    by_span: list[Transitions] = []
    for index in reversed(range(spans)):
        if len(by_span) < 2 or setting.problem.changes_in_time:
            by_span.append(setting.simulated(basis.points, index, paths, steps))
        else:
            by_span.append(by_span[-1])
    return by_span


def _mean_weights(
    by_span: list[Transitions], basis: RegressionBasis, is_stationary: bool
) -> list[Float[np.ndarray, " function"]]:
    """Returns the weights of a rough mean return at each time, from the last back, by `V ← E[gain + factor V(X')]`.

    A stationary problem has one span, at both ends of which the mean is the same.
    """
    weights = [np.zeros(len(basis.fit))]
    for transitions in by_span:
        few = transitions.block(slice(_PATHS_FOR_MEANS))
        # The ends go from `[d, point, path]` to a row each, and the values are `[point, path, function]`.
        ends = few.ends.reshape(len(few.ends), -1).T
        basis_values = basis.values(ends).reshape(*few.gain.shape, -1)
        mean_gain = few.gain.mean(1)
        mean_discounted_basis = (few.factor[..., None] * basis_values).mean(1)
        for _ in range(_SWEEPS_FOR_MEANS if is_stationary else 1):
            weights.append(basis.fit @ (mean_gain + mean_discounted_basis @ weights[-1]))
    return [weights[-1], weights[-1]] if is_stationary else weights


def _swept_back(
    by_span: list[Transitions],
    mean_weights: list[Float[np.ndarray, " function"]],
    basis: RegressionBasis,
    space: SketchSpace,
    is_stationary: bool,
) -> _PointSketches:
    """Sweeps once through each span, from the last back, or if stationary through the one span until that settles."""
    basis_at_points = basis.values(basis.points)

    def sweep(backup: _RegressedBackup, embeddings: np.ndarray) -> np.ndarray:
        return backup(basis.fit @ embeddings)

    # This is a centred return of 0. It is the first iterate if stationary, and otherwise no path reads it.
    embeddings = space.at(np.zeros(len(basis_at_points)))
    unsettled = 0.0
    for transitions, (at_end, at_start) in zip(by_span, itertools.pairwise(mean_weights), strict=True):
        backup = _RegressedBackup.of(transitions, basis_at_points @ at_start, at_end, basis, space)
        later = embeddings
        if is_stationary:
            later, unsettled = fixed_point(
                partial(sweep, backup), later, relative_change, SETTLED, TRANSITION_LIFETIMES
            )
        embeddings = sweep(backup, later)
    return _PointSketches(embeddings, later, unsettled)


def _spacer(typical: QuantileFunction) -> Spacer:
    """Returns the spacing of the anchors for a centred return, over a range somewhat wider than the typical laws'.

    Half of the anchors are evenly spread, and half go where those laws have their mass.
    """
    levels = typical.for_each_law(np.r_[_TAIL, middle_levels(64), 1 - _TAIL])
    centred_quantiles = typical.quantile(levels) - typical.mean()[:, None]
    # The margin keeps the range from being empty where the typical laws are single atoms.
    margin = typical.scale().max() or 1.0
    low = _WIDENING * centred_quantiles.min() - margin
    high = _WIDENING * centred_quantiles.max() + margin

    knots = np.linspace(low, high, 33)
    counts, _ = np.histogram(centred_quantiles, knots)
    shares = counts / centred_quantiles.size + 1 / len(counts)
    return partial(Grading.sharing(knots, shares, STEEPEST_GRADING).nodes, knots[0], knots[-1])


def _linear_interpolation(
    values: Float[np.ndarray, " value"], count: int
) -> tuple[Float[np.ndarray, " knot"], list[_Neighbours]]:
    """Returns so many knots that span the values, and the knot below and the knot above each value.

    The knots lie half way between even spacing and the values' quantiles. If the values do not vary there is one knot,
    which is each value's only neighbour.

    The quantiles put knots where most values are, and the even part keeps the knots distinct and the tails covered.
    """
    if not len(values) or np.ptp(values) <= 1e-9 * abs(values).max():
        knot = values[:1] if len(values) else np.zeros(1)
        return knot, [_Neighbours(np.zeros(len(values), int), np.ones(len(values)))]
    even = np.linspace(values.min(), values.max(), count)
    knots = (even + np.quantile(values, np.linspace(0, 1, count))) / 2
    place = np.interp(values, knots, np.arange(count))
    below = np.minimum(place.astype(int), count - 2)
    share_above = place - below
    return knots, [_Neighbours(below, 1 - share_above), _Neighbours(below + 1, share_above)]
