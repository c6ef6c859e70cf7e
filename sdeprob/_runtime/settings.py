"""Running the library's code under JAX's default rules of promotion, whatever a user has chosen for their own."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type)

# These are the special methods that compute with arrays.
_SPECIAL_METHODS = ("__call__", "__getitem__", "__check_init__", "__repr__")


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Within it, arrays of different ranks broadcast, and those of different dtypes promote, as in NumPy."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def with_default_promotion(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function, which then runs within `default_promotion`."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with default_promotion():
            return function(*arguments, **keywords)

    return call


def public_class(cls: Class) -> Class:
    """Makes each method and property that users can call on the class run within `default_promotion`."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        if isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(with_default_promotion(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, with_default_promotion(member))
    return cls
