"""What sampling and checking ask of any likelihood."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx

from sdeprob._runtime.arrays import Array

Params = dict[str, Array]  # one that varies has a first axis for the series


class Predicted(NamedTuple):
    """For one draw of the parameters. Each row is predicted from those before it."""

    terms: Array  # [row]: of the log likelihood
    draws: Array  # [row, column]
    scores: Array  # [row, column]: standard normal, if the model is right
    states: Array  # [row, component]: a draw of the state, given the rows so far


class Likelihood(eqx.Module):
    """Its `steps` set its resolution. Where `has_loop` is true they may be an array, which compiles nothing anew."""

    ladder: ClassVar[tuple[int, ...]] = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
    first_steps: ClassVar[int] = 4
    has_loop: ClassVar[bool] = True
    is_costly: ClassVar[bool] = False  # whether a gradient takes several milliseconds
    moves: ClassVar[int] = 2  # for each draw, if it is sampled without one
    method: ClassVar[str]

    @abc.abstractmethod
    def terms(self, params: Params, steps: Any) -> Array:
        """Of the log likelihood, one for each row."""

    @abc.abstractmethod
    def predicted(self, params: Params, steps: Any, key: Array) -> Predicted: ...

    def adapted(self, params: Params) -> Self:
        """With any grid laid out for these parameters."""
        return self

    def unadapted_terms(self, params: Params, steps: Any) -> Array:
        """Which hold however far the parameters are from those of the grid."""
        return self.terms(params, steps)


def of_each_row(params: Params, varying: tuple[str, ...], series: Array) -> tuple[Params, Params]:
    """The parameters that all rows share, and the others with a last axis for the rows."""
    shared = {name: value for name, value in params.items() if name not in varying}
    return shared, {name: params[name][series] for name in varying}
