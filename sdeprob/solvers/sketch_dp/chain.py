"""Sketch-DP and Sketch-TD on a finite chain, where `G(x) = R(x) + γ G(X')`.

Both solve `U(x) = E[B_R U(X')]`, in which `B_r` is the Bellman matrix of the reward `r`. If the path ends instead of
moving, the reward is its whole return, and `φ(R)` takes the place of `B_R U(X')`. Sketch-DP takes the expectation
exactly, and Sketch-TD samples it. `chains/estimator.py` runs both. The coefficients of the costs are empirical.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.pde.ranges import Range
from sdeprob.problem.finite import FiniteProblem
from sdeprob.solvers.chains.estimator import USUAL_LIFETIMES, ChainEstimator, ChainSolution, start_states
from sdeprob.solvers.chains.outcomes import (
    FEWEST_OUTCOMES,
    MOST_OUTCOMES,
    RewardOutcomes,
    count_random_rewards,
    lifetime,
    move_table,
    reward_outcomes,
)
from sdeprob.solvers.iteration import fixed_point
from sdeprob.solvers.sketch_dp import features as families
from sdeprob.solvers.sketch_dp.diagnostics import Sketch
from sdeprob.solvers.sketch_dp.features import Features, Sigmoid
from sdeprob.solvers.sketch_dp.space import SketchSpace, feature_size, focused, imputation_seconds, trial_starts
from sdeprob.solvers.sketch_dp.sweeps import Embeddings, SketchBackup, applied, relative_change, zeroed_if_diverged

# A *lifetime* is the mean discounted number of steps of a path.
_SETTLED = 1e-12  # the distance from the fixed point, by `relative_change`, at which sweeps stop
_LIFETIMES_AT_ONCE = 2.0  # of sweeps, between two checks of that distance
_TRIAL_FEATURES = 32  # the sigmoids of the solve that finds where the laws lie

# These set the schedule of Sketch-TD, in lifetimes.
_FEWEST_TD_LIFETIMES = 200  # of its first run
_BURN_IN_LIFETIMES = 100  # before which iterates are not averaged, unless that is over a quarter of the run
_STEADY_LIFETIMES = 10  # for about which the step size stays near 1
_STEP_SIZE_POWER = 0.6  # the step size then falls as the number of samples to minus this power


class SweepsOnAChain(NamedTuple):
    """The `ChainMethod` of `SketchDP`.

    Attributes:
        declared: The sizes that `SketchDP` declares, `nodes` and `steps`. A chain has no use for either.
    """

    task: Task
    family: Features
    declared: Sequence[Size] = ()

    @property
    def sizes(self) -> list[Size]:
        """The number of features, and the declared sizes marked as unused."""
        unused = [size._replace(first=None) for size in self.declared]
        return [*unused, feature_size(self.family, expects_atoms=True)]

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one solve, whose transition matrix is dense."""
        problem = self.task.problem
        states = problem.size
        size = sizes.features + 1
        sweep_seconds = 1e-6 + states * size * (5e-11 * states + 1e-9 * size)
        seconds = _fixed_seconds(self.task, sizes) + USUAL_LIFETIMES * lifetime(problem) * sweep_seconds
        return Cost(seconds, 8 * states * (2 * states + 4 * size**2))

    def prepare(self, span: Range) -> Range:
        """Returns the range, graded towards where the laws lie."""
        return _focused_on_the_laws(self.task, span)

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        """Sweeps until the embeddings settle, and imputes the laws at the starts."""
        problem = self.task.problem
        space = SketchSpace.on(span, self.family, sizes.features)
        rewards = reward_outcomes(problem, _outcome_count(sizes))
        matrices, residual = _mean_matrices(problem, space, rewards)

        # `U = going + ending`, for the paths that go on from a state and for those that end there. The second needs no
        # matrix, and the first solves `going = B P (going + ending)`. It starts from a return of 0.
        ending = rewards.mean_of(space.at(rewards.value)) * problem.ending[:, None]
        going = space.at(np.zeros(problem.size)) * (1 - problem.ending[:, None])
        backup = SketchBackup(matrices, problem.transition.toarray(), problem.transition @ ending)
        several_sweeps = backup.repeated(math.ceil(_LIFETIMES_AT_ONCE * lifetime(problem)))
        going, _ = fixed_point(several_sweeps, going, relative_change, _SETTLED, _LIFETIMES_AT_ONCE)
        return _solution(self.task, space, going + ending, matrices, residual)


