"""What solvers and agents share: arguments that are checked when given, and kept in files."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self


@dataclasses.dataclass(frozen=True, repr=False)
class Method:
    _name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls._name = cls.__dict__.get("_name", cls.__name__)

    def _describe(self) -> dict[str, Any]:
        """As JSON, for files."""
        return {"name": self._name, "arguments": self._arguments()}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def _arguments(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def _check(self, check: Callable[..., Any], *names: str, **limits: Any) -> None:
        """Check and normalise the arguments that were given."""
        for name in names:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check(name, getattr(self, name), **limits))
