"""From a declared correlation to the matrix that mixes independent Brownian motions."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, is_traced, namespace, root
from sdeprob._runtime.labels import aligned, as_pandas, columns_in_row_order, is_pandas, labels_of
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.state import Layout

MOST_CORRELATED = 2**12  # the mixing matrix is dense, and may have as many entries as a square one with this side
_ROUNDING = 1e-6  # a matrix computed in float32 is off by about this much
_LEAST_PIVOT = 1e-12  # a Cholesky pivot, which is a conditional variance, counts as 0 unless it is above this


def declared_correlation(correlation: Any, layout: Layout, diffusion: Any) -> Any:
    """Returns the stored form of a model's `correlation`.

    The labels of a DataFrame are those of the state, or those of the columns of `diffusion` if that is a DataFrame.
    """
    motions = labels_of(diffusion, axis=1) if is_pandas(diffusion) and diffusion.ndim == 2 else ()
    if motions:
        layout = Layout(keys=(), shapes=((len(motions),),), labels=motions)
    correlation = _unlabelled(correlation, layout)
    if isinstance(correlation, Mapping):
        _check_pairs(correlation)
    return values.coefficient("correlation", correlation)


def mixing_matrix(
    correlation: Any, layout: Layout | None, noisy: Sequence[int], rows: int
) -> Float[Array, "row motion"] | None:
    """Returns a matrix `L` for which `L Lᵀ` is the correlation of the noisy rows, or `None` if no mixing is needed.

    The rows are driven by `L dW`, for independent motions `W`. So `L` is needed even with no correlation if only some
    rows have noise: for three rows and `noisy=[0, 2]` it is `[[1, 0], [0, 0], [0, 1]]`.

    Args:
        correlation: A number for every pair, a matrix, a dict of pairs, or `None` for independence.
        layout: That of the state, if the rows are its components. With `None` they are a diffusion matrix's columns.
        noisy: The rows that have a Brownian motion. `L` has a column for each, and its other rows are 0.
        rows: The number of rows.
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
    # Column `j` of this matrix has a 1 in the row of the `j`th Brownian motion.
    embedding = (np.arange(rows)[:, None] == np.array(noisy)).astype(float)
    if correlation is None:
        return embedding

    if layout is None:
        layout = Layout(keys=(), shapes=((rows,),))
    correlation = _unlabelled(correlation, layout)
    if len(noisy) < 2:
        raise ModelError(f"correlation needs two or more Brownian motions, and diffusion gives {len(noisy)}.")
    if isinstance(correlation, Mapping):
        matrix = _from_pairs(correlation, layout, noisy)
    else:
        matrix = _from_array(values.numbers("correlation", correlation), noisy, rows)
    # A traced matrix has no values to check.
    factor = cholesky(matrix) if is_traced(matrix) else _checked_factor(matrix)
    return factor if len(noisy) == rows else embedding @ factor


def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Returns a factor `L` of a positive semidefinite matrix, with `L Lᵀ = matrix`, by the outer-product method.

    A pivot of 0 gives a column of zeros. So unlike LAPACK's factor, this one exists for singular matrices too, and
    perfectly correlated motions get equal rows.
    """
    columns = []
    for index in range(len(matrix)):
        pivot = matrix[index, index]
        pivot = namespace(pivot).where(pivot > _LEAST_PIVOT, pivot, 0)
        column = divide(matrix[:, index], root(pivot))
        columns.append(column)
        matrix = matrix - column[:, None] * column
    return namespace(matrix).stack(columns, axis=1)


def _check_pairs(pairs: Mapping[Any, Any]) -> None:
    """Refuses keys that are not pairs. JAX sorts a dict's keys, so they may not mix names and indices either."""
    for pair in pairs:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ModelError(f"correlation's keys must be pairs, such as ('s', 'v'); got {pair!r}.")
    is_name = [isinstance(member, str) for pair in pairs for member in pair]
    if any(is_name) and not all(is_name):
        raise ModelError("correlation's keys must all use names, or all use indices.")


