"""Where training starts: from the user's own module, or from the best of some constant and linear feedbacks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Adam, Network, TrainingState, train
from sdeprob.control.action_set import ActionSet
from sdeprob.control.actor import new_actor
from sdeprob.control.task import ControlTask
from sdeprob.control.training.features import Features, Scaling
from sdeprob.control.training.network_policy import NetworkPolicy
from sdeprob.control.training.regulators import Feedback, regulators
from sdeprob.control.training.rollouts import Rollouts
from sdeprob.control.training.trainable import Trainable, decision
from sdeprob.errors import SolverError
from sdeprob.problem.actions import Interval
from sdeprob.problem.feedback import View
from sdeprob.problem.policy import interval_ends
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function
from sdeprob.simulation.time_scales import rates_at

_DATE_LIFETIMES = 18  # of the discount, for which the policy knows the dates if there is no horizon
_TRIAL_BIASES = (0.0, -1.5, 1.5, -3.0, 3.0)  # the logits of the constant actions that are tried
_LEAST_CODE = 0.02  # a feedback keeps this share of an interval from its ends, where a logit is infinite
_LARGEST_GAIN = 2.0  # on the network's outputs, for an interval
_LEAST_GAIN = 1e-6
_SPREADS_IN_A_SIZE = 3  # the size of the returns is their mean's plus so many standard deviations
_MEASURED_STATES = 1024  # on which scales are measured, and one policy is fitted to another
_SCALING_SPREAD = 0.3  # of exploration while the inputs are measured, in the action's scale, so that they all vary

_IMITATION_UPDATES = 1500
_IMITATION = Adam(rate=0.05, updates=_IMITATION_UPDATES, warmup=50)
_IMITATED_AT_ONCE = 128  # states


class Start(NamedTuple):
    """A policy to train, and its paths.

    Attributes:
        action_scale: For each component of a continuous action, a change that matters to the return. For listed
            actions it is all ones.
        is_constant: Whether the policy takes the same action in every state.
    """

    trainable: Trainable
    rollouts: Rollouts
    action_scale: Float[np.ndarray, " action"]
    is_constant: bool = False


def from_a_network(task: ControlTask, rng: np.random.Generator) -> Start:
    """Returns the library's network, as the best of the candidates, with its inputs and outputs scaled."""
    blank = _blank_network(task, rng)
    rollouts = Rollouts(task, Function(blank))
    if task.has_listed_actions:
        policy = blank
        action_scale = np.ones(len(blank.action_set.listed))
        spread = action_scale
    else:
        low, high = (np.ravel(end) for end in interval_ends(blank.action_set, task.first_point))
        candidates = [dataclasses.replace(blank, bias=blank.bias + bias) for bias in _TRIAL_BIASES]
        feedbacks = regulators(task, low, high, _discount_rate(task)) + _like_the_given_policy(task)
        candidates += [_following(blank, feedback, low, high) for feedback in feedbacks]
        policy = max(candidates, key=lambda candidate: _score(task, rollouts, Function(candidate)))
        gain = _output_gain(rollouts, policy)
        policy = _with_scales(policy, policy.scaling, gain)
        biases = policy.bias.reshape(-1, len(low))
        action_scale = (high - low) * (expit(biases + gain / 2) - expit(biases - gain / 2)).max(0)
        spread = _SCALING_SPREAD * action_scale

    paths = rollouts.survey(Function(policy), spread)
    if not paths.is_finite.any():
        raise SolverError("Paths became NaN or infinite under every first policy: narrow actions, or add nonnegative=.")
    points = paths.points(paths.visited(_MEASURED_STATES))
    policy = _with_scales(policy, Scaling.of(np.asarray(jax.jit(jax.vmap(policy.features.at))(points))), policy.gain)
    policy = dataclasses.replace(policy, view=_view_of(task, policy.view, points))
    return Start(Trainable.of_network(policy), rollouts, action_scale, not policy.network.weights["straight"].any())


