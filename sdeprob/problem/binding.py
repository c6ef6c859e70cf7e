"""Calling a user's function with the arguments that it names.

A drift may be written `lambda x: ...` or `lambda t, s, kappa: ...`. This module reads the function's signature, and
looks each name up in a scope. `scope.py` makes the scopes.
"""

import abc
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax

from sdeprob._tracing.replay import logged_call
from sdeprob.errors import ModelError
from sdeprob.problem.values import Function, suggestion

# A scope maps each name to a function that gives its value, so that the policy runs only if the action is asked for.
Scope = Mapping[str, Callable[[], Any]]
STATE = "<state>"  # the whole state, under a name that no key of a dict state can shadow

PROGRAM_EXAMPLE = """

    def priors():
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        numpyro.sample("mu", dist.Normal(0.0, scale))

    sp.Model(..., drift=lambda x, mu: mu * x, params=priors)

"""

# The names of these packages' arguments mean nothing to a model, so their functions are simply given the state.
_LIBRARIES = {"jax", "jaxlib", "numpy", "scipy", "equinox", "math", "builtins"}
# JAX raises these where Python or NumPy needs the value of something that is being traced.
CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class OfTimeAndState(eqx.Module):
    """A coefficient built by the library, called as `f(t, state)` whatever the state's keys are."""

    @abc.abstractmethod
    def __call__(self, t: Any, state: Any) -> Any: ...


class Feedback(eqx.Module):
    """A policy built by the library, called as `f(state, t, accrued, discount, **tracked)`."""

    @property
    @abc.abstractmethod
    def _tracked(self) -> tuple[str, ...]:
        """The names of the running extremes that it takes."""


def evaluate(argument: str, value: Any, scope: Scope) -> Any:
    """Returns a coefficient's value: the constant itself, or the result of its function on the names that it takes.

    Any error in the user's function becomes a `ModelError` that names `argument`.
    """
    if not isinstance(value, Function):
        return value
    function = value.original
    positional, named = _names_to_pass(argument, function, scope)
    for name in named:
        if name not in scope:  # only a `Feedback` that was made for another model can ask for such a name
            raise ModelError(f"{argument} reads the running extreme {name!r}, which track lacks: keep it there.")
    args = tuple(scope[name]() for name in positional)
    kwargs = {name: scope[name]() for name in named}
    try:
        result = logged_call(function, args, kwargs)
    except CONCRETIZATION_ERRORS as error:
        raise ModelError(
            f"{argument} uses Python or NumPy on a JAX value. Write jnp.where(x > 0, a, b) for `if`, "
            "jnp.maximum for max, & and | for `and` and `or`, jnp.exp for np.exp or math.exp, and "
            "jnp.asarray(table)[t.astype(int)] for a look-up."
        ) from error
    except Exception as error:
        if comes_from_a_site(error):
            raise ModelError(
                f"{argument} calls numpyro.sample, and a coefficient has no sites. Draw the parameter in a program, "
                f"and name it as an argument:{PROGRAM_EXAMPLE}A random payment is given as its distribution."
            ) from error
        raise ModelError(
            f"{argument} raised {type(error).__name__}: {error}\nIt is called with one state, in the form of x0."
        ) from error
    if result is None:
        raise ModelError(f"{argument} returned None: add a return statement.")
    return result


def comes_from_a_site(error: Exception) -> bool:
    """Returns whether an error was raised within `numpyro.sample`, as one is where no handler gives that a key."""
    return any(
        frame.f_globals.get("__name__") == "numpyro.primitives" and frame.f_code.co_name == "sample"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _names_to_pass(argument: str, function: Callable[..., Any], scope: Scope) -> tuple[list[str], list[str]]:
    """Returns the names whose values the function is to be given by position, and those to be given by keyword.

    The first of these cases that fits applies:

    - A function that `sdeprob` built has a fixed way of being called.
    - One from a library, such as `jnp.sin`, gets the `_default_input`.
    - One whose required parameters are all in the scope gets each by its name.
    - A callable object with one required parameter, such as a network, gets the `_default_input`.
    - Any other is refused.

    A parameter that has a default still gets the scope's value if its name is there, and otherwise keeps the default.
    One that a `functools.partial` has bound is left alone.
    """
    if isinstance(function, OfTimeAndState):
        return ["t", STATE], []
    if isinstance(function, Feedback):
        return [STATE, "t", "accrued", "discount"], list(function._tracked)
    innermost = _innermost(function)
    if _is_from_a_library(innermost):
        return _default_input(scope), []

    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    unknown = [name for name in required if name not in scope]
    if unknown:
        is_callable_object = not inspect.isroutine(innermost)
        if is_callable_object and len(required) == 1:  # a network gets the state, whatever it calls its input
            return _default_input(scope), []
        raise ModelError(f"{argument} asks for {unknown[0]!r}, {_why_unknown(unknown[0], scope)}")

    already_bound = getattr(function, "keywords", {})  # by `functools.partial`
    wanted = [parameter for parameter in parameters if parameter.name in scope and parameter.name not in already_bound]
    wanted_names = {parameter.name for parameter in wanted}
    # The leading ones go by position, since `jax.grad` and `jax.vmap` treat an argument by keyword in another way.
    leading = itertools.takewhile(lambda parameter: parameter.name in wanted_names, parameters)
    by_position = [parameter for parameter in leading if parameter.kind is not parameter.KEYWORD_ONLY]
    by_position += [
        parameter for parameter in wanted[len(by_position) :] if parameter.kind is parameter.POSITIONAL_ONLY
    ]
    by_keyword = wanted[len(by_position) :]
    return [parameter.name for parameter in by_position], [parameter.name for parameter in by_keyword]


def _innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the callable inside any `functools.partial`s, and inside decorators such as `jax.jit`."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


def _is_from_a_library(function: Callable[..., Any]) -> bool:
    module = getattr(function, "__module__", None) or "builtins"
    package, _, _ = module.partition(".")
    return package in _LIBRARIES


def _default_input(scope: Scope) -> list[str]:
    """Returns the name to pass to a function whose signature does not say: the state, or else the time, or none."""
    if STATE in scope:
        return [STATE]
    return ["t"] if "t" in scope else []


def _why_unknown(name: str, scope: Scope) -> str:
    """Returns the end of the message for a function that asks for a name which is not in its scope.

    A scope with no state is that of a level, a correlation or a start, for example. The other cases are names that only
    some functions are given, so the message says which.
    """
    known = [key for key in scope if key != STATE]
    if STATE not in scope:
        return f"which it cannot depend on. {suggestion(name, known)}"
    if name == "action":
        return "but only coefficients of a model with actions= or policy= see an action."
    if name == "size":
        return "which only the reward of a jump sees."
    if name == "index":
        return "which only the reward and the update of an At see."
    if name in ("accrued", "discount"):
        return "which only a policy sees."
    if name == "observation":
        return "as an agent's policy does. Wrap that: lambda x: jnp.asarray(actions)[learned.policy(jnp.ravel(x))]."
    return f"which is not a known name. {suggestion(name, known)} To add one, declare it in params."
