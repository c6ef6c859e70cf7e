"""Each thing that `sdeprob._tracing` assumes of JAX, and that JAX does not promise. Nothing here is compiled."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal, Var, jaxprs_in_params
from jax.extend.source_info_util import summarize

from sdeprob._runtime.casts import _CAST
from sdeprob._tracing import batching, primitives
from sdeprob._tracing.evaluation import bind
from sdeprob._tracing.fingerprints import _ADDRESS, _JIT_CALL
from sdeprob._tracing.jaxprs import PATH_AXIS, equations, scan_layout, traced_for_one_path
from sdeprob._tracing.sources import is_library_code

NUMBER = jax.ShapeDtypeStruct((), np.float32)
VECTOR = jax.ShapeDtypeStruct((3,), np.float32)
INDEX = jax.ShapeDtypeStruct((), np.int32)
INDICES = jax.ShapeDtypeStruct((2,), np.int32)
KEY = jax.eval_shape(jax.random.key, 0)
TABLE = np.arange(3, dtype=np.float32)


def names_in(function, *arguments):
    return {equation.primitive.name for equation in equations(jax.make_jaxpr(function)(*arguments))}


def equation_named(name, function, *arguments):
    """Returns the last of the function's own equations that has this primitive."""
    return [equation for equation in jax.make_jaxpr(function)(*arguments).eqns if equation.primitive.name == name][-1]


def with_own_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return wrapped


def with_own_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    return wrapped


def users_function(x):
    return 2 * x


UNARY = "abs ceil cos cumsum erf erfc exp exp2 expm1 floor log log1p logistic neg round rsqrt sign sin sqrt square tanh"
BINARY = "add div eq ge gt le lt max min mul ne pow rem sub"
# For each primitive, a function of a vector that applies it.
EXAMPLES = {
    **{name: getattr(lax, name) for name in UNARY.split()},
    **{name: lambda x, name=name: getattr(lax, name)(x, x) for name in BINARY.split()},
    "add_any": jax.grad(lambda x: (x * x).sum()),
    "and": lambda x: (x > 0) & (x < 1),
    "argmax": jnp.argmax,
    "argmin": jnp.argmin,
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, np.int32),
    "broadcast_in_dim": lambda x: jnp.broadcast_to(x, (2, 3)),
    "clamp": lambda x: lax.clamp(-x, x, 2 * x),
    "concatenate": lambda x: jnp.concatenate([x, x]),
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    "convert_element_type": lambda x: x.astype(int),
    "copy": jnp.copy,
    "custom_jvp_call": with_own_jvp(users_function),
    "custom_vjp_call": with_own_vjp(users_function),
    "dot_general": lambda x: x @ x,
    "dynamic_slice": lambda x: x[x.argmax()],
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, x[:1], [x.argmax()]),
    "gather": lambda x: x[x.astype(int)],
    "integer_pow": lambda x: x**3,
    "jit": jax.jit(users_function),
    "new_ref": lambda x: jax.new_ref(x)[...],
    "or": lambda x: (x < 0) | (x > 1),
    "pad": lambda x: jnp.pad(x, 1),
    "pure_callback": lambda x: jax.pure_callback(np.sin, VECTOR, x),
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_sum": jnp.sum,
    "remat2": jax.checkpoint(users_function),
    "reshape": lambda x: x.reshape(3, 1),
    "rev": jnp.flip,
    "scatter": lambda x: x.at[x.astype(int)].set(1),
    "scatter-add": lambda x: x.at[x.astype(int)].add(1),
    "select_n": lambda x: jnp.where(x > 0, x, 0),
    "slice": lambda x: x[1:],
    "split": lambda x: jnp.split(x, 3),
    "squeeze": lambda x: x[:1].squeeze(),
    "stack": lambda x: jnp.stack([x, x]),
    "stop_gradient": lax.stop_gradient,
    "transpose": lambda x: x.reshape(3, 1).T,
    "unstack": jnp.unstack,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_primitive_has_its_name(name):
    assert name in names_in(EXAMPLES[name], VECTOR)


def test_every_listed_primitive_has_an_example():
    groups = [group for group in vars(primitives).values() if isinstance(group, frozenset)]
    # If JAX renames a primitive of these two groups, it becomes unknown, which is safe.
    groups = [group for group in groups if group not in (primitives.KNOWN, primitives.RANKINGS)]
    # Only JAX's own transformations make a `closed_call`, and newer versions do not have it.
    without_example = {primitives.TO_INTEGER, primitives.UNKNOWN, "closed_call"}
    assert batching._BROADCASTING.union(*groups) - EXAMPLES.keys() == without_example


