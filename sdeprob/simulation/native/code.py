"""The text of one function in LLVM's language, built an instruction at a time."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence

import numpy as np

ALIGNMENT = 64  # bytes: a cache line, and the widest vector register


class Code:
    """A function that is being written. Instructions are strings, and each result is known by its name."""

    def __init__(self, lanes: int):
        self.lanes = lanes
        self.scratch_bytes = 0
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        # Each nested block adds a map, since a result may be used only within the block that computed it.
        self._results: ChainMap[str, str] = ChainMap()

    def text(self, signature: str, attributes: str) -> str:
        """Returns the whole module."""
        opening = [*self._declarations.values(), f"define void {signature} {attributes} {{"]
        return "\n".join([*opening, *self._allocations, *self._lines, "ret void", "}"])

    def type(self, dtype: np.dtype, varies: bool) -> str:
        """Returns LLVM's name for a scalar of this type, or for a vector of them."""
        if dtype.kind == "f":
            element = "float" if dtype.itemsize == 4 else "double"
        else:
            element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
        return f"<{self.lanes} x {element}>" if varies else element

    def pure(self, instruction: str) -> str:
        """Returns the result of an instruction that depends on its operands alone. A repeated one is added once."""
        for results in self._results.maps:
            if instruction in results:
                return results[instruction]
        name = self._results[instruction] = self.impure(instruction)
        return name

    def impure(self, instruction: str) -> str:
        """Adds an instruction that reads memory which may change, and returns its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def statement(self, instruction: str) -> None:
        """Adds an instruction that has no result."""
        self._lines.append(instruction)

    def call(self, function: str, result_type: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Declares a function, and returns the instruction that calls it. Each argument is a type and a name."""
        types = ", ".join(kind for kind, _ in arguments)
        self._declarations[function] = f"declare {result_type} @{function}({types})"
        return f"call {result_type} @{function}({', '.join(map(' '.join, arguments))})"

    def local(self, kind: str) -> str:
        """Returns the address of a new local variable, which LLVM will keep in a register if it can.

        It is allocated at the function's entry, wherever it is asked for, since LLVM moves only those into registers.
        """
        name = f"%local{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca {kind}")
        return name

    def scratch(self, size: int) -> str:
        """Returns the address of so many new bytes of the thread's working memory. The stack would be too small.

        The bytes are never given to another array, and hold whatever was last written. `Call.work` allocates them.
        """
        name = f"%array{next(self._numbers)}"
        self._allocations.append(f"{name} = getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
        self.scratch_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return name

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """The instructions within it run only if the uniform condition holds."""
        after = self._label()
        self._continue_if(condition, after)
        with self._nested():
            yield
        self._lines += [f"br label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[str], None]]:
        """The instructions within it repeat. It gives a function that leaves the loop unless a condition holds."""
        start = self._label()
        after = self._label()
        self._lines += [f"br label %{start}", f"{start}:"]
        with self._nested():
            yield lambda condition: self._continue_if(condition, after)
        self._lines += [f"br label %{start}", f"{after}:"]

    def _continue_if(self, condition: str, otherwise: str) -> None:
        """Goes on to the next instruction if the condition holds, and otherwise jumps to this label."""
        following = self._label()
        self._lines += [f"br i1 {condition}, label %{following}, label %{otherwise}", f"{following}:"]

    def _label(self) -> str:
        return f"block{next(self._numbers)}"

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        """Opens a block whose results are forgotten at its end, so that `pure` does not reuse them outside it."""
        self._results = self._results.new_child()
        yield
        self._results = self._results.parents
