"""A periodic component is wrapped for every function and in every output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal

import sdeprob as sp
from tests.sweeps import swept

# Its mean return is `Re e^{ix} / (β + 1/2 - 2i)`. The reward is the cosine only within the period.
WHEEL = sp.Model(
    x0=0.0,
    drift=2.0,
    diffusion=1.0,
    reward=lambda x: jnp.where(abs(x) <= np.pi + 1e-9, jnp.cos(x), 100.0),
    discount_rate=1.0,
    boundaries=[sp.Periodic(-np.pi, np.pi)],
)
FEW = sp.MonteCarlo(paths=8, steps=4)
SOLVERS = [sp.MonteCarlo(), sp.HJB(), sp.JKO(form="generator")]


@pytest.mark.parametrize("solver", swept(SOLVERS, quick=SOLVERS[:1]), ids=repr)
def test_the_mean_on_a_circle(solver):
    starts = np.array([0.5, 3.0, 0.5 + 2 * np.pi])
    returns = WHEEL.evaluate_returns(starts, solver=solver, tol=0.03)
    assert returns.mean() == pytest.approx((np.exp(1j * starts) / (1.5 - 2j)).real, abs=0.006)


def test_paths_and_observations_are_wrapped():
    model = sp.Model(x0={"a": [0.0, 0.5], "b": 0.0}, drift=1.0, boundaries=[sp.Periodic(0, 1, on="a")], horizon=9.0)
    states = model.simulate([2.25], paths=1).states
    assert [*states["a"].ravel(), states["b"].item()] == pytest.approx([0.25, 0.75, 2.25])
    env = model.replace(actions=[0.0, 1.0]).to_gymnasium(dt=1.25)
    env.reset(seed=0)
    assert env.step(0)[0][:3] == pytest.approx([0.25, 0.75, 1.25], abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sp.Periodic(1.0, 1.0), "low below high"),
        (lambda: WHEEL.replace(x0=np.zeros(2), reward=0.0), "must pick one"),
        (lambda: WHEEL.replace(boundaries=[sp.Periodic(0, 1), sp.Periodic(0, 2)]), "two Periodic"),
        (lambda: WHEEL.replace(boundaries=[sp.Periodic(0, 1), sp.Absorb(above=0.5)]), "x is Periodic"),
        (lambda: WHEEL.replace(track={"high": sp.Max()}), "x is Periodic"),
        (lambda: WHEEL.replace(nonnegative=True), "x is Periodic"),
        (lambda: WHEEL.replace(drift=lambda k: k, params={"k": Normal()}).fit(np.zeros(9), 1.0), "unwrap"),
        (
            lambda: jax.grad(lambda x: WHEEL.evaluate_returns(x, solver=FEW).mean())(0.0),
            "Periodic",
        ),
    ],
)
def test_what_does_not_go_with_it_is_refused(call, message):
    with pytest.raises((sp.ModelError, sp.SolverError), match=message):
        call()
