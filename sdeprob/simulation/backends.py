"""The choice between the two back ends, which give the same paths but for rounding.

The native kernel runs on the CPU, and takes whatever it can there. XLA takes the rest, and the work that is forecast to
be quicker on an accelerator.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_staging, is_traced
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.native_backend import run_natively
from sdeprob.simulation.xla_backend import run_on_xla

_logger = logging.getLogger("sdeprob")

_STATE_SECONDS = 2e-8  # nominal, to read some coefficients at one state
_STATES_AT_ONCE = 1024  # in XLA; a fixed number, so that other numbers of states compile nothing


def map_paths(
    job: PathMap,
    report: Callable[[int], object] = bool,
    *,
    prefers_kernel: bool = True,
    on_xla: Callable[[], Any] | None = None,
) -> Any:
    """Returns the job's results, from the native kernel if that is preferred and takes the job, and otherwise from XLA.

    Args:
        report: Is called with the number of further paths, as they are done. By default it does nothing.
        on_xla: Runs the job through XLA. By default XLA takes all the paths in one chunk.
    """
    with jax.enable_x64(job.problem.is_float64):
        if prefers_kernel:
            try:
                return run_natively(job, report)
            except Unsupported as reason:
                log_refusal(reason)
        return on_xla() if on_xla else run_on_xla(job, report, job.paths)


def at_each_state(function: Any, problem: FullProblem, *per_state: Array) -> Any:
    """Returns `function(problem, *rows)` for each row of the arrays, with the rows on a first axis of each result.

    An array with fewer rows than the longest has each row repeated, to serve an equal run of them. Compiled code is
    kept for the function, so equal functions must compare equal.
    """
    count = max(map(len, per_state))
    if is_staging() or is_traced(problem, per_state):
        rows = [jnp.repeat(array, count // len(array), 0) for array in per_state]
        return jax.vmap(partial(function, problem))(*rows)
    columns = tuple(np.ascontiguousarray(np.moveaxis(np.asarray(array), 0, -1)) for array in per_state)
    job = PathMap(_OfOneState(function), problem, (), columns, count, count * _STATE_SECONDS)
    results = map_paths(job, on_xla=lambda: run_on_xla(job, bool, _STATES_AT_ONCE))
    return jax.tree.map(lambda array: np.ascontiguousarray(np.moveaxis(array, -1, 0)), results)


class _OfOneState(NamedTuple):
    """This `PathFunction` takes no step."""

    function: Callable[..., Any]

    def __call__(self, problem: FullProblem, shared: Any, per_path: Any, index: Array, loops: Loops) -> Any:
        return self.function(problem, *per_path)


def log_refusal(reason: Unsupported) -> None:
    _logger.info("XLA takes these paths, since the native kernel does not take %s.", reason)
