"""The interface that every likelihood offers to the samplers and to the checks of a fit."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array

Params: TypeAlias = Mapping[str, Array]  # a parameter that varies between series has a first axis for the series
Steps: TypeAlias = int | Array  # the resolution of a likelihood, which is static under `jit` if it is an int

HIDDEN = "<hidden>"  # the key, among the parameters, of the vector of hidden states that are sampled with them


class OneStepPredictions(NamedTuple):
    """What one draw of the parameters predicts of each row of the data, from the rows before it."""

    terms: Float[Array, "... row"]  # the log likelihood of the row
    draws: Float[Array, "... row column"]  # a draw from the row's predictive law
    scores: Float[Array, "... row column"]  # the row's normal scores, which are standard normal if the model is right
    states: Float[Array, "... row d"]  # a draw of the state, given this row and those before it


class Likelihood(eqx.Module):
    """The likelihood of some data, as a function of the parameters and of a resolution, `steps`.

    `steps` says how finely the model is solved: for series it is the number of time steps in each piece of a gap, and
    for exits a factor on the forward equation's grid. A term is one row's contribution to the log likelihood.

    Attributes:
        method: The words by which `Fit.method` names it.
        step_counts: The values of `steps` that are tried in turn, until one is fine enough.
        first_steps: The value of `steps` at which the search for the posterior's peak begins.
        takes_traced_steps: Whether `steps` may be an array, so that another value compiles nothing anew.
        moves: The number of Metropolis moves for each draw, if the posterior is sampled without gradients.
        samples_states: Whether the hidden states of all rows are sampled with the parameters. The posterior then has no
            peak, and the terms are not those of the data alone.
    """

    method: ClassVar[str]
    step_counts: ClassVar[tuple[int, ...]] = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
    first_steps: ClassVar[int] = 4
    takes_traced_steps: ClassVar[bool] = True
    moves: ClassVar[int] = 2
    samples_states: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def priors(self) -> dict[str, Any]:
        """The priors of the parameters that it reads."""

    @property
    def hidden(self) -> int:
        """The number of hidden values of the state that are sampled with the parameters."""
        return 0

    @property
    def is_costly(self) -> bool:
        """Whether a gradient takes several milliseconds. The search is then shorter, and may avoid gradients."""
        return False

    @abc.abstractmethod
    def terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        """Returns the log likelihood of each row, given the rows before it."""

    @abc.abstractmethod
    def predicted(self, params: Params, steps: Steps, key: jax.Array) -> OneStepPredictions:
        """Returns the same terms, with a prediction and the residuals of each row."""

    def adapted(self, params: Params) -> Self:
        """Returns the likelihood with its grid, if it has one, placed to suit these parameters."""
        return self

    def unadapted_terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        """Returns `terms` by a way that stays accurate far from the parameters to which the grid was adapted."""
        return self.terms(params, steps)


def split_params(
    params: Params, varying: tuple[str, ...], series_of_row: Int[Array, " row"]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the parameters that all rows share, and then those in `varying` with their value for each row."""
    shared = {name: value for name, value in params.items() if name not in varying}
    by_row = {name: params[name][series_of_row] for name in varying}
    return shared, by_row
