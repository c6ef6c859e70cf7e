"""The check of indices, against NumPy's own and against `checkify`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from sdeprob._tracing.indices import first_misread, indexing_equations

TABLE = np.arange(4, dtype=np.float32)


def jaxpr_of(function):
    return jax.make_jaxpr(function)(TABLE, 0).jaxpr


def misreads(function, indices):
    jaxpr = jaxpr_of(function)
    return jax.jit(jax.vmap(lambda index: first_misread(jaxpr, [jnp.asarray(TABLE), index])))(indices)


def checkify_objects(function, index):
    error, _ = jax.jit(checkify.checkify(function, checkify.index_checks))(TABLE, index)
    return error.get() is not None


def test_an_index_is_out_of_range_where_numpy_says_so():
    indices = np.arange(-6, 6)
    misread = misreads(lambda table, index: table[index], indices)
    is_outside = (indices < -4) | (indices > 3)
    np.testing.assert_array_equal(misread.matters, is_outside)
    np.testing.assert_array_equal(misread.lookup, np.where(is_outside, 0, -1))
    assert (np.asarray(misread.size)[is_outside] == 4).all()


def test_checkify_objects_to_an_entry_that_is_discarded():
    def masked(table, index):
        return jnp.where(index < 4, table[index], 0)

    assert checkify_objects(masked, 7)
    misread = misreads(masked, np.array([7]))
    assert misread.value == 7 and not misread.matters


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_checkify_objects_to_an_index_that_the_user_allowed(mode):
    def allowed(table, index):
        return table.at[index[None]].get(mode=mode)

    assert checkify_objects(allowed, 7)
    assert not list(indexing_equations(jaxpr_of(allowed)))
