"""Telling whether this process is a fork in which JAX cannot run.

A fork has none of its parent's threads. If JAX had started its own in the parent, it waits for them for ever.
"""

import os

from jax._src import xla_bridge

_jax_began_in_an_ancestor = False


def is_forked_after_jax_began() -> bool:
    """Returns whether this process is a fork of one in which JAX had computed something."""
    return _jax_began_in_an_ancestor


def refuse_if_forked() -> None:
    """Raises an error in place of the hang that JAX would cause in such a fork."""
    if _jax_began_in_an_ancestor:
        raise RuntimeError(
            "This process was forked from one that had used JAX, which cannot run after a fork. Start the workers "
            'with "spawn", as in multiprocessing.get_context("spawn").Pool().'
        )


def _note_a_fork() -> None:
    global _jax_began_in_an_ancestor
    # `backends_are_initialized` would take a lock, which another thread of the parent may have held at the fork.
    _jax_began_in_an_ancestor = bool(xla_bridge._backends)


if hasattr(os, "register_at_fork"):  # Windows has no forks
    os.register_at_fork(after_in_child=_note_a_fork)
