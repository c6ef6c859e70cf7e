"""Telling cheaply whether a user's functions still compute what they did.

A function's identity does not tell, since a global, a closure or a file that it reads may have changed. So a `CallLog`
records the types of the arguments that each function was given, and later traces the functions alone at those types.
That takes about a tenth of the time of tracing the coefficients that are built around them.
"""

import contextlib
import hashlib
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from sdeprob._runtime.devices import full_precision
from sdeprob._tracing.fingerprints import array_bytes, fingerprint, fresh_jaxpr

Special = TypeVar("Special")

# The behaviour of an object from one of these packages follows from its class and its attributes.
_TRUSTED_PACKAGES = ("sdeprob.", "numpyro.distributions.")
_MOST_KEPT_ENTRIES = 2**10  # of one array; a larger one is known by a hash, so that no fingerprint keeps a copy of it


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
    if isinstance(array, jax.core.Tracer) or array.dtype == object:
        raise NoFingerprint
    entries = array_bytes(array)
    if array.size > _MOST_KEPT_ENTRIES:
        entries = hashlib.sha256(entries).digest()
    return array.dtype, array.shape, getattr(array, "weak_type", False), entries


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
    """A call of a function, which may itself be a pytree, with the type of each traced leaf in place of its tracer."""

    structure: Hashable  # of the function and its arguments, from `_flattened`
    leaves: list[Any]

    @property
    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        return [leaf for leaf in self.leaves if isinstance(leaf, jax.ShapeDtypeStruct)]

    def repeat(self, inputs: list[jax.Array]) -> tuple[object, Hashable]:
        """Calls the function again with tracers for the `input_types`. Returns its result and `_parameters_of`."""
        remaining = iter(inputs)
        leaves = (next(remaining) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf for leaf in self.leaves)
        function, positional, keywords = _unflattened(self.structure, leaves)
        return function(*positional, **keywords), _parameters_of(function)


class CallLog:
    """The distinct calls that were made through `logged_call`, while this log was `recording`."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, _RecordedCall] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = _recording_log.set(self)
        try:
            yield
        finally:
            _recording_log.reset(token)

    def add(self, function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Records a call, unless an equal one is recorded already.

        Traced leaves are compared by their types, and others by `id`, since they may not be hashable. The record holds
        on to those, so that no other object can take their `id`.
        """
        leaves: list[Any] = []
        structure = _flattened((function, positional, keywords), leaves)
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, jax.core.Tracer):
                leaves[place] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
        leaf_keys = tuple(leaf if isinstance(leaf, jax.ShapeDtypeStruct) else id(leaf) for leaf in leaves)
        self._calls.setdefault((structure, leaf_keys), _RecordedCall(structure, leaves))

    def fingerprint(self) -> Hashable | None:
        """Traces the calls afresh, and returns a key for all that they compute.

        It returns `None` if a call fails, or gives a result that has no fingerprint.
        """
        calls = list(self._calls.values())
        if not calls:
            return ()
        try:
            return _fingerprint_of_results(calls)
        except Exception:  # the caller then does its work in full, and meets any error where it can explain it
            return None


_recording_log: ContextVar[CallLog | None] = ContextVar("recording_log", default=None)


def logged_call(function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Calls a user's function, and adds the call to the log that is recording, if any is."""
    log = _recording_log.get()
    if log is not None:
        log.add(function, positional, keywords)
    return function(*positional, **keywords)


def _fingerprint_of_results(calls: list[_RecordedCall]) -> Hashable:
    """Traces all the calls in one jaxpr, since each jaxpr has a fixed cost of a few operations.

    The tracers among the results become the jaxpr's outputs. The rest is read as Python values, because a function may
    return a dict whose order matters, a distribution, or NumPy numbers that JAX would round.
    """
    untraced_parts: Hashable = None
    parameters: Hashable = None

    def repeat_all(inputs: list[list[jax.Array]]) -> list[jax.core.Tracer]:
        nonlocal untraced_parts, parameters
        repeated = [call.repeat(tracers) for call, tracers in zip(calls, inputs, strict=True)]
        results, parameters = zip(*repeated, strict=True)
        outputs: list[jax.core.Tracer] = []

        def as_output(tracer: jax.core.Tracer) -> str:
            outputs.append(tracer)
            return "traced"

        untraced_parts = value_fingerprint(results, jax.core.Tracer, as_output)
        return outputs

    with full_precision():
        closed = fresh_jaxpr(repeat_all, [call.input_types for call in calls])
    return untraced_parts, parameters, fingerprint(closed.jaxpr), tuple(map(_array_fingerprint, closed.consts))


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


def _flattened(value: Any, leaves: list[Any]) -> Hashable:
    """Appends the value's leaves to the list, and returns its structure. Unlike JAX, it keeps the order of a dict."""
    if type(value) is tuple:
        return None, tuple(_flattened(entry, leaves) for entry in value)
    if type(value) is dict:
        return tuple(value), tuple(_flattened(entry, leaves) for entry in value.values())
    own_leaves, structure = jax.tree.flatten(value)
    leaves += own_leaves
    return structure


def _unflattened(structure: Any, leaves: Iterator[Any]) -> Any:
    """Is the inverse of `_flattened`."""
    if type(structure) is not tuple:
        return structure.unflatten(list(itertools.islice(leaves, structure.num_leaves)))
    keys, structures = structure
    entries = tuple(_unflattened(entry, leaves) for entry in structures)
    return entries if keys is None else dict(zip(keys, entries, strict=True))
