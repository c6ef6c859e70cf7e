"""Exact laws for paths that meet boundaries."""

import math
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
from scipy import special, stats

from tests.exact.law import INF, Array, Law, frozen, invert, log_0f1, normal, require


def _passage(t: Array, a: float, m: float, log_weight: float = 0.0) -> Array:
    """e^log_weight P(W_u + m u reaches a > 0 by time t)."""
    t = np.clip(t, 1e-200, 1e200)
    direct = special.log_ndtr((m * t - a) / np.sqrt(t))
    mirror = special.log_ndtr((-m * t - a) / np.sqrt(t)) + 2 * m * a
    return np.exp(log_weight + np.logaddexp(direct, mirror))


def first_passage(*, mu: float = 0.5, s: float = 1.0, beta: float = 0.5, x0: float = 0.0, barrier: float = 1.0) -> Law:
    """dX = mu dt + s dW, r = 0, g = 1: G = e^{-beta tau}. Drift away gives an atom at 0."""
    require(s > 0 and beta > 0 and x0 != barrier, "need s > 0, beta > 0 and x0 != barrier")
    a, m = abs(barrier - x0) / s, math.copysign(1, barrier - x0) * mu / s
    m1, m2 = (math.exp(a * (m - math.sqrt(m * m + 2 * n * beta))) for n in (1, 2))
    atoms = ((0.0, -math.expm1(2 * m * a)),) if m < 0 else ()
    return Law(lambda z: 1 - _passage(-np.log(z) / beta, a, m), m1, math.sqrt(m2 - m1**2), (0.0, 1.0), atoms)


def first_passage_time(*, mu: float = 1.0, s: float = 1.0, x0: float = 0.0, barrier: float = 1.0) -> Law:
    """dX = mu dt + s dW, r = 1, beta = 0: G = tau. Inverse Gaussian (Levy's law when mu = 0)."""
    require(s > 0 and x0 != barrier, "need s > 0 and x0 != barrier")
    a, m = abs(barrier - x0) / s, math.copysign(1, barrier - x0) * mu / s
    require(m >= 0, "with drift away from the barrier, tau is infinite with positive probability")
    if m == 0:
        return frozen(stats.levy(scale=a * a))
    return Law(lambda t: _passage(t, a, m), a / m, math.sqrt(a / m**3), (0.0, INF))


def _side_transform(k: Any, a: float, m: float, width: float) -> Any:
    """E[e^{-k tau}; exit at the side that is `a` away], drift m towards it, unit noise (mpmath)."""
    rate2 = mp.mpf(m) ** 2 + 2 * k  # sinh(y) / y = 0F1(; 3/2; y^2 / 4) has no trouble at y = 0
    a, width = mp.mpf(a), mp.mpf(width)
    ratio = mp.hyp0f1(1.5, rate2 * (width - a) ** 2 / 4) / mp.hyp0f1(1.5, rate2 * width**2 / 4)
    return mp.exp(m * a) * (1 - a / width) * ratio


def _side_cdf(t: Array, a: float, m: float, width: float, total: float) -> Array:
    """P(tau <= t, exit at that side): images for short times, eigenfunctions for long ones."""
    images = a + 2 * width * np.arange(-6, 7)
    early = sum(np.sign(y) * _passage(t, abs(y), m, m * (a - abs(y))) for y in images)
    n = np.pi * np.arange(1, 6) / width
    decay = (m * m + n * n) / 2
    late = np.exp(m * a - np.outer(np.maximum(t, width**2), decay)) @ (n * np.sin(n * a) / (width * decay))
    return np.where(t < width**2, early, total - late)


def two_barrier(
    *,
    mu: float = 0.5,
    s: float = 1.0,
    beta: float = 0.3,
    x0: float = 0.0,
    lower: float = -1.0,
    upper: float = 1.0,
    r: float = -0.1,
    g_lower: float = -1.0,
    g_upper: float = 2.0,
) -> Law:
    """dX = mu dt + s dW on (lower, upper), constant r (a cost is negative), one g per side, beta >= 0."""
    require(s > 0 and beta >= 0 and lower < x0 < upper, "need s > 0, beta >= 0 and lower < x0 < upper")
    width = (upper - lower) / s
    sides, ends, atoms, m1, m2 = [], [], {}, mp.mpf(0), mp.mpf(0)
    with mp.workdps(50):
        for a, m, g in (((x0 - lower) / s, -mu / s, g_lower), ((upper - x0) / s, mu / s, g_upper)):
            # On this side G = g + slope D, with the annuity D = int_0^tau e^{-beta t} dt.
            slope = r - beta * g if not math.isclose(r, beta * g, rel_tol=1e-14) else 0.0
            p, l1, l2 = (_side_transform(n * mp.mpf(beta), a, m, width) for n in range(3))
            if beta > 0:
                d1, d2 = (p - l1) / beta, (p - 2 * l1 + l2) / mp.mpf(beta) ** 2
            else:
                d1, d2 = (mp.diff(lambda k, a=a, m=m: _side_transform(-k, a, m, width), 0, n) for n in (1, 2))
            m1 += g * p + slope * d1
            m2 += g * (g * p + 2 * slope * d1) + slope * (slope * d2)
            sides.append((a, m, g, slope, float(p)))
            ends += [g, g if slope == 0 else r / beta if beta > 0 else math.copysign(INF, slope)]
            if slope == 0:
                atoms[g] = atoms.get(g, 0.0) + float(p)
        std = float(mp.sqrt(max(m2 - m1**2, 0)))

    def cdf(z: Array) -> Array:
        out = np.zeros_like(z)
        for a, m, g, slope, p in sides:
            if slope == 0:
                out += p * (z >= g)
                continue
            annuity = np.maximum((z - g) / slope, 0)
            t = -np.log1p(-np.minimum(beta * annuity, 1)) / beta if beta > 0 else annuity
            by_t = _side_cdf(t, a, m, width, p)
            out += by_t if slope > 0 else p - by_t
        return out

    return Law(cdf, float(m1), std, (min(ends), max(ends)), tuple(sorted(atoms.items())))


