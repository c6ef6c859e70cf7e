"""Fitting to observed states."""

import copy
import datetime
import pickle
import signal
import threading
import time

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import Bernoulli, ImproperUniform, LogNormal, Poisson, constraints
from scipy import linalg, stats
from tqdm import tqdm

import sdeprob as sp
from sdeprob.inference.gaps import barrier_switches_in_a_gap
from sdeprob.inference.impossible import check_states
from sdeprob.inference.observations import observations
from sdeprob.inference.series import ObservedSeries
from sdeprob.problem.build import build_problem
from sdeprob.problem.state import Layout
from tests.series import log_likelihoods, mean_reverting, merton, series

TRUTH = {"kappa": 1.3, "level": 0.8, "sigma": 0.6}
OU = mean_reverting(is_square_root=False)
CIR = mean_reverting(is_square_root=True)
TIMES, STATES = series(np.random.default_rng(0), 300, **TRUTH, is_square_root=False)
PAIR = Layout(("s", "v"), ((), ()))
DATES = pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-05"])
FRAME = pd.DataFrame({"s": [1.0, 2.0, 3.0], "v": [4.0, 5.0, 6.0]}, DATES)


@pytest.fixture(scope="module")
def fit():
    return OU.fit(STATES, TIMES)


def test_the_posterior_matches_one_from_the_exact_likelihood(fit):
    rng = np.random.default_rng(1)
    draws = fit.to_arviz().posterior
    logs = np.log([draws[name].values.ravel() for name in TRUTH])
    proposal = stats.multivariate_normal(logs.mean(1), 2 * np.cov(logs))
    tried = proposal.rvs(20_000, rng)
    kappa, level, sigma = np.exp(tried.T[..., None])
    fade = np.exp(-kappa * np.diff(TIMES))
    exact = stats.norm(level + (STATES[:-1] - level) * fade, sigma * np.sqrt((1 - fade**2) / (2 * kappa)))
    weights = exact.logpdf(STATES[1:]).sum(1) + stats.norm([0, 0, -0.7], [0.3, 0.3, 0.25]).logpdf(tried).sum(1)
    weights = np.exp(weights - proposal.logpdf(tried) - weights.max())
    for ours, column in zip(logs, tried.T, strict=True):  # 1,000 independent draws would be 0.05 away
        assert sp.distance(ours, rng.choice(column, 20_000, p=weights / weights.sum())) < 0.12


def test_a_fit_has_the_groups_for_loo_and_gives_a_predictive_law(fit):
    data = fit.to_arviz()
    loo = az.loo(data)
    assert 1.5 < (loo.p_loo if az.__version__ < "1" else loo.p) < 5
    below = (data.posterior_predictive["states"] < data.observed_data["states"]).mean(["chain", "draw"])
    assert stats.kstest(below.values, "uniform").pvalue > 0.01
    assert data.observed_data["time"].values.tolist() == TIMES[1:].tolist()
    assert fit.converged
    assert "sigma" in repr(fit)
    expected = data.posterior["level"] / 0.5 + (1 - data.posterior["level"]) / (0.5 + data.posterior["kappa"])
    assert fit.model.evaluate_returns(tol=0.03).mean() == pytest.approx(float(expected.mean()), abs=0.01)


@pytest.mark.verify
def test_a_square_root_process_is_recovered_from_coarse_gappy_data():
    times, states = series(np.random.default_rng(0), 600, **TRUTH, is_square_root=True)
    posterior = CIR.fit(states, times, chains=2, warmup=150, draws=300).to_arviz().posterior
    for name, value in TRUTH.items():
        assert abs(posterior[name].mean() - value) < 3 * posterior[name].std() < 0.35 * value


@pytest.mark.verify
def test_short_chains_and_a_two_peaked_transition_warn():
    wells = sp.Model(x0=1.0, drift=lambda x: 2 * (x - x**3), diffusion=lambda sigma: sigma, params={"sigma": 0.8})
    states = wells.simulate(3.0 * np.arange(60), paths=1).states[0]
    with pytest.warns(sp.AccuracyWarning) as caught:
        fit = wells.replace(params={"sigma": LogNormal(0.0, 0.5)}).fit(states, 3.0, warmup=1, draws=6)
    assert not fit.converged
    assert all(any(word in str(warning.message) for warning in caught) for word in ("R-hat", "transition law"))


def test_a_linear_system_is_exact_in_one_step_however_long():
    slope = np.array([[0.0, 1.0], [-2.0, -0.5]])
    noise = np.array([[0.0], [0.7]])
    times = [0.0, 0.1, 4.0, 60.0]
    states = np.random.default_rng(0).normal(size=(4, 2)) / 100
    steady = linalg.solve_continuous_lyapunov(slope, -noise @ noise.T)
    exact = []
    for gap, start, end in zip(np.diff(times), states, states[1:], strict=False):
        flow = linalg.expm(gap * slope)
        exact.append(stats.multivariate_normal(flow @ start, steady - flow @ steady @ flow.T).logpdf(end))
    model = sp.Model(x0=[0, 0], drift=lambda x: slope @ x, diffusion=noise)
    assert log_likelihoods(model, times, states, 1) == pytest.approx(exact, abs=1e-4)


