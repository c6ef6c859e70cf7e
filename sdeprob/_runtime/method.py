"""The base class of solvers and agents, which checks their arguments and describes them for files."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

KINDS: dict[str, type["Method"]] = {}  # every subclass, by the name under which files hold it


@dataclasses.dataclass(frozen=True, repr=False)
class Method:
    """A frozen dataclass whose fields are the arguments of a solver or of an agent."""

    def __init_subclass__(cls) -> None:
        KINDS[cls._saved_name()] = cls

    @classmethod
    def _saved_name(cls) -> str:
        """Returns the name under which files hold this class."""
        return cls.__name__

    def _describe(self) -> dict[str, Any]:
        """Returns what a file holds of it, as JSON. `restored` is the inverse."""
        return {"name": self._saved_name(), "arguments": self._arguments()}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Makes an instance from the arguments in a file. An override rebuilds any that JSON cannot hold."""
        return cls(**arguments)

    def _arguments(self) -> dict[str, Any]:
        """Returns the constructor's arguments by name, without those that were left at a default of `None`."""
        arguments = {}
        for field in dataclasses.fields(self):
            if not field.init:
                continue
            value = getattr(self, field.name)
            is_left_unset = value is None and field.default is None
            if not is_left_unset:
                arguments[field.name] = value
        return arguments

    def _check(self, check: Callable[..., object], *names: str, **limits: object) -> None:
        """Replaces each named field that is not `None` by `check(name, value, **limits)`, which may also raise."""
        for name in names:
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, check(name, value, **limits))  # the dataclass is frozen


def restored(description: Mapping[str, Any]) -> Any:
    """Returns the solver or the agent that a file describes."""
    name = description["name"]
    if name not in KINDS:
        raise ValueError(f"The file names the method {name!r}, which is unknown: upgrade sdeprob.")
    return KINDS[name]._from_arguments(description["arguments"])
