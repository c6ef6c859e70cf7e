"""Models for the solvers on scattered states, with starts, and with exact laws or far finer Monte Carlo.

python -m tests.smooth_models [NAME ...]    # stores that Monte Carlo again
"""

import json
import sys
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Exponential, Normal, Uniform
from scipy import stats
from scipy.special import expit

import sdeprob as sp
from tests import DATA, families
from tests.exact import linear

STORED = DATA / "smooth_quantiles.json"
RANKS = np.unique(np.rint(3999 * expit(np.linspace(-8.3, 8.3, 300))).astype(int))  # of the levels that are stored


def quadratic(d):
    model = families.quadratic(theta=0.8, s=0.6, beta=0.7, d=d)[0]
    starts = np.random.default_rng(0).uniform(-1, 1, (3, d)) * [[1], [1.5], [0.2]]
    return model, starts[:, 0] if d == 1 else starts


def quadratic_law(x, **rest):
    return linear.lq_cost(**{"theta": 0.8, "s": 0.6, "beta": 0.7} | rest, x0=np.sqrt(np.mean(x**2)), d=np.size(x))


def double_well():
    model = sp.Model(x0=0.0, drift=lambda x: x - x**3, diffusion=0.8, reward=lambda x: x, discount_rate=0.5)
    return model, np.array([-0.9, 0.1, 0.6])


def pendulum():
    model = sp.Model(
        x0=np.zeros(2),
        drift=lambda x: jnp.array([x[1], -jnp.sin(x[0]) - x[1]]),
        diffusion=np.array([0.0, 0.6]),
        reward=lambda x: jnp.cos(x[0]),
        discount_rate=0.5,
    )
    return model, np.array([[0.3, -0.5], [-0.9, -0.9], [0.0, 0.0]])


def duffing():
    def drift(x):
        q, p = x[:2], x[2:]
        return jnp.concatenate([p, -q - 0.5 * q**3 - 0.8 * p + 0.4 * (q[::-1] - q)])

    noise = np.array([0, 0, 0.7, 0.7])
    model = sp.Model(x0=np.zeros(4), drift=drift, diffusion=noise, reward=lambda x: x @ x, discount_rate=0.5)
    return model, np.random.default_rng(0).uniform(-1, 1, (3, 4))


def heston(**rest):
    model = sp.Model(
        x0={"s": 1.0, "v": 0.04},
        drift=lambda s, v: {"s": 0.03 * s, "v": 1.5 * (0.04 - v)},
        diffusion=lambda s, v: {"s": s * jnp.sqrt(v), "v": 0.3 * jnp.sqrt(v)},
        correlation=-0.7,
        nonnegative="v",
        reward=lambda s: s,
        **rest,
    )
    return model, {"s": np.array([1.0, 0.8, 1.2]), "v": np.array([0.04, 0.02, 0.09])}


def jumps():
    model = sp.Model(
        x0=np.zeros(3),
        drift=lambda x: 0.3 * jnp.roll(x, 1) - x,
        diffusion=0.3,
        jumps=[sp.Jumps(1.0, size=Uniform(0.0, 1.0), on=0)],
        reward=lambda x: x @ x,
        discount_rate=0.8,
    )
    return model, np.array([[0.0, 0.0, 0.0], [1.0, -0.5, 0.3]])


def shot_noise():
    """It has no diffusion, and its return is `x / 2` plus a gamma law with the shape 3 and the scale 1/4."""
    jumps = [sp.Jumps(3.0, size=Exponential(2.0))]
    model = sp.Model(x0=0.0, drift=lambda x: -x, jumps=jumps, reward=lambda x: x, discount_rate=1.0)
    return model, np.array([0.0, 1.5])


def self_exciting():
    """The rate of its jumps follows the state, and each jump costs its size."""
    model = sp.Model(
        x0=np.zeros(5),
        drift=lambda x: 0.5 * jnp.sin(jnp.roll(x, 1)) - x,
        diffusion=0.3,
        jumps=[sp.Jumps(lambda x: 1 + jnp.tanh(x[1]), size=Exponential(2.0), on=0, reward=lambda size: -size)],
        reward=lambda x: x @ x - x[2],
        discount_rate=0.7,
    )
    return model, np.random.default_rng(0).uniform(-1, 1, (2, 5))


