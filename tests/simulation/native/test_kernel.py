"""What the compiler refuses, what it builds for, and how a kernel is called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import ClosedJaxpr

from sdeprob.simulation.native import machine
from sdeprob.simulation.native.kernel import Call, Kernel, text_of
from sdeprob.simulation.native.machine import Processor
from sdeprob.simulation.native.program import Unsupported
from tests.simulation.native.running import jaxpr_of, natively
from tests.simulation.native.test_primitives import CONTROL_FLOW, draws

X = np.linspace(1, 2, 6).reshape(2, 3)

REFUSED = {
    "cholesky": lambda x: jnp.linalg.cholesky(jnp.diag(x)),
    "effect": lambda x: (jax.debug.print("{}", x), x)[1],
    "callback": lambda x: jax.pure_callback(np.sin, x, x, vmap_method="sequential"),
    "complex": lambda x: jnp.exp(1j * x).real,
    "float16": lambda x: x.astype(np.float16),
    "bitcast": lambda x: lax.bitcast_convert_type(x, np.uint32),
    "applies a function": lambda x: x.at[0].apply(jnp.sin),
    "named algorithm": lambda x: jnp.dot(x, x, precision=lax.DotAlgorithmPreset.F64_F64_F64),
    "random_seed": lambda x: jax.random.uniform(jax.random.key(x[0].astype(int), impl="rbg")),
    "wide array": lambda x: jnp.sin(x[0] * jnp.arange(5000.0)).sum(),
    "large matrix product": lambda x: (x[0] * jnp.ones(256)) @ jnp.ones((256, 256)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_has_no_rule_for_is_refused(reason):
    with pytest.raises(Unsupported, match="effect|callback" if reason in ("effect", "callback") else None):
        natively(REFUSED[reason], X)


@pytest.mark.parametrize("function", [jnp.exp, jnp.cumsum, lambda x: lax.scan(lambda *both: both, 0.0, x)[1]])
def test_an_unknown_parameter_is_refused(function):
    closed = jaxpr_of(lambda x: jax.jit(function)(x), (), [X])[0]
    while closed.jaxpr.eqns[-1].primitive.name == "jit":
        closed = closed.jaxpr.eqns[-1].params["jaxpr"]
    *others, last = closed.jaxpr.eqns
    changed = closed.jaxpr.replace(eqns=[*others, last.replace(params={**last.params, "novelty": 1})])
    with pytest.raises(Unsupported, match="novelty"):
        Kernel(ClosedJaxpr(changed, closed.consts), 0)


def test_the_older_layout_of_random_bits_is_refused():
    with jax.threefry_partitionable(False), pytest.raises(Unsupported, match="random bits"):
        natively(lambda key_data: jax.random.bits(jax.random.wrap_key_data(key_data)), np.zeros((2, 1), np.uint32))


def test_what_no_result_needs_is_not_refused():
    np.testing.assert_array_equal(natively(lambda x: (jnp.linalg.cholesky(jnp.diag(x)), 2 * x)[1], X), 2 * X)


def everything(rate, x, key_data):
    special = jnp.tanh(x) + lax.erf_inv(x) + abs(x) ** rate + jnp.arctan(x)
    return [function(rate, x) for function in CONTROL_FLOW], draws(key_data), special


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", ""), "fmla\tv"),
        (Processor("arm64-apple-darwin", "apple-m1", ""), "fmla.2d"),
        (Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), "%zmm"),
    ],
    ids=["Arm", "Apple", "AVX-512"],
)
def test_it_builds_vector_code_for_other_processors(processor, instruction):
    closed = jaxpr_of(everything, [np.array(0.7)], [np.ones((3, 1)), np.zeros((2, 1), np.uint32)])[0]
    with jax.enable_x64(True):
        assert instruction in machine.assembly(text_of(closed, 1, processor), processor)


def test_the_code_does_not_grow_with_the_arrays():
    def lines(width):
        weights = np.ones((width, width))
        closed = jaxpr_of(lambda x: jnp.tanh(weights @ jnp.tanh(weights @ x)).sum(), (), [np.ones((width, 1))])[0]
        return text_of(closed, 0, machine.this_processor()).count("\n")

    assert lines(176) == lines(136) < 600


@pytest.mark.parametrize("count", [1, 33, 100_001])
def test_own_entries_serve_runs_of_paths_and_only_wanted_results_are_kept(count):
    closed = jax.make_jaxpr(lambda each, group, index: (each + group, index, each))(
        np.int32(0), np.int32(0), np.uint32(0)
    )
    own = np.arange(3 * count, dtype=np.int32), np.array([10, 20, 30], np.int32)
    call = Call(Kernel(closed, 0), [], own, 3 * count, [0, 1])
    call.work()
    assert call.results.keys() == {0, 1} and call.begun == 3 * count
    np.testing.assert_array_equal(call.results[0], own[0] + own[1].repeat(count))
    np.testing.assert_array_equal(call.results[1], own[0])
