"""What stepping paths costs in each back end, and so which to use, and how many paths XLA steps at a time.

Times here are *nominal*: they are counted from the sizes of the work and not read from a clock, so that results repeat.
The cost of a step includes its share of the coarse path.

They are rough estimates, which serve only to choose back ends, solvers and sizes.
"""

import functools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime import devices, threads
from sdeprob._runtime.arrays import Tree
from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.hosts import as_on_the_first_host
from sdeprob.problem.parts import Level, Noise
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation import threefry
from sdeprob.simulation.backends import log_refusal
from sdeprob.simulation.events import events_of
from sdeprob.simulation.native.kernel import check
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.step import channels

# These give the time of one step of one path, in XLA on two CPU cores.
_NORMAL_NANOSECONDS = 2  # for each normal that is drawn
_OPERATION_NANOSECONDS = 0.2  # for each arithmetic operation
_BOUNDARY_NANOSECONDS = 8  # for each boundary or running extreme, which also takes 1 for each component of the state
_REGION_EVALUATIONS = 2  # of a region's function that cost as much as a step's test of it, as timed on stopping rules
_STEP_OPERATIONS = 6  # of the scheme itself, for each component
_EVALUATION_OPERATIONS = 4  # of the scheme, for each component and each evaluation of the diffusion
_PRODUCT_GAIN = 4  # the speed of an operation within a matrix product, over that of any other
_OWN_CLOCK_FACTOR = 1.5  # by which a step is slower if events can interrupt it
_INTERRUPTION_SECONDS = 6e-9  # for each kind of event that can interrupt it
_JUMP_STEPS = 3  # steps that take as long as one jump

# These compare the back ends.
XLA_LATENCY = 5e-6  # seconds that XLA takes for a step on a CPU, however few the paths
_KERNEL_GAIN = 4.0  # the native kernel's speed over XLA's on the same cores
_FEWEST_BILLED = 32  # paths, since each of two cores steps a whole vector of them

# These measure an accelerator, by the time that it takes over `_reference_loop`.
_REFERENCE_SECONDS = 2e-9  # for each path and turn of that loop, on two CPU cores
_REFERENCE_TURNS = 32
_MANY_PATHS = 2**20  # whose time shows the throughput
_FEW_PATHS = 64  # whose time is nothing but latency
_TIMED_RUNS = 3  # of which the quickest counts
_LAUNCHES = 8  # of programs on an accelerator that a step needs, for each one that a turn of the loop does

# These size XLA's chunks.
_CPU_CHUNK = 2**12  # paths of up to 4 components, which fit a core's cache
_SMALLEST_CHUNK = 64  # paths, however many components they have
_DETERMINISTIC_CHUNK = 32  # paths on a CPU, for a problem in which all the paths from one start are the same
_WIDENING = 4  # the factor between two sizes of chunk on an accelerator, each of which is compiled anew
_MOST_WIDENING = 64  # of a chunk on an accelerator, over one on a CPU
_MEMORY_SHARE = 1 / 32  # of an accelerator, for one chunk: several are in flight, and the device is the user's too
_BYTES_OF_A_SMALL_DEVICE = 2**33
_PATH_NUMBERS = 64  # that a path holds in an accelerator's memory, beside those of its components and coefficients
_COMPONENT_NUMBERS = 16  # that it holds for each component


class Speed(NamedTuple):
    """The speed of XLA on the chosen devices."""

    factor: float  # their throughput over that of two CPU cores
    latency: float  # the seconds that a step takes, however few its paths


class Forecast(NamedTuple):
    """The nominal time of a run in the quicker back end, and whether that is the native kernel."""

    seconds: float
    prefers_kernel: bool


