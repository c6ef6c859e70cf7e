"""The source of all randomness. A path's number fixes its draws, so no result depends on how paths are batched."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, UInt32

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.problem import priors
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import sobol, threefry
from sdeprob.simulation.increments import Normals
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import Origin

# What a path draws at its start comes from the highest counters, which no step reaches.
_UNIFORMS_COUNTER = 2**32 - 1
_CROSSING_COUNTER = 2**32 - 2
_KEY_COUNTER = 2**32 - 3
_PARAMETERS_COUNTER = 2**32 - 4  # the counters below this one give the first jumps of the second kind, the third...
_START_STREAM = 2**32 - 1  # of the path's own key, from which an uncertain start is drawn

# These are the dimensions of a Sobol point. The earliest are the most evenly spread, so the first principal direction
# of the Brownian motion comes before the rarer needs. Its other directions follow the early jumps.
_SPARE = 0
_FIRST_DIRECTION = 1
_SURVIVAL = 2
_FIRST_JUMP = 3  # with no jumps, it serves a random payment at the ending
_FIRST_OF_EARLY_JUMPS = 4

_EARLY_JUMPS = 6  # jumps, whose times and sizes Sobol points choose; later ones gain next to nothing
_BELOW_ONE = 1 - 2.0**-24  # the greatest float32 that is less than 1


class Sharing(NamedTuple):
    """Which paths share a draw of the uncertain parameters, and which share their noise.

    Attributes:
        key: The key from which the parameters are drawn.
        paths: So many paths in a row share a draw of the parameters.
        period: The noise repeats after so many paths. If it equals `paths`, each such group has the same noise.
        stride: A factor of the number that fixes a path's noise. A large odd one gives each path noise that is
            unrelated to what it has otherwise.
    """

    key: UInt32[Array, "2"]
    paths: Array | np.uint32
    period: Array | np.uint32
    stride: Array | np.uint32 = np.uint32(1)


class _StartDraws(NamedTuple):
    """The part of an `Origin` that comes from the path's Sobol point, if it has one. The first three are uniform."""

    survival: Float32[Array, ""]
    first_jump: Float32[Array, ""]
    spare: Float32[Array, ""]
    block_sums: Float[Array, "block motion"] | None = None
    early_jumps: UInt32[Array, " word"] | None = None
    ending_bits: UInt32[Array, ""] | None = None


class NoiseSource(NamedTuple):
    """All that determines the random numbers of a path, given its number.

    Attributes:
        key: The two words of the seed.
        bridge: How Sobol points are used. With none, paths are independent.
        sharing: Which paths share their parameters or their noise. With none, each path draws its own.
    """

    key: UInt32[Array, "2"]
    bridge: SobolBridge | None = None
    sharing: Sharing | None = None

    def normals(self, channels: int, number: ArrayLike, counter: ArrayLike) -> Normals:
        """Returns one path's normals for each of the two steps of a pair, with an entry for each channel."""
        key = threefry.scrambled(self.key)
        channel_numbers = np.arange(channels, dtype=np.uint32)
        return threefry.normal_pairs(key, channel_numbers, number, jnp.asarray(counter, jnp.uint32))

    def parameters(self, problem: FullProblem, path: UInt32[Array, ""]) -> dict[str, Array]:
        """Returns one path's draw of the uncertain parameters."""
        if not problem.priors:
            return {}
        if self.sharing is None:
            key = self.key
            group = path
        else:
            key = self.sharing.key
            group = path // self.sharing.paths
        key_data = threefry.hashed(threefry.scrambled(key), group, np.uint32(_PARAMETERS_COUNTER))
        return priors.drawn(problem.priors, jnp.stack(key_data))

    def origin(self, problem: FullProblem, start: Float[Array, " d"], path: UInt32[Array, ""]) -> Origin:
        """Returns all that one path draws at its start. If the problem's start is uncertain, it replaces `start`.

        `path` fixes the parameters. All else follows from `number`, which equals `path` unless `sharing` makes paths
        repeat their noise.
        """
        key = threefry.scrambled(self.key)
        number = path if self.sharing is None else path % self.sharing.period * self.sharing.stride
        survival_bits, jump_bits = threefry.hashed(key, number, np.uint32(_UNIFORMS_COUNTER))
        crossing_bits = threefry.hashed(key, number, np.uint32(_CROSSING_COUNTER))
        key_data = threefry.hashed(key, number, np.uint32(_KEY_COUNTER))

        # Without a bridge, `spare` equals the first jump's uniform, so the two are independent only with Sobol points.
        if self.bridge is None:
            draws = _StartDraws(
                survival=threefry.uniform(survival_bits),
                first_jump=threefry.uniform(jump_bits),
                spare=threefry.uniform(jump_bits),
            )
        else:
            draws = _from_sobol_point(problem, self.bridge, key, number)
        survival = draws.survival.astype(float)
        first_jump = draws.first_jump.astype(float)
        spare = draws.spare.astype(float)
        crossing = (threefry.uniform(crossing_bits[0]).astype(float), threefry.uniform(crossing_bits[1]).astype(float))
        params = self.parameters(problem, path)
        first_jumps = _first_jumps(len(problem.jumps), first_jump, key, number)

        if problem.start is not None:
            start_key = jnp.stack(threefry.hashed(key_data, np.uint32(0), np.uint32(_START_STREAM)))
            draw_start = problem.given(params).start
            assert draw_start is not None
            start = draw_start(Point.with_no_state(problem.t0), start_key)
        from_sobol = (draws.block_sums, draws.early_jumps, draws.ending_bits)
        return Origin(number, start, params, key_data, survival, crossing, first_jumps, spare, *from_sobol)


