"""A compiled function of one path, and its calls on NumPy arrays."""

import ctypes
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from sdeprob.simulation.native import machine
from sdeprob.simulation.native.code import ALIGNMENT, Code
from sdeprob.simulation.native.machine import Processor
from sdeprob.simulation.native.memoisation import memoise
from sdeprob.simulation.native.program import FlatProgram, Unsupported, Value
from sdeprob.simulation.native.reading import as_stored, read
from sdeprob.simulation.native.scalars import Scalar, Variable, constant, minimum
from sdeprob.simulation.native.tensors import (
    MOST_IN_REGISTERS,
    InMemory,
    InRegisters,
    Position,
    Tensor,
    TensorSpec,
    as_scalar,
    for_each,
    gather,
    lane_numbers,
    ravelled,
    store,
    tabulated,
)
from sdeprob.simulation.native.translation import Translator

MOST_PATHS = 2**31 - 2**16  # in one call, so that their numbers fit 32 bits
_MOST_SCRATCH = 2**28  # bytes for each thread
_WORD = np.dtype(np.int64)
_SIGNATURE = "@kernel(ptr noalias %words, ptr noalias %scratch, ptr %control)"
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

# The control array has two words, a cache line apart, since one is written as often as the other is read.
_NEXT_PATH = 0  # the place of the number of the first path that no thread has claimed
_IS_ABANDONED = 16  # the place of the flag that tells the threads to stop

_CLAIMS = 256  # into which the paths are cut, so that threads finish together
_MOST_CLAIMED = 32  # vectors of paths, that a thread claims at a time
_READ_COST = 20  # instructions, roughly, for one element of a per-path input
_WRITE_COST = 60  # instructions, roughly, for one element of a result


class Kernel:
    """The machine code for a jaxpr of one path.

    The jaxpr's inputs are so many arrays that all paths share, then the path's own arrays, and last its index in the
    call, as a `uint32`. It raises `Unsupported` if the compiler does not take the jaxpr.
    """

    def __init__(self, closed: ClosedJaxpr, shared_count: int, processor: Processor | None = None):
        processor = processor or machine.this_processor()
        program = read(closed, shared_count)
        writer = _Writer(program, processor)
        if writer.code.scratch_bytes > _MOST_SCRATCH:
            raise Unsupported("too much working memory")
        self.lanes = processor.lanes
        self.scratch_bytes = writer.code.scratch_bytes
        self.tables = writer.tables
        # An input that the kernel never reads has no type here.
        self.shared = [(value.shape, value.dtype) if value.is_needed else None for value in program.shared]
        self.per_path = [(value.shape, value.dtype) if value.is_needed else None for value in program.per_path[:-1]]
        self.results = [(value.shape, value.dtype) for value in program.path.results]
        # The engine owns the machine code, so it must live as long as `function`.
        self._engine = machine.loaded(writer.text, processor)
        self.function = _FUNCTION(self._engine.get_function_address("kernel"))


def check(jaxpr: Jaxpr, shared_count: int) -> None:
    """Raises `Unsupported` unless the compiler has a rule for all that a jaxpr does. It compiles nothing.

    The cost model asks this of each coefficient, to forecast whether the kernel will take a problem.
    """
    machine.this_processor()
    read(ClosedJaxpr(jaxpr, ()), shared_count)


def text_of(closed: ClosedJaxpr, shared_count: int, processor: Processor) -> str:
    """Returns a kernel in LLVM's language, for tests and for inspection."""
    return _Writer(read(closed, shared_count), processor).text


