"""Solvers as users write them. The first is the manual's own."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

import sdeprob as sp
from tests import ROOT

_PAGE = (ROOT / "docs" / "own-solver.md").read_text(encoding="utf-8")
_names = {"__name__": __name__}
exec(re.search(r"```python\n(.*?)\nmodel =", _PAGE, re.DOTALL)[1], _names)
Euler = _names["Euler"]


@dataclasses.dataclass(frozen=True)
class Boastful(Euler):
    """It claims twice its order."""

    steps: int | None = sp.size(first=8, order=2)


@dataclasses.dataclass(frozen=True)
class FixedSeed(Euler):
    def run(self, problem, starts, key):
        return super().run(problem, starts, jax.random.key(0))


@dataclasses.dataclass(frozen=True)
class Repeating(Euler):
    """Each draw comes sixteen times."""

    def run(self, problem, starts, key):
        fewer = Euler(paths=max(self.paths // 16, 1), steps=self.steps).run(problem, starts, key)
        return sp.Returns.from_draws(fewer._estimate.draws.repeat(16, -1))


@dataclasses.dataclass(frozen=True)
class Simulating(sp.Solver):
    paths: int | None = sp.size(first=2048, order=0.5)
    until: int | None = sp.size(first=16, order=3)

    takes = ("absorb", "reflect", "jumps", "dates", "track")

    def run(self, problem, starts, key):
        duration = self.until if problem.horizon is None else problem.horizon - problem.t0
        states, rewards, discounts = problem.simulate(starts.repeat(self.paths, 0), duration, key)
        total = rewards + discounts * jax.vmap(problem.terminal_reward)(states)
        return sp.Returns.from_draws(total.reshape(len(starts), self.paths))


@dataclasses.dataclass(frozen=True)
class Quantisation(sp.Solver):
    """Backward induction on a line, with no randomness: Euler's step, with a few Gaussian increments."""

    levels: int | None = sp.size(first=32, order=1, least=2)
    steps: int | None = sp.size(first=16, order=1)
    nodes: int | None = sp.size(first=32, order=2, least=8)

    def unsupported(self, problem, starts):
        return "it needs a horizon, and a line" if problem.horizon is None or problem.dimension > 1 else None

    def cost(self, problem, starts):
        return 3e-7 * (self.levels or 32) * (self.steps or 16) * (self.nodes or 32)

    def run(self, problem, starts, key):
        nodes, dt = np.linspace(-4, 4, self.nodes), (problem.horizon - problem.t0) / self.steps
        increments = ndtri((np.arange(8) + 0.5) / 8)
        increments *= dt**0.5 / increments.std()

        def read(laws, x):
            place = np.clip((x - nodes[0]) / (nodes[1] - nodes[0]), 0, len(nodes) - 1.001)
            left, share = place.astype(int), (place % 1)[..., None]
            return laws[left] * (1 - share) + laws[left + 1] * share

        parts = (problem.drift, problem.diffusion, problem.reward, problem.discount_rate)
        at_nodes = jax.jit(lambda t: [jnp.ravel(jax.vmap(one, (None, 0))(t, nodes[:, None])) for one in parts])
        laws = np.asarray(jax.vmap(problem.terminal_reward)(nodes[:, None]))[:, None].repeat(self.levels, 1)
        for t in problem.t0 + dt * np.arange(self.steps)[::-1]:
            drift, sigma, reward, rate = (np.asarray(part)[:, None] for part in at_nodes(t))
            later = read(laws, nodes[:, None] + drift * dt + sigma * increments).reshape(len(nodes), -1)
            laws = reward * dt + np.exp(-rate * dt) * np.sort(later).reshape(len(nodes), self.levels, -1).mean(-1)
        return sp.Returns.from_quantiles(read(laws, np.asarray(starts)[:, 0]))
