"""What the agents learn, over several seeds.

python -m benchmarks.agents [--seeds N] [munos] [ou] [cartpole] [gym] [regulator] [pendulum] [log] [minatar] [atari]

`minatar` needs the `bench` extra, and `atari` the `atari` extra.
"""

import argparse
import time

import gymnasium
import numpy as np

import sdeprob as sp
from benchmarks import plants
from models import cartpole
from models import regulator as regulators
from sdeprob.agents import DEICIDE, QuantileTD, SketchDQN
from tests import families
from tests.exact import barriers, linear

FORMS = ("differences", "generator")


def report(label, seeds, run):
    """`run` gives named figures for a seed."""
    rows, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        rows.append(run(seed))
        seconds.append(time.perf_counter() - start)
    print(f"{label}: at most {max(seconds):.0f} s a run")
    for name in rows[0]:
        values = [row[name] for row in rows]
        each = " ".join(f"{value:.4g}" for value in values)
        print(f"  {name:12} {np.mean(values):.4g} ± {np.std(values):.2g}   ({each})", flush=True)


def played(learned, env, episodes, figure=lambda reward, info: reward):
    """The mean over greedy episodes of the sum of a figure."""
    total = 0.0
    for episode in range(episodes):
        observation, is_over = env.reset(seed=1000 + episode)[0], False
        while not is_over:
            observation, reward, terminated, truncated, info = env.step(learned.policy(observation))
            total, is_over = total + figure(reward, info), terminated or truncated
    return total / episodes


def munos(seeds):
    def run(agent, dt, seed):
        env, x = families.munos()[0].to_gymnasium(dt, over=(0, 1)), np.linspace(0, 1, 2001)
        learned = agent.train(env, round(4000 / dt), updates=10_000, seed=seed, progress=False)
        starts, goes_left = (0.05, 0.15, 0.25, 0.75, 0.85, 0.95), learned.policy(x) == 0
        errors = [sp.distance(learned.returns(at, learned.policy(at)), barriers.munos(x0=at)) for at in starts]
        wrong = np.mean(goes_left != (x < barriers.munos_kink(gamma=0.3)))
        return {"switch": goes_left.mean(), "wrong way": wrong, "worst error": max(errors)}

    runs = [(DEICIDE(quantiles=51, form=form, replay=4_000_000), 0.001) for form in FORMS]
    for agent, dt in runs + [(QuantileTD(quantiles=51, replay=4_000_000), dt) for dt in (0.1, 0.01, 0.001)]:
        report(f"Munos, dt={dt}, {agent}", seeds, lambda seed, agent=agent, dt=dt: run(agent, dt, seed))


def ou(seeds):
    def run(agent, seed):
        errors = {}
        for sigma in (0.3, 1.0):
            env = families.ou(s=sigma)[0].to_gymnasium(0.01)
            learned = agent.train(env, 1_000_000, updates=10_000, seed=seed, progress=False)
            pairs = ((learned.returns(x, 0), linear.ou_linear(s=sigma, x0=x)) for x in (-sigma, 0.0, sigma, 1.0))
            errors[f"σ = {sigma}"] = max(sp.distance(*pair) for pair in pairs)
        return errors

    for agent in (*(DEICIDE(form=form) for form in FORMS), SketchDQN()):
        report(f"OU, worst error, {agent}", seeds, lambda seed, agent=agent: run(agent, seed))


def noisy_cartpole(seeds):
    def run(noise, seed):
        model, near = cartpole.model.replace(params={"noise": noise}), (-0.05, 0.05)
        env, trial = (model.to_gymnasium(cartpole.dt, over=near, until=until) for until in (None, 10))
        learned = DEICIDE(quantiles=11).train(env, 500_000, updates=15_000, seed=seed, progress=False)
        law = learned.returns(np.zeros(4), learned.policy(np.zeros(4)))
        seconds = played(learned, trial, 5, lambda _, info: info["dt"])
        return {"seconds of 10": seconds, "mean": law.mean(), "std": law.std()}

    for noise in (1.0, 0.0):
        report(f"cart-pole, noise={noise}", seeds, lambda seed, noise=noise: run(noise, seed))


def gym(seeds):
    def run(seed):
        learned = SketchDQN().train(gymnasium.make("CartPole-v1"), 60_000, seed=seed, progress=False)
        return {"score": played(learned, gymnasium.make("CartPole-v1"), 20)}

    report("CartPole-v1, SketchDQN()", seeds, run)


def regulator(seeds):
    def run(dt, seed):
        env = regulators.model.to_gymnasium(dt, over=(-2, 2))
        learned = DEICIDE().train(env, round(4000 / dt), seed=seed, progress=False)
        x = np.linspace(-1, 1, 21)
        return {"gain": -np.polyfit(x, learned.policy(x[:, None])[:, 0], 1)[0]}

    print("the exact gain is", linear.lq_regulator().gain)
    for dt in (0.1, 0.01, 0.001):
        report(f"regulator, dt={dt}", seeds, lambda seed, dt=dt: run(dt, seed))


def pendulum(seeds):
    def run(seed):
        learned = DEICIDE().train(gymnasium.make("Pendulum-v1"), 12_000, seed=seed, progress=False)
        return {"score": played(learned, gymnasium.make("Pendulum-v1"), 30)}

    report("Pendulum-v1, DEICIDE()", seeds, run)


def log(seeds):
    def run(seed):
        learned = DEICIDE().evaluate(
            plants.logged_pushes(200_000, seed), policy=lambda x: -x, seed=seed, progress=False
        )
        return {"worst error": max(sp.distance(learned.returns([x]), plants.pushed_law(x)) for x in (-0.5, 0.0, 0.5))}

    report("a log with continuous actions", seeds, run)


def minatar(seeds):
    from minatar.gym import BaseEnv

    def run(agent, seed):
        env = gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2000)
        learned = agent.train(env, 100_000, updates=25_000, seed=seed, progress=False)
        return {"score": played(learned, env, 50)}

    shared = {"batch": 32, "learning_rate": 1e-3, "lag": 100, "exploration": 0.05}
    for agent in (SketchDQN(support=(-1, 15), **shared), QuantileTD(**shared)):
        report(f"MinAtar Breakout, {agent}", seeds, lambda seed, agent=agent: run(agent, seed))


def atari(_):
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", frameskip=1))
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.ClipReward(env, -1, 1), 4)
    start = time.perf_counter()
    learned = SketchDQN.atari().train(env, 1200, updates=300, progress=False)
    first, last = learned.curve.loss.dropna().iloc[[0, -1]]
    print(f"Atari Breakout, 300 updates in {time.perf_counter() - start:.0f} s: loss {first:.3g}, then {last:.3g}")


if __name__ == "__main__":
    parts = {"munos": munos, "ou": ou, "cartpole": noisy_cartpole, "gym": gym}
    parts |= {"regulator": regulator, "pendulum": pendulum, "log": log, "minatar": minatar, "atari": atari}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.seeds)
