"""The state's form, and its map to and from one flat vector."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_float, is_traced, namespace
from sdeprob._runtime.labels import Labelled, Labels, aligned, entries_in_one_order, is_pandas, is_series, labels_of
from sdeprob.errors import ModelError
from sdeprob.problem import values


class Period(NamedTuple):
    component: int
    low: float
    high: float


@partial(jax.custom_jvp, nondiff_argnums=(0,))  # a derivative of its own keeps the seam from counting as a jump
def _wrapped(periods: tuple[Period, ...], flat: Array) -> Array:
    low, length = np.zeros((2, flat.shape[-1]))
    for period in periods:
        low[period.component] = period.low
        length[period.component] = period.high - period.low
    return (flat - length * jnp.floor((flat - low) / np.where(length > 0, length, 1))).astype(flat.dtype)


_wrapped.defjvp(lambda periods, primals, tangents: (_wrapped(periods, *primals), tangents[0]))


def tuple_keys(count: int) -> tuple[str, ...]:
    """A state that is a tuple is held as a dict with these keys."""
    return tuple(f"x[{index}]" for index in range(count))


@dataclass(frozen=True)
class Layout:
    """The parts of a state in the order first typed, which JAX would otherwise sort."""

    keys: tuple[str, ...]  # empty unless the state is a dict
    shapes: tuple[tuple[int, ...], ...]
    tracked: tuple[str, ...] = ()  # the names of the running extremes, which are no part of `size`
    periods: tuple[Period, ...] = ()
    labels: Labels = ()  # of a vector that was given as a Series

    @classmethod
    def of(cls, x0: Any) -> "Layout":
        is_dict = isinstance(x0, Mapping)
        if is_dict and not all(isinstance(key, str) for key in x0):
            raise ModelError(f"x0's keys must be strings, so that functions can name them; got {list(x0)}.")
        parts = list(x0.values()) if is_dict else [x0]
        if not parts or any(part.size == 0 for part in parts):
            raise ModelError("x0 is empty: give a number, an array or a dict of those.")
        return cls(tuple(x0) if is_dict else (), tuple(part.shape for part in parts))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def names(self) -> tuple[str, ...]:
        """A label for each flat component."""
        return tuple(
            key + (str(list(index)) if index else "")
            for key, shape in zip(self.keys or ("x",), self.shapes, strict=True)
            for index in np.ndindex(shape)
        )

    @property
    def is_tuple(self) -> bool:
        return self.keys == tuple_keys(len(self.shapes))

    def arranged(self, argument: str, value: Any, axis: int = 0) -> Any:
        """A tuple, Series or DataFrame as a dict if the state is one, or else with its labels in the state's order."""
        if self.is_tuple and isinstance(value, tuple):
            return dict(zip(tuple_keys(len(value)), value, strict=True))
        if self.keys and (is_series(value) or isinstance(value, Labelled)):
            return dict(zip(labels_of(value), value.values, strict=True)) if labels_of(value) else value
        if self.keys and is_pandas(value):
            return {key: value[key] for key in self.keys if key in value}
        return aligned(argument, value, self.labels, axis) if self.size > 1 and len(self.shapes[0]) == 1 else value

    def wrapped(self, flat: Array) -> Array:
        """With each periodic component in its range. Solvers keep it unwrapped, so that a path stays continuous."""
        return _wrapped(self.periods, flat) if self.periods else flat

    def unflatten(self, flat: Array) -> Any:
        """The user's form of flat states. Leading axes are kept."""
        parts = self.parts(flat)
        return tuple(parts.values()) if self.is_tuple else parts

    def parts(self, flat: Array) -> Any:
        """As `unflatten`, with a tuple as a dict."""
        parts = []
        start = 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            parts.append(flat[..., start:stop].reshape(flat.shape[:-1] + shape))
            start = stop
        return dict(zip(self.keys, parts, strict=True)) if self.keys else parts[0]

    def flatten(self, argument: str, value: Any) -> Array:
        """A coefficient with the state's form. A number is broadcast; a missing key means 0."""
        value = self.arranged(argument, value)
        xp = namespace(value)
        if isinstance(value, Mapping):
            self._check_keys(argument, value)
            parts = [as_float(value.get(key, 0.0)) for key in self.keys]
        else:
            parts = [as_float(value)] * len(self.shapes)
            if self.keys and parts[0].ndim:
                raise ModelError(f"{argument} must be a number or a dict with keys among {list(self.keys)}.")
        flat = []
        for part, shape, key in zip(parts, self.shapes, self.keys or (None,), strict=True):
            is_number = part.ndim == 0 or (part.size == 1 and math.prod(shape) == 1)
            if part.shape != shape and not is_number:
                where = "" if key is None else f"[{key!r}]"
                raise ModelError(
                    f"{argument}{where} has shape {part.shape}, but x0{where} has shape {shape}: "
                    "give that shape, or one number."
                )
            flat.append(xp.broadcast_to(part.reshape(-1), (math.prod(shape),)))
        return flat[0] if len(flat) == 1 else xp.concatenate(flat)

    def flatten_batch(self, argument: str, states: Any) -> Array:
        """Whole states with any leading axes, as an array of shape `batch + (size,)`."""
        states = self.arranged(argument, states, -1)
        if isinstance(states, Mapping) and not any(self.shapes):
            states = entries_in_one_order(states)
        states = values.constant(argument, states)
        if isinstance(states, Mapping):
            self._check_keys(argument, states)
        if self.keys and (not isinstance(states, Mapping) or len(states) < len(self.keys)):
            raise ModelError(f"{argument} must be a dict with all of the keys {list(self.keys)}.")
        parts = [states[key] for key in self.keys] if self.keys else [states]
        batches = []
        for part, shape in zip(parts, self.shapes, strict=True):
            batches.append(part.shape[: max(part.ndim - len(shape), 0)])
            if part.shape != batches[-1] + shape:
                raise ModelError(
                    f"{argument} has shape {part.shape}, which must end with the state's shape {shape}. "
                    "Batch axes come first."
                )
        try:
            batch = np.broadcast_shapes(*batches)
        except ValueError:
            raise ModelError(f"The batch axes of {argument}'s entries, {batches}, must broadcast.") from None
        if 0 in batch:
            raise ModelError(f"{argument} is empty: give at least one state.")
        xp = namespace(parts)
        pairs = zip(parts, self.shapes, strict=True)
        return xp.concatenate(
            [xp.broadcast_to(part, batch + shape).reshape(*batch, -1) for part, shape in pairs], axis=-1
        )

    def flatten_region(self, argument: str, region: Any) -> Array:
        """`(low, high)`, each a number or a whole state, as an array `[side, component]`."""
        if isinstance(region, Mapping) or not hasattr(region, "__len__") or len(region) != 2:
            raise ModelError(f"{argument} must be (low, high), each a number or in the state's form; got {region!r}.")
        ends = [values.constant(argument, self.arranged(argument, end)) for end in region]
        ends = [
            self.flatten_batch(argument, end) if isinstance(end, Mapping) else self.flatten(argument, end)
            for end in ends
        ]
        if any(end.shape != (self.size,) for end in ends) or not (is_traced(ends) or np.all(ends[0] < ends[1])):
            raise ModelError(f"{argument} must be (low, high), with low below high in each component; got {region!r}.")
        return namespace(ends).stack(ends)

    def components(self, argument: str, name: Any) -> range:
        """The flat components that a key or an index stands for."""
        if isinstance(name, numbers.Integral) and not isinstance(name, bool):
            if not -self.size <= int(name) < self.size:
                raise ModelError(f"{argument} is {name}, but the state's indices are 0 to {self.size - 1}.")
            return range(int(name) % self.size, int(name) % self.size + 1)
        if name in self.labels:
            return self.components(argument, self.labels.index(name))
        keys = self.keys or ("x",)
        if name not in keys:
            hint = values.suggestion(name, self.labels or keys)
            raise ModelError(f"{argument} names {name!r}, which is no key or index of x0. {hint}")
        sizes = [math.prod(shape) for shape in self.shapes[: keys.index(name) + 1]]
        return range(sum(sizes[:-1]), sum(sizes))

    def component(self, argument: str, name: Any) -> int:
        """The one flat component that a key or an index stands for. `None` serves a single one."""
        found = range(self.size) if name is None else self.components(argument, name)
        if len(found) > 1:
            example = self.keys[0] if self.keys and name is None else found[0]
            raise ModelError(f"{argument} must pick one of {len(found)} components, such as {example!r}.")
        return found[0]

    def _check_keys(self, argument: str, value: Mapping[str, Any]) -> None:
        if not self.keys:
            raise ModelError(f"{argument} is a dict, but the state is not: give it the form of x0.")
        for key in value:
            if key not in self.keys:
                hint = values.suggestion(key, self.keys)
                raise ModelError(f"{argument} has the key {key!r}, which the state lacks. {hint}")
