"""The models of the speed benchmark as scalar Numba loops, on all cores."""

import math

import numba
import numpy as np

from benchmarks.peers import OVERSHOOT, RHO


@numba.njit(fastmath=True)
def _quadratic_path(steps, sigma, components):
    h, total = 12.0 / steps, 0.0
    fade = math.exp(-h / 2)
    for _ in range(components):
        x, weight = 1.0, h / 2
        for _ in range(steps):
            kick = sigma * math.sqrt(h) * np.random.randn()
            new = x - h / 2 * (2 * x - h * x + kick) + kick
            x, total, weight = new, total + weight * (x * x + fade * new * new), weight * fade
        total += 2 * math.exp(-6) * x * x
    return total


@numba.njit(fastmath=True)
def _heston_path(steps):
    h, variance, total = 1.0 / steps, 0.04, 0.0
    for _ in range(steps):
        kept, innovation = max(variance, 0.0), np.random.randn()
        root = math.sqrt(kept * h)
        total += root * (RHO * innovation + math.sqrt(1 - RHO**2) * np.random.randn()) - h * kept / 2
        variance += 1.5 * h * (0.04 - kept) + 0.5 * root * innovation
    return total


@numba.njit(fastmath=True)
def _barrier_path(steps):
    h, x, t = 6.0 / steps, 0.0, 0.0
    while abs(x) < 1 - OVERSHOOT * math.sqrt(h):  # a scalar loop can stop as soon as its path does
        x, t = x + h / 2 + math.sqrt(h) * np.random.randn(), t + h
    return math.exp(-0.3 * t) * (3 * (x > 0) - 1 + 1 / 3) - 1 / 3


@numba.njit(fastmath=True)
def _jumping_path(steps):
    """Heun's steps, each of which ends at the next jump if that comes first."""
    longest, x, t, weight, total, jump = 8.0 / steps, 0.0, 0.0, 1.0, 0.0, np.random.exponential(0.5)
    while t < 8.0:
        h = min(longest, jump - t)
        kick, later = 0.5 * math.sqrt(h) * np.random.randn(), weight * math.exp(-0.8 * h)
        new = x - h / 2 * (2 * x - h * x + kick) + kick
        x, t, total, weight = new, t + h, total + h / 2 * (weight * x + later * new), later
        if h < longest:
            x, jump = x + np.random.exponential(0.5), t + np.random.exponential(0.5)
    return total + weight * x / 0.8


@numba.njit(fastmath=True)
def _ruin_path(steps):
    """From claim to claim, which is exact."""
    surplus, t = 2.0, 0.0
    while surplus >= 0:
        wait = np.random.exponential(1.0)
        surplus, t = surplus + 1.5 * wait - np.random.exponential(1.0), t + wait
        if t > 20.0:
            return 0.0
    return math.exp(-0.1 * t)


def with_numba(name):
    path, arguments = {
        "quadratic": (_quadratic_path, (0.5, 1)),
        "heston": (_heston_path, ()),
        "two-barrier": (_barrier_path, ()),
        "quadratic-50d": (_quadratic_path, (1.0, 50)),
        "ou-jumps": (_jumping_path, ()),
        "ruin": (_ruin_path, ()),
    }[name]

    @numba.njit(parallel=True)
    def run(paths, steps, seed):
        draws = np.empty(paths)
        for part in numba.prange(16):
            np.random.seed(16 * seed + part)
            for index in range(part * paths // 16, (part + 1) * paths // 16):
                draws[index] = path(steps, *arguments)
        return draws

    return run
