"""Cutting time into cells on which every signal is close to a cubic, so that no step can pass over a pulse."""

import numpy as np

from sdeprob.problem.time.probe import Probe
from sdeprob.problem.time.switches import MOST_SWITCHES, Switches

# A cubic through the first four of these shares of a cell is checked at the others, and at the scan's times.
_SHARES = np.array([0.04, 0.31, 0.69, 0.96, 0.153, 0.471, 0.862])
_FIT = np.linalg.inv(np.polynomial.chebyshev.chebvander(2 * _SHARES[:4] - 1, 3))
# What the cubic misses may be this share of its own bend, which is what a step's error estimate sees.
_UNEXPLAINED = 0.05
_NEGLIGIBLE = 1e-6  # of the area between a signal and its median
_EVENED = 4  # times the least width
_WIDEST = 1 / 32  # of the span: a wider cell's bend could hide a small pulse


def smooth_cells(probe: Probe, edges: np.ndarray, switches: Switches, resolution: float) -> np.ndarray | None:
    """Further edges between the given ones, at kinks where there are any; or `None` if too many are needed."""
    span = np.ptp(edges)
    kinks = switches.kinks
    times = switches.scan
    values = switches.signals
    least_area = _NEGLIGIBLE * span * abs(values - np.median(values, axis=0))[1:-1].mean(0)  # an end may be a pole
    rounding = 64 * probe.rounding
    if len(kinks):
        times, order = np.unique(np.r_[times, kinks], return_index=True)
        values = np.r_[values, probe(kinks).signals][order]
    low = edges[:-1]
    high = edges[1:]
    found = [np.zeros(0)]
    while (is_wide := high - low > 16 * resolution).any():
        low = low[is_wide]
        high = high[is_wide]
        nodes = low[:, None] + (high - low)[:, None] * _SHARES
        own = probe(nodes.ravel()).signals.reshape(*nodes.shape, values.shape[-1])
        cubics = _FIT @ own[:, :4]
        miss = abs(np.polynomial.chebyshev.chebvander(2 * _SHARES[4:] - 1, 3) @ cubics - own[:, 4:]).max(1)
        miss = np.maximum(miss, _miss_on_the_scan(low, high, cubics, times, values, resolution))
        allowed = _UNEXPLAINED * abs(cubics[:, 2:]).sum(1) + rounding * abs(own).max(1)
        is_rough = ((miss > allowed) & (miss * (high - low)[:, None] > least_area)).any(-1)
        middle = _split(low, high, kinks, resolution)
        found.append(np.r_[low[is_rough], middle[is_rough], high[is_rough]])
        is_split = is_rough | (high - low > 1.01 * _WIDEST * span)
        low, high = (np.stack(ends, -1)[is_split].ravel() for ends in ((low, middle), (middle, high)))
        if len(low) > MOST_SWITCHES:
            return None
    needed = np.union1d(np.concatenate(found), edges)
    needed = _evened(needed, np.union1d(edges, needed[np.isin(needed, kinks)]))
    return needed if len(needed) <= len(edges) + MOST_SWITCHES else None


def _evened(cells: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Cells of nearly the least width between two fixed edges are cut to that width.

    Over even steps the trapezoid rule errs far less on a pulse, and so does its gradient in the pulse's place.
    """
    widths = np.diff(cells)
    piece = np.searchsorted(fixed, cells[:-1], "right") - 1
    ratios = widths / np.minimum.reduceat(widths, np.searchsorted(cells, fixed[:-1]))[piece]
    parts = np.where(ratios < _EVENED + 0.5, np.rint(ratios), 1)
    return np.interp(np.arange(parts.sum() + 1), np.r_[0, parts.cumsum()], cells)


def _miss_on_the_scan(
    low: np.ndarray, high: np.ndarray, cubics: np.ndarray, times: np.ndarray, values: np.ndarray, resolution: float
) -> np.ndarray:
    """`[cell, signal]`: the furthest that the values well within each cell are from its cubic."""
    cell = np.searchsorted(low + resolution, times) - 1
    inside = np.flatnonzero((cell >= 0) & (times < high[cell] - resolution))
    cell = cell[inside]
    miss = np.zeros(cubics.shape[::2])
    if len(inside):
        place = (2 * (times[inside] - low[cell]) / (high - low)[cell] - 1)[:, None]
        fitted = np.polynomial.chebyshev.chebval(place, cubics.swapaxes(0, 1)[:, cell], tensor=False)
        begins = np.flatnonzero(np.diff(cell, prepend=-1))
        miss[cell[begins]] = np.maximum.reduceat(abs(fitted - values[inside]), begins)
    return miss


def _split(low: np.ndarray, high: np.ndarray, kinks: np.ndarray, resolution: float) -> np.ndarray:
    middle = (low + high) / 2
    if not len(kinks):
        return middle
    kink = kinks[np.searchsorted((kinks[1:] + kinks[:-1]) / 2, middle)]
    return np.where((low + resolution < kink) & (kink < high - resolution), kink, middle)
