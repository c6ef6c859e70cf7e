"""Rewards as dicts."""

import numpy as np
import pytest
from numpyro.distributions import Exponential, Normal
from scipy.stats import norm

import sdeprob as sp

BOOK = sp.Model(
    x0=np.zeros(2),
    diffusion=np.array([1.0, 2.0]),
    correlation=0.5,
    horizon=1.0,
    terminal_reward=lambda x: {"a": x[0], "b": x[1]},
    events=[sp.At([0.5, 0.2], reward={"c": Normal(0.0, 1.0), "a": [1, 2]})],
)
MEANS, COVARIANCE = np.array([3, 0, 0]), np.array([[1, 1, 0], [1, 4, 0], [0, 0, 2]])


@pytest.fixture(scope="module")
def found():
    return BOOK.evaluate_returns(solver=sp.MonteCarlo(paths=49152))


def test_parts_have_their_own_laws_and_the_gaussian_covariance(found):
    assert sp.distance(found.parts["b"], norm(0, 2)) < 2 * found.parts["b"].error
    table = found.covariance()
    bars = np.array([list(row.values()) for row in table.attrs["error"].values()])
    assert np.all(abs(table.to_numpy() - COVARIANCE) < bars)
    assert bars.max() < 0.06


@pytest.mark.parametrize(("tail", "sign"), [("lower", -1), ("upper", 1)])
def test_contributions_match_the_closed_form_and_sum_to_the_total(found, tail, sign):
    shares = found.contributions(sp.CVaR(0.05, tail))
    exact = MEANS + sign * COVARIANCE.sum(1) / 3 * norm.pdf(norm.ppf(0.05)) / 0.05
    assert np.all(abs(shares - exact) < list(shares.attrs["error"].values()))
    assert max(shares.attrs["error"].values()) < 0.12
    assert shares.sum() == pytest.approx(found.cvar(0.05, tail), abs=1e-12)


def test_parts_survive_a_file_and_are_joint_in_arviz(found, tmp_path):
    found.save(tmp_path / "parts.nc")
    again = sp.load(tmp_path / "parts.nc")
    assert again.covariance().equals(found.covariance())
    draws = again.to_arviz().posterior
    assert draws["parts"].sum("part").values == pytest.approx(draws["returns"].values, abs=1e-9)
    assert draws["part"].values.tolist() == ["a", "b", "c"]


@pytest.mark.verify
def test_every_kind_of_reward_takes_a_dict_in_a_batch():
    model = sp.Model(
        x0=0.5,
        diffusion=1.0,
        reward={"time": 1.0, "place": lambda x: 0 * x},
        jumps=[sp.Jumps(2.0, reward={"claims": Exponential(1.0)})],
        boundaries=[sp.Absorb(below=0.0, reward={"exit": 3.0}), sp.Reflect(above=1.0, reward={"pushes": 1.0})],
    )
    found = model.evaluate_returns([0.5, 1.0], tol=0.03)[1]
    for name, mean in {"time": 1, "place": 0, "claims": 2, "exit": 3, "pushes": 1}.items():
        value, bar = found.parts[name].summary().loc["mean"]
        assert abs(value - mean) <= bar + 1e-9 < 0.15
    assert model.evaluate_returns(1.0, solver=sp.HJB(), tol=0.05).mean() == pytest.approx(7, abs=0.1)


def test_what_cannot_be_split_is_named(found):
    with pytest.raises(sp.ModelError, match=r"reward is one number.*make it a dict"):
        BOOK.replace(reward=1.0)
    with pytest.raises(ValueError, match="too few"):
        found.contributions(sp.CVaR(1e-5))
    with pytest.raises(ValueError, match="no parts"):
        sp.Returns.from_draws([1.0, 2.0]).covariance()
