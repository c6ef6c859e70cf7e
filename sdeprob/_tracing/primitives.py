"""The names of JAX's primitives, grouped by what they do to a function's smoothness and shape."""

# No primitive has this name. `jaxprs.operations_on` gives it for a conversion to an integer or a boolean.
TO_INTEGER = "to_integer"

ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
COMPARISONS = ORDERINGS | {"eq", "ne"}
# These give real numbers that jump as their arguments change.
STAIRCASES = frozenset({"sign", "floor", "ceil", "round", "rem"})
# The value of these may jump.
JUMPS = COMPARISONS | STAIRCASES | {"argmax", "argmin", TO_INTEGER}
# These are continuous, but their slope may jump.
KINKS = frozenset({"max", "min", "abs", "clamp", "reduce_max", "reduce_min"})
# The slope of these may be infinite where their argument is 0.
ROOTS = frozenset({"sqrt", "rsqrt", "pow"})

# Entry `i` of the result of these reads no entry of their arguments but `i`.
ELEMENTWISE = (
    COMPARISONS
    | STAIRCASES
    | {"add", "sub", "mul", "div", "neg", "pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "expm1"}
    | {"log", "log1p", "sin", "cos", "tanh", "logistic", "max", "min", "abs", "clamp", "select_n"}
    | {"convert_element_type", "reshape", "broadcast_in_dim", "copy"}
)
# A chain of these is taken for a polynomial.
POLYNOMIAL = frozenset(
    {"add", "sub", "mul", "neg", "square", "integer_pow", "dot_general", "reduce_sum", "convert_element_type", "copy"}
    | {"reshape", "broadcast_in_dim", "squeeze", "slice", "concatenate", "stack"}
)
# These are affine in each real argument. No chain of them makes a narrow feature, wherever a parameter enters it.
AFFINE = frozenset(
    {"add", "add_any", "sub", "mul", "neg", "select_n", "dot_general", "reduce_sum", "cumsum", "copy", "gather"}
    | {"reshape", "broadcast_in_dim", "squeeze", "slice", "dynamic_slice", "concatenate", "stack", "transpose"}
    | {"convert_element_type", "pad", "rev", "scatter", "scatter-add", "unstack", "split", "stop_gradient"}
)
# A chain of these is taken to make no switch and no pulse out of an argument that grows steadily.
SLOWLY_VARYING = AFFINE | {"sqrt", "log", "integer_pow", "square"}

# These call a function that has its own rule of differentiation.
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# These call one inner jaxpr once, with their own arguments.
CALLS = CUSTOM_DERIVATIVES | {"jit", "closed_call", "remat2"}
