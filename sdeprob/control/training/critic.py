"""The critic: a network for what a policy expects from each point, fitted to its paths by temporal differences.

For a path with the gain `A` so far and the discount factor `D`, the expected gain is `A + D V`, where `V` is the value.
For a CVaR with the threshold `b`, the expected shortfall `E(b - G)⁺` is `D S`. The function `S` also reads the *need*
`(b - A) / D`, which is the gain still to be made. Both expectations are martingales along the policy's paths.

Towards a costly ending, `V` and `S` grow as fast as its chance does, which is exponentially. So the network also learns
the logit of each ending's discounted chance `P`, and `V` and `S` are mixtures by those chances. The critic's *heads*
are `V`, `S` and each `P`, in that order. For the mean, `S` is 0.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.networks import Adam, Network, TrainingState, train
from sdeprob.control.actor import Objective
from sdeprob.control.training.features import Features, Scaling
from sdeprob.control.training.rollouts import Paths
from sdeprob.problem.tracing import Point

_WIDTH = 64  # the units in each of the two hidden layers
_OUTPUTS = 5  # of the network beside the logits: for `V` and `S`, with an ending and without, and the spread in `S`
_MOST_SQUARED = 128  # inputs, for which the value also has a quadratic form of its own
_MEASURED_STATES = 2048  # on which the scales are measured
_MOST_PATHS_SHARE = 0.9  # if so many paths meet no absorber, they alone set the scale of the values
_FIRST_LOGIT = -5.0  # of each ending's chance, in an untrained critic
_RARE = 1e-3  # a chance below which a state's weight in the loss grows no further
_TRACE_SHARE = 1 / 12  # of a path's intervals, over which a target looks ahead on average
_UPDATES = 16  # of the critic, for each batch of paths
_BATCH = 256  # states in one of those
_LEAST_DISCOUNT = 1e-30  # avoids a division by 0


class Critic(eqx.Module):
    """The value and the expected shortfall. They are functions of a point and a *context*.

    The context has what else a path's future depends on: its draws of the parameters, and the piece of the timeline.

    Attributes:
        inputs: It standardises the features and the context.
        values: It standardises the value. Its scale is also the unit of shortfalls and needs.
        payments: The typical gain from each absorber.
        edges: The times at which the pieces of the timeline begin, and that at which the last one ends.
    """

    network: Network
    inputs: Scaling
    values: Scaling
    threshold: Float[Array, ""]
    payments: Float[Array, " absorber"]
    edges: Float[Array, " edge"]
    features: Features = eqx.field(static=True)
    objective: Objective = eqx.field(static=True)

    @classmethod
    def new(
        cls,
        features: Features,
        objective: Objective,
        paths: Paths,
        payments: Array,
        edges: Array,
        rng: np.random.Generator,
    ) -> "Critic":
        """Returns an untrained critic, with the scales of these paths."""
        saves, columns = paths.visited(_MEASURED_STATES)
        points = paths.points((saves, columns))
        params = jax.tree.map(lambda array: array[columns], paths.params)
        inputs = np.asarray(_all_inputs(features, edges, points, params, paths.pieces[saves]))
        gains = objective.sense * paths.returns
        to_go = (gains[columns] - objective.sense * points.accrued) / points.discount
        goes_on = paths.saves.ending[-1, columns] < 0
        values = Scaling.of(np.asarray(to_go[goes_on] if goes_on.mean() > _MOST_PATHS_SHARE else to_go))
        count = inputs.shape[1]
        sizes = [count + (not objective.is_mean), _WIDTH, _WIDTH, _OUTPUTS + len(payments)]
        network = Network.new(rng, sizes, linear=sizes[0] if count <= _MOST_SQUARED else 0)
        threshold = objective.threshold(gains[paths.is_finite])
        return cls(network, Scaling.of(inputs), values, np.asarray(threshold), payments, edges, features, objective)

    def predictions(self, point: Point, params: dict[str, Array], piece: Array) -> Float[Array, " head"]:
        by_ending, log_chances = self.parts(point, params, piece)
        chances = jnp.exp(log_chances)
        return jnp.append(by_ending @ chances, chances[:-1])

    def parts(
        self, point: Point, params: dict[str, Array], piece: Array
    ) -> tuple[Float[Array, "2 ending"], Float[Array, " ending"]]:
        """Returns `V` and `S` given each ending and then given none, and the logarithms of those endings' chances."""
        inputs = self.inputs(_inputs(self.features, self.edges, point, params, piece))
        need = self._need(point)
        if not self.objective.is_mean:
            # A need grows without bound as the discount falls, and far from the value it hardly matters.
            inputs = jnp.append(inputs, jnp.arcsinh(self.values(need)))
        outputs = self.network(inputs)
        log_chances = jax.nn.log_softmax(jnp.append(outputs[_OUTPUTS:] + _FIRST_LOGIT, 0))

        unit = self.values.scale
        quadratic = (self.network.linear(inputs) * inputs).mean() if "straight" in self.network.weights else 0
        going_on = self.values.shift + unit * (outputs[0] + quadratic)
        values = jnp.append(self.payments + unit * outputs[1], going_on)
        shortfalls = jnp.zeros_like(values)
        if not self.objective.is_mean:
            # A softplus has the right limits for a need far below the value, and far above it.
            spread = unit * jax.nn.softplus(outputs[4])
            if_ended = spread * jax.nn.softplus((need - self.payments) / spread) + unit * outputs[2]
            if_going_on = spread * jax.nn.softplus((need - going_on) / spread) + unit * outputs[3]
            shortfalls = jnp.append(if_ended, if_going_on)
        return jnp.stack([values, shortfalls]), log_chances

    def expectations(self, point: Point, predictions: Float[Array, " head"]) -> Float[Array, " head"]:
        """Returns what each head expects of the whole path, from the predictions at a point."""
        so_far = jnp.zeros(len(predictions)).at[0].set(self.objective.sense * point.accrued)
        return so_far + point.discount * predictions

    def outcome(self, total: ArrayLike, discount: ArrayLike = 0.0, ending: ArrayLike = -1) -> Float[Array, " head"]:
        """Returns what `expectations` are for a path that has ended with this return."""
        gain = self.objective.sense * total
        shortfall = 0.0 if self.objective.is_mean else jnp.maximum(self.threshold - gain, 0)
        return jnp.hstack([gain, shortfall, discount * (ending == np.arange(len(self.payments)))])

    def utility(self, expectations: Float[Array, " head"]) -> Array:
        """Returns the objective's expected utility, in the unit of the values."""
        return self.objective.utility(expectations[0], expectations[1]) / self.values.scale

    def _need(self, point: Point) -> Array:
        return (self.threshold - self.objective.sense * point.accrued) / jnp.maximum(point.discount, _LEAST_DISCOUNT)


