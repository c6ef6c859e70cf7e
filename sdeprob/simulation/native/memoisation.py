"""Finding the work in a loop that depends on its counters alone, such as a step's length, its root and its discount.

Every vector of paths would repeat that work, which in a simple model is most of a step. So a thread keeps its results
in a table, by the values of the counters. That covers a user's own functions of time as well as the engine's.
"""

from sdeprob.simulation.native.program import Block, Branch, FlatProgram, Loop, Memoised, Operation, Statement, Value
from sdeprob.simulation.native.tensors import MOST_IN_REGISTERS

_LEAST_COST = 16  # instructions, below which looking results up is no quicker than computing them

# A counter is a uniform integer that a loop carries. This maps each value that is a function of counters, and of
# nothing else that changes, to those counters.
_Counters = dict[Value, tuple[Value, ...]]


def memoise(program: FlatProgram) -> None:
    """Gathers the work that depends on counters alone into one `Memoised` statement, at the start of each loop."""
    _visit(program.path, 1, program, {})


def _visit(block: Block, depth: int, program: FlatProgram, counters: _Counters) -> list[Statement]:
    """Memoises the loops within a block, and returns the block's own statements that depend on counters alone.

    It adds what it learns to `counters`. Only a loop's body gathers the returned statements. Those in a branch stay
    where they are, and only the loops within it are memoised. `depth` is the block's, which is 1 for `program.path`.
    """
    memoisable = []
    for statement in block.statements:
        outputs = _needed_outputs(statement)
        if not outputs:
            continue
        inputs = _inputs(statement, depth)
        # A table has thousands of rows for each output, and serves every vector of paths that the thread takes.
        is_small_and_uniform = all(output.size <= MOST_IN_REGISTERS and not output.varies for output in outputs)
        # A value of depth 0 is computed once, before any path, and so never changes.
        reads_only_counters = all(value.depth == 0 or value in counters for value in inputs)
        if is_small_and_uniform and reads_only_counters:
            counters.update(dict.fromkeys(outputs, _counters_of(inputs, counters)))
            memoisable.append(statement)
        elif isinstance(statement, Branch):
            for case in statement.cases:
                _visit(case, depth + 1, program, counters)
        elif isinstance(statement, Loop):
            # A counter need not count up by 1: a row is used again only if its keys are equal.
            for value in statement.carried:
                if value.dtype.kind in "iu" and not value.shape and not value.varies:
                    counters[value] = (value,)
            in_body = _visit(statement.body, depth + 1, program, counters)
            _gather(statement.body, in_body, program, counters)
    return memoisable


def _gather(body: Block, statements: list[Statement], program: FlatProgram, counters: _Counters) -> None:
    """Replaces these statements of a loop's body by a `Memoised` one, if they cost enough for that to pay."""
    if sum(map(_cost, statements)) < _LEAST_COST:
        return
    outputs = []
    read_within = []
    for statement in statements:
        outputs += _needed_outputs(statement)
        if isinstance(statement, Operation):
            read_within += statement.inputs
    read_outside = [value for value in outputs if program.readers[value] > read_within.count(value)]
    # The outermost counter comes first, which `Translator._memoised` relies on to give steps different rows.
    keys = sorted(_counters_of(outputs, counters), key=lambda key: key.depth)
    memoised = Memoised(keys, Block(repeats=False, statements=statements), read_outside)
    program.memoised.append(memoised)
    # The statements read only counters, values from outside the loop and each other, so they may run first.
    others = [statement for statement in body.statements if statement not in statements]
    body.statements = [memoised, *others]


def _counters_of(values: list[Value], counters: _Counters) -> tuple[Value, ...]:
    """Returns each counter that any of the values depends on, once, in the order in which they are met."""
    with_repeats: list[Value] = []
    for value in values:
        with_repeats += counters.get(value, ())
    return tuple(dict.fromkeys(with_repeats))


def _needed_outputs(statement: Statement) -> list[Value]:
    return [output for output in statement.outputs if output.is_needed]


def _inputs(statement: Statement, depth: int) -> list[Value]:
    """Returns the values that a statement reads from its own block, which has this depth, and from those around it.

    A loop or a branch does not list them. They are found by following the sources of its outputs back through its inner
    blocks, whose values are deeper.
    """
    if isinstance(statement, Operation):
        return statement.inputs
    pending = []
    for output in _needed_outputs(statement):
        pending += output.sources
    seen = dict.fromkeys(pending)  # a set that keeps its order
    while pending:
        value = pending.pop()
        if value.depth > depth:
            pending += [source for source in value.sources if source not in seen]
            seen.update(dict.fromkeys(value.sources))
    return [value for value in seen if value.depth <= depth]


def _cost(statement: Statement) -> int:
    """Returns a rough number of instructions. A loop or a branch always counts as enough to memoise."""
    if isinstance(statement, Operation):
        return statement.elementwise_cost * statement.outputs[0].size
    return _LEAST_COST
