"""The compiled loop: a chunk of paths, each shadowed by a twin that takes double steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.paths import threefry
from sdeprob.paths.barriers import Luck
from sdeprob.paths.clocks import Clock
from sdeprob.paths.scheme import Scheme
from sdeprob.paths.shocks import Channels, merged
from sdeprob.paths.walker import Reading, Walker, advance, launch, read
from sdeprob.problem.problem import Problem

# Gives what to keep of one path at one mark, from the problem, its reading, its start and its luck.
Observer = Callable[[Problem, Reading, Array, Luck], Any]


class Walk(NamedTuple):
    """Everything but the paths. Changing its numbers compiles nothing."""

    problem: Problem
    clock: Clock
    marks: Array  # paths are read after this many pairs of steps; increasing
    key: Array


def channels(problem: Problem, scheme: Scheme) -> Channels:
    if problem.noise is None:
        return Channels(0, 0, 0)
    count = problem.noise.count
    return Channels(count, count * scheme.uses_areas(problem), len(problem.reflectors))


@partial(jax.jit, static_argnames=("scheme", "observe", "fixed_marks"))
def walk_chunk(
    walk: Walk,
    starts: Array,
    paths: Array,
    scheme: Scheme,
    observe: Observer,
    fixed_marks: tuple[int, ...] = (),
) -> Any:
    """Observations with axes `(mark, twin, ..., path)`, where twin 0 is the fine path.

    `starts` has shape `(d, n)`, and `paths` numbers the paths. `fixed_marks` repeats `walk.marks`
    where the loop must have a fixed length, as it must for reverse-mode gradients.
    """
    problem, clock = walk.problem, walk.clock
    layout, key = channels(problem, scheme), threefry.scrambled(walk.key)
    luck = _luck(key, paths)

    def normals(pair: Array) -> Array:
        numbers = np.arange(layout.total, dtype=np.uint32)[:, None]
        return threefry.normal_pairs(key, numbers, paths, jnp.asarray(pair, jnp.uint32))

    def double_step(times: tuple[Array, ...], twins: tuple[Walker, Walker], drawn: Array, luck: Luck) -> Any:
        first, second = (layout.shock(part.astype(starts.dtype)) for part in (drawn.real, drawn.imag))
        early, late = times[1] - times[0], times[2] - times[1]
        fine = advance(problem, scheme, twins[0], times[0], early, first, luck)
        fine = advance(problem, scheme, fine, times[1], late, second, luck)
        return fine, advance(
            problem, scheme, twins[1], times[0], early + late, merged(first, second, early, late), luck
        )

    def body(pair: Array, carry: Any) -> Any:
        twins, drawn = carry
        times = tuple(clock(2 * pair + offset) for offset in range(3))
        # Numbers are drawn a turn ahead. Drawn in place, XLA would compute them again for each use.
        return _each(partial(double_step, times))(twins, drawn, luck), normals(pair + 1)

    def segment(carry: Any, bounds: Any) -> Any:
        carry = jax.lax.fori_loop(bounds[0], bounds[1], body, carry)

        def look(walker: Walker, start: Array, luck: Luck) -> Any:
            return observe(problem, read(problem, walker, clock(2 * bounds[1]), luck), start, luck)

        both = jax.tree.map(lambda *twins: jnp.stack(twins), *carry[0])
        return carry, jax.vmap(lambda walker: _each(look)(walker, starts, luck))(both)

    walker = _each(partial(launch, problem))(starts)
    carry = ((walker, walker), normals(0))
    if not fixed_marks:
        return jax.lax.scan(segment, carry, (jnp.append(0, walk.marks[:-1]), walk.marks))[1]
    seen = []
    for bounds in zip((0, *fixed_marks), fixed_marks, strict=False):
        carry, observed = segment(carry, bounds)
        seen.append(observed)
    return jax.tree.map(lambda *marks: jnp.stack(marks), *seen)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Batch over paths on the last axis, along which XLA vectorises."""
    return jax.vmap(function, in_axes=-1, out_axes=-1)


def _luck(key: tuple[Array, Array], paths: Array) -> Luck:
    """Drawn from the three highest counters, which no step reaches."""
    first, second, words = (threefry.hashed(key, paths, np.uint32(2**32 - offset)) for offset in (1, 2, 3))
    threshold, *timing = (threefry.uniform(bits).astype(float) for bits in (first[0], *second))
    return Luck(threshold, (timing[0], timing[1]), words)
