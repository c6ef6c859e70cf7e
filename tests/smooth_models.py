"""Diffusions whose returns have smooth laws, with starts, and references that use none of the project's solvers."""

from functools import cache, partial

import jax.numpy as jnp
import numpy as np

import sdeprob as sp
from tests import families
from tests.exact import linear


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


MODELS = {
    **{f"quadratic-{d}": partial(quadratic, d) for d in (1, 4, 10, 50)},
    "double-well": double_well,
    "pendulum": pendulum,
    "duffing": duffing,
    "heston": partial(heston, discount_rate=0.5),
    "heston-horizon": partial(heston, horizon=1.0),
}


@cache
def case(name):
    """A model, its starts, and the midpoint quantiles from each: exact, or from far finer Monte Carlo."""
    model, starts = MODELS[name]()
    if name.startswith("quadratic"):
        return model, starts, np.array([quadratic_law(x).quantile(families.LEVELS) for x in starts])
    fine = model.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=0.003, budget=100, progress=False)
    return model, starts, fine.quantile(families.LEVELS)


def true_errors(returns, quantiles):
    return np.array([families.true_error(*pair) for pair in zip(returns, quantiles, strict=True)])
