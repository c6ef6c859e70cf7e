import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from models.heston import model as heston
from tests import families


def test_far_apart_unsorted_times_get_the_exact_law():
    times = [4, 0, 0.5, 4]
    paths = families.case("ou")[0].simulate(times, paths=40_000)
    assert paths.states.shape == paths.accrued.shape == (40_000, 4)
    assert (paths.states[:, 1] == 1).all()
    assert (paths.states[:, 0] == paths.states[:, 3]).all()
    for column in (0, 2):
        t = times[column]
        assert sp.distance(paths.states[:, column], stats.norm(np.exp(-t), np.sqrt((1 - np.exp(-2 * t)) / 2))) < 0.025


def test_absorbed_paths_stay_put_and_endings_are_paid():
    model = sp.Model(
        x0=0.0,
        diffusion=1.0,
        horizon=1.0,
        terminal_reward=-1.0,
        boundaries=[sp.Absorb(above=1.0, reward=2.0)],
    )
    paths = model.simulate(jnp.linspace(0, 1, 5), paths=20_000)
    absorbed = paths.states == 1
    assert (np.diff(absorbed.astype(int)) >= 0).all()
    np.testing.assert_array_equal(paths.accrued, np.where(absorbed, 2, [0, 0, 0, 0, -1]))
    np.testing.assert_allclose(absorbed.mean(0)[1:], 2 * stats.norm.sf(1 / np.sqrt(paths.times[1:])), atol=0.012)


def test_a_dict_state_from_a_batch_of_starts():
    paths = heston.simulate(np.linspace(0, 1, 11), paths=400, x0={"s": [90, 110], "v": 0.04})
    assert paths.states["s"].shape == (2, 400, 11)
    assert paths.states["v"].min() == 0
    data = paths.to_arviz()
    np.testing.assert_array_equal(
        data.posterior["states"].sel(time=0, component="s").mean(["chain", "draw"]), [90, 110]
    )
    assert len(az.summary(data, var_names="accrued", kind="stats")) == 22
    assert [axes.get_ylabel() for axes in paths.plot().axes] == ["s", "v", "accrued return"]


@pytest.mark.parametrize("times", [[], [-1.0], [2.0], [np.nan], ["2024-01-01"], [[0.5]]])
def test_bad_times_are_refused(times):
    with pytest.raises(ValueError, match="times"):
        heston.simulate(times, paths=10)


def test_too_much_output_is_refused():
    with pytest.raises(ValueError, match="limit"):
        heston.simulate(np.linspace(0, 1, 1000), paths=10**9)


def test_nan_paths_are_explained():
    with pytest.raises(sp.SolverError, match="nonnegative"):
        sp.Model(x0=0.1, diffusion=jnp.sqrt).simulate([1.0], paths=100)
