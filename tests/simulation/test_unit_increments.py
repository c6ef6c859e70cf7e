"""The increments of a coarse step are those of the path through its two fine steps, and rewards are weighed rightly."""

import jax
import numpy as np
import pytest
from scipy import integrate

from sdeprob.simulation.increments import Channels, bridge_maximum, merged
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.quadrature import discounting

LAYOUT = Channels(motions=1, areas=1, peaks=1)
UP = np.ones(1)


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def two_steps(seed):
    return [LAYOUT.increments(normals) for normals in np.random.default_rng(seed).normal(size=(2, LAYOUT.total))]


def rise_integral_and_maximum(drawn, length):
    """Returns `W(h)`, `∫ W dt = h (W(h) / 2 + H)` and `max W` over a step, where the area `H` has variance `h / 12`."""
    rise = np.sqrt(length) * float(drawn.brownian[0])
    area = np.sqrt(length / 12) * float(drawn.area[0])
    return rise, length * (rise / 2 + area), bridge_maximum(0.0, rise, length * float(drawn.peak(0, UP)))


@pytest.mark.parametrize("seed", range(4))
def test_a_merged_step_has_the_end_the_integral_and_the_maximum_of_the_same_path(seed):
    first, second = two_steps(seed)
    first_rise, first_integral, first_maximum = rise_integral_and_maximum(first, 0.3)
    second_rise, second_integral, second_maximum = rise_integral_and_maximum(second, 0.5)
    expected = (
        first_rise + second_rise,
        first_integral + 0.5 * first_rise + second_integral,
        max(first_maximum, first_rise + second_maximum),
    )
    assert rise_integral_and_maximum(merged(first, second, 0.3, 0.5), 0.8) == pytest.approx(expected)


def test_a_step_of_no_length_leaves_the_other_as_it_is():
    first, second = two_steps(0)
    for lengths, kept in [((0.7, 0.0), first), ((0.0, 0.7), second)]:
        drawn = merged(first, second, *lengths)
        assert rise_integral_and_maximum(drawn, 0.7) == pytest.approx(rise_integral_and_maximum(kept, 0.7))


def test_the_maximum_of_a_bridge_has_the_law_of_the_reflection_principle():
    start, end, variance = 0.4, -0.3, 1.7
    exponential = np.linspace(0, 9, 10)
    maximum = bridge_maximum(start, end, variance * exponential)
    np.testing.assert_allclose(np.exp(-2 * (maximum - start) * (maximum - end) / variance), np.exp(-exponential))


def test_each_bridge_maximum_has_normals_of_its_own():
    drawn = Channels(motions=1, areas=0, peaks=2).increments(np.array([9.0, 1.0, 2.0, 3.0, 4.0]))
    assert [drawn.peak(0, UP), drawn.peak(1, UP), drawn.from_channel(1).peak(0, UP)] == [2.5, 12.5, 12.5]


def test_the_quadrature_has_the_right_derivative_on_both_sides_of_its_switch_and_at_zero():
    decays = np.array([0.0, 0.4999, 0.5001, -2.0, 30.0])
    slopes = jax.jit(jax.vmap(jax.grad(lambda decay: discounting(decay, Loops()).late)))(decays)
    expected = [integrate.quad(lambda s, z: -(s**2) * np.exp(-z * s), 0, 1, args=(decay,))[0] for decay in decays]
    np.testing.assert_allclose(slopes, expected, rtol=1e-10)
