"""Metropolis and Hastings' sampler, with an independent Student proposal that is fitted during the warm-up.

For a few parameters and much data it needs two values of the likelihood for each draw, where NUTS needs about five
gradients. Every fourth move is a step of a random walk, which frees a chain from wherever the proposal is thin. For a
posterior with several modes the proposal is a mixture, so chains jump between them and visit each for its true share.

It is used in place of NumPyro's gradient-free kernels because it wastes fewer evaluations of the potential, which are
nearly all of the cost. `benchmarks/README.md` has the figures.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.progress import OnProgress
from sdeprob._runtime.threads import in_threads, stop_if_abandoned

_DEGREES_OF_FREEDOM = 7  # of the proposal
_FIRST_WIDTH = 1.2  # of the first proposal, relative to Laplace's approximation
_PRIOR_DRAWS = 10  # in a refit, the previous proposal has the weight of so many draws for each unknown
_RANDOM_WALK_PERIOD = 4  # moves, of which the last is a step of the random walk
_RANDOM_WALK_LENGTH = 2  # of a typical step, in the metric of the proposal's scale
_EVEN_SHARE = 0.2  # of the proposals, that go to all modes alike, in case one is heavier than it has seemed

Potential = Callable[[np.ndarray], float]  # minus the log of an unnormalised density


class Mode(NamedTuple):
    """Laplace's approximation at one mode, whose covariance is `factor @ factor.T`, and its share of the mass."""

    position: Float[np.ndarray, " unknown"]
    factor: Float[np.ndarray, "unknown unknown"]
    weight: float


class _Student(NamedTuple):
    """A multivariate Student law, whose scale matrix is `factor @ factor.T`."""

    centre: Float[np.ndarray, " unknown"]
    factor: Float[np.ndarray, "unknown unknown"]

    def draw(self, rng: np.random.Generator) -> Float[np.ndarray, " unknown"]:
        """Returns a draw, as a normal one that is divided by the root of a chi-squared over its degrees of freedom."""
        normal = self.factor @ rng.normal(size=len(self.centre))
        return self.centre + normal * (_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM)) ** 0.5

    def random_step(self, rng: np.random.Generator) -> Float[np.ndarray, " unknown"]:
        """Returns a centred normal step with the proposal's shape."""
        size = len(self.centre)
        return _RANDOM_WALK_LENGTH / size**0.5 * self.factor @ rng.normal(size=size)

    def refitted(self, positions: Float[np.ndarray, "draw unknown"]) -> "_Student":
        """Returns a weighted average of this law's centre and scale, and of the draws' mean and covariance.

        The average keeps the scale matrix positive definite when the draws are few, or the chains hardly moved.
        """
        if not len(positions):
            return self
        weight = len(positions) / (len(positions) + _PRIOR_DRAWS * len(self.centre))
        mean = positions.mean(0)
        centred = positions - mean
        covariance = weight * centred.T @ centred / len(centred) + (1 - weight) * self.factor @ self.factor.T
        return _Student(self.centre + weight * (mean - self.centre), np.linalg.cholesky(covariance))


class _Proposal:
    """A mixture with one Student law for each mode. `masses` are in proportion to the modes' shares."""

    def __init__(self, members: Sequence[_Student], masses: Float[np.ndarray, " mode"]):
        self.members = members
        self.weights = (1 - _EVEN_SHARE) * masses / masses.sum() + _EVEN_SHARE / len(members)
        self._centres = np.array([member.centre for member in members])
        factors = np.array([member.factor for member in members])
        self._inverse_factors = np.linalg.inv(factors)
        self._log_heights = np.log(self.weights) - np.linalg.slogdet(factors)[1]

    def member(self, rng: np.random.Generator) -> _Student:
        """Draws one of the laws. The choice does not depend on a chain's position, so a random walk stays symmetric."""
        return self.members[rng.choice(len(self.members), p=self.weights) if len(self.members) > 1 else 0]

    def log_density(self, position: Float[np.ndarray, " unknown"]) -> float:
        """Returns the log density, up to a constant."""
        return float(np.logaddexp.reduce(self._log_densities(position)))

    def refitted(self, positions: Float[np.ndarray, "draw unknown"]) -> "_Proposal":
        """Returns the mixture with each law and its weight fitted to the draws that it is likeliest to have given."""
        owners = np.array([self._log_densities(position).argmax() for position in positions])
        members = [member.refitted(positions[owners == index]) for index, member in enumerate(self.members)]
        return _Proposal(members, np.bincount(owners, minlength=len(members)))

    def _log_densities(self, position: Float[np.ndarray, " unknown"]) -> Float[np.ndarray, " mode"]:
        """Returns the log of each law's weight times its density, up to one constant."""
        squares = ((self._inverse_factors @ (position - self._centres)[..., None]) ** 2).sum((1, 2))
        return self._log_heights - (_DEGREES_OF_FREEDOM + len(position)) / 2 * np.log1p(squares / _DEGREES_OF_FREEDOM)


