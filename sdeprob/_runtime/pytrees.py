"""Immutable records that JAX can take apart.

An Equinox module does the same, but takes a microsecond to read each attribute and fifty to bind each method. One call
of the library reads a problem's attributes thousands of times, which would take a third of a short call's time.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

Record = TypeVar("Record")


def static(**options: Any) -> Any:
    """Declares a field that is part of the record's structure, and is not one of its arrays."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[Record]) -> type[Record]:
    """Makes the class a frozen dataclass, and a node of JAX's trees."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