def test_correlated_geometric_motions_converge_at_second_order():
    model = sp.Model(x0=[1, 1], drift=lambda x: 0.3 * x, diffusion=lambda x: 0.5 * x, correlation=0.6)
    end = np.array([2.5, 0.7])
    exact = (
        stats.multivariate_normal([0.35] * 2, 0.5 * np.array([[1, 0.6], [0.6, 1]])).logpdf(np.log(end))
        - np.log(end).sum()
    )
    few, many = (abs(log_likelihoods(model, [0.0, 2.0], [[1, 1], end], steps)[0] - exact) for steps in (8, 32))
    assert np.log2(few / many) / 2 == pytest.approx(2, abs=0.2)


def test_surviving_an_absorber_is_part_of_the_likelihood():
    model = sp.Model(x0=1.0, diffusion=1.0, boundaries=[sp.Absorb(below=0.0)])
    images = stats.norm.pdf(0.5, 1) - stats.norm.pdf(0.5, -1)
    assert log_likelihoods(model, [0.0, 1.0], [[1.0], [0.5]], 1) == pytest.approx([np.log(images)])


MESSY = FRAME.reindex(pd.date_range("2024-01-01", periods=6)).iloc[::-1].assign(note="text")[["v", "note", "s"]]
MESSY.loc["2024-01-03", "s"] = 9.0


@pytest.mark.parametrize(
    ("states", "times", "unit"),
    [
        (MESSY, None, "day"),
        (MESSY.astype({"s": "Int64", "v": object}).tz_localize("Asia/Tokyo"), None, "24h"),
        (FRAME.to_period("D"), None, datetime.timedelta(days=1)),
        (FRAME.reset_index(names="date").astype({"date": str}), "date", "D"),
        ({"s": FRAME["s"], "v": MESSY["v"]}, None, "days"),
        ({"v": [6, 4, None, 5], "s": [3, 1, 0, 2]}, [4, 0, 2, 1], None),
        (FRAME.to_numpy(), [date.date() for date in DATES], "day"),
        (jnp.array([[1, 4], [2, 5], [np.nan, 0], [0, np.nan], [3, 6]]), 1, None),
    ],
)
def test_data_as_users_bring_it_gives_the_clean_result(states, times, unit):
    seen = observations(PAIR, states, times, unit, 0.0)
    seen = seen.only(~np.isnan(seen.states).any(1))
    assert (seen.times.tolist(), seen.states.tolist()) == ([0, 1, 4], FRAME.to_numpy().tolist())


@pytest.mark.parametrize(
    ("states", "times", "unit", "message"),
    [
        (FRAME, None, None, "give time_unit"),
        (FRAME, None, "M", "time_unit must be"),
        (FRAME, [0, 1, 2], "day", "time_unit is for dates"),
        (FRAME, [0, 1, 1], None, "time 1 is repeated"),
        (FRAME, [0, 1], None, "each of the 3 rows"),
        (FRAME, ["1/2/24", "2/2/24", "3/2/24"], "day", "no ISO date"),
        (FRAME.assign(v=["1", "n/a", "3"]), None, "day", "'v'.*text"),
        (FRAME.rename(columns={"v": "vol"}), None, "day", "lacks the component 'v'"),
        (FRAME.assign(v=np.nan), None, "day", "no value for the component v"),
        (FRAME.assign(v=np.inf), None, "day", "infinite"),
        (FRAME.iloc[:1], None, "day", "at least 2"),
        (FRAME.to_numpy().T, 1.0, None, "3 columns"),
        (FRAME.to_numpy(), None, None, "times is missing"),
        ("rates.csv", 1.0, None, "a row for each time"),
    ],
)
def test_bad_data_is_named(states, times, unit, message):
    with pytest.raises(ValueError, match=message):
        observations(PAIR, states, times, unit, 0.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jumps": [sp.Jumps(1.0, size=Poisson(1.0))]}, "needs its quantile function"),
        ({"boundaries": [sp.Reflect(below=-5.0)]}, "ignore that a Reflect"),
        ({"boundaries": [sp.Absorb(above=1.1, name="top")]}, "beyond top"),
        ({"params": TRUTH}, "give priors"),
        ({"params": {"level": Bernoulli(0.5)}}, "continuous prior"),
        ({"nonnegative": True}, "below 0"),
        ({"diffusion": None}, "needs a diffusion, or noise="),
    ],
)
def test_what_the_likelihood_would_ignore_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        OU.replace(**changes).fit(STATES, TIMES)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("model", "value"),
    [
        (merton(), -37.0),
        (CIR.replace(nonnegative=False), -0.1),
        (OU.replace(drift=0.0, diffusion=lambda x, sigma: sigma * x), 0.0),
        (OU.replace(drift=0.0, diffusion=lambda x, sigma: sigma * (x - 0.5)), 0.4),
    ],
)
def test_a_state_that_the_model_cannot_reach_is_named_with_its_row(model, value):
    with pytest.raises(ValueError, match=rf"{value:g} at 3.0 \(row 3"):
        model.fit([1.0, 1.1, 1.05, value], 1.0)