def test_an_equation_can_be_bound_again():
    for name in ("reshape", "jit", "cond", "custom_jvp_call", "custom_vjp_call", "remat2"):
        equation = equation_named(name, EXAMPLES[name], VECTOR)
        types = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
        assert name in names_in(lambda *inputs, equation=equation: bind(equation, inputs), *types)


@pytest.mark.parametrize("name", sorted(primitives.CALLS - {"closed_call"}))
def test_a_call_holds_its_body_and_passes_it_its_own_arguments(name):
    equation = equation_named(name, EXAMPLES[name], VECTOR)
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    assert [atom.aval for atom in body.invars] == [atom.aval for atom in equation.invars]
    assert next(jaxprs_in_params(equation.params)).eqns == body.eqns


def test_a_checkpoint_keeps_its_options():
    function = jax.checkpoint(users_function, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
    params = equation_named("remat2", function, VECTOR).params
    assert params["prevent_cse"] is False
    assert params["policy"] is jax.checkpoint_policies.dots_saveable


def test_a_cond_takes_its_index_first_and_lists_the_false_branch_first():
    equation = equation_named("cond", EXAMPLES["cond"], VECTOR)
    assert equation.invars[0].aval.dtype == np.int32
    assert [branch.eqns[0].primitive.name for branch in equation.params["branches"]] == ["cos", "sin"]


def test_a_while_takes_the_conditions_constants_then_the_bodys_then_the_carry():
    def loop(limit, table, x):
        return lax.while_loop(lambda x: x < limit, lambda x: x + table.sum(), x)

    equation = equation_named("while", loop, INDEX, VECTOR, NUMBER)
    params = equation.params
    assert (params["cond_nconsts"], params["body_nconsts"]) == (1, 1)
    assert [atom.aval.str_short() for atom in equation.invars] == ["int32[]", "float32[3]", "float32[]"]
    assert params["cond_jaxpr"].out_avals[0].dtype == bool
    assert params["body_jaxpr"].out_avals[0].dtype == np.float32


def test_a_scan_takes_its_constants_then_its_carry_then_its_rows():
    def loop(count, x, rows):
        return lax.scan(lambda total, row: (total + count * row, 2 * row), x, rows, reverse=True, unroll=3)

    equation = equation_named("scan", loop, INDEX, NUMBER, VECTOR)
    assert scan_layout(equation.params) == (1, 1)
    assert [atom.aval.str_short() for atom in equation.invars] == ["int32[]", "float32[]", "float32[3]"]
    assert [equation.params[name] for name in ("length", "reverse", "unroll")] == [3, True, 3]
    assert len(equation.params["jaxpr"].out_avals) == 2


def test_a_question_about_all_paths_is_a_pmax():
    closed, _ = traced_for_one_path(lambda x: lax.pmax(x > 0, PATH_AXIS), NUMBER)
    assert closed.eqns[-1].primitive.name == "pmax"


def test_equinox_keeps_values_unbatched_with_primitives_of_known_names():
    assert any(name.startswith("unvmap") for name in names_in(lambda x: eqx.error_if(x, x > 0, "no"), NUMBER))
    assert "nonbatchable" in names_in(eqx.internal.nonbatchable, NUMBER)


def test_array_primitives_have_their_parameters():
    def params_of(name):
        return equation_named(name, EXAMPLES[name], VECTOR).params

    assert params_of("broadcast_in_dim")["broadcast_dimensions"] == (1,)
    assert params_of("convert_element_type")["new_dtype"].kind == "i"
    assert params_of("dot_general")["dimension_numbers"] == (((0,), (0,)), ((), ()))
    assert params_of("reduce_max")["axes"] == (0,)
    assert params_of("dynamic_slice")["slice_sizes"] == (1,)
    assert params_of("gather")["slice_sizes"] == (1,)
    assert params_of("gather")["dimension_numbers"].start_index_map == (0,)
    assert params_of("gather")["dimension_numbers"].offset_dims == ()
    assert params_of("scatter")["dimension_numbers"].scatter_dims_to_operand_dims == (0,)


def test_clamp_takes_its_operand_between_its_bounds():
    closed = jax.make_jaxpr(lambda x: lax.clamp(np.float32(0), x, np.float32(1)))(NUMBER)
    assert closed.eqns[-1].invars[1] is closed.jaxpr.invars[0]


def test_indices_follow_the_operand_and_any_update():
    def kinds_of(name):
        return "".join(atom.aval.dtype.kind for atom in equation_named(name, EXAMPLES[name], VECTOR).invars)

    names = ("dynamic_slice", "dynamic_update_slice", "gather", "scatter")
    assert [kinds_of(name) for name in names] == ["fi", "ffi", "fi", "fif"]


def test_the_mode_tells_a_users_choice_from_the_default():
    def mode_of(name, function):
        return equation_named(name, function, VECTOR, INDICES).params["mode"]

    modes = lax.GatherScatterMode
    assert mode_of("gather", lambda x, at: x[at]) not in (modes.CLIP, modes.FILL_OR_DROP)
    assert mode_of("gather", lambda x, at: x.at[at].get(mode="clip")) == modes.CLIP
    assert mode_of("gather", lambda x, at: x.at[at].get(mode="fill")) == modes.FILL_OR_DROP
    assert mode_of("scatter", lambda x, at: x.at[at].set(1)) != modes.CLIP


def test_an_equation_knows_the_users_line():
    source = summarize(equation_named("gather", lambda x, at: x[at], VECTOR, INDICES).source_info)
    assert source.startswith(f"{__file__}:")
    assert source.partition(" (")[0].rpartition(":")[2].isdigit()


def test_an_inner_jaxpr_knows_whose_function_it_is():
    (users,) = jaxprs_in_params(equation_named("jit", jax.jit(users_function), VECTOR).params)
    (jaxs,) = jaxprs_in_params(equation_named("jit", jnp.cumsum, VECTOR).params)
    assert users.debug_info.func_filename == __file__
    assert is_library_code(jaxs.debug_info.func_filename)


@pytest.mark.parametrize("name", ["normal", "exponential", "uniform"])
def test_a_standard_sampler_is_one_call_of_a_private_function_that_takes_the_key_first(name):
    (equation,) = jax.make_jaxpr(getattr(jax.random, name))(KEY).eqns
    assert (equation.primitive.name, equation.params["name"]) == ("jit", f"_{name}")
    assert is_library_code(equation.params["jaxpr"].jaxpr.debug_info.func_filename)
    assert equation.invars[0].aval.dtype == KEY.dtype
    assert len(equation.outvars) == 1


def test_the_uniform_sampler_takes_its_bounds_after_the_key():
    equation = equation_named("jit", lambda key: jax.random.uniform(key, minval=3.0, maxval=7.0), KEY)
    assert [float(atom.val) for atom in equation.invars[1:]] == [3, 7]


def test_interp_takes_its_knots_second_and_has_three_arguments_unless_its_ends_are_given():
    closed = jax.make_jaxpr(jnp.interp)(NUMBER, VECTOR, VECTOR)
    (equation,) = closed.eqns
    assert (equation.primitive.name, equation.params["name"]) == ("jit", "_interp")
    assert list(equation.invars) == list(closed.jaxpr.invars)
    for option in ("left", "right", "period"):
        with_option = equation_named("jit", lambda x, option=option: jnp.interp(x, x, x, **{option: 1.0}), VECTOR)
        assert len(with_option.invars) > 3


def test_piecewise_calls_the_users_pieces_within_a_private_jitted_function():
    equation = equation_named("jit", lambda x: jnp.piecewise(x, [x < 0], [users_function, 1.0]), NUMBER)
    assert equation.params["name"] == "_piecewise"


@pytest.mark.parametrize("name", ["softplus", "log_sigmoid", "log_softmax", "logaddexp"])
def test_a_smooth_function_with_a_maximum_inside_is_a_call_under_its_own_name(name):
    function = (lambda x: jnp.logaddexp(x, x)) if name == "logaddexp" else getattr(jax.nn, name)
    (equation,) = jax.make_jaxpr(function)(VECTOR).eqns
    (body,) = jaxprs_in_params(equation.params)
    assert body.debug_info.func_name.lstrip("_").startswith(name)


def test_a_checkpoint_name_is_an_equation():
    assert equation_named("name", lambda x: checkpoint_name(x, "marked"), NUMBER).params["name"] == "marked"


@pytest.mark.parametrize(
    ("name", "rule"), [("custom_jvp_call", "jvp_jaxpr_fun"), ("custom_vjp_call", "fwd_jaxpr_thunk")]
)
def test_a_custom_rule_knows_whose_it_is(name, rule):
    assert equation_named(name, EXAMPLES[name], VECTOR).params[rule].debug_info.func_filename == __file__


@pytest.mark.parametrize(("name", "wrap"), [("custom_jvp_call", with_own_jvp), ("custom_vjp_call", with_own_vjp)])
def test_a_custom_function_takes_what_it_closed_over_first(name, wrap):
    equation = equation_named(name, lambda table, x: wrap(lambda x: x * table.sum())(x), VECTOR, NUMBER)
    assert equation.params["num_consts"] == 1
    assert [atom.aval.shape for atom in equation.invars] == [(3,), ()]


@pytest.mark.parametrize("wrap", [with_own_jvp, with_own_vjp])
def test_a_custom_function_is_traced_again_at_each_call(wrap):
    operations = [jnp.sin]
    function = wrap(lambda x: operations[0](x))
    assert "sin" in names_in(lambda x: function(x), NUMBER)
    operations[0] = jnp.cos
    assert "cos" in names_in(lambda x: function(x), NUMBER)


def test_a_new_user_context_makes_jax_trace_a_jitted_function_again():
    operations = [jnp.sin]
    function = jax.jit(lambda x: operations[0](x))
    names_in(function, NUMBER)
    operations[0] = jnp.cos
    with jax.make_user_context(0)(1):
        assert "cos" in names_in(lambda x: function(x), NUMBER)


def test_a_callback_is_a_parameter_that_equals_another_of_the_same_function():
    def callback_of(host):
        return equation_named("pure_callback", lambda x: jax.pure_callback(host, VECTOR, x), VECTOR).params["callback"]

    assert callback_of(np.sin) == callback_of(np.sin) != callback_of(np.cos)


def test_the_text_of_a_jaxpr_is_the_same_for_equal_functions_once_addresses_are_removed():
    def text():
        def function(x):
            return jax.pure_callback(lambda x: x, VECTOR, with_own_jvp(lambda x: x)(x))

        return _ADDRESS.sub("", str(jax.make_jaxpr(function)(VECTOR)))

    assert text() == text()


def test_the_text_of_a_jaxpr_has_every_digit_of_a_number():
    with jax.enable_x64(True):
        assert repr(0.1 + 2**-55) in str(jax.make_jaxpr(lambda x: x * (0.1 + 2**-55))(np.float64(1)))


def test_a_number_is_a_literal_and_an_array_is_a_constant_of_the_jaxpr_that_uses_it():
    closed = jax.make_jaxpr(lambda x: x * TABLE + 3.0)(VECTOR)
    assert isinstance(closed.eqns[-1].invars[1], Literal)
    np.testing.assert_array_equal(closed.consts, [TABLE])
    inner = equation_named("jit", jax.jit(lambda x: x * TABLE), VECTOR).params["jaxpr"]
    np.testing.assert_array_equal(inner.consts, [TABLE])


def test_a_tracer_that_is_closed_over_is_a_constant():
    def outer(factor):
        (constant,) = jax.make_jaxpr(lambda x: x * factor)(NUMBER).consts
        assert constant is factor

    jax.eval_shape(outer, NUMBER)


def test_a_jaxpr_can_be_given_a_new_input():
    jaxpr = jax.make_jaxpr(lambda x: lax.mul(x, np.float32(3)))(NUMBER).jaxpr
    (equation,) = jaxpr.eqns
    factor = Var(equation.invars[1].aval)
    edited = jaxpr.replace(invars=[factor, *jaxpr.invars], eqns=[equation.replace(invars=[equation.invars[0], factor])])
    retraced = jax.make_jaxpr(lambda *inputs: jax.core.eval_jaxpr(edited, (), *inputs))(NUMBER, NUMBER)
    assert list(retraced.eqns[0].invars) == retraced.jaxpr.invars[::-1]


def test_an_abstract_argument_keeps_its_weak_type():
    weak = jax.ShapeDtypeStruct((), np.float32, weak_type=True)
    assert weak != NUMBER
    assert jax.eval_shape(lambda x: np.zeros(int(x.weak_type)), weak).size == 1


def test_an_inlined_jit_is_bound_through_its_primitive_and_keeps_the_users_line():
    calls = []
    with _JIT_CALL.noted(lambda *_, **params: calls.append(params["jaxpr"])):
        (equation,) = jax.make_jaxpr(lambda x: jax.jit(jax.lax.sin, inline=True)(x))(VECTOR).eqns
    assert len(calls) == 1
    assert summarize(equation.source_info).startswith(f"{__file__}:")


def test_a_numpy_array_is_cast_through_one_function_that_can_be_intercepted():
    array = np.ones(3)
    seen = []
    with _CAST.noted(seen.append):
        jax.make_jaxpr(lambda x: jax.lax.mul(x, array))(np.ones(3))
    assert any(value is array for value in seen)
