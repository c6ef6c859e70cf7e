"""The best policy in any dimension: a network, trained on the gradients of simulated paths."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Categorical

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.networks import Adam, Network, TrainingState, train
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.gradients import bias_of_gradients
from sdeprob.control.action_set import ActionSet, problem_under
from sdeprob.control.tables import nearest_date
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

_WIDTH = 32
_PATHS = 128
_ITERATIONS = 400
_STAGES = 8
_RATE = 0.03
_LIFETIMES = 6
_GROWTH = 4.0
_FEWEST_STEPS = 32
_MOST_STEPS = 512
_GAIN = 0.35  # of the first weights, so that the hidden units start nearly linear


class NetworkPolicy(Policy):
    """A network. While it is trained, it mixes listed actions, so that it has a gradient."""

    action_set: ActionSet
    network: Network
    shift: Array  # of the inputs: the state, the time, the return so far and the discount
    scale: Array
    bias: Array  # of the outputs, which are logits
    gain: Array
    dates: Array  # on which a second set of outputs chooses
    inputs: tuple[bool, bool] = eqx.field(static=True)  # whether it reads the time, and the return so far
    is_mixing: bool = eqx.field(static=True)

    def _act(self, point: Point) -> Any:
        features = (_features(point, self.inputs) - self.shift) / self.scale
        network, features = jax.tree.map(lambda leaf: leaf.astype(np.float32), (self.network, features))
        logits = self.bias + self.gain * (network.linear(features) + network(features, jnp.tanh) / 4)
        if len(self.dates):
            logits = jnp.where(nearest_date(self.dates, unsearched(point.t))[1], *jnp.split(logits, 2))
        if not self.action_set.is_listed:
            return self.action_set.action(jax.nn.sigmoid(logits), point)
        return Categorical(logits=logits) if self.is_mixing else self.action_set.action(logits.argmax()[None], point)


def best_network(
    model: Declaration,
    start: np.ndarray,
    over: np.ndarray | None,
    objective: CVaR | None,
    effort: float,
    report: OnProgress,
    key: Array,
) -> tuple[Policy, str | None]:
    """The policy, and any warning about it."""
    action_set = ActionSet.of(model)
    rng = np.random.default_rng(key)
    plain = build_problem(model)
    inputs = (plain.is_timed, objective is not None)
    first = np.asarray(plain.point(plain.t0, start).flat)
    count = len(_features(Point(0.0, first), inputs))
    outputs = len(action_set.actions) if action_set.is_listed else action_set.width
    end = plain.horizon
    if end is None:
        discount = rates_at(plain, start[None]).discount
        end = plain.t0 + (3 * _LIFETIMES / discount if discount > 0 and plain.schedules else 0)
    dates = (timeline := find_timeline(plain, end, start[None])).times[timeline.is_date]
    outputs *= 2 if len(dates) else 1
    network = Network.new(rng, [count, _WIDTH, _WIDTH, outputs], linear=outputs, gain=_GAIN)
    view = View(model._layout, first, np.array([first - 1, first + 1]), model.t0)
    policy = NetworkPolicy(
        view, action_set, network, np.zeros(count), np.ones(count), np.zeros(()), np.ones(()), dates, inputs, True
    )
    if cause := bias_of_gradients(problem_under(model, policy)):
        raise SolverError(
            f"This policy is a network, trained by gradients, and they would miss a term: the model has {cause}. "
            "Smooth the model, reduce it to a grid's two dimensions, or train one of sp.agents on to_gymnasium."
        )
    paths = round(_PATHS * (1 if objective is None else max(0.25 / objective.alpha, 1)))
    iterations = max(round(effort * _ITERATIONS / _STAGES), 1)
    region = np.array([start, start]) if objective or over is None else over
    trainer = _Trainer(model, plain, objective, min(paths, 4096), iterations, start, region, as_key(key))
    policy = trainer.scaled(trainer.centred(policy))

    state = TrainingState.new(network)
    scores = []
    for _ in range(_STAGES):
        state, (stage_scores, returns, _) = trainer.stage(
            policy, state, _RATE / max(count / 4, 1) ** 0.5, iterations, trainer.steps(policy)
        )
        report(1 / _STAGES)
        scores.append(np.median(stage_scores))
        # Sharper mixtures approach the single action that is taken in the end.
        gain = np.asarray(policy.gain * (1.4 if action_set.is_listed else 1))
        policy = dataclasses.replace(policy, network=state.weights, gain=gain)
    if not np.isfinite(stage_scores).all():
        raise SolverError("Paths became NaN or infinite under the trained policy: narrow actions, or give a horizon.")
    warning = None
    if abs(scores[-1] - scores[-3]) > 0.3 * np.std(returns) + 0.02 * abs(scores[-1]):
        warning = f"The objective still moved from {scores[-3]:.4g} to {scores[-1]:.4g} late in training. Raise effort."
    ends = policy.shift[: len(first)] + np.outer([-2, 2], policy.scale[: len(first)])
    view = dataclasses.replace(view, region=ends if over is None else np.c_[over, ends[:, len(start) :]])
    return dataclasses.replace(policy, view=view, is_mixing=False), trainer.timeline().warning or warning


@dataclasses.dataclass
class _Trainer:
    model: Declaration
    plain: FullProblem  # with no policy, so that its timeline stays the same
    objective: CVaR | None
    paths: int
    iterations: int  # in a stage
    start: np.ndarray
    region: np.ndarray  # in which every other path starts
    key: Array
    span: float = 0.0
    least_steps: int = _FEWEST_STEPS

    def steps(self, policy: NetworkPolicy) -> int:
        """Enough for the motion under this policy, in powers of two so that few are compiled."""
        problem = problem_under(self.model, policy)
        rates = rates_at(problem, self.start[None])
        if problem.horizon is None and rates.discount <= 0:
            raise SolverError("Training needs a horizon, or a discount_rate that is positive at x0.")
        self.span = _LIFETIMES / rates.discount if problem.horizon is None else float(problem.horizon - problem.t0)
        wanted = self.span * max(1.5 * rates.drift * (not policy.action_set.is_listed), 1e-9)
        self.least_steps = int(np.clip(2 ** np.ceil(np.log2(wanted)), self.least_steps, _MOST_STEPS))
        return self.least_steps

    def timeline(self) -> Timeline:
        end = self.plain.t0 + self.span if self.plain.horizon is None else self.plain.horizon
        return find_timeline(self.plain, end, self.start[None])

    def stage(self, policy: NetworkPolicy, state: TrainingState, rate: float, iterations: int, steps: int) -> Any:
        """The state after so many more updates; and their scores, with the returns and last inputs of the last one."""
        timeline = self.timeline()
        growth = _GROWTH if self.model.horizon is None else 1.0
        steps = max(steps, round(_FEWEST_STEPS * piece_weights(timeline, growth, _FEWEST_STEPS / 2).sum()))
        grid = TimeGrid.over(timeline, steps, growth)
        starts = (self.start, self.region)
        blank = (np.zeros(self.iterations), np.zeros(self.paths), np.zeros((self.paths, len(policy.shift))))
        adam = Adam(np.asarray(rate), _STAGES * self.iterations, _STAGES * self.iterations / 20, memory=0.95, clip=1.0)
        until = state.updates + iterations
        return _trained(
            self.model, policy, state, blank, until, adam, grid, starts, self.key, self.objective, int(grid.pairs)
        )

    def tried(self, policy: NetworkPolicy) -> tuple[np.ndarray, np.ndarray]:
        """The returns and the last inputs of some fixed paths."""
        return jax.tree.map(
            np.asarray, self.stage(policy, TrainingState.new(policy.network), 0.0, 1, self.least_steps)[1][1:]
        )

    def centred(self, policy: NetworkPolicy) -> NetworkPolicy:
        """An interval may be far wider than the actions worth taking, so constant ones set the outputs' scale."""
        self.steps(policy)
        if policy.action_set.is_listed:
            return policy

        def returns(bias: float) -> np.ndarray:
            return np.nan_to_num(self.tried(dataclasses.replace(policy, bias=np.asarray(bias)))[0], nan=np.inf)

        sense = -1 if self.objective and self.objective.tail == "upper" else 1
        with np.errstate(all="ignore"):
            scores = {
                bias: sense * float(_score(returns(bias), self.objective)) for bias in (0.0, -1.5, 1.5, -3.0, 3.0)
            }
            bias = max(scores, key=lambda bias: scores[bias] if np.isfinite(scores[bias]) else -np.inf)
            base = returns(bias)
            gain = 2.0
            size = 3 * base.std() + abs(base.mean()) or np.finfo(float).max  # a return of 0 sets no scale
            while gain > 1e-6 and not abs(returns(bias + gain) - base).mean() <= size:
                gain /= 2**0.5  # with half the gain that it could have, training falls well short
        return dataclasses.replace(policy, bias=np.asarray(bias), gain=np.asarray(gain))

    def scaled(self, policy: NetworkPolicy) -> NetworkPolicy:
        """With inputs of order 1, as the first policy's paths have them early on."""
        span = self.span
        self.span = self.span / (_LIFETIMES if self.model.horizon is None else 1)
        ends = self.tried(policy)[1]
        self.span = span
        first = np.asarray(_features(self.plain.point(self.model.t0, self.start), policy.inputs))
        if not np.isfinite(ends).all():
            raise SolverError(
                "Paths became NaN or infinite under a constant action: narrow actions, or add nonnegative=."
            )
        shift = (first + np.median(ends, 0)) / 2
        scale = np.hypot(np.median(abs(ends - shift), 0), first - shift)
        return dataclasses.replace(policy, shift=shift, scale=np.where(scale > 0, scale, np.maximum(abs(shift), 1)))


