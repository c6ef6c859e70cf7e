"""Plots of laws, their bands, and overlays."""

import dataclasses
import inspect

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from sdeprob.laws.plots import _chance_band
from tests.laws.test_returns import law_of
from tests.reference import OBJECTS

GAUSSIAN = law_of(np.random.default_rng(0).normal(1, 2, 20_000))


def test_the_plot_marks_the_quantile_cvar_and_atoms():
    for axes in GAUSSIAN.plot(alpha=0.1, tail="upper").axes:
        marks = [line.get_xdata()[0] for line in axes.lines[1:]]
        assert marks == pytest.approx([GAUSSIAN.quantile(0.9), GAUSSIAN.cvar(0.1, "upper")])
    assert law_of(np.zeros(10)).plot().axes[0].texts[0].get_text() == "P = 1.00"


@pytest.mark.parametrize("cell", [0, -1])
def test_a_wide_bar_in_a_far_tail_leaves_the_band_narrow_in_the_middle(cell):
    estimate = GAUSSIAN._estimate
    bias = np.zeros((1, len(estimate.law.low)))
    bias[0, cell] = 100.0
    bottom, top = _chance_band(dataclasses.replace(estimate, bias=bias), np.array([1.0]), is_tail=False)
    assert 0.45 < bottom < 0.5 < top < 0.55


@pytest.mark.parametrize(("kind", "curve"), [("density", "pdf"), ("cdf", "cdf"), ("tail", "sf")])
def test_a_band_holds_the_true_curve_and_not_a_wrong_one(kind, curve):
    (axes,), z = GAUSSIAN.plot(kind=kind).axes, np.linspace(-2, 6, 100)
    band = axes.collections[0].get_paths()[0]
    true, wrong = (band.contains_points(np.c_[z, getattr(stats.norm(mean, 2), curve)(z)]).mean() for mean in (1, 1.4))
    assert true > 0.95 > 0.5 > wrong
    assert axes.get_yscale() == ("log" if kind == "tail" else "linear")


@pytest.mark.parametrize("kind", [None, "density", "cdf", "tail"])
def test_laws_are_overlaid_in_their_own_colours_and_all_stay_in_view(kind):
    figure, axes = plt.subplots()
    for label, law in {"_low": GAUSSIAN, "$high^": law_of(np.random.default_rng(0).normal(20, 0.1, 500))}.items():
        assert law.plot(kind=kind, ax=axes, label=label) is figure
    figure.canvas.draw()
    assert plt.get_fignums() == [figure.number]
    assert len({str(line.get_color()) for line in axes.lines}) == 2
    assert len(axes.get_legend().texts) == 2
    assert axes.get_xlim()[0] < 0 and axes.get_xlim()[1] > 20
    assert axes.get_ylim()[1] >= max(np.nanmax(line.get_ydata()) for line in axes.lines)


def test_an_unconverged_law_says_so_on_any_axes():
    figure = sp.Returns.from_draws([0.0, 1.0, 3.0]).plot(ax=plt.subplots()[1], label="few")
    assert "few, not converged" in figure.axes[0].get_legend().texts[0].get_text()


@pytest.mark.parametrize("name", [name for name in OBJECTS if name.endswith(".plot")])
def test_every_plot_takes_axes_and_a_label(name):
    assert {"ax", "label"} <= inspect.signature(OBJECTS[name]).parameters.keys()


@pytest.mark.parametrize("arguments", [{"kind": "pdf"}, {"ax": "left"}])
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        GAUSSIAN.plot(**arguments)