def common_shocks():
    """All twenty components jump at once."""
    model = sp.Model(
        x0=np.zeros(20),
        drift=lambda x: 0.3 * jnp.tanh(jnp.roll(x, 1)) - x,
        diffusion=0.2,
        jumps=[sp.Jumps(1.5, size=Normal(np.full(20, 0.1), 0.3))],
        reward=lambda x: jnp.mean(x**2) + 0.2 * x[0],
        discount_rate=0.7,
    )
    return model, np.random.default_rng(0).uniform(-1, 1, (2, 20))


def merton():
    model = sp.Model(
        x0=0.0,
        drift=0.03,
        diffusion=0.2,
        jumps=[sp.Jumps(1.0, size=Normal(-0.1, 0.15))],
        reward=lambda x: jnp.exp(x),
        discount_rate=0.05,
        horizon=1.0,
    )
    return model, np.array([0.0, 0.3])


def ring(d):
    """A ring of nonlinear components, whose mean return is no polynomial."""
    model = sp.Model(
        x0=np.zeros(d),
        drift=lambda x: 0.6 * jnp.sin(jnp.roll(x, 1)) - x - 0.1 * x**3,
        diffusion=0.5,
        reward=lambda x: jnp.sum(x + 0.5 * x**2) / d**0.5 + jnp.cos(jnp.sum(x) / d**0.5),
        discount_rate=1.0,
    )
    return model, np.random.default_rng(0).uniform(-1, 1, (2, d))


def random_model(rng, d, horizon=None):
    """With a nonlinear drift, noise and discount that follow the state, and a reward of three kinds."""
    skew = rng.normal(size=(d, d)) / d**0.5
    params = {
        "A": rng.uniform() * (skew - skew.T) - np.diag(rng.uniform(0.3, 1.5, d)),
        "W": rng.normal(size=(d, d)) * 1.5 / d**0.5,
        "S": np.diag(rng.uniform(0.3, 0.8, d)) + rng.normal(size=(d, d)) * 0.15 / d**0.5,
        "k": rng.uniform(0, [0.3, 0.7, 0.4, 0.3]),
        "c": rng.normal(size=(3, d)) / d**0.5,
        "beta": rng.uniform(0.5, 1.2),
    }
    model = sp.Model(
        x0=np.zeros(d),
        drift=lambda x, A, W, k: A @ x - k[0] * x**3 + k[1] * jnp.sin(W @ x),
        diffusion=lambda x, S, k: (1 + k[2] * jnp.tanh(x))[:, None] * S,
        reward=lambda x, c: c[0] @ x + c[1] @ x**2 + jnp.cos(2 * c[2] @ x),
        discount_rate=lambda x, k, beta: beta * (1 + k[3] * jnp.tanh(x[0])),
        horizon=horizon,
        terminal_reward=horizon and (lambda x, c: jnp.tanh(c[2] @ x)),
        params=params,
    )
    return model, rng.uniform(-1, 1, (2, d))


MODELS = {
    **{f"quadratic-{d}": partial(quadratic, d) for d in (1, 4, 10, 50)},
    "double-well": double_well,
    "pendulum": pendulum,
    "duffing": duffing,
    "heston": partial(heston, discount_rate=0.5),
    "heston-horizon": partial(heston, horizon=1.0),
    "jumps": jumps,
    "shot-noise": shot_noise,
    "jumps-5": self_exciting,
    "jumps-20": common_shocks,
    "merton": merton,
    "ring-10": partial(ring, 10),
    "ring-100": partial(ring, 100),
}


@cache
def case(name):
    """A model, its starts, and the midpoint quantiles from each: exact, or from far finer Monte Carlo."""
    model, starts = MODELS[name]()
    if name.startswith("quadratic"):
        return model, starts, np.array([quadratic_law(x).quantile(families.LEVELS) for x in starts])
    if name == "shot-noise":
        return model, starts, starts[:, None] / 2 + stats.gamma(3, scale=0.25).ppf(families.LEVELS)
    stored = json.loads(STORED.read_text())[name]
    return model, starts, np.array([np.interp(np.arange(4000), RANKS, row) for row in stored])


def true_errors(returns, quantiles):
    return np.array([families.true_error(*pair) for pair in zip(returns, quantiles, strict=True)])


def finely(name):
    model, starts = MODELS[name]()
    return model.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=0.003, budget=100).quantile(families.LEVELS)


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in MODELS if not name.startswith(("quadratic", "shot-noise"))]
    laws = {name: finely(name)[:, RANKS].round(6).tolist() for name in names}
    STORED.write_text(json.dumps(json.loads(STORED.read_text()) | laws))
