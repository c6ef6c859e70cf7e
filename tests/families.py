"""Models beside their exact laws, at several parameter values. Tests and benchmarks share them."""

import json
import math
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Exponential, Normal
from scipy.interpolate import PchipInterpolator
from scipy.special import expit, logit

import sdeprob as sp
from tests import DATA
from tests.exact import barriers, jumps, linear, positive

LEVELS = (np.arange(4000) + 0.5) / 4000


def true_error(returns, quantiles):
    """The project's measure of error, from midpoint quantiles and without the project's own code."""
    spread = np.abs(quantiles - np.median(quantiles)).mean()
    return np.abs(returns.quantile(LEVELS) - quantiles).mean() / spread


def ou(theta=1.0, level=0.0, s=1.0, beta=0.5, x0=1.0):
    model = sp.Model(
        x0=x0,
        drift=lambda x, theta, level: theta * (level - x),
        diffusion=s,
        reward=lambda x: x,
        discount_rate=beta,
        params={"theta": theta, "level": level},
    )
    return model, linear.ou_linear(theta=theta, level=level, s=s, beta=beta, x0=x0)


def linear_system(A, S, c, x0, beta, g=None, T=math.inf):
    model = sp.Model(
        x0=x0,
        drift=lambda x, A: A @ x,
        diffusion=S,
        reward=lambda x, c: c @ x,
        discount_rate=beta,
        horizon=T,
        terminal_reward=None if g is None else lambda x: jnp.array(g) @ x,
        params={"A": np.array(A, float), "c": np.array(c, float)},
    )
    return model, linear.ou_linear_nd(A=A, S=S, c=c, x0=x0, beta=beta, g=g, T=T)


def quadratic(theta=1.0, s=1.0, beta=0.5, x0=1.0, d=1):
    model = sp.Model(
        x0=x0 if d == 1 else np.full(d, x0),
        drift=lambda x, theta: -theta * x,
        diffusion=s,
        reward=lambda x: jnp.sum(x**2),
        discount_rate=beta,
        params={"theta": theta},
    )
    return model, linear.lq_cost(theta=theta, s=s, beta=beta, x0=x0, d=d)


def geometric(mu, s, x0, **rest):
    return sp.Model(
        x0=x0,
        drift=lambda x, mu: mu * x,
        diffusion=lambda x, s: s * x,
        reward=lambda x: x,
        params={"mu": mu, "s": s},
        **rest,
    )


def perpetuity(mu=0.0, s=0.8, beta=1.0, x0=1.0):
    return geometric(mu, s, x0, discount_rate=beta), positive.dufresne(mu=mu, s=s, beta=beta, x0=x0)


class StoredLaw:
    """A law that is slow to compute, interpolated between stored values of its CDF."""

    def __init__(self, name):
        stored = json.loads((DATA / "asian_cdf.json").read_text())[name]
        self.spline = PchipInterpolator(logit(stored["cdf"]), stored["z"])

    def quantile(self, u):
        return self.spline(logit(np.clip(u, *expit(self.spline.x[[0, -1]]))))


def asian(mu, s, T, x0=2.0):
    return geometric(mu, s, x0, horizon=T), StoredLaw(f"mu={mu} s={s} T={T} x0={x0}")


def cir(kappa=1.0, level=0.5, s=0.5, x0=0.5, T=1.0):
    model = sp.Model(
        x0=x0,
        drift=lambda x, kappa, level: kappa * (level - x),
        diffusion=lambda x, s: s * jnp.sqrt(x),
        nonnegative=True,
        reward=lambda x: x,
        horizon=T,
        params={"kappa": kappa, "level": level, "s": s},
    )
    return model, positive.cir_integral(kappa=kappa, level=level, s=s, x0=x0, T=T)


def heston(kappa=1.5, level=0.04, xi=0.5, rho=-0.7, T=1.0):
    """The return is the log of the final price."""
    model = sp.Model(
        x0={"s": 1.0, "v": level},
        drift=lambda s, v, kappa, level: {"v": kappa * (level - v)},
        diffusion=lambda s, v, xi: {"s": s * jnp.sqrt(v), "v": xi * jnp.sqrt(v)},
        correlation=rho,
        nonnegative="v",
        horizon=T,
        terminal_reward=lambda s: jnp.log(s),
        params={"kappa": kappa, "level": level, "xi": xi},
    )
    return model, positive.heston_log_price(kappa=kappa, level=level, xi=xi, v0=level, rho=rho, T=T)