def ball_exit_time(*, d: int = 2, radius: float = 1.0, s: float = 1.0) -> Law:
    """X = s W in d dimensions from the centre of a ball, r = 1, beta = 0: G = tau.

    A Bessel series for d = 2, 3. Other d invert the transform, as the series cancels when d is large.
    """
    require(d >= 1 and radius > 0 and s > 0, "need d >= 1, radius > 0 and s > 0")
    scale = (radius / s) ** 2
    mean, std = scale / d, scale / d * math.sqrt(2 / (d + 2))
    if d not in (2, 3):
        return invert(lambda u: -log_0f1(d / 2, -0.5j * scale * u), mean, std, 0.0)
    nu = d / 2 - 1
    zeros = special.jn_zeros(0, 40) if d == 2 else np.pi * np.arange(1, 41)
    weights = (zeros / 2) ** (nu - 1) / (special.gamma(nu + 1) * special.jv(nu + 1, zeros))

    def cdf(t: Array) -> Array:  # before 0.01 the CDF is below 1e-20
        return np.where(t < 0.01 * scale, 0.0, 1 - np.exp(-np.outer(t / scale, zeros**2 / 2)) @ weights)

    return Law(cdf, mean, std, (0.0, INF))


def munos_kink(*, gamma: float = 0.3, mean0: float = 1.0, mean1: float = 2.0) -> float:
    """Where both exits are worth the same; left of it the optimal action is -1. May leave [0, 1]."""
    require(0 < gamma < 1 and mean0 > 0 and mean1 > 0, "need 0 < gamma < 1 and positive means")
    return 0.5 + math.log(mean1 / mean0) / (2 * math.log(gamma))


def munos(
    *,
    x0: float = 0.5,
    gamma: float = 0.3,
    mean0: float = 1.0,
    var0: float = 1.0,
    mean1: float = 2.0,
    var1: float = 2.0,
) -> Law:
    """dx = a dt on [0, 1], |a| <= 1, beta = -log gamma, Gaussian exit rewards, mean-optimal policy.

    At the kink itself the policy goes right. Pass var1=4 to read N(2, 2) as a standard deviation of 2.
    """
    require(0 <= x0 <= 1, "need 0 <= x0 <= 1")
    left = x0 == 0 or (x0 < 1 and x0 < munos_kink(gamma=gamma, mean0=mean0, mean1=mean1))
    time, mean, var = (x0, mean0, var0) if left else (1 - x0, mean1, var1)
    return normal(gamma**time * mean, gamma**time * math.sqrt(var))


class Moments(NamedTuple):
    """Moments only. `raw` is (E G, E G^2, E G^3)."""

    mean: float
    variance: float
    third_central: float
    std: float
    raw: tuple[float, float, float]


def reflected_bm(*, s: float = 1.0, beta: float = 1.0, x0: float = 0.25) -> Moments:
    """dX = s dW reflected at 0 and 1, r = x, no horizon.

    m_n = E G^n solves s^2 m_n'' / 2 - n beta m_n = -n x m_{n-1} with m_n' = 0 at both ends. It is a
    finite sum of polynomials times exponentials, held here as {rate: coefficients}.
    """
    require(s > 0 and beta > 0 and 0 <= x0 <= 1, "need s > 0, beta > 0 and 0 <= x0 <= 1")
    with mp.workdps(80):
        half, x, terms, raw = mp.mpf(s) ** 2 / 2, mp.mpf(x0), {mp.mpf(0): [mp.mpf(1)]}, []
        for n in (1, 2, 3):
            rate = n * mp.mpf(beta)
            for k, poly in terms.items():
                source = [0] + [-n * v for v in poly]
                q = [mp.mpf(0)] * (len(source) + 2)
                for i in reversed(range(len(source))):
                    higher = half * (i + 1) * (2 * k * q[i + 1] + (i + 2) * q[i + 2])
                    q[i] = (source[i] - higher) / (half * k * k - rate)
                terms[k] = q[:-2]
            slope0 = sum(k * p[0] + p[1] for k, p in terms.items())
            slope1 = sum(mp.exp(k) * (k + i) * v for k, p in terms.items() for i, v in enumerate(p))
            k = mp.sqrt(rate / half)
            for w in (k, -k):
                terms[w] = [(slope0 * mp.exp(-w) - slope1) / (2 * w * mp.sinh(w))]
            raw.append(sum(mp.exp(k * x) * v * x**i for k, p in terms.items() for i, v in enumerate(p)))
        m1, m2, m3 = raw
        variance, third = float(m2 - m1**2), float(m3 - 3 * m1 * m2 + 2 * m1**3)
    return Moments(float(m1), variance, third, math.sqrt(variance), (float(m1), float(m2), float(m3)))
