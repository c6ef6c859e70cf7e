"""A budget that cannot meet the tolerance with ease is spent where the error is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import LogNormal
from scipy.linalg import solve_continuous_lyapunov

import sdeprob as sp
from sdeprob.solvers.monte_carlo.sizing import bias_goal


@pytest.mark.parametrize(("step_error", "sampling_error"), [(0.02, 0.01), (0.05, 0.02), (0.1, 0.015)])
def test_steps_are_bought_only_while_they_gain_more_than_the_paths_that_they_cost(step_error, sampling_error):
    factors = np.linspace(1, 4, 3001)
    best = factors[np.argmin(step_error / factors**2 + sampling_error * factors**0.5)]
    goal = bias_goal(1e-3, step_error, sampling_error, steps_cost_paths=True)
    assert goal == pytest.approx(sampling_error * best**0.5, rel=1e-3)


def test_a_target_gets_more_steps_where_a_few_draws_of_a_prior_make_them_unstable():
    model = sp.Model(
        x0=3.0,
        drift=lambda x, kappa: -kappa * x,
        diffusion=1.0,
        horizon=30.0,
        reward=lambda t, x: jnp.where(t > 10, x**2 / 20, 0.0),
        params={"kappa": LogNormal(0.0, 0.3)},
    )
    returns = model.evaluate_returns(target=sp.Mean(), rtol=0.01)
    assert returns.converged
    # The start is forgotten by t = 10, so the mean is that of the stationary variance, 1 / (2 kappa).
    assert returns.mean() == pytest.approx(np.exp(0.3**2 / 2) / 2, rel=0.01)


def linearised_value(plant):
    """Returns the mean return of the closed loop, linearised about the upright pole, from Lyapunov's equation."""
    upright = np.zeros(4)
    dynamics = np.asarray(jax.jacfwd(lambda x: plant.drift(x, plant.network(x)))(upright), float)
    rewards = np.asarray(jax.hessian(lambda x: plant.reward(x, plant.network(x)))(upright), float) / 2
    form = solve_continuous_lyapunov((dynamics - plant.DISCOUNT_RATE / 2 * np.eye(4)).T, -rewards)
    return plant.START @ form @ plant.START + np.trace(plant.NOISE.T @ form @ plant.NOISE) / plant.DISCOUNT_RATE


@pytest.mark.verify
def test_the_cart_pole_under_a_network_converges_at_the_defaults():
    from models import balancing

    returns = balancing.model.evaluate_returns()
    assert returns.converged
    # The angle stays within about 0.1, so the terms that linearising drops are a few per cent of the rest at most.
    assert returns.mean() == pytest.approx(linearised_value(balancing), rel=0.03)
