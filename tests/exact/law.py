"""A law known exactly, and the ways to make one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats
from scipy.optimize import elementwise

Array = NDArray[np.float64]
Complex = NDArray[np.complex128]
INF = math.inf


@dataclass(frozen=True)
class Law:
    """A law on the real line. `atoms` holds (location, mass); a divergent moment is infinite."""

    inner_cdf: Callable[[Array], Array]  # called with 1-D arrays in [support[0], support[1])
    mean: float
    std: float
    support: tuple[float, float] = (-INF, INF)
    atoms: tuple[tuple[float, float], ...] = ()
    inner_quantile: Callable[[Array], Array] | None = None

    def cdf(self, z: ArrayLike) -> Any:
        """P(G <= z), right-continuous, with the shape of `z`."""
        z = np.asarray(z, dtype=float)
        lo, hi = self.support
        out = np.where(np.isnan(z), np.nan, np.where(z >= hi, 1.0, 0.0))
        inside = (z >= lo) & (z < hi) & np.isfinite(z)
        if inside.any():
            with np.errstate(divide="ignore", over="ignore"):
                out[inside] = np.clip(self.inner_cdf(z[inside]), 0.0, 1.0)
        return out[()]

    def quantile(self, u: ArrayLike) -> Any:
        """The smallest z with cdf(z) >= u, for 0 < u < 1, with the shape of `u`."""
        u = np.asarray(u, dtype=float)
        require(bool(np.all((u > 0) & (u < 1))), "u must lie strictly between 0 and 1")
        if self.inner_quantile is not None:
            return np.asarray(self.inner_quantile(u))[()]
        out = np.full(u.shape, np.nan)
        for location, mass in self.atoms:
            top = self.cdf(location)
            out[(u > top - mass - 1e-14) & (u <= top + 1e-14)] = location
        todo = np.isnan(out)
        if todo.any():
            p = u[todo]  # Cantelli's inequality brackets the root
            lo = np.maximum(self.mean - 1.01 * self.std * np.sqrt((1 - p) / p), self.support[0])
            hi = np.minimum(self.mean + 1.01 * self.std * np.sqrt(p / (1 - p)), self.support[1])
            found = elementwise.find_root(
                lambda z, p: self.cdf(z) - p, (lo, hi), args=(p,), tolerances={"xrtol": 1e-13}
            )
            if not np.all(found.success):
                raise ArithmeticError("quantile not found: u is beyond the accuracy of the CDF")
            out[todo] = found.x
        return out[()]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def frozen(dist: Any) -> Law:
    """Wrap a frozen scipy distribution."""
    lo, hi = dist.support()
    return Law(dist.cdf, float(dist.mean()), float(dist.std()), (float(lo), float(hi)), (), dist.ppf)


def normal(mean: float, std: float) -> Law:
    if std == 0:
        return Law(np.ones_like, mean, 0.0, (mean, mean), ((mean, 1.0),))
    return frozen(stats.norm(mean, std))


def invert(log_cf: Callable[[Array], Complex], mean: float, std: float, lower: float = -INF) -> Law:
    """Invert a characteristic function with the midpoint rule for the Gil-Pelaez integral.

    With step 2 pi / width, the rule's error is at most the mass further than `width` from z. The
    window doubles until the CDF stops moving (1e-12); the sum stops where |cf| < 1e-13.
    `log_cf` always gets an increasing grid from near 0, so that it can follow the branch of a log.
    """

    def build(reach: float) -> Callable[[Array], Array]:
        lo, hi = max(lower, mean - reach * std), mean + reach * std
        for size in 2 ** np.arange(8, 23):
            half = np.arange(size) + 0.5
            u = half * 2 * np.pi / (hi - lo)
            log_phi = log_cf(u)
            if log_phi[-1].real < -30:
                break
        else:
            raise ArithmeticError("the characteristic function decays too slowly")
        keep = log_phi.real >= -30
        u, phase, size_of = u[keep], log_phi.imag[keep], np.exp(log_phi.real[keep]) / (np.pi * half[keep])

        def cdf(z: Array) -> Array:
            parts = np.array_split(z, 1 + z.size * u.size // 2_000_000)
            total = np.concatenate([np.sin(np.outer(p, u) - phase) @ size_of for p in parts])
            return np.where(z <= lo, 0.0, np.where(z >= hi, 1.0, 0.5 + total))

        return cdf

    for reach in 10.0 * 2 ** np.arange(8):
        probes = mean + std * np.concatenate([[-1, 0, 1], reach * np.linspace(-1, 1, 9)])
        narrow, wide = build(reach), build(2 * reach)
        if np.max(np.abs(narrow(probes) - wide(probes))) < 1e-12:
            return Law(narrow, mean, std, (lower, INF))
    raise ArithmeticError("the tails are too heavy for Fourier inversion")


def log_0f1(b: float, q: Complex) -> Complex:
    """log 0F1(; b; q), continuous along a path `q` that starts near 0."""
    y = 2 * np.sqrt(q)
    scaled = special.ive(b - 1, y)
    usable = np.abs(scaled) > 1e-250
    out = special.gammaln(b) - (b - 1) * np.log(y / 2) + y.real + np.log(np.where(usable, scaled, 1))
    out[~usable] = [complex(mp.log(mp.hyp0f1(b, complex(v)))) for v in q[~usable]]
    return out.real + 1j * np.unwrap(np.angle(np.exp(1j * out.imag)))
