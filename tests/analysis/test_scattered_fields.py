"""Fields past two dimensions: their errors at each state, their endings, and reading them in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from tests import DATA, families, plants
from tests.smooth_models import true_errors

unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")


def test_a_field_is_a_critic_in_jax():
    field = sp.load(DATA / "generator_field_format_2.nc")
    value, slope = jax.jit(jax.value_and_grad(lambda x: field(x).cvar(0.1)))(0.7)
    assert value == pytest.approx(field(0.7).cvar(0.1), rel=1e-3)
    assert slope == pytest.approx((field(0.71).cvar(0.1) - field(0.69).cvar(0.1)) / 0.02, rel=0.01)
    errors = jax.jit(jax.vmap(lambda x: field(x).error))(jnp.array([0.7, 1.5]))
    assert errors[0] == pytest.approx(field(0.7).error, rel=0.05) and errors[1] == np.inf


@pytest.mark.verify
@unrefined
@pytest.mark.parametrize(
    "solver", [sp.JKO(form="generator", basis=32, steps=8), sp.NeuralQuantiles(iterations=600)], ids=repr
)
def test_a_field_has_gradients_in_the_state_and_the_time(solver):
    model = sp.Model(x0=np.zeros(3), diffusion=1.0, reward=lambda x: x.sum(), horizon=1.0)
    field = model.solve(solver, over=(-1, 1), tol=0.1)
    by_state, by_time = jax.jit(jax.grad(lambda x, t: field(x, t).mean(), (0, 1)))(jnp.full(3, 0.3), 0.25)
    assert np.r_[by_state, by_time] == pytest.approx([0.75, 0.75, 0.75, -0.9], abs=0.15)


@pytest.mark.verify
@unrefined
def test_a_start_near_a_small_feature_is_right_or_says_that_it_is_not():
    def reward(x):
        return x.sum() - 3.0 * ((x[0] > 1) & (x[1] < -1) & (x[2] > 1))

    model = sp.Model(x0=np.zeros(3), drift=lambda x: -x, diffusion=0.4, discount_rate=1.0, reward=reward)
    field = model.solve(sp.JKO(form="generator", basis=256, steps=24, particles=16), over=(-1.5, 1.5), tol=0.03)
    starts = np.random.default_rng(0).uniform(0.6, 1.5, (12, 3)) * [1, -1, 1]
    starts = np.r_[starts, -starts[:3]]
    returns = field(starts)
    truth = model.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=0.02)
    distances = sp.distance(returns, truth)
    assert (distances < 2 * returns.error + truth.error).all()
    assert returns.error[12:].max() < returns.error[:12].min() / 3 and distances.max() < field.error


@pytest.mark.verify
@unrefined
def test_a_cart_pole_with_a_crash(tmp_path):
    model = plants.cart_pole(boundaries=[plants.CRASH])
    model.solve(over=(-plants.REGION, plants.REGION), tol=0.1).save(tmp_path / "field.nc")
    field = sp.load(tmp_path / "field.nc")
    returns = field(plants.unseen_starts())
    errors = true_errors(returns, plants.true_quantiles("crash"))
    assert np.median(errors) < 0.1 and (errors < 2 * returns.error + 0.04).all()  # the stored laws err by 0.04
    assert returns.quantile(1 - 1e-9).max() <= 0
    lower_tail = returns[0].plot().axes[2]
    assert lower_tail.get_yscale() == "log" and lower_tail.get_xlim()[0] < -3
    assert field.plot().axes[2].get_xlabel() == "start x[2]\nat x[0] = 0, x[1] = 0, x[3] = 0"


@pytest.mark.verify
@unrefined
@pytest.mark.parametrize("kind", [sp.JKO, sp.SketchDP, sp.SVGD, sp.Langevin])
def test_each_solver_gives_a_field_with_an_ending(kind):
    """The first component meets its barrier as in one dimension, where `HJB` gives the law."""
    parts = {"drift": lambda x: -x, "diffusion": 1.0, "discount_rate": 0.5}
    line = sp.Model(x0=0.0, reward=lambda x: x, boundaries=[sp.Absorb(above=2.0, reward=-6.0)], **parts)
    barrier = sp.Absorb(above=2.0, on=0, reward=-6.0)
    model = sp.Model(x0=np.zeros(3), reward=lambda x: x[0], boundaries=[barrier], **parts)
    sizes = {"features": 24} if kind is sp.SketchDP else {"particles": 32 if kind is sp.Langevin else 512}
    field = model.solve(kind(basis=32, steps=32, **sizes), over=(-1, 1), tol=0.1)
    starts = np.array([[-0.8, 0.5, 0.0], [0.1, -0.3, 0.7], [0.9, 0.0, 0.0]])
    distances = sp.distance(field(starts), line.evaluate_returns(starts[:, 0], solver=sp.HJB()))
    assert isinstance(field.solver, kind) and (distances < np.minimum(0.1, 2 * field(starts).error)).all()
    assert jax.jit(lambda x: field(x).mean())(starts) == pytest.approx(field(starts).mean(), abs=1e-3)


@pytest.mark.verify
@unrefined
def test_a_field_of_exit_times_with_no_discount():
    model, quantiles = families.case("ball-5d")
    returns = model.solve(sp.JKO(basis=64, steps=16, particles=512), over=(-0.3, 0.3), tol=0.1)(np.zeros(5))
    assert families.true_error(returns, quantiles) < min(0.1, 2 * returns.error)


def test_a_mixture_of_format_3_opens():
    """The file holds the discount at which a Brownian motion in the first component passes 1, with a rate of 1."""
    returns = sp.load(DATA / "mixture_field_format_3.nc")(np.array([0.2, 0.0, 0.0]))
    assert returns.mean() == pytest.approx(np.exp(-0.8 * 2**0.5), abs=0.015)
    assert 0 <= returns.quantile(1e-9) < returns.quantile(1 - 1e-9) <= 1


def test_a_lower_tail_is_plotted_on_a_log_scale():
    draws = stats.norm.ppf(families.LEVELS)
    plain = sp.Returns.from_draws(draws)
    crashing = sp.Returns.from_draws(np.r_[draws, np.full(20, -50.0)])
    assert [len(returns.plot().axes) for returns in (plain, crashing)] == [2, 3]
    (axes,) = crashing.plot(kind="lower_tail").axes
    returns, chances = axes.lines[0].get_data()
    assert axes.get_yscale() == "log" and np.interp(-20, returns, chances) == pytest.approx(20 / 4020)
