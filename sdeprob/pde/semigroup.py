"""Where the chain is after a short step, and what an ending within it pays."""

import math

import numpy as np
from scipy import sparse

from sdeprob._runtime.arrays import divide, middle_levels
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.chain import Chain
from sdeprob.pde.payouts import Ending
from sdeprob.pde.ranges import Annuity, accrual

_MOMENTS = 8  # of a step, at which an ending pays
_FASTEST = 2**12  # jumps in a step; a node that is left sooner than that is left at once
_TERMS = 12


def exponential(generator: sparse.csr_array, source: np.ndarray, length: float) -> tuple[np.ndarray, np.ndarray]:
    """`exp(length L)`, and `∫ exp(s L) ds @ source` over the step, by scaling and squaring."""
    speed = abs(generator).sum(1) * length
    slowed = length * _FASTEST / np.maximum(speed, _FASTEST)
    squarings = math.ceil(math.log2(np.clip(speed.max(), 0.5, _FASTEST) * 2))
    small = sparse.diags_array(slowed / 2**squarings) @ generator
    count = len(source)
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


def spread_over_step(ending: Ending, chain: Chain, middle: float, length: float, origin: Annuity) -> Ending:
    """Payments at all times of a step, as of its middle and from `origin`. Paid at one, their law would be a comb."""
    usage = ending.weights.sum(1) * chain.is_free
    count = _MOMENTS if ending.laws.low.shape[-1] == 1 else 1
    offsets = (middle_levels(count) - 0.5) * length
    reward, rate = (divide(usage @ array, usage.sum()) for array in (chain.reward - chain.pushing, chain.rate))
    gain, factor = accrual(reward - origin.income, rate, offsets)
    gain -= factor * origin(middle + offsets)
    edges, low, high = ending.laws
    edges = edges if count == 1 else np.tile(np.linspace(0, 1, count + 1), (len(low), 1))
    return Ending(ending.weights, QuantileFunction(edges, gain + factor * low, gain + factor * high))
