"""The source of all randomness. A path's number fixes its draws, so no result depends on how paths are batched."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.problem import priors
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import sobol, threefry
from sdeprob.simulation.sobol_bridge import SobolBridge
from sdeprob.simulation.state import Origin
from sdeprob.simulation.stress import Stress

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

    def normals(self, channels: int, numbers: Array, pair: Array) -> Array:
        """`[channel, path]`: those of a pair of steps, as the parts of a complex number."""
        rows = np.arange(channels, dtype=np.uint32)[:, None]
        return threefry.normal_pairs(threefry.scrambled(self.key), rows, numbers, jnp.asarray(pair, jnp.uint32))

    def parameters(self, problem: FullProblem, paths: Array) -> dict[str, Array]:
        """Each path's draw of the uncertain ones."""
        if not problem.priors:
            return {}
        key, groups = (self.key, paths) if self.sharing is None else (self.sharing.key, paths // self.sharing.paths)
        words = jnp.stack(threefry.hashed(threefry.scrambled(key), groups, np.uint32(2**32 - 4)))
        return jax.vmap(partial(priors.drawn, problem.priors), -1, -1)(words)

    def origins(self, problem: FullProblem, starts: Array, paths: Array) -> Origin:
        """Drawn from the highest counters, which no step reaches."""
        key, motions = threefry.scrambled(self.key), problem.motions
        numbers = paths if self.sharing is None else paths % self.sharing.period * self.sharing.stride
        first, second, words = (threefry.hashed(key, numbers, np.uint32(2**32 - offset)) for offset in (1, 2, 3))
        uniforms, sums, early_jumps = [threefry.uniform(bits) for bits in (first[0], first[1], first[1])], None, None
        if self.bridge is not None:
            draw = partial(sobol.uniforms, key, numbers, self.bridge.scrambles)
            # The earliest dimensions are the most even, so the path's first direction comes before the rarer needs.
            uniforms = [draw([dimension])[0] for dimension in (2, 3, 0)]
            later = 4 + (2 * _EARLY_JUMPS - 1) * bool(problem.jumps)
            if problem.jumps:
                early_jumps = sobol.words(key, numbers, self.bridge.scrambles, range(4, later))
            if count := len(self.bridge.rotation) * motions:
                sums = self.bridge.block_sums(draw([1, *range(later, later + count - 1)]))
        survival, first_jump, spare = (uniform.astype(float) for uniform in uniforms)
        early, late = (threefry.uniform(bits).astype(float) for bits in second)
        params = self.parameters(problem, paths)
        others = (
            threefry.hashed(key, numbers, np.uint32(2**32 - 4 - kind))[0] for kind in range(1, len(problem.jumps))
        )
        levels = [first_jump, *(threefry.uniform(bits).astype(float) for bits in others)][: len(problem.jumps)]
        hazards = tuple(-jnp.log(level) for level in levels)
        if problem.start is not None:
            keys = jnp.stack(threefry.hashed(words, np.uint32(0), np.uint32(2**32 - 1)))
            starts = jax.vmap(partial(_drawn_start, problem), -1, -1)(params, keys)
        origin = Origin(numbers, starts, params, words, survival, (early, late), hazards, spare, sums, early_jumps)
        return origin if self.stress is None else self.stress.applied(origin, paths)


def _drawn_start(problem: FullProblem, params: dict[str, Array], words: Array) -> Array:
    return problem.given(params).start(Point(problem.t0, None), words)  # type: ignore[misc]
