"""Running a loop of a jaxpr while an interpreter looks inside it, and keeps a record of what it has seen.

A value that is traced within a loop cannot leave it, except through the loop's carry. So the record is carried.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from sdeprob._tracing.jaxprs import scan_layout

LOOPS = frozenset({"scan", "while"})

Record = TypeVar("Record")
# It evaluates one of the loop's jaxprs at some inputs, and returns the results and the record with what it saw added.
Watcher: TypeAlias = Callable[[ClosedJaxpr, Sequence[jax.Array], Record], tuple[list[jax.Array], Record]]


class LoopPart(NamedTuple):
    """One jaxpr of a loop, which is its body or its condition.

    Attributes:
        places: For each of its inputs, the place among the loop's own inputs of the value that it begins from.
    """

    jaxpr: ClosedJaxpr
    places: list[int]


def parts_of(loop: JaxprEqn) -> tuple[LoopPart, LoopPart | None, range]:
    """Returns a loop's body, its condition if it has one, and the places of the carried values among its inputs.

    The body's first results are the carried values, and so are the loop's.
    """
    params = loop.params
    everything = list(range(len(loop.invars)))
    if loop.primitive.name == "scan":
        first_carried, carried_count = scan_layout(params)
        return LoopPart(params["jaxpr"], everything), None, range(first_carried, first_carried + carried_count)
    first_of_body = params["cond_nconsts"]
    carried = range(first_of_body + params["body_nconsts"], len(everything))
    body = LoopPart(params["body_jaxpr"], everything[first_of_body:])
    condition = LoopPart(params["cond_jaxpr"], [*everything[:first_of_body], *carried])
    return body, condition, carried


def run_watched(
    loop: JaxprEqn,
    inputs: Sequence[jax.Array],
    watch: Watcher[Record],
    record: Record,
    may_go_on: Callable[[Record], jax.Array] | None = None,
) -> tuple[list[jax.Array], Record]:
    """Returns the results of a `scan` or a `while`, and the record after its last turn.

    The record must keep its structure, shapes and dtypes. A `while` also ends once `may_go_on` gives false.
    """
    body, condition, carried = parts_of(loop)
    first_carry = list(inputs[carried.start : carried.stop])

    def arguments_of(part: LoopPart, carry: Sequence[jax.Array], rows: Sequence[jax.Array] = ()) -> list[jax.Array]:
        current = [*inputs[: carried.start], *carry, *rows]
        return [current[place] for place in part.places]

    if condition is None:

        def scan_turn(state: tuple[list[jax.Array], Record], rows: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
            carry, record = state
            outputs, record = watch(body.jaxpr, arguments_of(body, carry, rows), record)
            return (outputs[: len(carried)], record), outputs[len(carried) :]

        options = {name: loop.params[name] for name in ("length", "reverse")}
        (carry, record), stacked = lax.scan(scan_turn, (first_carry, record), list(inputs[carried.stop :]), **options)
        return [*carry, *stacked], record

    # The condition is evaluated at the end of each turn, since only there can the record take what it shows.
    def tested(carry: list[jax.Array], record: Record) -> tuple[jax.Array, list[jax.Array], Record]:
        (goes_on,), record = watch(condition.jaxpr, arguments_of(condition, carry), record)
        if may_go_on is not None:
            goes_on &= may_go_on(record)
        return goes_on, carry, record

    def while_turn(state: tuple[jax.Array, list[jax.Array], Record]) -> tuple[jax.Array, list[jax.Array], Record]:
        _, carry, record = state
        return tested(*watch(body.jaxpr, arguments_of(body, carry), record))

    _, carry, record = lax.while_loop(lambda state: state[0], while_turn, tested(first_carry, record))
    return carry, record
