"""Which values a user's function is given, and how a reward's parts are summed."""

import functools

import numpy as np
import pytest

from sdeprob.errors import ModelError
from sdeprob.problem.binding import STATE, evaluate
from sdeprob.problem.rewards import part_names, summed
from sdeprob.problem.scope import given
from sdeprob.problem.values import Function

SCOPE = given({STATE: 2.0, "x": 2.0, "t": 10.0, "k": 300.0})


def test_a_name_is_computed_only_if_it_is_asked_for():
    scope = {**SCOPE, "action": lambda: pytest.fail("The action was computed.")}
    assert evaluate("drift", Function(lambda k, x: k - x), scope) == 298


def test_a_keyword_that_a_partial_has_bound_is_kept():
    assert evaluate("drift", Function(functools.partial(lambda x, k: k * x, k=4.0)), SCOPE) == 8


def test_a_library_function_gets_the_state_or_else_the_time():
    assert evaluate("drift", Function(np.negative), SCOPE) == -2
    assert evaluate("below", Function(np.negative), given({"t": 10.0})) == -10


def test_weights_pick_out_a_part():
    reward = {"fee": np.array(1.0), "gain": Function(lambda x, t: x * t)}
    assert summed("reward", reward, SCOPE) == 21
    assert summed("reward", reward, SCOPE, {"fee": 0.0, "gain": 1.0}) == 20


def test_parts_are_named_once_in_the_order_of_their_first_use():
    assert part_names({"reward": ("b", "a"), "terminal_reward": ("c", "b")}) == ("b", "a", "c")
    assert part_names({"reward": None}) == ()
    with pytest.raises(ModelError, match=r"^reward is one number.*\['c'\]"):
        part_names({"reward": None, "terminal_reward": ("c",)})
