"""The compiled loop: a chunk of paths, each shadowed by a twin that takes double steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.paths import sobol, threefry
from sdeprob.paths.barriers import Luck
from sdeprob.paths.batching import over_paths
from sdeprob.paths.clocks import Clock, GradedClock
from sdeprob.paths.guide import RESERVED, Guide, block_count, block_sums, steered
from sdeprob.paths.jumps import advance_with_jumps, first_wait
from sdeprob.paths.scheme import Platen, Scheme
from sdeprob.paths.shocks import Channels, merged
from sdeprob.paths.walker import Reading, Walker, advance, choose, launch, read
from sdeprob.problem import priors
from sdeprob.problem.problem import Problem

# Gives what to keep of one path at one mark, from the problem, its reading, its start and its luck.
Observer = Callable[[Problem, Reading, Array, Luck], Any]


class Walk(NamedTuple):
    """Everything but the paths. Changing its numbers compiles nothing."""

    problem: Problem
    clock: Clock
    marks: Array  # paths are read after this many pairs of steps; increasing
    key: Array
    guide: Guide | None = None  # with none, paths are independent
    sharing: "Sharing | None" = None  # with none, each path draws its own parameters
    is_twinned: Array = np.True_  # false to spare the twins with no other program; they are then read as zeros


class Sharing(NamedTuple):
    """So many paths in a row share a draw of the parameters, and each such group has the same noise."""

    key: Array
    paths: Array
    period: Array
    stride: Array = np.uint32(1)  # a large odd one gives each path noise that is unrelated to its own


class _Going(NamedTuple):
    walker: Walker
    drawn: Array  # a turn ahead, since XLA would compute numbers drawn in place again for each use
    owed: Array | None  # what the guide's current sum still lacks


def channels(problem: Problem, scheme: Scheme) -> Channels:
    if problem.noise is None:
        return Channels(0, 0, 0)
    count = problem.noise.count
    return Channels(count, count * scheme.uses_areas(problem), len(problem.reflectors))


@partial(jax.jit, static_argnames=("scheme", "observe", "fixed_mark", "has_twin"))
def walk_chunk(
    walk: Walk,
    starts: Array,
    paths: Array,
    scheme: Scheme,
    observe: Observer,
    fixed_mark: int = 0,
    has_twin: bool = True,
) -> Any:
    """Observations with axes `(mark, twin, ..., path)`, where twin 0 is the fine path.

    `starts` has shape `(d, n)`, and `paths` numbers the paths. `fixed_mark` replaces `walk.marks`
    where the loop must have a fixed length, as it must for reverse-mode gradients.
    """
    layout, key = channels(walk.problem, scheme), threefry.scrambled(walk.key)
    params = parameter_draws(walk, paths)
    paths = paths if walk.sharing is None else paths % walk.sharing.period * walk.sharing.stride
    luck, sums = _luck(walk, key, paths, params, layout.increments)

    def normals(pair: Array) -> Array:
        numbers = np.arange(layout.total, dtype=np.uint32)[:, None]
        return threefry.normal_pairs(key, numbers, paths, jnp.asarray(pair, jnp.uint32))

    def take_pair(twin: Array, pair: Array, going: _Going) -> _Going:
        walker, drawn, owed = going
        if walk.guide is not None and sums is not None:
            drawn, owed = steered(walk.guide, sums, pair, owed, drawn)
        times = walk.clock(2 * pair + np.arange(3))

        def take(half: Array, walker: Walker) -> Walker:
            early, late = (1 - half) * (times[1] - times[0]), (half + twin) * (times[2] - times[1])
            return over_paths(partial(_step, walk.problem, scheme, times[half], early, late), walker, drawn, luck)

        return _Going(jax.lax.fori_loop(0, 2 - twin, take, walker), normals(pair + 1), owed)

    def begin(start: Array, luck: Luck) -> Walker:
        walker = launch(walk.problem.given(luck.params), start)
        return walker._replace(waiting=first_wait(luck)) if walk.problem.jumps else walker

    def look(time: Array, walker: Walker, start: Array, luck: Luck) -> Any:
        problem = walk.problem.given(luck.params)
        return observe(problem, read(problem, walker, time, luck), start, luck)

    def follow(twin: Array) -> Any:
        def segment(going: _Going, bounds: Any) -> Any:
            going = (_fixed if fixed_mark else jax.lax.fori_loop)(bounds[0], bounds[1], partial(take_pair, twin), going)
            return going, _each(partial(look, walk.clock(2 * bounds[1])))(going.walker, starts, luck)

        going = _Going(_each(begin)(starts, luck), normals(0), None if sums is None else sums[0])
        if fixed_mark:
            return jax.tree.map(lambda array: array[None], segment(going, (0, fixed_mark))[1])
        return jax.lax.scan(segment, going, (jnp.append(0, walk.marks[:-1]), walk.marks))[1]

    if not has_twin:
        return jax.tree.map(lambda array: array[:, None], follow(0))

    # The twins take a second turn through the same code, so that a step is compiled once.
    def record(twin: Array, seen: Any) -> Any:
        return jax.tree.map(partial(jax.lax.dynamic_update_index_in_dim, index=twin, axis=1), seen, traced_once(twin))

    traced_once = jax.jit(follow)
    shapes = jax.eval_shape(traced_once, np.int32(0))
    blank = jax.tree.map(lambda one: jnp.zeros((one.shape[0], 2, *one.shape[1:]), one.dtype), shapes)
    return jax.lax.fori_loop(np.int32(0), 1 + jnp.int32(walk.is_twinned), record, blank)


def _step(
    problem: Problem, scheme: Scheme, time: Array, early: Array, late: Array, walker: Walker, drawn: Array, luck: Luck
) -> Walker:
    """One step over both halves of a pair, or over one of them if the other's length is given as 0."""
    problem, layout = problem.given(luck.params), channels(problem, scheme)
    first, second = (layout.shock(part.astype(walker.x.dtype)) for part in (drawn.real, drawn.imag))
    shock = merged(first, second, early, late)
    if problem.jumps:
        return advance_with_jumps(problem, scheme, layout, walker, time, early + late, shock, luck)
    return advance(problem, scheme, walker, time, early + late, shock, luck)


