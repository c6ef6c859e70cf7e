"""The start `x0`, which may be numbers, a distribution, or a function of parameters."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from sdeprob._runtime.labels import Labelled, as_pandas, is_series, labels_of
from sdeprob.problem import priors, programs, values
from sdeprob.problem.binding import Scope, evaluate
from sdeprob.problem.scope import unwrapped
from sdeprob.problem.state import tuple_keys


def declared_start(x0: Any) -> Any:
    """Returns the stored form of `x0`. A tuple whose entries differ in shape is no array, and is stored as a dict."""
    if isinstance(x0, tuple):
        shapes = {np.shape(part) for part in x0}
        if len(shapes) > 1:
            x0 = dict(zip(tuple_keys(len(x0)), x0, strict=True))
    if is_plain(x0):
        return values.constant("x0", x0.values if isinstance(x0, Labelled) else x0)
    if isinstance(x0, Mapping):
        return {key: values.coefficient(f"x0[{key!r}]", part, may_be_random=True) for key, part in x0.items()}
    return values.coefficient("x0", x0, may_be_random=True)


def is_plain(x0: object) -> bool:
    """Returns whether the start is numbers alone, with no function and no distribution."""
    parts = x0.values() if isinstance(x0, Mapping) else [x0]
    return not any(callable(part) or values.is_distribution(part) for part in parts)


def evaluated(x0: Any, scope: Scope) -> Any:
    """Calls the functions in a stored start. The result has the state's form, and holds numbers and distributions."""
    start = as_pandas(evaluate("x0", x0, scope))
    if isinstance(start, Mapping):
        return {key: evaluate(f"x0[{key!r}]", part, scope) for key, part in start.items()}
    if is_series(start):
        return Labelled(values.numbers("x0", start), labels_of(start))
    return start


def typical_start(x0: Any, params: Mapping[str, Any]) -> Any:
    """Returns a stored start as numbers, with a typical value for each distribution and each uncertain parameter.

    It gives the state's form, and the point at which a model is checked, when `x0` itself is not numbers.
    """
    if is_plain(x0):
        return x0
    scope = {name: partial(_typical_value, name, value) for name, value in programs.typical_params(params).items()}
    start = evaluated(x0, scope)
    if isinstance(start, Mapping):
        return {key: values.numbers(f"x0[{key!r}]", _typical_value("x0", part)) for key, part in start.items()}
    if isinstance(start, Labelled):
        return start
    return declared_start(_typical_value("x0", start))


def _typical_value(name: str, value: Any) -> Any:
    """Returns a typical value of something that is uncertain, and anything else as the user's functions see it."""
    if priors.is_uncertain(value):
        return priors.opened(name, value).typical
    return unwrapped(value)
