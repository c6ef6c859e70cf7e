"""The typical sizes of observations and returns, by which networks' inputs and outputs are normalised.

They are measured once, on the steps of the warm-up, before any learning. Files hold them under these keys, and an agent
may add keys of its own.

| key | meaning |
| --- | --- |
| `centre`, `reach` | A network's input is `(observation - centre) / reach`. |
| `range` | The lowest and the highest return that are expected. |
| `unit` | The return for which a network's output of 1 stands. |
| `dt` | The mean length of a step. |
| `life` | The lifetime of the discount in steps, which is `1 / (1 - γ)` for a step's discount `γ`. |
| `reward` | The median reward of a step. |
"""

from typing import Any, TypeAlias

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.agents.replay import Batch
from sdeprob.agents.setting import TaskSetting

AgentScales: TypeAlias = dict[str, Array]

STORED_STEPS = "stored_steps"  # the key under which a loss is also told how many steps its batch was drawn from

_SCALES_IN_A_RANGE = 8  # the range of returns is so many units wide, and that of an input at most so many
_LEAST_PIXEL_SCALE = 1e-6  # keeps the scale positive where all images are blank
_LEAST_DECAY = 1e-6  # of the discount in a step; with less, the task counts as undiscounted
_EPISODE_GROWTH = 10  # times, since a trained policy may keep episodes going far longer than a random one
_REWARD_DEVIATIONS = 3  # standard deviations on each side of the mean, within which a reward counts as typical


def measure_scales(setting: TaskSetting, batch: Batch) -> AgentScales:
    """Returns the scales that the module's docstring lists, from a batch of single steps in NumPy arrays."""
    centre, reach = _observation_scales(setting, batch.observation.astype(np.float32))

    # A terminating step is cut short and may pay a lump sum, so it counts as typical only if all steps terminate.
    discounts = np.asarray(batch.discount, float)
    goes_on = discounts > 0
    is_typical = goes_on if goes_on.any() else ~goes_on
    rewards = batch.reward[is_typical].astype(float)
    lifetime = _lifetime_in_steps(discounts[is_typical], terminates=~goes_on)
    low, high = _range_of_returns(rewards, batch.reward[~goes_on], lifetime)

    scales: dict[str, Any] = {
        "centre": centre,
        "reach": np.where(reach > 0, reach, 1),
        "range": np.array([low, high]),
        "unit": (high - low) / _SCALES_IN_A_RANGE,
        "dt": batch.dt[is_typical].mean(),
        "life": lifetime,
        "reward": np.median(rewards),
    }
    return scales


def _observation_scales(setting: TaskSetting, observations: Array) -> tuple[Array, Array]:
    """Returns the centre and the spread of each component. All the pixels of an image share one scale."""
    if setting.is_image:
        brightest = np.abs(observations).max()
        return np.zeros(()), np.asarray(max(brightest, _LEAST_PIXEL_SCALE))
    if setting.categories:
        return np.zeros(()), np.ones(())
    # A component that is seldom far from its mean has a small deviation, and the range bounds its input then.
    spread = np.maximum(observations.std(0), np.ptp(observations, axis=0) / _SCALES_IN_A_RANGE)
    return observations.mean(0), spread


def _lifetime_in_steps(discounts: np.ndarray, terminates: np.ndarray) -> float:
    """Returns `1 / (1 - γ)` for the mean discount `γ` of a step.

    With no discount, it is a multiple of the mean length of an episode instead, and at most the number of steps seen.
    """
    decay = 1 - discounts.mean()
    if decay > _LEAST_DECAY:
        return 1 / decay
    return 1 / max(terminates.mean() / _EPISODE_GROWTH, 1 / len(terminates))


def _range_of_returns(rewards: Array, final_rewards: Array, lifetime: float) -> tuple[float, float]:
    """Returns the range of a typical reward that is paid for a lifetime, plus a final reward. It includes 0.

    An episode may end at any step, so anything from none of the rewards to a lifetime of them may be paid. The range is
    only a guess from the warm-up, and no bound.
    """
    band = rewards.mean() + _REWARD_DEVIATIONS * rewards.std() * np.array([-1, 1])
    low_reward, high_reward = np.clip(band, rewards.min(), rewards.max())
    final_rewards_or_0 = np.r_[0.0, final_rewards]
    low = min(lifetime * low_reward, 0) + final_rewards_or_0.min()
    high = max(lifetime * high_reward, 0) + final_rewards_or_0.max()
    if high > low:
        return low, high
    return -1.0, 1.0  # no reward has been seen
