"""Jumps in the generator, on paths and on grids. The families with exact laws are in each solver's own tests."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions
from numpyro.distributions import Exponential, Gamma, Normal
from scipy import stats

import sdeprob as sp
from models.insurer import model as insurer
from sdeprob.problem.tracing import Point
from sdeprob.simulation.samplers import drawn_by_inversion
from tests import families
from tests.exact import jumps

BOTH = pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB()], ids=repr)
CLASSICAL = {"premium": 1.5, "rate": 1.0, "claim": 1.0}


def assert_moments(returns, mean, variance, tol=0.02):
    assert [returns.mean(), returns.std()] == pytest.approx([mean, variance**0.5], abs=2 * tol * variance**0.5)


@pytest.mark.parametrize("size", [Exponential(2.0), Gamma(1.0, 2.0)], ids=["with quantiles", "with none"])
def test_the_generator_adds_the_mean_change(size):
    model = sp.Model(x0=1.0, drift=1.0, jumps=[sp.Jumps(rate=lambda x: 3 * x, size=size)])
    assert model.generator(lambda x: x**2)(2.0) == pytest.approx(4 + 6 * (2 * 2 * 0.5 + 0.5), rel=1e-3)


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
def test_any_number_of_jumps_fits_in_a_step():
    model = sp.Model(x0=0.0, horizon=1.0, terminal_reward=lambda x: x, jumps=[sp.Jumps(rate=30.0, size=1.0)])
    returns = model.evaluate_returns(solver=sp.MonteCarlo(paths=2**14, steps=2))
    assert sp.distance(returns, stats.poisson(30)) < 3 * 1.6 / 2**7


@BOTH
@pytest.mark.verify
def test_the_mean_dividends_under_a_barrier(solver):
    mean = insurer.evaluate_returns(solver=solver, tol=0.02).summary().loc["mean"]
    assert abs(mean.value - jumps.mean_dividends(surplus=5.0, beta=0.05, barrier=6.0, **CLASSICAL)) < mean.error < 0.2


@pytest.mark.verify
def test_the_classical_ruin_probability():
    model, starts = insurer.replace(boundaries=insurer.boundaries[:1]), [0.0, 3.0]
    exact = [jumps.ruin_probability(surplus=surplus, **CLASSICAL) for surplus in starts]
    ends = model.exit_times(starts, tol=0.05)
    assert (abs(ends.probability("ruin") - exact) < ends.probability_error("ruin")).all()
    assert ends.probability_error("ruin").max() < 0.02
    assert ends.probability("ruin") + ends.probability("never") == pytest.approx(1)
    paid = model.replace(discount_rate=None, boundaries=[sp.Absorb(below=0.0, reward=1.0)])
    assert paid.evaluate_returns(starts, solver=sp.HJB(), tol=0.004).mean() == pytest.approx(exact, abs=0.002)


@BOTH
def test_an_ending_sees_the_overshoot(solver):
    wall = sp.Absorb(above=1.0, reward=lambda x: x - 1)
    model = sp.Model(x0=0.0, jumps=[sp.Jumps(rate=1.0, size=Exponential(2.0))], boundaries=[wall])
    assert sp.distance(model.evaluate_returns(solver=solver, tol=0.02), stats.expon(scale=0.5)) < 0.04


@BOTH
def test_a_jump_beyond_a_reflector_pays_at_once(solver):
    kicks, wall = [sp.Jumps(rate=2.0, size=Exponential(2.0))], sp.Reflect(above=0.0, reward=1.0)
    model = sp.Model(x0=0.0, jumps=kicks, boundaries=[wall], discount_rate=0.8)
    assert families.true_error(model.evaluate_returns(solver=solver, tol=0.02), families.case("claims")[1]) < 0.04


@pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB(), sp.SketchDP()], ids=repr)
@pytest.mark.verify
def test_a_lump_reward_may_name_the_size(solver):
    kicks = [sp.Jumps(rate=2.0, size=Normal(0.5, 1.0), reward=lambda size: -2 * size)]
    model = sp.Model(x0=0.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x, discount_rate=1.0, jumps=kicks)
    # A jump is worth half its size through the state, less twice its size at once.
    assert_moments(model.evaluate_returns(solver=solver, tol=0.02), -1.5, 1.5**2 * 1.25 + 0.25 / 8)


@BOTH
def test_jumps_in_proportion_to_the_state_with_a_horizon(solver):
    kicks = [sp.Jumps(rate=1.5, size=lambda x: Normal(-0.1 * x, 0.1 * jnp.abs(x) + 1e-9))]
    model = sp.Model(x0=1.0, diffusion=lambda x: 0.2 * x, jumps=kicks, horizon=1.0, terminal_reward=lambda x: x)
    variance = math.exp(0.04 + 1.5 * (0.82 - 1)) - math.exp(-0.3)
    assert_moments(model.evaluate_returns(solver=solver, tol=0.02), math.exp(-0.15), variance)


def test_a_rate_that_follows_the_state_and_one_component_of_several():
    births = sp.Jumps(rate=lambda n: 0.7 * n, size=1.0, on="n")
    model = sp.Model(
        x0={"w": 0.0, "n": 1.0}, diffusion={"w": 1.0}, jumps=[births], horizon=1.0, terminal_reward=lambda n: n
    )
    assert sp.distance(model.evaluate_returns(tol=0.02), stats.geom(math.exp(-0.7))) < 0.04
    with pytest.raises(sp.SolverError, match=r"one state dimension only.*MonteCarlo"):
        model.evaluate_returns(solver=sp.HJB())


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
def test_the_grids_order_with_jumps():
    model, quantiles = families.case("shot-noise")
    few, many = (model.evaluate_returns(solver=sp.HJB(nodes=nodes, cells=48)) for nodes in (12, 48))
    assert np.log2(families.true_error(few, quantiles) / families.true_error(many, quantiles)) / 2 > 1.65


@BOTH
def test_a_negative_rate_is_named(solver):
    model = sp.Model(x0=0.1, diffusion=1.0, horizon=1.0, jumps=[sp.Jumps(rate=lambda x: x, reward=1.0)])
    with pytest.raises(sp.SolverError, match="rate of jumps is negative"):
        model.evaluate_returns(solver=solver, budget=2)


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
def test_a_rate_that_varies_within_a_step_has_order_two_and_shows_in_the_error():
    """The rate is the state, which is `exp(t)`, and each jump pays its own time."""
    kicks = [sp.Jumps(rate=lambda x: x, reward=lambda t: t)]
    model = sp.Model(x0=1.0, drift=lambda x: x, jumps=kicks, horizon=2.0)
    few, many = (model.evaluate_returns(solver=sp.MonteCarlo(paths=2**18, steps=steps)) for steps in (2, 32))
    misses = [abs(returns.mean() - (math.e**2 + 1)) for returns in (few, many)]
    assert misses[1] < 3 * many.std() / 2**9 < misses[0] < few.error * few.std()


def test_a_path_does_not_depend_on_those_beside_it():
    model, solver = families.case("shot-noise")[0], sp.MonteCarlo(paths=1000, steps=8, until=4.0, growth=1.0)
    alone, among = (model.evaluate_returns(x0, solver=solver, tol=100)._estimate.draws for x0 in (0.0, [5.0, 0.0]))
    np.testing.assert_array_equal(alone, among[1])


def test_a_late_start_adds_no_jumps_in_float32():
    model = sp.Model(x0=0.0, t0=2025.0, horizon=2026.0, jumps=[sp.Jumps(3.0, reward=1.0)])
    mean = jax.jit(lambda: model.evaluate_returns(solver=sp.MonteCarlo(paths=2**14, steps=8)).mean())()
    assert mean == pytest.approx(3, abs=3 * 3**0.5 / 2**7)


def test_the_noise_after_each_jump_is_fresh():
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: x, jumps=[sp.Jumps(20.0, size=0.0)])
    returns = model.evaluate_returns(solver=sp.MonteCarlo(paths=2**14, steps=2), tol=1)
    assert sp.distance(returns, stats.norm()) < 3 * 1.6 / 2**7


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.parametrize("part", ["size", "reward"])
def test_sobol_points_make_the_first_jumps_even(part):
    """Independent paths have a standard error of 2 / 128, and would pass with a chance of 0.002."""
    jump = sp.Jumps(2.0, **{part: Exponential(1.0)})
    model = sp.Model(x0=0.0, horizon=1.0, terminal_reward=lambda x: x, jumps=[jump])
    laws = [model.evaluate_returns(solver=sp.MonteCarlo(paths=2**14), seed=seed) for seed in range(24)]
    assert np.sqrt(np.mean([(law.mean() - 2) ** 2 for law in laws])) < 0.6 * 2 / 128
    # The fourth cumulant is 48. Sizes and gaps that were not independent would change the variance.
    assert np.mean([law.var() for law in laws]) == pytest.approx(4, abs=4 * (80 / 24 / 2**14) ** 0.5)


class ReusedKey(Normal):
    def sample(self, key, sample_shape=()):
        return jax.random.normal(key) + jax.random.normal(key)


class OwnKey(Normal):
    def sample(self, key, sample_shape=()):
        first, again = (jax.random.normal(jax.random.key(1)) for _ in range(2))
        return first - again + jax.random.normal(key)


def draws_by_inversion(size, count=2**14):
    key_data = np.random.default_rng(0).integers(2**32, size=(count, 2), dtype=np.uint32)
    bits = ((np.arange(count) + 0.5) * 2**32 / count).astype(np.uint32)
    with sp.Model(x0=0.0, horizon=1.0, jumps=[sp.Jumps(1.0, size=size)])._problem(np.zeros((1, 1))) as (problem, _):
        draw, point = problem.jumps[0].size.draw, Point(0.0, jnp.zeros(1))
        return np.ravel(
            jax.vmap(lambda bits, key_data: drawn_by_inversion(draw, bits, point, key_data))(bits, key_data)
        )


@pytest.mark.parametrize(
    ("size", "law"),
    [
        (Normal(1.0, 2.0), stats.norm(1, 2)),
        (distributions.LogNormal(0.0, 0.5), stats.lognorm(0.5)),
        (distributions.Pareto(1.0, 3.0), stats.pareto(3)),
        (distributions.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
    ],
    ids=lambda one: type(one).__name__,
)
def test_even_bits_give_even_sizes(size, law):
    assert stats.kstest(draws_by_inversion(size), law.cdf).statistic < 1 / 2**14


@pytest.mark.parametrize(
    ("size", "law"),
    [(Gamma(2.0), stats.gamma(2)), (ReusedKey(), stats.norm(0, 2)), (OwnKey(), stats.norm())],
    ids=["by rejection", "a key used twice", "a key of its own"],
)
def test_a_sampler_that_cannot_take_the_bits_keeps_its_law(size, law):
    assert stats.kstest(draws_by_inversion(size), law.cdf).pvalue > 1e-3
