"""The importance function `h`: the chance of the event from each state, learned from replicas by temporal differences.

Over one stage, `h(before) = E[L h(after)]`, where `L` is the likelihood ratio of the stage's tilt. For a path that has
ended, `h` is 1 if it has met the event, and otherwise 0. A small network is fitted to `log h`. Each round of training
computes TD(λ) targets from the present network, and then fits the network to them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit, jit_on_one_core
from sdeprob._runtime.networks import Adam, Network, TrainingState, train

_WIDTH = 32  # of each of the two hidden layers
_ROUNDS = 16  # of training, each with new targets
_ROWS = 2**16  # transitions that are drawn for each round; the network is also evaluated on so many at a time
_UPDATES = 120  # of Adam in each round
_BATCH = 512  # transitions in each update
_OPTIMISER = Adam(rate=1e-2, updates=_ROUNDS * _UPDATES, warmup=20, clip=10.0)
_LAMBDA = 0.6  # the share of a target that comes from the path's own descendants
_MOST_INFLUENCE = 100  # of one target on the gradient, over that of a typical one
_LOG_RANGE = 7.0  # how far the log chance is followed below that at the start
_ROWS_FOR_SCALES = 8192  # transitions from which the features' quantiles are estimated
_DECILE_RANGE = 2.5  # the standard deviations between the first and the last decile of a Gaussian, roughly


class StageTransitions(NamedTuple):
    """What each path of one replica did in one stage.

    Attributes:
        parent: The index, in the stage before, of the path that it is a copy of.
        before: Its features at the start of the stage.
        likelihood_ratio: That of its tilt over this stage.
        after: Its features at the end of the stage.
        outcome: Its outcome if it has ended, and NaN if it goes on.
    """

    parent: Int[np.ndarray, " path"]
    before: Float[np.ndarray, "feature path"]
    likelihood_ratio: Float[np.ndarray, " path"]
    after: Float[np.ndarray, "feature path"]
    outcome: Float[np.ndarray, " path"]


class ImportanceFunction(NamedTuple):
    """An estimate of the chance of the event, as a function of a path's features.

    Attributes:
        network: The network, whose inputs are the standardised features.
        centre: What is subtracted from each feature.
        scale: What each is then divided by.
        floor: The least log chance that it gives.
    """

    network: Network
    centre: Float[Array, " feature"]
    scale: Float[Array, " feature"]
    floor: Float[Array, ""] | np.float32

    @classmethod
    def constant(cls, features: int) -> "ImportanceFunction":
        """Returns an untrained function of so many features, which is the same in every state."""
        network = Network.new(np.random.default_rng(0), (features, _WIDTH, _WIDTH, 1))
        return cls(network, np.zeros(features), np.ones(features), np.float32(-1))

    def log_chance(self, features: Float[Array, "... feature"]) -> Float[jax.Array, "..."]:
        """Returns the logarithm of the chance, between `floor` and 0."""
        return jnp.clip(self.unclipped(self.inputs(features)), self.floor, 0)

    def inputs(self, features: Float[Array, "... feature"]) -> Float[Array, "... feature"]:
        """Returns the standardised features. Far ones grow as their root, since a heavy tail's chance falls slowly."""
        scores = ((features - self.centre) / self.scale).astype(np.float32)
        # This is near the score itself up to about 2, and near `√(2 |score|)` in size far beyond that.
        return scores / jnp.sqrt(jnp.sqrt(1 + scores**2 / 4))

    def unclipped(self, inputs: Float[Array, "... feature"]) -> Float[Array, "..."]:
        """Returns the log chance before it is clipped. The network's outputs from -2 to 2 span `floor` to 0."""
        return self.floor / 4 * (2 - self.network(inputs)[..., 0])


def learn_importance(
    replicas: Sequence[Sequence[StageTransitions]], threshold: float, chance: float, leading: int
) -> ImportanceFunction:
    """Returns the importance function of the event that the outcome is above the threshold.

    Args:
        replicas: The stages of each of some replicas, which all have the same number of paths.
        chance: A rough value of the event's chance from the start.
        leading: The number of the leading features.
    """
    rng = np.random.default_rng(0)
    stages = [stage for replica in replicas for stage in replica]
    before = np.concatenate([stage.before.T for stage in stages])
    after = np.concatenate([stage.after.T for stage in stages])
    # The features are padded to blocks of one size, so that the network is compiled once.
    after_in_blocks = np.pad(after, ((0, -len(after) % _ROWS), (0, 0))).reshape(-1, _ROWS, after.shape[-1])
    replica_ends = np.cumsum([len(replica) for replica in replicas])

    centre, scale = _centre_and_scale(before, leading, rng)
    floor = np.float32(np.log(chance) - _LOG_RANGE)
    # A target of 0 has no logarithm, so targets are raised to a little below the floor.
    least_target = np.exp(floor - 1.0)
    importance = ImportanceFunction.constant(before.shape[1])._replace(centre=centre, scale=scale, floor=floor)
    state = TrainingState.new(importance.network)
    for round_number in range(_ROUNDS):
        # The untrained network knows nothing, so the first round's targets come from the paths' outcomes alone.
        is_trained = round_number > 0
        trace = _LAMBDA if is_trained else 1.0
        chances = np.concatenate([_chances(importance, block) for block in after_in_blocks]) * is_trained
        # The padding is dropped, and each replica gets its chances with the axes `(stage, path)`.
        by_replica = np.split(chances[: len(after)].reshape(len(stages), -1), replica_ends[:-1])
        targets = [
            td_targets(replica, its_chances, threshold, trace)
            for replica, its_chances in zip(replicas, by_replica, strict=True)
        ]

        rows = rng.integers(len(before), size=_ROWS)
        drawn_targets = np.concatenate(targets).ravel()[rows]
        log_targets = np.log(np.maximum(drawn_targets, least_target)).astype(np.float32)
        state = _fitted(importance, state, before[rows], log_targets)
        importance = importance._replace(network=state.weights)
    return jax.device_get(importance)


