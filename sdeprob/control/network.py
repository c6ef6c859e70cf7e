"""The best policy in any dimension: a network, trained on the pathwise gradients of simulated returns."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from numpyro.distributions import Categorical

from sdeprob._runtime.arrays import Array, ArrayLike, as_key
from sdeprob._runtime.networks import Adam, Network, TrainingState, train
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.gradients import bias_of_gradients
from sdeprob.control.action_set import ActionSet, problem_under
from sdeprob.control.interpolation import nearest_date
from sdeprob.control.problem import sense_of
from sdeprob.errors import SolverError
from sdeprob.laws.statistics import CVaR
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy, View
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.dependence import unsearched
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.saved import observe

_WIDTH = 32  # the units in each of the two hidden layers
_FIRST_WEIGHTS = 0.35  # the scale of the first weights, so that the hidden units start nearly linear
_NONLINEAR_WEIGHT = 0.25  # the weight of the hidden layers' output, beside that of the linear map

_PATHS = 128  # in each update, for the mean
_TAIL_SHARE = 0.25  # a CVaR gets enough paths for its tail to hold this share of that number
_MOST_PATHS = 4096  # in each update, however small the CVaR's level
_ITERATIONS = 400  # the updates in all, at an effort of 1
_STAGES = 8  # into which they are cut; between stages the time steps adapt, and mixtures of actions sharpen
_SHARPENING = 1.4  # the factor on the logits of listed actions after each stage
_LEARNING_RATE = 0.03  # for up to `_FEW_FEATURES` inputs; with more, it falls as one over their square root
_FEW_FEATURES = 4
_WARM_UP_PARTS = 20  # the learning rate rises over the first of this many equal parts of the updates
_ADAM_MEMORY = 0.95  # the decay of Adam's second moment
_MEAN_WEIGHT = 0.01  # the weight of the mean beside the objective, so that paths outside a CVaR's tail count too
_LEAST_SPREAD = 0.01  # the share of the mean return that is added to its deviation, in case that is 0

_LIFETIMES = 6  # for which paths are simulated, if there is no horizon
_DATE_LIFETIMES = 3 * _LIFETIMES  # for which the policy knows the dates, if there is no horizon
_STEP_GROWTH = 4.0  # how the time steps lengthen, if there is no horizon
_STEPS_PER_TIME_SCALE = 1.5  # the least number of steps in the time scale of the drift
_FEWEST_STEPS = 32
_MOST_STEPS = 512

_TRIAL_BIASES = (0.0, -1.5, 1.5, -3.0, 3.0)  # the logits of the constant actions from which training may start
_LARGEST_GAIN = 2.0  # on the network's outputs, for an interval
_LEAST_GAIN = 1e-6

# A warning is given if the last two stages moved the objective by more than the sum of these.
_LATE_MOVE_BY_SPREAD = 0.3  # a share of the return's standard deviation
_LATE_MOVE_BY_SIZE = 0.02  # a share of the objective


class PolicyInputs(NamedTuple):
    """Says what a network reads besides the state: the time, and the return so far with its discount factor."""

    has_time: bool
    has_return: bool

    def features(self, point: Point) -> Float[jax.Array, " feature"]:
        """Returns the network's inputs at a point, before they are standardised."""
        parts: list[ArrayLike] = [point.flat]
        if self.has_time:
            parts.append(point.t)
        if self.has_return:
            parts += [point.accrued, point.discount]
        return jnp.hstack(parts)


