"""Running an object in a new interpreter, for a process that was forked after JAX began, and so cannot use it."""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from sdeprob._runtime.threads import IMPORTED_BY

_SERVE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from sdeprob.agents.forked import serve; serve()"
)


def is_forked() -> bool:
    return os.getpid() != IMPORTED_BY


class Remote:
    """Calls the methods of `make()`, which lives in a child process for as long as this object does."""

    def __init__(self, make: Callable[[], Any]):
        self._child = subprocess.Popen([sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.close = weakref.finalize(self, _end, self._child)
        pickle.dump(sys.path, self._child.stdin)  # type: ignore[arg-type]
        self._ask(make)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: self._ask((name, arguments))

    def _ask(self, request: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        cloudpickle.dump(request, self._child.stdin)
        self._child.stdin.flush()
        answer = pickle.load(self._child.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    served = None
    os.dup2(2, 1)  # a user's print must not enter the answers
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            request = pickle.load(sys.stdin.buffer)
            answer = None
            if served is None:
                served = request()
            else:
                answer = getattr(served, request[0])(*request[1])
        except Exception as error:
            answer = error
        cloudpickle.dump(answer, answers)
        answers.flush()


def _end(child: subprocess.Popen) -> None:
    child.kill()
    child.communicate()
