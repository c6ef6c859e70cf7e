"""`DEICIDE` on `Box` actions, and on logs of them."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from benchmarks.plants import logged_pushes, pushed_law
from models.regulator import model as regulator
from sdeprob.agents import DEICIDE, QuantileTD, checkpoints
from sdeprob.agents.logs import read_log
from sdeprob.agents.replay import NO_ACTION, Experience, Replay
from sdeprob.agents.setting import TaskSetting
from sdeprob.control.actor import Objective
from tests.exact.linear import lq_regulator


@pytest.fixture(scope="module")
def learned():
    env = regulator.to_gymnasium(0.02, over=(-2, 2))
    return DEICIDE(quantiles=11).train(env, 300_000, updates=8000, progress=False)


@pytest.mark.verify
def test_the_regulators_gain_is_found_within_a_wide_interval(learned):
    x = np.linspace(-1, 1, 11)
    assert np.polyfit(x, learned.policy(x[:, None])[:, 0], 1)[0] == pytest.approx(-lq_regulator().gain, rel=0.1)
    assert learned.returns([1.0]).mean() == pytest.approx(-lq_regulator().value, rel=0.1)
    assert jax.jit(learned.policy)(jnp.ones(1)).shape == (1,)


@pytest.mark.verify
def test_an_action_costs_what_the_hamiltonian_says(learned):
    """One step of the action `a` at `x = 0` loses `h a² / 2`."""
    means = learned.returns([0.0], [[-1.5], [0.0], [1.5]]).mean()
    assert means[1] - (means[0] + means[2]) / 2 == pytest.approx(0.02 * 1.5**2 / 2, rel=0.15)
    with pytest.raises(ValueError, match="action must be finite"):
        learned.returns([0.0], np.nan)


@pytest.mark.verify
def test_a_law_far_from_the_data_warns_and_no_law_prints_a_bar(learned, tmp_path):
    learned.save(tmp_path / "agent.nc")
    opened = sp.load(tmp_path / "agent.nc")
    assert opened.policy([0.5]) == learned.policy([0.5])
    with pytest.warns(sp.AccuracyWarning, match=r"observation\[0\] is 30"):
        opened.returns([30.0])
    with pytest.warns(sp.AccuracyWarning, match=r"action\[0\] is 45"):
        opened.returns([0.0], 45.0)
    for law in (opened.returns([0.5]), opened.returns([[0.5], [0.6]], 0.1)):
        assert "nan" not in str(law) + law._repr_html_() and "±" not in str(law)


@pytest.mark.verify
def test_a_policy_is_evaluated_from_a_log_of_another():
    agent = DEICIDE().evaluate(logged_pushes(100_000, 0), policy=lambda x: -x, updates=5000, progress=False)
    assert max(sp.distance(agent.returns([x]), pushed_law(x)) for x in (-0.5, 0.0, 0.5)) < 0.15


@pytest.mark.verify
def test_the_cvar_takes_less_risk_than_the_mean():
    """A constant action gives a normal return, and the best mean has the action 2."""
    model = sp.Model(
        x0=0.0,
        drift=lambda x, action: -20 * x,
        diffusion=lambda action: action * 20 * 0.8 * 2**0.5,
        reward=lambda x, action: x + 2 * action - action**2 / 2,
        discount_rate=1.0,
        actions=sp.Interval(0.0, 3.0),
    )
    env = model.to_gymnasium(0.05, until=4.0)
    agent = DEICIDE(quantiles=21)
    careful = agent.train(env, 200_000, updates=5000, objective=sp.CVaR(0.1), progress=False)
    law = model.replace(policy=lambda x: careful.policy(x)).evaluate_returns(solver=sp.MonteCarlo(), tol=0.05)
    bold = 2 - 2 * 0.8 * (20 / 21) * stats.norm.pdf(stats.norm.ppf(0.1)) / 0.1
    # The best constant action has a CVaR of 0.22, and that for the mean -0.67.
    assert law.cvar(0.1) > bold + 0.7


@pytest.mark.verify
def test_a_run_goes_on_exactly_from_its_checkpoint(tmp_path, monkeypatch):
    objective = sp.CVaR(0.2)

    env = regulator.to_gymnasium(0.1, over=(-2, 2))
    agent = DEICIDE(quantiles=5, width=8, batch=16)
    whole = agent.train(env, 4000, updates=600, objective=objective)
    save = checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save", save_and_stop)
        agent.train(env, 4000, updates=600, objective=objective, checkpoint=tmp_path / "run.nc")
    with pytest.raises(ValueError, match="kind of environment or task"):
        agent.train(env, 4000, updates=600, checkpoint=tmp_path / "run.nc")
    resumed = agent.train(env, 4000, updates=600, objective=objective, checkpoint=tmp_path / "run.nc")
    assert resumed.policy([0.3]) == whole.policy([0.3])


@pytest.mark.verify
def test_an_outside_environment_gets_actions_in_its_own_form():
    class Checked(gymnasium.Wrapper):
        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(action)

    learned = DEICIDE(quantiles=5, width=8, batch=16).train(Checked(gymnasium.make("Pendulum-v1")), 600, updates=20)
    assert learned.policy(np.zeros((4, 3))).shape == (4, 1)


def test_the_replay_knows_how_each_episode_began():
    setting = TaskSetting((1,), "float32", 1, action_bounds=((0, 1),), objective=Objective(0.1))
    actions = np.array([0, 0, NO_ACTION, 0, 0, 0])[:, None]
    ones = np.ones((6, 1))
    rows = Experience(
        np.arange(6.0)[:, None, None], actions, 0 * actions, ones, ones / 2, ones, ones < 0, ones[..., None]
    )
    replay = Replay.empty(setting, 8, 1)
    for part in (slice(4), slice(4, 6)):
        replay = replay.with_rows(jax.tree.map(lambda column, part=part: column[part], rows))
    history = replay.transitions_from(setting, np.array([0, 1, 3, 5]), np.zeros(4, int)).history
    assert history.first_observation[:, 0].tolist() == [0, 0, 3, 3]
    assert history.accrued.tolist() == [0, 1, 0, 1.5]
    assert history.discount.tolist() == [1, 0.5, 1, 0.25]


def test_refusals():
    env = regulator.to_gymnasium(0.1)
    with pytest.raises(ValueError, match=r"use sp\.agents\.DEICIDE"):
        QuantileTD().train(env, 1000)
    with pytest.raises(ValueError, match="objective is for DEICIDE on Box actions"):
        DEICIDE().train(gymnasium.make("CartPole-v1"), 1000, objective=sp.CVaR(0.1))
    with pytest.raises(ValueError, match="fixed, finite ends"):
        DEICIDE().train(regulator.replace(actions=sp.Interval(0.0, lambda x: abs(x))).to_gymnasium(0.1), 1000)

    log = logged_pushes(1000, 0)
    with pytest.raises(ValueError, match="continuous, so give policy="):
        read_log(log, None, 0.9)
    with pytest.raises(ValueError, match="far from any that log tries"):
        read_log(log | {"action": -log["observation"]}, lambda x: -2 * x, 0.9)
    with pytest.raises(ValueError, match="one finite action"):
        read_log(log, lambda x: [x, x], 0.9)