def _mean_matrices(
    problem: FiniteProblem, space: SketchSpace, rewards: RewardOutcomes
) -> tuple[Float[np.ndarray, "state feature feature"], float]:
    """Returns each state's Bellman matrix, averaged over its reward if that is random, and the largest residual."""
    matrices, largest_residual = space.matrices(problem.fixed, np.full(problem.size, problem.factor))
    for random_reward in problem.random_rewards:
        for state in random_reward.states:
            is_own = rewards.state == state
            matrices[state], residual = space.expected_matrix(
                rewards.value[is_own], rewards.chance[is_own], problem.factor
            )
            largest_residual = max(largest_residual, residual)
    return matrices, largest_residual


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchTD(BuiltIn):
    """Learns the sketches of a `MarkovChain` from sampled transitions (Wenliang and others, 2024).

    Each sample `(x, r, x')` moves `U(x)` towards `B_r U(x')`. The step size falls, and the later iterates are averaged.
    Each further digit costs a hundredfold, so choose it to study the learning rule, and `SketchDP` for the answer.

    Args:
        features: A family from `sp.sketch`, or a number of sigmoids.
        transitions: The number sampled from each state.
    """

    features: Any = None
    transitions: int | None = size(2**13, order=0.5, factor=0.7)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(lambda _, given: families.checked(given), "features")  # a count becomes a family

    def estimator(self, task: Task) -> Estimator | None:
        """Returns its estimator for a Markov chain, or `None` for an SDE."""
        if not task.is_chain:
            return None
        method = _TemporalDifferences(task, families.checked(self.features), sizes_of(self)["transitions"])
        return ChainEstimator(self, task, method)

    def _describe(self) -> dict[str, Any]:
        """Returns what a file holds of it, with its features as JSON."""
        return families.with_described_features(super()._describe(), self.features)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Makes the solver again from the arguments in a file."""
        return cls(**families.with_restored_features(arguments))


class _TemporalDifferences(NamedTuple):
    """The `ChainMethod` of `SketchTD`. `transitions` is the size that the solver declares."""

    task: Task
    family: Features
    transitions: Size

    @property
    def sizes(self) -> list[Size]:
        """The number of features, and that of the transitions, which starts higher if paths live long."""
        fewest = _FEWEST_TD_LIFETIMES * math.ceil(lifetime(self.task.problem))
        transitions = self.transitions._replace(first=max(self.transitions.first or 0, fewest), least=4)
        return [feature_size(self.family, expects_atoms=True), transitions]

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one solve, which keeps a matrix for each outcome of each reward."""
        problem = self.task.problem
        size = sizes.features + 1
        update_seconds = 3e-6 + problem.size * (2e-7 + 1e-9 * size**2)
        seconds = _fixed_seconds(self.task, sizes) + sizes.transitions * update_seconds
        return Cost(seconds, 32 * _matrix_count(problem, sizes) * size**2)

    def prepare(self, span: Range) -> Range:
        """Returns the range, graded towards where the laws lie."""
        return _focused_on_the_laws(self.task, span)

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        """Learns the embeddings, beginning from a return of 0, and imputes the laws at the starts."""
        problem = self.task.problem
        space = SketchSpace.on(span, self.family, sizes.features)
        rewards = reward_outcomes(problem, _outcome_count(sizes))
        matrices, residual = space.matrices(rewards.value, np.full(len(rewards.value), problem.factor))
        move_thresholds, move_targets = move_table(problem)
        sampler = _TargetSampler(rewards.thresholds(), move_thresholds, move_targets, matrices, space.at(rewards.value))

        # Runs of other lengths get other samples, so that their difference shows the sampling error.
        key = jax.random.fold_in(as_key(self.task.key), sizes.transitions)
        first = space.at(np.zeros(problem.size))
        embeddings = np.asarray(_learned(sampler, first, key, sizes.transitions, lifetime(problem)))
        return _solution(self.task, space, embeddings, rewards.mean_of(matrices), residual)


