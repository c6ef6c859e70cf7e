"""Four models as people write them by hand for Diffrax, in float32.

Each peer is a function of the paths, the steps and a seed, which gives draws of the return.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

CHUNK = 2**13
RHO, OVERSHOOT = -0.7, 0.5826  # a barrier is moved in by the mean overshoot (Broadie, Glasserman and Kou, 1997)


class Loop(NamedTuple):
    """States are tuples of arrays, and the last is the return so far."""

    start: tuple[float, ...]
    noise: tuple[int, ...]
    until: float
    is_additive: bool  # so that Heun's method, of order 2, gives Itô's law; if not, Euler's is used
    drift: Any
    kick: Any
    value: Any = lambda xp, y: y[-1]


def _quadratic(sigma, components):
    def squares(x):
        return (x * x).sum(0) if components else x * x

    def drift(xp, t, y, h):
        return -y[0], xp.exp(-t / 2) * squares(y[0])

    def kick(xp, y, w, h):
        return sigma * w, 0 * y[1]

    def value(xp, y):  # the last reward is extended for ever
        return y[1] + 2 * math.exp(-6) * squares(y[0])

    return Loop((np.ones(components), 0.0), components, 12.0, True, drift, kick, value)


def _heston_kick(xp, y, w, h):
    root = xp.sqrt(y[0].clip(0))
    return 0.5 * root * w[0], root * (RHO * w[0] + math.sqrt(1 - RHO**2) * w[1])


def _is_inside(y, h):
    return abs(y[0]) < 1 - OVERSHOOT * h**0.5


LOOPS = {
    "quadratic": _quadratic(0.5, ()),
    "heston": Loop(
        (0.04, 0.0),
        (2,),
        1.0,
        False,
        lambda xp, t, y, h: (1.5 * (0.04 - y[0].clip(0)), -y[0].clip(0) / 2),
        _heston_kick,
    ),
    "two-barrier": Loop(
        (0.0, 0.0),  # the second is the time so far
        (),
        6.0,
        False,
        lambda xp, t, y, h: (0.5 * _is_inside(y, h), 1.0 * _is_inside(y, h)),
        lambda xp, y, w, h: (w * _is_inside(y, h), 0 * w),
        lambda xp, y: xp.exp(-0.3 * y[1]) * (3 * (y[0] > 0) - 1 + 1 / 3) - 1 / 3,
    ),
    "quadratic-50d": _quadratic(1.0, (50,)),
}


class _Kick(diffrax.ControlTerm):
    def vf_prod(self, t, y, args, control):
        return self.vector_field(t, y, (control, args))

    def vf(self, t, y, args):
        return y, args

    def prod(self, vf, control):
        return self.vector_field(0.0, vf[0], (control, vf[1]))


def with_diffrax(name, form):
    """A `"plain"` loop vmaps over all paths, with the state and the return in one array.

    A `"tuned"` one keeps them apart, and runs chunks that fit the cache in two threads. The fastest,
    `"vector"`, also drops `vmap`: the state of one solve holds all the paths of a chunk.
    """
    loop = LOOPS[name]

    def solve(key, h, batch):
        noise = diffrax.UnsafeBrownianPath((*loop.noise, *batch), key)
        start = tuple(jnp.full((*np.shape(part), *batch), np.mean(part), np.float32) for part in loop.start)
        pack, unpack = (lambda y: ravel_pytree(y)[0], ravel_pytree(start)[1]) if form == "plain" else (tuple, tuple)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(
                lambda t, y, h: pack([part.astype(np.float32) for part in loop.drift(jnp, t, unpack(y), h)])
            ),
            _Kick(lambda t, y, args: pack(loop.kick(jnp, unpack(y), *args)), noise),
        )
        solver, adjoint = diffrax.Heun() if loop.is_additive else diffrax.Euler(), diffrax.ForwardMode()
        ends = diffrax.diffeqsolve(
            terms, solver, 0, loop.until, h, pack(start), h, adjoint=adjoint, max_steps=None, throw=False
        )
        return loop.value(jnp, unpack(jax.tree.map(lambda part: part[0], ends.ys)))

    @partial(jax.jit, static_argnums=0)
    def chunk(size, seed, h, index):
        key = jax.random.fold_in(jax.random.key(seed), index)
        if form == "vector":
            return solve(key, h, (size,))
        return jax.vmap(lambda key: solve(key, h, ()))(jax.random.split(key, size))

    def run(paths, steps, seed):
        is_whole = form == "plain" or jax.default_backend() != "cpu"
        size = paths if is_whole else CHUNK // (8 if loop.noise == (50,) else 1)
        one = partial(chunk, size, seed, loop.until / steps)
        with ThreadPoolExecutor(2) as pool:
            return np.concatenate(list(pool.map(lambda index: np.asarray(one(index)), range(-(-paths // size)))))[
                :paths
            ]

    return run
