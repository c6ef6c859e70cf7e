"""Programs drawn at random give what `jax.vmap` gives, on inputs that include NaN and infinities.

They use only operations whose results are exact, or correctly rounded and never fused, so any difference is a fault.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from tests.simulation.native.running import SPECIAL, assert_agrees_with_vmap

PATHS = 45


def tamed(x):
    """A small whole number, whose sums and products are exact in any order."""
    return jnp.round(jnp.clip(jnp.nan_to_num(x), -9, 9))


def whole(x):
    return x.astype(np.int32)


# Each takes two vectors of one length, and gives a third.
OPERATIONS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y[0],
    "multiply": lambda x, y: tamed(x) * tamed(y),
    "extremes": lambda x, y: jnp.maximum(x, y.min()),
    "choose": lambda x, y: jnp.where(x < y, y[::-1], -x),
    "round": lambda x, y: jnp.round(x / 2) + jnp.floor(y),
    "root": lambda x, y: jnp.sqrt(abs(x)) + jnp.sign(y),
    "integers": lambda x, y: (lax.rem(whole(x), whole(y)) ^ (whole(y) << whole(x))).astype(float),
    "gather": lambda x, y: x.at[whole(y)].get(mode="fill"),
    "index": lambda x, y: x + lax.dynamic_index_in_dim(y, whole(x[0]), keepdims=False),
    "set": lambda x, y: x.at[whole(y[0])].set(y[1]),
    "scatter": lambda x, y: tamed(x).at[whole(y[:3])].add(tamed(y[-3:])),
    "roll": lambda x, y: jnp.concatenate([x[1:], y[:1]]),
    "running": lambda x, y: tamed(x).cumsum() + y.argmax(),
    "product": lambda x, y: jnp.outer(tamed(x), tamed(y)) @ tamed(x),
}

leaves = st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 99), st.integers(0, 99))
steps = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["while", "scan", "cond"]),
        st.integers(0, 99),
        st.integers(0, 99),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)


def run(program, values):
    """Each step adds a value, from two earlier ones. A nested program sees all the values so far."""
    values = list(values)
    for name, first, second, *inner in program:
        x, y = (values[-1 - choice % len(values)] for choice in (first, second))
        values.append(nested(name, x, y, *inner, list(values)) if inner else OPERATIONS[name](x, y))
    return values


def nested(name, x, y, program, values):
    def body(count, carried):
        return run(program, [*values, count + jnp.zeros_like(x), carried])[-1]

    if name == "cond":
        return lax.cond(y[0] > 0, lambda x: body(0, x), lambda x: -x, x)
    if name == "while":
        return lax.fori_loop(0, whole(tamed(y[0])), body, x)
    last, stacked = lax.scan(lambda carried, count: (body(count, carried), carried[0]), x, jnp.arange(len(x)))
    return jnp.maximum(last, stacked)


def check(program, length, seed):
    rng = np.random.default_rng(seed)

    def drawn(*shape):
        return np.where(rng.random(shape) < 0.15, rng.choice(SPECIAL, shape), np.round(4 * rng.normal(size=shape), 1))

    written = drawn(length)

    def function(shared, x, y):
        return run(program, [jnp.asarray(written), shared, x, y])[-3:]

    assert_agrees_with_vmap(function, drawn(length, PATHS), drawn(length, PATHS), shared=[drawn(length)])


programs = given(st.lists(steps, min_size=3, max_size=6), st.sampled_from([3, 5, 19, 40]), st.integers(0, 999))


@programs
@settings(max_examples=20)
def test_a_few_random_programs(program, length, seed):
    check(program, length, seed)


@pytest.mark.verify
@programs
@settings(max_examples=120)
def test_many_random_programs(program, length, seed):
    check(program, length, seed)
