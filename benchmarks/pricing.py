"""Prices beside QuantLib's Monte Carlo engines at equal error, and the cost of sensitivities."""

import time
from functools import partial

import jax.numpy as jnp
import numpy as np
import QuantLib as ql

import sdeprob as sp
from benchmarks.timing import first_and_best, rounded
from models import bermudan_put
from tests.exact import options

TODAY, YEAR = ql.Date(1, 1, 2025), ql.Date(1, 1, 2026)
RTOL, TRIAL = 1e-3, 2**16


def curve(rate):
    return ql.YieldTermStructureHandle(ql.FlatForward(TODAY, rate, ql.Actual365Fixed()))


def stock(spot, rate):
    vol = ql.BlackVolTermStructureHandle(ql.BlackConstantVol(TODAY, ql.NullCalendar(), 0.2, ql.Actual365Fixed()))
    return ql.BlackScholesProcess(ql.QuoteHandle(ql.SimpleQuote(spot)), curve(rate), vol)


def peer(option, engine):
    """Its time until three standard errors meet `RTOL`, scaled from a trial. Its bias is not counted."""
    option.setPricingEngine(engine(requiredSamples=TRIAL, antitheticVariate=True, seed=1))
    start, price = time.perf_counter(), option.NPV()
    return (time.perf_counter() - start) * (3 * option.errorEstimate() / (RTOL * price)) ** 2


def prices():
    ql.Settings.instance().evaluationDate = TODAY
    call, european = ql.PlainVanillaPayoff(ql.Option.Call, 100), ql.EuropeanExercise(YEAR)
    heston = ql.HestonProcess(curve(0.05), curve(0), ql.QuoteHandle(ql.SimpleQuote(100)), 0.04, 2, 0.04, 0.3, -0.7)
    finding_the_rule = np.array(first_and_best(bermudan_put.model.optimize_policy, 1))
    cases = {
        "Call": (0, options.CALL, options.call(), ql.VanillaOption(call, european), ql.MCEuropeanEngine, 1),
        "Knock-out": (
            *(0, options.KNOCK_OUT, options.knock_out()),
            *(ql.BarrierOption(ql.Barrier.DownOut, 90, 0, call, european), ql.MCBarrierEngine, 8),
        ),
        "Heston": (
            0,
            options.HESTON,
            options.heston(),
            ql.VanillaOption(call, european),
            ql.MCEuropeanHestonEngine,
            16,
        ),
        "Bermudan put": (
            *(finding_the_rule, bermudan_put.model.optimize_policy(), options.put_on_a_tree(50)),
            ql.VanillaOption(ql.PlainVanillaPayoff(ql.Option.Put, 40), ql.AmericanExercise(TODAY, YEAR)),
            *(ql.MCAmericanEngine, 50),
        ),
    }
    processes = {"Heston": heston, "Bermudan put": stock(36, 0.06)}
    for name, (before, model, exact, option, engine, steps) in cases.items():
        price = partial(model.evaluate_returns, target=sp.Mean(), rtol=RTOL, progress=False)
        first, warm = before + np.array(first_and_best(price, 1))
        theirs = peer(option, partial(engine, processes.get(name, stock(100, 0.05)), "pseudorandom", timeSteps=steps))
        yield {
            "contract": name,
            "true error": f"{abs(price().mean() / exact - 1):.3%}",
            "first, s": rounded(first),
            "warm, s": rounded(warm),
            "QuantLib, s": rounded(theirs),
        }
    yield from _basket()


def _basket():
    basket = options.CALL.replace(
        x0=np.full(5, 100.0),
        correlation=0.3,
        terminal_reward=lambda x: jnp.maximum(x.mean() - 100, 0),
        params={"vol": np.full(5, 0.2)},
    )
    calls = {
        "A basket of five": partial(basket.evaluate_returns, target=sp.Mean(), rtol=RTOL),
        "Its ten deltas and vegas": partial(basket.sensitivities, ["x0", "vol"], rtol=RTOL),
        "The same to 1%": partial(basket.sensitivities, ["x0", "vol"]),
    }
    for name, call in calls.items():
        first, warm = first_and_best(partial(call, progress=False), 1)
        yield {"contract": name, "first, s": rounded(first), "warm, s": rounded(warm)}