def arcsine(T=1.0):
    return sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x > 0, horizon=T), linear.arcsine(T=T)


def first_passage(mu=0.5, s=1.0, beta=0.5, barrier=1.0):
    wall = sp.Absorb(above=barrier, reward=1.0) if barrier > 0 else sp.Absorb(below=barrier, reward=1.0)
    model = sp.Model(x0=0.0, drift=mu, diffusion=s, discount_rate=beta, boundaries=[wall])
    return model, barriers.first_passage(mu=mu, s=s, beta=beta, barrier=barrier)


def passage_time(mu=1.0, s=1.0, barrier=1.0):
    model = sp.Model(x0=0.0, drift=mu, diffusion=s, reward=1.0, boundaries=[sp.Absorb(above=barrier)])
    return model, barriers.first_passage_time(mu=mu, s=s, barrier=barrier)


def two_barrier(mu=0.5, s=1.0, beta=0.3, x0=0.0, r=-0.1):
    walls = [sp.Absorb(below=-1.0, reward=-1.0), sp.Absorb(above=1.0, reward=2.0)]
    model = sp.Model(x0=x0, drift=mu, diffusion=s, reward=r, discount_rate=beta, boundaries=walls)
    return model, barriers.two_barrier(mu=mu, s=s, beta=beta, x0=x0, r=r)


def ball(d=2, radius=1.0, s=1.0):
    wall = sp.Absorb(where=lambda x: jnp.linalg.norm(x) - radius)
    model = sp.Model(x0=np.zeros(d), diffusion=s, reward=1.0, boundaries=[wall])
    return model, barriers.ball_exit_time(d=d, radius=radius, s=s)


def munos(x0=0.5, gamma=0.3):
    model = sp.Model(
        x0=x0,
        drift=lambda action: action,
        discount_factor=gamma,
        boundaries=[
            sp.Absorb(below=0.0, reward=Normal(1.0, 1.0)),
            sp.Absorb(above=1.0, reward=Normal(2.0, math.sqrt(2))),
        ],
        actions=[-1.0, 1.0],
        policy=lambda x, kink: jnp.where(x < kink, -1.0, 1.0),
        params={"kink": barriers.munos_kink(gamma=gamma)},
    )
    return model, barriers.munos(x0=x0, gamma=gamma)


def regulator(**arguments):
    best = linear.lq_regulator(a=0.2, b=1.0, q=1.0, r=0.5, beta=0.5, **arguments)
    model = sp.Model(
        x0=arguments["x0"],
        drift=lambda x, action: 0.2 * x + action,
        diffusion=arguments["s"],
        reward=lambda x, action: x**2 + 0.5 * action**2,
        discount_rate=0.5,
        actions=sp.Interval(-50.0, 50.0),
        policy=lambda x: -best.gain * x,
    )
    return model, best.law


def reflected(s=1.0, beta=1.0, x0=0.25):
    """Only its moments are known."""
    walls = [sp.Reflect(below=0.0), sp.Reflect(above=1.0)]
    model = sp.Model(x0=x0, diffusion=s, reward=lambda x: x, discount_rate=beta, boundaries=walls)
    return model, barriers.reflected_bm(s=s, beta=beta, x0=x0)


def claims(rate=2.0, jump_mean=0.5, beta=0.8):
    model = sp.Model(x0=0.0, discount_rate=beta, jumps=[sp.Jumps(rate, reward=Exponential(1 / jump_mean))])
    return model, jumps.compound_poisson(rate=rate, jump_mean=jump_mean, beta=beta)


def shot_noise(rate=2.0, jump_mean=0.5, beta=0.8):
    """A state that jumps and then decays. Each jump is worth its size over `1 + beta`."""
    kicks = [sp.Jumps(rate, size=Exponential(1 / jump_mean))]
    model = sp.Model(x0=0.0, drift=lambda x: -x, reward=lambda x: x, discount_rate=beta, jumps=kicks)
    return model, jumps.compound_poisson(rate=rate, jump_mean=jump_mean / (1 + beta), beta=beta)


