"""Every feature against every solver: it is right, it warns, or it is refused. docs/features.md has the outcomes."""

import re
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal
from scipy import stats

import sdeprob as sp
from tests import ROOT, families, pages
from tests.user_solvers import Euler

PAGE, TOL = ROOT / "docs" / "features.md", 0.05
SOLVERS = [sp.MonteCarlo, sp.HJB, sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin, sp.NeuralQuantiles, Euler]
Z = stats.norm.ppf(families.LEVELS)
FIRST, SECOND = np.random.default_rng(0).normal(0, 0.5**0.5, (2, 10**6))  # the halves of a Brownian path


def walk(outcomes, **changes):
    """A Brownian motion that pays where it is at time 1, with these changes; and the quantiles of the outcomes."""
    model = sp.Model(**{"x0": 0.0, "diffusion": 1.0, "horizon": 1.0, "terminal_reward": lambda x: x} | changes)
    return model, np.sort(outcomes) if len(outcomes) == len(Z) else np.quantile(outcomes, families.LEVELS)


def stopping():
    model, quantiles = walk(np.where(FIRST < 0, 0, FIRST + SECOND), boundaries=[sp.Stop(0.0, at=[0.5])])
    return model.optimize_policy(), quantiles


STEERED = {"drift": lambda action: action, "actions": sp.Interval(-2.0, 2.0)}
FEATURES = {
    "A discount, and no horizon": lambda: families.case("ou"),
    "A horizon": lambda: walk(Z),
    "A discount that follows the state": lambda: walk(
        np.exp(Z * 0.3 / 3**0.5 - 0.5), discount_rate=lambda x: 0.5 + 0.3 * x, terminal_reward=1.0
    ),
    "Correlated components": lambda: walk(3**0.5 * Z, x0=np.zeros(2), correlation=0.5, terminal_reward=jnp.sum),
    "Three components": lambda: walk(3**0.5 * Z, x0=np.zeros(3), terminal_reward=jnp.sum),
    "`nonnegative`": lambda: families.case("cir"),
    "Stratonovich noise": lambda: walk(np.exp(0.4 * Z), x0=1.0, diffusion=lambda x: 0.4 * x, calculus="stratonovich"),
    "A switch in time": lambda: walk(1.9**0.5 * Z, diffusion=lambda t: jnp.where(t < 0.7, 1.0, 2.0)),
    "A short pulse": lambda: walk(1.99**0.5 * Z, diffusion=lambda t: jnp.where(abs(t - 0.37) < 0.005, 10.0, 1.0)),
    "`Absorb`": lambda: families.case("two-barrier"),
    "`Reflect`": lambda: walk(abs(Z + 0.5), x0=0.5, boundaries=[sp.Reflect(below=0.0)]),
    "`Periodic`": lambda: walk(
        np.sin(3 + 0.5 * Z), x0=3.0, diffusion=0.5, terminal_reward=jnp.sin, boundaries=[sp.Periodic(-np.pi, np.pi)]
    ),
    "`Jumps`": lambda: families.case("shot-noise"),
    "`At`": lambda: walk(2.5**0.5 * Z, events=[sp.At([0.5], reward=lambda x: x)]),
    "`Absorb` on dates": lambda: walk(
        FIRST + SECOND * (FIRST < 0), boundaries=[sp.Absorb(above=0.0, at=[0.5], reward=lambda x: x)]
    ),
    "`Stop`, with its rule": stopping,
    "`track`": lambda: walk(abs(Z), track={"high": sp.Max()}, terminal_reward=lambda high: high),
    "Priors": lambda: walk(2**0.5 * Z, drift=lambda m: m, params={"m": Normal()}),
    "An uncertain `x0`": lambda: walk(2**0.5 * Z, x0=Normal()),
    "A random `terminal_reward`": lambda: walk(2**0.5 * Z, terminal_reward=lambda x: Normal(x)),
    "A policy": lambda: walk(Z + 1, **STEERED, policy=1.0),
    "A policy that reads `accrued`": lambda: walk(Z + 1.5, **STEERED, policy=lambda accrued: accrued, reward=1.0),
    "A held action": lambda: walk(Z + 1, **STEERED, policy=0.0),
    "Rewards as dicts": lambda: walk(Z + 1, terminal_reward=lambda x: {"a": x, "b": 1.0}),
    "No horizon and no discount": lambda: (
        families.geometric(-1.0, 0.5, 1.0),
        families.perpetuity(s=0.5)[1].quantile(families.LEVELS),
    ),
}


def outcome(model, quantiles, solver, **arguments):
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", sp.AccuracyWarning)
            returns = model.evaluate_returns(solver=solver, tol=TOL, budget=5, **arguments)
    except sp.SolverError as error:
        assert re.match(rf"{type(solver).__name__} cannot take this: .+ These can: sp.MonteCarlo", str(error))
        return "–"
    assert families.true_error(returns, quantiles) <= (TOL if returns.converged else 2 * returns.error), solver
    assert returns.converged or any(one.category is sp.AccuracyWarning for one in caught)
    return "yes" if returns.converged else "warns"


@pytest.mark.parametrize("feature", [pytest.param(name, marks=pages.MANUAL) for name in FEATURES])
def test_each_solver_is_right_or_says_why_not(feature):
    case, held = FEATURES[feature](), {"action": 2.0, "hold": 0.5} if feature == "A held action" else {}
    row = f"| {feature} | {' | '.join(outcome(*case, kind(), **held) for kind in SOLVERS)} |"
    text = PAGE.read_text(encoding="utf-8")
    (shown,) = (line for line in text.splitlines() if line.startswith(f"| {feature} |"))
    if pages.IS_REWRITING:
        PAGE.write_text(text.replace(shown, row), encoding="utf-8")
    assert pages.IS_REWRITING or row == shown
