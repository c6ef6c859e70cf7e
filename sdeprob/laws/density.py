"""One law split into its atoms and a smooth density. All of this runs on the host.

Throughout, `draws` is the number of draws behind the law, or `None` if it was not sampled.
"""

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, root
from sdeprob.laws.quantiles import QuantileFunction

_LEAST_UNSAMPLED_ATOM = 1e-9  # the mass that an atom must exceed, in a law that was not sampled

# Draws in float32 tie by chance. These decide whether a tie is more than that.
_NEIGHBOURS = 8  # ends of cells, on each side of a tie, over which the density around it is measured
_NEGLIGIBLE_TIES = 1e-2  # the expected number of chance ties in the whole sample, below which any tie is an atom
_TIE_MARGIN = 6  # standard deviations, and as many draws again, by which an atom must exceed a chance count

# The spline through the CDF of `n` draws has `1.5 n^0.27` pieces.
_PIECES_FACTOR = 1.5
_PIECES_EXPONENT = 0.27
_FEWEST_PIECES = 2
# A law that was not sampled counts as `(3 / error)²` draws, with its error held within this range.
_LEAST_ERROR = 3e-4
_GREATEST_ERROR = 0.03
_WIDE_GAP = 0.25  # of the distance between two knots: a wider gap in the support gets knots of its own


def atoms(law: QuantileFunction, draws: int | None) -> tuple[Float[np.ndarray, " atom"], Float[np.ndarray, " atom"]]:
    """Returns the places and the masses of one law's atoms. A lone draw is no evidence of one."""
    is_flat = law.low == law.high
    places, place_of_cell = np.unique(law.low[is_flat], return_inverse=True)
    masses = np.bincount(place_of_cell, law.mass[is_flat], len(places))
    if not draws:
        is_atom = masses > _LEAST_UNSAMPLED_ATOM
        return places[is_atom], masses[is_atom]

    # One draw has the mass `1 / draws`. The thresholds lie half a draw to each side of that, clear of rounding.
    is_several_draws = masses > 1.5 / draws
    # Less than one draw's mass comes from weighted draws. There a lone draw's cell is not flat, so this is a tie too.
    is_light_tie = (masses > 0) & (masses < 0.5 / draws)
    is_atom = is_several_draws | is_light_tie
    # Draws may have been converted to float64, so only their values show whether they were rounded to float32.
    may_be_float32 = len(places) > 2 and np.array_equal(places, places.astype(np.float32))
    if may_be_float32:
        is_atom &= _exceeds_chance_ties(law, draws, places, masses)
    return places[is_atom], masses[is_atom]


def _exceeds_chance_ties(
    law: QuantileFunction, draws: int, places: Float[np.ndarray, " place"], masses: Float[np.ndarray, " place"]
) -> Bool[np.ndarray, " place"]:
    """Returns whether each place has more draws than rounding a continuous law to float32 would put there.

    By chance, that number is Poisson. Its mean is `draws`, times the density nearby, times the spacing of float32.
    """
    cell_ends = np.unique(np.r_[law.low, law.high])
    offsets = np.array([[-_NEIGHBOURS], [_NEIGHBOURS]])
    window = cell_ends[np.clip(np.searchsorted(cell_ends, places) + offsets, 0, len(cell_ends) - 1)]
    level_below, level_above = law.cdf(window.ravel()).reshape(2, -1)
    mass_nearby = level_above - level_below - masses
    spacing = np.spacing(abs(places).astype(np.float32))
    expected_count = draws * mass_nearby * spacing / (window[1] - window[0])

    # `expected_count` is about the chance that one draw here ties with another, so the product is about the number of
    # ties in a whole sample of this density. Where that is negligible, even two equal draws are an atom.
    ties_are_unlikely = expected_count * draws < _NEGLIGIBLE_TIES
    is_far_above_expected = masses * draws > expected_count + _TIE_MARGIN * root(expected_count) + _TIE_MARGIN
    return ties_are_unlikely | is_far_above_expected


def spline_pieces(draws: float | None, error: float) -> int:
    """Returns the number of pieces of the density's spline: as many as the draws, or else the error, can resolve."""
    if not draws:
        usable_error = np.clip(np.nan_to_num(error, nan=1.0), _LEAST_ERROR, _GREATEST_ERROR)
        # This is the number of draws at which three standard errors, `3 / √draws`, would equal the error.
        draws = float((3 / usable_error) ** 2)
    return max(int(_PIECES_FACTOR * draws**_PIECES_EXPONENT), _FEWEST_PIECES)


def density(law: QuantileFunction, draws: int | None, error: float, z: Array, resolution: float = 1.0) -> np.ndarray:
    """Returns the density at `z` of all but the atoms of one law, as the slope of a monotone spline through its CDF.

    Args:
        error: The law's estimated error, which sets the smoothing if it was not sampled.
        resolution: The share of the usual number of pieces that the spline has. Less is smoother.
    """
    from scipy.interpolate import PchipInterpolator

    atom_places, _ = atoms(law, draws)
    is_atom = (law.low == law.high) & np.isin(law.low, atom_places)
    is_continuous = (law.mass > 0) & ~is_atom
    no_density = np.where(np.isnan(z), np.nan, 0.0)
    if not is_continuous.any():
        return no_density

    # This is the law of the return, given that it is at no atom.
    masses = law.mass[is_continuous]
    continuous_mass = masses.sum()
    edges = np.r_[0, np.cumsum(masses)] / continuous_mass
    continuous_law = QuantileFunction(edges, law.low[is_continuous], law.high[is_continuous])

    continuous_draws = draws * float(continuous_mass) if draws else None
    pieces = max(int(resolution * spline_pieces(continuous_draws, error)), _FEWEST_PIECES)
    knots = _knots(continuous_law, pieces)
    if len(knots) < 2:
        return no_density
    # The first value is 0, and not the CDF at the lowest draw, so that the spline holds that draw's mass too.
    spline = PchipInterpolator(knots, np.r_[0, continuous_law.cdf(knots[1:])])
    slopes = spline(np.clip(z, knots[0], knots[-1]), nu=1)
    is_outside = (z < knots[0]) | (z > knots[-1])
    return np.where(is_outside, 0.0, continuous_mass * np.maximum(slopes, 0))


def _knots(law: QuantileFunction, pieces: int) -> Float[np.ndarray, " knot"]:
    """Returns the distinct knots of the spline: quantiles that crowd towards the tails, and the ends of wide gaps.

    With a knot at each end of a gap in the support, the spline is flat across it, so the density there is 0.
    """
    even_levels = np.linspace(0, 1, pieces + 1)
    quantiles = law.quantile(even_levels**2 / (even_levels**2 + (1 - even_levels) ** 2))

    # The outermost pieces are left out, since gaps between the most extreme draws are wide by chance.
    gap_starts = law.high[:-1]
    gap_ends = law.low[1:]
    piece = np.clip(np.searchsorted(quantiles, gap_starts, "right") - 1, 0, pieces - 1)
    is_inner = (piece > 0) & (piece < pieces - 1)
    is_wide = is_inner & (gap_ends - gap_starts > _WIDE_GAP * np.diff(quantiles)[piece])
    knots = np.unique(np.r_[quantiles, gap_starts[is_wide], gap_ends[is_wide]])

    # Paths that were cut have returns that tie but for rounding, and knots so close would make a spike.
    is_distinct = np.diff(knots, append=np.inf) > 4 * np.spacing(abs(knots))
    return knots[is_distinct]
