"""Exact laws for geometric Brownian motion and square-root processes."""

import math
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
from scipy import linalg, stats

from tests.exact.law import INF, Array, Complex, Law, frozen, invert, require


def dufresne(*, mu: float = 0.0, s: float = 0.8, beta: float = 1.0, x0: float = 1.0, weight: float = 1.0) -> Law:
    """dX = mu X dt + s X dW, r = weight x. Inverse gamma with tail index 1 + 2 (beta - mu) / s^2."""
    require(s != 0 and x0 > 0 and weight != 0, "need s != 0, x0 > 0 and weight != 0")
    index = 1 + 2 * (beta - mu) / s**2
    require(index > 0, "the integral diverges unless beta - mu + s^2 / 2 > 0")
    dist = stats.invgamma(index, scale=2 * x0 * abs(weight) / s**2)
    if weight > 0:
        return frozen(dist)
    return Law(lambda z: dist.sf(-z), -float(dist.mean()), float(dist.std()), (-INF, 0.0), (), lambda u: -dist.isf(u))


def _affine(
    kappa: float,
    level: float,
    xi: float,
    v0: float,
    T: float,
    m: float,
    c: float,
    rho: float,
    shift: float,
    lower: float,
) -> Law:
    """shift + Y_T, where dY = m V dt + c sqrt(V) dB, V is CIR and d<B, W> = rho dt."""
    require(min(kappa, level, xi, T) > 0 and v0 >= 0, "need kappa, level, xi, T > 0 and a start >= 0")
    require(abs(rho) < 1, "need |rho| < 1")

    def log_cf(u: Array) -> Complex:
        k, q = kappa - 1j * u * rho * c * xi, 1j * u * m - (c * u) ** 2 / 2
        root = np.sqrt(k * k - 2 * xi**2 * q)
        fade = np.exp(-root * T)
        w = ((root + k) + (root - k) * fade) / (2 * root)
        log_w = np.log(np.abs(w)) + 1j * np.unwrap(np.angle(w))
        constant = kappa * level / xi**2 * ((k - root) * T - 2 * log_w)
        return constant + v0 * q * (1 - fade) / (root * w) + 1j * u * shift

    pull = kappa * level
    generator = np.array(
        [  # acts on the expectations of (1, V, Y, V^2, V Y, Y^2)
            [0, 0, 0, 0, 0, 0],
            [pull, -kappa, 0, 0, 0, 0],
            [0, m, 0, 0, 0, 0],
            [0, 2 * pull + xi**2, 0, -2 * kappa, 0, 0],
            [0, rho * c * xi, pull, m, -kappa, 0],
            [0, c * c, 0, 0, 2 * m, 0],
        ]
    )
    moments = linalg.expm(T * generator) @ [1, v0, 0, v0**2, 0, 0]
    return invert(log_cf, shift + float(moments[2]), math.sqrt(moments[5] - moments[2] ** 2), lower)


def cir_integral(*, kappa: float = 1.0, level: float = 0.5, s: float = 0.5, x0: float = 0.5, T: float = 1.0) -> Law:
    """dX = kappa (level - X) dt + s sqrt(X) dW, r = x, beta = 0. Feller holds if 2 kappa level >= s^2."""
    return _affine(kappa, level, s, x0, T, m=1.0, c=0.0, rho=0.0, shift=0.0, lower=0.0)


class AsianCase(NamedTuple):
    """A call on the continuous average, no dividend, with its published price."""

    rate: float
    s: float
    T: float
    x0: float
    strike: float
    price: float


ASIAN_TABLE = (
    AsianCase(0.02, 0.10, 1.0, 2.0, 2.0, 0.0559860415),
    AsianCase(0.18, 0.30, 1.0, 2.0, 2.0, 0.2183875466),
    AsianCase(0.0125, 0.25, 2.0, 2.0, 2.0, 0.1722687410),
    AsianCase(0.05, 0.50, 1.0, 1.9, 2.0, 0.1931737903),
    AsianCase(0.05, 0.50, 1.0, 2.0, 2.0, 0.2464156905),
    AsianCase(0.05, 0.50, 1.0, 2.1, 2.0, 0.3062203648),
    AsianCase(0.05, 0.50, 2.0, 2.0, 2.0, 0.3500952190),
)


def _geman_yor(order: int, z: float, mu: float, s: float, T: float, x0: float) -> float:
    """For A = int_0^T X dt: P(A > z) (order 0) or E (A - z)^+ (order 1), by Talbot inversion in T."""
    unit = 4 * x0 / s**2
    nu, y, h = mp.mpf(2 * mu / s**2 - 1), mp.mpf(unit / (2 * z)), s**2 * T / 4
    shift = max(0, 2 + 2 * nu)  # keeps every pole inside the contour

    def transform(p: Any) -> Any:
        lam = p + shift
        root = mp.sqrt(2 * lam + nu**2)
        a = (root - nu) / 2 - order
        kummer = mp.exp(-y) * mp.hyp1f1(root + 1 - a, root + 1, y, force_series=True)
        body = y**a * mp.gammaprod([root + 1 - a], [root + 1]) * kummer
        return body / (lam * (lam - 2 - 2 * nu) ** order)

    previous = INF
    for degree in (24, 36, 54, 80, 120, 180, 270, 400):
        value = mp.exp(shift * h) * mp.invertlaplace(transform, h, method="talbot", degree=degree)
        if abs(value - previous) * unit**order < 1e-12:
            return float(value) * unit**order
        previous = value
    raise ArithmeticError("Talbot inversion did not settle: s^2 T is too small")


def asian_call(*, rate: float, s: float, T: float, x0: float, strike: float) -> float:
    """e^{-rate T} E (int_0^T X dt / T - strike)^+ for dX = rate X dt + s X dW."""
    require(min(s, T, x0, strike) > 0, "need s, T, x0, strike > 0")
    return math.exp(-rate * T) * _geman_yor(1, strike * T, rate, s, T, x0) / T


def asian(*, mu: float = 0.05, s: float = 0.5, T: float = 1.0, x0: float = 2.0, beta: float = 0.0) -> Law:
    """dX = mu X dt + s X dW, r = x, horizon T. Slow: one mpmath inversion per CDF point."""
    require(min(s, T, x0) > 0, "need s, T, x0 > 0")
    mu -= beta
    trend, spread = (mu - s * s / 2) * T, s * math.sqrt(T)
    # The average lies between the geometric average and the maximum: outside, the mass is < 1e-13.
    lo = x0 * T * math.exp(trend / 2 - 7.5 * spread / math.sqrt(3))
    hi = x0 * T * math.exp(max(trend, 0) + 7.5 * spread)

    def cdf(z: Array) -> Array:
        return np.array([1 - _geman_yor(0, v, mu, s, T, x0) if lo < v < hi else float(v >= hi) for v in z])

    flow = linalg.expm(T * np.array([[0, 1, 0], [0, mu, 1], [0, 0, 2 * mu + s * s]]))
    return Law(cdf, x0 * float(flow[0, 1]), x0 * math.sqrt(2 * flow[0, 2] - flow[0, 1] ** 2), (0.0, INF))


def heston_log_price(*, kappa: float, level: float, xi: float, v0: float, rho: float, T: float) -> Law:
    """log S_T for dS = sqrt(V) S dB from S = 1, with V a square-root process."""
    return _affine(kappa, level, xi, v0, T, m=-0.5, c=1.0, rho=rho, shift=0.0, lower=-INF)
