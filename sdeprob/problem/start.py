"""A start that is a distribution, or a function of parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob._runtime.labels import Labelled, is_series, labels_of
from sdeprob.problem import priors, values
from sdeprob.problem.binding import evaluate
from sdeprob.problem.state import tuple_keys


def declared_start(x0: Any) -> Any:
    if isinstance(x0, tuple) and len(set(map(np.shape, x0))) > 1:
        x0 = dict(zip(tuple_keys(len(x0)), x0, strict=True))
    if is_plain(x0):
        return values.constant("x0", x0.values if isinstance(x0, Labelled) else x0)
    if isinstance(x0, Mapping):
        return {key: values.coefficient(f"x0[{key!r}]", part, may_be_random=True) for key, part in x0.items()}
    return values.coefficient("x0", x0, may_be_random=True)


def is_plain(x0: Any) -> bool:
    """Whether it is numbers alone."""
    return not any(
        callable(one) or values.is_distribution(one) for one in (x0.values() if isinstance(x0, Mapping) else [x0])
    )


def evaluated(x0: Any, scope: Any) -> Any:
    """Numbers and distributions, in the state's form."""
    found = evaluate("x0", x0, scope)
    if isinstance(found, Mapping):
        return {key: evaluate(f"x0[{key!r}]", part, scope) for key, part in found.items()}
    return Labelled(values.numbers("x0", found), labels_of(found)) if is_series(found) else found


def typical_start(x0: Any, params: Mapping[str, Any]) -> Any:
    """With a typical value for each distribution, and for each uncertain parameter."""
    if is_plain(x0):
        return x0

    def typical(name: str, value: Any) -> Any:
        if isinstance(value, priors.Draws) or values.is_distribution(value):
            return priors.opened(name, value).typical
        if priors.is_open(value):
            return value.typical
        return value.original if isinstance(value, values.Function) else value

    found = evaluated(x0, {name: lambda name=name: typical(name, params[name]) for name in params})
    if isinstance(found, Mapping):
        return {key: values.numbers(f"x0[{key!r}]", typical("x0", part)) for key, part in found.items()}
    return found if isinstance(found, Labelled) else declared_start(typical("x0", found))
