"""Polynomial interpolation, on NumPy arrays and on traced ones."""

import math
from collections.abc import Sequence

from sdeprob._runtime.arrays import ArrayLike, ArrayType


def lagrange_weights(nodes: Sequence[ArrayLike], place: ArrayType) -> list[ArrayType]:
    """Returns each node's weight in the polynomial through all the nodes, evaluated at `place`.

    The weight of node `i` is the product over the other nodes `j` of `(place - nodes[j]) / (nodes[i] - nodes[j])`. The
    nodes are distinct, and may be arrays that broadcast against `place`.
    """
    distances = [place - node for node in nodes]
    weights = []
    for index, node in enumerate(nodes):
        others = [other for other in range(len(nodes)) if other != index]
        scale = math.prod(node - nodes[other] for other in others)
        weights.append(math.prod((distances[other] for other in others), start=0 * place + 1) / scale)
    return weights
