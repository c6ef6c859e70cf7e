"""Laws at a lattice of times and starts, and between them."""

from typing import NamedTuple

import numpy as np

from sdeprob.fields.blending import blended
from sdeprob.grid.mesh import stencil
from sdeprob.laws import files
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative

_BLOCK = 1024  # laws blended at a time
_WORST = 1e6  # stands for an infinite error, which cannot be interpolated


class Table(NamedTuple):
    """The first axis is time.

    Attributes:
        breaks: For each axis, the places across which a law may not be smooth.
    """

    axes: tuple[np.ndarray, ...]
    breaks: tuple[np.ndarray, ...]
    laws: QuantileFunction
    errors: np.ndarray

    def at(self, points: np.ndarray) -> tuple[QuantileFunction, np.ndarray, np.ndarray]:
        """The law at each row; its error as solved; and the error of interpolating."""
        between = sum(not np.isin(column, axis).all() for column, axis in zip(points.T, self.axes, strict=True))
        blocks = np.array_split(points, len(points) * 4**between // _BLOCK + 1)
        laws, solved, added = zip(*map(self._block, blocks), strict=True)
        law = concatenated(laws)
        return law, relative(np.concatenate(solved), law.scale()), relative(np.concatenate(added), law.scale())

    def variables(self) -> files.Variables:
        dims = [f"axis_{axis}" for axis in range(len(self.axes))]
        variables = {**files.law_arrays(self.laws, dims), "error": (dims, self.errors)}
        for dim, nodes, breaks in zip(dims, self.axes, self.breaks, strict=True):
            variables[f"{dim}_nodes"] = ([dim], nodes)
            variables[f"{dim}_is_break"] = ([dim], np.isin(nodes, breaks).astype("i1"))
        return variables

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Table":
        axes = tuple(arrays[f"axis_{axis}_nodes"] for axis in range(arrays["error"].ndim))
        breaks = tuple(nodes[arrays[f"axis_{axis}_is_break"] > 0] for axis, nodes in enumerate(axes))
        return cls(axes, breaks, QuantileFunction(arrays["edges"], arrays["low"], arrays["high"]), arrays["error"])

    def _block(self, points: np.ndarray) -> tuple[QuantileFunction, np.ndarray, np.ndarray]:
        stencils = [_weights(*each) for each in zip(self.axes, self.breaks, points.T, strict=True)]
        count = len(stencils)
        where = tuple(
            index.reshape(len(points), *(-1 if other == axis else 1 for other in range(count)))
            for axis, (index, _, _) in enumerate(stencils)
        )
        laws = self.laws.map(lambda array: array[where])
        errors = np.array([np.minimum(self.errors[where], _WORST) * laws.scale(), np.zeros(laws.batch_shape)])
        for axis in reversed(range(count)):
            weights, cruder = (array.reshape(len(points), *[1] * axis, -1) for array in stencils[axis][1:])
            errors = (abs(weights) * errors).sum(-1) / abs(weights).sum(-1)
            if weights.shape[-1] == 1:
                laws = laws.map(lambda array: array[..., 0, :])
            else:
                laws, added = blended(laws, weights, cruder)
                errors[1] += added
        return laws, errors[0], errors[1]


def _weights(axis: np.ndarray, breaks: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices of nearby nodes, their cubic weights, and their quadratic ones."""
    if np.isin(places, axis).all():
        return np.searchsorted(axis, places)[:, None], np.ones((len(places), 1)), np.ones((len(places), 1))
    (index, weights), (fewer, cruder) = (stencil(axis, breaks, places, width) for width in (4, 3))
    slots = (fewer - index[:, :1])[..., None] == np.arange(4)
    return index, weights, (cruder[..., None] * slots).sum(1)
