"""Short runs of each agent, which fail if learning is broken. `benchmarks/agents.py` has the long ones."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import Gamma, Laplace, Normal
from scipy import stats

import sdeprob as sp
from sdeprob.agents import DEICIDE, QuantileTD, SketchDQN, checkpoints
from sdeprob.agents.identity import changed_arguments, identity_of
from tests import families
from tests.exact import barriers, linear
from tests.sweeps import swept


class Corridor(gymnasium.Env):
    """Each of three irregular steps to the right leads nearer to a draw of N(4, 1). Going left ends with 1."""

    action_space = gymnasium.spaces.Discrete(2, start=5)

    def __init__(self, *, is_image=False):
        self.is_image = is_image
        self.observation_space = (
            gymnasium.spaces.Box(0, 255, (6, 6, 1), np.uint8) if is_image else gymnasium.spaces.Discrete(4)
        )

    def seen(self, place):
        return 255 * np.eye(6, dtype=np.uint8)[place][:, None, None].repeat(6, 1) if self.is_image else place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.seen(0), {}

    def step(self, action):
        self.place += action == 6
        reward = 1.0 if action == 5 else self.np_random.normal(4, 1) * (self.place == 3)
        return self.seen(self.place), reward, action == 5 or self.place == 3, False, {"dt": self.place / 2}


def ou_log(sigma, dt, count):
    """Returns a log of exact steps of an Ornstein-Uhlenbeck process, whose reward rate is its state."""
    rng = np.random.default_rng(0)
    fade = np.exp(-dt)
    states = [0.0]
    for innovation in sigma * np.sqrt((1 - fade**2) / 2) * rng.standard_normal(count):
        states.append(fade * states[-1] + innovation)
    now = np.array(states[:-1])
    later = np.array(states[1:])
    reward = dt * (now + np.exp(-dt / 2) * later) / 2
    return {"observation": now, "reward": reward, "next_observation": later, "dt": np.full(count, dt)}


@pytest.mark.parametrize("agent", [DEICIDE(form="generator"), DEICIDE(), SketchDQN(), QuantileTD()], ids=repr)
@pytest.mark.verify
def test_the_spread_comes_from_the_logged_dynamics(agent):
    dt = 0.01 if isinstance(agent, DEICIDE) else 0.1
    for sigma in (0.2, 1.0):
        learned = agent.evaluate(ou_log(sigma, dt, round(4000 / dt)), discount_factor=np.exp(-0.5), updates=2500)
        assert sp.distance(learned.returns(sigma / 2, 0), linear.ou_linear(s=sigma, x0=sigma / 2)) < 0.15
    assert learned._setting.uses_model == isinstance(agent, DEICIDE)


@pytest.mark.verify
def test_munos_is_solved_at_a_tiny_step():
    env = families.munos()[0].to_gymnasium(0.001, over=(0, 1))
    learned = DEICIDE().train(env, 2_000_000, updates=3000)
    assert np.mean(learned.policy(np.linspace(0, 1, 200)) == 0) == pytest.approx(0.2121, abs=0.05)
    for x, action in ((0.1, 0), (0.8, 1)):
        assert sp.distance(learned.returns(x)[action], barriers.munos(x0=x)) < 0.15
    assert learned.curve.discounted_return.tail(10).mean() > learned.curve.discounted_return.head(5).mean()


@pytest.mark.parametrize(
    ("agent", "is_image"), [(DEICIDE(), False), (SketchDQN(batch=32, support=(-2, 9)), True)], ids=repr
)
@pytest.mark.verify
def test_any_environment_with_irregular_steps(agent, is_image, tmp_path):
    env = Corridor(is_image=is_image)
    learned = agent.train(env, 8000, updates=1200, discount_factor=0.8)
    assert learned.policy([env.seen(place) for place in range(3)]).tolist() == [6, 6, 6]
    left, right = learned.returns(env.seen(0))
    assert left.mean() == pytest.approx(1, abs=0.15)
    assert sp.distance(right, stats.norm(4 * 0.8**1.5, 0.8**1.5)) < 0.25
    assert "error   not estimated" in str(right)
    assert len(learned.plot().axes) == 2

    learned.save(tmp_path / "agent.nc")
    right.save(tmp_path / "law.nc")
    loaded = sp.load(tmp_path / "agent.nc")
    assert (loaded.agent, str(loaded.returns(env.seen(0), 6))) == (agent, str(sp.load(tmp_path / "law.nc")))
    assert loaded.curve.equals(learned.curve)


@pytest.mark.verify
def test_a_given_policy_is_evaluated_and_an_outside_run_goes_on(tmp_path):
    arguments = {"policy": lambda place: 6 - (place == 1), "discount_factor": 0.8, "checkpoint": tmp_path / "run.nc"}
    first, second = (QuantileTD().train(Corridor(), steps, **arguments) for steps in (1000, 1500))
    assert second.returns(0, 6).mean() == pytest.approx(0.8**0.5, abs=0.05)
    assert second.curve.head(len(first.curve)).equals(first.curve)


@pytest.mark.verify
def test_a_run_repeats_from_its_seed_through_a_checkpoint(tmp_path, monkeypatch):
    env = families.ou()[0].to_gymnasium(0.1)
    agent = QuantileTD(quantiles=5, replay=1000)
    path = tmp_path / "run.nc"
    whole = agent.train(env, 4000, updates=200)
    save = checkpoints.save

    def save_and_stop(path, learned, *rest):
        save(path, learned, *rest)
        if len(learned.curve) >= 20:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save", save_and_stop)
        agent.train(env, 4000, updates=200, checkpoint=path)
    assert len(sp.load(path).curve) == 20
    resumed = agent.train(env, 4000, updates=200, checkpoint=path)
    assert resumed.curve.equals(whole.curve)
    assert resumed.returns(0.5).mean() == whole.returns(0.5).mean()
    assert agent.train(env, 4000, updates=200, seed=1).returns(0.5).mean() != whole.returns(0.5).mean()
    with pytest.raises(ValueError, match="in its seed"):
        agent.train(env, 4000, checkpoint=path, seed=1)
    with pytest.raises(ValueError, match="in its drift; params"):
        agent.train(families.ou(theta=2.0)[0].to_gymnasium(0.1), 4000, checkpoint=path)
    with pytest.raises(ValueError, match=r"in its (discount_factor; dt|dt; discount_factor)"):  # the same two numbers
        agent.train(families.ou()[0].to_gymnasium(0.99), 4000, checkpoint=path, discount_factor=0.1)
    with pytest.raises(ValueError, match="made 200 already"):
        agent.train(env, 8000, updates=200, checkpoint=path)


def test_a_log_of_indexed_states_in_any_order():
    log = pd.DataFrame(
        [(1, 0, 1.0, np.nan, True), (1, 1, 0.0, 2, False), (2, 0, 3.0, np.nan, True)] * 20,
        columns=["observation", "action", "reward", "next_observation", "terminated"],
    ).sample(frac=1, random_state=0)
    learned = QuantileTD(quantiles=5).evaluate(log, policy=[0, 1, 0].__getitem__, discount_factor=0.5, updates=500)
    assert learned.returns(1).mean() == pytest.approx([1, 1.5], abs=0.05)


def test_a_messy_log_gives_the_clean_result():
    clean = pd.DataFrame(ou_log(1.0, 0.1, 300))
    agent = QuantileTD(quantiles=5)
    messy = pd.concat([clean, clean.tail(1) * np.nan]).assign(note="text").convert_dtypes()
    first, second = (agent.evaluate(log, updates=50).returns(0.0).mean() for log in (clean, messy))
    assert first == second


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": ["a"] * 20}, "reward must hold plain numbers"),
        ({"dt": [0.1] * 19}, "one entry for each reward"),
        ({"dt": [-1] * 20}, "dt must be at least 0"),
        ({"dones": [0] * 20}, "name it 'terminated'"),
        ({"action": [0, 1] * 10}, "give policy"),
        ({"action": [-1] * 20}, "an index"),
        ({"action": [0.5] * 20}, "continuous, so give policy"),
        ({"reward": [np.nan] * 20}, "0 complete transitions"),
    ],
)
def test_a_bad_log_is_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        QuantileTD().evaluate(ou_log(1.0, 0.1, 20) | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DEICIDE(form="exact"), "form must be"),
        (lambda: DEICIDE(quantiles=10**6), "limit"),
        (lambda: SketchDQN(features=sp.sketch.Polynomials(3)), "Sigmoid or Gaussian"),
        (lambda: DEICIDE(form="generator").train(Corridor(), 1000), "use 'differences'"),
        (lambda: QuantileTD().train(gymnasium.make("Pendulum-v1"), 1000), "Discrete actions"),
        (lambda: QuantileTD().train(families.ou()[0], 1000), "to_gymnasium"),
        (lambda: QuantileTD(replay=10**9).train(Corridor(is_image=True), 10**9), "GB"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("wrap", swept([lambda env: env, gymnasium.Wrapper], quick=[]))
def test_a_fixed_policy_on_continuous_actions(wrap):
    """Under it the state is an OU process."""
    model = sp.Model(
        x0=1.0,
        drift=lambda action: action,
        diffusion=0.5,
        reward=lambda x: x,
        discount_rate=1.0,
        actions=sp.Interval(-9.0, 9.0),
    )
    env = wrap(model.to_gymnasium(0.1, over=(-2.0, 2.0), until=2.0))
    learned = QuantileTD().train(env, 20_000, updates=2000, policy=lambda x: -x)
    assert learned.returns([[-1.0], [1.0]], 0).mean() == pytest.approx([-0.49, 0.49], abs=0.07)
    with pytest.raises(ValueError, match="knows no other"):
        learned.policy([1.0])
    with pytest.raises(ValueError, match="To evaluate a policy, give train policy="):
        QuantileTD().train(env, 1000)


def identity(dt=0.1, policy=None, **changes):
    """Returns the identity of a run on a small model, with these changes to its arguments."""
    parts = {"x0": 1.0, "drift": lambda x, action: action - x, "diffusion": 1.0, "actions": [0.0, 1.0], "horizon": 5.0}
    parts |= {"reward": lambda x: jnp.where(x > 0.5, 1.0, 0.0), "boundaries": [sp.Absorb(above=3.0)]}
    return identity_of(np.zeros(2), 0.99, sp.Model(**parts | changes).to_gymnasium(dt), policy)


CHANGES = {
    "drift": ({}, {"drift": lambda x, action: action * action * action - x - action}),
    "reward": ({}, {"reward": lambda x: jnp.where(x > 0.5000001 + 1e-6, 1.0, 0.0)}),
    "boundaries": ({}, {"boundaries": [sp.Reflect(above=3.0)]}),
    "nonnegative": ({}, {"nonnegative": True}),
    "dt": ({"dt": Gamma(1.0, 2.0)}, {"dt": Gamma(2.0, 1.0)}),
    "terminal_reward": ({"terminal_reward": Normal(0.0, 1.0)}, {"terminal_reward": Laplace(0.0, 1.0)}),
    "given policy": ({"policy": lambda seen: int(seen[0] > 0)}, {"policy": lambda seen: int(seen[0] > 1)}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_checkpoint_notices_any_change_to_its_task(name):
    before, after = CHANGES[name]
    assert not changed_arguments(identity(**before), identity(**before))
    assert name in changed_arguments(identity(**before), identity(**after))