def _features(point: Point, inputs: tuple[bool, bool]) -> Array:
    return jnp.hstack([point.flat, *[point.t] * inputs[0], *[point.accrued, point.discount] * inputs[1]])


def _score(returns: Array, objective: CVaR | None) -> Array:
    if objective is None:
        return returns.mean()
    worst = max(round(objective.alpha * len(returns)), 1)
    ordered = returns[returns.argsort()]
    return (ordered[:worst] if objective.tail == "lower" else ordered[-worst:]).mean()


def _observe(inputs: tuple[bool, bool], problem: FullProblem, state: PathState) -> tuple[Array, Array]:
    return observe(problem, state).value, _features(state.point(problem), inputs)


@eqx.filter_jit
def _trained(
    model: Declaration,
    policy: NetworkPolicy,
    state: TrainingState,
    blank: tuple[Array, Array, Array],
    until: Array,
    adam: Adam,
    grid: TimeGrid,
    starts: tuple[Array, Array],
    key: Array,
    objective: CVaR | None,
    pairs: int,
) -> Any:
    (start, (low, high)) = starts
    paths = np.arange(len(blank[1]), dtype=np.uint32)

    def loss(network: Network, index: Array) -> tuple[Array, Any]:
        start_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        spread = low + (high - low) * jax.random.uniform(start_key, (len(paths), len(start)))
        problem = problem_under(model, dataclasses.replace(policy, network=network))
        x = jnp.where(paths % 2, start[:, None], spread.T)
        simulation = Simulation(problem, grid, NoiseSource(jax.random.key_data(noise_key)), np.array([pairs]))
        saved = simulate_batch(simulation, x, paths, Platen(), partial(_observe, policy.inputs), pairs)
        returns, ends = (array[0] for array in saved)
        sense = -1 if objective and objective.tail == "upper" else 1
        size = jax.lax.stop_gradient(returns.std() + 0.01 * abs(returns.mean()))
        size = jnp.where(size > 0, size, 1)
        return -sense * (_score(returns, objective) + 0.01 * returns.mean()) / size, (returns, ends.T)

    def gradient(network: Network, index: Array, carry: Any) -> tuple[Network, Any]:
        slope, (returns, ends) = jax.grad(loss, has_aux=True)(network, index)
        scores = carry[0].at[index % len(carry[0])].set(_score(returns, objective))
        return jax.tree.map(lambda part: jnp.where(jnp.isnan(part), 0, part), slope), (scores, returns, ends)

    return train(gradient, state, blank, until, adam)
