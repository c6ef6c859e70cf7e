"""What ArviZ is given, and `compare`."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sdeprob as sp
from sdeprob.laws.export import stratified
from tests import families
from tests.laws.test_returns import law_of

MODEL, EXACT = families.case("ou")[0], stats.norm(2 / 3, 2 / 3)


@pytest.fixture(scope="module")
def paths():
    return MODEL.evaluate_returns([0.0, 1.0], solver=sp.MonteCarlo(), tol=0.05)


@pytest.fixture(scope="module")
def grid():
    return MODEL.evaluate_returns([0.0, 1.0], solver=sp.HJB())


def test_the_summary_of_a_grids_law_is_our_own_and_claims_no_r_hat(grid):
    data = grid.to_arviz()
    table = az.summary(data, kind="stats", round_to=9).astype(float)
    assert table["mean"].values == pytest.approx(grid.mean(), abs=1e-7)
    assert table["sd"].values == pytest.approx(grid.std(), rel=3e-4)
    assert data.posterior.sizes["chain"] == 1
    assert "mean nothing" in data.posterior.attrs["diagnostics"]


def test_each_chain_of_paths_holds_whole_scrambles_of_its_own(paths):
    data = paths.to_arviz()
    for at, chain in enumerate(data.posterior["returns"].sel(start=1.0).values):
        own = paths._estimate.draws[1].reshape(-1, 8)[:, [at, at + 4]]
        assert np.array_equal(np.sort(chain), np.sort(own, None))
    table = az.summary(data, round_to=6).astype(float)
    assert table["mean"].values == pytest.approx(paths.mean(), abs=1e-5)
    assert table["ess_bulk"].values == pytest.approx(paths.solver.paths, rel=0.15)
    assert (table["r_hat"] < 1.01).all()


def test_given_draws_are_one_chain_and_weights_count():
    places = np.linspace(-4, 6, 2001)
    assert sp.Returns.from_draws(places).to_arviz().posterior["returns"].shape == (1, 2001)
    draws = sp.Returns.from_draws(places, stats.norm.pdf(places, 1)).to_arviz().posterior["returns"]
    assert [draws.mean(), draws.std()] == pytest.approx([1, 1], abs=1e-3)


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30))
def test_stratified_draws_of_atoms_are_atoms_in_proportion(values):
    draws = stratified(law_of(values)._law, 64 * len(values))
    assert np.array_equal(np.sort(draws), np.sort(values).repeat(64))


def test_compare_has_statistics_distances_and_a_dimension_of_solvers(paths, grid):
    table = sp.compare({"paths": paths[1], "grid": grid[1], "exact": EXACT, "_$x^$": [0.0, 2.0]})
    assert table.loc["exact", ["mean", "std", "error"]].tolist() == pytest.approx([2 / 3, 2 / 3, 0], abs=1e-4)
    assert table.loc["paths", "distance to exact"] == pytest.approx(sp.distance(paths[1], EXACT))
    assert table.attrs["error"]["mean"]["paths"] == paths[1].summary().loc["mean", "error"]
    means = table.to_arviz().posterior["returns"].mean(["chain", "draw"])
    assert means.sel(solver=list(table.index)).values == pytest.approx(table["mean"].values, abs=1e-6)
    figure = table.plot(kind="cdf")
    figure.canvas.draw()
    assert len(figure.axes[0].get_legend().texts) == 4


def test_compare_takes_batches(paths, grid):
    table = sp.compare({"paths": paths, "grid": grid})
    assert table.loc[("grid", "x=1"), "mean"] == grid[1].mean()
    assert table.to_arviz().posterior["returns"].dims == ("chain", "draw", "solver", "start")


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({}, "must be a dict"),
        ([EXACT], "must be a dict"),
        ({"a": "text"}, r"results\['a'\]"),
        ({"a": [[1.0]], "b": [1.0]}, "shapes"),
    ],
)
def test_what_compare_cannot_take_is_named(results, message):
    with pytest.raises(ValueError, match=message):
        sp.compare(results)
