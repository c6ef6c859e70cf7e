"""The rare event, and the features of a path from which its chance is estimated.

The features are, in this order:

1. The share of the steps that are done.
2. The *leading* features, which grow towards the event or may: the return if the path ended now, the reward per unit
   time, and the excess at each absorber.
3. The discount factor.
4. The state and the path's parameters, which have no direction.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.state import ALIVE, PathState
from sdeprob.solvers.monte_carlo.saved import observe

MOST_COMPONENTS = 64  # of the state and the parameters, that become features


class RareEvent(NamedTuple):
    """The event that a path's outcome is above a threshold. The outcome is its return, or the time of some endings.

    Attributes:
        sign: The factor of the return in the outcome: 1 for an upper tail, and -1 for a lower one.
        threshold: The outcome that must be passed.
        endings: For each absorber, and then for the horizon, whether it is part of the event. With `None` the outcome
            is the return.
    """

    sign: Float[Array, ""]
    threshold: Float[Array, ""]
    endings: Bool[Array, " absorber+1"] | None = None

    def outcome(self, problem: FullProblem, value: ArrayLike, ending: Array, elapsed: Array) -> Float[Array, ""]:
        """Returns the outcome of a path with this return, ending and length. An ending that does not count gives -∞."""
        if self.endings is None:
            return self.sign * value
        # A path that no absorber has ended takes the last entry, which is the horizon's.
        index = jnp.where(ending < len(problem.absorbers), ending, ALIVE)
        return jnp.where(jnp.asarray(self.endings)[index], elapsed, -jnp.inf)


def leading_count(problem: FullProblem) -> int:
    """Returns the number of the leading features."""
    return 2 + len(problem.absorbers)


def features_of(
    problem: FullProblem, event: RareEvent, share_done: ArrayLike, state: PathState
) -> Float[jax.Array, " feature"]:
    """Returns the features of one path, as the module lists them. One that is not finite counts as 0."""
    saved = observe(problem, state)
    point = state.point(problem)
    # The return and its rate say nothing of an ending, so they are 0 for such an event.
    payments = event.sign * jnp.stack([saved.value, problem.reward(problem.confined(point))]) * (event.endings is None)
    # If the event is to reach the horizon, it lies away from the absorbers.
    direction = 1.0 if event.endings is None else jnp.where(event.endings[-1], -1.0, 1.0)
    parameters = [jnp.ravel(value) for _, value in sorted(state.origin.params.items())]
    components = jnp.hstack([point.flat, *parameters])[:MOST_COMPONENTS]
    features = jnp.hstack([payments, direction * saved.excess, point.discount, components])
    return jnp.append(share_done, jnp.where(jnp.isfinite(features), features, 0))


def ends_at_once(problem: FullProblem, event: RareEvent, state: PathState) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Returns whether a path that lands in this state is absorbed, and whether it has then met the event.

    The tilt of a jump uses it, since the chance of the event is known for a jump that ends the path. An absorber that
    acts only on dates cannot end the path at once, and is left out. The second result means nothing unless the first
    is true.
    """
    point = problem.floored(state.point(problem))
    ending = jnp.int32(ALIVE)
    value = point.accrued
    # The absorbers are tried from the last to the first, so that the first wins a tie.
    for index, absorber in reversed(list(enumerate(problem.absorbers))):
        if absorber.schedule is None:
            payment = absorber.payment.draw(point, jnp.stack(state.origin.key_data))
            value_if_absorbed = point.accrued + point.discount * payment
            is_beyond = absorber.excess(point) > 0
            ending = jnp.where(is_beyond, np.int32(index), ending)
            value = jnp.where(is_beyond, value_if_absorbed, value)
    return ending >= 0, event.outcome(problem, value, ending, state.elapsed) > event.threshold
