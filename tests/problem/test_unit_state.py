"""`Layout`: the map between the user's form of a state and the flat vector."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.errors import ModelError
from sdeprob.problem.state import Layout, Period, tuple_keys

MIXED = Layout.of({"z": np.zeros(()), "m": np.zeros((2, 2)), "a": np.zeros(2)})
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


def test_components_follow_the_order_first_typed():
    assert MIXED.names == ("z", "m[0, 0]", "m[0, 1]", "m[1, 0]", "m[1, 1]", "a[0]", "a[1]")
    assert [MIXED.components("on", key) for key in "zma"] == [range(1), range(1, 5), range(5, 7)]
    assert MIXED.component("on", -1) == 6


@given(st.lists(shapes, min_size=1, max_size=3), shapes, st.booleans())
def test_flattening_undoes_unflattening(part_shapes, batch, is_tuple):
    keys = tuple_keys(len(part_shapes)) if is_tuple else tuple("cab"[: len(part_shapes)])
    layout = Layout(keys, tuple(part_shapes))
    flat = np.random.default_rng(0).normal(size=(*batch, layout.size))
    states = layout.unflatten(flat)
    assert isinstance(states, tuple if is_tuple else dict)
    np.testing.assert_array_equal(layout.flatten_batch("x", states), flat)


def test_a_number_is_broadcast_and_a_missing_key_is_zero():
    assert MIXED.flatten("drift", {"a": [1, 2], "m": 3}).tolist() == [0, 3, 3, 3, 3, 1, 2]
    assert MIXED.flatten("drift", 5).tolist() == [5] * 7


def test_the_batch_axes_of_parts_are_broadcast():
    layout = Layout(("s", "v"), ((), (2,)))
    assert layout.flatten_batch("x", {"s": [1, 2], "v": [3, 4]}).tolist() == [[1, 3, 4], [2, 3, 4]]


def test_a_corner_of_a_region_is_a_number_or_a_state():
    layout = Layout(("s", "v"), ((), ()))
    assert layout.flatten_region("over", (0, {"v": 2, "s": 1})).tolist() == [[0, 0], [1, 2]]


def test_only_periodic_components_are_wrapped():
    layout = Layout((), ((2,),), periods=(Period(1, -1.0, 3.0),))
    wrapped = layout.wrapped(np.array([[9.0, 3.0], [-9.0, -5.5]]))
    assert np.asarray(wrapped).tolist() == [[9, -1], [-9, 2.5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MIXED.flatten("drift", {"a": [1, 2, 3]}), r"drift\['a'\] has shape \(3,\)"),
        (lambda: MIXED.flatten("drift", np.ones(7)), "a number or a dict"),
        (lambda: MIXED.flatten_batch("x", {"z": 1}), "all of the keys"),
        (lambda: Layout((), ((2,),)).flatten_batch("x", np.ones((2, 3))), "Batch axes come first"),
        (lambda: Layout((), ((2,),)).flatten_region("over", ([0, 1], 1)), "low below high"),
        (lambda: MIXED.component("on", "a"), "one of 2 components, such as 5"),
        (lambda: MIXED.components("on", 7), "0 to 6"),
    ],
)
def test_a_value_in_another_form_is_refused(call, message):
    with pytest.raises(ModelError, match=message):
        call()
