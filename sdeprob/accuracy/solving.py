"""Running a solver that computes on the host from under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.devices import call_on_the_host
from sdeprob._tracing.jaxprs import without_gradient
from sdeprob.accuracy.solution import ALL_SOURCES, Solution, Task
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, padded

_CELLS = 512


def on_the_host(name: str, run: Callable[[Task], Solution], task: Task) -> Solution:
    dtype = jnp.result_type(float)
    count = len(task.starts)
    inputs = (task.problem, task.starts, task.key)

    def solve(problem: Any, starts: Any, key: Any) -> Any:
        problem, starts = jax.tree.map(_widened, (problem, starts))
        with jax.enable_x64(True):
            solution = run(task._replace(problem=problem, starts=starts, key=np.asarray(key), is_traced=False))
        law = padded(rebinned(solution.law, _CELLS), _CELLS)
        return jax.tree.map(lambda array: np.asarray(array, dtype), (law, solution.error))

    refusal = SolverError(f"{name} has no gradient: differentiate sp.MonteCarlo, with its sizes fixed.")
    cells = QuantileFunction(*(jax.ShapeDtypeStruct((count, _CELLS + extra), dtype) for extra in (1, 0, 0)))
    shapes = (cells, jax.ShapeDtypeStruct((count,), dtype))
    law, error = call_on_the_host(solve, shapes, *without_gradient(inputs, refusal))
    return Solution(law, {ALL_SOURCES: error})


def _widened(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(float) if array.dtype.kind == "f" else array
