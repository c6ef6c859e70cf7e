"""Sharing a sweep between `make test`, which runs a few of its cases, and `make verify`, which runs the rest."""

import pytest


def swept(cases, *, quick):
    """The cases, for `parametrize`. Those that are not in `quick` are marked for `make verify`."""
    return [
        case
        if case in quick
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.verify)
        for case in cases
    ]
