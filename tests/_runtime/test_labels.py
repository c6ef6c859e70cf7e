"""The labels of pandas and xarray objects decide which number is which, wherever one comes in."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import sdeprob as sp
from sdeprob.inference.observations import observations
from sdeprob.problem.build import build_problem
from sdeprob.problem.tracing import Point

NAMES = ["a", "b", "c"]
CORRELATION = pd.DataFrame([[1, 0.1, -0.2], [0.1, 1, 0.9], [-0.2, 0.9, 1]], NAMES, NAMES)
START = pd.Series([1.0, 2, 3], NAMES)
DRIFT = pd.Series([4.0, 5, 6], NAMES)
SCALES = pd.Series([0.5, 1, 2], NAMES)
orders = st.permutations(NAMES)


def motion(model):
    """Returns the drift, and the covariance of the noise."""
    with jax.enable_x64(True):
        problem = build_problem(model)
        point = Point(0.0, np.zeros(3))
        matrix = np.asarray(problem.noise.matrix(point))
        return np.asarray(problem.drift(point)), matrix @ matrix.T


def test_a_correlation_in_another_order():
    frame = pd.DataFrame([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]], list("cba"), list("cba"))
    model = sp.Model(
        x0=dict.fromkeys(NAMES, 0.0), diffusion=1.0, correlation=frame, horizon=1.0, terminal_reward=lambda b, c: b - c
    )
    assert model.evaluate_returns(tol=0.02).std() == pytest.approx(0.2**0.5, rel=0.02)


@given(orders, orders, orders, st.booleans())
def test_no_order_changes_the_motion(first, second, third, is_dict):
    x0 = START.to_dict() if is_dict else START
    model = sp.Model(x0=x0, drift=DRIFT[first], diffusion=SCALES[second], correlation=CORRELATION.loc[third, first])
    drift, covariance = motion(model.replace(reward=1.0))
    assert drift == pytest.approx(DRIFT.to_numpy())
    assert covariance == pytest.approx(CORRELATION.to_numpy() * np.outer(SCALES, SCALES))


@pytest.mark.parametrize("x0", [START, START.to_dict()])
def test_a_correlation_may_name_some_components(x0):
    model = sp.Model(x0=x0, diffusion=1.0, correlation=CORRELATION.loc[["c", "b"], ["c", "b"]])
    assert motion(model)[1] == pytest.approx(np.array([[1, 0, 0], [0, 1, 0.9], [0, 0.9, 1]]))


def test_a_diffusion_matrix_and_its_motions():
    loadings = pd.DataFrame([[1.0, 0, 0], [1, 2, 0], [0, 1, 3]], NAMES, ["u", "v", "w"])
    between = CORRELATION.set_axis(loadings.columns).set_axis(loadings.columns, axis=1)
    model = sp.Model(x0=START, diffusion=loadings[::-1], correlation=between.iloc[::-1, ::-1])
    assert motion(model)[1] == pytest.approx((loadings @ between @ loadings.T).to_numpy())


def test_labels_that_conflict_are_refused():
    with pytest.raises(sp.ModelError, match="Give x0 as a Series"):
        sp.Model(x0=np.zeros(3), drift=DRIFT, diffusion=SCALES[::-1])
    with pytest.raises(sp.ModelError, match=r"drift has the labels \['a', 'b', 'd'\]"):
        sp.Model(x0=START, drift=DRIFT.rename({"c": "d"}))


def test_starts_parameters_and_updates():
    parts = {"horizon": 1.0, "events": [sp.At([0.5], update=DRIFT[::-1])], "reward": lambda x, w: w @ x}
    model = sp.Model(x0=START, params={"w": SCALES[::-1]}, **parts)
    starts = pd.DataFrame([START, 2 * START])[["c", "a", "b"]]
    expected = (starts @ SCALES + DRIFT @ SCALES).to_numpy() / 2
    assert model.evaluate_returns(starts).mean() == pytest.approx(expected)
    assert model.evaluate_returns(starts.iloc[1]).mean() == pytest.approx(expected[1])
    assert model.replace(x0=starts.iloc[1]).evaluate_returns().mean() == pytest.approx(expected[1])


def test_starts_of_a_dict_state():
    model = sp.Model(x0={"a": 0.0, "b": 0.0}, horizon=1.0, terminal_reward=lambda a, b: a - 10 * b)
    frame = pd.DataFrame({"b": [1.0, 2.0], "note": ["x", "y"], "a": [3.0, 5.0]}, ["p", "q"])
    for starts in (frame, {"a": frame.a, "b": frame.b[::-1]}):
        assert model.evaluate_returns(starts).mean() == pytest.approx([-7, -15])


def test_rows_that_belong_together():
    table = pd.DataFrame({"t": [0.5, 1.5], "amount": [1.0, 100.0]}, ["first", "second"])
    for at in (sp.At(table.t, reward=table.amount[::-1]), sp.At([0.5, 1.5], reward=pd.Series({1.5: 100.0, 0.5: 1.0}))):
        assert sp.Model(x0=0.0, events=[at], horizon=1.0).evaluate_returns().mean() == pytest.approx(1)
    assert sp.Returns.from_draws(table.t, table.amount[::-1]).mean() == pytest.approx(150.5 / 101)
    joint = sp.Model(x0=0.0, params={"p": 0.0, "q": 0.0}).with_draws({"p": table.t, "q": table.amount[::-1]})
    assert joint.params["q"].values.tolist() == [1, 100]
    moves = pd.DataFrame({"b": [1.0, 0.0], "a": [0.0, 0.0]}, ["a", "b"])
    chain = sp.MarkovChain(moves, pd.Series({"b": 10.0, "a": 1.0}), 0.5)
    assert chain.evaluate_returns(0).mean() == pytest.approx(6)


def test_data_arrays_count_as_series_and_frames_do():
    def reversed_array(value):
        return xr.DataArray(value.loc[::-1])

    arguments = {"drift": DRIFT, "diffusion": SCALES, "correlation": CORRELATION}
    model = sp.Model(x0=xr.DataArray(START), **{name: reversed_array(value) for name, value in arguments.items()})
    drift, covariance = motion(model)
    assert drift == pytest.approx(DRIFT.to_numpy())
    assert covariance == pytest.approx(CORRELATION.to_numpy() * np.outer(SCALES, SCALES))
    assert model.replace(x0=reversed_array(START)).x0.tolist() == [1, 2, 3]
    assert model.replace(params={"w": reversed_array(SCALES)}, reward=1.0).params["w"].tolist() == [0.5, 1, 2]
    assert sp.At([0.5], update=reversed_array(DRIFT)).update.labels == ("c", "b", "a")
    assert model.to_gymnasium(0.1, until=1.0)._observation_labels == ("a", "b", "c")

    batch = xr.DataArray(np.arange(12.0).reshape(3, 2, 2), {"name": list("cab")}, ("name", "i", "j"))
    for layout in (model._layout, sp.Model(x0=START.to_dict())._layout):
        assert layout.flatten_batch("x", batch)[1, 0].tolist() == [6, 10, 2]
        assert layout.flatten_batch("x", batch[:, 1]).tolist() == [[6, 10, 2], [7, 11, 3]]
    observed = read(xr.DataArray(pd.DataFrame([START, 2 * START], [10, 20])[["c", "a", "b"]].T), x0=START)
    assert (observed.times.tolist(), observed.states.tolist()) == ([10, 20], [[1, 2, 3], [2, 4, 6]])
    dataset = xr.Dataset({name: ("time", [value, 0]) for name, value in START[::-1].items()}, {"time": [5, 3]})
    assert read(dataset, x0=START).states.tolist() == [[0, 0, 0], [1, 2, 3]]


@pytest.mark.parametrize("actions", [sp.Interval(0.0, DRIFT[::-1]), pd.DataFrame([DRIFT[::-1]])])
def test_an_action_with_the_labels_of_the_state(actions):
    model = sp.Model(x0=START, drift=lambda action: action, diffusion=1.0, actions=actions, policy=DRIFT[::-1])
    assert motion(model)[0].tolist() == [4, 5, 6]


DRAWS = pd.DataFrame({"c": [3.0, 30.0], "a": [1.0, 10.0], "b": [2.0, 20.0]})


@pytest.mark.parametrize("labelled", ["state", "parameter"])
@pytest.mark.parametrize(
    "posterior",
    [
        {"w": DRAWS},
        DRAWS.rename(columns="w[{}]".format),
        pd.concat({"w": DRAWS}, axis=1),
        {"w": xr.DataArray(DRAWS.T)},
        xr.Dataset({"w": xr.DataArray(DRAWS, dims=("draw", "asset")).expand_dims("chain").T}),
    ],
)
def test_draws_are_matched_by_label(posterior, labelled):
    x0, weights = (START, np.zeros(3)) if labelled == "state" else (0.0, START)
    model = sp.Model(x0=x0, params={"w": weights}).replace(reward=1.0)
    assert model.with_draws(posterior).params["w"].values.tolist() == [[1, 2, 3], [10, 20, 30]]


def test_a_parameter_keeps_its_labels_and_its_name():
    model = sp.Model(x0=0.0, params={"w": START, "k": 1.0})
    assert model.replace(params={"w": DRIFT[::-1]}).params["w"].tolist() == [4, 5, 6]
    with pytest.raises(sp.ModelError, match=r"posterior\['w'\] has the labels"):
        model.with_draws({"w": DRAWS.rename(columns={"c": "d"})})
    with pytest.raises(sp.ModelError, match="Did you mean 'k'"):
        model.with_draws(xr.Dataset({"w": xr.DataArray(DRAWS), "K": ("dim_0", [1.0, 2.0])}))


def read(states, times=None, unit=None, x0=0.0):
    """Returns the observations that `fit` would make of these data."""
    return observations(sp.Model(x0=x0)._layout, states, times, unit, 0.0)


def test_observed_columns_and_times():
    frame = pd.DataFrame([START, 2 * START], [10, 20])
    observed = read(frame[["c", "a", "b"]], pd.Series({20: 2.0, 10: 1.0}), x0=START)
    assert observed.states.tolist() == frame.to_numpy().tolist()
    assert observed.times.tolist() == [1, 2]


def test_gaps_do_not_move_the_origin_of_time():
    series = pd.Series([np.nan] * 3 + [1.0] * 5, pd.date_range("2020-01-01", periods=8))
    assert read(series[::-1], unit="day").times.tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("unit", "seconds"),
    [("ms", 1e-3), ("500ms", 0.5), ("s", 1), (np.timedelta64(2, "h"), 7200), (np.timedelta64(1, "Y"), 31_557_600)],
)
def test_units_of_time(unit, seconds):
    assert read([1.0, 2.0], pd.date_range("2020", periods=2), unit).times[1] == pytest.approx(86_400 / seconds)
    assert read([1.0, 2.0], pd.Timedelta(days=1), unit).times[1] == pytest.approx(86_400 / seconds)


def test_dates_centuries_apart():
    dates = np.array(["1700-01-01", "2100-01-01"], "datetime64[ns]")
    assert read([1.0, 2.0], dates, "day").times[1] == 146_097


@pytest.mark.parametrize(
    ("states", "times", "message"),
    [
        (["0.1", ".", "0.3"], 1.0, r"'\.' in row 1"),
        (pd.Series(["0.1", "n/a"], ["2020-01-01", "2020-01-02"]), None, "'n/a' in row 2020-01-02"),
        ([1.0, 2.0, 3.0], ["2020-01-01", "2020-01-02", "Total"], "'Total' in row 2"),
        ([1.0, 2.0, 3.0], ["0.5", "1.5", "Total"], "'Total' in row 2"),
        ([1.0, np.inf], 1.0, "infinite value in row 1"),
    ],
)
def test_a_bad_cell_is_named_with_its_row(states, times, message):
    with pytest.raises(ValueError, match=message):
        read(states, times)


@pytest.mark.parametrize("y0", [(1.0, 2.0), (1.0, jnp.array([2.0, 0.0]))], ids=["numbers", "arrays"])
def test_a_tuple_state_from_diffrax(y0):
    term = diffrax.ODETerm(lambda t, y, _: (jnp.sum(y[1]), -y[1]))
    model = sp.Model.from_diffrax(term, x0=y0, calculus="ito", horizon=1.0, terminal_reward=lambda x: x[0])
    assert model.evaluate_returns().mean() == pytest.approx(3 - 2 / np.e, rel=1e-4)
    assert model.evaluate_returns((5.0, y0[1])).mean() == pytest.approx(7 - 2 / np.e, rel=1e-4)


def test_a_misspelt_argument():
    with pytest.raises(TypeError, match=r"Model has no argument 'difusion'. Did you mean 'diffusion'"):
        sp.Model(difusion=1)
