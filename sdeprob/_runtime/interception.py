"""Intercepting the calls of one of JAX's functions, in one thread and for one `with` block.

JAX offers no setting for the two things that need this: `casts.py`, and `fresh_jaxpr` in `_tracing/fingerprints.py`.
The function is put back when the last block ends, and other threads get the original meanwhile, so a user's own JAX
never behaves differently.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.source_info_util import register_exclusion

# An equation must point to the user's line that made it, and not to the interception that the call went through.
register_exclusion(__file__)


class Interception:
    """The attribute `name` of `owner`, which is a module or an object, and whose value is a function."""

    def __init__(self, owner: object, name: str):
        self.original: Callable[..., Any] = getattr(owner, name)
        self._owner = owner
        self._name = name
        self._lock = threading.Lock()
        self._open_blocks = 0  # in all threads
        self._this_thread = threading.local()

    @contextlib.contextmanager
    def by(self, replacement: Callable[..., Any]) -> Iterator[None]:
        """Within it, this thread's calls of the function go to the replacement, which may call `original`."""
        outer = getattr(self._this_thread, "replacement", self.original)
        self._this_thread.replacement = replacement
        with self._lock:
            self._open_blocks += 1
            setattr(self._owner, self._name, self._dispatch)
        try:
            yield
        finally:
            self._this_thread.replacement = outer
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    setattr(self._owner, self._name, self.original)

    def noted(self, note: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
        """Within it, this thread's calls of the function go ahead as usual, once `note` has seen their arguments."""

        def noting(*arguments: Any, **keywords: Any) -> Any:
            note(*arguments, **keywords)
            return self.original(*arguments, **keywords)

        return self.by(noting)

    def _dispatch(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._this_thread, "replacement", self.original)(*arguments, **keywords)
