"""The form of the user's state, and its map to and from the one flat vector that solvers work with."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_float, is_traced, namespace
from sdeprob._runtime.labels import (
    Labelled,
    Labels,
    aligned,
    as_pandas,
    entries_in_one_order,
    is_data_array,
    is_pandas,
    is_series,
    labels_of,
    with_labels_last,
)
from sdeprob.errors import ModelError
from sdeprob.problem import values


class Period(NamedTuple):
    """The range `[low, high)` into which one flat component is wrapped."""

    component: int
    low: float
    high: float


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _wrapped(periods: tuple[Period, ...], flat: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """Returns `x - length floor((x - low) / length)` for the periodic components, and the others as they are."""
    low = np.zeros(flat.shape[-1])
    length = np.zeros(flat.shape[-1])  # this stays 0 for a component that is not periodic
    for period in periods:
        low[period.component] = period.low
        length[period.component] = period.high - period.low
    turns = jnp.floor((flat - low) / np.where(length > 0, length, 1))
    return (flat - length * turns).astype(flat.dtype)


@_wrapped.defjvp
def _wrapped_jvp(periods: tuple[Period, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The derivative is 1. Stating it keeps the `floor` from counting as a jump of the coefficients."""
    return _wrapped(periods, primals[0]), tangents[0]


def tuple_keys(count: int) -> tuple[str, ...]:
    """Returns the keys of the dict in which a state that is a tuple is held."""
    return tuple(f"x[{index}]" for index in range(count))