class Call:
    """One call of a kernel, for `count` paths. Any number of threads may `work` on it together.

    The `per_path` arrays have one more axis than in the jaxpr, which comes last. Its length divides `count`, and each
    entry serves equally many paths in a row. Only the results that are `wanted` are kept.
    """

    def __init__(
        self, kernel: Kernel, shared: Sequence[object], per_path: Sequence[object], count: int, wanted: Sequence[int]
    ):
        assert 0 < count <= MOST_PATHS
        vectors = -(-count // kernel.lanes)
        room = vectors * kernel.lanes  # in each output, so that the last vector of paths can be written whole
        # A thread claims whole vectors of paths at a time: see `_Writer._claim_paths`.
        paths_per_claim = kernel.lanes * min(-(-vectors // _CLAIMS), _MOST_CLAIMED)
        # The kernel's arguments are 64-bit words, which `_Writer` reads in this order: these three numbers, the address
        # of each shared input, that of each table, the address and the last length of each per-path input, and the
        # address of each result. An input that the kernel never reads has the form `None`, and gets no word.
        words = [count, room, paths_per_claim]
        self._inputs = []  # which must outlive the call, since the kernel has only their addresses
        for array, form in zip(shared, kernel.shared, strict=True):
            if form is not None:
                shape, dtype = form
                stored = as_stored(array, dtype)
                assert stored.shape == shape
                self._inputs.append(stored)
                words.append(_address(stored))
        words += map(_address, kernel.tables)
        for array, form in zip(per_path, kernel.per_path, strict=True):
            if form is not None:
                shape, dtype = form
                stored = as_stored(array, dtype)
                assert stored.shape[:-1] == shape and count % stored.shape[-1] == 0
                self._inputs.append(stored)
                words += [_address(stored), stored.shape[-1]]
        outputs = {}
        for place in wanted:
            shape, dtype = kernel.results[place]
            outputs[place] = np.empty((*shape, room), dtype)
        # The kernel does not write a result whose address is 0.
        words += [_address(outputs[place]) if place in outputs else 0 for place in range(len(kernel.results))]
        self.results = {place: output[..., :count] for place, output in outputs.items()}
        self.count = count
        self._kernel = kernel
        self._words = np.array(words, _WORD)
        self._control = np.zeros(_IS_ABANDONED + 1, _WORD)

    def work(self) -> None:
        """Takes paths until none is left. It releases the GIL."""
        scratch = np.empty(self._kernel.scratch_bytes + ALIGNMENT, np.uint8)
        aligned = -(-_address(scratch) // ALIGNMENT) * ALIGNMENT
        self._kernel.function(_address(self._words), aligned, _address(self._control))

    @property
    def begun(self) -> int:
        """The number of paths that threads have claimed so far.

        Progress is reported from it, since the kernel does not count the paths that it has finished.
        """
        return min(int(self._control[_NEXT_PATH]), self.count)

    def abandon(self) -> None:
        """Makes every thread leave its loops at their next turn. The results are then meaningless."""
        self._control[_IS_ABANDONED] = 1


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class _Writer:
    """Writes the whole function. It reads the words of a `Call` in the order in which that lists them."""

    def __init__(self, program: FlatProgram, processor: Processor):
        memoise(program)
        self.code = Code(processor.lanes)
        self.tables: list[np.ndarray] = []
        self._program = program
        self._translator = Translator(self.code, program, self._may_go_on)
        self._words_read = 0
        self._count = self._word()
        self._room = self._word()
        self._claimed = self._word()
        with machine.subnormals_as_zero(self.code, processor):
            self._read_shared()
            self._translator.block(program.setup)
            self._claim_paths()
        self.text = self.code.text(_SIGNATURE, _ATTRIBUTES)

    def _read_shared(self) -> None:
        """Gives a tensor to each shared input and each constant. A large constant is passed in as one of `tables`.

        Each call of `_table` takes the next word, so the order must be that in which `Call` lists the addresses. A
        constant is copied, since it may be the caller's own array, which could change while the kernel is kept.
        """
        translator = self._translator
        for value in self._program.shared:
            if value.is_needed:
                translator.tensors[value] = self._table(translator.spec(value))
        for value in self._program.constants:
            if not value.is_needed or value.constant is None:
                continue
            spec = translator.spec(value)
            if value.size <= MOST_IN_REGISTERS:
                translator.tensors[value] = InRegisters(spec, list(map(spec.constant, value.constant.flat)))
            else:
                self.tables.append(value.constant.copy())
                translator.tensors[value] = self._table(spec)

    def _table(self, spec: TensorSpec) -> Tensor:
        """Returns the input whose address is the next word. A single number is loaded at once."""
        table = InMemory(spec, self._pointer(self._word()), is_input=True)
        return table if spec.shape else InRegisters(spec, [table[()]])

    def _claim_paths(self) -> None:
        """Writes the loop in which a thread claims paths from the shared counter, and takes them a vector at a time.

        Every thread runs this same code. The atomic addition returns the counter's old value, so each claim is a run of
        paths that no other thread has. The counter is the first word of `%control`, at `_NEXT_PATH`.
        """
        code = self.code
        per_path = {}  # the address of each array, and the length of its last axis
        for value in self._program.per_path[:-1]:
            if value.is_needed:
                per_path[value] = (self._pointer(self._word()), self._word())
        outputs = [self._word() for _ in self._program.path.results]
        with code.loop() as continue_claiming:
            claim = code.impure(f"atomicrmw add ptr %control, {self._claimed.typed} monotonic")
            first = Variable(Scalar(code, claim, _WORD, False), False)
            end = minimum(first.get() + self._claimed, self._count)
            continue_claiming(((first.get() < end) & self._may_go_on()).name)
            with code.loop() as continue_within_claim:
                continue_within_claim((first.get() < end).name)
                self._vector_of_paths(first.get(), per_path, outputs)
                first.set(first.get() + code.lanes)

    def _vector_of_paths(self, first: Scalar, per_path: dict[Value, tuple[str, Scalar]], outputs: list[Scalar]) -> None:
        """Writes the work for the vector of paths from `first` on. Lanes past the last path repeat it."""
        translator = self._translator
        index = minimum(first.astype(np.int32) + lane_numbers(self.code), self._count.astype(np.int32) - 1)
        index_value = self._program.per_path[-1]
        translator.tensors[index_value] = InRegisters(translator.spec(index_value), [index.astype(np.uint32)])
        for value, (address, columns) in per_path.items():
            translator.tensors[value] = self._per_path_input(translator.spec(value), address, columns, index)
        translator.block(self._program.path)
        for result, output in zip(self._program.path.results, outputs, strict=True):
            # `Call` passes the address 0 for a result that is not wanted.
            with self.code.only_if(output.astype(bool).name):
                self._write(translator.tensors[result], self._pointer(output), first)

    def _per_path_input(self, spec: TensorSpec, address: str, columns: Scalar, index: Scalar) -> Tensor:
        """Gathers each lane's entry from an array that has so many columns: the column `index * columns // count`."""
        # Vectors of integers have no division. The half keeps the product clear of whole numbers, despite rounding.
        share = columns.astype(np.float64) / self._count.astype(np.float64)
        column = minimum(((index.astype(np.float64) + 0.5) * share).astype(np.int32), columns.astype(np.int32) - 1)

        def element(position: Position) -> Scalar:
            return gather(self._row(address, spec, position, columns), column, spec.dtype)

        return tabulated(spec, element, _READ_COST)

    def _write(self, tensor: Tensor, address: str, first: Scalar) -> None:
        """Stores a result of the vector of paths from `first` on, in an output that has the paths on its last axis."""

        def write(position: Position) -> None:
            store(tensor[position].in_all_lanes(), self._row(address, tensor.spec, position, self._room, first))

        for_each(self.code, tensor.shape, write, _WRITE_COST)

    def _row(self, address: str, spec: TensorSpec, position: Position, length: Scalar, offset: Scalar | int = 0) -> str:
        """Returns the address of one element's entries, in an array that has `length` of them on its last axis."""
        row = as_scalar(self.code, ravelled(position, spec.shape)).astype(_WORD)
        byte_offset = (row * length + offset) * spec.dtype.itemsize
        return self.code.pure(f"getelementptr i8, ptr {address}, {byte_offset.typed}")

    def _word(self) -> Scalar:
        """Returns the next word of the call's arguments."""
        address = self.code.pure(f"getelementptr i64, ptr %words, i32 {self._words_read}")
        self._words_read += 1
        return Scalar(self.code, self.code.pure(f"load i64, ptr {address}"), _WORD, False)

    def _pointer(self, address: Scalar) -> str:
        return self.code.pure(f"inttoptr {address.typed} to ptr")

    def _may_go_on(self) -> Scalar:
        """Returns whether the call has not been abandoned. The flag is read afresh each time."""
        address = self.code.pure(f"getelementptr i64, ptr %control, i32 {_IS_ABANDONED}")
        flag = Scalar(self.code, self.code.impure(f"load volatile i64, ptr {address}"), _WORD, False)
        return flag.compare("eq", constant(self.code, 0, _WORD))
