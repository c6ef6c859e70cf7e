"""`Solver`, the base of every solver, whether a user's or a built-in one, and how a file holds a solver."""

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

_STEP_SECONDS = 1e-8  # that one turn of a plain loop in JAX takes, for each component of the state and for the reward
_MOST_SHOWN_CHARACTERS = 200  # of one argument, in a solver's `repr`


@dataclasses.dataclass(frozen=True, repr=False)
class Solver(Method):
    """A numerical method with its sizes. To write one, subclass this as a frozen dataclass, and define `run`.

    The fields that are made by `size` are grown until the tolerance is met. The error is estimated from runs with each
    of them halved, and from runs with other keys. A bias that no size changes goes unseen.

    `run` may use NumPy or JAX, and runs in float64. `Model.solve` calls it with several values of `t0`, up to the
    horizon itself. If runs prove slower than `cost` says, the clock stops the refinement at about three budgets.

    A file holds the solver's name and its plain arguments, and never makes Python import anything. If the class is not
    defined when the file is opened, `returns.solver` is a stand-in with the same attributes.

    Attributes:
        takes: The features that the solver takes beyond a plain diffusion, out of `"absorb"`, `"reflect"`, `"jumps"`,
            `"dates"`, `"track"`, `"priors"`, `"random_terminal_reward"`, `"random_start"`, `"perpetual"`, `"hold"`,
            `"history"` and `"pulses"`. A model with any other feature is refused before `run` is called.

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
        """Computes the law of the return from each row of `starts`, at this solver's sizes, which are all filled in.

        Args:
            problem: The model's coefficients, and a way to simulate its paths.
            starts: The flat states, with the shape `(n, d)`.
            key: The JAX key from which to draw any random numbers.

        Returns:
            A batch of laws with the shape `(n,)`, made by `Returns.from_draws` or `Returns.from_quantiles`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method run(self, problem, starts, key).")

    def cost(self, problem: Problem, starts: Starts) -> float:
        """Returns the seconds that `run` takes on two CPU cores, which count against `budget`.

        By default each size is taken to be the length of one of some nested loops.
        """
        turns = math.prod(count_of(self, size.name) or size.first or 1 for size in sizes_of(self).values())
        return _STEP_SECONDS * (1 + problem.dimension) * len(starts) * turns

    def unsupported(self, problem: Problem, starts: Starts) -> str | None:
        """Returns any reason beyond `takes` to refuse the problem, such as `"it needs a horizon"`, or else `None`."""
        return None

    def __repr__(self) -> str:
        arguments = [f"{name}={_argument_text(name, value)}" for name, value in self._arguments().items()]
        return f"{type(self).__name__}({', '.join(arguments)})"

    @classmethod
    def _saved_name(cls) -> str:
        """Returns the class's name in files. A user's has its module in it, since a built-in one may share its name."""
        is_built_in = cls.__module__.startswith("sdeprob.")
        return cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"

    def _describe(self) -> dict[str, Any]:
        """Returns what a file holds of it. Of a user's solver, that is its name, its plain arguments and its `repr`."""
        description = super()._describe()
        # `_saved_name` puts the module into the name of a user's solver, and into no other.
        is_built_in = description["name"] == type(self).__name__
        if is_built_in:
            return description
        plain = {name: value for name, value in description["arguments"].items() if _is_plain(value)}
        has_all_arguments = len(plain) == len(description["arguments"])
        return description | {"arguments": plain, "has_all_arguments": has_all_arguments, "repr": repr(self)}


@dataclasses.dataclass(frozen=True, repr=False)
class SavedSolver(Solver):
    """Stands for a user's solver that a file names, and that cannot be made again. Its arguments are attributes.

    Attributes:
        description: What the file holds of the solver, as JSON text.
    """

    description: str

    def unsupported(self, problem: Problem, starts: Starts) -> str:
        """Returns the reason why it can take no problem at all."""
        return f"a file holds only the name and the plain arguments of {self!r}, so make that solver again"

    def __getattr__(self, name: str) -> Any:
        """Returns the saved argument that has this name."""
        # While an instance is being copied or unpickled it has no `description`, and to ask for that would recurse.
        description = json.loads(vars(self).get("description", "{}"))
        arguments = description.get("arguments", {})
        return arguments[name] if name in arguments else super().__getattribute__(name)

    def __repr__(self) -> str:
        return self._describe()["repr"]

    def _describe(self) -> dict[str, Any]:
        """Returns the description as it was read, so that saving it again loses nothing."""
        return json.loads(self.description)


def restored_solver(description: dict[str, Any] | None) -> Solver | None:
    """Returns the solver that a file describes, or `None` if it describes none.

    A file never makes Python import anything. So a user's solver comes back only if its class is defined already and
    the file has all of its arguments. Otherwise a `SavedSolver` stands for it.
    """
    if not description:
        return None
    # `Solver._describe` adds the `repr` only for a user's solver.
    is_built_in = "repr" not in description
    if is_built_in:
        return restored(description)
    if description["has_all_arguments"] and description["name"] in KINDS:
        with contextlib.suppress(TypeError, ValueError):  # the class may have changed since the file was saved
            return restored(description)
    return SavedSolver(json.dumps(description))


def _argument_text(name: str, value: object) -> str:
    """Returns one of a solver's arguments as its `repr` shows it. Only the text of `form` gets quotes."""
    if isinstance(value, float):
        return f"{value:g}"
    text = repr(value) if name == "form" else str(value)
    return textwrap.shorten(text, _MOST_SHOWN_CHARACTERS)


def _is_plain(value: object) -> bool:
    """Returns whether JSON gives the value back unchanged."""
    return type(value) in (type(None), bool, int, float, str)
