"""The `repr` of a model, which shows its arguments much as they were typed."""

import dataclasses
import inspect
from collections.abc import Mapping

import numpy as np

from sdeprob.problem.priors import Draws
from sdeprob.problem.programs import Site
from sdeprob.problem.values import Function, is_distribution

_MOST_SHOWN_ENTRIES = 6  # of a larger array, only the shape is shown
_LEFT_OUT = ("None", "False", "[]", "{}")  # an argument with one of these texts is taken not to have been given


def as_text(value: object, *, one_argument_per_line: bool = False) -> str:
    """Returns a model, or any of its stored arguments, as short text. Of a function it shows only the signature."""
    if isinstance(value, Function):
        value = value.original
    if inspect.isfunction(value):
        name = value.__name__.strip("<>")  # the name of a lambda is "<lambda>"
        return f"{name}({', '.join(inspect.signature(value).parameters)})"
    if isinstance(value, Draws):
        return f"<{len(value.values)} draws>"
    if isinstance(value, Site):
        return "<site>"
    if is_distribution(value):
        return f"<{type(value).__name__}>"
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= _MOST_SHOWN_ENTRIES else f"<shape {value.shape}>"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {as_text(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, tuple):  # a model stores the lists that it is given as tuples
        return "[" + ", ".join(map(as_text, value)) + "]"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    if callable(value):  # such as a network, whose fields would fill the screen
        return f"<{type(value).__name__}>"

    shown = [field.name for field in dataclasses.fields(value) if field.repr]
    texts = {name.lstrip("_"): as_text(getattr(value, name)) for name in shown}
    arguments = [f"{name}={text}" for name, text in texts.items() if text not in _LEFT_OUT]
    if one_argument_per_line:
        return f"{type(value).__name__}(\n    " + ",\n    ".join(arguments) + ")"
    return f"{type(value).__name__}({', '.join(arguments)})"
