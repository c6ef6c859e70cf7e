"""Checking what a user's function gives, and making it one array."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_float, as_key, graded, is_traced
from sdeprob.errors import ModelError
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import is_distribution


def one_number(argument: str, value: Any) -> Array:
    if is_distribution(value):
        raise ModelError(f"{argument} cannot give a distribution: only endings, jumps and dates may be random.")
    if isinstance(value, Mapping) or as_float(value).size != 1:
        found = "a dict" if isinstance(value, Mapping) else f"shape {as_float(value).shape}"
        raise ModelError(f"{argument} must be one number, and gives {found}: sum it, or pick a component.")
    return as_float(value).reshape(())


def signed_number(argument: str, value: Any) -> Array:
    if getattr(value, "dtype", type(value)) == np.dtype(bool):
        raise ModelError(
            f"{argument} gives True or False, which does not say how near the boundary is. Give a number "
            "that turns positive: for x > 1 write x - 1, and for `a or b` write jnp.maximum(a, b)."
        )
    return one_number(argument, value)


def draw(argument: str, value: Any, key_data: Array, *_: Array) -> Array:
    return one_number(argument, value.sample(as_key(key_data)) if is_distribution(value) else value)


def components(value: Any) -> np.ndarray | None:
    """Of a mixture: the chances, and the distances of their means from the whole one."""
    if hasattr(value, "mixing_distribution") and not is_traced(value):
        with jax.core.eval_context(), contextlib.suppress(NotImplementedError):
            chances, means = (np.ravel(one) for one in (value.mixing_distribution.probs, value.component_mean))
            return np.array([chances, np.nan_to_num(abs(means - chances @ means), posinf=0)], float)
    return None


def listed_amount(argument: str, amounts: Array, key_data: Array, index: Array) -> Array:
    return jnp.asarray(amounts)[index]


def weighed_draw(argument: str, value: Any, key_data: Array, *_: Array) -> Array:
    """For `numbered_words`: a quantile if the distribution has them; if not, a draw and its log density."""
    if isinstance(value, Mapping):
        (value,) = value.values()
    with contextlib.suppress(NotImplementedError, ImportError):  # many have no quantile function
        if not value.is_discrete:
            count, index = key_data.astype(float)
            level = jnp.minimum(graded((index + 0.5) / count), 1 - jnp.finfo(count.dtype).eps)
            return one_number(argument, value.icdf(level))[None]
    sample = value.sample(as_key(key_data))
    try:
        log_density = value.log_prob(sample)
    except NotImplementedError:
        log_density = np.nan
    return jnp.stack([one_number(argument, sample), one_number(argument, log_density)])


def state_draw(layout: Layout, argument: str, value: Any, key_data: Array) -> Array:
    """A draw in the state's form, flat."""
    return layout.flatten(argument, _sampled(layout, argument, layout.arranged(argument, value), key_data))


def updated_state(layout: Layout, point: Point, argument: str, value: Any, key_data: Array, *_: Array) -> Array:
    """The flat state and then the running extremes, with those that `value` leaves out as at the point."""
    value = layout.arranged(argument, value)
    is_one_draw = is_distribution(value) and not value.shape() and layout.size > 1
    if not isinstance(value, Mapping) and (len(layout.keys) > 1 or is_one_draw):
        form = "a dict of what changes" if layout.keys else f"the shape {layout.shapes[0]}"
        raise ModelError(f"{argument} must give the state's form, which is {form}.")
    value = _sampled(layout, argument, value, key_data)
    state = layout.parts(point.x)
    changed = dict(value) if isinstance(value, Mapping) else {(layout.keys or ("x",))[0]: value}
    tracked = [
        one_number(argument, changed.pop(name)) if name in changed else point.tracked[which]
        for which, name in enumerate(layout.tracked)
    ]
    if layout.keys or changed.keys() - {"x"}:
        flat = layout.flatten(argument, {**state, **changed} if layout.keys else changed)
    else:
        flat = layout.flatten(argument, changed.get("x", state))
    return jnp.hstack([flat, *tracked]) if tracked else flat


def _sampled(layout: Layout, argument: str, value: Any, key_data: Array) -> Any:
    if isinstance(value, Mapping):
        keys = dict(zip(value, jax.random.split(as_key(key_data), len(value)), strict=True))
        value = {name: part.sample(keys[name]) if is_distribution(part) else part for name, part in value.items()}
    elif is_distribution(value):
        if not value.shape() and layout.size > 1:
            raise ModelError(f"{argument} is one random number, and the state has several: pick one with on=.")
        value = value.sample(as_key(key_data))
    return value
