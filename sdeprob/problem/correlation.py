"""From a declared correlation to the matrix that mixes independent Brownian motions."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array, divide, is_traced, namespace, root
from sdeprob._runtime.labels import aligned, is_pandas, labels_of, order_of, squared_up
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.state import Layout

MOST_CORRELATED = 2**12
_ROUNDING = 1e-6  # a matrix computed in float32 is off by about this much


def declared_correlation(correlation: Any, layout: Layout, diffusion: Any) -> Any:
    """As stored. JAX sorts keys, and cannot sort pairs that mix names and indices."""
    motions = labels_of(diffusion, 1) if is_pandas(diffusion) and diffusion.ndim == 2 else ()
    correlation = _unlabelled(correlation, Layout((), ((len(motions),),), labels=motions) if motions else layout)
    if isinstance(correlation, Mapping):
        for pair in correlation:
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise ModelError(f"correlation's keys must be pairs, such as ('s', 'v'); got {pair!r}.")
        if len({isinstance(name, str) for pair in correlation for name in pair}) > 1:
            raise ModelError("correlation's keys must all use names, or all use indices.")
    return values.coefficient("correlation", correlation)


def mixing_matrix(correlation: Any, layout: Layout | None, noisy: Sequence[int], rows: int) -> Array | None:
    """A `(rows, len(noisy))` matrix `L` with `L Lᵀ` the correlation, or `None` for the identity.

    `noisy` lists the rows that have a Brownian motion. `layout` is given if rows are components.
    """
    if correlation is None and len(noisy) == rows:
        return None
    if rows * len(noisy) > MOST_CORRELATED**2:
        cause = "diffusion leaves some components out" if correlation is None else "correlation is given"
        raise ModelError(
            f"Since {cause}, {len(noisy):,} Brownian motions are mixed into {rows:,} components, and the limit is "
            f"{MOST_CORRELATED:,} by {MOST_CORRELATED:,}. Give diffusion as a matrix with a few columns, or for every "
            "component."
        )
    placed = 1.0 * (np.arange(rows)[:, None] == np.array(noisy))
    if correlation is None:
        return placed
    correlation = _unlabelled(correlation, layout or Layout((), ((rows,),)))
    if len(noisy) < 2:
        raise ModelError(f"correlation needs two or more Brownian motions, and diffusion gives {len(noisy)}.")
    if isinstance(correlation, Mapping):
        matrix = _from_pairs(correlation, layout or Layout((), ((rows,),)), noisy)
    else:
        matrix = _from_array(values.numbers("correlation", correlation), noisy, rows)
    factor = cholesky(matrix) if is_traced(matrix) else _checked_factor(matrix)
    return factor if len(noisy) == rows else placed @ factor


def _unlabelled(correlation: Any, layout: Layout) -> Any:
    """A DataFrame as a matrix in the state's order, or as pairs if it names only some components."""
    if not is_pandas(correlation) or correlation.ndim != 2:
        return correlation
    frame = squared_up(correlation)
    names = layout.labels or (layout.names if layout.keys else ())
    if not labels_of(frame) and len(frame) == len(frame.columns):
        frame = frame.set_axis(frame.columns)
    given = labels_of(frame)
    if not (given and set(given) < set(names)) or order_of(given, names):
        return aligned("correlation", aligned("correlation", frame, names), names, 1).to_numpy()
    matrix = values.numbers("correlation", frame)
    _checked_factor(matrix)
    places = [names.index(label) for label in given]
    return {(places[row], places[column]): matrix[row, column] for row in range(len(given)) for column in range(row)}


def _from_pairs(pairs: Mapping[Any, Any], layout: Layout, noisy: Sequence[int]) -> Array:
    identity = np.eye(len(noisy))
    matrix = identity
    seen = set()
    for pair, value in pairs.items():
        components = frozenset(layout.component("correlation", name) for name in pair)
        if len(components) < 2 or components in seen:
            raise ModelError(f"correlation repeats {pair!r}: give each pair of different components once.")
        if not components <= set(noisy):
            raise ModelError(f"correlation names {pair!r}, but diffusion leaves one of them without noise.")
        seen.add(components)
        entry = np.outer(*(identity[noisy.index(component)] for component in components))
        matrix = matrix + values.number(f"correlation[{pair!r}]", value) * (entry + entry.T)
    return matrix


def _from_array(array: Array, noisy: Sequence[int], rows: int) -> Array:
    count = len(noisy)
    if array.ndim == 0:
        if not is_traced(array) and not -1 / (count - 1) - _ROUNDING <= array <= 1:
            least = "-1" if count == 2 else f"-1/{count - 1} = {-1 / (count - 1):.3g}"
            raise ModelError(
                f"correlation is {array:g}, but one shared by every pair of {count} Brownian motions "
                f"must be at least {least}, and at most 1."
            )
        return np.eye(count) + array * (1 - np.eye(count))
    if array.shape == (rows, rows):
        return array[np.ix_(noisy, noisy)]
    if array.shape != (count, count):
        raise ModelError(f"correlation has shape {array.shape}: give a number or a {rows} by {rows} matrix.")
    return array


def _checked_factor(matrix: np.ndarray) -> np.ndarray:
    if np.abs(matrix - matrix.T).max() > _ROUNDING or np.abs(np.diag(matrix) - 1).max() > _ROUNDING:
        raise ModelError("correlation must be symmetric, with ones on its diagonal. Scales go in diffusion.")
    with contextlib.suppress(np.linalg.LinAlgError):  # it may be singular, and still possible
        if np.diag(factor := np.linalg.cholesky(matrix)).min() > 1e-6:
            return factor
    least = np.linalg.eigvalsh(matrix)[0]
    if least < -_ROUNDING:
        raise ModelError(
            f"correlation is impossible: it has the negative eigenvalue {least:.3g}. Move its entries towards 0."
        )
    return cholesky(matrix)


def cholesky(matrix: Array) -> Array:
    """A factor that exists for singular matrices too, and gives equal rows to equal motions."""
    columns = []
    for index in range(len(matrix)):
        pivot = matrix[index, index]
        columns.append(divide(matrix[:, index], root(pivot * (pivot > 1e-12))))
        matrix = matrix - columns[-1][:, None] * columns[-1]
    return namespace(matrix).stack(columns, axis=1)
