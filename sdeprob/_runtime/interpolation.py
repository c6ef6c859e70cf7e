"""Polynomial interpolation, on NumPy arrays and on traced ones."""

from collections.abc import Sequence
from typing import Any

from sdeprob._runtime.arrays import Array, ArrayType


def lagrange_weights(nodes: Sequence[Array | float], place: ArrayType) -> list[ArrayType]:
    """Returns each node's weight in the polynomial through all the nodes, evaluated at `place`.

    The weight of node `i` is the product over the other nodes `j` of `(place - nodes[j]) / (nodes[i] - nodes[j])`. The
    nodes are distinct, and may be arrays that broadcast against `place`.
    """
    distances = [place - node for node in nodes]
    weights = []
    for index, node in enumerate(nodes):
        numerator: Any = 0 * place + 1  # this gives even a single node's weight the shape and the kind of `place`
        denominator: Any = 1
        for other_index, other_node in enumerate(nodes):
            if other_index != index:
                numerator = numerator * distances[other_index]
                denominator = denominator * (node - other_node)
        weights.append(numerator / denominator)
    return weights
