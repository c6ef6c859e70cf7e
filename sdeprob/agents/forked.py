"""Running an object in a new interpreter, for a process that was forked after JAX began, and so cannot use it.

The parent writes pickles to the child's standard input: first its import path, then a function that builds the object,
and then a method's name and arguments for each call. The child answers all but the first on its standard output.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

_CHILD_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from sdeprob.agents.forked import serve; serve()"
)
_STDOUT = 1  # a file descriptor
_STDERR = 2  # a file descriptor


class Remote:
    """A proxy for the object `build()`, which lives in a child process for as long as the proxy does."""

    def __init__(self, build: Callable[[], Any]):
        child = subprocess.Popen([sys.executable, "-c", _CHILD_PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.close = weakref.finalize(self, _end_process, child)
        assert child.stdin is not None and child.stdout is not None
        self._requests = child.stdin
        self._answers = child.stdout
        pickle.dump(sys.path, self._requests)
        self._ask(build)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Returns a function that calls the remote object's method of this name, with positional arguments."""
        return lambda *arguments: self._ask((name, arguments))

    def _ask(self, request: Callable[[], Any] | tuple[str, tuple[Any, ...]]) -> Any:
        """Sends a request to the child and returns its answer. An exception in the child is raised again here."""
        cloudpickle.dump(request, self._requests)
        self._requests.flush()
        answer = pickle.load(self._answers)
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve() -> None:
    """Answers a `Remote`'s requests in the child process, until the parent closes the pipe."""
    # The answers take over the standard output, and what a user's code prints goes to the standard error instead.
    answers = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(_STDERR, _STDOUT)

    served = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            request = pickle.load(sys.stdin.buffer)
            if served is None:  # the first request builds the object
                served = request()
                answer = None
            else:
                method_name, arguments = request
                answer = getattr(served, method_name)(*arguments)
        except Exception as error:
            answer = error
        cloudpickle.dump(answer, answers)
        answers.flush()


def _end_process(child: subprocess.Popen) -> None:
    """Kills the child, closes its pipes and waits for it."""
    child.kill()
    child.communicate()
