"""Random bits, Sobol points and the bridge through them, against independent answers."""

import jax
import numpy as np
import pytest
from scipy import stats

from sdeprob.simulation import sobol, threefry
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.time_grid import TimeGrid

KEY = (np.uint32(7), np.uint32(2**31 + 5))
DIMENSIONS = [0, 1, 5, 37]


def test_the_rounds_on_numpy_arrays_split_a_key_as_jax_does():
    words = threefry.rounds(tuple(np.full(3, word) for word in KEY), np.zeros(3, np.uint32), np.uint32([0, 1, 2]))
    np.testing.assert_array_equal(np.stack(words, 1), jax.random.split(np.array(KEY), 3))


def test_a_uniform_number_is_never_zero_and_never_above_one():
    np.testing.assert_array_equal(threefry.uniform(np.uint32([0, 2**31, 2**32 - 1])), [2.0**-32, 0.5, 1.0])


def test_the_unscrambled_points_are_those_of_scipy():
    counts = np.arange(64, dtype=np.uint32)
    gray_codes = counts ^ (counts >> 1)  # the order in which SciPy gives its points
    reversed_points = jax.jit(jax.vmap(lambda index: sobol._unscrambled_point(index, DIMENSIONS)))(gray_codes)
    expected = stats.qmc.Sobol(38, scramble=False).random_base2(6)[:, DIMENSIONS]
    np.testing.assert_array_equal(sobol._with_bits_reversed(np.asarray(reversed_points)) / 2**32, expected)


def test_each_scramble_keeps_one_point_in_every_stratum():
    paths = np.arange(2 * 64, dtype=np.uint32)
    points = np.asarray(jax.jit(jax.vmap(lambda path: sobol.coordinates(KEY, path, np.uint32(2), DIMENSIONS)))(paths))
    for scramble in (points[::2], points[1::2]):
        assert (np.sort(scramble >> 26, axis=0) == np.arange(64)[:, None]).all()
        assert len(np.unique(scramble[:, :2] >> 29, axis=0)) == 64  # the first two dimensions fill 8 by 8 squares
    assert not np.isin(points[::2], points[1::2]).any()


@pytest.mark.parametrize("decay", [0.0, 0.5, 30.0])
@pytest.mark.parametrize("steps", [6, 82])
def test_the_rotation_is_orthogonal(decay, steps):
    rotation = SobolBridge.on(TimeGrid.graded(1.0, steps, 3.0), 1, decay, 1).rotation
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(16), atol=1e-12)


def test_the_normals_of_a_block_add_up_to_its_sum_and_other_channels_are_left_alone():
    bridge = SobolBridge(np.array([0, 3, 5]), np.eye(2), np.uint32(1))
    sums = np.float32([[1.5], [-0.4]])
    free = np.random.default_rng(0).normal(size=(5, 2, 2)).astype(np.float32)  # with axes (pair, step, channel)
    conditioned = jax.jit(bridge.conditioned)
    remainder = np.zeros(1, np.float32)
    by_pair = []
    for pair in range(5):
        normals, remainder = conditioned(sums, pair, remainder, tuple(free[pair]))
        by_pair.append(normals)
    normals = np.array(by_pair)
    assert [normals[:3, :, 0].sum(), normals[3:, :, 0].sum()] == pytest.approx([1.5 * 6**0.5, -0.4 * 4**0.5], rel=1e-5)
    np.testing.assert_array_equal(normals[..., 1], free[..., 1])
