"""Exact laws for linear dynamics: Gaussian returns, quadratic costs and occupation time."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, stats

from tests.exact.law import INF, Array, Complex, Law, frozen, invert, log_0f1, normal, require


def ou_linear(*, theta: float = 1.0, level: float = 0.0, s: float = 1.0, beta: float = 0.5, x0: float = 1.0) -> Law:
    """dX = theta (level - X) dt + s dW, r = x, no horizon. Gaussian."""
    require(beta > 0 and beta + theta > 0, "need beta > 0 and beta + theta > 0")
    mean = level / beta + (x0 - level) / (beta + theta)
    return normal(mean, abs(s) / ((beta + theta) * math.sqrt(2 * beta)))


def ou_linear_nd(
    *,
    A: ArrayLike,
    S: ArrayLike,
    c: ArrayLike,
    x0: ArrayLike,
    beta: float,
    b: ArrayLike | None = None,
    g: ArrayLike | None = None,
    T: float = INF,
) -> Law:
    """dX = (A X + b) dt + S dW (S is d x m), r = c.x, terminal reward g.x at T. Gaussian."""
    A, S, c, x0 = (np.asarray(v, dtype=float) for v in (A, S, c, x0))
    d = x0.size
    b, g = (np.zeros(d) if v is None else np.asarray(v, dtype=float) for v in (b, g))
    if T == INF:
        require(beta > max(0, np.linalg.eigvals(A).real.max()), "need beta > max(0, Re eig A)")
        v = np.linalg.solve(beta * np.eye(d) - A.T, c)
        return normal(float(v @ (x0 + b / beta)), float(np.linalg.norm(v @ S)) / math.sqrt(2 * beta))
    require(T > 0, "need T > 0")
    # Z = (e^{-beta t} X, e^{-beta t}, reward so far) has drift M Z and noise covariance e^{-2 beta t} Q.
    n = d + 2
    M, Q = np.zeros((n, n)), np.zeros((n, n))
    M[:d, :d], M[:d, d], M[d, d], M[-1, :d], Q[:d, :d] = A - beta * np.eye(d), b, -beta, c, S @ S.T
    doublings = math.ceil(math.log2(1 + T * np.linalg.norm(M, 1)))
    h = T / 2**doublings
    block = linalg.expm(h * np.block([[-M - 2 * beta * np.eye(n), Q], [np.zeros((n, n)), M.T]]))
    flow = block[n:, n:].T
    cov = flow @ block[:n, n:]  # solves the Lyapunov ODE on [0, h]
    for _ in range(doublings):
        cov, flow, h = flow @ cov @ flow.T + math.exp(-2 * beta * h) * cov, flow @ flow, 2 * h
    w = np.r_[g, 0.0, 1.0]
    return normal(float(w @ flow @ np.r_[x0, 1.0, 0.0]), math.sqrt(max(w @ cov @ w, 0.0)))


def lq_cost(
    *,
    theta: float = 1.0,
    s: float = 1.0,
    beta: float = 0.5,
    x0: ArrayLike = 1.0,
    d: int = 1,
    weight: float = 1.0,
) -> Law:
    """d independent copies of dX = -theta X dt + s dW, r = weight |x|^2, no horizon.

    `x0` is the start of every coordinate, or a vector of d starts. The Riccati equation of the
    Laplace transform is solved by 0F1 (Bessel) functions.
    """
    require(beta > 0 and beta + 2 * theta > 0, "need beta > 0 and beta + 2 theta > 0")
    require(s != 0 and weight > 0 and d >= 1, "need s != 0, weight > 0 and d >= 1")
    norm2 = float(np.sum(np.broadcast_to(np.asarray(x0, dtype=float), (d,)) ** 2))
    b, k = 1 + 2 * theta / beta, 2 * weight * s**2 / beta**2

    def log_cf(u: Array) -> Complex:
        log_w = log_0f1(b, -1j * k * u)
        ratio = np.exp(log_0f1(b + 1, -1j * k * u) - log_w)
        return 1j * u * weight * norm2 * ratio / (beta * b) - d * log_w / 2

    variance = k**2 / (b**2 * (b + 1)) * (d / 2 + beta * norm2 / s**2)
    return invert(log_cf, weight * (norm2 + d * s**2 / beta) / (beta * b), math.sqrt(variance), 0.0)


def arcsine(*, T: float = 1.0) -> Law:
    """X = W from 0, r = 1{x > 0}, beta = 0, horizon T. G / T is Beta(1/2, 1/2)."""
    require(T > 0, "need T > 0")
    return frozen(stats.arcsine(scale=T))


class Regulator(NamedTuple):
    """u = -gain x is optimal; the least cost is P x^2 + constant; `value` and `law` are from x0."""

    gain: float
    P: float
    constant: float
    value: float
    law: Law


def lq_regulator(
    *,
    a: float = 0.2,
    b: float = 1.0,
    s: float = 0.7,
    q: float = 1.0,
    r: float = 0.5,
    beta: float = 0.5,
    x0: float = 1.0,
) -> Regulator:
    """dX = (a X + b u) dt + s dW; minimise the mean of int e^{-beta t} (q X^2 + r u^2) dt."""
    require(min(q, r, beta) > 0 and b != 0, "need q, r, beta > 0 and b != 0")
    net = a - beta / 2
    P = q / (math.sqrt(net**2 + q * b * b / r) - net)
    gain, constant = b * P / r, s * s * P / beta
    law = lq_cost(theta=b * gain - a, s=s, beta=beta, x0=x0, weight=q + r * gain**2)
    return Regulator(gain, P, constant, P * x0**2 + constant, law)
