"""What an agent knows of its task before it learns: the form of the observations and of the actions."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Shaped

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.labels import Labels, aligned, with_labels_last
from sdeprob.control.actor import Objective

if TYPE_CHECKING:
    import gymnasium

# A user's function from one observation to one action, in the forms that the environment gives and takes.
GivenPolicy: TypeAlias = Callable[[Any], Any]
ObservationBatch: TypeAlias = Shaped[Array, "batch ..."]

UNBOUNDED = np.finfo(np.float32).max / 4  # stands for no bound in a `Box`, whose width is then still finite
_MOST_CATEGORIES = 2**14  # values of a discrete observation, each of which is an input of the network
_LEAST_IMAGE_SIDE = 5  # pixels; an observation with shorter sides is flattened, and not convolved


class TaskSetting(NamedTuple):
    """The form of a task's observations and actions, and of the targets that an agent builds from them.

    Files hold these fields as JSON, by name. Compiled code depends on them, so any change compiles it anew.

    Attributes:
        shape: The shape of one observation.
        dtype: The type in which the replay buffer stores observations.
        actions: The number of actions.
        categories: The number of values of a discrete observation, or 0 if observations are not discrete.
        frames: The number of frames that are stacked on an observation's first axis. Only the newest is stored.
        first_action: The environment's number for its first action. Agents count actions from 0.
        first_category: The lowest value of a discrete observation.
        is_control: Whether the best policy is sought. If not, a given policy is evaluated.
        lookahead: The most observed steps in a target, which is the `n` of an n-step return.
        uses_model: Whether targets come from a learned drift and diffusion.
        is_on_policy: Whether a given policy takes actions that cannot be listed, and no other is tried. The only action
            is then 0, which stands for whatever that policy takes.
        labels: The names of an observation's components, if a log or a model gave any.
        action_shape: The shape of a continuous action. Its index is always 0, and its value is stored beside that.
        action_bounds: The lowest and the highest value of each of its components, or `()` if actions have indices.
        objective: What the policy maximises.
    """

    shape: tuple[int, ...]
    dtype: str
    actions: int
    categories: int = 0
    frames: int = 1
    first_action: int = 0
    first_category: int = 0
    is_control: bool = True
    lookahead: int = 1
    uses_model: bool = False
    is_on_policy: bool = False
    labels: Labels = ()
    action_shape: tuple[int, ...] = ()
    action_bounds: tuple[tuple[float, float], ...] = ()
    objective: Objective = Objective()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TaskSetting":
        """Returns the setting that a file holds, where lists stand for tuples."""
        setting = cls(**fields)
        return setting._replace(
            shape=tuple(setting.shape),
            labels=tuple(setting.labels),
            action_shape=tuple(setting.action_shape),
            action_bounds=tuple((low, high) for low, high in setting.action_bounds),
            objective=Objective(*setting.objective),
        )

    @classmethod
    def of(cls, env: "gymnasium.Env", *, is_control: bool) -> "TaskSetting":
        """Reads the setting from an environment's spaces, and refuses spaces that no agent takes."""
        import gymnasium
        from gymnasium.spaces import Box, Discrete

        if not isinstance(env, gymnasium.Env):
            raise ValueError(f"env must be one Gymnasium environment, such as model.to_gymnasium(dt); got {env!r}.")

        actions = env.action_space
        action_fields: dict[str, Any] = {"is_control": is_control}
        if isinstance(actions, Discrete):
            action_fields |= {"actions": int(actions.n), "first_action": int(actions.start)}
        elif is_control:
            is_real = np.issubdtype(actions.dtype, np.floating)
            if not (isinstance(actions, Box) and is_real and np.abs([actions.low, actions.high]).max() < UNBOUNDED):
                raise ValueError(
                    f"To learn a policy, env must have Discrete actions or a Box of real ones with fixed, finite ends, "
                    f"and has {actions}: declare such, as in actions=sp.Interval(-1, 1). To evaluate one, give policy=."
                )
            bounds = tuple(zip(actions.low.ravel().tolist(), actions.high.ravel().tolist(), strict=True))
            action_fields |= {"actions": 1, "action_shape": actions.shape, "action_bounds": bounds}
        else:
            action_fields |= {"actions": 1, "is_on_policy": True}

        space = env.observation_space
        if isinstance(space, Discrete) and space.n <= _MOST_CATEGORIES:
            return cls((), "int32", categories=int(space.n), first_category=int(space.start), **action_fields)
        if not isinstance(space, Box):
            raise ValueError(
                f"env must observe a Box, or a Discrete of up to {_MOST_CATEGORIES}, and observes {space}: "
                "wrap it in gymnasium.wrappers.FlattenObservation."
            )
        # The replay buffer can rebuild a stack only if it is padded with the episode's first frame.
        is_stacked = isinstance(env, gymnasium.wrappers.FrameStackObservation) and env.padding_type == "reset"
        frames = space.shape[0] if is_stacked else 1
        labels = getattr(env, "_observation_labels", ())  # a wrapper may change the observations, and hides these
        return cls(space.shape, stored_type(space.dtype), frames=frames, labels=labels, **action_fields)

    @property
    def is_continuous(self) -> bool:
        """Whether actions are real numbers, whose effect is learned."""
        return bool(self.action_bounds)

    @property
    def action_size(self) -> int:
        """The number of components of a continuous action."""
        return len(self.action_bounds)

    @property
    def action_ends(self) -> Float[np.ndarray, "2 action"]:
        return np.array(self.action_bounds, np.float32).T

    @property
    def is_image(self) -> bool:
        """Whether an observation has three axes, of which the two longest are long enough to convolve."""
        return len(self.shape) == 3 and sorted(self.shape)[1] >= _LEAST_IMAGE_SIDE

    @property
    def size(self) -> int:
        """The number of components of an observation, where a discrete one counts as its one-hot vector."""
        return self.categories or math.prod(self.shape)

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of what the replay buffer stores at each step: the observation, or its newest frame."""
        return self.shape[1:] if self.frames > 1 else self.shape

    def action_index(self, policy: GivenPolicy, observation: Any) -> int:
        """Returns the action that `policy` takes at one observation, counted from 0.

        Where actions cannot be listed, the policy is not called: the index 0 stands for whatever it takes.
        """
        if self.is_on_policy:
            return 0
        action = np.asarray(policy(observation))
        last_action = self.first_action + self.actions - 1
        if action.size != 1 or action.item() not in range(self.first_action, last_action + 1):
            raise ValueError(f"policy must give one action, from {self.first_action} to {last_action}; got {action}.")
        return int(action.item()) - self.first_action

    def checked_observations(self, observation: Any) -> Array:
        """Returns a user's observations, which may have any leading axes, in the type that networks take.

        Where an observation is a single number, its axis may be left out. Traced values are checked only for their
        shape and type.
        """
        if self.labels:
            observation = aligned("observation", with_labels_last(observation, self.labels), self.labels, -1)
        xp = namespace(observation)
        given = xp.asarray(observation)
        if self.shape == (1,) and given.shape[-1:] != (1,):
            given = given[..., None]

        leading_axes = max(given.ndim - len(self.shape), 0)
        if given.dtype.kind not in "biuf" or given.shape[leading_axes:] != self.shape:
            raise ValueError(f"observation must be numbers whose shape ends with {self.shape}; got {given.shape}.")
        if xp is np and not self._is_in_space(given):
            raise ValueError("observation must be finite, and within the space that the agent learned on.")
        return given.astype(np.int32 if self.categories else np.float32)

    def checked_actions(self, action: Any) -> Float[np.ndarray, "*batch action"]:
        """Returns a user's continuous actions with one last axis of components, which a single number may lack."""
        given = np.asarray(action)
        shape = self.action_shape
        if self.action_size == 1 and given.shape[given.ndim - len(shape) :] != shape:
            given = given.reshape(given.shape + shape)
        batch_shape = given.shape[: max(given.ndim - len(shape), 0)]
        if given.dtype.kind not in "iuf" or given.shape != batch_shape + shape or not np.isfinite(given).all():
            raise ValueError(f"action must be finite numbers whose shape ends with {shape}; got {action!r}.")
        return given.reshape(*batch_shape, -1).astype(np.float32)

    def _is_in_space(self, observations: np.ndarray) -> bool:
        """Returns whether all entries are known categories or, if observations are not discrete, finite."""
        if self.categories:
            return bool(np.isin(observations, self.first_category + np.arange(self.categories)).all())
        return bool(np.isfinite(observations).all())


def stored_type(dtype: np.dtype | None) -> str:
    """Returns the type in which the replay buffer stores such observations. Pixels and flags take one byte each."""
    return "uint8" if dtype in (np.uint8, bool) else "float32"
