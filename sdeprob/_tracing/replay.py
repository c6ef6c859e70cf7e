"""Telling cheaply whether a user's functions still compute what they did.

A function's identity does not tell, since a global, a closure or a file that it reads may have changed. So a `CallLog`
records the types of the arguments that each function was given, and later traces the functions alone at those types.
That takes about a tenth of the time of tracing the coefficients that are built around them.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from sdeprob._runtime.devices import full_precision
from sdeprob._tracing.fingerprints import array_bytes, fingerprint, fresh_jaxpr

Special = TypeVar("Special")

# The behaviour of an object from one of these packages follows from its class and its attributes.
_TRUSTED_PACKAGES = ("sdeprob.", "numpyro.distributions.")
_MOST_ENTRIES = 2**18  # of one array, since a fingerprint keeps a copy of them


class NoFingerprint(Exception):
    """A value holds something that could change unseen, such as an object of a user's own class."""


def value_fingerprint(value: object, special: type[Special], describe: Callable[[Special], Hashable]) -> Hashable:
    """Returns a key that is equal for two values only if their contents and types are, or raises `NoFingerprint`.

    `problem/build.py` reuses a traced problem while the model's key stays the same. A change that the key missed would
    give a stale problem, whereas `NoFingerprint` only costs a new trace. So anything unfamiliar raises it.

    It reads numbers, arrays, containers and the objects of trusted packages. Unlike JAX's flattening, it keeps the
    order of a dict. An object of the class `special` is not read, and `describe` gives the key for it.
    """

    def key_of(value: object) -> Hashable:
        kind: type = type(value)
        if value is None or kind in (bool, int, str):
            return kind, value
        if isinstance(value, special):
            return describe(value)
        if isinstance(value, float | np.number | np.bool_):
            return kind, repr(value)  # unlike the number, this equals itself for NaN, and tells -0.0 from 0.0
        if isinstance(value, np.ndarray | jax.Array):
            return _array_fingerprint(value)
        return kind, tuple(map(key_of, _contents(value)))

    try:
        return key_of(value)
    except RecursionError as error:  # the value contains itself
        raise NoFingerprint from error


def _array_fingerprint(array: np.ndarray | jax.Array) -> Hashable:
    if isinstance(array, jax.core.Tracer) or array.dtype == object or array.size > _MOST_ENTRIES:
        raise NoFingerprint
    return array.dtype, array.shape, getattr(array, "weak_type", False), array_bytes(array)


def _contents(value: Any) -> list[object]:
    """Returns the values within a container, or within an object of a trusted package."""
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if kind is dict:
        return [*value.keys(), *value.values()]
    if f"{kind.__module__}.".startswith(_TRUSTED_PACKAGES):
        if isinstance(value, tuple):
            return list(value)
        if hasattr(value, "__dict__"):
            return [vars(value)]
    raise NoFingerprint


class _RecordedCall(NamedTuple):
    """A call of a function, with the type of each traced argument in place of its tracer."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # by position, and by keyword
    input_types: list[jax.ShapeDtypeStruct]  # those among the arguments, in order

    def repeat(self, inputs: list[jax.Array]) -> object:
        """Calls the function again, with these tracers for the `input_types`."""
        remaining = iter(inputs)
        positional, keywords = _replaced(self.arguments, jax.ShapeDtypeStruct, lambda _: next(remaining))
        return self.function(*positional, **keywords)


class CallLog:
    """The distinct calls that were made of some functions."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, _RecordedCall] = {}

    def recording(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a stand-in for the function, with the same signature, that adds each of its calls to this log.

        The stand-in repeats a `partial`'s keywords, since `problem/binding.py` reads them to see which names are bound.
        """
        keywords = function.keywords if isinstance(function, functools.partial) else {}
        stand_in = _StandIn(function, **keywords)
        stand_in.original = function
        stand_in.log = self
        return stand_in

    def add(self, function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Records a call, unless an equal one is recorded already.

        Traced arguments are compared by their types, and others by `id`, since they may not be hashable. The record
        holds on to them and to the function, so that no other object can take their `id`.
        """
        input_types = []

        def type_of(tracer: jax.core.Tracer) -> jax.ShapeDtypeStruct:
            input_types.append(jax.ShapeDtypeStruct(tracer.shape, tracer.dtype, weak_type=tracer.weak_type))
            return input_types[-1]

        arguments = _replaced((positional, keywords), jax.core.Tracer, type_of)
        leaves, structure = jax.tree.flatten(arguments)
        leaf_keys = tuple(leaf if isinstance(leaf, jax.ShapeDtypeStruct) else id(leaf) for leaf in leaves)
        self._calls.setdefault((id(function), structure, leaf_keys), _RecordedCall(function, arguments, input_types))

    def fingerprint(self) -> Hashable | None:
        """Traces the calls afresh, and returns a key for all that they compute.

        It returns `None` if a call fails, or gives a result that has no fingerprint.
        """
        calls = list(self._calls.values())
        if not calls:
            return ()
        try:
            return _fingerprint_of_results(calls), tuple(_parameters_of(call.function) for call in calls)
        except Exception:  # the caller then does its work in full, and meets any error where it can explain it
            return None


class _StandIn(functools.partial):
    """Records each call of a function. It is a `partial`, since `inspect` and the binding of names look through one."""

    original: Callable[..., Any]
    log: CallLog

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        self.log.add(self.original, positional, keywords)
        return self.original(*positional, **keywords)


def _fingerprint_of_results(calls: list[_RecordedCall]) -> Hashable:
    """Traces all the calls in one jaxpr, since each jaxpr has a fixed cost of a few operations.

    The tracers among the results become the jaxpr's outputs. The rest is read as Python values, because a function may
    return a dict whose order matters, a distribution, or NumPy numbers that JAX would round.
    """
    untraced_parts: Hashable = None

    def repeat_all(inputs: list[list[jax.Array]]) -> list[jax.core.Tracer]:
        nonlocal untraced_parts
        results = [call.repeat(tracers) for call, tracers in zip(calls, inputs, strict=True)]
        outputs: list[jax.core.Tracer] = []

        def as_output(tracer: jax.core.Tracer) -> str:
            outputs.append(tracer)
            return "traced"

        untraced_parts = value_fingerprint(results, jax.core.Tracer, as_output)
        return outputs

    with full_precision():
        closed = fresh_jaxpr(repeat_all, [call.input_types for call in calls])
    return untraced_parts, fingerprint(closed.jaxpr), tuple(map(_array_fingerprint, closed.consts))


def _parameters_of(function: Callable[..., Any]) -> Hashable:
    """Returns what decides the arguments that a function is given: its parameters, and which have values already.

    A recorded call is repeated with its old arguments, so its results would not show a change in these.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in function may have no signature, and cannot change
        return None
    declared = tuple((entry.name, entry.kind, entry.default is entry.empty) for entry in parameters)
    return declared, tuple(getattr(function, "keywords", ()))


def _replaced(value: Any, kind: type[Special], replace: Callable[[Special], object]) -> Any:
    """Replaces each object of this class within tuples and dicts. Unlike `jax.tree.map`, it keeps a dict's order."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) is tuple:
        return tuple(_replaced(entry, kind, replace) for entry in value)
    if type(value) is dict:
        return {name: _replaced(entry, kind, replace) for name, entry in value.items()}
    return value
