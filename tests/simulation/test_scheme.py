"""The step and its random numbers, checked without sampling noise where that is possible."""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

import sdeprob as sp
from sdeprob.problem.build import build_problem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import sobol, threefry
from sdeprob.simulation.increments import Channels, merged
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.quadrature import discounting
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.step import channels

DIFFUSIONS = {
    "additive": {"diffusion": [0.5, 1.0], "correlation": 0.4},
    "clocked": {"diffusion": lambda t: jnp.array([[1 + t**2], [jnp.cos(t)]])},
    "componentwise": {"diffusion": lambda x, t: jnp.sin(x + t), "correlation": -0.6},
    "one noise": {"diffusion": lambda x: jnp.array([[x[1] ** 2], [jnp.cos(x[0])]])},
    "coupled": {"diffusion": lambda x: jnp.sin(x[::-1]) + x, "correlation": 0.3},
    "noncommutative": {"diffusion": lambda x, t: jnp.array([[x[1], jnp.sin(x[0])], [1 + t, x[0] * x[1]]])},
    "stratonovich": {
        "diffusion": lambda x: jnp.array([[x[1], 0.3], [1.0, x[0] ** 2]]),
        "calculus": "stratonovich",
    },
}


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_one_step_matches_the_semigroup_to_third_order(name):
    model = sp.Model(
        x0=[0.7, -0.4], t0=0.3, drift=lambda x, t: jnp.array([x[1] * t, -jnp.sin(x[0])]), **DIFFUSIONS[name]
    )

    def probe(x, t=None):
        return jnp.array([jnp.exp(x[0] - 0.5 * x[1]), jnp.cos(x[0] * x[1] + x[1])])

    def with_time(f):
        return lambda x, t: model.generator(f)(x, t) + jax.jacfwd(f, 1)(x, t)

    with jax.enable_x64(True):
        problem, x0, t0 = build_problem(model), jnp.asarray(model.x0), jnp.asarray(model.t0)
        layout = channels(problem, Platen(), ())
        nodes, weights = np.polynomial.hermite_e.hermegauss(5)
        normals = np.array(list(itertools.product(nodes, repeat=layout.total)))
        chances = np.prod(list(itertools.product(weights / weights.sum(), repeat=layout.total)), axis=1)

        @jax.jit
        def local_error(h):
            def step(normal):
                return probe(Platen().step(problem, Point(t0, x0), Point(t0 + h, x0), h, layout.increments(normal)))

            series = probe(x0) + h * with_time(probe)(x0, t0) + h**2 / 2 * with_time(with_time(probe))(x0, t0)
            return jnp.linalg.norm(chances @ jax.vmap(step)(normals) - series)

        assert np.log2(local_error(2e-3) / local_error(1e-3)) == pytest.approx(3, abs=0.05)


def test_the_hash_is_threefry():
    key, counts = np.array([7, 2**31 + 5], np.uint32), np.arange(8, dtype=np.uint32) * 123457
    ours = threefry.hashed(tuple(jnp.asarray(key)), counts[:4], counts[4:])
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(key, counts))


def test_the_direction_numbers_are_those_of_scipy():
    points = stats.qmc.Sobol(sobol.directions().shape[1], scramble=False, bits=32).random_base2(sobol.BITS)
    key_data = (points * 2**32).astype(np.uint32)
    steps = 2 ** np.arange(sobol.BITS)  # SciPy's points come in Gray code order
    np.testing.assert_array_equal(sobol._with_bits_reversed(sobol.directions()), key_data[steps] ^ key_data[steps - 1])


@pytest.mark.parametrize("decay", [0.0, 1e-9, -0.3, 0.4999, 0.5001, -2.0, 7.0, 800.0])
def test_the_weights_of_a_steps_rewards_are_their_integrals(decay):
    with jax.enable_x64(True):
        found = discounting(decay, Loops())
    early = mpmath.quad(lambda s: mpmath.exp(-decay * s) * (1 - s), [0, 0.01, 0.1, 1])
    late = mpmath.quad(lambda s: mpmath.exp(-decay * s) * s, [0, 0.01, 0.1, 1])
    assert list(map(float, found)) == pytest.approx([np.exp(-decay), float(early), float(late)], rel=1e-14)


def normals(count, channel_count):
    key = threefry.scrambled(jnp.array([0, 1], np.uint32))
    numbers = np.arange(channel_count, dtype=np.uint32)[:, None]
    return np.asarray(jax.jit(threefry.normal_pairs)(key, numbers, np.arange(count, dtype=np.uint32), np.uint32(3)))


def assert_independent(rows):
    correlation = np.corrcoef(rows) - np.eye(len(rows))
    assert np.abs(correlation).max() < 4.5 / np.sqrt(len(rows[0]))


def test_normals_are_normal_and_independent():
    rows = np.concatenate(normals(200_000, 2))
    assert stats.kstest(rows.ravel(), "norm").pvalue > 1e-3
    assert_independent([*rows, *rows**2, np.roll(rows[0], 1)])


def test_merged_increments_have_the_law_of_fresh_ones():
    layout = Channels(motions=1, areas=1, peaks=1)

    def merge(first, second):
        drawn = merged(layout.increments(first), layout.increments(second), 0.3, 0.5)
        return drawn.brownian[0], drawn.area[0], drawn.peak(0, -np.ones(1))

    rows = np.array(jax.jit(jax.vmap(merge, in_axes=-1))(*normals(100_000, layout.total)))
    for row, law in zip(rows, ("norm", "norm", "expon"), strict=True):
        assert stats.kstest(row, law).pvalue > 1e-3
    for row in rows[1:]:
        assert_independent([row, rows[0], rows[0] ** 2])


def test_the_normal_quantile_has_float32_precision():
    levels = np.r_[np.geomspace(2.0**-25, 0.5, 500), 1 - np.geomspace(2.0**-24, 0.5, 500)].astype(np.float32)
    np.testing.assert_allclose(threefry.normal_quantile(levels), stats.norm.ppf(levels.astype(float)), atol=1e-5)
