"""What solvers and agents share: arguments that are checked when given, and kept in files."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

KINDS: dict[str, type["Method"]] = {}  # every subclass, by the name under which files hold it


@dataclasses.dataclass(frozen=True, repr=False)
class Method:
    def __init_subclass__(cls) -> None:
        KINDS[cls._saved_name()] = cls

    @classmethod
    def _saved_name(cls) -> str:
        return cls.__name__

    def _describe(self) -> dict[str, Any]:
        """As JSON, for files."""
        return {"name": self._saved_name(), "arguments": self._arguments()}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def _arguments(self) -> dict[str, Any]:
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}
        return {field.name: value for field, value in values.items() if not (value is field.default is None)}

    def _check(self, check: Callable[..., Any], *names: str, **limits: Any) -> None:
        """Check and normalise the arguments that were given."""
        for name in names:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check(name, getattr(self, name), **limits))


def restored(description: dict[str, Any]) -> Any:
    """The solver or the agent that a file describes."""
    if description["name"] not in KINDS:
        raise ValueError(f"The file names the method {description['name']!r}, which is unknown: upgrade sdeprob.")
    return KINDS[description["name"]]._from_arguments(description["arguments"])
