"""The finite sum that stands for the expectation over a jump, in the generator form.

Each node takes one of several *sets* of draws, so the regression over the nodes averages what one set gets wrong. A set
is stratified along the jump's main direction. It is then moved, by an affine map, to the exact mean and covariance. So
it is exact for a quadratic, in any dimension.

A set is held as keys, with that map as a matrix that mixes its draws. It therefore serves at every state, and stays
exact for a jump whose size is scaled or shifted by the state.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32
from scipy.special import ndtr

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.backends import at_each_state

FEW_DRAWS = 16  # in a set, for a jump that varies in one or two directions

_SETS = 31  # a prime, so that the nodes from each start, which take turns, meet them all
_DRAWS_PER_DIRECTION = 4  # for a jump that varies in more
_MOST_DRAWS = 256
_POOL_NUMBERS = 2**22  # that are drawn to find the mean and the covariance
_MOST_POOLED = 2**19  # draws
_OUTER_SCORE = 2.6  # the normal score of the outermost edges between strata
_NEGLIGIBLE_VARIANCE = 1e-9  # of a direction, over that of the main one


class Landings(NamedTuple):
    """Where the jumps from each node may land, what each pays, and how often each comes."""

    states: Float[Array, "node draw d"]
    rewards: Float[Array, "node draw"]
    rates: Float[Array, "node draw"]

    def thinned(self) -> "Landings":
        """Returns at most `FEW_DRAWS` of them with the same total rate. A larger set has equal rates, in any order."""
        states, rewards, rates = (array[:, :FEW_DRAWS] for array in self)
        return Landings(states, rewards, rates * (self.rates.shape[1] / rates.shape[1]))


class _Outcome(NamedTuple):
    """This gives the displacement of one kind of jump, followed by its reward. A wall pushes a landing back."""

    kind: int

    def __call__(self, problem: FullProblem, t: Array, x: Array, keys: UInt32[Array, "2 2"]) -> Float[Array, " d+1"]:
        point = problem.floored(Point(t, x))
        displacement, reward = problem.jumps[self.kind].outcome(point, keys[0], keys[1])
        landed = Point(t, x + displacement)
        for reflector in problem.reflectors:
            push = jnp.maximum(reflector.level(landed), 0)
            reward += push * reflector.reward(reflector.level.onto(landed))
            landed = reflector.level.onto(landed, where=push > 0)
        return jnp.append(problem.floored(landed).x - x, reward)


class JumpQuadrature(NamedTuple):
    """The sets of one kind of jump.

    Attributes:
        keys: Those of each draw's size, and of its reward.
        weights: The chance that each draw stands for.
        mixing: The matrix that takes a set's outcomes to those with the exact mean and covariance.
    """

    keys: UInt32[Array, "set draw 2 2"]
    weights: Float[Array, " draw"]
    mixing: Float[Array, "set draw draw"]

    @classmethod
    def of(cls, problem: FullProblem, kind: int, state: Float[np.ndarray, " d"]) -> "JumpQuadrature":
        """Returns the sets, whose moments are matched at this state."""
        jump = problem.jumps[kind]
        if not (jump.size.is_random or jump.reward.is_random):
            return cls(np.zeros((1, 1, 2, 2), np.uint32), np.ones(1), np.ones((1, 1, 1)))
        rng = np.random.default_rng(kind)
        count = int(np.clip(_POOL_NUMBERS // (len(state) + 1), 4 * _MOST_DRAWS, _MOST_POOLED))
        keys = rng.integers(2**32, size=(count, 2, 2), dtype=np.uint32)
        scores = _principal_scores(at_each_state(_Outcome(kind), problem, np.reshape(problem.t0, 1), state[None], keys))

        directions = scores.shape[1]
        if directions <= 2:
            edges = np.r_[0, ndtr(np.linspace(-_OUTER_SCORE, _OUTER_SCORE, FEW_DRAWS - 1)), 1]
        else:
            edges = np.linspace(0, 1, int(np.clip(_DRAWS_PER_DIRECTION * directions, 2 * FEW_DRAWS, _MOST_DRAWS)) + 1)
        weights = np.diff(edges)
        # Over all the sets, each stratum is covered evenly.
        places = rng.permuted(np.tile((np.arange(_SETS)[:, None] + 0.5) / _SETS, len(weights)), axis=0)
        chosen = np.argsort(scores[:, 0])[((edges[:-1] + places * weights) * count).astype(int)]
        if directions > 2:
            chosen = rng.permuted(chosen, axis=1)
        return cls(keys[chosen], weights, np.array([_matching(scores[draws], weights) for draws in chosen]))

    def landings(
        self,
        problem: FullProblem,
        kind: int,
        times: Float[Array, " node"],
        states: Float[Array, "node d"],
        rates: Array,
    ) -> Landings:
        """Returns the landings from these states, at which the jump has these rates."""
        xp = namespace(self, states)
        node_count = len(states)
        set_count, draw_count = self.keys.shape[:2]
        keys = self.keys[np.arange(node_count) % set_count].reshape(-1, 2, 2)
        outcomes = at_each_state(_Outcome(kind), problem, times, states, keys).reshape(node_count, draw_count, -1)
        # The nodes are grouped so that one product applies each set's own matrix.
        grouped = xp.pad(outcomes, ((0, -node_count % set_count), (0, 0), (0, 0)))
        matched = (self.mixing @ grouped.reshape(-1, set_count, *outcomes.shape[1:])).reshape(grouped.shape)[
            :node_count
        ]
        return Landings(states[:, None] + matched[..., :-1], matched[..., -1], rates[:, None] * self.weights)


def most_draws(problem: FullProblem) -> int:
    """Returns a bound on the draws at a node, over all kinds of jump, which serves to forecast a cost."""
    total = 0
    for jump in problem.jumps:
        directions = jump.size.is_random * int(np.prod(jump.size.draw.shape)) + jump.reward.is_random
        total += min(max(_DRAWS_PER_DIRECTION * directions, FEW_DRAWS), _MOST_DRAWS) if directions else 1
    return total


def _principal_scores(outcomes: Float[np.ndarray, "draw n"]) -> Float[np.ndarray, "draw direction"]:
    """Returns the outcomes along the directions in which they vary, with the main one first, each of variance 1."""
    varying = outcomes[:, np.ptp(outcomes, axis=0) > 0]
    if not varying.size or not np.isfinite(varying).all():
        return np.zeros((len(outcomes), 1))
    standardised = (varying - varying.mean(0)) / varying.std(0)
    variances, directions = np.linalg.eigh(standardised.T @ standardised / len(outcomes))
    is_kept = variances > _NEGLIGIBLE_VARIANCE * variances[-1]
    return (standardised @ (directions[:, is_kept] / np.sqrt(variances[is_kept])))[:, ::-1]


def _matching(scores: Float[np.ndarray, "draw direction"], weights: Float[np.ndarray, " draw"]) -> np.ndarray:
    """Returns the matrix that gives these draws the mean 0 and the identity as their covariance.

    Any other outcome of the same draws moves by its regression on the scores.
    """
    centred = scores - weights @ scores
    variances, directions = np.linalg.eigh((centred.T * weights) @ centred)
    is_kept = variances > _NEGLIGIBLE_VARIANCE * max(variances[-1], 1)
    variances, directions = variances[is_kept], directions[:, is_kept]
    matched = centred @ (directions / np.sqrt(variances)) @ directions.T
    regression = (directions / variances) @ directions.T @ (centred.T * weights)
    return np.eye(len(weights)) + (matched - scores) @ regression
