"""What a back end is asked to do: apply one function to each of many paths."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jaxtyping import UInt32

from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.loops import Loops


class PathFunction(Protocol):
    """A JAX function of one path. Compiled code is kept for it, so equal functions must compare equal."""

    def __call__(
        self, problem: FullProblem, shared: Any, per_path: Any, index: UInt32[jax.Array, ""], /, loops: Loops
    ) -> Any: ...


class PathMap(NamedTuple):
    """A job for a back end: the function, applied to the paths whose indices run from 0 to before `paths`.

    Its results have the paths on a last axis.

    Attributes:
        shared: A pytree of the arrays that all paths have in common.
        per_path: A pytree of arrays that have a last axis over the paths. The length of that axis may be any divisor
            of `paths`, and each entry then serves several paths in a row.
        seconds: The nominal time of the work, which tells whether it is worth sharing among threads.
        pick: Chooses some of the arrays from the function's results, and must not compute with them. The others are
            never stored or transferred, and a new choice compiles nothing. The native back end calls `pick` before the
            run, with an integer in place of each array.
    """

    function: PathFunction
    problem: FullProblem
    shared: Any
    per_path: Any
    paths: int
    seconds: float = 0.0
    pick: Callable[[Any], Any] = lambda results: results