@dataclass(frozen=True)
class Layout:
    """The form of a state, which is one array, or a dict or a tuple of arrays. Each of those arrays is a part.

    The flat state holds the parts' entries, called components, in the order in which the parts were first typed. JAX
    would sort a dict's keys instead.

    Attributes:
        keys: The keys of the parts. It is empty if the state is one array.
        shapes: The shape of each part.
        tracked: The names of the running extremes, which do not count towards `size`.
        periods: The range of each periodic component.
        labels: The labels of a vector that was given as a Series.
    """

    keys: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    tracked: tuple[str, ...] = ()
    periods: tuple[Period, ...] = ()
    labels: Labels = ()

    @classmethod
    def of(cls, x0: Array | Mapping[str, Array]) -> "Layout":
        """Returns the layout of this state."""
        if isinstance(x0, Mapping):
            if not all(isinstance(key, str) for key in x0):
                raise ModelError(f"x0's keys must be strings, so that functions can name them; got {list(x0)}.")
            keys = tuple(x0)
            parts = list(x0.values())
        else:
            keys = ()
            parts = [x0]
        if not parts or any(part.size == 0 for part in parts):
            raise ModelError("x0 is empty: give a number, an array or a dict of those.")
        return cls(keys, tuple(part.shape for part in parts))

    @property
    def size(self) -> int:
        """The number of components."""
        return sum(map(math.prod, self.shapes))

    @property
    def part_keys(self) -> tuple[str, ...]:
        """The name of each part, which is `x` for a state that is one array."""
        return self.keys or ("x",)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each component, such as `v` or `x[0, 1]`."""
        names = []
        for key, shape in zip(self.part_keys, self.shapes, strict=True):
            for index in np.ndindex(shape):
                names.append(f"{key}{list(index)}" if index else key)
        return tuple(names)

    @property
    def is_tuple(self) -> bool:
        return self.keys == tuple_keys(len(self.shapes))

    def arranged(self, argument: str, value: Any, axis: int = 0) -> Any:
        """Returns a tuple, or an object of pandas or xarray, in the state's form, and any other value as it is.

        If the state is held as a dict, the value becomes one too. If the state is a vector, the value's labels along
        `axis` are put in the order of the state's.
        """
        value = as_pandas(value)
        if self.keys and is_data_array(value) and labels_of(value, -1):
            return {key: value[..., place] for place, key in enumerate(labels_of(value, -1))}
        if self.is_tuple and isinstance(value, tuple):
            return dict(zip(tuple_keys(len(value)), value, strict=True))
        if self.keys and (is_series(value) or isinstance(value, Labelled)):
            labels = labels_of(value)
            return dict(zip(labels, value.values, strict=True)) if labels else value
        if self.keys and is_pandas(value):  # a DataFrame, of which only the columns that the state has are used
            return {key: value[key] for key in self.keys if key in value}
        # Labels can order only the entries of a vector. A state that is a dict has had any labelled value converted
        # above.
        is_vector = self.size > 1 and len(self.shapes[0]) == 1
        return aligned(argument, value, self.labels, axis) if is_vector else value

    def wrapped(self, flat: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        """Returns flat states with each periodic component in its range.

        Solvers keep such a component unwrapped, so that a path stays continuous.
        """
        return _wrapped(self.periods, flat) if self.periods else flat

    def unflatten(self, flat: Float[Array, "*batch d"]) -> Any:
        """Returns flat states in the user's form: an array, a dict or a tuple. Leading axes are kept."""
        parts = self.parts(flat)
        return tuple(parts.values()) if self.is_tuple else parts

    def parts(self, flat: Float[Array, "*batch d"]) -> Any:
        """Returns the same as `unflatten`, except that a state that is a tuple stays a dict."""
        parts = []
        start = 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            parts.append(flat[..., start:stop].reshape(flat.shape[:-1] + shape))
            start = stop
        return dict(zip(self.keys, parts, strict=True)) if self.keys else parts[0]

    def flatten(self, argument: str, value: Any) -> Float[Array, " d"]:
        """Returns a value in the state's form, such as a drift, as a flat vector.

        A single number is broadcast, and a missing key means 0.
        """
        value = self.arranged(argument, value)
        xp = namespace(value)
        if isinstance(value, Mapping):
            self._check_keys(argument, value)
            parts = [as_float(value.get(key, 0.0)) for key in self.keys]
        else:
            array = as_float(value)
            if self.keys and array.ndim > 0:
                raise ModelError(f"{argument} must be a number or a dict with keys among {list(self.keys)}.")
            parts = [array] * len(self.shapes)

        flat_parts = []
        for part, shape, key in zip(parts, self.shapes, self.part_keys, strict=True):
            size = math.prod(shape)
            is_number = part.ndim == 0 or part.size == size == 1
            if part.shape != shape and not is_number:
                subscript = f"[{key!r}]" if self.keys else ""
                raise ModelError(
                    f"{argument}{subscript} has shape {part.shape}, but x0{subscript} has shape {shape}: "
                    "give that shape, or one number."
                )
            flat_parts.append(xp.broadcast_to(part.reshape(-1), (size,)))
        return flat_parts[0] if len(flat_parts) == 1 else xp.concatenate(flat_parts)

    def flatten_batch(self, argument: str, states: Any) -> Float[Array, "*batch d"]:
        """Returns whole states, with any leading batch axes, as flat vectors. The parts' batch axes are broadcast.

        Unlike `flatten`, it needs every key and every component, since a state has no default.
        """
        parts = self._all_parts(argument, states)
        batch = self._batch_shape(argument, parts)
        xp = namespace(parts)
        flat_parts = [
            xp.broadcast_to(part, batch + shape).reshape(*batch, -1)
            for part, shape in zip(parts, self.shapes, strict=True)
        ]
        return xp.concatenate(flat_parts, axis=-1)

    def flatten_region(self, argument: str, region: Any) -> Float[Array, "2 d"]:
        """Returns the corners `(low, high)` of a box as flat vectors. Each is given as a number or a whole state."""
        if isinstance(region, Mapping) or not hasattr(region, "__len__") or len(region) != 2:
            raise ModelError(f"{argument} must be (low, high), each a number or in the state's form; got {region!r}.")
        corners = [values.constant(argument, self.arranged(argument, corner)) for corner in region]
        # A dict must have every key, which `flatten` would not insist on.
        low, high = (
            self.flatten_batch(argument, corner) if isinstance(corner, Mapping) else self.flatten(argument, corner)
            for corner in corners
        )
        are_single_states = low.shape == high.shape == (self.size,)
        if not are_single_states or not (is_traced(low, high) or np.all(low < high)):
            raise ModelError(f"{argument} must be (low, high), with low below high in each component; got {region!r}.")
        return namespace(low, high).stack([low, high])

    def components(self, argument: str, name: str | int) -> range:
        """Returns the indices of the components that a key, a label or an index stands for."""
        if isinstance(name, numbers.Integral) and not isinstance(name, bool):
            if not -self.size <= int(name) < self.size:
                raise ModelError(f"{argument} is {name}, but the state's indices are 0 to {self.size - 1}.")
            index = int(name) % self.size
            return range(index, index + 1)
        if name in self.labels:
            return self.components(argument, self.labels.index(name))
        if name not in self.part_keys:
            hint = values.suggestion(name, self.labels or self.part_keys)
            raise ModelError(f"{argument} names {name!r}, which is no key or index of x0. {hint}")
        part = self.part_keys.index(name)
        start = sum(math.prod(shape) for shape in self.shapes[:part])
        return range(start, start + math.prod(self.shapes[part]))

    def component(self, argument: str, name: str | int | None) -> int:
        """Returns the index of the one component that `name` stands for. `None` will do if the state has only one."""
        indices = range(self.size) if name is None else self.components(argument, name)
        if len(indices) > 1:
            example = self.keys[0] if self.keys and name is None else indices[0]
            raise ModelError(f"{argument} must pick one of {len(indices)} components, such as {example!r}.")
        return indices[0]

    def _all_parts(self, argument: str, states: Any) -> list[Array]:
        """Returns the parts of a batch of states in order, and refuses it if any is missing."""
        states = self.arranged(argument, with_labels_last(states, self.keys or self.labels), axis=-1)
        if isinstance(states, Mapping) and all(shape == () for shape in self.shapes):
            states = entries_in_one_order(states)  # a Series then has one row for each state of the batch
        states = values.constant(argument, states)
        if isinstance(states, Mapping):
            self._check_keys(argument, states)
        if not self.keys:
            return [states]
        if not isinstance(states, Mapping) or len(states) < len(self.keys):
            raise ModelError(f"{argument} must be a dict with all of the keys {list(self.keys)}.")
        return [states[key] for key in self.keys]

    def _batch_shape(self, argument: str, parts: list[Array]) -> tuple[int, ...]:
        """Returns the shape to which the parts' leading axes broadcast, after checking their other axes."""
        batches = []
        for part, shape in zip(parts, self.shapes, strict=True):
            batch_axes = max(part.ndim - len(shape), 0)
            if part.shape[batch_axes:] != shape:
                raise ModelError(
                    f"{argument} has shape {part.shape}, which must end with the state's shape {shape}. "
                    "Batch axes come first."
                )
            batches.append(part.shape[:batch_axes])
        try:
            batch = np.broadcast_shapes(*batches)
        except ValueError:
            raise ModelError(f"The batch axes of {argument}'s entries, {batches}, must broadcast.") from None
        if 0 in batch:
            raise ModelError(f"{argument} is empty: give at least one state.")
        return batch

    def _check_keys(self, argument: str, value: Mapping[str, Any]) -> None:
        """Refuses a dict that has a key which the state lacks."""
        if not self.keys:
            raise ModelError(f"{argument} is a dict, but the state is not: give it the form of x0.")
        for key in value:
            if key not in self.keys:
                hint = values.suggestion(key, self.keys)
                raise ModelError(f"{argument} has the key {key!r}, which the state lacks. {hint}")
