"""What holds during every call that a user makes: JAX's default rules of promotion, and a safe exit after Ctrl-C."""

import atexit
import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type)

_SPECIAL_METHODS = ("__call__", "__getitem__", "__check_init__", "__repr__")  # those that compute with arrays
_POLLING_SECONDS = 0.2
_IDLE_SECONDS = 0.002  # of CPU time within one such interval, below which no thread is at work
_MOST_POLLS = 300


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Within it, arrays of different ranks broadcast and different dtypes promote, whatever a user has chosen."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def public_class(cls: Class) -> Class:
    """Makes each method and property that users can call on the class a `public_function`."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        if isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(public_function(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, public_function(member))
    return cls


def public_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function, which then runs within `default_promotion`, and lets the process exit after Ctrl-C."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            with default_promotion():
                return function(*arguments, **keywords)
        except KeyboardInterrupt:
            atexit.unregister(_wait_until_idle)
            atexit.register(_wait_until_idle)
            raise

    return call


def _wait_until_idle() -> None:
    """Waits until the process uses no CPU time, for a minute at most.

    Ctrl-C leaves XLA compiling in a thread of its own, which cannot be joined. If the process ends meanwhile, that
    thread reads memory that has been freed, and crashes it.
    """
    for _ in range(_MOST_POLLS):
        before = time.process_time()
        time.sleep(_POLLING_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS:
            return
