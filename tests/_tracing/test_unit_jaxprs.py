"""What is read from a jaxpr, for functions whose answers are plain to see. Next to nothing is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdeprob._tracing.batching import _result_flags
from sdeprob._tracing.fingerprints import fingerprint, with_numbers_as_inputs
from sdeprob._tracing.jaxprs import arithmetic_cost, may_bend, may_jump
from sdeprob._tracing.random_draws import first_standard_draw
from sdeprob._tracing.replay import CallLog, NoFingerprint, logged_call, value_fingerprint
from sdeprob._tracing.time_dependence import marked_as_unsearched, time_dependence


def jaxpr_of(function, *arguments):
    return jax.make_jaxpr(function)(*arguments).jaxpr


# Each has a function, whether its value may jump, and whether its value or its slope may.
SMOOTHNESS = {
    "a polynomial": (lambda x: x**3 / 2, False, False),
    "softplus": (jax.nn.softplus, False, False),
    "relu": (jax.nn.relu, False, True),
    "abs": (abs, False, True),
    "a step": (lambda x: jnp.where(x > 0, 1.0, 0.0), True, True),
    "a cast": (lambda x: x.astype(int), True, True),
    "a search": (lambda x: jnp.searchsorted(jnp.array([0.0, 1.0]), x), True, True),
    "sorted values": (lambda x: jnp.sort(jnp.array([x, -x]))[0], False, True),
    "the order of a sort": (lambda x: jnp.argsort(jnp.array([x, -x]))[0], True, True),
    "a callback": (lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x), True, True),
    "a special function": (jax.scipy.special.erf, False, False),
    "an unused step": (lambda x: (x > 0, x)[1], False, False),
    "a step in a constant": (lambda x: x * jnp.sign(2.0), False, False),
}


@pytest.mark.parametrize("name", SMOOTHNESS)
def test_jumps_and_kinks(name):
    function, jumps, bends = SMOOTHNESS[name]
    assert (may_jump(function, 1.0), may_bend(function, 1.0)) == (jumps, bends)


def test_a_matrix_product_costs_its_number_of_terms():
    assert arithmetic_cost(jaxpr_of(jnp.matmul, np.ones((2, 5)), np.ones((5, 3)))) == 2 * 5 * 3


def test_lifted_numbers_leave_the_same_program_unless_they_are_powers():
    def lifted(rate, power):
        jaxpr, numbers = with_numbers_as_inputs(jaxpr_of(lambda x: rate * jax.lax.pow(x, power), 1.0))
        assert numbers == [rate]
        return fingerprint(jaxpr)

    assert lifted(0.25, 1.5) == lifted(0.75, 1.5) != lifted(0.75, 2.5)


def test_a_fingerprint_sees_an_array_within_a_call():
    def of_table(table):
        return fingerprint(jaxpr_of(jax.jit(lambda x: x * table), np.ones(2)))

    assert of_table(np.array([1.0, 2.0])) == of_table(np.array([1.0, 2.0])) != of_table(np.array([1.0, 3.0]))


def test_a_carried_value_is_batched_if_any_later_turn_makes_it_so():
    def shift(first, second, third, fourth):
        return jax.lax.fori_loop(0, 5, lambda _, old: (old[0], old[0], old[1], old[3]), (first, second, third, fourth))

    assert _result_flags(jaxpr_of(shift, 0.0, 0.0, 0.0, 0.0), [True, False, False, False]) == [True, True, True, False]


def test_each_constant_is_told_by_what_it_moves_in_time():
    def coefficient(height, begin, centre, hidden, t, x):
        return x * (height * (t > begin) + jnp.exp(-((t - centre) ** 2))) + (marked_as_unsearched(t) > hidden)

    dependence = time_dependence(jaxpr_of(coefficient, *[0.0] * 6), [False] * 4, state_follows_time=False)
    assert (dependence.switching, dependence.shaping) == ({1}, {1, 2})
    assert len(dependence.branching) == len(dependence.signals) == 1


# Each has a sampler, and the law of the number that may be replaced in it.
SAMPLERS = {
    "a lognormal": (lambda key: jnp.exp(jax.random.normal(key)), "normal"),
    "a split key": (lambda key: jax.random.exponential(jax.random.split(key)[1]), "exponential"),
    "a vector": (lambda key: jax.random.normal(key, (2,)), None),
    "a key used twice": (lambda key: jax.random.normal(key) + jax.random.uniform(key), None),
    "a key of its own": (lambda key: jax.random.normal(jax.random.key(0)), None),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_only_a_lone_draw_from_the_given_key_may_be_replaced(name):
    sampler, law = SAMPLERS[name]
    jaxpr = jaxpr_of(lambda key_data: sampler(jax.random.wrap_key_data(key_data)), np.zeros(2, np.uint32))
    assert getattr(first_standard_draw(jaxpr, jaxpr.invars[0]), "law", None) == law


def key_of(value):
    return value_fingerprint(value, jax.core.Tracer, id)


def test_different_values_have_different_fingerprints_and_equal_ones_the_same():
    def values():
        numbers = [1, 1.0, True, 0.0, -0.0, float("nan"), np.float32(1), np.ones(1), np.ones((1, 1)), np.ones(1, int)]
        return [*numbers, None, "1", (1,), [1], [[1], 2], [[1, 2]], {"a": 1, "b": 1}, {"b": 1, "a": 1}]

    keys = [key_of(value) for value in values()]
    assert len(set(keys)) == len(keys)
    assert keys == [key_of(value) for value in values()]


def test_what_could_change_unseen_has_no_fingerprint():
    circular = []
    circular.append(circular)
    for value in (object(), len, np.array([object()]), circular):
        with pytest.raises(NoFingerprint):
            key_of({"inner": value})


def test_a_log_repeats_each_distinct_call_once_with_its_dicts_in_order():
    seen = []
    log = CallLog()

    def function(state):
        seen.append(list(state))
        return state["z"]

    with log.recording():
        jax.eval_shape(lambda x: [logged_call(function, ({"z": z, "a": x},), {}) for z in (x, -x)], 1.0)
    seen.clear()
    assert log.fingerprint() is not None
    assert seen == [["z", "a"]]


def test_a_log_sees_that_a_function_would_now_be_given_other_arguments():
    bound = functools.partial(lambda x, t=0.0: x + t)
    log = CallLog()
    with log.recording():
        jax.eval_shape(lambda x: logged_call(bound, (), {"x": x, "t": x}), 1.0)
    before = log.fingerprint()
    assert log.fingerprint() == before
    bound.keywords["t"] = 1.0
    assert log.fingerprint() != before
