"""What stepping paths costs on the devices at hand, and so how many to step at a time."""

import functools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob import devices, threads
from sdeprob.arrays import Array
from sdeprob.caching import kept_with_first
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation import threefry
from sdeprob.simulation.events import events_of
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.step import channels

_LATENCY = 5e-6  # of a step on a CPU
_REFERENCE_SECONDS = 2e-9  # for each path and turn of `_reference`, on two CPU cores
_KERNELS = 8  # that a step launches, for each one of `_reference`
_MOST_WIDENING, _MEMORY_SHARE = 64, 1 / 32  # several chunks are in flight, and the device is the user's too


class Speed(NamedTuple):
    factor: float  # over two CPU cores
    latency: float  # the seconds that a step takes, however few its paths


def speed() -> Speed:
    """Counted for a CPU, and measured once for an accelerator. Both are rounded, so that results repeat."""
    if not devices.is_accelerated():
        return Speed(max(threads.THREADS // 2, 1), _LATENCY)
    each = _measured(devices.chosen_devices()[0])
    return each._replace(factor=each.factor * len(devices.chosen_devices()))


def chunk_size(problem: FullProblem, paths: int = 0) -> int:
    """How many of so many paths to step at a time. It gives one of two sizes, since each is compiled anew.

    The narrow one fits a core's cache. An accelerator takes a wide one, if the paths fill half of it.
    """
    if not problem.is_random:
        return 32
    narrow = max(2**12 >> max((problem.dimension - 1).bit_length() - 2, 0), 64)
    if paths <= narrow or not devices.is_accelerated():
        return narrow
    path_bytes = 8 * (64 + 16 * problem.dimension + sum(one.program.cost for one in problem.coefficients))
    room = _MEMORY_SHARE * devices.free_bytes() / path_bytes / narrow
    wide = narrow * int(_power_of_two(max(min(speed().factor, room, _MOST_WIDENING), 1)))
    return wide if 2 * paths >= wide * len(devices.chosen_devices()) else narrow


def step_seconds(problem: FullProblem, scheme: Scheme, jumps: float = 0.0) -> float:
    """The nominal time of one step of one path and its coarse path, with so many jumps in it."""
    plain, interrupting = _step_work(problem, scheme)
    return ((1.5 * plain + 6e-9 * interrupting) * (1 + 3 * jumps) if interrupting else plain) / speed().factor


def stepping_seconds(problem: FullProblem, scheme: Scheme, paths: int, steps: float, jumps: float = 0.0) -> float:
    """For so many paths, in whole chunks. `jumps` is for each step."""
    size = chunk_size(problem, paths)
    return math.ceil(paths / size) * steps * max(size * step_seconds(problem, scheme, jumps), speed().latency)


@kept_with_first
def _step_work(problem: FullProblem, scheme: Scheme) -> tuple[float, int]:
    """The seconds of the diffusion on two CPU cores, and how many kinds of event interrupt it."""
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
        arguments, ends = jax.device_put((np.zeros(paths), turns), device), []
        for _ in range(4):  # the first compiles
            jax.block_until_ready(_reference(*arguments))
            ends.append(time.perf_counter())
        return float(np.diff(ends).min()) / turns

    with jax.core.eval_context(), jax.enable_x64(True):
        factor, latency = _REFERENCE_SECONDS * paths / seconds(paths), _KERNELS * seconds(64)
    return Speed(max(_power_of_two(factor), 1), 2 * _power_of_two(latency))


@jax.jit
def _reference(x: Array, turns: Array) -> Array:
    def step(turn: Array, x: Array) -> Array:
        zero, paths = jnp.uint32(0), jnp.arange(len(x), dtype=np.uint32)
        return x * jnp.exp(-x * x) + threefry.normal_pairs((zero, zero), zero, paths, turn.astype(np.uint32)).real

    return jax.lax.fori_loop(0, turns, step, x)


def _power_of_two(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
