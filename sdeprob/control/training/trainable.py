"""A policy as the weights that Adam moves, and the rest of it.

Adam moves every weight by about the same amount. Here the weights are chosen so that this is a similar change of the
action for any network, whatever the scales of its inputs and layers.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.control.task import ControlTask
from sdeprob.control.training.network_policy import NetworkPolicy
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function

_FEW_FEATURES = 4  # with more inputs, a network's weights move by one over their square root
_ACTION_MOVE = 2.0  # in the action's scale: the most by which a change of 1 in all of an array's entries moves it
_LARGEST_UNIT = 0.5  # of an array's entries, as a share of their size, where they hardly change the action yet
_DIRECTIONS = 32  # principal ones
_LONGEST_DIRECTION = 3.0  # in the arrays' own sizes
_MOST_SLOPES = 2**24  # numbers in the Jacobian from which the units and the directions are found


class Weights(NamedTuple):
    """The change of a policy since training began.

    Attributes:
        entries: That of each array which is trained, in its unit.
        along: A further change along each principal direction.
    """

    entries: list[Array]
    along: Float[Array, " direction"]


class Trainable(eqx.Module):
    """A policy, and how `Weights` change it.

    Attributes:
        units: One for each array that is trained.
        directions: For each of those arrays, its part of the principal directions, on a last axis.
        places: The indices of those arrays among the policy's leaves.
    """

    policy: Function
    units: list[Array]
    directions: list[Array]
    places: tuple[int, ...] = eqx.field(static=True)

    @property
    def no_change(self) -> Weights:
        entries: list[Array] = [np.zeros(part.shape[:-1], np.float32) for part in self.directions]
        return Weights(entries, np.zeros(self.directions[0].shape[-1], np.float32))

    def with_weights(self, weights: Weights) -> Function:
        leaves, structure = jax.tree.flatten(self.policy)
        for place, unit, part, entries in zip(self.places, self.units, self.directions, weights.entries, strict=True):
            change = unit * entries + part @ weights.along
            leaves[place] = (leaves[place] + change).astype(leaves[place].dtype)
        return jax.tree.unflatten(structure, leaves)

    @classmethod
    def _in_units(cls, policy: Function, places: list[int], units: list[float]) -> "Trainable":
        """Returns one with no principal direction."""
        leaves = jax.tree.leaves(policy)
        directions: list[Array] = [np.zeros((*leaves[place].shape, 0)) for place in places]
        return cls(policy, [np.asarray(unit) for unit in units], directions, tuple(places))

    @classmethod
    def of_network(cls, policy: NetworkPolicy) -> "Trainable":
        """The library's own network has inputs and outputs of order 1, so all its arrays have one unit."""
        unit = 1 / max(len(policy.scaling.shift) / _FEW_FEATURES, 1) ** 0.5
        untrained = jax.tree.map(lambda _: False, eqx.filter(policy, eqx.is_array))
        is_trained = dataclasses.replace(untrained, network=jax.tree.map(lambda _: True, policy.network))
        places = np.flatnonzero(jax.tree.leaves(is_trained)).tolist()
        return cls._in_units(Function(policy), places, [unit] * len(places))

    @classmethod
    def of_module(
        cls, task: ControlTask, policy: Function, points: Point, scale: Float[Array, " action"]
    ) -> "Trainable":
        """Trains every floating-point array of a user's module, in units that are measured at these points.

        A fitted network often has large weights that nearly cancel. Small steps in those change its linear part, and
        hardly reach any other shape. So the principal directions of the action's Jacobian are weights too, each of
        which moves the action by its `scale`, as in a natural gradient.

        Args:
            scale: A change of each component of the action that matters to the return. For a random policy the
                probabilities stand in for the action.
        """
        leaves = jax.tree.leaves(policy)
        places = [place for place, leaf in enumerate(leaves) if eqx.is_inexact_array(leaf) and leaf.size]
        slopes = _slopes(task, cls._in_units(policy, places, [1.0] * len(places)), points, scale)
        sizes = [float(np.sqrt(np.mean(leaves[place] ** 2))) for place in places]
        units = list(map(_unit, sizes, slopes))

        # An array of zeros has no size of its own, so its unit stands in.
        sizes = [size or unit for size, unit in zip(sizes, units, strict=True)]
        jacobian = np.hstack([size * slope for size, slope in zip(sizes, slopes, strict=True)]) / len(slopes[0]) ** 0.5
        _, singular_values, vectors = np.linalg.svd(jacobian, full_matrices=False)
        principal = vectors[:_DIRECTIONS].T / np.maximum(singular_values[:_DIRECTIONS], 1 / _LONGEST_DIRECTION)
        parts = np.split(principal, np.cumsum([slope.shape[1] for slope in slopes])[:-1])
        directions = [
            size * part.reshape(*leaves[place].shape, -1)
            for place, size, part in zip(places, sizes, parts, strict=True)
        ]
        return dataclasses.replace(cls._in_units(policy, places, units), directions=directions)


def decision(task: ControlTask, policy: Function, point: Point) -> Float[Array, " action"]:
    """Returns the flat action at a point, or for a random policy the probabilities of the listed ones."""
    taken = task.choices(policy, point)
    return jnp.stack(taken.shares) if taken.is_random else jnp.ravel(taken.actions[0])


def _slopes(task: ControlTask, plain: Trainable, points: Point, scale: Array) -> list[Float[np.ndarray, "point entry"]]:
    """Returns, for each array, the gradient of the scaled action at some of the points.

    The action's components are summed with random signs, which keeps their mean square and takes one gradient.
    """
    entries = sum(array.size for array in plain.no_change.entries)
    every = -(-len(points.x) * entries // _MOST_SLOPES)
    points = jax.tree.map(lambda array: array[::every], points)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(points.x), len(scale))) / len(scale) ** 0.5

    def summed(weights: Weights, point: Point, signs: Array) -> Array:
        return signs @ (decision(task, plain.with_weights(weights), point) / scale)

    slopes = jax.jit(jax.vmap(jax.grad(summed), (None, 0, 0)))(plain.no_change, points, signs)
    return [np.nan_to_num(np.reshape(slope, (len(signs), -1)), posinf=0, neginf=0) for slope in slopes.entries]


def _unit(size: float, slopes: Float[np.ndarray, "point entry"]) -> float:
    """Returns the unit of an array whose entries have this root mean square, and these gradients."""
    sensitivity = float(abs(slopes).sum(1).mean())
    if not sensitivity:
        return _LARGEST_UNIT * (size or 1.0)
    return min(_ACTION_MOVE / sensitivity, _LARGEST_UNIT * size or np.inf)