def _unlabelled(correlation: Any, layout: Layout) -> Any:
    """Returns a DataFrame as a matrix in the layout's order, or as a dict of pairs if it names only some components.

    Any other value is returned as it is. For a state labelled `a, b, c`, a frame over `a` and `c` gives
    `{(2, 0): value}`, so `b` is independent of both.
    """
    correlation = as_pandas(correlation)
    if not is_pandas(correlation) or correlation.ndim != 2:
        return correlation
    frame = columns_in_row_order(correlation)
    if not labels_of(frame) and len(frame) == len(frame.columns):
        frame = frame.set_axis(frame.columns)  # rows without labels take those of the columns
    labels = labels_of(frame)
    names = layout.labels
    if not names and layout.keys:
        names = layout.names

    names_only_some = bool(labels) and set(labels) < set(names)
    if not names_only_some:
        frame = aligned("correlation", frame, names, axis=0)
        frame = aligned("correlation", frame, names, axis=1)
        return frame.to_numpy()

    matrix = values.numbers("correlation", frame)
    _checked_factor(matrix)  # the pairs below leave out the diagonal and the upper triangle, so those are checked now
    components = [names.index(label) for label in labels]
    pairs = {}
    for row in range(len(labels)):
        for column in range(row):
            pairs[components[row], components[column]] = matrix[row, column]
    return pairs


def _from_pairs(pairs: Mapping[Any, Any], layout: Layout, noisy: Sequence[int]) -> Float[Array, "motion motion"]:
    """Returns the correlation matrix of the noisy components, in which pairs that are not listed have 0."""
    identity = np.eye(len(noisy))
    matrix: Array = identity
    seen = set()
    for pair, value in pairs.items():
        components = frozenset(layout.component("correlation", name) for name in pair)
        if len(components) < 2 or components in seen:
            raise ModelError(f"correlation repeats {pair!r}: give each pair of different components once.")
        if not components <= set(noisy):
            raise ModelError(f"correlation names {pair!r}, but diffusion leaves one of them without noise.")
        seen.add(components)
        # The value may be traced, so it is added by arithmetic, and not assigned.
        row, column = (noisy.index(component) for component in components)
        indicator = np.outer(identity[row], identity[column])
        matrix = matrix + values.number(f"correlation[{pair!r}]", value) * (indicator + indicator.T)
    return matrix


def _from_array(array: Array, noisy: Sequence[int], rows: int) -> Float[Array, "motion motion"]:
    """Returns the correlation matrix of the noisy rows, from one number, or a matrix for all rows or just for those."""
    count = len(noisy)
    if array.ndim == 0:
        least = -1 / (count - 1)  # below this, the matrix has a negative eigenvalue
        if not is_traced(array) and not least - _ROUNDING <= array <= 1:
            least_as_text = "-1" if count == 2 else f"-1/{count - 1} = {least:.3g}"
            raise ModelError(
                f"correlation is {array:g}, but one shared by every pair of {count} Brownian motions "
                f"must be at least {least_as_text}, and at most 1."
            )
        return np.eye(count) + array * (1 - np.eye(count))
    if array.shape == (rows, rows):
        return array[np.ix_(noisy, noisy)]
    if array.shape != (count, count):
        raise ModelError(f"correlation has shape {array.shape}: give a number or a {rows} by {rows} matrix.")
    return array


def _checked_factor(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Returns the Cholesky factor of a concrete matrix, and refuses one that is no correlation matrix.

    LAPACK is tried first, since `cholesky` loops in Python. Its factor is kept only if every pivot, the square of a
    diagonal entry, is above `_LEAST_PIVOT`. Otherwise the matrix is singular or impossible, and its least eigenvalue
    tells which.
    """
    asymmetry = np.abs(matrix - matrix.T).max()
    diagonal_error = np.abs(np.diag(matrix) - 1).max()
    if asymmetry > _ROUNDING or diagonal_error > _ROUNDING:
        raise ModelError("correlation must be symmetric, with ones on its diagonal. Scales go in diffusion.")
    with contextlib.suppress(np.linalg.LinAlgError):  # a singular matrix is still a possible correlation
        factor = np.linalg.cholesky(matrix)
        if np.diag(factor).min() > _LEAST_PIVOT**0.5:
            return factor
    least_eigenvalue = np.linalg.eigvalsh(matrix)[0]
    if least_eigenvalue < -_ROUNDING:
        raise ModelError(
            f"correlation is impossible: it has the negative eigenvalue {least_eigenvalue:.3g}. "
            "Move its entries towards 0."
        )
    return cholesky(matrix)
