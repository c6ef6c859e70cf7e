"""The command line, and the gallery that it runs."""

import json
import math
from pathlib import Path

import pytest

import sdeprob as sp
from sdeprob.cli import main
from tests import ROOT
from tests.exact.barriers import two_barrier
from tests.exact.dates import PRICES
from tests.exact.jumps import mean_dividends
from tests.sweeps import swept

GALLERY = ROOT / "models"
OU = str(GALLERY / "ou.py")


def dividends_until_ruin(drift=0.5, rate=0.1, barrier=2.5, surplus=1.0):
    up, down = (-drift + sign * math.sqrt(drift**2 + 2 * rate) for sign in (1, -1))
    return (math.exp(up * surplus) - math.exp(down * surplus)) / (
        up * math.exp(up * barrier) - down * math.exp(down * barrier)
    )


MEANS = {
    "asian": 2 * math.expm1(0.05) / 0.05,
    "battery": 0.5,
    "merton": 2 * math.sqrt(0.1) / (0.2 + 0.05 / 2 + 0.15**2 / 8),
    "regulator": -1.5 * (1 + 0.49 / 0.5) / 2.1,
    "cir": 0.2 + 0.02 * math.expm1(-2.5),
    "decision": two_barrier().mean,
    "dividends": dividends_until_ruin(),
    "insurer": mean_dividends(surplus=5.0, premium=1.5, rate=1.0, claim=1.0, beta=0.05, barrier=6.0),
    "heston": 100 * math.expm1(0.02) / 0.02,
    "munos": 2 * math.sqrt(0.3),
    "ou": 2 / 3,
    "perpetuity": 12.5,
    "quadratic_cost": -0.6,
} | {name: price() for name, price in PRICES.items()}


@pytest.mark.parametrize(
    "path",
    swept([GALLERY / f"{name}.py" for name in MEANS], quick=[GALLERY / "ou.py", GALLERY / "heston.py"]),
    ids=lambda path: path.stem,
)
def test_each_gallery_model_has_its_exact_mean(path, capsys):
    assert main(["run", str(path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert abs(result["mean"] - MEANS[path.stem]) <= result["error_bars"]["mean"] < 0.03 * result["std"]


def test_every_option(tmp_path, capsys):
    plot, saved = tmp_path / "a.png", tmp_path / "a.nc"
    options = ["--x0", "[-3, 3]", "--param", "theta=2.5", "--tol", "0.03", "--solver", "monte-carlo"]
    assert main(["run", OU, *options, "--plot", str(plot), "--save", str(saved)]) == 0
    assert capsys.readouterr().out == f"{sp.load(saved)}\n"
    assert sp.load(saved).mean() == pytest.approx([-1, 1], abs=0.02)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.verify
def test_compare_shows_every_solver_and_their_distances(capsys):
    assert main(["compare", OU, "--tol", "0.05"]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split() == ["MonteCarlo", "HJB", "SketchDP", "JKO", "SVGD", "Langevin", "NeuralQuantiles"]
    distances = [float(word) for line in lines if line.startswith("distance") for word in line.split()[3:]]
    assert 0 < min(distances) <= max(distances) < 0.1


def test_a_missed_tolerance_has_its_own_status(capsys):
    assert main(["run", OU, "--tol", "1e-7", "--budget", "0.2"]) == 3
    output = capsys.readouterr()
    assert "NOT converged" in output.out
    assert "warning:" in output.err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, [], "is not a file"),
        ("x = 1", [], "must define a variable `model`"),
        (
            "import sdeprob as sp\nmodel = sp.Model(x0=0, reward=lambda y: y)",
            [],
            "line 2: ModelError: reward",
        ),
        ("model = (", [], "SyntaxError"),
        (Path(OU).read_text(), ["--param", "teta=1"], "Did you mean 'theta'"),
        (Path(OU).read_text(), ["--x0", "{'s': 1}"], "x0 is a dict"),
    ],
)
def test_errors_are_one_message(source, options, message, tmp_path, capsys):
    path = tmp_path / "model.py"
    if source:
        path.write_text(source)
    assert main(["run", str(path), *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [["--solver", "guess"], ["--param", "theta"], ["--x0", "one"], ["--save", "no/such/a.nc"]]
)
def test_bad_options_are_refused_before_any_work(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", OU, *options])
    assert options[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        ["--save", "m.py"],
        ["--save", "link.nc"],
        ["--plot", "m.py"],
        ["--save", "data.csv"],
        ["--save", "a.png", "--plot", "a"],
    ],
)
def test_no_file_of_the_users_is_overwritten(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    contents = {"m.py": Path(OU).read_text(), "data.csv": "1,2"}
    for name, text in contents.items():
        Path(name).write_text(text)
    Path("link.nc").hardlink_to("m.py")
    assert main(["run", "m.py", *options]) == 1
    assert options[0] in capsys.readouterr().err
    assert {name: Path(name).read_text() for name in contents} == contents


def test_a_negative_start_with_an_exponent(capsys):
    assert main(["run", OU, "--x0", "-3e0", "--json", "--tol", "0.03"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(-2, abs=0.02)
