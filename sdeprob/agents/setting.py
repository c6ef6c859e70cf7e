"""What an agent knows of its task: the form of observations and actions, and the scales of first experience."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, namespace

Scales = dict[str, Array]
_MOST_CATEGORIES = 2**14


class Setting(NamedTuple):
    """All of it is JSON, and a change compiles anew."""

    shape: tuple[int, ...]  # of an observation
    dtype: str  # in which it is stored
    actions: int
    categories: int = 0  # if an observation is an index
    frames: int = 1  # stacked on an observation's first axis; only the newest is stored
    first_action: int = 0
    first_category: int = 0
    is_control: bool = True  # or else a given policy is evaluated
    lookahead: int = 1  # the most steps in a target
    uses_model: bool = False
    is_on_policy: bool = False  # actions cannot be listed, so the only one is whatever the given policy takes

    @classmethod
    def of(cls, env: Any, *, is_control: bool) -> "Setting":
        import gymnasium
        from gymnasium.spaces import Box, Discrete

        if not isinstance(env, gymnasium.Env):
            raise ValueError(f"env must be one Gymnasium environment, such as model.to_gymnasium(dt); got {env!r}.")
        space = env.observation_space
        actions = env.action_space
        known: dict[str, Any] = {"actions": 1, "is_on_policy": True, "is_control": is_control}
        if isinstance(actions, Discrete):
            known |= {"actions": int(actions.n), "first_action": int(actions.start), "is_on_policy": False}
        elif is_control:
            raise ValueError(
                f"To learn a policy, env must have Discrete actions, and has {actions}: list some, as in "
                "actions=[-1, 0, 1]. To evaluate one, give policy=."
            )
        if isinstance(space, Discrete) and space.n <= _MOST_CATEGORIES:
            return cls((), "int32", categories=int(space.n), first_category=int(space.start), **known)
        if not isinstance(space, Box):
            raise ValueError(
                f"env must observe a Box, or a Discrete of up to {_MOST_CATEGORIES}, and observes {space}: "
                "wrap it in gymnasium.wrappers.FlattenObservation."
            )
        is_stacked = isinstance(env, gymnasium.wrappers.FrameStackObservation) and env.padding_type == "reset"
        frames = space.shape[0] if is_stacked else 1
        return cls(space.shape, stored_type(space.dtype), frames=frames, **known)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3 and sorted(self.shape)[1] >= 5

    @property
    def size(self) -> int:
        return self.categories or math.prod(self.shape)

    def index_of(self, policy: Callable[[Any], Any], observation: Any) -> int:
        """The policy's action, counted from 0."""
        if self.is_on_policy:
            return 0
        action = np.asarray(policy(observation))
        if action.size != 1 or action.item() not in range(self.first_action, self.first_action + self.actions):
            last = self.first_action + self.actions - 1
            raise ValueError(f"policy must give one action, from {self.first_action} to {last}; got {action}.")
        return int(action.item()) - self.first_action

    def checked(self, observation: Any) -> Array:
        """Observations with any leading axes. Where one is a single number, its axis may be left out."""
        xp = namespace(observation)
        given = xp.asarray(observation)
        if self.shape == (1,) and given.shape[-1:] != (1,):
            given = given[..., None]
        if given.dtype.kind not in "biuf" or given.shape[max(given.ndim - len(self.shape), 0) :] != self.shape:
            raise ValueError(f"observation must be numbers whose shape ends with {self.shape}; got {given.shape}.")
        allowed = self.first_category + np.arange(self.categories)
        if xp is np and not (np.isin(given, allowed) if self.categories else np.isfinite(given)).all():
            raise ValueError("observation must be finite, and within the space that the agent learned on.")
        return given.astype(np.int32 if self.categories else np.float32)


def stored_type(dtype: Any) -> str:
    return "uint8" if dtype in (np.uint8, bool) else "float32"


def scales_of(setting: Setting, batch: Any) -> Scales:
    """From single steps of first experience, as NumPy arrays."""
    goes_on = batch.factor > 0
    observations = batch.observation.astype(np.float32)
    if setting.is_image or setting.categories:
        centre = np.zeros(())
        reach = np.asarray(max(abs(observations).max(), 1e-6) if setting.is_image else 1.0)
    else:
        centre = observations.mean(0)
        reach = np.maximum(observations.std(0), np.ptp(observations, axis=0) / 8)
    usual = goes_on if goes_on.any() else ~goes_on
    rewards = batch.gain[usual].astype(float)
    fading = 1 - batch.factor[usual].astype(float).mean()
    # A trained policy may keep episodes going far longer than a random one.
    life = 1 / (fading if fading > 1e-6 else max((~goes_on).mean() / 10, 1 / len(goes_on)))
    typical = np.clip(rewards.mean() + 3 * rewards.std() * np.array([-1, 1]), rewards.min(), rewards.max())
    ends = np.r_[0.0, batch.gain[~goes_on]]
    low = min(life * typical[0], 0) + ends.min()
    high = max(life * typical[1], 0) + ends.max()
    low, high = (low, high) if high > low else (-1.0, 1.0)
    return {
        "centre": centre,
        "reach": np.where(reach > 0, reach, 1),
        "range": np.array([low, high]),  # in which returns are expected
        "unit": (high - low) / 8,
        "dt": batch.dt[usual].mean(),
        "life": life,  # in steps
        "reward": np.median(rewards),
    }
