"""Saving and loading."""

import shutil
from pathlib import Path

import diffrax
import numpy as np
import pytest
import xarray as xr

import sdeprob as sp
from tests import DATA, families


@pytest.fixture(scope="module")
def returns():
    return families.case("ou")[0].evaluate_returns([0.0, 1.0], solver=sp.MonteCarlo(), tol=0.05)


@pytest.mark.parametrize("index", [0, slice(None)])
def test_a_round_trip_keeps_everything_and_can_overwrite_its_file(returns, index, tmp_path):
    path, original = tmp_path / "résultat 1.nc", returns[index]
    original.save(path)
    sp.load(path).save(str(path))
    loaded = sp.load(path)
    assert (str(loaded), loaded.solver) == (str(original), original.solver)
    assert loaded.summary().equals(original.summary())
    np.testing.assert_array_equal(loaded.to_arviz().posterior["returns"], original.to_arviz().posterior["returns"])


def test_an_integrator_comes_back(returns, tmp_path):
    sp.Returns(returns._stored, sp.MonteCarlo(integrator=diffrax.Heun())).save(tmp_path / "a.nc")
    assert isinstance(sp.load(tmp_path / "a.nc").solver.integrator, diffrax.Heun)


def test_format_1_opens():
    loaded = sp.load(DATA / "returns_format_1.nc")
    assert loaded.solver == sp.MonteCarlo(paths=200, steps=46, until=10, growth=3.33)
    np.testing.assert_allclose(loaded.mean(), [0, 2 / 3], atol=3 * (2 / 3) / np.sqrt(200))
    assert loaded.to_arviz().posterior["start"].values.tolist() == [0, 1]


def test_a_failed_save_leaves_the_old_file_whole(returns, tmp_path, monkeypatch):
    path = tmp_path / "a.nc"
    returns[0].save(path)

    def fill_the_disk(draft, contents):
        draft.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        returns[1].save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert sp.load(path).mean() == returns[0].mean()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"mean,std\n1,2\n",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-5000] + bytes(8) + data[-4992:],
    ],
)
def test_a_damaged_file_is_named(returns, damage, tmp_path):
    path = tmp_path / "a.nc"
    returns.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"a\.nc is damaged"):
        sp.load(path)


@pytest.mark.parametrize(("attrs", "message"), [({"sdeprob_format": 99}, "upgrade"), ({}, "not saved by sdeprob")])
def test_a_newer_or_foreign_file_is_refused(attrs, message, tmp_path):
    xr.Dataset(attrs=attrs).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match=message):
        sp.load(tmp_path / "a.nc")


def test_format_1_opens_for_a_network():
    field = sp.load(DATA / "network_format_1.nc")
    assert sp.distance(field(1.0), families.ou()[1]) < 2 * field.error < 0.3


@pytest.mark.parametrize("name", ["DEICIDE", "QuantileTD", "SketchDQN"])
def test_format_1_opens_for_an_agent(name):
    learned = sp.load(DATA / f"{name}_format_1.nc")
    assert type(learned.agent).__name__ == name
    assert sp.distance(learned.returns(0.5, 0), families.ou(x0=0.5)[1]) < 0.3


def test_a_checkpoint_of_format_1_goes_on(tmp_path):
    path = shutil.copy(DATA / "QuantileTD_format_1.nc", tmp_path)
    earlier = sp.load(path)
    learned = earlier.agent.train(families.ou()[0].to_gymnasium(0.2), 25_000, updates=3100, checkpoint=path)
    assert learned.curve.head(len(earlier.curve)).equals(earlier.curve)
    assert learned.curve.updates.iloc[-1] == 3100


def test_a_save_keeps_permissions_and_respects_a_read_only_file(returns, tmp_path, monkeypatch):
    path, modes, write = tmp_path / "law.nc", [], Path.write_bytes
    path.touch(0o600)

    def watched(draft, contents):
        write(draft, contents)
        modes.append(draft.stat().st_mode & 0o777)

    monkeypatch.setattr(Path, "write_bytes", watched)
    returns.save(path)
    assert modes == [path.stat().st_mode & 0o777] == [0o600]
    path.chmod(0o400)
    for target, error in ((path, PermissionError), (tmp_path, IsADirectoryError)):
        with pytest.raises(error, match="Cannot save"):
            returns[0].save(target)
    assert sp.load(path).shape == returns.shape


def test_format_2_opens_with_parts_and_a_target():
    loaded = sp.load(DATA / "parts_format_2.nc")
    assert "in Mean(), converged" in str(loaded)
    assert abs(loaded.mean() - 2) <= loaded.error <= 0.2
    assert loaded.covariance().to_numpy() == pytest.approx(np.array([[0, 0], [0, 1]]), abs=0.1)
    assert loaded.parts["fee"].mean() == pytest.approx(2)


def test_format_3_opens_with_measured_tails():
    loaded = sp.load(DATA / "tails_format_3.nc")
    value, bar = loaded.summary().loc["mean"]
    assert abs(value + 0.28665) <= bar < 0.1
    assert loaded.cdf(-100.0) == pytest.approx(2.8665e-7, rel=0.1)
    assert abs(loaded.std() - 535.4) <= loaded.summary().loc["std", "error"] < 50


def test_a_save_spares_other_data_and_expands_the_home_folder(returns, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "data.csv").write_text("x\n1\n")
    with pytest.raises(FileExistsError, match="holds other data"):
        returns.save("~/data.csv")
    assert (tmp_path / "data.csv").read_text() == "x\n1\n"
    for _ in range(2):  # an earlier result may be replaced, whatever its name
        returns.save("~/result.bin")
    np.testing.assert_array_equal(sp.load("~/result.bin").mean(), returns.mean())