def _first_jumps(kinds: int, first_uniform: Array, key: threefry.Key, number: Array) -> tuple[Array, ...]:
    """Returns a standard exponential for each kind of jump. That of the first kind comes from the given uniform."""
    if not kinds:
        return ()
    uniforms = [first_uniform]
    for kind in range(1, kinds):
        bits, _ = threefry.hashed(key, number, np.uint32(_PARAMETERS_COUNTER - kind))
        uniforms.append(threefry.uniform(bits).astype(float))
    return tuple(-jnp.log(uniform) for uniform in uniforms)


def _from_sobol_point(problem: FullProblem, bridge: SobolBridge, key: threefry.Key, number: Array) -> _StartDraws:
    """Returns a path's draws from its Sobol point, computing only the coordinates that the problem needs.

    Of the dimensions that are named at the top of this file, it asks for the uniforms, then the early jumps, and then
    the block sums. The slices below follow that order. The table in `sobol.py` must hold the highest of them.

    With absorbers, jumps and three block sums, it asks for `[0, 2, 3]`, then `[4, ..., 14]`, and then `[1, 15, 16]`.
    With no jumps the block sums take `[1, 4, 5]`, since lower dimensions are more evenly spread.
    """
    uniform_dimensions = [_SPARE]
    if problem.absorbers or problem.custom_events:
        uniform_dimensions.append(_SURVIVAL)
    endings = [problem.terminal, *(absorber.payment for absorber in problem.absorbers)]
    draws_its_ending = not problem.jumps and any(ending is not None and ending.is_random for ending in endings)
    if problem.jumps or draws_its_ending:
        uniform_dimensions.append(_FIRST_JUMP)
    # Each early jump takes a dimension for its size, and each but the first takes one for the wait before it.
    jump_count = 2 * _EARLY_JUMPS - 1 if problem.jumps else 0
    first_free = _FIRST_OF_EARLY_JUMPS + jump_count
    jump_dimensions = range(_FIRST_OF_EARLY_JUMPS, first_free)
    sum_count = len(bridge.rotation) * problem.motions
    sum_dimensions = [_FIRST_DIRECTION, *range(first_free, first_free + sum_count - 1)] if sum_count else []

    bits = sobol.coordinates(key, number, bridge.scrambles, [*uniform_dimensions, *jump_dimensions, *sum_dimensions])
    # `uniform` can round to 1, whose normal quantile is infinite.
    uniforms = jnp.minimum(threefry.uniform(bits), _BELOW_ONE)
    by_dimension = {dimension: uniforms[place] for place, dimension in enumerate(uniform_dimensions)}
    first_sum = len(uniform_dimensions) + jump_count
    early_jumps = bits[len(uniform_dimensions) : first_sum] if jump_count else None
    block_sums = bridge.block_sums(uniforms[first_sum:]) if sum_count else None
    spare = by_dimension[_SPARE]  # which also stands in for a uniform that nothing will read
    survival = by_dimension.get(_SURVIVAL, spare)
    ending_bits = bits[len(uniform_dimensions) - 1] if draws_its_ending else None
    return _StartDraws(survival, by_dimension.get(_FIRST_JUMP, spare), spare, block_sums, early_jumps, ending_bits)