def core_factor() -> int:
    """Returns the speed of the CPU over that of two cores."""
    return max(_of_the_first_host(threads.THREADS) // 2, 1)


@functools.cache
def _of_the_first_host(value: Tree) -> Tree:
    """Returns the first host's value for this host's. The hosts exchange it once, and not at every forecast."""
    return as_on_the_first_host(value)


def speed() -> Speed:
    """Returns XLA's speed: counted for a CPU, and measured once for an accelerator. Both are rounded, and so repeat."""
    if not devices.is_accelerated():
        return Speed(core_factor(), XLA_LATENCY)
    chosen = devices.chosen_devices()
    one_device = _measured_speed(chosen[0])
    return _of_the_first_host(one_device._replace(factor=one_device.factor * len(chosen)))


def chunk_size(problem: FullProblem, paths: int = 0) -> int:
    """Returns how many of so many paths XLA steps at a time on each device.

    On a CPU a chunk fits a core's cache, whatever `paths` is. On accelerators that size is multiplied by `_WIDENING`
    until the devices hold all the paths at once, as far as their memory and `_MOST_WIDENING` allow. Only these few
    sizes occur, since each is compiled anew. The size may exceed `paths`, and the chunk is then padded.
    """
    if not problem.is_random and not devices.is_accelerated():
        return _DETERMINISTIC_CHUNK
    # The chunk halves whenever the dimension doubles: 4,096 paths for up to 4 components, 2,048 for up to 8, and so on.
    doublings_past_four = max((problem.dimension - 1).bit_length() - 2, 0)  # of the number of components
    size = max(_CPU_CHUNK >> doublings_past_four, _SMALLEST_CHUNK)
    if not devices.is_accelerated():
        return size
    intermediate_numbers = sum(coefficient.program.cost for coefficient in problem.coefficients)
    path_bytes = 8 * (_PATH_NUMBERS + _COMPONENT_NUMBERS * problem.dimension + intermediate_numbers)
    # Free memory differs between hosts, whose forecasts must agree. Several hosts therefore assume a small device.
    free_bytes = devices.free_bytes() if jax.process_count() == 1 else _BYTES_OF_A_SMALL_DEVICE
    largest = min(_MEMORY_SHARE * free_bytes / path_bytes, _MOST_WIDENING * size)
    while size * len(devices.chosen_devices()) < paths and _WIDENING * size <= largest:
        size *= _WIDENING
    return size


def forecast(problem: FullProblem, scheme: Scheme, paths: int, steps: float, jumps: float = 0.0) -> Forecast:
    """Returns the nominal time of so many paths and their coarse paths in the quicker back end, and which that is.

    `jumps` is the mean number of jumps in each step.
    """
    size = chunk_size(problem, paths)
    if devices.is_accelerated():
        size *= len(devices.chosen_devices())
    # XLA pads the last chunk, and so pays for whole chunks.
    on_xla = math.ceil(paths / size) * steps * chunk_step_seconds(problem, scheme, size, jumps)
    if not _suits_the_kernel(problem):
        return Forecast(on_xla, prefers_kernel=False)
    billed_paths = max(paths, _FEWEST_BILLED * core_factor())
    natively = billed_paths * steps * _kernel_step_seconds(problem, scheme, jumps)
    return Forecast(min(natively, on_xla), prefers_kernel=natively <= on_xla)


def step_seconds(problem: FullProblem, scheme: Scheme, jumps: float = 0.0) -> float:
    """Returns the nominal time of one step of one path in the quicker back end, in a run of very many paths."""
    on_xla = xla_step_seconds(problem, scheme, jumps)
    if not _suits_the_kernel(problem):
        return on_xla
    return min(_kernel_step_seconds(problem, scheme, jumps), on_xla)


def xla_step_seconds(problem: FullProblem, scheme: Scheme, jumps: float = 0.0) -> float:
    """Returns the nominal time of one step of one path in XLA, in a run of very many paths.

    Paths within a larger compiled program, such as a network's training, cost this, since the kernel cannot take them.
    """
    return _two_core_seconds(problem, scheme, jumps) / speed().factor


def chunk_step_seconds(problem: FullProblem, scheme: Scheme, size: int, jumps: float) -> float:
    """Returns the nominal time that XLA takes for one step of a chunk of this size."""
    return max(size * xla_step_seconds(problem, scheme, jumps), speed().latency)


def _kernel_step_seconds(problem: FullProblem, scheme: Scheme, jumps: float) -> float:
    """Returns the nominal time of one step of one path in the native kernel."""
    return _two_core_seconds(problem, scheme, jumps) / _KERNEL_GAIN / core_factor()


@kept_with_first
def _suits_the_kernel(problem: FullProblem) -> bool:
    """Whether the native kernel takes each coefficient. That needs no tracing, but it may still refuse the whole.

    It serves only the forecast. If the kernel does refuse, `map_paths` falls back on XLA.
    """
    try:
        with jax.enable_x64(problem.is_float64):  # since reading some primitives traces their definitions
            for coefficient in problem.coefficients:
                check(coefficient.program.jaxpr, len(coefficient.constants))
    except Unsupported as reason:
        log_refusal(reason)
        return False
    return True


def _two_core_seconds(problem: FullProblem, scheme: Scheme, jumps: float) -> float:
    """Returns the time of one step of one path in XLA on two CPU cores, with so many jumps in it on average."""
    seconds = _uninterrupted_seconds(problem, scheme)
    interrupting_kinds = len(problem.jumps) + sum(event.original.interrupts for event in problem.custom_events)
    if not interrupting_kinds:
        return seconds
    without_jumps = _OWN_CLOCK_FACTOR * seconds + _INTERRUPTION_SECONDS * interrupting_kinds
    return without_jumps * (1 + _JUMP_STEPS * jumps)


@kept_with_first
def _uninterrupted_seconds(problem: FullProblem, scheme: Scheme) -> float:
    """Returns the time of one step of one path in XLA on two CPU cores, if nothing can interrupt it.

    It counts the normals, the drift, the diffusion, the reward and a flat amount for each boundary or running extreme.
    It also counts the function of each region that is watched all the time, such as that of a stopping rule. The
    discount rate, dated events and the other boundaries' own functions are not counted.
    """
    normals = channels(problem, scheme, events_of(problem)).total
    # A step evaluates the drift twice, and the reward once.
    operations = 2 * problem.declared_drift.program.cost + problem.reward.program.cost
    operations += _STEP_OPERATIONS * problem.dimension
    if problem.noise is not None:
        operations += _noise_operations(problem.noise, problem.dimension)
    regions = [barrier.excess for barrier in problem.barriers if not isinstance(barrier.excess, Level)]
    operations += _REGION_EVALUATIONS * sum(region.program.cost for region in regions)
    boundaries = len(problem.absorbers) + len(problem.reflectors) + len(problem.tracks)
    nanoseconds = (
        _NORMAL_NANOSECONDS * normals
        + _OPERATION_NANOSECONDS * operations
        + boundaries * (_BOUNDARY_NANOSECONDS + problem.dimension)
    )
    return 1e-9 * nanoseconds


def _noise_operations(noise: Noise, dimension: int) -> int:
    """Returns the operations in a step of Platen's scheme that evaluate the diffusion, or multiply by its matrices.

    A componentwise diffusion is evaluated at the step's start and on either side of the drifted state. A general one is
    evaluated at the start, at the drifted state, and on either side of that for each motion. These counts follow
    `_correction` in `scheme.py`, and stand in for those of any other scheme. They are rough: a diffusion that reads
    only the time is counted like one that reads the state, though the scheme evaluates it only twice.

    A *product* is one call of `Noise.apply`, which multiplies by the mixing matrix and by a matrix amplitude.
    """
    if noise.amplitude.is_constant:
        evaluations = 0
        products = 1
    elif noise.is_componentwise:
        evaluations = 3
        products = 1
    else:
        evaluations = 2 + 2 * noise.count
        products = 3 * noise.count
    matrix_entries = 0
    if noise.correlated is not None:
        matrix_entries += math.prod(noise.correlated.shape)
    if not noise.is_diagonal:
        matrix_entries += math.prod(noise.amplitude.shape)
    evaluation_operations = noise.amplitude.program.cost + _EVALUATION_OPERATIONS * dimension
    return evaluations * evaluation_operations + products * (matrix_entries // _PRODUCT_GAIN)


@functools.cache
def _measured_speed(device: jax.Device) -> Speed:
    """Times an accelerator. Its throughput is rounded down to a power of two, and its latency is rounded up to one.

    The speed sets how many paths a budget buys. The rounding keeps the noise of a timing from changing that, and so the
    results, from one process to the next.
    """
    # The caller may be under `jit`, and the loop must really run.
    with jax.core.eval_context(), jax.enable_x64(True):
        factor = _REFERENCE_SECONDS * _MANY_PATHS / _seconds_per_turn(device, _MANY_PATHS)
        latency = _LAUNCHES * _seconds_per_turn(device, _FEW_PATHS)
    return Speed(max(_power_of_two_below(factor), 1), 2 * _power_of_two_below(latency))


def _seconds_per_turn(device: jax.Device, paths: int) -> float:
    """Returns the real time that the device takes for one turn of `_reference_loop`, with so many paths."""
    arguments = jax.device_put((np.zeros(paths), _REFERENCE_TURNS), device)
    finish_times = []
    for _ in range(1 + _TIMED_RUNS):  # the first run compiles, and only starts the clock
        jax.block_until_ready(_reference_loop(*arguments))
        finish_times.append(time.perf_counter())
    return float(np.diff(finish_times).min()) / _REFERENCE_TURNS


@jax.jit
def _reference_loop(x: jax.Array, turns: jax.Array) -> jax.Array:
    """Does the work of a simple simulation: each turn has an exponential and a normal for each path."""

    def step(turn: jax.Array, x: jax.Array) -> jax.Array:
        zero = jnp.uint32(0)
        paths = jnp.arange(len(x), dtype=np.uint32)
        drifted = x * jnp.exp(-x * x)
        normals, _ = threefry.normal_pairs((zero, zero), zero, paths, turn.astype(np.uint32))
        return drifted + normals

    return jax.lax.fori_loop(0, turns, step, x)


def _power_of_two_below(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