def _centre_and_scale(
    features: Float[np.ndarray, "row feature"], leading: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, " feature"], Float[np.ndarray, " feature"]]:
    """Returns the median of each feature, and a scale from its deciles, or else from its standard deviation."""
    rows = rng.integers(len(features), size=_ROWS_FOR_SCALES)
    low, centre, high = np.quantile(features[rows], [0.1, 0.5, 0.9], axis=0)
    deviation = features.std(0) + 1e-6 * abs(centre) + 1e-300  # which is positive even for a constant
    scale = np.where(high - low > 1e-9 * abs(centre), (high - low) / _DECILE_RANGE, deviation)
    # The components of the state together count as one feature, or many would drown the leading ones.
    first_component = leading + 2  # the time and the discount also come before them
    components = len(scale) - first_component
    scale[first_component:] *= max(components, 1) ** 0.5
    return centre, scale


def td_targets(
    stages: Sequence[StageTransitions], chances: Float[np.ndarray, "stage path"], threshold: float, trace: float
) -> Float[np.ndarray, "stage path"]:
    """Returns the TD(λ) target for the chance at the start of each transition of one replica, where `λ` is `trace`.

    `chances` are the present estimates `h` at the transitions' ends. The target of a path that has been copied is
    `L ((1 - λ) h + λ m)`, where `m` is the mean target of its copies. For one with no copies it is `L h`. For
    one that has ended it is `L` if it met the event, and otherwise 0. `L` is the likelihood ratio of the stage's tilt.

    The copies of a path all start from its state, so each of their targets estimates the same chance, and the weights
    of the resampling do not enter.
    """
    # The stages are taken from the last to the first, since a target needs those of the path's copies.
    targets = np.empty(chances.shape)
    paths = chances.shape[1]
    for index, stage in reversed(list(enumerate(stages))):
        chance_after = chances[index]
        if index + 1 < len(stages):
            parent = stages[index + 1].parent
            copies = np.bincount(parent, minlength=paths)
            total_of_copies = np.bincount(parent, targets[index + 1], paths)
            share = (copies > 0) * trace
            chance_after = (1 - share) * chance_after + share * total_of_copies / np.maximum(copies, 1)
        goes_on = np.isnan(stage.outcome)
        targets[index] = stage.likelihood_ratio * np.where(goes_on, chance_after, stage.outcome > threshold)
    return targets


@jit
def _chances(importance: ImportanceFunction, features: Float[Array, "row feature"]) -> Float[jax.Array, " row"]:
    """Returns the estimated chances. They may lie below the floor, so that the floor does not feed the targets."""
    return jnp.exp(importance.unclipped(importance.inputs(features)).clip(max=0))


@jit_on_one_core
def _fitted(
    importance: ImportanceFunction,
    state: TrainingState,
    features: Float[Array, "row feature"],
    log_targets: Float[Array, " row"],
) -> TrainingState:
    """Returns the state of training after one round of updates, which minimise the gamma deviance.

    For a target `y` and a fitted log chance `f`, that is `y exp(-f) + f`, with the slope `1 - y exp(-f)`. It is least
    at the log of the targets' mean, and it weighs every order of magnitude alike.
    """
    inputs = importance.inputs(features)

    def gradient(network: Network, update: Array, _: None) -> tuple[Network, None]:
        first_row = update * _BATCH % _ROWS
        batch_inputs = jax.lax.dynamic_slice_in_dim(inputs, first_row, _BATCH)
        batch_log_targets = jax.lax.dynamic_slice_in_dim(log_targets, first_row, _BATCH)

        def log_chances(network: Network) -> Array:
            return importance._replace(network=network).unclipped(batch_inputs)

        fitted, pull_back = jax.vjp(log_chances, network)
        target_over_fit = jnp.minimum(jnp.exp(batch_log_targets - fitted), _MOST_INFLUENCE)
        slopes = (1 - target_over_fit) / _BATCH
        (network_gradient,) = pull_back(slopes.astype(fitted.dtype))
        return network_gradient, None

    state, _ = train(gradient, state, None, state.updates + _UPDATES, _OPTIMISER)
    return state
