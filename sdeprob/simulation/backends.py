"""The choice between the two back ends, which give the same paths but for rounding.

The native kernel runs on the CPU, and takes whatever it can there. XLA takes the rest, and the work that is forecast to
be quicker on an accelerator.
"""

import logging
from collections.abc import Callable
from typing import Any

import jax

from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.native_backend import run_natively
from sdeprob.simulation.xla_backend import run_on_xla

_logger = logging.getLogger("sdeprob")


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


def log_refusal(reason: Unsupported) -> None:
    _logger.info("XLA takes these paths, since the native kernel does not take %s.", reason)