def _inputs(features: Features, edges: Array, point: Point, params: dict[str, Array], piece: Array) -> Array:
    """Returns the features and the context. The value jumps at a date, which the piece and the time within it allow."""
    parts: list[Array] = [features.at(point), *(jnp.ravel(value) for value in params.values())]
    if len(edges) > 2:
        parts += [piece, point.t - jnp.asarray(edges)[piece]]
    return jnp.hstack(parts)


@eqx.filter_jit
def _all_inputs(features: Features, edges: Array, points: Point, params: dict[str, Array], pieces: Array) -> Array:
    return jax.vmap(lambda *arguments: _inputs(features, edges, *arguments))(points, params, pieces)


def drawn_by_weight(weights: Float[Array, "row path"], count: int, key: jax.Array) -> tuple[Array, Array]:
    """Returns the rows and the paths of so many draws, by systematic sampling."""
    total = jnp.cumsum(weights)
    levels = (jnp.arange(count) + jax.random.uniform(key)) / count
    places = jnp.minimum(jnp.searchsorted(total, total[-1] * levels, side="right"), weights.size - 1)
    return jnp.divmod(places, weights.shape[1])


def fitted(
    critic: Critic, state: TrainingState, paths: Paths, ends_at_horizon: bool, rate: Array, key: jax.Array
) -> tuple[TrainingState, Float[Array, "interval path"]]:
    """Returns the state of the critic's training after some updates on these paths. `state` holds its network.

    It also returns the risk at the start of each interval: the expected size of the change that an ending would make.
    """
    predictions, targets = _targets(
        eqx.tree_at(lambda critic: critic.network, critic, state.weights), paths, ends_at_horizon
    )
    # Late states matter less to the policy, but earlier targets rest on them. The root is a compromise.
    is_usable = jnp.isfinite(targets).all(-1) & paths.is_finite & ~paths.saves.was_kicked[1:]
    weights = jnp.where(is_usable, jnp.sqrt(paths.weights[:-1]), 0)
    saves, columns = drawn_by_weight(weights, _UPDATES * _BATCH, key)
    params = jax.tree.map(lambda array: array[columns], paths.params)
    drawn = (paths.points((saves, columns)), params, paths.pieces[saves], targets[saves, columns])
    # The draws are in order of time, so each batch takes one of every few.
    batches = jax.tree.map(lambda array: array.reshape(_BATCH, _UPDATES, *array.shape[1:]), drawn)

    def gradient(network: Network, update: Array, _: None) -> tuple[Network, None]:
        *arguments, batch_targets = jax.tree.map(lambda array: array[:, update % _UPDATES], batches)

        def loss(network: Network) -> Array:
            trained = eqx.tree_at(lambda critic: critic.network, critic, network)
            by_ending, log_chances = jax.vmap(trained.parts)(*arguments)
            target_chances = jnp.c_[batch_targets[:, 2:], 1 - batch_targets[:, 2:].sum(-1)]
            # The parts are mixed by the targets' own chances, so that the noise of an ending cancels in their errors.
            errors = (by_ending * target_chances[:, None]).sum(-1) - batch_targets[:, :2]
            cross_entropy = -(target_chances * log_chances).sum(-1)
            # A policy is decided where an ending is rare, so those states get more weight than their likelihood has.
            chance = jax.lax.stop_gradient(-jnp.expm1(log_chances[:, -1]))
            return (((errors / critic.values.scale) ** 2).sum(-1) + cross_entropy / jnp.sqrt(chance + _RARE)).mean()

        return jax.tree.map(jnp.nan_to_num, jax.grad(loss)(network)), None

    state, _ = train(gradient, state, None, state.updates + _UPDATES, Adam(rate))
    return state, predictions[..., 2:] @ jnp.abs(critic.payments - critic.values.shift)


