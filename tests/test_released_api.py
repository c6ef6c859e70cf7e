"""Every released name still exists, and takes the calls that it took."""

import dataclasses
import inspect

import pytest

import sdeprob as sp
from tests import DATA
from tests.reference import OBJECTS

RELEASED = [line for path in (DATA).glob("api_*.txt") for line in path.read_text().splitlines()]
ROOTS = {"sp": sp, **{kind.__name__: kind for kind in OBJECTS.values() if inspect.isclass(kind)}}


def find(name):
    root, *path = name.split(".")
    owner = ROOTS[root]
    for part in path:
        if inspect.ismodule(owner):
            assert part in owner.__all__
        elif dataclasses.is_dataclass(owner) and part in owner.__dataclass_fields__:
            return None
        owner = getattr(owner, part)
    return owner


def breaks(old, new):
    """The parameters with which a call to the `old` function would fail, or mean something else."""
    was, now = (
        {name: one for name, one in inspect.signature(function).parameters.items() if name not in ("self", "cls")}
        for function in (old, new)
    )
    for place, (name, one) in enumerate(was.items()):
        is_changed = name not in now or one.default not in (one.empty, now[name].default)
        is_positional = one.kind == one.POSITIONAL_OR_KEYWORD
        if is_changed or (is_positional and (now[name].kind != one.kind or list(now)[place] != name)):
            yield name
    for name, one in now.items():
        if name not in was and one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            yield name


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_call_still_binds(line):
    name, _, parameters = line.partition("(")
    thing = find(name)
    if parameters:
        released = eval(f"lambda {parameters[:-1]}: None")
        assert not list(breaks(released, thing.__init__ if inspect.isclass(thing) else thing))


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, d=2, *, e=3, c=0: None, []),
        (lambda a, b=2, *, c=0: None, ["b"]),
        (lambda a, d=2, b=1, *, c=0: None, ["b"]),
        (lambda a, *, b=1, c=0: None, ["b"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=0, d: None, ["d"]),
    ],
)
def test_the_check_sees_each_kind_of_break(new, broken):
    assert list(breaks(lambda a, b=1, *, c=0: None, new)) == broken