class NetworkPolicy(Policy):
    """A network whose outputs are logits: of the listed actions, or of an interval's code.

    Attributes:
        shift: It is subtracted from the inputs.
        scale: It then divides them.
        bias: It is added to the outputs, after `gain` has multiplied them.
        dates: If there are any, the first half of the outputs chooses on these dates, and the second between them.
        is_mixing: Whether listed actions are mixed by their softmax, which gives training a gradient. Otherwise the
            action with the largest logit is taken.
    """

    action_set: ActionSet
    network: Network
    shift: Float[Array, " feature"]
    scale: Float[Array, " feature"]
    bias: Float[Array, ""]
    gain: Float[Array, ""]
    dates: Float[Array, " date"]
    inputs: PolicyInputs = eqx.field(static=True)
    is_mixing: bool = eqx.field(static=True)

    def _act(self, point: Point) -> Any:
        """Returns the action, or a `Categorical` over the listed actions while they are mixed."""
        logits = self._logits(point)
        if not self.action_set.is_listed:
            return self.action_set.action(jax.nn.sigmoid(logits), point)
        if self.is_mixing:
            return Categorical(logits=logits)
        return self.action_set.action(jnp.argmax(logits)[None], point)

    def _logits(self, point: Point) -> Float[Array, " choice"]:
        """Returns the logits at a point. The network itself always runs in float32."""
        features = ((self.inputs.features(point) - self.shift) / self.scale).astype(np.float32)
        network = jax.tree.map(lambda weights: weights.astype(np.float32), self.network)
        outputs = network.linear(features) + network(features, jnp.tanh) * _NONLINEAR_WEIGHT
        logits = self.bias + self.gain * outputs
        if not len(self.dates):
            return logits
        _, is_date = nearest_date(self.dates, unsearched(point.t))
        on_dates, between_dates = jnp.split(logits, 2)
        return jnp.where(is_date, on_dates, between_dates)


class _StageRecord(NamedTuple):
    """What a stage of training saw.

    Attributes:
        scores: The objective on the paths of each update.
        returns: The returns of the last update's paths.
        final_features: The network's inputs at the ends of those paths.
    """

    scores: Float[Array, " update"]
    returns: Float[Array, " path"]
    final_features: Float[Array, "path feature"]


def best_network(
    model: Declaration,
    start: Float[np.ndarray, " d"],
    over: Float[np.ndarray, "2 d"] | None,
    objective: CVaR | None,
    effort: float,
    report: OnProgress,
    key: Array,
) -> tuple[Policy, str | None]:
    """Returns the trained policy, and any warning about it. The arguments are those of `Model.optimize_policy`."""
    action_set = ActionSet.of(model)
    uncontrolled = build_problem(model)
    policy = _untrained_policy(model, action_set, uncontrolled, start, objective, np.random.default_rng(key))
    if cause := bias_of_gradients(problem_under(model, policy)):
        raise SolverError(
            f"This policy is a network, trained by gradients, and they would miss a term: the model has {cause}. "
            "Smooth the model, reduce it to a grid's two dimensions, or train one of sp.agents on to_gymnasium."
        )

    paths = _PATHS
    if objective is not None:
        paths = min(round(_PATHS * max(_TAIL_SHARE / objective.alpha, 1)), _MOST_PATHS)
    iterations = max(round(effort * _ITERATIONS / _STAGES), 1)
    # A CVaR is that of the return from the one start, so only the mean is trained over a region.
    region = over if over is not None and objective is None else np.array([start, start])
    trainer = _PolicyTrainer(model, uncontrolled, objective, paths, iterations, start, region, as_key(key))
    policy = trainer.with_scaled_outputs(policy)
    policy = trainer.with_scaled_inputs(policy)
    policy, warning = trainer.trained(policy, report)

    # A plot shows each component over `over`, or else within two scales of where the paths went.
    dimension = len(policy.view.centre)
    shown = policy.shift[:dimension] + np.outer([-2, 2], policy.scale[:dimension])
    # The state's features begin with the user's components, which `over` covers, and then have any running extremes.
    if over is not None:
        shown = np.c_[over, shown[:, len(start) :]]
    view = dataclasses.replace(policy.view, region=shown)
    policy = dataclasses.replace(policy, view=view, is_mixing=False)
    timeline_warning = trainer.timeline(trainer.span).warning
    return policy, timeline_warning if timeline_warning else warning


def _untrained_policy(
    model: Declaration,
    action_set: ActionSet,
    uncontrolled: FullProblem,
    start: Float[np.ndarray, " d"],
    objective: CVaR | None,
    rng: np.random.Generator,
) -> NetworkPolicy:
    """Returns a policy whose logits are all 0, and whose inputs and outputs are not scaled yet."""
    # The best action for a CVaR depends on what has been earned so far, and that for the mean does not.
    inputs = PolicyInputs(has_time=uncontrolled.is_timed, has_return=objective is not None)
    centre = np.asarray(uncontrolled.point(uncontrolled.t0, start).flat)
    feature_count = len(inputs.features(Point(0.0, centre)))
    dates = _dates(uncontrolled, start)
    output_count = 2 * action_set.choice_size if len(dates) else action_set.choice_size
    network = Network.new(rng, [feature_count, _WIDTH, _WIDTH, output_count], linear=output_count, gain=_FIRST_WEIGHTS)
    return NetworkPolicy(
        view=View(model._layout, centre, np.array([centre - 1, centre + 1]), model.t0),
        action_set=action_set,
        network=network,
        shift=np.zeros(feature_count),
        scale=np.ones(feature_count),
        bias=np.zeros(()),
        gain=np.ones(()),
        dates=dates,
        inputs=inputs,
        is_mixing=True,
    )


