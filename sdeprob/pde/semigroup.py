"""One time step of a chain, taken exactly: where the chain is after it, and what an ending within it pays."""

import math

import numpy as np
from jaxtyping import Float
from scipy import sparse

from sdeprob._runtime.arrays import divide, middle_levels
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.chain import Chain
from sdeprob.pde.payouts import Ending
from sdeprob.pde.ranges import Annuity, accrual

_PAYMENT_TIMES = 8  # the times within a step at which an ending pays
_MOST_JUMPS = 2**12  # in a step: a node that would be left faster is slowed to this, which is still as good as at once
_TAYLOR_TERMS = 12  # of the exponential of the scaled matrix, whose norm is at most 1/2
_NEGLIGIBLE = 1e-100  # smaller entries are set to 0, since subnormal numbers would slow a product a hundredfold


def exponential(
    generator: sparse.csr_array, source: Float[np.ndarray, "node column"], length: float
) -> tuple[Float[np.ndarray, "node node"], Float[np.ndarray, "node column"]]:
    """Returns `exp(length L)` for the generator `L`, and the integral of `exp(s L) @ source` over `0 < s < length`.

    The two are the upper blocks of the exponential of `length [[L, source], [0, 0]]`, which is found by scaling and
    squaring.

    Sketch-DP takes its steps with this. A chain's rates for what happens at once are so large that they would need many
    more squarings, so those rows are slowed to `_MOST_JUMPS` moves in a step. A row's source is slowed with it, which
    leaves the chances of where it goes and of how it ends unchanged.
    """
    nodes = len(source)
    row_norms = abs(generator).sum(1) * length
    # Each row advances by its own time: the whole `length`, or less if it is slowed.
    row_lengths = length * _MOST_JUMPS / np.maximum(row_norms, _MOST_JUMPS)
    # This many halvings bring every row's norm to at most 1/2, which `_TAYLOR_TERMS` assumes.
    squarings = math.ceil(math.log2(np.clip(row_norms.max(), 0.5, _MOST_JUMPS) * 2))
    scaled = sparse.diags_array(row_lengths / 2**squarings) @ generator

    # Horner's rule sums the Taylor series. Both blocks are kept side by side in one array.
    first_term = np.c_[scaled.toarray(), source * row_lengths[:, None] / 2**squarings]
    blocks = first_term
    for order in range(_TAYLOR_TERMS, 1, -1):
        blocks = first_term + scaled @ blocks / order
    blocks[:, :nodes] += np.eye(nodes)

    # Doubling the time takes the blocks `[P, S]` to `[P P, P S + S]`, where `S` is the integral.
    for _ in range(squarings):
        blocks[abs(blocks) < _NEGLIGIBLE] = 0
        integral = blocks[:, nodes:]
        blocks = blocks[:, :nodes] @ blocks
        blocks[:, nodes:] += integral
    return blocks[:, :nodes], blocks[:, nodes:]


def spread_over_step(ending: Ending, chain: Chain, middle: float, length: float, origin: Annuity) -> Ending:
    """Returns the ending with its payments spread over the times of a step, and valued at the middle of that step.

    If a fixed amount were always paid at one time of the step, the law of the return would be a set of atoms. So it is
    paid at several, with the reward and the discount between each and the middle. A random amount is paid at the
    middle. All amounts are measured from the value of the annuity `origin`.

    An amount `a` that is paid at the time `middle + s`, where `s` may be negative, becomes

        (r - origin.income) (1 - exp(-β s)) / β + exp(-β s) (a - origin(middle + s))

    for the reward rate `r` and the discount rate `β`.
    """
    edges, low, high = ending.laws
    is_fixed_amount = low.shape[-1] == 1  # the axes are `(law, cell)`, and a fixed amount has one cell
    count = _PAYMENT_TIMES if is_fixed_amount else 1
    offsets = (middle_levels(count) - 0.5) * length

    # The rates of reward and of discount are averaged over the nodes, by how often paths end from each, since
    # nodes may share a law. What reflection pays is left out, since as a rate it grows without bound with finer meshes.
    ending_rates = ending.weights.sum(1) * chain.is_free
    reward = divide(ending_rates @ (chain.reward - chain.pushing), ending_rates.sum())
    discount_rate = divide(ending_rates @ chain.rate, ending_rates.sum())
    gain, factor = accrual(reward - origin.income, discount_rate, offsets)
    gain -= factor * origin(middle + offsets)

    if is_fixed_amount:
        # Each law becomes `count` atoms of equal mass, one for each time.
        edges = np.tile(np.linspace(0, 1, count + 1), (len(low), 1))
    return Ending(ending.weights, QuantileFunction(edges, gain + factor * low, gain + factor * high))
