"""Parameters and starts that have a value for each unit of the NumPyro plates in force, for `Model.sample`.

A *unit* is one member of a plate, or of the product of nested plates. As for any of NumPyro's sites, the plates' axes
come before a value's own.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from sdeprob._runtime.arrays import namespace
from sdeprob._runtime.labels import Labelled
from sdeprob.errors import ModelError
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import Draws, shape_of
from sdeprob.problem.programs import HANDLER_LOCK
from sdeprob.problem.state import Layout
from sdeprob.problem.values import Function, parameter

_START = "x0_by_unit"  # the parameter that holds the units' flat starts


class ByUnit(Draws):
    """A parameter's value for each unit, on the first axis. Like draws, it is `Open` in the traced coefficients."""

    plate_shape: tuple[int, ...] = eqx.field(static=True, default=())


def plate_shape() -> tuple[int, ...]:
    """Returns the shape of the NumPyro plates in force, which is `()` outside any."""
    import numpyro

    # Each plate notes itself in the message that a new one sends. A plate that is never entered changes nothing.
    with HANDLER_LOCK, numpyro.handlers.trace() as messages:
        numpyro.plate("sdeprob", 1)
    (message,) = messages.values()
    sizes = {frame.dim: frame.size for frame in message["cond_indep_stack"]}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def split_by_unit(model: Declaration, x0: Any, params: Any) -> dict[str, Any]:
    """Returns the new `x0` and `params` of a model, where they have the plates' axes before those that it has for them.

    Outside a plate, a new shape is the value's own, and nothing is returned.
    """
    layout = model._layout
    if not isinstance(params, Mapping):
        return {}
    own_shapes = {name: shape_of(model.params[name]) for name in params if name in model.params}
    larger = {name: shape for name, shape in own_shapes.items() if _has_more_axes(params[name], shape)}
    start_is_larger = _start_has_more_axes(layout, x0)
    plates = plate_shape() if larger or start_is_larger else ()
    if not plates:
        return {}

    by_unit = {name: _by_unit(f"params[{name!r}]", params[name], shape, plates) for name, shape in larger.items()}
    if not start_is_larger:
        return {"params": {**params, **by_unit}}

    def start(x0_by_unit: jax.Array) -> Any:
        return Labelled(x0_by_unit, layout.labels) if layout.labels else layout.parts(x0_by_unit)

    by_unit[_START] = _by_unit("x0", layout.flatten_batch("x0", x0), (layout.size,), plates)
    return {"x0": Function(start), "params": {**params, **by_unit}}


def refuse_units(params: Mapping[str, Any]) -> None:
    """Raises if a parameter has a value for each unit, since only `Model.sample` keeps the units apart."""
    for name, value in params.items():
        if isinstance(value, ByUnit):
            argument = "x0" if name == _START else f"params[{name!r}]"
            raise ModelError(
                f"{argument} has a value for each unit of a plate, which only sample takes. Map over the units with "
                "jax.vmap, or call replace outside the plate if that shape is the value's own."
            )


def _has_more_axes(value: object, shape: tuple[int, ...]) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and value.ndim > len(shape)


def _start_has_more_axes(layout: Layout, x0: object) -> bool:
    if not layout.keys:
        return _has_more_axes(x0, layout.shapes[0])
    parts = layout.arranged("x0", x0) if isinstance(x0, tuple) else x0
    if not isinstance(parts, Mapping):
        return False
    return any(_has_more_axes(parts.get(key), shape) for key, shape in zip(layout.keys, layout.shapes, strict=True))


def _by_unit(argument: str, value: Any, own_shape: tuple[int, ...], plates: tuple[int, ...]) -> ByUnit:
    """Returns a value whose leading axes broadcast to the plates', with those axes made one."""
    value = parameter(argument, value)
    shape = value.shape[value.ndim - len(own_shape) :]
    try:
        whole = namespace(value).broadcast_to(value, plates + shape)
    except ValueError:
        raise ModelError(
            f"{argument} has shape {value.shape} within plates of shape {plates}: give {own_shape} for one value, "
            f"or {plates + own_shape} for one in each unit."
        ) from None
    return ByUnit(whole.reshape(-1, *shape), plate_shape=plates)
