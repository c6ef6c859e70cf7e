"""From the blocks of a `FlatProgram` to code: loops, branches, and the fusion of elementwise operations."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sdeprob.simulation.native.code import Code
from sdeprob.simulation.native.program import Block, Branch, FlatProgram, Loop, Memoised, Operation, Value
from sdeprob.simulation.native.scalars import BOOL, INDEX, Scalar, Variable, clip, constant, where
from sdeprob.simulation.native.tensors import (
    MOST_IN_REGISTERS,
    Index,
    InMemory,
    InRegisters,
    OnDemand,
    Position,
    Shape,
    Tensor,
    TensorSpec,
    clamped,
    copied,
    fill,
    for_each,
    is_unrolled,
    looping_over,
    tabulated,
)

_TABLE_ROWS = 2**12  # a power of two; a path with more steps than this computes its memoised values again


class Translator:
    """Writes the code of a program's blocks.

    `tensors` holds the code's form of each value so far. `may_go_on` writes the code that reads whether the caller is
    still waiting.
    """

    def __init__(self, code: Code, program: FlatProgram, may_go_on: Callable[[], Scalar]):
        self.tensors: dict[Value, Tensor] = {}
        self._code = code
        self._readers = program.readers
        self._may_go_on = may_go_on
        # Each memoised statement has a flag for each row of its table that is filled. They are cleared before any path.
        empty = OnDemand(TensorSpec(code, (_TABLE_ROWS,), BOOL, False), lambda _: constant(code, False, BOOL))
        self._is_filled = {statement: copied(empty) for statement in program.memoised}

    def spec(self, value: Value) -> TensorSpec:
        return TensorSpec(self._code, value.shape, value.dtype, value.varies)

    def block(self, block: Block) -> None:
        """Writes the code of a block.

        Elementwise operations on arrays wait in groups by shape, until something else needs one of their results. Each
        group is then fused into one pass over the elements, so that its intermediate arrays are never stored. A waiting
        group never reads another, since that other is written first. So the groups may be written in any order.
        """
        groups: dict[Shape, list[Operation]] = {}
        for statement in block.statements:
            if not any(output.is_needed for output in statement.outputs):
                continue
            # A nested block may read any earlier value without listing it, so all the groups are written before it.
            if not isinstance(statement, Operation):
                self._finish(groups, list(groups))
                if isinstance(statement, Loop):
                    self._loop(statement)
                elif isinstance(statement, Branch):
                    self._branch(statement)
                else:
                    self._memoised(statement)
                continue
            shape = statement.outputs[0].shape
            # An input that has no tensor yet is the output of a waiting group, which has that input's shape.
            awaited = [value.shape for value in statement.inputs if value not in self.tensors]
            if statement.elementwise_cost and shape:
                self._finish(groups, [other for other in awaited if other != shape])
                groups.setdefault(shape, []).append(statement)
            else:
                self._finish(groups, awaited)
                self._operation(statement)
        self._finish(groups, list(groups))

    def _operation(self, operation: Operation) -> None:
        """Writes one operation that is not fused with any other."""
        inputs = [self.tensors[value] for value in operation.inputs]
        specs = [self.spec(output) for output in operation.outputs]
        if operation.elementwise_cost:
            results = [InRegisters(specs[0], [operation.rule(*(tensor[()] for tensor in inputs))])]
        elif operation.gives_a_list:
            # An output that is not needed has not been analysed, and could vary.
            varies = any(spec.varies for spec in specs)
            results = operation.rule([spec._replace(varies=varies) for spec in specs], *inputs)
        else:
            results = [operation.rule(specs[0], *inputs)]
        self.tensors.update(zip(operation.outputs, results, strict=True))

    def _finish(self, groups: dict[Shape, list[Operation]], shapes: Iterable[Shape]) -> None:
        """Writes the waiting groups that have these shapes, and removes them from `groups`."""
        for shape in shapes:
            if shape in groups:
                self._fused(groups.pop(shape), shape)

    def _fused(self, operations: list[Operation], shape: Shape) -> None:
        """Computes a group an element at a time, and keeps only the results that something outside it reads.

        The operations are in their order, and each gives one array of this shape. An input is a single number, or an
        array that broadcasts to the shape. A small group is unrolled into registers, and a large one becomes a loop.
        """
        read_within = Counter(value for operation in operations for value in operation.inputs)
        outputs = [operation.outputs[0] for operation in operations]
        kept = [value for value in outputs if self._readers[value] > read_within[value]]
        inputs = {value: self.tensors[value] for value in read_within if value in self.tensors}

        def elements(position: Position) -> dict[Value, Scalar]:
            scalars = {value: tensor[position if value.shape else ()] for value, tensor in inputs.items()}
            for operation in operations:
                scalars[operation.outputs[0]] = operation.rule(*(scalars[value] for value in operation.inputs))
            return scalars

        if is_unrolled(outputs[0].size, sum(operation.elementwise_cost for operation in operations)):
            by_position = [elements(position) for position in np.ndindex(shape)]
            for value in kept:
                self.tensors[value] = InRegisters(self.spec(value), [scalars[value] for scalars in by_position])
            return
        for value, tensor in inputs.items():
            # If all the elements are the same scalar, as after a broadcast, reading any of them adds no instruction.
            if isinstance(tensor, InRegisters) and len({scalar.name for scalar in tensor.elements}) > 1:
                inputs[value] = copied(tensor)  # a loop cannot index registers
        stored = {value: InMemory(self.spec(value)) for value in kept}
        with looping_over(self._code, shape) as position:
            scalars = elements(position)
            for value, tensor in stored.items():
                tensor[position] = scalars[value]
        self.tensors.update(stored)

    def _loop(self, loop: Loop) -> None:
        """Writes a loop that turns while any lane needs to. Lanes that are done keep their values.

        A *place* is a position in `loop.outputs`: the carried values come first, and then the stacked rows of a scan.
        Every turn also tests whether the call has been abandoned, which is how Ctrl-C ends a long path.
        """
        count = len(loop.carried)
        needed = [place for place, value in enumerate(loop.carried) if value.is_needed]
        variables = {
            place: _Mutable(self.spec(loop.carried[place]), self.tensors[loop.inputs[place]]) for place in needed
        }
        stacked = {
            place: InMemory(self.spec(output))
            for place, output in enumerate(loop.outputs)
            if place >= count and output.is_needed
        }
        with self._code.loop() as continue_if:
            self.tensors.update({loop.carried[place]: variable.get() for place, variable in variables.items()})
            self.block(loop.test)
            goes_on = self.tensors[loop.test.results[0]][()]
            continue_if((goes_on.in_any_lane() & self._may_go_on()).name)
            self.block(loop.body)
            for place, rows in stacked.items():
                # Only a scan stacks rows, and one of length 0 has no `row`. All its lanes take the same turns, so
                # no lane needs to be masked here.
                if loop.row is not None:
                    _set_row(rows, self.tensors[loop.row][()], self.tensors[loop.body.results[place]])
            changed = [place for place in needed if loop.body.results[place] is not loop.carried[place]]
            # All new values are read before any variable is set, since one may be the old value of another.
            following = {
                place: _apart_from(variables.values(), self.tensors[loop.body.results[place]]) for place in changed
            }
            for place, tensor in following.items():
                variables[place].set(tensor, goes_on)
        self.tensors.update({loop.outputs[place]: variable.get() for place, variable in variables.items()})
        self.tensors.update({loop.outputs[place]: rows for place, rows in stacked.items()})

    def _branch(self, branch: Branch) -> None:
        """Writes a branch. Each case runs only if some lane takes it, and sets the outputs in those lanes."""
        index = clip(self.tensors[branch.index][()], 0, len(branch.cases) - 1)
        needed = {place: output for place, output in enumerate(branch.outputs) if output.is_needed}
        variables = {place: _Mutable(self.spec(output)) for place, output in needed.items()}
        for number, case in enumerate(branch.cases):
            is_taken = index.compare("eq", number)
            with self._code.only_if(is_taken.in_any_lane().name):
                self.block(case)
                for place, variable in variables.items():
                    variable.set(self.tensors[case.results[place]], is_taken)
        self.tensors.update({needed[place]: variable.get() for place, variable in variables.items()})

    def _memoised(self, statement: Memoised) -> None:
        """Reads the outputs from the row for these keys, after computing them if the row holds those of other keys.

        The table is a direct-mapped cache in the thread's working memory. Different keys may share a row, so each row
        stores its keys too, and a collision costs only time. For the keys `(pair, half)` the row is `2 pair + half`.
        """
        keys = [self.tensors[key][()] for key in statement.keys]
        number = constant(self._code, 0, INDEX)
        for key in keys:
            number = 2 * number + key.astype(INDEX)  # which numbers the steps of pairs in order
        row = number & (_TABLE_ROWS - 1)
        index = clamped(row, _TABLE_ROWS - 1)
        values = (*statement.keys, *statement.outputs)
        tables = {value: InMemory(self.spec(value)._replace(shape=(_TABLE_ROWS, *value.shape))) for value in values}
        is_known = self._is_filled[statement][(index,)]
        for value, key in zip(statement.keys, keys, strict=True):
            is_known = is_known & tables[value][(index,)].compare("eq", key)
        with self._code.only_if((~is_known).name):
            self.block(statement.block)
            for value, table in tables.items():
                _set_row(table, row, self.tensors[value])
            self._is_filled[statement][(index,)] = constant(self._code, True, BOOL)
        for value in statement.outputs:
            self.tensors[value] = _row_of(tables[value], index)


class _Mutable:
    """A tensor that a loop or a branch changes. With no initial value it holds zeros."""

    def __init__(self, spec: TensorSpec, initial: Tensor | None = None):
        if initial is None:
            initial = OnDemand(spec, lambda _: spec.constant(0))
        self._spec = spec
        self._variables: Sequence[Variable] = ()
        self.memory = None
        if spec.size > MOST_IN_REGISTERS:
            self.memory = copied(OnDemand(spec, initial.__getitem__))
        else:
            self._variables = [Variable(initial[position], spec.varies) for position in np.ndindex(spec.shape)]

    def get(self) -> Tensor:
        if self.memory is not None:
            return self.memory
        return InRegisters(self._spec, [variable.get() for variable in self._variables])

    def set(self, tensor: Tensor, lanes: Scalar) -> None:
        """Changes the chosen lanes. A uniform choice is known to hold wherever this runs.

        That is because the caller has already left the loop, or skipped the case, if it holds in no lane.
        """
        old = self.get()

        def element(position: Position) -> Scalar:
            return where(lanes, tensor[position], old[position]) if lanes.varies else tensor[position]

        if self.memory is not None:
            fill(self.memory, element)
        for variable, position in zip(self._variables, np.ndindex(self._spec.shape), strict=False):
            variable.set(element(position))


def _apart_from(variables: Iterable[_Mutable], tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if it may read the memory of a variable that is about to change.

    A loop that swaps two large arrays would otherwise overwrite one before reading it. An `OnDemand` tensor does not
    tell what it reads, so it is copied whenever any variable is in memory.
    """
    if isinstance(tensor, InRegisters):
        return tensor
    addresses = {variable.memory.address for variable in variables if variable.memory}
    is_apart = not addresses or (isinstance(tensor, InMemory) and tensor.address not in addresses)
    return tensor if is_apart else copied(tensor)


def _row_of(rows: InMemory, index: Index) -> Tensor:
    """Returns a copy of one row of a table."""
    return tabulated(rows.spec._replace(shape=rows.shape[1:]), lambda position: rows[(index, *position)])


def _set_row(rows: InMemory, row: Scalar, tensor: Tensor) -> None:
    """Writes a tensor into one row of a table."""
    index = clamped(row, rows.shape[0] - 1)
    for_each(row.code, tensor.shape, lambda position: rows.__setitem__((index, *position), tensor[position]))
