"""Finding the work in a loop that depends on its counters alone, such as a step's length, its root and its discount.

Every vector of paths would repeat that work, which in a simple model is most of a step. So a thread keeps its results
in a table, by the values of the counters. That covers a user's own functions of time as well as the engine's.
"""

from sdeprob.simulation.native.program import Block, Branch, Loop, Memoised, Operation, Program, Step, Value
from sdeprob.simulation.native.tensors import MOST_IN_REGISTERS

_LEAST_COST = 16  # instructions, below which looking results up is no quicker than computing them

# For each value that is a function of uniform integers which loops carry, and of nothing else that changes: those.
_Counters = dict[Value, tuple[Value, ...]]


def memoise(program: Program) -> None:
    """Gathers such work into one step at the start of each loop's body."""
    _within(program.path, 1, program, {})


def _within(block: Block, depth: int, program: Program, counters: _Counters) -> list[Step]:
    """Visits a block and those inside it, and returns its steps that depend on counters alone."""
    found = []
    for step in block.steps:
        outputs = [output for output in step.outputs if output.is_needed]
        inputs = _inputs(step, depth)
        is_small = all(output.size <= MOST_IN_REGISTERS and not output.varies for output in outputs)
        if outputs and is_small and all(value.depth == 0 or value in counters for value in inputs):
            own = tuple(dict.fromkeys(counter for value in inputs for counter in counters.get(value, ())))
            counters.update(dict.fromkeys(outputs, own))
            found.append(step)
        elif outputs and isinstance(step, Branch):
            for case in step.cases:
                _within(case, depth + 1, program, counters)
        elif outputs and isinstance(step, Loop):
            for value in step.carried:
                if value.dtype.kind in "iu" and not value.shape and not value.varies:
                    counters[value] = (value,)
            _gather(step.body, _within(step.body, depth + 1, program, counters), program, counters)
    return found


def _gather(body: Block, steps: list[Step], program: Program, counters: _Counters) -> None:
    if sum(map(_cost, steps)) < _LEAST_COST:
        return
    outputs = [output for step in steps for output in step.outputs if output.is_needed]
    read_within = [value for step in steps if isinstance(step, Operation) for value in step.inputs]
    kept = [value for value in outputs if program.readers[value] > read_within.count(value)]
    keys = sorted(dict.fromkeys(key for value in outputs for key in counters[value]), key=lambda key: key.depth)
    program.memoised.append(Memoised(keys, Block(False, steps), kept))
    body.steps = [program.memoised[-1], *(step for step in body.steps if step not in steps)]


def _inputs(step: Step, depth: int) -> list[Value]:
    """Returns the values that the step reads from its own block, which has this depth, and from those around it."""
    if isinstance(step, Operation):
        return step.inputs
    pending = [source for output in step.outputs if output.is_needed for source in output.sources]
    seen = dict.fromkeys(pending)
    while pending:
        value = pending.pop()
        if value.depth > depth:
            pending += [source for source in value.sources if source not in seen]
            seen.update(dict.fromkeys(value.sources))
    return [value for value in seen if value.depth <= depth]


def _cost(step: Step) -> int:
    return step.elementwise_cost * step.outputs[0].size if isinstance(step, Operation) else _LEAST_COST
