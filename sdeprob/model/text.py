"""A declaration as text."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob.problem.priors import Draws
from sdeprob.problem.values import Function, is_distribution


def as_text(value: Any, separator: str = " ") -> str:
    """Much as it was typed, with only the arguments of a function."""
    value = value.original if isinstance(value, Function) else value
    if inspect.isfunction(value):
        return f"{value.__name__.strip('<>')}({', '.join(inspect.signature(value).parameters)})"
    if isinstance(value, Draws):
        return f"<{len(value.values)} draws>"
    if is_distribution(value):
        return f"<{type(value).__name__}>"
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 6 else f"<shape {value.shape}>"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {as_text(one)}" for key, one in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(as_text, value)) + "]"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    if callable(value):
        return f"<{type(value).__name__}>"
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    texts = {name: as_text(one) for name, one in fields.items()}
    given = [f"{name}={text}" for name, text in texts.items() if text not in ("None", "False", "[]", "{}")]
    return f"{type(value).__name__}({separator.strip(' ') and separator}{f',{separator}'.join(given)})"
