"""The best CVaR of a small problem, by trying every action at every node of a tree."""

import math

import numpy as np


def best_cvar_of_holding(drift, alpha, steps=80):
    """`dX = a (drift dt + dW)` from 0, with `a` in {0, 1}, and the return `∫₀¹ X dt`.

    On the tree `X` and the return are whole multiples of two units, so nothing is interpolated.
    """
    h = 1 / steps
    up, unit = (1 + drift * math.sqrt(h)) / 2, h * math.sqrt(h) / 2
    places, needs = np.arange(-steps // 2, steps // 2 + 1), np.arange(-(steps**2) // 2, steps**2 // 2 + 1)
    short = np.tile(np.maximum(needs, 0.0), (len(places), 1))

    def after(move):
        left = needs - (2 * places + move)[:, None]
        rows = np.clip(np.arange(len(places)) + move, 0, len(places) - 1)[:, None]
        return short[rows, np.clip(left - needs[0], 0, len(needs) - 1)] + np.maximum(left - needs[-1], 0)

    for _ in range(steps):
        short = np.minimum(after(0), up * after(1) + (1 - up) * after(-1))
    return unit * (needs - short[len(places) // 2] / alpha).max()
