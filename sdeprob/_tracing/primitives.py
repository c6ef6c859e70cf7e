"""The names of JAX's primitives, grouped by what they do to a function's smoothness and shape."""

# No primitive has this name. `jaxprs.operations_on` gives it for a conversion to an integer or a boolean.
TO_INTEGER = "to_integer"
# Nor has any this one. It stands for a primitive of a real argument that is not in `KNOWN`, and so may do anything.
UNKNOWN = "unknown"

ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
COMPARISONS = ORDERINGS | {"eq", "ne"}
# These give real numbers that jump as their arguments change.
STAIRCASES = frozenset({"sign", "floor", "ceil", "round", "rem"})
# The value of these may jump.
JUMPS = COMPARISONS | STAIRCASES | {"argmax", "argmin", TO_INTEGER, UNKNOWN}
# These are continuous, but their slope may jump.
KINKS = frozenset({"max", "min", "abs", "clamp", "reduce_max", "reduce_min"})
# These are flat on both sides, and these on the left.
SATURATING = frozenset({"tanh", "logistic", "erf", "erfc"})
VANISHING = frozenset({"exp", "expm1", "exp2"})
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

# These pick among their arguments by size, so their real results have the kinks of a maximum.
RANKINGS = frozenset({"sort", "top_k", "cummax", "cummin", "reduce_window_max", "reduce_window_min"})
# What each of these does to smoothness is known: it is in a group above, or it is as smooth as the jaxprs that it
# holds, or it is smooth wherever it is defined.
KNOWN = (
    JUMPS
    | KINKS
    | ELEMENTWISE
    | AFFINE
    | CALLS
    | {"cond", "while", "scan", "eval_jaxpr", "custom_linear_solve", "reduce", "reduce_window"}
    | {"scatter-sub", "scatter-mul", "scatter-min", "scatter-max", "dynamic_update_slice", "tile"}
    | {"tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt", "exp2", "log2"}
    | {"sinpi", "cospi", "one_minus_square", "polynomial", "fma", "fmuladd", "is_finite", "nextafter"}
    | {"erf", "erfc", "erf_inv", "lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac", "igamma_grad_a"}
    | {"bessel_i0e", "bessel_i1e", "regularized_incomplete_beta", "random_gamma"}
    | {"reduce_prod", "cumprod", "cumlogsumexp", "reduce_window_sum", "conv_general_dilated", "fft"}
    | {"complex", "real", "imag", "conj", "device_put", "sharding_constraint", "name", "optimization_barrier"}
    | {"cholesky", "lu", "qr", "geqrf", "householder_product", "svd", "eig", "eigh"}
    | {"triangular_solve", "tridiagonal_solve"}
)