def _dates(problem: FullProblem, start: Float[np.ndarray, " d"]) -> Float[np.ndarray, " date"]:
    """Returns the problem's dates up to its horizon, or else for as long as the discount lets them matter.

    An action on a date has an effect of another kind than one between dates, so the network has separate outputs for
    these times.
    """
    end = problem.horizon
    if end is None:
        discount = rates_at(problem, start[None]).discount
        span = _DATE_LIFETIMES / discount if discount > 0 and problem.schedules else 0
        end = problem.t0 + span
    timeline = find_timeline(problem, end, start[None])
    return timeline.times[timeline.is_date]


@dataclasses.dataclass
class _PolicyTrainer:
    """Trains a policy in stages, and adapts the simulation's time steps to it between them.

    Attributes:
        uncontrolled: The problem with no policy, whose timeline stays the same throughout.
        paths: The number of paths in each update.
        iterations: The number of updates in each stage.
        region: The box in which half of the paths start. The other half begin at `start`.
        span: The time for which paths are simulated. `_adapt_steps` sets it.
        steps: The number of time steps, which `_adapt_steps` only ever raises.
    """

    model: Declaration
    uncontrolled: FullProblem
    objective: CVaR | None
    paths: int
    iterations: int
    start: Float[np.ndarray, " d"]
    region: Float[np.ndarray, "2 d"]
    key: jax.Array
    span: float = 0.0
    steps: int = _FEWEST_STEPS

    def __post_init__(self) -> None:
        # The model's functions are traced within this program, and may read a global that changes before the next call
        # of `optimize_policy`. So each trainer compiles a function of its own.
        self._compiled_training = eqx.filter_jit(lambda **arguments: _train_until(**arguments))

    def with_scaled_outputs(self, policy: NetworkPolicy) -> NetworkPolicy:
        """Returns the untrained policy with a bias and a gain that suit an interval of actions.

        An interval may be far wider than the actions that are worth taking. So the bias is that of the best of a few
        constant actions, and the gain is lowered until an output of 1 changes the returns by no more than their size.
        """
        self._adapt_steps(policy)
        if policy.action_set.is_listed:
            return policy

        def returns_at(bias: float) -> np.ndarray:
            """Returns the returns under the constant action of this logit, since the untrained network's output is 0.

            A NaN counts as infinite, which makes the search below lower a gain that leads to one.
            """
            record = self._trial(dataclasses.replace(policy, bias=np.asarray(bias)), self.span)
            return np.nan_to_num(record.returns, nan=np.inf)

        def score_at(bias: float) -> float:
            score = sense_of(self.objective) * float(_score(returns_at(bias), self.objective))
            return score if np.isfinite(score) else -np.inf

        with np.errstate(all="ignore"):
            bias = max(_TRIAL_BIASES, key=score_at)
            returns = returns_at(bias)
            size = 3 * returns.std() + abs(returns.mean())
            if size == 0:  # a return of 0 sets no scale
                size = np.finfo(float).max
            gain = _LARGEST_GAIN
            while gain > _LEAST_GAIN:
                if abs(returns_at(bias + gain) - returns).mean() <= size:
                    break
                # Halving could leave half of the gain that the test allows, and training then falls well short.
                gain /= 2**0.5
        return dataclasses.replace(policy, bias=np.asarray(bias), gain=np.asarray(gain))

    def with_scaled_inputs(self, policy: NetworkPolicy) -> NetworkPolicy:
        """Returns the policy with its inputs standardised to be of order 1 on its own paths.

        Those run to the horizon, or else for one lifetime, since the early part of a path matters most.
        """
        span = self.span / _LIFETIMES if self.model.horizon is None else self.span
        final = self._trial(policy, span).final_features
        first = np.asarray(policy.inputs.features(self.uncontrolled.point(self.model.t0, self.start)))
        if not np.isfinite(final).all():
            raise SolverError(
                "Paths became NaN or infinite under a constant action: narrow actions, or add nonnegative=."
            )
        # Each input is centred halfway between its start and its median end. Its scale combines its scatter at the end
        # with its distance from the start. An input that never moves is scaled by its own size, or by 1.
        shift = (first + np.median(final, 0)) / 2
        scale = np.hypot(np.median(abs(final - shift), 0), first - shift)
        scale = np.where(scale > 0, scale, np.maximum(abs(shift), 1))
        return dataclasses.replace(policy, shift=shift, scale=scale)

    def trained(self, policy: NetworkPolicy, report: OnProgress) -> tuple[NetworkPolicy, str | None]:
        """Returns the policy after all stages of training, and a warning if the objective was still moving."""
        learning_rate = _LEARNING_RATE / max(len(policy.shift) / _FEW_FEATURES, 1) ** 0.5
        state = TrainingState.new(policy.network)
        scores = []
        for _ in range(_STAGES):
            self._adapt_steps(policy)
            state, record = self._run(policy, state, learning_rate, self.iterations, self.span)
            report(1 / _STAGES)
            scores.append(np.median(record.scores))
            gain = policy.gain
            if policy.action_set.is_listed:
                # Sharper mixtures approach the single action that is taken in the end.
                gain = np.asarray(gain * _SHARPENING)
            policy = dataclasses.replace(policy, network=state.weights, gain=gain)

        if not np.isfinite(record.scores).all():
            raise SolverError(
                "Paths became NaN or infinite under the trained policy: narrow actions, or give a horizon."
            )
        # Each score is a stage's median over its noisy updates. This compares the last with that of two stages before.
        earlier = scores[-3]
        last = scores[-1]
        if abs(last - earlier) > _LATE_MOVE_BY_SPREAD * np.std(record.returns) + _LATE_MOVE_BY_SIZE * abs(last):
            return policy, f"The objective still moved from {earlier:.4g} to {last:.4g} late in training. Raise effort."
        return policy, None

    def timeline(self, span: float) -> Timeline:
        """Returns the timeline up to the horizon, or over this span if there is none."""
        problem = self.uncontrolled
        end = problem.t0 + span if problem.horizon is None else problem.horizon
        return find_timeline(problem, end, self.start[None])

    def _adapt_steps(self, policy: NetworkPolicy) -> None:
        """Sets the span, and raises the number of steps until they resolve the drift under this policy.

        The number is a power of two, so that few programs are compiled.
        """
        problem = problem_under(self.model, policy)
        rates = rates_at(problem, self.start[None])
        if problem.horizon is None and rates.discount <= 0:
            raise SolverError("Training needs a horizon, or a discount_rate that is positive at x0.")
        self.span = _LIFETIMES / rates.discount if problem.horizon is None else float(problem.horizon - problem.t0)
        steps_per_time = 0.0 if policy.action_set.is_listed else _STEPS_PER_TIME_SCALE * rates.drift
        wanted = self.span * max(steps_per_time, 1e-9)  # it stays positive, for the logarithm
        self.steps = int(np.clip(2 ** np.ceil(np.log2(wanted)), self.steps, _MOST_STEPS))

    def _trial(self, policy: NetworkPolicy, span: float) -> _StageRecord:
        """Simulates the policy on some fixed paths. One update at a learning rate of 0 reuses training's program.

        The paths are those of update 0, so all trials have common random numbers.
        """
        _, record = self._run(policy, TrainingState.new(policy.network), 0.0, 1, span)
        return jax.tree.map(np.asarray, record)

    def _run(
        self, policy: NetworkPolicy, state: TrainingState, learning_rate: float, updates: int, span: float
    ) -> tuple[TrainingState, _StageRecord]:
        """Returns the state of training after so many more updates, and their record."""
        timeline = self.timeline(span)
        growth = _STEP_GROWTH if self.model.horizon is None else 1.0
        # Each piece of the timeline needs a pair of steps at least.
        steps_for_pieces = round(_FEWEST_STEPS * piece_weights(timeline, growth, _FEWEST_STEPS / 2).sum())
        grid = TimeGrid.over(timeline, max(self.steps, steps_for_pieces), growth)

        all_updates = _STAGES * self.iterations
        adam = Adam(np.asarray(learning_rate), all_updates, all_updates / _WARM_UP_PARTS, memory=_ADAM_MEMORY, clip=1.0)
        # The record always has the length of a whole stage, so that a trial of one update has the same shapes.
        blank = _StageRecord(np.zeros(self.iterations), np.zeros(self.paths), np.zeros((self.paths, len(policy.shift))))
        return self._compiled_training(
            model=self.model,
            policy=policy,
            state=state,
            blank=blank,
            until=state.updates + updates,
            adam=adam,
            grid=grid,
            start=self.start,
            region=self.region,
            key=self.key,
            objective=self.objective,
            pairs=int(grid.pairs),
        )


