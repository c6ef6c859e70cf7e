"""Running a function of one path as a native kernel, on all the cores."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from sdeprob._runtime.caching import Keyed, kept_with_first
from sdeprob._runtime.clock import not_counted
from sdeprob._runtime.threads import THREADS, work_together
from sdeprob._tracing.jaxprs import traced_for_one_path
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathFunction, PathMap
from sdeprob.simulation.native.kernel import Call, Kernel
from sdeprob.simulation.native.program import Unsupported

_MOST_KERNELS = 64  # that are kept, at a few megabytes each
_WORTH_A_THREAD = 1e-4  # nominal seconds, of which waking a thread takes about half
_BRIEF = 0.02  # nominal seconds, for which the calling thread may work and so not hear Ctrl-C


class _KernelWithStructure(NamedTuple):
    """A kernel, and how its list of results maps back to the pytree that the function returns."""

    kernel: Kernel
    places: Any  # the function's results, with each array replaced by its place among the kernel's


class _Form:
    """The structure of a problem, and the shapes and types of its arrays. Equal problems share one object.

    It is compared by its identity, which is far quicker than comparing its key.
    """

    def __init__(self, key: Hashable):
        self.key = key


def run_natively(job: PathMap, report: Callable[[int], object]) -> Any:
    """Returns the job's results, and tells `report` of further paths. It raises `Unsupported` before any work."""
    problem_leaves, form = _flattened(job.problem)
    shared, shared_structure = jax.tree.flatten(job.shared)
    per_path, per_path_structure = jax.tree.flatten(job.per_path)
    shared_shapes = tuple(map(_shape_and_type, shared))
    path_shapes = tuple((leaf.shape[:-1], leaf.dtype) for leaf in per_path)
    settings = (jax.config.jax_enable_x64, jax.config.jax_threefry_partitionable)  # type: ignore[attr-defined]
    # The key holds all that the trace depends on. It has no values of arrays and no number of paths, so changing those
    # compiles nothing.
    key = (job.function, form, shared_structure, per_path_structure, shared_shapes, path_shapes, settings)
    compiled = _compiled(Keyed(cast(Hashable, key), ([job],)))
    if isinstance(compiled, str):
        raise Unsupported(compiled)

    # `pick` is given the places of the results instead of arrays, and so tells which of them the kernel must store.
    wanted, structure = jax.tree.flatten(job.pick(compiled.places))
    call = Call(compiled.kernel, [*problem_leaves, *shared], per_path, job.paths, wanted)
    reported = 0

    def report_progress() -> None:
        nonlocal reported
        earlier = reported
        reported = call.begun
        report(reported - earlier)

    vectors = -(-job.paths // compiled.kernel.lanes)
    threads = min(THREADS, vectors) if job.seconds > _WORTH_A_THREAD else 1
    try:
        work_together(call.work, threads, report_progress, is_brief=job.seconds < _BRIEF)
    finally:
        # After Ctrl-C or an error this stops the threads that are still in the kernel. Otherwise they are done.
        call.abandon()
    report_progress()
    return jax.tree.unflatten(structure, [call.results[place] for place in wanted])


@functools.lru_cache(_MOST_KERNELS)
def _compiled(request: Keyed) -> _KernelWithStructure | str:
    """Returns the kernel for a job, or the reason why there is none. The request holds the job in a list.

    A refusal is returned and not raised, since `lru_cache` keeps no exception, and each call would trace the job again.
    """
    job = request.arguments[0].pop()  # the cache keeps the request, and must not keep the job's arrays
    with not_counted():
        try:
            return _compile(job.function, job.problem, job.shared, job.per_path)
        except Unsupported as error:
            return str(error)


def _compile(function: PathFunction, problem: FullProblem, shared: Any, per_path: Any) -> _KernelWithStructure:
    """Traces the function for one path, and compiles that to a kernel."""
    one_path = jax.tree.map(lambda leaf: leaf[..., 0], per_path)
    closed, shapes = traced_for_one_path(
        functools.partial(function, loops=Loops(is_native=True)), problem, shared, one_path, np.uint32(0)
    )
    kernel = Kernel(closed, len(jax.tree.leaves((problem, shared))))
    return _KernelWithStructure(kernel, jax.tree.unflatten(jax.tree.structure(shapes), range(len(kernel.results))))


@kept_with_first
def _flattened(problem: FullProblem) -> tuple[list[Any], _Form]:
    """Returns the problem's arrays and its form, which are kept on it, since flattening is slow beside a short call."""
    leaves, structure = jax.tree.flatten(problem)
    return leaves, _shared_form((structure, *map(_shape_and_type, leaves)))


_shared_form = functools.lru_cache(4 * _MOST_KERNELS)(_Form)


def _shape_and_type(leaf: Any) -> object:
    """Returns what a kernel depends on in an input, which for a Python number is its type alone."""
    return (leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf)
