"""Where the chain is after a short step."""

import math

import numpy as np
from scipy import sparse

_FASTEST = 2**12  # jumps in a step; a node that is left sooner than that is left at once
_TERMS = 12


def transition(generator: sparse.csr_array, source: np.ndarray, length: float) -> tuple[np.ndarray, np.ndarray]:
    """`exp(length L)`, and `∫ exp(s L) ds @ source` over the step, by scaling and squaring."""
    speed = abs(generator).sum(1) * length
    slowed = length * _FASTEST / np.maximum(speed, _FASTEST)
    squarings = math.ceil(math.log2(np.clip(speed.max(), 0.5, _FASTEST) * 2))
    small, count = sparse.diags_array(slowed / 2**squarings) @ generator, len(source)
    first = np.c_[small.toarray(), source * slowed[:, None] / 2**squarings]
    both = first
    for order in range(_TERMS, 1, -1):
        both = first + small @ both / order
    both[:, :count] += np.eye(count)
    for _ in range(squarings):
        both[abs(both) < 1e-100] = 0  # subnormal numbers would slow the product a hundredfold
        ended = both[:, count:]
        both = both[:, :count] @ both
        both[:, count:] += ended
    return both[:, :count], both[:, count:]
