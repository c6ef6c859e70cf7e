"""Rare events whose chances are known. A case has a function from a seed to a chance and its bar, and the truth."""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Exponential, Pareto, TransformedDistribution
from numpyro.distributions.transforms import AffineTransform
from scipy.linalg import expm
from scipy.stats import norm

import sdeprob as sp
from tests.exact.jumps import ruin_with_pareto_claims

EXPONENTIAL = TransformedDistribution(Exponential(1.0), AffineTransform(0.0, -1.0))
PARETO = TransformedDistribution(Pareto(2.0, 3.0), AffineTransform(2.0, -1.0))
GAUSSIAN = sp.Model(x0=np.zeros(10), drift=lambda x: -x, diffusion=1.0, reward=lambda x: x.sum(), horizon=2.0)
DEVIATION = (10 * (2 + 2 * np.expm1(-2) - np.expm1(-4) / 2)) ** 0.5
WELL = sp.Model(
    x0=-1.0, drift=lambda x: x - x**3, diffusion=0.19, boundaries=[sp.Absorb(above=0.5, name="out")], horizon=10.0
)
# The second route is the rarer by far at every moderate loss, and as likely as the first at 7.
ROUTES = sp.Model(
    x0=np.zeros(2),
    diffusion=np.array([1.0, 3.0]),
    horizon=1.0,
    terminal_reward=lambda x: jnp.maximum(x[0] + 2, 5 * x[1] - 68),
)


def insurer(capital, premium=1.2, claims=EXPONENTIAL):
    ruin = sp.Absorb(below=0.0, name="ruin")
    return sp.Model(x0=capital, drift=premium, jumps=[sp.Jumps(1.0, claims)], boundaries=[ruin])


def escape_on_a_grid(nodes=600):
    """Of `WELL`, by a chain with exponentially fitted rates."""
    x = np.linspace(-2.5, 0.5, nodes + 1)
    rises, rate = np.diff(x**4 / 4 - x**2 / 2) / (0.19**2 / 2), 0.19**2 / 2 / (x[1] - x[0]) ** 2
    generator = np.diag(rate * rises / np.expm1(rises), 1) + np.diag(rate * -rises / np.expm1(-rises), -1)
    generator[-1] = 0
    return expm(10 * (generator - np.diag(generator.sum(1))))[nodes // 2, -1]


def _ending(model, name):
    def find(seed):
        ends = model.exit_times(target=name, rtol=0.05, seed=seed, progress=False)
        return ends.probability(name), ends.probability_error(name)

    return find


def _tail(model, level):
    def find(seed):
        returns = model.evaluate_returns(target=sp.Probability(above=level), rtol=0.05, seed=seed, progress=False)
        return returns.sf(level), returns.error

    return find


MODELS = {"ruin at 1e-8": insurer(110.0), "Gaussian, d = 10": GAUSSIAN}
CASES = {
    "ruin at 0.37": (_ending(insurer(5.0), "ruin"), lambda: np.exp(-5 / 6) / 1.2),
    "ruin at 1e-4": (_ending(insurer(54.0), "ruin"), lambda: np.exp(-9) / 1.2),
    "ruin at 1e-8": (_ending(insurer(110.0), "ruin"), lambda: np.exp(-110 / 6) / 1.2),
    "Pareto ruin": (_ending(insurer(285.0, 1.5, PARETO), "ruin"), lambda: ruin_with_pareto_claims(285.0, 1.5)),
    "Gaussian, d = 10": (_tail(GAUSSIAN, 5.6 * DEVIATION), lambda: norm.sf(5.6)),
    "double well": (_ending(WELL, "out"), escape_on_a_grid),
    "two routes": (_tail(ROUTES, 7.0), lambda: 2 * norm.sf(5)),
}
