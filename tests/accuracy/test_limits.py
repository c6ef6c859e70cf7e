"""What cannot be answered is refused, or marked, within bounded work."""

import signal
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Categorical, MixtureSameFamily, Normal
from scipy import stats

import sdeprob as sp
from sdeprob._runtime.progress import progress_bar
from sdeprob.accuracy.refinement import Measured, refine
from sdeprob.problem.build import build_problem
from sdeprob.simulation import stages
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.native.kernel import Call
from sdeprob.simulation.scheme import Platen
from tests import families

BM = {"x0": 0.0, "diffusion": 1.0}


@pytest.mark.parametrize("discount", [None, 0.0, -1.0])
def test_a_return_with_no_end_is_refused(discount):
    with pytest.raises(sp.ModelError, match="horizon"):
        sp.Model(x0=0.0, reward=1.0, discount_rate=discount).evaluate_returns()


def test_a_divergent_return_names_the_discount():
    with pytest.raises(sp.SolverError, match="discount_rate"):
        families.geometric(mu=0.1, s=0.2, x0=1.0, discount_rate=0.05).evaluate_returns()


def test_an_explosion_is_reported_with_its_time():
    with pytest.raises(sp.SolverError, match=r"explodes near t = (1|0\.99)"):
        sp.Model(x0=1.0, drift=lambda x: x**2, reward=1.0, horizon=2.0).evaluate_returns(budget=3)


def test_an_infinite_mean_is_not_converged_but_has_quantiles():
    with pytest.warns(sp.AccuracyWarning):
        returns = families.geometric(mu=0.1, s=0.5, x0=1.0, discount_rate=0.05).evaluate_returns(budget=3)
    assert not returns.converged
    assert returns.quantile(0.5) == pytest.approx(25.34, rel=0.1)


def test_unfinished_paths_are_reported():
    model = sp.Model(x0=1.0, diffusion=1.0, reward=1.0, boundaries=[sp.Absorb(below=0.0)])
    with pytest.warns(sp.AccuracyWarning, match="unfinished|heavy tail|may be infinite"):
        returns = model.evaluate_returns(budget=3)
    assert returns.quantile(0.5) == pytest.approx(2.1981, rel=0.1)


def test_an_unseen_rare_payment_is_never_a_converged_zero():
    model = sp.Model(**BM, horizon=1.0, terminal_reward=lambda x: 1e12 * jnp.maximum(x - 6.5, 0))
    value, bar = model.evaluate_returns(solver=sp.MonteCarlo()).summary().loc["mean"]
    assert abs(value - 1e12 * (stats.norm.pdf(6.5) - 6.5 * stats.norm.sf(6.5))) <= bar < 0.1


def test_a_mixtures_rare_component_counts_under_a_negative_discount_rate():
    reward = MixtureSameFamily(Categorical(np.array([1 - 1e-4, 1e-4])), Normal(np.array([0, 1e3])))
    model = sp.Model(x0=0.0, horizon=2.0, discount_rate=-0.01, events=[sp.At(every=0.5, reward=reward)])
    value, bar = model.evaluate_returns(solver=sp.MonteCarlo(paths=1024, steps=8), tol=0.1).summary().loc["mean"]
    assert abs(value - 0.1 * np.exp(0.005 * np.arange(1, 5)).sum()) <= bar < 0.3


def test_a_late_ending_is_waited_for():
    walls = [sp.Absorb(below=-0.2, reward=-1.0), sp.Absorb(above=300.0, reward=1.0)]
    returns = sp.Model(**BM, drift=1.0, boundaries=walls).evaluate_returns(solver=sp.MonteCarlo(), tol=0.02)
    assert returns.mean() == pytest.approx(1 - 2 * np.exp(-0.4), abs=0.025)


def test_a_tolerance_beyond_the_budget_warns():
    model, quantiles = families.case("quadratic")
    with pytest.warns(sp.AccuracyWarning, match="budget"):
        returns = model.evaluate_returns(solver=sp.MonteCarlo(), tol=1e-6, budget=1)
    assert not returns.converged
    assert families.true_error(returns, quantiles) < 2 * returns.error < 0.02


@pytest.mark.parametrize("sizes", [{"paths": 10**12}, {"steps": 10**12}])
def test_sizes_past_the_limits_are_refused(sizes):
    with pytest.raises(sp.SolverError, match="limit"):
        families.case("ou")[0].evaluate_returns(solver=sp.MonteCarlo(**sizes))


