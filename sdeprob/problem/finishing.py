"""Checking what a user's function returns, and turning it into one array.

`Builder.traced` applies one of these functions as the last step of each coefficient. It passes the argument's name,
the function's result, and for a coefficient that may be random, a key's data and any mark. The mark is a jump's size or
a date's index, and most of these functions ignore it.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, KeyData, as_float, as_key, graded
from sdeprob.errors import ModelError
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import is_distribution


def one_number(argument: str, value: object) -> Float[Array, ""]:
    """Returns the value as a scalar, and refuses a distribution, a dict, or an array of several numbers."""
    if is_distribution(value):
        raise ModelError(f"{argument} cannot give a distribution: only endings, jumps and dates may be random.")
    if isinstance(value, Mapping):
        form = "a dict"
    else:
        array = as_float(value)
        if array.size == 1:
            return array.reshape(())
        form = f"shape {array.shape}"
    raise ModelError(f"{argument} must be one number, and gives {form}: sum it, or pick a component.")


def signed_number(argument: str, value: object) -> Float[Array, ""]:
    """Returns the result of an `Absorb`'s `where` as a scalar, and refuses a Boolean."""
    if getattr(value, "dtype", type(value)) == np.dtype(bool):
        raise ModelError(
            f"{argument} gives True or False, which does not say how near the boundary is. Give a number "
            "that turns positive: for x > 1 write x - 1, and for `a or b` write jnp.maximum(a, b)."
        )
    return one_number(argument, value)


def draw(argument: str, value: Any, key_data: KeyData, *_mark: Array) -> Float[Array, ""]:
    """Returns one draw of a scalar distribution, or the value itself if it is a number."""
    if is_distribution(value):
        value = value.sample(as_key(key_data))
    return one_number(argument, value)


def listed_amount(argument: str, amounts: Float[Array, " date"], key_data: KeyData, index: Array) -> jax.Array:
    """Returns the amount that a list has for the date with this index."""
    return jnp.asarray(amounts)[index]


def weighed_draw(argument: str, value: Any, key_data: KeyData, *_mark: Array) -> Float[Array, " entry"]:
    """Returns one sample of a scalar distribution, from which `expectations.weighed_cells` makes a cell of its law.

    `key_data` is `(count, index)`, from `expectations.numbered_words`. For a continuous distribution with a quantile
    function, the sample is `[quantile]`, at the graded middle level with this index. Otherwise it is
    `[draw, log density]`, with NaN for a density that is unknown.
    """
    if isinstance(value, Mapping):  # a state with one component, given as a dict
        (value,) = value.values()
    with contextlib.suppress(NotImplementedError, ImportError):  # many have no quantile function
        if not value.is_discrete:
            count, index = key_data.astype(float)
            level = graded((index + 0.5) / count)
            level = jnp.minimum(level, 1 - jnp.finfo(count.dtype).eps)  # the top level may have rounded to 1
            return one_number(argument, value.icdf(level))[None]
    sample = value.sample(as_key(key_data))
    try:
        log_density = value.log_prob(sample)
    except NotImplementedError:
        log_density = np.nan
    return jnp.stack([one_number(argument, sample), one_number(argument, log_density)])


def state_draw(layout: Layout, argument: str, value: Any, key_data: KeyData) -> Float[Array, " d"]:
    """Returns a value in the state's form as a flat vector, with one draw of each distribution in it."""
    value = layout.arranged(argument, value)
    return layout.flatten(argument, _sampled(layout, argument, value, key_data))


def updated_state(
    layout: Layout, point: Point, argument: str, value: Any, key_data: KeyData, *_mark: Array
) -> Float[Array, " d+tracked"]:
    """Returns the flat state after the `update` of an `At`, followed by the running extremes.

    `value` is the whole new state, or a dict of what changes. What it leaves out stays as it is at the point. The forms
    that it may have depend on the state:

    - For one array, it is the new array, or a dict with the key `x`.
    - For a dict or a tuple, it is a dict with some of the keys, or what `Layout.arranged` makes one, such as a tuple.
      If the state has only one key, the value of that key will do.

    Any dict may also set running extremes, by their names. Each array may be given as a distribution, or as one number
    that all its entries take.
    """
    value = layout.arranged(argument, value)
    # Two kinds of bare value are refused. With several keys, it does not say which of them it sets. A scalar
    # distribution for several components would be refused by `_sampled` too, but with advice to use `on=`, which an
    # `At` does not have.
    if not isinstance(value, Mapping) and (len(layout.keys) > 1 or _is_one_draw_for_many(layout, value)):
        form = "a dict of what changes" if layout.keys else f"the shape {layout.shapes[0]}"
        raise ModelError(f"{argument} must give the state's form, which is {form}.")
    value = _sampled(layout, argument, value, key_data)
    old_state = layout.parts(point.x)
    changes = dict(value) if isinstance(value, Mapping) else {layout.part_keys[0]: value}

    extremes = []
    for index, name in enumerate(layout.tracked):
        if name in changes:
            extremes.append(one_number(argument, changes.pop(name)))
        else:
            assert point.tracked is not None
            extremes.append(point.tracked[index])

    if layout.keys:
        new_state = {**old_state, **changes}
    # A state that is one array goes by the name `x` here, so that a dict can set it beside a running extreme.
    elif changes.keys() <= {"x"}:
        new_state = changes.get("x", old_state)
    else:
        new_state = changes  # `flatten` refuses this dict, since the state is not one
    flat = layout.flatten(argument, new_state)
    return jnp.hstack([flat, *extremes]) if extremes else flat


def _sampled(layout: Layout, argument: str, value: Any, key_data: KeyData) -> Any:
    """Returns the value with a draw in place of each distribution. The parts of a dict are drawn independently."""
    if isinstance(value, Mapping):
        keys = dict(zip(value, jax.random.split(as_key(key_data), len(value)), strict=True))
        return {name: part.sample(keys[name]) if is_distribution(part) else part for name, part in value.items()}
    if _is_one_draw_for_many(layout, value):
        raise ModelError(f"{argument} is one random number, and the state has several: pick one with on=.")
    return value.sample(as_key(key_data)) if is_distribution(value) else value


def _is_one_draw_for_many(layout: Layout, value: Any) -> bool:
    """Returns whether the value is a scalar distribution, though the state has several components."""
    return is_distribution(value) and value.shape() == () and layout.size > 1
