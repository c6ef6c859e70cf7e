"""`Solver`: the base of every solver, a user's or a built-in one."""

import contextlib
import dataclasses
import json
import math
import textwrap
from collections.abc import Collection
from typing import Any, ClassVar

from jaxtyping import Float, PRNGKeyArray

from sdeprob._runtime.arrays import Array, whole_number
from sdeprob._runtime.method import KINDS, Method, restored
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.sizes import count_of, sizes_of
from sdeprob.laws.returns import Returns

Starts = Float[Array, "n d"]
_STEP_SECONDS = 1e-8  # for each component of the state, and for the reward, in a plain loop in JAX


@dataclasses.dataclass(frozen=True, repr=False)
class Solver(Method):
    """A method and its sizes. To write one, subclass this as a frozen dataclass, and define `run`.

    Fields made by `size` are grown until the tolerance is met. The error is estimated from runs with each of them
    halved, and with other keys. A bias that no size changes goes unseen.

    Attributes:
        takes: What it takes beyond a plain diffusion, out of `"absorb"`, `"reflect"`, `"jumps"`, `"dates"`, `"track"`,
            `"priors"`, `"random_terminal_reward"`, `"hold"`, `"history"` and `"pulses"`. The rest is refused for it.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Paths(sp.Solver):
        ...     paths: int | None = sp.size(first=1024, order=0.5)
        ...     takes = ("absorb", "jumps")
        ...
        ...     def run(self, problem, starts, key):
        ...         _, rewards, _ = problem.simulate(starts.repeat(self.paths, 0), 30.0, key)
        ...         return sp.Returns.from_draws(rewards.reshape(len(starts), self.paths))
        >>> model.evaluate_returns(solver=Paths(), tol=0.05).converged
        True
    """

    takes: ClassVar[Collection[str]] = ()

    def __post_init__(self) -> None:
        for size in sizes_of(self).values():
            self._check(whole_number, size.name, least=size.least)

    def run(self, problem: Problem, starts: Starts, key: PRNGKeyArray) -> Returns:
        """The law of the return from each row of `starts`, at this solver's sizes, which are all filled in.

        Returns:
            A batch of shape `(n,)`, from `Returns.from_draws` or `Returns.from_quantiles`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method run(self, problem, starts, key).")

    def cost(self, problem: Problem, starts: Starts) -> float:
        """The seconds that `run` takes on two CPU cores, for `budget`. By default, as if each size were a loop."""
        loops = math.prod(count_of(self, size.name) or size.first or 1 for size in sizes_of(self).values())
        return _STEP_SECONDS * (1 + problem.dimension) * len(starts) * loops

    def unsupported(self, problem: Problem, starts: Starts) -> str | None:
        """Any reason beside `takes` why it cannot take the problem, such as `"it needs a horizon"`."""
        return None

    def __repr__(self) -> str:
        shown = (
            f"{name}={value:g}"
            if isinstance(value, float)
            else f"{name}={textwrap.shorten((repr if name == 'form' else str)(value), 200)}"
            for name, value in self._arguments().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @classmethod
    def _saved_name(cls) -> str:
        """A user's solver may have the name of a built-in one."""
        return cls.__name__ if cls.__module__.startswith("sdeprob.") else f"{cls.__module__}.{cls.__qualname__}"

    def _describe(self) -> dict[str, Any]:
        description = super()._describe()
        if description["name"] == type(self).__name__:
            return description
        plain = {name: value for name, value in description["arguments"].items() if _is_plain(value)}
        has_all_arguments = len(plain) == len(description["arguments"])
        return description | {"arguments": plain, "has_all_arguments": has_all_arguments, "repr": repr(self)}


@dataclasses.dataclass(frozen=True, repr=False)
class SavedSolver(Solver):
    """Stands for a user's solver that a file names, and that cannot be made again. Its arguments are attributes."""

    description: str  # JSON

    def unsupported(self, problem: Problem, starts: Starts) -> str:
        return f"a file holds only the name and the plain arguments of {self!r}, so make that solver again"

    def __getattr__(self, name: str) -> Any:
        arguments = json.loads(vars(self).get("description", "{}")).get("arguments", {})
        return arguments[name] if name in arguments else super().__getattribute__(name)

    def __repr__(self) -> str:
        return self._describe()["repr"]

    def _describe(self) -> dict[str, Any]:
        return json.loads(self.description)


def restored_solver(description: dict[str, Any] | None) -> Any:
    """A file never makes Python import anything, so a user's solver comes back only if its class is defined."""
    if description is None or "repr" not in description:
        return description and restored(description)
    if description["has_all_arguments"] and description["name"] in KINDS:
        with contextlib.suppress(TypeError, ValueError):  # the class may have changed since
            return restored(description)
    return SavedSolver(json.dumps(description))


def _is_plain(value: Any) -> bool:
    """Whether JSON gives it back unchanged."""
    return type(value) in (type(None), bool, int, float, str)
