"""The same Monte Carlo runs in each back end, and what the special routes of the XLA back end gain.

XLA runs on JAX's default device.
"""

import contextlib
from functools import partial
from unittest import mock

import jax

import sdeprob as sp
from benchmarks.models import TITLES, declared
from benchmarks.timing import first_and_best, rounded
from sdeprob._tracing.jaxprs import PATH_AXIS
from sdeprob.simulation import costs, time_loop, xla_backend

PATHS = 2**18
STEPS = 128


def plain_vmap(function, *arguments):
    return jax.vmap(function, -1, -1, axis_name=PATH_AXIS)(*arguments)


# Each of these takes one special route away.
WITHOUT = {
    "paths on the last axis": mock.patch.object(xla_backend, "over_paths", plain_vmap),
    "normals drawn early": mock.patch.object(time_loop.TimeLoop, "_drawn_early", lambda *_: None),
}


def seconds(name, prefers_kernel, precision="float64", paths=PATHS):
    """Returns those of a first call, and of the quickest later one."""
    model = declared(name)
    solver = sp.MonteCarlo(
        paths=paths // (16 if name.endswith("50d") else 1),
        steps=STEPS,
        until=None if model.horizon else 10.0,
        precision=precision,
    )
    forecast = costs.forecast
    with mock.patch.object(costs, "forecast", lambda *run: forecast(*run)._replace(prefers_kernel=prefers_kernel)):
        return first_and_best(partial(model.evaluate_returns, solver=solver, progress=False), repeats=2)


def kernel():
    for name, title in TITLES.items():
        first, warm = seconds(name, True)
        _, in_float32 = seconds(name, True, "float32")
        first_on_xla, on_xla = seconds(name, False)
        yield {
            "model": title,
            "kernel": rounded(warm),
            "in float32": rounded(in_float32),
            "XLA": rounded(on_xla),
            "compiling the kernel": rounded(first - warm),
            "compiling for XLA": rounded(first_on_xla - on_xla),
        }


def routes():
    def heston_without(route):
        jax.clear_caches()
        with route:
            return seconds("heston", False, paths=PATHS // 8)[1]

    usual = heston_without(contextlib.nullcontext())
    for label, route in WITHOUT.items():
        yield {"without": label, "times as long": rounded(heston_without(route) / usual)}
