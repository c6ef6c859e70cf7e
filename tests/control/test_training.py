"""Policies that are trained by gradients, against problems whose best value is known."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Categorical, Exponential, Normal
from scipy import stats

import sdeprob as sp
from sdeprob.control.task import ControlTask
from sdeprob.control.training import generator, loop
from sdeprob.problem.build import build_problem
from tests.exact.linear import lq_regulator
from tests.exact.shortfall import best_cvar_of_holding

FAR_AWAY = sp.Absorb(above=50.0, on=2)  # no path meets it, but it rules out the gradients of paths


class Gain(eqx.Module):
    gain: jax.Array
    name: str = "mine"

    def __call__(self, x):
        return -self.gain * x


def law_of(model, paths=2**15, steps=128):
    solver = sp.MonteCarlo(paths=paths, steps=steps, until=None if model.horizon else 16.0)
    return model.evaluate_returns(solver=solver, tol=10.0, seed=1)


def regulator(policy, **changes):
    arguments = {
        "x0": 1.0,
        "drift": lambda x, action: 0.2 * x + action,
        "diffusion": 0.7,
        "reward": lambda x, action: -(x**2) - 0.5 * action**2,
        "discount_rate": 0.5,
        "actions": sp.Interval(-50.0, 50.0),
        "policy": policy,
    }
    return sp.Model(**arguments | changes)


@pytest.mark.verify
def test_a_path_is_steered_from_a_barrier():
    """By the Cole-Hopf transform the best value is `σ² log E exp(payment / σ²)`, under no control."""
    model = sp.Model(
        x0=np.array([0.5, 0.0, 0.0]),
        drift=lambda action: jnp.array([action, 0.0, 0.0]),
        diffusion=0.5,
        reward=lambda action: -(action**2) / 2,
        boundaries=[sp.Absorb(below=0.0, on=0, reward=-1.0)],
        horizon=1.0,
        actions=sp.Interval(-6.0, 6.0),
    )
    chance = 2 * stats.norm.cdf(-1)
    best = 0.25 * math.log(1 - chance * (1 - math.exp(-4)))
    # With no control the value is -0.317, and the best is -0.093.
    assert law_of(model.optimize_policy(effort=0.5), steps=256).mean() == pytest.approx(best, abs=0.012)


@pytest.mark.verify
def test_the_rate_and_the_size_of_jumps_are_controlled():
    """A unit of `x` costs 1, so the Hamiltonian is `-a₀ / 2 - 2 a₁² - 2 exp(-a₀) (1 - a₁)` in every state."""
    model = sp.Model(
        x0=np.zeros(2),
        drift=lambda x: -x,
        diffusion=0.2,
        reward=lambda x, action: -2 * x[0] - action[0] / 2 - 2 * action[1] ** 2,
        jumps=[sp.Jumps(lambda action: 2 * jnp.exp(-action[0]), lambda action: Exponential(1 / (1 - action[1])), on=0)],
        discount_rate=1.0,
        actions=sp.Interval([0.0, 0.0], [3.0, 0.9]),
    )
    effort, cover = np.meshgrid(np.linspace(0, 3, 301), np.linspace(0, 0.9, 301))
    best = np.max(-effort / 2 - 2 * cover**2 - 2 * np.exp(-effort) * (1 - cover))
    assert law_of(model.optimize_policy(effort=0.5)).mean() == pytest.approx(best, rel=0.02)


@pytest.mark.verify
def test_an_action_on_a_date_and_at_the_horizon_with_an_uncertain_parameter():
    """On the date the best action is `-x / 2`, as the drift has no mean and shows little. At the horizon it is 1."""
    model = sp.Model(
        x0=np.array([1.0, 0.0, 0.0]),
        drift=lambda mu: jnp.array([0.0, mu, 0.0]),
        diffusion=np.ones(3),
        events=[sp.At(0.5, reward=lambda action: -(action**2), update=lambda x, action: x.at[0].add(action))],
        terminal_reward=lambda x, action: -(x[0] ** 2) - (action - 1) ** 2,
        boundaries=[FAR_AWAY],
        horizon=1.0,
        actions=sp.Interval(-4.0, 4.0),
        params={"mu": Normal(0.0, 0.3)},
    )
    assert law_of(model.optimize_policy(effort=0.6), steps=8).mean() == pytest.approx(-1.5 / 2 - 0.5, rel=0.03)


@pytest.mark.verify
def test_the_generator_improves_the_cvar_of_listed_actions_that_set_the_noise():
    model = sp.Model(
        x0=np.zeros(3),
        drift=lambda action: jnp.array([1.5 * action, 0.0, 0.0]),
        diffusion=lambda action: jnp.array([action, 0.0, 0.0]),
        reward=lambda x: x[0],
        boundaries=[FAR_AWAY],
        horizon=1.0,
        actions=[0.0, 1.0],
    )
    cvar = law_of(model.optimize_policy(objective=sp.CVaR(0.2))).cvar(0.2)
    best = best_cvar_of_holding(1.5, 0.2)
    # Always holding, which is best for the mean, has a CVaR of -0.058, and never holding has 0. So only a policy that
    # reads the state is above 0 by three errors of sampling. A network finds a local optimum, short of the tree's.
    assert 3 * 0.004 < cvar < best + 0.015


@pytest.mark.verify
@pytest.mark.parametrize("changes", [{"actions": None}, {"boundaries": [sp.Absorb(below=-50.0, above=50.0)]}])
def test_a_users_module_is_trained_and_given_back(changes):
    best = regulator(Gain(jnp.float32(0.8)), **changes).optimize_policy(effort=0.5)
    assert type(best.policy) is Gain and best.policy.name == "mine"
    assert isinstance(best.policy.gain, jax.Array) and best.policy.gain.dtype == np.float32
    assert best.policy.gain == pytest.approx(lq_regulator().gain, rel=0.05)


@pytest.mark.verify
def test_an_untrained_module_comes_to_hold_an_unstable_plant():
    network = eqx.nn.MLP("scalar", "scalar", 16, 1, key=jax.random.key(0))
    model = regulator(network, drift=lambda x, action: 3 * x + action)
    cost = (2.75 + math.sqrt(2.75**2 + 2)) / 2  # Riccati's equation is `2 P² = 1 + (6 - 0.5) P`
    assert law_of(model.optimize_policy(effort=0.3), steps=512).mean() == pytest.approx(-cost * 1.98, rel=0.03)


@pytest.mark.verify
def test_a_users_random_policy_is_trained():
    class Chooser(eqx.Module):
        slope: jax.Array

        def __call__(self, x):
            return Categorical(logits=self.slope * x * jnp.array([1.0, -1.0]))

    model = regulator(Chooser(jnp.ones(())), drift=lambda action: action, reward=lambda x: -(x**2), actions=[-1.0, 1.0])
    assert model.optimize_policy(effort=0.25).policy.slope > 1.1


def test_a_module_that_picks_a_listed_action_is_not_trained():
    class Switch(eqx.Module):
        level: jax.Array

        def __call__(self, x):
            return jnp.where(x > self.level, -1.0, 1.0)

    model = regulator(Switch(jnp.ones(())), drift=lambda action: action, actions=[-1.0, 1.0])
    assert np.asarray(model.optimize_policy(effort=0.1).policy([-0.5, 0.5])).tolist() == [1, -1]


def test_a_worse_result_is_not_returned(monkeypatch):
    given = Gain(jnp.float32(1.2))
    monkeypatch.setattr(loop, "trained_policy", lambda *_: (Gain(jnp.float32(0.9)), None))
    with pytest.warns(sp.AccuracyWarning, match="could not improve.*keeps its own"):
        assert regulator(given).optimize_policy().policy is given
    monkeypatch.setattr(loop, "trained_policy", lambda *_: (Gain(jnp.float32(1.35)), None))
    assert regulator(given).optimize_policy().policy.gain == pytest.approx(1.35)


@pytest.mark.verify
def test_a_function_that_beats_a_coarse_grid_is_kept_and_takes_batches():
    gain = lq_regulator().gain
    with pytest.warns(sp.AccuracyWarning, match="keeps its own"):
        best = regulator(lambda x: -gain * x).optimize_policy(effort=0.01)
    assert np.asarray(best.policy([1.0, 2.0])) == pytest.approx([-gain, -2 * gain])
    assert best.policy.plot().axes[0].lines
    assert repr(best.policy) == "<KeptPolicy of x>"


def test_an_effect_that_the_generator_lacks_is_refused():
    model = regulator(None, boundaries=[sp.Reflect(below=0.0, reward=lambda action: action), sp.Absorb(above=9.0)])
    task = ControlTask(model, None, np.ones(1), None, build_problem(model))
    with pytest.raises(sp.ModelError, match="Reflect's reward names action"):
        generator.GeneratorGradient(task, None, None)


def test_one_absorb_ends_a_path_on_either_side():
    model = sp.Model(x0=0.5, diffusion=1.0, reward=1.0, boundaries=[sp.Absorb(below=-1.0, above=2.0, name="out")])
    assert model.evaluate_returns().mean() == pytest.approx(1.5 * 1.5, rel=0.01)
    assert model.exit_times().probability("out") == pytest.approx(1, abs=0.01)
    with pytest.raises(sp.ModelError, match="no room"):
        model.replace(boundaries=[sp.Absorb(below=2.0, above=-1.0)])
    with pytest.raises(sp.ModelError, match="or else where"):
        sp.Absorb(below=0.0, where=lambda x: x)
