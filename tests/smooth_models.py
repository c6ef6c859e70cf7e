"""Models for the solvers on scattered states, with starts, and with exact laws or far finer Monte Carlo.

python -m tests.smooth_models    # stores that Monte Carlo again
"""

import json
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Uniform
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
}


@cache
def case(name):
    """A model, its starts, and the midpoint quantiles from each: exact, or from far finer Monte Carlo."""
    model, starts = MODELS[name]()
    if name.startswith("quadratic"):
        return model, starts, np.array([quadratic_law(x).quantile(families.LEVELS) for x in starts])
    stored = json.loads(STORED.read_text())[name]
    return model, starts, np.array([np.interp(np.arange(4000), RANKS, row) for row in stored])


def true_errors(returns, quantiles):
    return np.array([families.true_error(*pair) for pair in zip(returns, quantiles, strict=True)])


def finely(name):
    model, starts = MODELS[name]()
    return model.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=0.003, budget=100).quantile(families.LEVELS)


if __name__ == "__main__":
    laws = {name: finely(name)[:, RANKS].round(6).tolist() for name in MODELS if not name.startswith("quadratic")}
    STORED.write_text(json.dumps(laws))
