"""The arrays of a file, for the fields that hold a scattered basis. Their names are part of the format."""

from typing import Any

import jax
import numpy as np

from sdeprob.laws import files
from sdeprob.problem.state import Period
from sdeprob.solvers.bellman.basis import Coordinates, Ridges, ScatteredBasis


def named_leaves(prefix: str, tree: Any) -> dict[str, Any]:
    """Returns each array of a pytree, under its path, as in `generator_levels_0_moments`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path, simple=True, separator="_"): leaf for path, leaf in leaves}


def region_arrays(axes: tuple[np.ndarray, ...], basis: ScatteredBasis) -> dict[str, Any]:
    """Returns the arrays of a table's axes, and of the basis' periods, which are none of its leaves."""
    arrays = {f"axis_{axis}_nodes": nodes for axis, nodes in enumerate(axes)}
    periods = basis.coordinates.periods
    return arrays | {f"period_{number}": np.array(period, float) for number, period in enumerate(periods)}


def restored_axes(arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    return tuple(arrays[f"axis_{axis}_nodes"] for axis in range(len(files.under("axis_", arrays))))


def restored_basis(own: dict[str, np.ndarray], arrays: dict[str, np.ndarray]) -> ScatteredBasis:
    """Returns a basis from its `own` arrays, which are named by their paths within it, and from all of the file's."""
    periods = tuple(
        Period(int(component), float(low), float(high))
        for component, low, high in files.under("period_", arrays).values()
    )
    coordinates = Coordinates(**files.under("coordinates_", own), periods=periods)
    return ScatteredBasis(coordinates, own["pilot"], Ridges(**files.under("ridges_", own)))