def from_the_module(task: ControlTask, rng: np.random.Generator) -> Start:
    """Returns the user's module. One that is far worse than a linear feedback is first fitted to that."""
    policy = task.model._policy
    rollouts = Rollouts(task, policy)
    paths = rollouts.survey(policy)
    if not isinstance(task.model.actions, Interval):
        points = paths.points(paths.visited(_MEASURED_STATES))
        decisions = _decisions(task, policy, points)
        sizes = np.sqrt(np.mean(decisions**2, 0))
        action_scale = np.ones_like(sizes) if task.has_listed_actions else np.where(sizes > 0, sizes, 1)
        return Start(Trainable.of_module(task, policy, points, action_scale), rollouts, action_scale)

    uncontrolled = dataclasses.replace(task, model=task.model._with_policy(None))
    linear = from_a_network(uncontrolled, rng)
    linear_paths = linear.rollouts.survey(linear.trainable.policy, _SCALING_SPREAD * linear.action_scale)
    own_score = _score(task, rollouts, policy)
    linear_score = _score(task, linear.rollouts, linear.trainable.policy)
    if linear_score - own_score > linear_paths.returns.std() + abs(linear_score) / 2:
        points = linear_paths.points(linear_paths.visited(_MEASURED_STATES))
        student = Trainable.of_module(task, policy, points, linear.action_scale)
        fitted = _imitating(
            task, student, points, _decisions(task, linear.trainable.policy, points), linear.action_scale
        )
        if _score(task, rollouts, fitted) > own_score:
            policy = fitted
            paths = rollouts.survey(policy)
    points = paths.points(paths.visited(_MEASURED_STATES))
    return Start(Trainable.of_module(task, policy, points, linear.action_scale), rollouts, linear.action_scale)


def _score(task: ControlTask, rollouts: Rollouts, policy: Function) -> float:
    """Returns the objective on a survey's paths, with steps that suit the policy. It is `-inf` if any path fails."""
    rollouts.adapt(policy)
    paths = rollouts.survey(policy)
    if not paths.is_finite.all():
        return -np.inf
    return float(task.objective.terms(task.objective.sense * paths.returns).mean())


def _decisions(task: ControlTask, policy: Function, points: Point) -> Float[np.ndarray, "point action"]:
    return np.asarray(jax.jit(jax.vmap(lambda point: decision(task, policy, point)))(points))


def _blank_network(task: ControlTask, rng: np.random.Generator) -> NetworkPolicy:
    """Returns a policy whose logits are all 0. Its inputs are the features' changes from the start."""
    model = task.model
    action_set = ActionSet.of(model)
    # The best action for a CVaR depends on what has been earned so far, and that for the mean does not.
    features = Features(model._layout.periods, has_time=task.timed.is_timed, has_return=not task.objective.is_mean)
    at_start = np.asarray(features.at(task.first_point))
    centre = np.asarray(task.first_point.flat)
    dates = _dates(task)
    outputs = 2 * action_set.choice_size if len(dates) else action_set.choice_size
    return NetworkPolicy(
        view=View(model._layout, centre, np.array([centre - 1, centre + 1]), model.t0),
        action_set=action_set,
        network=new_actor(rng, len(at_start), outputs),
        scaling=Scaling(at_start, np.ones_like(at_start)),
        bias=np.zeros(outputs),
        gain=np.ones(()),
        dates=dates,
        features=features,
        is_mixing=True,
    )


def _discount_rate(task: ControlTask) -> float:
    """Returns the discount rate at the start. A horizon adds the rate whose lifetime is as long."""
    problem = task.timed
    rate = rates_at(problem, task.start[None]).discount
    return rate if problem.horizon is None else rate + 1 / float(problem.horizon - problem.t0)


def _dates(task: ControlTask) -> Float[np.ndarray, " date"]:
    """Returns the problem's dates up to its horizon, or else for as long as the discount lets them matter.

    An action on a date has an effect of another kind than one between dates, so the network has separate outputs for
    these times.
    """
    problem = task.timed
    if not problem.schedules:
        return np.zeros(0)
    end = problem.horizon
    if end is None:
        discount = _discount_rate(task)
        end = problem.t0 + (_DATE_LIFETIMES / discount if discount > 0 else 0)
    timeline = find_timeline(problem, end, task.start[None])
    return timeline.times[timeline.is_date]


def _like_the_given_policy(task: ControlTask) -> list[Feedback]:
    """Returns the linearisation of the model's own policy at the start, if it has one."""
    if task.model._policy is None:
        return []

    def action_at(x: Array) -> Array:
        return decision(task, task.model._policy, task.first_point._replace(x=x))

    feedback = Feedback(*jax.device_get(jax.jit(lambda x: (action_at(x), jax.jacfwd(action_at)(x)))(task.start)))
    return [feedback] if np.isfinite(feedback.slope).all() else []


