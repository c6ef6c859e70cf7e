"""Each primitive means in the kernel what it means under `jax.vmap`, at the edges of its domain too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sdeprob.simulation.loops import for_any_path
from tests.simulation.native.running import SPECIAL, all_pairs, assert_agrees_with_vmap, natively, older_processors

RNG = np.random.default_rng(0)
INTEGERS = [np.int8, np.int32, np.int64, np.uint8, np.uint32, np.uint64]
PATHS = 37  # which fill no whole number of vectors


def edge_cases(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 5, limits.bits - 1, limits.bits, limits.bits + 1, limits.max]
    return np.array([value for value in values if value >= limits.min], dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(dtype):
    def function(x, y):
        shifts = [shift(x, y) for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)]
        by_constants = [operation(x, np.array(c).astype(dtype)) for operation in (lax.div, lax.rem) for c in (0, -1, 3)]
        others = [x + y, x - y, x * y, -x, abs(x), ~x, x & y, x | y, x ^ y, x < y, x >= y, x == y, x**3]
        return (
            shifts,
            by_constants,
            others,
            lax.div(x, y),
            lax.rem(x, y),
            lax.max(x, y),
            lax.sign(x),
            lax.population_count(x),
        )

    assert_agrees_with_vmap(function, *all_pairs(edge_cases(dtype), edge_cases(dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arithmetic(dtype):
    def function(x, y):
        rounded = [lax.round(x, method) for method in lax.RoundingMethod]
        compared = [x < y, x <= y, x == y, x != y, lax.max(x, y), lax.min(x, y), lax.clamp(y, x, y + 1)]
        return x + y, x * y, x / y, rounded, compared, jnp.floor(x), jnp.ceil(x), lax.sign(x), lax.is_finite(x), x**2.0

    assert_agrees_with_vmap(function, *all_pairs(np.array(SPECIAL, dtype), np.array(SPECIAL, dtype)))


@pytest.mark.parametrize("source", [*INTEGERS, np.float32, np.float64, bool])
def test_conversions(source):
    ends = [
        sign * 2.0**power + nudge for sign in (1, -1) for power in (7, 8, 31, 32, 63, 64) for nudge in (-1, -0.5, 0, 1)
    ]
    x = edge_cases(source) if source in INTEGERS else np.array([*SPECIAL, *ends]).astype(source)
    assert_agrees_with_vmap(lambda x: [x.astype(target) for target in (*INTEGERS, np.float32, np.float64, bool)], x)


ARRAYS = {
    "views": lambda x: (x.T, x[::-1, 1::2], x.reshape(-1)[2:], x.T.reshape(-1), jnp.tile(x[0], (2, 2)), jnp.unstack(x)),
    "joins": lambda x: (
        jnp.concatenate([x, x[:1], x[:0]]),
        jnp.stack([x[0], x[1]], 1),
        jnp.split(x, [1], 1),
        jnp.roll(x, 1),
    ),
    "padding": lambda x: (jnp.pad(x, 1), lax.pad(x, 9.0, [(-1, 2, 1), (1, -1, 0)]), jnp.eye(len(x)), jnp.diag(x[0])),
    "sums": lambda x: (x.sum(), x.sum(0), x.prod(1), x.max(1), x.min(), (x > 0).any(0), (x > -2).all(1), x[:0].sum()),
    "running": lambda x: (x.cumsum(0), x.cumprod(1), lax.cummax(x, 1, reverse=True), lax.cummin(x, 0)),
    "extremes": lambda x: (x.argmax(1), jnp.round(x).argmin(0), jnp.log(x).argmax(1), jnp.log(x).argmin()),
    "products": lambda x: (
        x @ x.T,
        x[0] @ x.T,
        jnp.einsum("ij,ij->i", x, x),
        jnp.einsum("ij,ij", x, x),
        x[:, :1] * x[0],
    ),
    "sorting": lambda x: (
        jnp.sort(jnp.log(x), 0),
        jnp.argsort(jnp.round(x), 0),
        jnp.searchsorted(jnp.sort(x[:, 0]), x[0]),
    ),
    "derivatives": lambda x: jax.grad(lambda x: (jax.nn.softplus(x[1:] @ x[0]) * jax.nn.relu(x[1:, 0])).sum())(x),
}


@pytest.mark.parametrize("shape", [(3, 4), (6, 35)], ids=["in registers", "in memory"])
@pytest.mark.parametrize("name", ARRAYS)
def test_operations_on_arrays(name, shape):
    assert_agrees_with_vmap(ARRAYS[name], RNG.normal(size=(*shape, PATHS)), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("length", [3, 20, 100])
def test_indices_of_any_value_stay_within_the_array(length, dtype):
    """The shared table lies between NaNs, so a read beside it would show."""
    table = np.pad(RNG.normal(size=(length, 2)), ((500, 500), (0, 0)), constant_values=np.nan)[500:-500]
    indices = np.r_[edge_cases(dtype), np.arange(-length - 2, length + 2).astype(dtype)]
    written = RNG.normal(size=(length, 2))

    def function(table, own, index):
        both = jnp.stack([index, index // 2])
        return [
            (
                array.at[both].get(mode="fill", fill_value=7.0),
                array.at[both, 1].get(mode="clip"),
                lax.dynamic_slice_in_dim(array, index, 2),
                lax.dynamic_update_index_in_dim(array, jnp.ones(2), index, 0),
                array.at[index].set(5.0),
                array.at[both].add(1.0),
                array.at[index, 0].max(0.5, mode="clip"),
            )
            for array in (table, own, jnp.asarray(written))
        ]

    assert_agrees_with_vmap(function, RNG.normal(size=(length, 2, len(indices))), indices, shared=[table])


def nested_loops(rate, x):
    def halved(count, total):
        steps, _ = lax.while_loop(lambda loop: loop[1] > 1, lambda loop: (loop[0] + 1, loop[1] / 2), (0, total))
        return total + steps * jnp.exp(-rate * count)

    return lax.fori_loop(0, (3 * abs(x[0])).astype(int), halved, 9 * abs(x[1]))


def swapped_arrays(rate, x):
    def turn(loop):
        count, first, second = loop
        return count + 1, second[::-1], first

    return lax.while_loop(lambda loop: loop[0] < 4 * x[0], turn, (0, x, rate * x))


def branches(rate, x):
    cases = [jnp.sin, lambda x: x[::-1], lambda x: lax.cond(rate > 0, jnp.exp, jnp.cos, x), jnp.ones_like]
    return lax.switch((3 * x[0]).astype(int), cases, x)


def scans(rate, x):
    def turn(total, row):
        return total * rate + row[0], (total, row[1] * jnp.ones(20))

    rows = (x, jnp.arange(len(x)) * rate)
    return lax.scan(turn, 1.0, rows), lax.scan(turn, x[0], rows, reverse=True), lax.scan(turn, x[0], (x[:0], x[:0]))


def leaving_early(rate, x):
    def turn(loop):
        return loop[0] + 1, jnp.where(loop[1] < 9, loop[1] + rate, loop[1])

    return lax.while_loop(lambda loop: (loop[0] < 99) & for_any_path(loop[1] < 9), turn, (0, x[0]))[1]


def work_of_the_counters(rate, x):
    """The table of memoised values is read for other keys in the same row, and by a second vector of paths."""

    def inner(pair, half, total):
        knots = jnp.linspace(0, 5000, 9)
        return total + x[0] * jnp.interp(pair, knots, jnp.cos(knots)) * jnp.sin(rate * pair + 0.3 * half)

    return lax.fori_loop(
        -5, 2500, lambda pair, total: lax.fori_loop(0, 3, lambda *loop: inner(pair, *loop), total), 0.0
    )


CONTROL_FLOW = [nested_loops, swapped_arrays, branches, scans, leaving_early, work_of_the_counters]


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("function", CONTROL_FLOW)
def test_control_flow(function, length):
    assert_agrees_with_vmap(function, RNG.normal(size=(length, PATHS)), shared=[np.array(0.7)], rtol=1e-10, atol=1e-12)


def draws(key_data):
    key = jax.random.wrap_key_data(key_data)
    first, second = jax.random.split(jax.random.fold_in(key, key_data[0]))
    bits = [jax.random.bits(key, shape, dtype) for shape in ((), (3, 7)) for dtype in (np.uint8, np.uint32, np.uint64)]
    seeded = [jax.random.key_data(jax.random.key(key_data[1].astype(dtype))) for dtype in (np.int32, np.int64)]
    sampled = jax.random.normal(first, (2,)), jax.random.exponential(second), jax.random.randint(first, (), -5, 1000)
    return bits, seeded, sampled, jax.random.categorical(second, jnp.arange(3.0)), jax.random.uniform(jax.random.key(3))


def test_random_numbers_are_those_of_jax():
    assert_agrees_with_vmap(draws, RNG.integers(2**32, size=(2, PATHS), dtype=np.uint32), rtol=1e-11)


@pytest.mark.parametrize("processor", older_processors())
def test_older_processors_give_the_same_results(processor):
    def function(rate, x, key_data):
        return (
            [one(rate, x) for one in CONTROL_FLOW],
            draws(key_data),
            ARRAYS["extremes"](x.reshape(4, -1)),
            jnp.round(9 * x),
        )

    own = RNG.normal(size=(40, PATHS)), RNG.integers(2**32, size=(2, PATHS), dtype=np.uint32)
    found = natively(function, *own, shared=[np.array(0.7)], processor=processor)
    expected = natively(function, *own, shared=[np.array(0.7)])
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=1e-10, atol=1e-12), found, expected)


def test_a_branch_that_no_path_takes_is_not_run():
    def endless(x):
        return lax.while_loop(lambda x: x == x, lambda x: x + 1, x)

    np.testing.assert_array_equal(natively(lambda x: lax.cond(x > 0, jnp.square, endless, x), np.full(3, 2.0)), 4)
