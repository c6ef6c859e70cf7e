"""The source of all randomness. A path's number fixes its draws, so no result depends on how paths are batched."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.problem import priors
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import sobol, threefry
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import Origin
from sdeprob.simulation.stress import Stress

# The dimensions of a Sobol point that give the uniforms of an `Origin`.
_SPARE = 0
_SURVIVAL = 2
_FIRST_JUMP = 3
_EARLY_JUMPS = 6  # whose times and sizes Sobol points choose. Later ones gain next to nothing.


class Sharing(NamedTuple):
    """So many paths in a row share a draw of the parameters, and each such group has the same noise."""

    key: Array
    paths: Array
    period: Array
    stride: Array = np.uint32(1)  # a large odd one gives each path noise that is unrelated to its own


class NoiseSource(NamedTuple):
    key: Array
    bridge: SobolBridge | None = None  # with none, paths are independent
    sharing: Sharing | None = None  # with none, each path draws its own parameters
    stress: Stress | None = None  # for the paths that are numbered from `FIRST_STRESSED`

    def normals(self, channels: int, number: Array, counter: Array) -> tuple[Array, Array]:
        """Returns one path's normals for each of the two steps of a pair, with an entry for each channel."""
        rows = np.arange(channels, dtype=np.uint32)
        return threefry.normal_pairs(threefry.scrambled(self.key), rows, number, jnp.asarray(counter, jnp.uint32))

    def parameters(self, problem: FullProblem, path: Array) -> dict[str, Array]:
        """Returns one path's draw of the uncertain parameters."""
        if not problem.priors:
            return {}
        key, group = (self.key, path) if self.sharing is None else (self.sharing.key, path // self.sharing.paths)
        key_data = threefry.hashed(threefry.scrambled(key), group, np.uint32(2**32 - 4))
        return priors.drawn(problem.priors, jnp.stack(key_data))

    def origin(self, problem: FullProblem, start: Array, path: Array, loops: Loops) -> Origin:
        """Returns all that one path draws at its start. It comes from the highest counters, which no step reaches."""
        key = threefry.scrambled(self.key)
        number = path if self.sharing is None else path % self.sharing.period * self.sharing.stride
        first, second, key_data = (threefry.hashed(key, number, np.uint32(2**32 - offset)) for offset in (1, 2, 3))
        if self.bridge is None:
            uniforms = [threefry.uniform(bits) for bits in (first[0], first[1], first[1])]
            sums = early_jumps = None
        else:
            uniforms, early_jumps, sums = _from_sobol_point(problem, self.bridge, key, number)
        survival, first_jump, spare = (uniform.astype(float) for uniform in uniforms)
        early, late = (threefry.uniform(bits).astype(float) for bits in second)
        params = self.parameters(problem, path)
        others = (threefry.hashed(key, number, np.uint32(2**32 - 4 - kind))[0] for kind in range(1, len(problem.jumps)))
        levels = [first_jump, *(threefry.uniform(bits).astype(float) for bits in others)][: len(problem.jumps)]
        hazards = tuple(-jnp.log(level) for level in levels)
        if problem.start is not None:
            start_key = jnp.stack(threefry.hashed(key_data, np.uint32(0), np.uint32(2**32 - 1)))
            start = problem.given(params).start(Point(problem.t0, None), start_key)  # type: ignore[misc]
        origin = Origin(number, start, params, key_data, survival, (early, late), hazards, spare, sums, early_jumps)
        return origin if self.stress is None else self.stress.applied(origin, path, loops)


def _from_sobol_point(
    problem: FullProblem, bridge: SobolBridge, key: tuple[Array, Array], number: Array
) -> tuple[list[Array], Array | None, Array | None]:
    """Returns three uniforms, the words of the early jumps, and the sums of the bridge's blocks."""
    sum_count = len(bridge.rotation) * problem.motions
    jump_count = (2 * _EARLY_JUMPS - 1) * bool(problem.jumps)
    # The earliest dimensions are the most even, so the path's first direction comes before the rarer needs.
    of_the_sums = [1, *range(4 + jump_count, 3 + jump_count + sum_count)][:sum_count]
    is_used = {_SPARE: True, _SURVIVAL: problem.absorbers or problem.custom_events, _FIRST_JUMP: problem.jumps}
    singles = [dimension for dimension, is_needed in is_used.items() if is_needed]
    key_data = sobol.coordinates(key, number, bridge.scrambles, [*singles, *range(4, 4 + jump_count), *of_the_sums])
    uniforms = jnp.minimum(threefry.uniform(key_data), 1 - 2.0**-24)
    drawn = {dimension: uniforms[place] for place, dimension in enumerate(singles)}
    first_sum = len(singles) + jump_count
    early_jumps = key_data[len(singles) : first_sum] if jump_count else None
    sums = bridge.block_sums(uniforms[first_sum:]) if sum_count else None
    return [drawn.get(dimension, drawn[_SPARE]) for dimension in (_SURVIVAL, _FIRST_JUMP, _SPARE)], early_jumps, sums
