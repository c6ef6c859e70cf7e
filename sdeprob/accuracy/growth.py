"""The one rule by which paths, steps, nodes and the cut grow, for an error that is some times too large.

An *excess* is an error over the share of the tolerance that it may have, so a size grows if its excess is above 1.

The *cut* is the time `until`, for which paths with no horizon are followed.
"""

import math
from collections.abc import Mapping

from sdeprob.accuracy.sizes import Sizes, even

# An error falls as its size to the power of minus these orders.
STEP_ORDER = 2.0  # that of Platen's scheme, of SDIRK2 and of the stencils
INDEPENDENT_ORDER = 0.5
SOBOL_LAW_ORDER = 1 / 1.8  # Sobol points gain little on a whole law,
SOBOL_MEAN_ORDER = 1 / 1.5  # and more on a mean

MOST_STEP_GROWTH = 4  # from one run to the next; beyond that, the order of the error cannot be trusted
_MOST_PATH_GROWTH = 16  # since each larger run can reveal a bias that the last one could not resolve
_LEAST_GROWTH = 1.5  # below which a run would not be worth repeating
_MARGIN = 1.1  # so that the next run is likely to pass, and not just to come near
_CUT_GROWTH = 1.6
_STEP_GROWTH_WITH_THE_CUT = 1.3  # which is less, since late steps are long


def growth_factor(excess: float, order: float, most: float) -> float:
    """Returns the factor by which a size must grow to remove this excess, if its error falls as `size ** -order`.

    That is `excess ** (1 / order)` with a margin, but at least enough to be worth a run, and at most `most`.
    """
    wanted = _MARGIN * excess ** (1 / order)
    return float(min(max(wanted, _LEAST_GROWTH), most))


def step_factor(excess: float) -> float:
    """Returns the factor by which the number of steps must grow to remove this excess."""
    return growth_factor(excess, STEP_ORDER, MOST_STEP_GROWTH)


def rounded(value: float) -> float:
    """Returns a time or a ratio to three digits, as a solver shows it."""
    return float(f"{value:.3g}")


def later_cut(until: float) -> float:
    """Returns the next time to try for the cut, which is where paths with no horizon are stopped."""
    return rounded(_CUT_GROWTH * until)


def with_a_later_cut(sizes: Sizes) -> Sizes:
    """Returns sizes that follow paths for longer, with the further steps that this needs."""
    return sizes.replace(until=later_cut(sizes.until), steps=even(_STEP_GROWTH_WITH_THE_CUT * sizes.steps))


def grown_sizes(
    sizes: Sizes,
    excess: Mapping[str, float],
    damping: float,
    *,
    path_order: float = SOBOL_LAW_ORDER,
    most_growth: float = MOST_STEP_GROWTH,
) -> Sizes:
    """Returns the sizes, with each of `until`, `steps`, `nodes` and `paths` grown if it has an excess.

    Args:
        excess: The excess of each size's error, under the size's name.
        damping: A power of each factor. Below 1 it takes a part of the step, for a budget that cannot pay for all.
            It does not apply to a later cut or the steps that this adds, and paths that grow at least double.
        path_order: The order at which the sampling error falls with the number of paths.
        most_growth: The largest factor for the steps and the nodes.
    """
    grown = with_a_later_cut(sizes) if excess.get("until", 0) > 1 else sizes
    for name in ("steps", "nodes"):
        if excess.get(name, 0) > 1 and grown.get(name):
            factor = growth_factor(excess[name], STEP_ORDER, most_growth) ** damping
            grown = grown.replace(**{name: even(grown[name] * factor)})
    if excess.get("paths", 0) > 1:
        # While another size still grows, the paths have the lower limit, so that many are run only once the biases are
        # small. They grow by a power of two, as Sobol points are most even then.
        most = _MOST_PATH_GROWTH if grown == sizes else MOST_STEP_GROWTH
        doublings = math.ceil(damping * math.log2(growth_factor(excess["paths"], path_order, most)))
        grown = grown.replace(paths=sizes.paths * 2**doublings)
    return grown