def hop(
    problem: Problem, length: Array, pairs: Array, key: Array, starts: Array, paths: Array, observe: Observer
) -> Any:
    """What is observed after equal steps from `t0`. `starts` and observations have the paths on a first axis."""
    walk = Walk(problem, GradedClock(length, 2.0 * pairs, 1.0), pairs[None], jax.random.key_data(key))
    seen = walk_chunk(walk, starts.T, paths, Platen(), observe, has_twin=False)
    return jax.tree.map(lambda array: array[0, 0].T, seen)


def parameter_draws(walk: Walk, paths: Array) -> dict[str, Array]:
    """Each with the paths on its last axis."""
    if not walk.problem.priors:
        return {}
    key, groups = (walk.key, paths) if walk.sharing is None else (walk.sharing.key, paths // walk.sharing.paths)
    words = jnp.stack(threefry.hashed(threefry.scrambled(key), groups, np.uint32(2**32 - 4)))
    return _each(partial(priors.drawn, walk.problem.priors))(words)


def _fixed(first: int, last: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """A loop whose gradient keeps about twice the square root of its turns, and computes the others again."""
    stride = math.isqrt(last - first)
    pairs = first + np.arange(-(-(last - first) // stride) * stride).reshape(-1, stride)

    @jax.checkpoint
    def turn(carry: Any, pair: Array) -> tuple[Any, None]:
        return choose(pair < last, body(jnp.minimum(pair, last - 1), carry), carry), None

    return jax.lax.scan(jax.checkpoint(lambda carry, pairs: jax.lax.scan(turn, carry, pairs)), carry, pairs)[0]


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Batch over paths on the last axis, outside the loop of steps."""
    return jax.vmap(function, in_axes=-1, out_axes=-1)


def _luck(walk: Walk, key: tuple[Array, Array], paths: Array, params: Any, motions: int) -> tuple[Luck, Array | None]:
    """Drawn from the highest counters, which no step reaches; and the sums that the guide steers through."""
    first, second, words = (threefry.hashed(key, paths, np.uint32(2**32 - offset)) for offset in (1, 2, 3))
    chances, sums = [threefry.uniform(bits) for bits in (first[0], first[1], first[1])], None
    if walk.guide is not None:
        draw = partial(sobol.uniforms, key, paths, walk.guide.scrambles)
        # The earliest dimensions are the most even, so the path's first direction comes before the rarer needs.
        chances = [draw([dimension])[0] for dimension in (2, 3, 0)]
        if count := block_count(motions) * motions:
            sums = block_sums(walk.guide, draw([1, *range(RESERVED + 1, RESERVED + count)]))
    threshold, patience, level = (chance.astype(float) for chance in chances)
    early, late = (threefry.uniform(bits).astype(float) for bits in second)
    return Luck(threshold, (early, late), words, patience, level, params), sums