def _targets(critic: Critic, paths: Paths, ends_at_horizon: bool) -> tuple[Array, Array]:
    """Returns the predictions and the λ-returns at the start of each interval, with the axes `(interval, path, head)`.

    A temporal difference is the change in an expectation `U` over an interval. Most of it is the noise `∇U · σ ΔW`,
    whose mean is 0 whatever the critic is. Subtracting that leaves little but the critic's own error.
    """
    saves = paths.saves
    discounts = jnp.asarray(saves.point.discount)
    noise_moves = jnp.diff(saves.noise, axis=0, append=saves.noise[-1:])

    def with_slope(point: Point, noise_move: Array, params: dict[str, Array], piece: Array) -> tuple[Array, Any, Array]:
        predictions, slope = jax.jvp(
            lambda x: critic.predictions(point._replace(x=x), params, piece), (point.x,), (noise_move,)
        )
        return predictions, critic.expectations(point, predictions), point.discount * slope

    over_paths = jax.vmap(with_slope, (0, 0, 0, None))
    predictions, expected, noise = jax.vmap(over_paths, (0, 0, None, 0))(
        saves.point, noise_moves, paths.params, paths.pieces
    )
    outcomes = jax.vmap(jax.vmap(critic.outcome))(saves.point.accrued, saves.point.discount, saves.ending)
    is_alive = (saves.ending < 0)[..., None]
    expected = jnp.where(is_alive, expected, outcomes)
    if ends_at_horizon:
        expected = expected.at[-1].set(jax.vmap(critic.outcome)(paths.returns, discounts[-1], saves.ending[-1]))
    differences = jnp.where(is_alive[:-1], jnp.diff(expected, axis=0) - noise[:-1], 0)
    decay = 1 - 1 / max(_TRACE_SHARE * len(differences), 1)

    def earlier(later: jax.Array, interval: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
        difference, is_kicked = interval
        total = jnp.where(is_kicked[:, None], 0, difference + decay * later)  # a kick is no part of the dynamics
        return total, total

    _, sums = jax.lax.scan(earlier, jnp.zeros_like(differences[0]), (differences, saves.was_kicked[1:]), reverse=True)
    return predictions[:-1], predictions[:-1] + sums / jnp.maximum(discounts[:-1, :, None], _LEAST_DISCOUNT)