class _ChainDraws(NamedTuple):
    """The draws of one stage, for one chain or with the chains on a first axis."""

    positions: Float[np.ndarray, "... draw unknown"]
    potentials: Float[np.ndarray, "... draw"]
    met_nan: Bool[np.ndarray, "... draw"]  # whether the potential was NaN at the last proposal before the draw


def metropolis(
    potential: Potential,
    modes: Sequence[Mode],
    rng: np.random.Generator,
    chains: int,
    warmup: int,
    draws: int,
    moves: int,
    report: OnProgress,
) -> tuple[Float[np.ndarray, "chain draw unknown"], dict[str, np.ndarray]]:
    """Returns the positions that the chains visit, and their statistics under ArviZ's names.

    The first proposal comes from Laplace's approximation at each mode. It is refitted to all chains together, after a
    third of the warm-up and at its end. Each draw takes `moves` moves, or half as many in the warm-up, so `moves` must
    be at least 2. A proposal whose potential is NaN is rejected, and counts as a divergence if it is the last before a
    draw.
    """
    members = [_Student(mode.position, _FIRST_WIDTH * mode.factor) for mode in modes]
    proposal = _Proposal(members, np.array([mode.weight for mode in modes]))
    chain_rngs = rng.spawn(chains)
    positions = [members[chain % len(members)].draw(rng) for chain in range(chains)]

    def report_draws(count: float) -> None:
        report(count / chains / (warmup + draws))

    def run_stage(count: int, moves_per_draw: int) -> _ChainDraws:
        run = partial(_run_chain, potential, proposal, count, moves_per_draw, report_draws)
        results = in_threads(lambda chain: run(positions[chain], chain_rngs[chain]), range(chains))
        return _ChainDraws(*(np.array(field) for field in zip(*results, strict=True)))

    for count in (warmup // 3, warmup - warmup // 3):
        if count:
            stage = run_stage(count, moves // 2)
            positions = list(stage.positions[:, -1])
            after_burn_in = stage.positions[:, count // 8 :]
            proposal = proposal.refitted(after_burn_in.reshape(-1, after_burn_in.shape[-1]))
    kept = run_stage(draws, moves)
    return kept.positions, {"lp": -kept.potentials, "diverging": kept.met_nan}


def _run_chain(
    potential: Potential,
    proposal: _Proposal,
    draws: int,
    moves_per_draw: int,
    report_draws: Callable[[float], None],
    position: Float[np.ndarray, " unknown"],
    rng: np.random.Generator,
) -> _ChainDraws:
    """Runs one chain with a fixed proposal `q`.

    A move from `x` to `y` is accepted with the chance `exp(U(x) - U(y)) q(x) / q(y)`, where `U` is the potential. For
    a step of the random walk, which is symmetric, the ratio is 1.
    """
    # No comparison with NaN is true, so a chain that started there would never move.
    value = np.nan_to_num(potential(position), nan=np.inf)
    rows = []
    for move in range(1, moves_per_draw * draws + 1):
        stop_if_abandoned()
        if move % _RANDOM_WALK_PERIOD == 0:
            proposed = position + proposal.member(rng).random_step(rng)
            log_ratio = 0.0
        else:
            proposed = proposal.member(rng).draw(rng)
            log_ratio = proposal.log_density(position) - proposal.log_density(proposed)
        proposed_value = potential(proposed)
        if proposed_value < value + log_ratio + rng.exponential():  # which is minus the log of a uniform
            position = proposed
            value = proposed_value
        if move % moves_per_draw == 0:
            rows.append((position, value, np.isnan(proposed_value)))
        report_draws(1 / moves_per_draw)
    return _ChainDraws(*(np.array(field) for field in zip(*rows, strict=True)))
