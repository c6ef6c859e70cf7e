"""Calling a user's function with the arguments that it names."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax

from sdeprob.errors import ModelError
from sdeprob.problem.values import Function, suggestion

# Names are given lazily, so that the policy runs only for functions that ask for the action.
Scope = Mapping[str, Callable[[], Any]]
STATE = "<state>"  # the whole state, under a name that no key of a dict state can shadow

_LIBRARIES = {"jax", "jaxlib", "numpy", "scipy", "equinox", "math", "builtins"}
_NEEDS_A_VALUE = (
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
    def _tracked(self) -> tuple[str, ...]: ...


def evaluate(argument: str, value: Any, scope: Scope) -> Any:
    """A coefficient's value: the constant itself, or its function called with what it names."""
    if not isinstance(value, Function):
        return value
    function = value.original
    positional, named = _requests(argument, function, scope)
    for name in set(named) - set(scope):
        raise ModelError(f"{argument} reads the running extreme {name!r}, which track lacks: keep it there.")
    args = [scope[name]() for name in positional]
    kwargs = {name: scope[name]() for name in named}
    try:
        result = function(*args, **kwargs)
    except _NEEDS_A_VALUE as error:
        raise ModelError(
            f"{argument} uses Python or NumPy on a JAX value. Write jnp.where(x > 0, a, b) for `if`, "
            "jnp.maximum for max, & and | for `and` and `or`, and jnp.exp for np.exp or math.exp."
        ) from error
    except Exception as error:
        raise ModelError(
            f"{argument} raised {type(error).__name__}: {error}\nIt is called with one state, in the form of x0."
        ) from error
    if result is None:
        raise ModelError(f"{argument} returned None: add a return statement.")
    return result


def _requests(argument: str, function: Any, scope: Scope) -> tuple[list[str], list[str]]:
    """The names to pass by position and by keyword."""
    if isinstance(function, OfTimeAndState):
        return ["t", STATE], []
    if isinstance(function, Feedback):
        return [STATE, "t", "accrued", "discount"], list(function._tracked)
    ready_made = [name for name in (STATE, "t") if name in scope][:1], list[str]()
    core = function
    while isinstance(core, functools.partial):
        core = core.func
    core = inspect.unwrap(core)
    if (getattr(core, "__module__", None) or "builtins").partition(".")[0] in _LIBRARIES:
        return ready_made

    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    unknown = [name for name in required if name not in scope]
    if unknown and len(required) == 1 and not inspect.isroutine(core):
        return ready_made  # a network, whatever it calls its input
    if unknown:
        raise ModelError(f"{argument} asks for {unknown[0]!r}, {_why_unknown(unknown[0], scope)}")
    fixed = getattr(function, "keywords", {})
    wanted = [parameter for parameter in parameters if parameter.name in scope and parameter.name not in fixed]
    return (
        [parameter.name for parameter in wanted if parameter.kind is parameter.POSITIONAL_ONLY],
        [parameter.name for parameter in wanted if parameter.kind is not parameter.POSITIONAL_ONLY],
    )


def _why_unknown(name: str, scope: Scope) -> str:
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
    return f"which is not a known name. {suggestion(name, known)} To add one, declare it in params."
