"""A user's solver is sized, checked, refused and saved like any other."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import Normal
from scipy import stats

import sdeprob as sp
from tests import DATA, families
from tests.user_solvers import Boastful, Euler, FixedSeed, Quantisation, Repeating, Simulating

unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
MODEL = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x, horizon=1.0)
MEAN = 1 - math.exp(-1)
EXACT = stats.norm(MEAN, 0.5 * math.sqrt(1 - 2 * MEAN + (1 - math.exp(-2)) / 2))


@dataclasses.dataclass(frozen=True)
class Shifted(sp.Solver):
    """The exact law, with a bias of order 1 that is known."""

    steps: int | None = sp.size(first=4, order=1)

    def run(self, problem, starts, key):
        return sp.Returns.from_quantiles(np.tile(EXACT.ppf(families.LEVELS), (len(starts), 1)) + 1 / self.steps)


def giving(result):
    class Odd(sp.Solver):
        def run(self, problem, starts, key):
            return result()

    return Odd()


def test_a_known_bias_is_estimated_and_refined_away():
    with pytest.warns(sp.AccuracyWarning, match="Raise steps"):
        fixed = MODEL.evaluate_returns(solver=Shifted(steps=16))
    assert fixed.error == pytest.approx(sp.distance(fixed, EXACT), rel=0.02)
    free = MODEL.evaluate_returns(solver=Shifted(), tol=0.01)
    assert free.converged and 0.002 < sp.distance(free, EXACT) <= 0.01


def test_a_quadrature_rule_has_the_error_of_its_few_values():
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    with pytest.warns(sp.AccuracyWarning, match="number of values"):
        returns = MODEL.evaluate_returns(solver=giving(lambda: sp.Returns.from_draws(nodes[None], weights)))
    assert 0.5 < sp.distance(returns, stats.norm()) / returns.error < 2


def test_the_budget_stops_the_refinement():
    class Costly(Shifted):
        def cost(self, problem, starts):
            return 0.01 * self.steps

    with pytest.warns(sp.AccuracyWarning, match="Raise budget"):
        returns = MODEL.evaluate_returns(solver=Costly(), budget=5)
    assert not returns.converged and 4 < returns.solver.steps < 500


RUNS = [(Euler, "asian"), (Euler, "linear-3d"), (Euler, "cir"), (Euler, "heston-calm"), (Boastful, "asian-long")]
RUNS += [(FixedSeed, "asian"), (Repeating, "asian"), (Simulating, "two-barrier"), (Simulating, "claims")]


@pytest.mark.verify
@pytest.mark.parametrize(("kind", "name"), RUNS)
def test_the_tolerance_is_met(kind, name):
    model, quantiles = families.case(name)
    returns = model.evaluate_returns(solver=kind(), tol=0.05)
    assert returns.converged and families.true_error(returns, quantiles) < 2 * returns.error


@unrefined
@pytest.mark.verify
def test_correlated_draws_count_as_fewer():
    plain, repeated = (MODEL.evaluate_returns(solver=kind(paths=4096, steps=128)) for kind in (Euler, Repeating))
    bars = [one.summary().loc["mean", "error"] for one in (plain, repeated)]
    assert repeated.error > 2 * plain.error and bars[1] > 2 * bars[0]


@pytest.mark.verify
def test_a_solver_of_quantiles_gives_a_field():
    field = MODEL.solve(Quantisation(), over=(0.5, 1.5), tol=0.2)
    assert sp.distance(field(1.0), EXACT) < 2 * field(1.0).error < 0.4


@unrefined
def test_the_problem_gives_eulers_scheme_its_order():
    model = sp.Model(x0=1.0, drift=lambda x, t: t - x, reward=lambda x: x, discount_rate=1.0, horizon=1.0)
    exact = 1 - math.exp(-2) - math.exp(-1)
    errors = [model.evaluate_returns(solver=Euler(paths=1, steps=steps)).mean() - exact for steps in (50, 200)]
    assert math.log(errors[0] / errors[1], 4) == pytest.approx(1, abs=0.03)


def test_the_problem_is_in_ito_form_with_its_correlation():
    class Looking(sp.Solver):
        def run(self, problem, starts, key):
            x = starts[0]
            sigma = problem.diffusion(0.0, x)
            np.testing.assert_allclose(sigma @ sigma.T, [[4, 0.5 * 2 * 3], [3, 9]])
            np.testing.assert_allclose(problem.drift(0.0, x), [2 / 2, 0])
            np.testing.assert_allclose(problem.generator(lambda x: x[0] * x[1])(x), 1 * 5 + 3)
            return sp.Returns.from_quantiles([[1.0]])

    model = sp.Model(
        x0={"s": 2.0, "v": 5.0},
        diffusion=lambda s: {"s": s, "v": 3.0},
        correlation=0.5,
        calculus="stratonovich",
        horizon=1.0,
    )
    assert model.evaluate_returns(solver=Looking()).mean() == 1


def test_it_runs_under_jit_and_grad():
    def mean(x0):
        return MODEL.evaluate_returns(x0, solver=Euler(paths=64, steps=100)).mean()

    assert jax.jit(jax.grad(mean))(1.0) == pytest.approx(MEAN, abs=0.005)
    with pytest.raises(sp.SolverError, match="lacks paths and steps"):
        jax.jit(lambda x0: MODEL.evaluate_returns(x0, solver=Euler()).mean())(1.0)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: np.zeros((1, 5)), r"Odd\.run gave ndarray"),
        (lambda: sp.Returns.from_draws(np.zeros(5)), r"Odd\.run gave a batch of shape \(\)"),
        (lambda: sp.Returns.from_draws(np.zeros((5, 1))), r"Odd\.run gave a batch of shape \(5,\)"),
        (lambda: sp.Returns.from_draws([[0.0, np.nan]]), "Odd.* 1 NaN"),
        (lambda: sp.Returns.from_quantiles([[0.0, np.inf]]), "Odd.* 1 NaN or infinite"),
    ],
)
def test_a_bad_result_names_the_solver(result, message):
    with pytest.raises(sp.SolverError, match=message):
        MODEL.evaluate_returns(solver=giving(result))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boundaries": [sp.Absorb(below=0.0)]}, "absorbing"),
        ({"boundaries": [sp.Reflect(below=0.0)]}, "reflecting"),
        ({"jumps": [sp.Jumps(1.0, size=1.0)]}, "jumps"),
        ({"events": [sp.At([0.5], reward=1.0)]}, "dates"),
        ({"track": {"high": sp.Max()}}, "running extremes"),
        ({"terminal_reward": Normal()}, "random terminal_reward"),
        ({"params": {"k": Normal()}, "reward": lambda k: k}, "uncertain params"),
        ({"reward": lambda t: (t > 0.5) & (t < 0.501)}, "short windows"),
        ({"horizon": None, "discount_rate": 1.0}, "it needs a horizon"),
    ],
)
def test_what_it_does_not_take_is_refused(changes, message):
    with pytest.raises(sp.SolverError, match=f"Euler cannot take this: .*{message}.* These can: sp.MonteCarlo"):
        MODEL.replace(**changes).evaluate_returns(solver=Euler())


def test_mistakes_in_the_class_are_named():
    class NoDataclass(sp.Solver):
        paths: int = sp.size(first=4, order=1)

    class Misspelt(Shifted):
        takes = ("jump",)

    for solver, message in [(NoDataclass(), "no dataclass"), (Misspelt(), "'jumps'"), (Shifted, r"Shifted\(\)")]:
        with pytest.raises(ValueError, match=message):
            MODEL.evaluate_returns(solver=solver)


def test_its_result_is_exported_and_saved(tmp_path):
    returns = MODEL.evaluate_returns(solver=Shifted(), tol=0.05)
    assert float(returns.to_arviz().posterior["returns"].mean()) == pytest.approx(returns.mean(), abs=0.01)
    returns.save(tmp_path / "law.nc")
    loaded = sp.load(tmp_path / "law.nc")
    assert loaded.solver == returns.solver and str(loaded) == str(returns)


def test_a_file_opens_without_the_solvers_class():
    loaded = sp.load(DATA / "own_solver_format_2.nc")
    assert (loaded.solver.levels, repr(loaded.solver), loaded.mean()) == (3, "Gone(levels=3)", 2.0)
    with pytest.raises(sp.SolverError, match="make that solver again"):
        MODEL.evaluate_returns(solver=loaded.solver)


def test_weighted_draws_are_importance_sampling():
    draws = np.random.default_rng(0).normal(size=40_000)
    plain, tilted = sp.Returns.from_draws(draws), sp.Returns.from_draws(draws, np.exp(draws))
    assert plain.error < tilted.error < 0.05
    assert sp.distance(plain, stats.norm()) < 2 * plain.error and sp.distance(tilted, stats.norm(1)) < 2 * tilted.error


@pytest.mark.parametrize("count", [8, 64, 512])
def test_quantiles_know_their_own_error(count):
    returns = sp.Returns.from_quantiles(stats.expon.ppf((np.arange(count) + 0.5) / count))
    assert 0.5 < sp.distance(returns, stats.expon()) / returns.error < 2


@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(0, 4)), min_size=1, max_size=30))
def test_whole_weights_are_repeated_draws(pairs):
    draws, weights = np.array([*pairs, (0, 1)]).T
    weighted, repeated = sp.Returns.from_draws(draws, weights), sp.Returns.from_draws(draws.repeat(weights))
    levels = (np.arange(40) + math.pi / 4) / 40
    np.testing.assert_allclose(weighted.quantile(levels), repeated.quantile(levels), atol=1e-9)


@pytest.mark.parametrize("arguments", [([],), ([1.0, np.nan],), (["a"],), ([1, 2], [1]), ([1, 2], [1, -1]), ([1], [0])])
def test_bad_draws_are_refused(arguments):
    with pytest.raises(ValueError, match=r"draws|weights"):
        sp.Returns.from_draws(*arguments)


def test_a_built_in_solver_can_be_called_from_ones_own():
    class Doubling(sp.Solver):
        def run(self, problem, starts, key):
            inner = sp.HJB(nodes=48, cells=32, steps=32).run(problem, starts, key)
            return sp.Returns.from_quantiles(2 * inner.quantile(jnp.asarray(families.LEVELS)))

    assert MODEL.evaluate_returns(solver=Doubling()).mean() == pytest.approx(2 * MEAN, abs=0.003)
