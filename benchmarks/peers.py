"""The quadratic cost of models/quadratic_cost.py, as people write it by hand, with Heun's method."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

RATE, SIGMA = 0.5, 0.5


def diffrax_loop(paths, steps, until, *, tree=False):
    """A compiled function from a key and a start to draws of the return."""

    def one(key, x0):
        if tree:
            noise = diffrax.VirtualBrownianTree(0, until, until / steps / 2, (), key)
        else:
            noise = diffrax.UnsafeBrownianPath((), key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: jnp.array([-y[0], -jnp.exp(-RATE * t) * y[0] ** 2])),
            diffrax.ControlTerm(lambda t, y, _: jnp.array([SIGMA, 0.0]), noise),
        )
        start = jnp.array([x0, 0.0])
        solution = diffrax.diffeqsolve(
            terms,
            diffrax.Heun(),
            0,
            until,
            until / steps,
            start,
            adjoint=diffrax.ForwardMode(),
            max_steps=steps + 1,
        )
        return solution.ys[0, 1]

    return jax.jit(lambda key, x0=1.0: jax.vmap(one, (0, None))(jax.random.split(key, paths), x0))


def heun_step(x, total, t, h, normal):
    kick = SIGMA * h**0.5 * normal
    new = x - h / 2 * (2 * x - h * x + kick) + kick
    return new, total - h / 2 * (np.e ** (-RATE * t) * x**2 + np.e ** (-RATE * (t + h)) * new**2)


def scan_loop(paths, steps, until):
    def run(key):
        def body(carry, index):
            normal = jax.random.normal(jax.random.fold_in(key, index), (paths,))
            return heun_step(*carry, index * until / steps, until / steps, normal), None

        return jax.lax.scan(body, (jnp.ones(paths), jnp.zeros(paths)), jnp.arange(steps))[0][1]

    return jax.jit(run)


def numpy_loop(paths, steps, until):
    rng, x, total = np.random.default_rng(0), np.ones(paths, np.float32), np.zeros(paths, np.float32)
    for index in range(steps):
        x, total = heun_step(x, total, index * until / steps, until / steps, rng.standard_normal(paths, np.float32))
    return total