@pytest.mark.parametrize("arguments", [{"tol": 0}, {"tol": "small"}, {"seed": 1.5}, {"budget": -1}, {"solver": "mc"}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        families.case("ou")[0].evaluate_returns(**arguments)


@pytest.mark.parametrize(
    "arguments", [{"paths": 0}, {"steps": 2.5}, {"until": -1}, {"growth": 0.5}, {"integrator": "heun"}]
)
def test_bad_sizes_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        sp.MonteCarlo(**arguments)


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_the_progress_bar(progress, shown, capsys):
    families.case("ou")[0].evaluate_returns(tol=0.05, progress=progress)
    assert ("%|" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x0": np.zeros(2_000_000)}, "2,000,000 components, and the limit is 1,048,576"),
        ({"x0": np.zeros(30_000), "diffusion": 1.0, "correlation": 0.3}, "the limit is 4,096 by 4,096"),
    ],
)
def test_a_dimension_past_the_limit_is_refused(arguments, message):
    with pytest.raises(sp.ModelError, match=message):
        sp.Model(**arguments)


@pytest.mark.parametrize("solver", [None, sp.HJB()])
def test_too_many_jumps_are_refused(solver):
    with pytest.raises(sp.SolverError, match=r"about 1e\+08 jumps"):
        sp.Model(x0=0.0, horizon=1.0, jumps=[sp.Jumps(rate=1e8, reward=1e-8)]).evaluate_returns(solver=solver)


def test_a_level_that_overruns_the_clock_gives_way_to_the_one_before(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("sdeprob._runtime.clock.Stopwatch.seconds", lambda _: now[0])

    def run(size, report):
        for _ in range(10 * size):
            now[0] += 0.1
            report(0.1 / size)
        return Measured(size, 1 / size)

    refined = refine(1, run, lambda size, *_: 4 * size, 1e-3, budget=5, first_limit=60)
    assert (refined.sizes, refined.converged) == (4, False)
    assert now[0] < 2 * 5
    with pytest.raises(sp.SolverError, match="raise budget"):
        refine(1000, run, lambda *_: None, 1e-3, budget=5, first_limit=now[0] + 1)


@pytest.mark.verify
def test_a_long_run_in_xla_goes_in_stages_that_change_nothing_and_stop_when_abandoned(monkeypatch, only_xla):
    model = sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, discount_rate=1.0, boundaries=[sp.Absorb(above=1.0)])
    options = {"solver": sp.MonteCarlo(paths=4096, steps=60, until=9), "tol": 1}
    whole = model.evaluate_returns(**options)
    monkeypatch.setattr("sdeprob.simulation.runs.pairs_in_a_stage", lambda *_: 7)
    staged = model.evaluate_returns(**options)
    assert sp.distance(staged, whole) < 1e-6
    assert staged.error == pytest.approx(whole.error, rel=1e-3)

    stages_taken = []
    apply_to_chunk = stages.apply_to_chunk

    def interrupted(*arguments):
        stages_taken.append(threading.current_thread())
        if len(stages_taken) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return apply_to_chunk(*arguments)

    monkeypatch.setattr(stages, "apply_to_chunk", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.evaluate_returns(solver=sp.MonteCarlo(paths=8192, steps=70_000, until=9))
    stages_taken[-1].join()
    assert len(stages_taken) < 2000  # of 15,000


def test_ctrl_c_stops_a_native_kernel_within_one_path(monkeypatch):
    model = families.ou()[0]
    expected = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.05).mean()
    work = Call.work
    has_returned = threading.Event()

    def interrupted(call):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        work(call)
        has_returned.set()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Call, "work", interrupted)
        model.evaluate_returns(solver=sp.MonteCarlo(paths=1, steps=2**30))  # which would take minutes
    assert has_returned.wait(20)
    assert model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.05).mean() == expected


def test_long_work_shows_no_bar_in_a_log(capsys):
    with progress_bar("work", 100.0, None) as bar:
        bar.update(1)
    assert not capsys.readouterr().err


def test_mixing_many_correlated_motions_counts_against_the_budget():
    free = sp.Model(x0=np.zeros(1024), diffusion=1.0, reward=lambda x: x.mean(), horizon=1.0)
    plain, mixed = (step_seconds(build_problem(one), Platen()) for one in (free, free.replace(correlation=0.3)))
    assert mixed > 5 * plain