def _following(blank: NetworkPolicy, feedback: Feedback, low: np.ndarray, high: np.ndarray) -> NetworkPolicy:
    """Returns the blank policy with the action and the slope of a linear feedback at the start, as far as it can."""
    width = np.where(high > low, high - low, 1)
    code = np.clip((feedback.at_start - low) / width, _LEAST_CODE, 1 - _LEAST_CODE)
    by_state = (feedback.slope / (width * code * (1 - code))[:, None]).T
    straight = np.zeros((len(blank.scaling.shift), len(code)))
    straight[: len(by_state)] = by_state
    # A periodic component enters by its sine and its cosine, whose changes together give that of the angle.
    for place, period in enumerate(blank.features.periods):
        cosine_row = len(blank.view.centre) + place
        by_angle = by_state[period.component] * (period.high - period.low) / (2 * np.pi)
        straight[period.component] = by_angle * blank.scaling.shift[cosine_row]
        straight[cosine_row] = -by_angle * blank.scaling.shift[period.component]
    copies = len(blank.bias) // len(code)
    network = Network(blank.network.weights | {"straight": np.tile(straight, copies)})
    return dataclasses.replace(blank, network=network, bias=np.tile(logit(code), copies))


def _with_scales(policy: NetworkPolicy, scaling: Scaling, gain: Any) -> NetworkPolicy:
    """Returns the same linear feedback, written for another scaling of the inputs and another gain."""
    slopes = policy.gain * policy.network.weights["straight"] / policy.scaling.scale[:, None]
    network = Network(policy.network.weights | {"straight": slopes * scaling.scale[:, None] / gain})
    bias = policy.bias + (scaling.shift - policy.scaling.shift) @ slopes
    return dataclasses.replace(policy, network=network, scaling=scaling, bias=bias, gain=np.asarray(gain, float))


def _output_gain(rollouts: Rollouts, policy: NetworkPolicy) -> float:
    """Returns the largest change of the logits that changes the returns by no more than their size.

    An interval may be far wider than the actions that are worth taking, and the network's outputs are of order 1.
    """
    rollouts.adapt(Function(policy))
    with np.errstate(all="ignore"):
        returns = rollouts.survey(Function(policy)).returns
        size = _SPREADS_IN_A_SIZE * returns.std() + abs(returns.mean())
        gain = _LARGEST_GAIN
        while size > 0 and gain > _LEAST_GAIN:
            changed = rollouts.survey(Function(dataclasses.replace(policy, bias=policy.bias + gain))).returns
            if np.abs(changed - returns).mean() <= size:
                break
            # Halving could leave half of the gain that the test allows, and training then falls well short.
            gain /= 2**0.5
    return gain


def _view_of(task: ControlTask, view: View, points: Point) -> View:
    """Returns the view that shows each component over `over`, or else within two scales of where the paths went."""
    states = np.asarray(task.model._layout.wrapped(points.x))
    visited = Scaling.of(states if points.tracked is None else np.c_[states, points.tracked])
    shown = visited.shift + np.outer([-2, 2], visited.scale)
    if task.over is not None:
        shown[:, : len(task.start)] = task.over
    return dataclasses.replace(view, region=shown)


def _imitating(task: ControlTask, student: Trainable, points: Point, targets: Array, scale: Array) -> Function:
    """Returns the student's policy, fitted by least squares to these actions at these points."""

    def gradient(weights: Any, update: Array, _: None) -> tuple[Any, None]:
        rows = jax.random.randint(jax.random.key(update), (_IMITATED_AT_ONCE,), 0, len(targets))
        batch = jax.tree.map(lambda array: jnp.asarray(array)[rows], (points, targets))

        def loss(weights: Any) -> Array:
            actions = jax.vmap(lambda point: decision(task, student.with_weights(weights), point))(batch[0])
            return (((actions - batch[1]) / scale) ** 2).mean()

        return jax.grad(loss)(weights), None

    fit = jax.jit(lambda state: train(gradient, state, None, _IMITATION_UPDATES, _IMITATION)[0].weights)
    return student.with_weights(jax.device_get(fit(TrainingState.new(student.no_change))))
