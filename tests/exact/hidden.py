"""Models drawn at random, each with a rare outcome that makes much of its mean, which is known exactly.

Each family takes a generator, the chance of the outcome, its share of the mean, and a dimension. It returns the model's
arguments. Beside the outcome each model pays something common, whose mean is 0.
"""

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from scipy import integrate, optimize, stats

import sdeprob as sp

BROWNIAN = {"x0": 0.0, "diffusion": 1.0, "horizon": 1.0}
WITH_A_COUNT = {"x0": {"x": 0.0, "n": 0.0}, "diffusion": {"x": 1.0}, "horizon": 1.0}


def basket(rng, chance, mean, d):
    weights = rng.normal(0.5, 1, d)
    correlation = rng.uniform(0, 0.8)
    deviation = np.sqrt((1 - correlation) * weights @ weights + correlation * weights.sum() ** 2)
    level = deviation * stats.norm.ppf(chance)
    model = {**BROWNIAN, "x0": np.zeros(d), "correlation": correlation if d > 1 else None}
    return model | {"terminal_reward": lambda x: x[0] + mean / chance * (weights @ x < level)}


def option_on_reverting_states(rng, chance, mean, d):
    rates = rng.uniform(0.2, 2, d)
    deviation = np.sqrt((-np.expm1(-2 * rates) / (2 * rates)).sum())
    score = stats.norm.isf(chance)
    size = mean / (deviation * (stats.norm.pdf(score) - score * chance))
    model = {**BROWNIAN, "x0": np.zeros(d), "drift": lambda x: -rates * x}
    return model | {"terminal_reward": lambda x: x[0] + size * jnp.maximum(x.sum() - score * deviation, 0)}


def any_component(rng, chance, mean, d):
    level = stats.norm.isf(-np.expm1(np.log1p(-chance) / d))
    return {**BROWNIAN, "x0": np.zeros(d), "terminal_reward": lambda x: x[0] + mean / chance * (x.max() > level)}


def outside_a_ball(rng, chance, mean, d):
    level = stats.chi2.isf(chance, d)
    return {**BROWNIAN, "x0": np.zeros(d), "terminal_reward": lambda x: x[0] + mean / chance * (x @ x > level)}


def two_at_once(rng, chance, mean, d):
    power = rng.uniform(0.3, 0.7)
    first, second = stats.norm.isf([chance**power, chance ** (1 - power)])
    model = {**BROWNIAN, "x0": np.zeros(max(d, 2))}
    return model | {"terminal_reward": lambda x: x[0] + mean / chance * ((x[0] > first) & (x[-1] < -second))}


def window(rng, chance, mean, d):
    centre = rng.uniform(-2, 2)
    half_width = chance / stats.norm.pdf(centre) / 2
    model = {**BROWNIAN, "x0": np.zeros(d)}
    return model | {"terminal_reward": lambda x: x[0] + mean / chance * (abs(x[-1] - centre) < half_width)}


def barrier(rng, chance, mean, d):
    level = stats.norm.isf(chance / 2)
    ending = sp.Absorb(above=level, reward=level + mean / chance)  # a stopped Brownian motion has the mean 0
    return {**BROWNIAN, "terminal_reward": lambda x: x, "boundaries": [ending]}


def time_beyond_a_level(rng, chance, mean, d):
    level = stats.norm.isf(chance)
    expected_time, _ = integrate.quad(lambda t: stats.norm.sf(level / np.sqrt(t)), 0, 1, epsabs=0)
    return {**BROWNIAN, "reward": lambda x: x + mean / expected_time * (x > level)}


def on_dates(rng, chance, mean, d):
    level = stats.norm.isf(chance)
    dates = np.sort(np.r_[rng.uniform(0.5, 0.95, 3), 0.98])
    size = mean / stats.norm.sf(level / np.sqrt(dates)).sum()
    return {**BROWNIAN, "events": [sp.At(dates, reward=lambda x: x + size * (x > level))]}


def _positive_law(rng):
    """Returns one law as NumPyro has it, and as SciPy does."""
    laws = [
        (dist.LogNormal(0.0, 0.7), stats.lognorm(0.7)),
        (dist.Exponential(2.0), stats.expon(scale=0.5)),
        (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
        (dist.Weibull(1.0, 1.5), stats.weibull_min(1.5)),
        (dist.Pareto(1.0, 4.0), stats.pareto(4)),
    ]
    return laws[rng.integers(len(laws))]


def prior(rng, chance, mean, d):
    law, exact = _positive_law(rng)
    level = exact.isf(chance)
    return {**BROWNIAN, "params": {"k": law}, "terminal_reward": lambda x, k: x + mean / chance * (k > level)}


def uncertain_start(rng, chance, mean, d):
    deviation = rng.uniform(0.5, 3)
    level = np.hypot(deviation, 1) * stats.norm.isf(chance)
    model = {**BROWNIAN, "x0": dist.Normal(0.0, deviation)}
    return model | {"terminal_reward": lambda x: x + jnp.where(x > level, mean / chance, 0)}


def large_jump(rng, chance, mean, d):
    law, exact = _positive_law(rng)
    rate = rng.uniform(0.2, 2)
    level = exact.isf(chance / rate)
    jumps = sp.Jumps(rate, law, on="n", reward=lambda size: mean / chance * (size > level))
    return {**WITH_A_COUNT, "terminal_reward": lambda x: x, "jumps": [jumps]}


def many_jumps(rng, chance, mean, d):
    count = int(rng.integers(2, 7))
    rate = optimize.brentq(lambda rate: stats.poisson.logsf(count - 1, rate) - np.log(chance), 1e-6, 5, xtol=1e-14)
    model = {**WITH_A_COUNT, "jumps": [sp.Jumps(rate, 1.0, on="n")]}
    return model | {"terminal_reward": lambda x, n: x + mean / chance * (n >= count)}


def mixture(rng, chance, mean, d):
    choice = dist.Categorical(np.array([0.5, chance, 0.5 - chance]))

    def payment(x):
        return dist.MixtureSameFamily(choice, dist.Normal(jnp.array([x, mean / chance, -x])))

    return {**BROWNIAN, "terminal_reward": payment}


FAMILIES = [
    basket,
    option_on_reverting_states,
    any_component,
    outside_a_ball,
    two_at_once,
    window,
    barrier,
    time_beyond_a_level,
    on_dates,
    prior,
    uncertain_start,
    large_jump,
    many_jumps,
    mixture,
]


def random_model(number):
    """Returns the model with this number, its mean and a description. The families take turns."""
    rng = np.random.default_rng(number)
    family = FAMILIES[number % len(FAMILIES)]
    chance = 10 ** rng.uniform(-9, -4)
    mean = rng.choice([-1, 1]) * 10 ** rng.uniform(-1, 0.5)
    model = sp.Model(**family(rng, chance, mean, round(100 ** rng.uniform())))
    dimension = model._layout.size
    return model, mean, f"{family.__name__}, chance {chance:.0e}, d = {dimension}"