@pytest.mark.verify
@pytest.mark.parametrize("changes", [{"drift": -1.0}, {"jumps": [sp.Jumps(1.0, -0.3)]}])
def test_a_drift_or_a_jump_may_carry_a_state_past_where_its_noise_vanishes(changes):
    model = OU.replace(**{"drift": 0.0, "diffusion": lambda x, sigma: sigma * x} | changes)
    observed = observations(model._layout, [1.0, 0.4, -0.2], 1.0, None, 0.0)
    with jax.enable_x64(True):
        check_states(ObservedSeries.of(model, observed), observed)


def test_a_fit_pickles_and_copies(fit):
    for other in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert repr(other) == repr(fit)
        assert other.current.x0 == STATES[-1]
        positions = fit._posterior.some_positions(2)
        assert np.array_equal(
            other._posterior.predictions_at(positions).terms, fit._posterior.predictions_at(positions).terms
        )


def test_an_interrupted_fit_stops_its_chains_and_the_next_call_runs(fit, monkeypatch):
    """The chains are so long that they would run for minutes. The interrupt comes once they have begun."""
    may_interrupt = threading.Semaphore()
    # Python can lose a signal that comes just as a thread begins to wait, so it is sent again, as a user would.
    second_try = threading.Timer(10, may_interrupt.release)

    def interrupt(share):
        if may_interrupt.acquire(blocking=False):
            if second_try.ident is None:
                second_try.start()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = set(threading.enumerate())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tqdm, "update", lambda _, share: interrupt(share))
        OU.fit(STATES, TIMES, draws=10**7)
    second_try.cancel()

    def workers():
        return [
            thread for thread in set(threading.enumerate()) - before if thread.name.startswith("ThreadPoolExecutor")
        ]

    # The interrupt may come while a worker is being started, and such a thread cannot be joined yet.
    deadline = time.monotonic() + 60
    while workers() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not workers()
    assert repr(OU.fit(STATES, TIMES)) == repr(fit)


def test_an_improper_prior_is_refused():
    with pytest.raises(sp.ModelError, match=r"params\['level'\] cannot be drawn from"):
        OU.replace(params={"level": ImproperUniform(constraints.real, (), ())})


def test_a_barrier_that_switches_within_one_series_gap_is_seen_whatever_the_others_times():
    model = sp.Model(x0=0.0, diffusion=1.0, boundaries=[sp.Absorb(above=lambda t: jnp.where(t < 1, 5.0, 4.0))])

    def switches(times):
        observed = observations(model._layout, [[0.0, 1.0, 0.0]] * 2, times, None, 0.0)
        with jax.enable_x64(True):
            return barrier_switches_in_a_gap(build_problem(model), observed, observed.states)

    assert switches([[0, 1, 2], [0, 1.5, 2]])
    assert not switches([[0, 1, 2], [0, 1, 3]])


@pytest.mark.parametrize(("separator", "spelling"), [(";", "%d.%m.%Y"), ("\t", "%m/%d/%Y"), (",", "%d %b %Y")])
def test_a_file_reads_the_same_however_it_is_spelled(separator, spelling, tmp_path):
    dates = pd.bdate_range("2024-01-01", periods=30)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": ["b", "a"] * 30, "day": dates.repeat(2), "s": rng.integers(1, 9, 60), "v": 0.5})
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "a.csv", sep=separator, date_format=spelling, index=False)
    clean = observations(PAIR, table, "day", "day", 0.0, by="id")
    read = observations(PAIR, tmp_path / "a.csv", "day", "day", 0.0, by="id")
    assert read.names == ("a", "b")
    assert (read.times.tolist(), read.states.tolist()) == (clean.times.tolist(), clean.states.tolist())
    assert read.states[:30, 0].tolist() == table["s"][1::2].tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table"),
        ("id,t,s,v\n", "rows below"),
        ("id,t,s,v\nsouth,0,1,2\nSouth,1,1,2\n", "'South' in row 3, and also 'south'"),
        ("id;t;s;v\na;0;1;2\na;1;1,500;2\n", "'1,500' in row 3, whose comma could mark decimals or thousands"),
    ],
)
def test_a_file_that_could_be_misread_is_named(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        observations(PAIR, tmp_path / "a.csv", "t", None, 0.0, by="id")
