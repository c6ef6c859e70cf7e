"""Tune a regulator's gain with Optax: for the mean return, and for the mean of its worst 5%.

python -m examples.tune_for_cvar
"""

import jax
import optax

import sdeprob as sp
from models.regulator import model

tunable = model.replace(policy=lambda x, gain: -gain * x, params={"gain": 1.0})
SIZES, ADAM = sp.MonteCarlo(paths=2048, steps=96), optax.adam(optax.cosine_decay_schedule(0.1, 80))


def tuned(statistic):
    @jax.jit
    def step(gain, state, seed):
        def loss(gain):
            return -statistic(tunable.replace(params={"gain": gain}).evaluate_returns(solver=SIZES, seed=seed))

        move, state = ADAM.update(jax.grad(loss)(gain), state)
        return gain + move, state

    gain, state = 1.0, ADAM.init(1.0)
    for seed in range(80):
        gain, state = step(gain, state, seed)
    return gain


for name, statistic in {"mean": lambda law: law.mean(), "CVaR": lambda law: law.cvar(0.05)}.items():
    gain = tuned(statistic)
    returns = tunable.replace(params={"gain": gain}).evaluate_returns(tol=0.002)
    print(f"for the {name}: gain {gain:.3f}, mean {returns.mean():.4f}, CVaR {returns.cvar(0.05):.4f}")
