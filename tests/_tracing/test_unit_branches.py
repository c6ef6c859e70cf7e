"""The sides of a jaxpr's branches, and their margins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob._tracing.branches import Branches, Kind
from sdeprob._tracing.fingerprints import fresh_jaxpr
from sdeprob._tracing.sources import source_line


def branches_of(function):
    with jax.enable_x64(True):
        return Branches(fresh_jaxpr(function, np.zeros(3)), [True])


def margins(branches, x):
    with jax.enable_x64(True):
        return np.asarray(branches.margins([jnp.asarray(x, float)]))


WINDOW = branches_of(lambda x: 1.0 * ((x[0] > 1) & (x[0] < 1.5) & (x[1] > 0)))


@given(st.floats(0, 2), st.floats(-1, 1, allow_subnormal=False))
def test_a_margin_is_positive_just_where_its_side_is_taken(first, second):
    is_inside = 1 < first < 1.5 and second > 0
    inside, *outside = margins(WINDOW, [first, second, 0])[-4:] > 0
    assert inside == is_inside
    assert any(outside) != is_inside


def test_each_alternative_of_a_maximum_is_a_side():
    branches = branches_of(lambda x: 1.0 * (x.max() > 5))
    assert margins(branches, [1, 2, 3])[:3].tolist() == [-4, -3, -2]


def test_a_branch_within_a_loop_has_its_greatest_margin():
    branches = branches_of(lambda x: jax.lax.scan(lambda total, y: (total + 1.0 * (y > 5), None), 0.0, x)[0])
    assert margins(branches, [1, 4, 2]).tolist() == [-1, 4]


@pytest.mark.parametrize("function", [lambda x: x.sum() ** 2, lambda x: x * jnp.maximum(2.0, 3.0)])
def test_a_function_that_is_smooth_in_what_varies_has_none(function):
    assert not branches_of(function).listed


def test_a_network_has_few_sides_and_a_single_wide_layer_has_them_all():
    first = np.ones((3, 32))
    assert branches_of(lambda x: jnp.tanh(x @ first).sum()).count == 64
    assert branches_of(lambda x: jnp.tanh(jnp.tanh(x @ first) @ np.eye(32)).sum()).count == 4


@pytest.mark.parametrize("function", [lambda x: (x**3) ** 2, lambda x: x.prod() ** 2, jnp.cosh, lambda x: 1 / x])
def test_a_steep_function_has_a_side_with_no_threshold(function):
    (branch,) = branches_of(lambda x: function(x).sum()).listed
    assert not branch.kind.has_threshold


def test_a_staircase_has_directions_in_place_of_thresholds():
    assert {branch.kind for branch in branches_of(lambda x: 2 * jnp.floor(x)).listed} == {Kind.DIRECTION}


def test_a_branch_knows_the_users_line():
    for branch in branches_of(lambda x: jnp.clip(x.mean(), 0, 1) + (x.mean() < -2)).listed:
        assert source_line(branch.equation).startswith("test_unit_branches.py:")