def _score(returns: Float[Array, " path"], objective: CVaR | None) -> Float[Array, ""]:
    """Returns the objective on a sample of returns: their mean, or the mean of those in the CVaR's tail."""
    if objective is None:
        return returns.mean()
    count = max(round(objective.alpha * len(returns)), 1)
    ordered = returns[returns.argsort()]
    tail = ordered[:count] if objective.tail == "lower" else ordered[-count:]
    return tail.mean()


def _return_and_features(inputs: PolicyInputs, problem: FullProblem, state: PathState) -> tuple[Array, Array]:
    """Returns what training keeps of a finished path: its return, and the network's inputs at its end."""
    return observe(problem, state).value, inputs.features(state.point(problem))


def _train_until(
    model: Declaration,
    policy: NetworkPolicy,
    state: TrainingState,
    blank: _StageRecord,
    until: Int[Array, ""],
    adam: Adam,
    grid: TimeGrid,
    start: Float[Array, " d"],
    region: Float[Array, "2 d"],
    key: jax.Array,
    objective: CVaR | None,
    pairs: int,
) -> tuple[TrainingState, _StageRecord]:
    """Updates the network until there have been `until` updates in all, each on fresh paths.

    Args:
        blank: A record of zeros, whose shapes give the number of paths and of scores.
        region: The box in which the even paths start. The odd ones begin at `start`.
        pairs: The number of pairs of steps in the grid. It is static, so that paths can be differentiated in reverse.
    """
    low, high = region
    path_numbers = np.arange(len(blank.returns), dtype=np.uint32)

    def simulate(network: Network, update: Array) -> tuple[Float[Array, " path"], Float[Array, "path feature"]]:
        """Returns the returns of one update's paths, and the network's inputs at their ends."""
        start_key, noise_key = jax.random.split(jax.random.fold_in(key, update))
        in_region = low + (high - low) * jax.random.uniform(start_key, (len(path_numbers), len(start)))
        starts = jnp.where(path_numbers % 2, start[:, None], in_region.T)
        problem = problem_under(model, dataclasses.replace(policy, network=network))
        simulation = Simulation(problem, grid, NoiseSource(jax.random.key_data(noise_key)), np.array([pairs]))
        observer = partial(_return_and_features, policy.inputs)
        returns, features = simulate_batch(simulation, starts, path_numbers, Platen(), observer, pairs)
        return returns[0], features[0].T  # there is one save time

    def loss(network: Network, update: Array) -> tuple[Array, tuple[Array, Array]]:
        """Returns the objective as a loss, in units of the returns' spread, and then the results of `simulate`.

        In that unit, Adam's fixed `clip` on the gradient does not depend on the scale of the rewards. The spread is
        held constant in the gradient, or training would also gain by changing it.
        """
        returns, final_features = simulate(network, update)
        spread = jax.lax.stop_gradient(returns.std() + _LEAST_SPREAD * abs(returns.mean()))
        unit = jnp.where(spread > 0, spread, 1)
        score = _score(returns, objective) + _MEAN_WEIGHT * returns.mean()
        return -sense_of(objective) * score / unit, (returns, final_features)

    def gradient(network: Network, update: Array, record: _StageRecord) -> tuple[Network, _StageRecord]:
        """Returns the gradient of the loss, with 0 in place of NaN, and the record with this update in it."""
        slope, (returns, final_features) = jax.grad(loss, has_aux=True)(network, update)
        slope = jax.tree.map(lambda part: jnp.where(jnp.isnan(part), 0, part), slope)
        scores = jnp.asarray(record.scores).at[update % len(record.scores)].set(_score(returns, objective))
        return slope, _StageRecord(scores, returns, final_features)

    return train(gradient, state, blank, until, adam)
