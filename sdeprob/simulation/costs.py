"""What stepping paths costs in each back end, and so which to use, and how many paths XLA steps at a time."""

import functools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime import devices, threads
from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import kept_with_first
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation import threefry
from sdeprob.simulation.backends import log_refusal
from sdeprob.simulation.events import events_of
from sdeprob.simulation.native.kernel import check
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.step import channels

_XLA_LATENCY = 5e-6  # seconds that XLA takes for a step on a CPU, however few the paths
_KERNEL_GAIN = 4.0  # the native kernel's speed over XLA's on the same cores
_FEWEST_BILLED = 32  # paths, since each of two cores steps a whole vector of them
_REFERENCE_SECONDS = 2e-9  # for each path and turn of `_reference`, on two CPU cores
_LAUNCHES = 8  # of programs on an accelerator that a step needs, for each one that `_reference` does
_MOST_WIDENING = 64  # of a chunk on an accelerator, over one on a CPU
_MEMORY_SHARE = 1 / 32  # of an accelerator, for one chunk: several are in flight, and the device is the user's too


class Speed(NamedTuple):
    """That of XLA on the chosen devices."""

    factor: float  # over two CPU cores
    latency: float  # the seconds that a step takes, however few its paths


class Forecast(NamedTuple):
    seconds: float
    prefers_kernel: bool


def core_factor() -> int:
    """Returns the speed of the CPU over that of two cores."""
    return max(threads.THREADS // 2, 1)


def speed() -> Speed:
    """It is counted for a CPU, and measured once for an accelerator. Both are rounded, so that results repeat."""
    if not devices.is_accelerated():
        return Speed(core_factor(), _XLA_LATENCY)
    each = _measured(devices.chosen_devices()[0])
    return each._replace(factor=each.factor * len(devices.chosen_devices()))


def chunk_size(problem: FullProblem, paths: int = 0) -> int:
    """Returns how many of so many paths XLA steps at a time on each device.

    On a CPU a chunk fits a core's cache. An accelerator takes all the paths at once if its memory allows. Each size is
    compiled anew, so there they go up fourfold.
    """
    if not problem.is_random and not devices.is_accelerated():
        return 32
    size = max(2**12 >> max((problem.dimension - 1).bit_length() - 2, 0), 64)
    if not devices.is_accelerated():
        return size
    path_bytes = 8 * (64 + 16 * problem.dimension + sum(one.program.cost for one in problem.coefficients))
    room = min(_MEMORY_SHARE * devices.free_bytes() / path_bytes, _MOST_WIDENING * size)
    while size * len(devices.chosen_devices()) < paths and 4 * size <= room:
        size *= 4
    return size


def forecast(problem: FullProblem, scheme: Scheme, paths: int, steps: float, jumps: float = 0.0) -> Forecast:
    """Returns the nominal time of so many paths and their coarse paths in the quicker back end, and which that is.

    `jumps` is the number of them in each step.
    """
    size = chunk_size(problem, paths) * (len(devices.chosen_devices()) if devices.is_accelerated() else 1)
    on_xla = math.ceil(paths / size) * steps * chunk_step_seconds(problem, scheme, size, jumps)
    if not _suits_the_kernel(problem):
        return Forecast(on_xla, False)
    natively = max(paths, _FEWEST_BILLED * core_factor()) * steps * _kernel_step_seconds(problem, scheme, jumps)
    return Forecast(min(natively, on_xla), natively <= on_xla)


def step_seconds(problem: FullProblem, scheme: Scheme, jumps: float = 0.0) -> float:
    """Returns the nominal time of one step of one path and its coarse path, in a run of very many."""
    on_xla = xla_step_seconds(problem, scheme, jumps)
    return min(_kernel_step_seconds(problem, scheme, jumps), on_xla) if _suits_the_kernel(problem) else on_xla


def xla_step_seconds(problem: FullProblem, scheme: Scheme, jumps: float = 0.0) -> float:
    """Returns the same for XLA, which takes all paths that are within a larger compiled program."""
    return _step_work(problem, scheme, jumps) / speed().factor


def chunk_step_seconds(problem: FullProblem, scheme: Scheme, size: int, jumps: float) -> float:
    """Returns the nominal time that XLA takes for one step of a chunk of this size."""
    return max(size * xla_step_seconds(problem, scheme, jumps), speed().latency)


def _kernel_step_seconds(problem: FullProblem, scheme: Scheme, jumps: float) -> float:
    return _step_work(problem, scheme, jumps) / _KERNEL_GAIN / core_factor()


@kept_with_first
def _suits_the_kernel(problem: FullProblem) -> bool:
    """Tells from the coefficients alone, so that nothing has to be traced. The kernel may still refuse the whole."""
    try:
        for coefficient in problem.coefficients:
            check(coefficient.program.jaxpr, len(coefficient.constants))
    except Unsupported as reason:
        log_refusal(reason)
        return False
    return True


def _step_work(problem: FullProblem, scheme: Scheme, jumps: float) -> float:
    """Returns the seconds of a step in XLA on two CPU cores."""
    plain, interrupting = _diffusion_work(problem, scheme)
    return (1.5 * plain + 6e-9 * interrupting) * (1 + 3 * jumps) if interrupting else plain


@kept_with_first
def _diffusion_work(problem: FullProblem, scheme: Scheme) -> tuple[float, int]:
    """Returns those of the diffusion alone, and how many kinds of event interrupt it."""
    drawn = channels(problem, scheme, events_of(problem))
    operations = 2 * problem.declared_drift.program.cost + problem.reward.program.cost + 6 * problem.dimension
    if problem.noise is not None and not problem.noise.amplitude.is_constant:
        evaluations = 3 if problem.noise.is_componentwise else 2 + 2 * drawn.motions
        operations += evaluations * (problem.noise.amplitude.program.cost + 4 * problem.dimension)
    if (noise := problem.noise) is not None:  # a matrix product is several times as quick for each operation
        entries = (0 if noise.correlated is None else math.prod(noise.correlated.shape)) + (
            0 if noise.is_diagonal else math.prod(noise.amplitude.shape)
        )
        operations += entries // 4 * (1 if noise.amplitude.is_constant or noise.is_componentwise else 3 * noise.count)
    boundaries = len(problem.absorbers) + len(problem.reflectors) + len(problem.tracks)
    seconds = 1e-9 * (2 * drawn.total + 0.2 * operations + boundaries * (8 + problem.dimension))
    return seconds, len(problem.jumps) + sum(event.original.interrupts for event in problem.custom_events)


@functools.cache
def _measured(device: Any, turns: int = 32, paths: int = 2**20) -> Speed:
    def seconds(paths: int) -> float:
        arguments = jax.device_put((np.zeros(paths), turns), device)
        ends = []
        for _ in range(4):  # the first compiles
            jax.block_until_ready(_reference(*arguments))
            ends.append(time.perf_counter())
        return float(np.diff(ends).min()) / turns

    with jax.core.eval_context(), jax.enable_x64(True):
        factor = _REFERENCE_SECONDS * paths / seconds(paths)
        latency = _LAUNCHES * seconds(64)
    return Speed(max(_power_of_two(factor), 1), 2 * _power_of_two(latency))


@jax.jit
def _reference(x: Array, turns: Array) -> Array:
    def step(turn: Array, x: Array) -> Array:
        zero = jnp.uint32(0)
        paths = jnp.arange(len(x), dtype=np.uint32)
        return x * jnp.exp(-x * x) + threefry.normal_pairs((zero, zero), zero, paths, turn.astype(np.uint32))[0]

    return jax.lax.fori_loop(0, turns, step, x)


def _power_of_two(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