class _TargetSampler(NamedTuple):
    """The tables from which Sketch-TD draws its targets. Thresholds are as in `sampling_thresholds`.

    Attributes:
        reward_thresholds: Those that draw an outcome of each state's reward.
        move_thresholds: Those that draw a move from each state.
        move_targets: The state that each move leads to, or the number of states if it ends the path.
        matrices: The Bellman matrix `B_r` of each outcome.
        reward_embeddings: The features `φ(r)` of each outcome.
    """

    reward_thresholds: Float[Array, " outcome"]
    move_thresholds: Float[Array, " move"]
    move_targets: Int[Array, " move"]
    matrices: Float[Array, "outcome feature feature"]
    reward_embeddings: Float[Array, "outcome feature"]

    def targets(self, embeddings: Embeddings, key: PRNGKeyArray) -> Embeddings:
        """Draws a reward `r` and a move from each state. Returns `B_r U(x')`, or `φ(r)` where the path ends."""
        count = len(embeddings)
        # Each is a state plus a uniform number, which is what `sampling_thresholds` is searched for.
        for_rewards, for_moves = jnp.arange(count) + jax.random.uniform(key, (2, count))
        outcomes = jnp.searchsorted(self.reward_thresholds, for_rewards, side="right")
        next_states = self.move_targets[jnp.searchsorted(self.move_thresholds, for_moves, side="right")]
        goes_on = next_states < count
        # The minimum only keeps the index of an ended path in range. Its row is replaced below.
        backed_up = applied(self.matrices[outcomes], embeddings[jnp.minimum(next_states, count - 1)])
        return jnp.where(goes_on[:, None], backed_up, self.reward_embeddings[outcomes])


@jit
def _learned(
    sampler: _TargetSampler,
    first: Embeddings,
    key: PRNGKeyArray,
    transitions: Int[jax.Array, ""],
    mean_life: Float[jax.Array, ""],
) -> Embeddings:
    """Returns the mean of the later iterates of `U ← U + α (target - U)`, with so many targets at each state.

    Averaging the iterates (Polyak and Ruppert) removes most of their noise. The burn-in leaves out those that still
    depend on `first`.
    """
    burn_in = jnp.minimum(transitions // 4, _BURN_IN_LIFETIMES * mean_life).astype(int)

    def update(step: jax.Array, before: tuple[Embeddings, Embeddings]) -> tuple[Embeddings, Embeddings]:
        embeddings, average = before
        targets = sampler.targets(embeddings, jax.random.fold_in(key, step))
        step_size = (1 + step / (_STEADY_LIFETIMES * mean_life)) ** -_STEP_SIZE_POWER
        embeddings = embeddings + step_size * (targets - embeddings)
        averaged_iterates = jnp.maximum(step + 1 - burn_in, 1)  # during the burn-in, the latest alone
        return embeddings, average + (embeddings - average) / averaged_iterates

    _, average = jax.lax.fori_loop(0, transitions, update, (first, first))
    return average


def _focused_on_the_laws(task: Task, span: Range) -> Range:
    """Returns the range, graded towards the laws that a few sigmoids find at some of the starts.

    The trial uses sigmoids and exact sweeps whatever the solver is, since it only decides where the anchors go.
    """
    trial = SweepsOnAChain(task._replace(starts=trial_starts(task.starts)), Sigmoid())
    return focused(span, trial.solve(Sizes(features=_TRIAL_FEATURES), span).laws)


def _solution(
    task: Task,
    space: SketchSpace,
    embeddings: Float[np.ndarray, "state feature"],
    matrices: Float[np.ndarray, "state feature feature"],
    residual: float,
) -> ChainSolution:
    """Returns the laws and the means that the embeddings give at the starts, with the diagnostics of all the states."""
    states = np.arange(len(embeddings))[:, None]
    diagnostics = Sketch(space.features, states, embeddings, matrices, space.readout, residual)
    at_starts = zeroed_if_diverged(embeddings[start_states(task)])
    return ChainSolution(space.imputed(at_starts), at_starts @ space.readout, diagnostics)


def _outcome_count(sizes: Sizes) -> int:
    """Returns the number of outcomes that stand for a random reward. Halving the features shows their error too."""
    return int(np.clip(2 * sizes.features + 1, FEWEST_OUTCOMES, MOST_OUTCOMES))


def _matrix_count(problem: FiniteProblem, sizes: Sizes) -> int:
    """Returns the number of Bellman matrices: one for each state, and one for each outcome of a random reward."""
    return problem.size + _outcome_count(sizes) * count_random_rewards(problem)


def _fixed_seconds(task: Task, sizes: Sizes) -> float:
    """Returns the nominal time of all but the sweeps or the samples: fitting the matrices, and imputing the laws."""
    size = sizes.features + 1
    fitting = _matrix_count(task.problem, sizes) * size**2 * (6e-8 + 1e-9 * size)
    return 0.05 + fitting + imputation_seconds(size, len(task.starts))
