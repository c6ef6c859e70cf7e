"""Tests of the environments that `Model.to_gymnasium` gives."""

import copy
import math

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import sdeprob as sp
from models import cartpole
from models.regulator import model as regulator
from tests import families


def episode(env, action, **reset):
    """Runs an episode, and returns each step's reward, dt and discount, and whether the last step terminated."""
    env.reset(**reset)
    steps = []
    terminated = truncated = False
    while not (terminated or truncated):
        _, reward, terminated, truncated, info = env.step(action)
        steps.append((reward, info["dt"], info["discount"]))
    return *np.array(steps).T, terminated


def discounted(rewards, _, discounts, __):
    """Returns the discounted return of what `episode` gives."""
    return rewards @ np.r_[1, np.cumprod(discounts)[:-1]]


@pytest.mark.verify
def test_the_cart_pole_passes_the_checker_and_has_random_steps_and_unit_noise():
    env = cartpole.model.to_gymnasium(cartpole.dt)
    check_env(env, skip_render_check=True)
    assert env.action_space == gymnasium.spaces.Discrete(5)
    forces = []
    steps = []
    for seed in range(300):
        env.reset(seed=seed, options={"x0": np.zeros(4)})
        observation, *_, info = env.step(3)
        steps.append(info["dt"])
        forces.append((observation[1] / cartpole.drift(np.zeros(4), 1.0)[1] - 10 * info["dt"]) / info["dt"] ** 0.5)
    assert stats.kstest(steps, stats.expon(0.001, 0.01).cdf).pvalue > 0.01
    assert np.std(forces) / cartpole.MEAN_STEP**0.5 == pytest.approx(1, abs=3 / 600**0.5)
    assert episode(env, 4, seed=0)[-1]


def test_an_ending_terminates_within_its_step_and_pays_its_draw():
    env = families.munos()[0].to_gymnasium(0.2)
    _, steps, discounts, terminated = episode(env, 1, seed=0)
    assert terminated
    assert [*steps, discounts.prod()] == pytest.approx([0.2, 0.2, 0.1, 0.3**0.5])
    returns = [discounted(*episode(env, 1)) for _ in range(400)]
    assert sp.distance(returns, families.munos()[1]) < 3 * 1.6 / 400**0.5
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)


def test_rewards_are_discounted_within_a_step_and_time_limits_truncate():
    model = sp.Model(x0=0.0, reward=1.0, discount_rate=2.0)
    rewards, _, _, terminated = run = episode(model.to_gymnasium(0.5), 0)
    assert rewards[0] == pytest.approx((1 - math.exp(-1)) / 2)
    assert (discounted(*run), terminated) == (pytest.approx(0.5, rel=1e-4), False)
    assert len(episode(model.to_gymnasium(0.1, until=0.7), 0)[0]) == 7


def test_a_horizon_terminates_and_is_observed():
    env = sp.Model(x0=0.0, drift=1.0, t0=1.0, horizon=2.0, terminal_reward=lambda x: 3 * x).to_gymnasium(0.3)
    assert env.reset()[0].tolist() == [0, 1]
    rewards, steps, _, terminated = episode(env, 0)
    assert [*rewards, steps[-1], terminated] == pytest.approx([0, 0, 0, 3, 0.1, True])


def test_an_interval_is_a_box_and_starts_are_spread():
    env = regulator.replace(diffusion=0.0).to_gymnasium(0.01, over=(-2, 2))
    assert env.action_space == gymnasium.spaces.Box(-50, 50, (1,))
    assert stats.kstest([env.reset(seed=seed)[0][0] for seed in range(200)], stats.uniform(-2, 4).cdf).pvalue > 0.01
    env.reset(options={"x0": 0.0})
    assert env.step([70.0])[0] == pytest.approx(50 * math.expm1(0.002) / 0.2, rel=1e-5)


def test_refusals():
    model = families.munos()[0]
    for dt in (0, "fast", cartpole.Exponential(np.ones(2))):
        with pytest.raises(ValueError, match="dt"):
            model.to_gymnasium(dt)
    env = model.to_gymnasium(0.2)
    env.reset()
    with pytest.raises(ValueError, match="index, from 0 to 1"):
        env.step(-1.0)


def steered():
    return sp.Model(
        x0=1.0,
        drift=lambda x, action: action - x,
        diffusion=0.5,
        reward=lambda x: x,
        discount_rate=1.0,
        actions=[0.0, 1.0],
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: cloudpickle.loads(cloudpickle.dumps(env))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    env = steered().to_gymnasium(0.1)
    env.reset(seed=0)
    env.step(1)
    other = duplicate(env)
    assert other.step(1)[1] == env.step(1)[1]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.verify
def test_vector_environments_agree(context):
    makers = [lambda: steered().to_gymnasium(0.1)] * 2
    rewards = []
    for envs in (gymnasium.vector.SyncVectorEnv(makers), gymnasium.vector.AsyncVectorEnv(makers, context=context)):
        envs.reset(seed=3)
        rewards.append([envs.step(np.array([0, 1]))[1] for _ in range(3)])
        envs.close()
    assert np.array_equal(*rewards)
