"""What the agents learn, over several seeds."""

import ale_py
import gymnasium
import jax
import numpy as np
from minatar.gym import BaseEnv

import sdeprob as sp
from benchmarks import plants
from benchmarks.timing import over_seeds, rounded, timed
from models import cartpole, regulator
from sdeprob.agents import DEICIDE, QuantileTD, SketchDQN
from tests import families
from tests.exact import barriers, linear

SEEDS = 5
FEWER_SEEDS = 3  # where several agents are compared


def figures(run, *arguments, seeds=SEEDS):
    """Returns columns for the mean and the range of each figure that `run` gives for a seed, and for the time."""
    seconds, runs = zip(*(timed(run, *arguments, seed) for seed in range(seeds)), strict=True)
    columns = {name: over_seeds([one[name] for one in runs]) for name in runs[0]}
    return columns | {"seconds": rounded(np.median(seconds))}


def played(learned, env, episodes):
    """Returns the mean total reward of greedy episodes."""
    total = 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=1000 + episode)
        is_over = False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(learned.policy(observation))
            total += reward
            is_over = terminated or truncated
    return total / episodes


def balanced_seconds(learned, noise, episodes=256, longest=10.0):
    """Returns the mean time for which the cart-pole lasts, by a loop of its own that takes all episodes at once."""
    rng = np.random.default_rng(0)
    drift = jax.jit(jax.vmap(cartpole.drift))
    x = rng.uniform(-0.05, 0.05, (episodes, 4))
    t = np.zeros(episodes)
    is_going = np.ones(episodes, bool)
    while is_going.any():
        dt = 0.001 + rng.exponential(0.01, episodes)
        gust = noise * rng.normal(0, np.sqrt(cartpole.MEAN_STEP / dt))
        force = cartpole.model.actions[learned.policy(x)] + gust
        middle = x + dt[:, None] / 2 * drift(x, force)
        x = np.where(is_going[:, None], x + dt[:, None] * drift(middle, force), x)
        t += is_going * dt
        is_going &= (abs(x[:, 0]) < 2.4) & (abs(x[:, 2]) < np.radians(12)) & (t < longest)
    return t.clip(max=longest).mean()


def continuous_actions():
    def gain(dt, seed):
        env = regulator.model.to_gymnasium(dt, over=(-2, 2))
        learned = DEICIDE().train(env, round(4000 / dt), seed=seed, progress=False)
        x = np.linspace(-1, 1, 21)
        return {"result": -np.polyfit(x, learned.policy(x[:, None])[:, 0], 1)[0]}

    def swing_up(seed):
        learned = DEICIDE().train(gymnasium.make("Pendulum-v1"), 12_000, seed=seed, progress=False)
        return {"result": played(learned, gymnasium.make("Pendulum-v1"), 30)}

    def from_a_log(seed):
        log = plants.logged_pushes(200_000, seed)
        learned = DEICIDE().evaluate(log, policy=lambda x: -x, seed=seed, progress=False)
        return {"result": max(sp.distance(learned.returns([x]), plants.pushed_law(x)) for x in (-0.5, 0.0, 0.5))}

    exact = linear.lq_regulator().gain
    for dt in (0.1, 0.01, 0.001):
        yield {"task": f"The regulator's gain of {exact:.3f}, `dt={dt}`"} | figures(gain, dt)
    yield {"task": "Pendulum-v1: the mean return"} | figures(swing_up)
    yield {"task": "A policy's law from another's log: the worst error"} | figures(from_a_log)


def cart_pole():
    def run(env, noise, seed):
        learned = DEICIDE(quantiles=11).train(env, 1_000_000, seed=seed, progress=False)
        law = learned.returns(np.zeros(4), learned.policy(np.zeros(4)))
        balanced = balanced_seconds(learned, noise)
        return {"balanced, of 10 s": balanced, "mean at rest": law.mean(), "its deviation": law.std()}

    for label, noise in (("With", 1.0), ("Without", 0.0)):
        env = cartpole.model.replace(params={"noise": noise}).to_gymnasium(cartpole.dt, over=(-0.05, 0.05))
        yield {"noise": label} | figures(run, env, noise)


def munos():
    def run(agent, seed):
        env = families.munos()[0].to_gymnasium(0.001, over=(0, 1))
        learned = agent.train(env, 4_000_000, updates=10_000, seed=seed, progress=False)
        starts = (0.05, 0.15, 0.25, 0.75, 0.85, 0.95)
        errors = [sp.distance(learned.returns(x, learned.policy(x)), barriers.munos(x0=x)) for x in starts]
        return {"switch": np.mean(learned.policy(np.linspace(0, 1, 2001)) == 0), "worst error": max(errors)}

    sizes = {"quantiles": 51, "replay": 4_000_000}
    agents = {
        "`DEICIDE`": DEICIDE(**sizes),
        "The same, in generator form": DEICIDE(form="generator", **sizes),
        "`QuantileTD`": QuantileTD(**sizes),
    }
    for label, agent in agents.items():
        yield {"agent": label} | figures(run, agent, seeds=FEWER_SEEDS)


def evaluation():
    def run(agent, seed):
        env = families.ou()[0].to_gymnasium(0.01)
        learned = agent.train(env, 1_000_000, updates=10_000, seed=seed, progress=False)
        errors = [sp.distance(learned.returns(x, 0), linear.ou_linear(s=1.0, x0=x)) for x in (-1.0, 0.0, 1.0)]
        return {"worst error": max(errors)}

    for agent in (DEICIDE(), SketchDQN()):
        yield {"agent": f"`{type(agent).__name__}`"} | figures(run, agent, seeds=FEWER_SEEDS)


def games():
    def classic(seed):
        learned = SketchDQN().train(gymnasium.make("CartPole-v1"), 60_000, seed=seed, progress=False)
        return {"result": played(learned, gymnasium.make("CartPole-v1"), 20)}

    def breakout(agent, seed):
        env = gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2000)
        learned = agent.train(env, 100_000, updates=25_000, seed=seed, progress=False)
        return {"result": played(learned, env, 50)}

    def atari(seed):
        gymnasium.register_envs(ale_py)
        env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", frameskip=1))
        env = gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.ClipReward(env, -1, 1), 4)
        learned = SketchDQN.atari().train(env, 1200, updates=300, seed=seed, progress=False)
        first, last = learned.curve.loss.dropna().iloc[[0, -1]]
        return {"result": last / first}

    yield {"task": "CartPole-v1, 60,000 steps", "agent": "`SketchDQN`"} | figures(classic, seeds=FEWER_SEEDS)
    shared = {"batch": 32, "learning_rate": 1e-3, "lag": 100, "exploration": 0.05}
    for agent in (SketchDQN(support=(-1, 15), **shared), QuantileTD(**shared)):
        row = {"task": "MinAtar Breakout, 100,000 steps", "agent": f"`{type(agent).__name__}`"}
        yield row | figures(breakout, agent, seeds=FEWER_SEEDS)
    row = {"task": "Atari Breakout, 300 updates: last loss over first", "agent": "`SketchDQN`"}
    yield row | figures(atari, seeds=1)
