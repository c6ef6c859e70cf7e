"""Columns of the data that set a parameter or the action."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import LogNormal, Normal
from scipy import stats

import sdeprob as sp
from tests.series import log_likelihoods

PUSHED = sp.Model(
    x0=0.0,
    drift=lambda action, b, wind: b * action + wind,
    diffusion=0.5,
    actions=[-1.0, 1.0],
    params={"b": Normal(0.0, 2.0), "wind": 0.0},
)
LOG = pd.DataFrame(
    {"t": [0, 1, 1.5, 3], "x": [0, 0.7, np.nan, 2], "action": [1, -1, 1, np.nan], "wind": [0.2, 0, 0.4, 9]}
)


def test_inputs_hold_from_their_row_until_the_next_even_if_that_has_no_state():
    exact = stats.norm([2 + 0.2, 0.7 - 2 * 0.5 + 2.4 * 1.5], 0.5 * np.sqrt([1, 2])).logpdf([0.7, 2])
    assert log_likelihoods(PUSHED.replace(params={"b": 2.0}), "t", LOG[::-1], 1) == pytest.approx(exact)


@pytest.mark.verify
def test_an_input_may_move_a_switch_in_each_series():
    model = sp.Model(x0=0.0, drift=lambda t, end: jnp.where(t < end, 1.0, 0.0), diffusion=1.0, params={"end": 1.0})
    panel = [{"x": [0.0, 1.0], "end": [end, end]} for end in (0.3, 1.6)]
    assert log_likelihoods(model, 2.0, panel, 1)[::2] == pytest.approx(stats.norm([0.3, 1.6], 2**0.5).logpdf(1))


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.rename(columns={"wind": "Wind"}), "'Wind'.*Did you mean 'wind'"),
        (LOG.rename(columns={"action": "Action"}), "Did you mean 'action'"),
        (LOG.drop(columns="action"), "give the data a column 'action', or give policy="),
        (LOG.assign(action=[1, 0, 1, 1]), "0.0 in row 1, which is not among the model's actions"),
        (LOG.assign(wind=[0, np.nan, 0, 0]), r"'wind' of states has no finite number at 1.0 \(row 1\)"),
        (LOG.assign(b=1.0), r"params\['b'\] is uncertain"),
    ],
)
def test_a_column_that_would_be_ignored_or_misread_is_named(log, message):
    with pytest.raises(ValueError, match=message):
        PUSHED.fit(log, "t")


@pytest.mark.verify
def test_logged_actions_need_no_policy():
    rng = np.random.default_rng(0)
    actions = rng.choice([-1.0, 1.0], 400)
    steps = actions + 0.3 + 0.5 * rng.normal(size=400)
    fit = PUSHED.fit({"x": np.r_[0, steps.cumsum()[:-1]], "action": actions, "wind": np.full(400, 0.3)}, 1.0)
    draws = fit.model.params["b"].values
    assert draws.mean() == pytest.approx(((steps - 0.3) * actions)[:-1].mean(), abs=0.004)
    assert draws.std() == pytest.approx(0.025, rel=0.1)
    assert fit.current.params["wind"] == 0.3


@pytest.mark.verify
def test_each_subject_starts_with_its_own_dose_at_t0():
    model = sp.Model(
        x0=lambda Dose, volume: Dose / volume, drift=lambda x: -x, params={"Dose": 1.0, "volume": LogNormal(0.0, 1.0)}
    )
    table = pd.DataFrame([(dose, t) for dose in (3.0, 5.5) for t in (0.5, 1.0, 2.0)], columns=["Dose", "t"])
    table = table.assign(id=table.Dose, x=table.Dose / 0.485 * np.exp(-table.t))
    fit = model.fit(table, "t", by="id", noise=0.05)
    assert fit.model.params["volume"].values.mean() == pytest.approx(0.485, abs=0.001)  # its deviation is 0.003
    assert "6 observations" in repr(fit)
