"""Exact results for contracts with dates and running extremes."""

import math

import numpy as np
from scipy import integrate, stats
from scipy.special import comb


def hull_white_bond(dates, amounts, *, r0, kappa, sigma, level):
    """The integral of the short rate is Gaussian, so each payment has a lognormal discount."""

    def price(end):
        def weight(t):
            return -math.expm1(-kappa * (end - t)) / kappa

        mean = r0 * weight(0) + integrate.quad(lambda t: kappa * level(t) * weight(t), 0, end, limit=200)[0]
        return math.exp(-mean + sigma**2 * integrate.quad(lambda t: weight(t) ** 2, 0, end)[0] / 2)

    return sum(amount * price(date) for date, amount in zip(dates, amounts, strict=True))


def geometric_asian(dates, *, s0, strike, rate, sigma):
    """A call that is paid on the last date. The average of the logarithms is Gaussian."""
    dates = np.asarray(dates)
    mean = math.log(s0) + (rate - sigma**2 / 2) * dates.mean()
    spread = sigma * math.sqrt(np.minimum.outer(dates, dates).mean())
    low = (mean - math.log(strike)) / spread
    forward = math.exp(mean + spread**2 / 2)
    return math.exp(-rate * dates.max()) * (forward * stats.norm.cdf(low + spread) - strike * stats.norm.cdf(low))


def lookback_put(*, s0, rate, sigma, T):
    """With a floating strike, at its start (Goldman, Sosin and Gatto, 1979)."""
    spread, ratio, normal = sigma * math.sqrt(T), sigma**2 / (2 * rate), stats.norm.cdf
    high = (rate + sigma**2 / 2) * T / spread
    return s0 * (math.exp(-rate * T) * (1 - ratio) * normal(spread - high) + ratio * normal(high) - normal(-high))


def stays_below(count):
    """The chance that a symmetric walk is below its start after each of so many steps (Sparre Andersen, 1953)."""
    return comb(2 * count, count) / 4**count


def mean_maximum(count, *, step):
    """Of a Brownian motion at 0 and on so many dates, by Spitzer's identity (1956)."""
    return sum(math.sqrt(step * k / (2 * math.pi)) / k for k in range(1, count + 1))


def mean_exponential_of_maximum(count, *, mean, spread):
    """`E exp(max(0, S₁, ..., Sₙ))` for Gaussian steps, by the recursion that Spitzer's identity gives."""
    k = np.arange(1, count + 1)
    score = mean * np.sqrt(k) / spread
    terms = stats.norm.cdf(-score) + np.exp(k * (mean + spread**2 / 2)) * stats.norm.cdf(score + spread * np.sqrt(k))
    values = [1.0]
    for n in k:
        values.append(terms[:n] @ values[::-1] / n)
    return values[-1]


def ratchet(*, years, fund, rate, fee, sigma):
    highest = mean_exponential_of_maximum(years, mean=rate - fee - sigma**2 / 2, spread=sigma)
    return fund * (math.exp(-rate * years) * highest - math.exp(-fee * years))


def on_dates(count, *, step, s0, rate, sigma, level, final, ended):
    """The price under Black and Scholes, by quadrature from date to date.

    `ended(s, t, later)` gives the value on a date. Cells of the log price have an edge at `level`.
    """
    edges = math.log(level) + 0.001 * np.arange(-3000, 3001)
    prices = np.exp((edges[1:] + edges[:-1]) / 2)

    def chances(offsets):
        return np.diff(stats.norm.cdf(offsets, (rate - sigma**2 / 2) * step, sigma * math.sqrt(step)))

    kernel, values = chances(0.001 * (np.arange(-2000, 2002) - 0.5)), final(prices)
    for date in range(count, 1, -1):
        values = np.pad(ended(prices, date * step, values), 2000, "edge")
        values = math.exp(-rate * step) * np.correlate(values, kernel)
    return math.exp(-rate * step) * chances(edges - math.log(s0)) @ ended(prices, step, values)


PRICES = {
    "coupon_bond": lambda: hull_white_bond(
        np.arange(1, 11) / 2,
        [2.5] * 9 + [102.5],
        r0=0.03,
        kappa=0.3,
        sigma=0.01,
        level=lambda t: np.interp(t, [0, 2, 5], [0.03, 0.04, 0.045]),
    ),
    "asian_fixings": lambda: geometric_asian(np.arange(1, 13) / 12, s0=100, strike=100, rate=0.05, sigma=0.25),
    "monthly_barrier": lambda: on_dates(
        12,
        step=1 / 12,
        s0=100,
        rate=0.05,
        sigma=0.25,
        level=90,
        final=lambda s: np.maximum(s - 100, 0),
        ended=lambda s, t, later: later * (s > 90),
    ),
    "lookback": lambda: lookback_put(s0=100, rate=0.05, sigma=0.25, T=1),
    "autocallable": lambda: on_dates(
        3,
        step=1,
        s0=100,
        rate=0.03,
        sigma=0.25,
        level=100,
        final=lambda s: np.where(s < 70, s, 100),
        ended=lambda s, t, later: np.where(s > 100, 100 + 8 * t, later),
    ),
    "ratchet_annuity": lambda: ratchet(years=10, fund=100, rate=0.03, fee=0.01, sigma=0.2),
}
