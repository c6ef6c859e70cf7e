"""Running a function of one path in the native kernel and under `jax.vmap`, to compare the two."""

import jax
import numpy as np
import pytest

from sdeprob._tracing.jaxprs import PATH_AXIS, traced_for_one_path
from sdeprob.simulation.native.kernel import Call, Kernel
from sdeprob.simulation.native.machine import this_processor

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 1e-30, 1e10, -1e10, 1e30, np.inf, -np.inf, np.nan]


def older_processors():
    """The x86-64 processors with fewer instructions than this one, whose code it can run."""
    here = this_processor()
    needs = {"x86-64-v3": "+avx2", "x86-64-v2": "+sse4.2", "x86-64": "+sse2"}
    features = {"x86-64-v3": "+avx2"}
    return [
        pytest.param(here._replace(name=name, features=features.get(name, "")), id=name)
        for name, needed in needs.items()
        if needed in here.features.split(",")
    ]


def jaxpr_of(function, shared, own):
    with jax.enable_x64(True):
        one_path = [array[..., 0] for array in own]
        return traced_for_one_path(lambda shared, own, _: function(*shared, *own), list(shared), one_path, np.uint32(0))


def natively(function, *own, shared=(), processor=None):
    """The function takes the shared arrays, and then the paths' own. Those have the paths on a last axis."""
    closed, shapes = jaxpr_of(function, shared, own)
    with jax.enable_x64(True):
        kernel = Kernel(closed, len(shared), processor)
    call = Call(kernel, shared, own, own[0].shape[-1], range(len(kernel.results)))
    call.work()
    return jax.tree.unflatten(jax.tree.structure(shapes), call.results.values())


def by_vmap(function, *own, shared=()):
    with jax.enable_x64(True):
        batched = jax.vmap(function, (*[None] * len(shared), *[-1] * len(own)), -1, axis_name=PATH_AXIS)
        return jax.tree.map(np.asarray, jax.jit(batched)(*shared, *own))


def assert_agrees_with_vmap(function, *own, shared=(), processor=None, rtol=0.0, atol=0.0):
    def compare(found, expected):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if found.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(found, expected)

    found = natively(function, *own, shared=shared, processor=processor)
    jax.tree.map(compare, found, by_vmap(function, *own, shared=shared))


def all_pairs(first, second):
    return [grid.ravel() for grid in np.meshgrid(first, second)]