def regimes(q01=1.0, q10=2.0, beta=0.8, start=0):
    switch = sp.Jumps(lambda x, q01, q10: jnp.where(x > 0.5, q10, q01), size=lambda x: 1 - 2 * x)
    model = sp.Model(x0=start, reward=lambda x: x, discount_rate=beta, jumps=[switch], params={"q01": q01, "q10": q10})
    return model, jumps.regime_switching(q01=q01, q10=q10, beta=beta, start=start)


oscillator = partial(linear_system, S=[[0.0], [1.0]], c=[1.0, 0.0], x0=[1.0, 0.0], beta=0.5)

CASES = {
    "ou": ou,
    "ou-fast": partial(ou, theta=5.0, level=3.0, s=0.4, beta=0.3, x0=-1.0),
    "ou-unstable": partial(ou, theta=-0.2, s=0.3, beta=1.0),
    "oscillator": partial(oscillator, A=[[0.0, 1.0], [-1.0, -0.5]]),
    "oscillator-light": partial(oscillator, A=[[0.0, 1.0], [-4.0, -0.3]]),
    "linear-3d": partial(
        linear_system,
        A=[[-1.0, 0.5, 0.0], [0.2, -0.5, 0.3], [0.0, -1.0, -2.0]],
        S=[[1.0, 0.0], [0.5, 0.5], [-0.3, 1.0]],
        c=[1.0, -1.0, 0.5],
        g=[0.0, 1.0, 1.0],
        x0=[1.0, 0.0, -1.0],
        beta=0.1,
        T=2.0,
    ),
    "quadratic": partial(quadratic, s=0.5),
    "quadratic-origin": partial(quadratic, theta=0.3, beta=1.0, x0=0.0),
    "quadratic-far": partial(quadratic, theta=2.0, s=0.7, beta=0.2, x0=4.0),
    "quadratic-50d": partial(quadratic, d=50),
    "perpetuity": perpetuity,
    "perpetuity-slow": partial(perpetuity, mu=0.02, s=0.2, beta=0.1, x0=100.0),
    "asian": partial(asian, mu=0.05, s=0.5, T=1.0),
    "asian-long": partial(asian, mu=0.18, s=0.3, T=3.0),
    "cir": cir,
    "cir-no-feller": partial(cir, kappa=1.0, level=0.04, s=0.5, x0=0.04, T=2.0),
    "cir-from-zero": partial(cir, kappa=2.0, level=0.3, s=1.5, x0=0.0),
    "heston": heston,
    "heston-calm": partial(heston, kappa=3.0, level=0.09, xi=0.4, rho=0.3, T=2.0),
    "arcsine": arcsine,
    "arcsine-long": partial(arcsine, T=30.0),
    "first-passage": first_passage,
    "first-passage-away": partial(first_passage, mu=0.4, s=0.8, beta=0.1, barrier=-0.5),
    "passage-time": passage_time,
    "passage-time-quick": partial(passage_time, mu=3.0, s=0.5, barrier=0.05),
    "two-barrier": two_barrier,
    "two-barrier-edge": partial(two_barrier, mu=2.0, beta=1.0, x0=-0.9),
    "two-barrier-atoms": partial(two_barrier, mu=-0.3, s=0.6, beta=0.0, x0=0.2, r=0.0),
    "ball": ball,
    "ball-5d": partial(ball, d=5, radius=2.0, s=0.5),
    "munos": munos,
    "munos-left": partial(munos, x0=0.2),
    "munos-patient": partial(munos, x0=0.1, gamma=0.7),
    "regulator": partial(regulator, s=0.7, x0=1.0),
    "claims": claims,
    "claims-frequent": partial(claims, rate=30.0, jump_mean=2.0, beta=0.5),
    "shot-noise": shot_noise,
    "regimes": regimes,
    "regimes-sticky": partial(regimes, q01=0.5, q10=0.7, beta=0.4, start=1),
}

NOT_ON_A_LINE = ("oscillator", "linear-3d", "quadratic-50d", "heston", "ball")
ON_A_LINE = [name for name in CASES if not name.startswith(NOT_ON_A_LINE)]


@cache
def case(name):
    """A model, and the midpoint quantiles of its exact law."""
    model, law = CASES[name]()
    return model, law.quantile(LEVELS)
