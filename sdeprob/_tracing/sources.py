"""Telling who wrote a part of a jaxpr: the user, or JAX, NumPyro or this library."""

import os

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.extend.source_info_util import summarize

from sdeprob._tracing.primitives import CALLS

_SITE_PACKAGES = os.path.dirname(os.path.dirname(jax.__file__))
# Each ends with a separator, so that the folder of JAX does not match that of `jaxtyping`.
OWN_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
NUMPYRO_FOLDER = os.path.join(_SITE_PACKAGES, "numpyro", "")
JAX_EXPERIMENTAL_FOLDER = os.path.join(_SITE_PACKAGES, "jax", "experimental", "")
_CALLER_OF_USERS = os.path.join(OWN_FOLDER, "_tracing", "replay.py")
_LIBRARY_FOLDERS = (os.path.join(_SITE_PACKAGES, "jax", ""), NUMPYRO_FOLDER, OWN_FOLDER)


def is_library_code(path: str | None) -> bool:
    """Returns whether the source file belongs to JAX, NumPyro or this library, and so is not a user's."""
    return path is not None and path.startswith(_LIBRARY_FOLDERS)


def calls_a_library(equation: JaxprEqn) -> bool:
    """Returns whether the equation is a call of a function that is no user's."""
    if equation.primitive.name not in CALLS:
        return False
    return all(is_library_code(body.debug_info.func_filename) for body in jaxprs_in_params(equation.params))


def source_of(equation: JaxprEqn) -> str:
    """Returns the path and the line of the innermost code outside JAX that made the equation."""
    return summarize(equation.source_info)


def is_own(equation: JaxprEqn) -> bool:
    """Returns whether this library wrote the equation.

    A user may pass a function of JAX's, such as `jax.nn.relu`, whose equations are then put down to its caller.
    """
    source = source_of(equation)
    return source.startswith(OWN_FOLDER) and not source.startswith(_CALLER_OF_USERS)


def source_line(equation: JaxprEqn) -> str:
    """Returns where the user wrote the equation, as `file.py:line:column`."""
    return os.path.basename(source_of(equation)).partition(" (")[0]
