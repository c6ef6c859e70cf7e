"""Each elementary function is within the error that its docstring states, and treats special numbers as XLA does."""

import re

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

from sdeprob.simulation.native import elementary
from tests.simulation.native.running import SPECIAL, all_pairs, assert_agrees_with_vmap, natively, older_processors

RNG = np.random.default_rng(0)


def sizes(low, high, count=150):
    """Numbers of every order of magnitude between two."""
    return np.exp(RNG.uniform(np.log(low), np.log(high), count))


def either_sign(values):
    return values * RNG.choice([-1, 1], len(values))


def arguments(name, dtype):
    info = np.finfo(dtype)
    tiny, largest = 4 * float(info.tiny), float(info.max) / 4
    moderate = np.r_[RNG.uniform(-3, 3, 200), either_sign(sizes(1e-20, 1))]
    exponents = np.r_[moderate, RNG.uniform(np.log(tiny), np.log(largest), 150), np.log(4 * largest) - 1e-3]
    near_zeros = np.pi / 2 * RNG.integers(-60_000, 60_000, 100)
    angles = np.r_[moderate, either_sign(sizes(1, 1e5)), either_sign(sizes(1e5, largest, 20)), near_zeros]
    return {
        "exp": exponents,
        "expm1": exponents,
        "logistic": exponents,
        "log": np.r_[sizes(tiny, largest), sizes(0.3, 3), 1 + either_sign(sizes(info.eps, 0.1))],
        "log1p": np.r_[sizes(tiny, largest), -sizes(1e-20, 1), RNG.uniform(-1, 2, 150), sizes(info.eps, 0.1) - 1],
        "tanh": np.r_[moderate, either_sign(sizes(1, 100))],
        "sin": angles,
        "cos": angles,
        "tan": angles,
        "erf": np.r_[moderate, either_sign(sizes(1, 100))],
        "erfc": np.r_[moderate, RNG.uniform(0, np.sqrt(-np.log(tiny)) - 0.5, 300)],
        "erf_inv": either_sign(np.r_[RNG.uniform(0, 1, 200), sizes(1e-20, 1), 1 - sizes(info.epsneg, 0.1, 300)]),
    }[name].astype(dtype)


EXACT = {
    name: getattr(mpmath, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan", "erf", "erfc")
}
EXACT |= {"logistic": mpmath.sigmoid, "erf_inv": mpmath.erfinv}


def stated_error(function):
    return int(re.search(r"at most (\d+) ulp", function.__doc__)[1])


def worst_error(found, exact, *inputs):
    """In units of the last place."""
    with mpmath.workdps(40):
        truths = [exact(*map(float, point)) for point in zip(*inputs, strict=True)]
        errors = [float(abs(float(value) - truth)) for value, truth in zip(found, truths, strict=True)]
    return np.max(errors / np.spacing(abs(np.array(truths, float).astype(found.dtype))).astype(float))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_a_function_is_within_its_stated_error(name, dtype):
    x = arguments(name, dtype)
    assert worst_error(natively(getattr(lax, name), x), EXACT[name], x) <= stated_error(getattr(elementary, name))


@pytest.mark.parametrize("processor", older_processors())
@pytest.mark.parametrize("name", ["exp", "log", "cos", "erfc"])
def test_the_errors_hold_on_older_processors(name, processor):
    x = arguments(name, np.float64)
    found = natively(getattr(lax, name), x, processor=processor)
    assert worst_error(found, EXACT[name], x) <= stated_error(getattr(elementary, name))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_is_within_its_stated_error(dtype):
    x = np.r_[sizes(1e-30, 1e30, 200), sizes(0.5, 2, 200), 1 + sizes(1e-6, 0.01)].astype(dtype)
    y = (RNG.uniform(-0.95, 0.95, len(x)) * np.log(np.finfo(dtype).max) / np.log(x)).astype(dtype)
    assert worst_error(natively(lax.pow, x, y), mpmath.power, x, y) <= stated_error(elementary.power)


def test_whole_powers_of_whole_numbers_are_exact():
    x, y = all_pairs(np.arange(-12.0, 13), np.arange(14.0))
    np.testing.assert_array_equal(natively(lax.pow, x, y), x.astype(int) ** y.astype(int))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_numbers_give_what_they_do_in_xla(dtype):
    names = [*EXACT, "sqrt", "rsqrt", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt", "exp2"]
    x = np.array([*SPECIAL, 89, -89, 800, -800], dtype)
    tolerances = {"rtol": 100 * np.finfo(dtype).eps, "atol": 2 * np.finfo(dtype).tiny}
    assert_agrees_with_vmap(lambda x: {name: getattr(lax, name)(x) for name in names}, x, **tolerances)
    # XLA's own cosh is 250 units in the last place out just below its overflow, so NumPy is the reference there.
    edge = np.array([-1, 1], dtype) * np.log(np.finfo(dtype).max) * dtype(1.0003)
    np.testing.assert_allclose(natively(jnp.cosh, edge), np.cosh(edge), **tolerances)
    np.testing.assert_allclose(natively(jnp.sinh, edge), np.sinh(edge), **tolerances)
    assert_agrees_with_vmap(jnp.exp, edge)
    subnormal = np.array([np.finfo(dtype).tiny / 8], dtype)
    assert_agrees_with_vmap(lambda x: [jnp.log(x), jnp.exp(x), x > 0], subnormal)
    pairs = all_pairs(x[: len(SPECIAL)], x[: len(SPECIAL)])
    assert_agrees_with_vmap(
        lambda x, y: (x**y, lax.atan2(x, y), lax.rem(x, y), jnp.nextafter(x, y)), *pairs, **tolerances
    )


def test_exact_values_stay_exact():
    found = natively(
        lambda x: [jnp.exp(x), jnp.cos(x), jnp.log(1 + x), jnp.sin(x), jnp.tanh(x + 99), lax.erf(x)], np.zeros(1)
    )
    np.testing.assert_array_equal(np.ravel(found), [1, 1, 0, 0, 1, 0])


def test_the_callers_treatment_of_subnormal_numbers_is_restored():
    assert natively(lambda x: x / 8, np.array([np.finfo(float).tiny]))[0] == 0
    assert np.finfo(float).tiny / 8 > 0
