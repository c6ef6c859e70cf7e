"""A computed law, together with what is known of its error."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import Sample

DEFAULT_TOL = 0.01  # of the law's spread, as `distance` measures errors
_MOST_LABEL_COMPONENTS = 3  # of the state, in the label of a start


class ConditionalLaws(eqx.Module):
    """The conditional law of the return, given each of some draws of the uncertain parameters.

    Attributes:
        params: The draws of each parameter, with the shape `batch + (draw,) + the parameter's shape`.
        cells: Each conditional law, as the sorted means of cells of equal mass.
        share: The share of the return's whole variance that the parameters explain.
        plates: For a parameter that was drawn within plates, the plate of each of its axes, or "" where there is none.
    """

    params: dict[str, Array]
    cells: Float[Array, "*batch draw cell"]
    share: Float[Array, " *batch"]
    plates: tuple[tuple[str, tuple[str, ...]], ...] = eqx.field(static=True, default=())


class Parts(eqx.Module):
    """The return from each key of rewards that are dicts.

    Attributes:
        names: The keys.
        estimates: The law of each key's return. Their draws are from the same paths, in the same order.
        coarse: Each key's return on the first of those paths, simulated with time steps twice as long.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    estimates: tuple["Estimate", ...]
    coarse: Float[Array, "*batch part draw"]


class Estimate(eqx.Module):
    """A batch of computed laws, one for each start, with their errors. Every array has the batch's axes first.

    A cell is one linear piece of a quantile function, as `QuantileFunction` defines it. A flow is a solver that
    represents a law by particles of equal mass, and moves them.

    Attributes:
        law: The laws.
        bias: How far each source of bias, such as the time step, may have moved each cell of the law, in the return's
            units. A statistic's error bar is found by moving the cells so far, for one source at a time.
        error: The estimated error from all sources, in the measure that `tol` bounds.
        converged: Whether `error` met the tolerance.
        draws: The unsorted draws, where the law was made from draws. Of very many, only the first are kept.
        starts: The flat state from which each law starts.
        names: The names of the flat state's components.
        particles: The sorted particles, where a flow made the law.
        sample: How the law was sampled, if it was.
        by_draw: The conditional laws, where parameters are uncertain.
        target: The `repr` of the statistic that `error` is about, if it is not about the whole law.
        given_values: The number of draws or quantiles, where a user gave them. A convergence study reads it, since
            the law may have pooled them into fewer cells.
        unfinished: The share of paths that were still going when they were cut.
        error_unit: With `atol` or `rtol`, the factor that turns `error` into the target's error bar.
        parts: The return from each key, where rewards are dicts.
    """

    law: QuantileFunction
    bias: Float[Array, "*batch source cell"]
    error: Float[Array, " *batch"]
    converged: Bool[Array, " *batch"]
    draws: Float[Array, "*batch draw"] | None
    starts: Float[Array, "*batch d"]
    names: tuple[str, ...] = eqx.field(static=True)
    particles: Float[Array, "*batch particle"] | None = None
    sample: Sample | None = None
    by_draw: ConditionalLaws | None = None
    target: str | None = eqx.field(static=True, default=None)
    given_values: int | None = eqx.field(static=True, default=None)
    unfinished: Float[Array, " *batch"] | None = None
    error_unit: Float[Array, " *batch"] | None = None
    parts: Parts | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return self.law.batch_shape

    @property
    def reported_error(self) -> Float[Array, " *batch"]:
        """The error that users see: with `atol` or `rtol` the target's bar in its own units, and otherwise `error`."""
        return self.error if self.error_unit is None else self.error * self.error_unit

    @property
    def draw_count(self) -> int | None:
        """The number of draws behind each law, or `None` if it was not sampled."""
        return None if self.sample is None else self.sample.count

    def in_numpy(self) -> "Estimate":
        """Returns the same estimate with every array in NumPy, and in float64 unless it is boolean."""
        return jax.tree.map(lambda array: np.asarray(array, bool if array.dtype == bool else float), self)

    def reshape(self, shape: tuple[int, ...]) -> "Estimate":
        """Returns the same laws as a batch of this shape."""
        batch_axes = len(self.shape)
        return jax.tree.map(lambda array: array.reshape(shape + array.shape[batch_axes:]), self)

    def select(self, index: Any) -> "Estimate":
        """Returns the laws that any NumPy index picks from the batch. The index cannot reach an array's other axes."""
        size = math.prod(self.shape)
        # The index is applied to the laws' flat positions. On the arrays themselves, an index such as `[..., 0]` would
        # pick along their cells or draws.
        positions = namespace(index).arange(size).reshape(self.shape)[index]
        flat = self.reshape((size,))
        return jax.tree.map(lambda array: namespace(array, positions).asarray(array)[positions], flat)

    def start_labels(self) -> list[str]:
        """Returns a short text for each start, such as `"x=1, v=0.04"`.

        It names the first few components in which the starts differ, or the first component if they are all equal.
        """
        starts = self.starts.reshape(-1, len(self.names))
        varying = np.flatnonzero(np.ptp(starts, axis=0) > 0).tolist()
        shown = varying[:_MOST_LABEL_COMPONENTS] if varying else [0]
        labels = []
        for start in starts:
            labels.append(", ".join(f"{self.names[component]}={start[component]:.6g}" for component in shown))
        return labels
