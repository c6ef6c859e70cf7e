"""The Gaussian laws from which steered paths draw their normals, and their fit to weighted draws.

The best law for a rare outcome is the standard normal one, times the size of the outcome. The cross-entropy method
(Rubinstein, 1997) comes near it by fitting a Gaussian to draws that are weighted so. In many dimensions most of such a
fit is noise, so only changes that stand out of the noise are made.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_ORDINARY_SHARE = 0.05  # of the draws, which follow the standard normal law, so that no weight is above 20
_RELAXED_SHARE = 0.2  # of a route's draws, which are nowhere narrower than that law
_LADDER_CENTRE = 0.6  # of a route's radius
_LADDER_WIDTH = 0.25  # the same
_EVEN_SHARE = 0.1  # of the draws, which go evenly to all routes, since a route's own share may be underestimated

_FEWEST_FOR_A_FIT = 20  # effective draws
_DRAWS_PER_DIRECTION = 4  # effective draws, that a covariance needs for each of its directions
_MOST_DIRECTIONS = 128
_WIDENING = 2.0  # of a variance that has shrunk, so that the draws reach beyond those that it was fitted to
_LEAST_SCALE = 1e-13
_LEAST_VARIANCE = 1e-14  # that one step can measure, over the variance before it
_LEAST_WEIGHT = 1e-3  # of a route's largest, for a draw to take part in its fit
_LEAST_RESPONSIBILITY = 0.03  # of a route for a draw, the same; so the work of a fit does not grow with the routes
_MOST_SCALE = 6.0
_STRAY = 20  # standard deviations along one of a law's directions
_LEAST_WIDTH = 1.01

# These are nominal seconds for one law's density at one draw: for each normal, and beside those.
_DENSITY_SECONDS = (1e-10, 1.5e-8)


class Gaussian(NamedTuple):
    """A Gaussian law whose variance is 1 in all but a few directions, or else the same in all.

    Attributes:
        directions: Orthonormal vectors.
        scales: The standard deviation along each.
        width: The standard deviation in all directions. If it is not 1, there are no `directions`.
    """

    mean: Float[np.ndarray, " normal"]
    directions: Float[np.ndarray, "direction normal"]
    scales: Float[np.ndarray, " direction"]
    width: float = 1.0

    @classmethod
    def shifted(cls, mean: Float[np.ndarray, " normal"]) -> "Gaussian":
        """Returns the standard normal law, moved to this mean."""
        return cls(mean, np.zeros((0, len(mean))), np.zeros(0))

    def from_standard(self, normals: Float[np.ndarray, "draw normal"]) -> Float[np.ndarray, "draw normal"]:
        """Turns draws from the standard normal law into draws from this one."""
        return self.mean + self.width * self._stretched(normals, self.scales)

    def to_standard(self, draws: Float[np.ndarray, "draw normal"]) -> Float[np.ndarray, "draw normal"]:
        """Is the inverse of `from_standard`."""
        return self._stretched(draws - self.mean, 1 / self.scales) / self.width

    def _stretched(self, vectors: np.ndarray, factors: np.ndarray) -> np.ndarray:
        if not len(factors):
            return vectors
        return vectors + (vectors @ self.directions.T * (factors - 1)) @ self.directions

    def log_ratio(self, draws: Float[np.ndarray, "draw normal"]) -> Float[np.ndarray, " draw"]:
        """Returns the logarithm of its density over the standard normal one."""
        return log_ratios([self], draws)[:, 0]

    def relaxed(self) -> "Gaussian":
        """Returns the law with no scale below 1. The weights of a narrow law alone would be unbounded."""
        is_wide = self.scales > 1
        return Gaussian(self.mean, self.directions[is_wide], self.scales[is_wide], self.width)

    def ladder(self) -> "Gaussian":
        """Returns a law that covers the way from the origin to its mean."""
        if self.width != 1:
            return self._replace(width=self.width**_LADDER_CENTRE)
        radius = float(np.linalg.norm(self.mean))
        if _LADDER_WIDTH * radius <= 1:
            return Gaussian.shifted(_LADDER_CENTRE * self.mean)
        return Gaussian(_LADDER_CENTRE * self.mean, self.mean[None] / radius, np.array([_LADDER_WIDTH * radius]))

    def fitted(self, draws: Float[np.ndarray, "draw normal"], weights: Float[np.ndarray, " draw"]) -> "Gaussian":
        """Returns the law after one step of the cross-entropy method, or itself if too few draws have weight.

        The draws are first standardised by this law, so that noise has one size in every direction.
        """
        # A narrow law is left as narrow as most of its weight allows. One stray draw would otherwise undo it.
        is_stray = (np.abs((draws - self.mean) @ self.directions.T) > _STRAY * self.scales).any(1)
        if weights @ is_stray < weights.sum() / 2:
            draws, weights = draws[~is_stray], weights[~is_stray]
        count = effective_count(weights)
        if count < _FEWEST_FOR_A_FIT:
            return self
        weights = weights / weights.sum()
        if self.width != 1:
            return self._replace(width=max(math.sqrt(weights @ (draws**2).mean(1)), _LEAST_WIDTH))
        standard = self.to_standard(draws)
        centre = weights @ standard
        centred = standard - centre
        variances = weights @ centred**2
        # A direction that has narrowed has less noise in its mean, so the mean is judged apart along such directions.
        basis = self._basis(centre, variances, count)
        changes, vectors = _significant_eigenpairs(centred @ basis.T, weights, count)
        changed = vectors @ basis
        along_changed = changed.T @ (changed @ centre)
        mean = self.from_standard((along_changed + _shrunk(centre - along_changed, count))[None])[0]
        return self._composed(mean, changed, np.where(changes < 1, np.minimum(_WIDENING * changes, 1), changes))

    def _basis(self, centre: np.ndarray, variances: np.ndarray, count: float) -> Float[np.ndarray, "vector normal"]:
        """Returns orthonormal vectors among which the variance is fitted: all there are, if the draws are enough.

        Otherwise they span its present directions, its new mean, and the coordinates whose variance has changed.
        """
        size = len(centre)
        most = int(min(count / _DRAWS_PER_DIRECTION, _MOST_DIRECTIONS))
        if size <= most:
            return np.eye(size)
        surprise = np.abs(np.log(np.maximum(variances, _LEAST_SCALE))) * math.sqrt(count / 2)
        coordinates = np.argsort(-surprise)[: min(np.count_nonzero(surprise > _noise_level(size)), most)]
        new_mean = self.mean + _shrunk(centre, count)
        return _orthonormal(np.vstack([self.directions, new_mean, np.eye(size)[coordinates]]))

    def _composed(self, mean: np.ndarray, directions: np.ndarray, variances: np.ndarray) -> "Gaussian":
        """Returns the law at this mean, whose standardised draws have these variances along these directions."""
        span = _orthonormal(np.vstack([self.directions, directions]))
        change = Gaussian(mean, directions, np.sqrt(variances))
        # The rows are the images of the span's vectors under both stretches. Singular values keep the digits of a scale
        # that is tiny, where the eigenvalues of a covariance would square it.
        images = self._stretched(change._stretched(span, change.scales), self.scales) @ span.T
        _, scales, vectors = np.linalg.svd(images)
        is_kept = np.abs(np.log(np.maximum(scales, _LEAST_SCALE))) > 0.1
        return Gaussian(mean, vectors[is_kept] @ span, np.clip(scales[is_kept], _LEAST_SCALE, _MOST_SCALE))


def log_ratios(laws: list[Gaussian], draws: Float[np.ndarray, "draw normal"]) -> Float[np.ndarray, "draw law"]:
    """Returns the logarithm of each law's density over the standard normal one.

    For the mean `μ`, the directions `uⱼ` and the scales `sⱼ`, with `yⱼ = uⱼ · (z - μ)`, that is

        z · μ - |μ|² / 2 + Σⱼ (yⱼ² (1 - 1 / sⱼ²) / 2 - log sⱼ).

    A law of the width `w` has the mean 0, and in `n` dimensions it gives `|z|² (1 - 1 / w²) / 2 - n log w`.
    """
    means = np.array([law.mean for law in laws])
    ratios = draws @ means.T - (means**2).sum(1) / 2
    widths = np.array([law.width for law in laws])
    if (is_wide := widths != 1).any():
        squares = np.einsum("ij,ij->i", draws, draws)[:, None]
        ratios[:, is_wide] = squares * (1 - widths[is_wide] ** -2) / 2 - draws.shape[1] * np.log(widths[is_wide])
    directions = np.vstack([law.directions for law in laws])
    if len(directions):
        owners = np.repeat(np.arange(len(laws)), [len(law.scales) for law in laws])
        scales = np.concatenate([law.scales for law in laws])
        along = draws @ directions.T - (directions * means[owners]).sum(1)
        terms = along**2 * (1 - scales**-2) / 2 - np.log(scales)
        stretched, firsts = np.unique(owners, return_index=True)
        ratios[:, stretched] += np.add.reduceat(terms, firsts, axis=1)
    return ratios


class MixtureDraws(NamedTuple):
    """Draws from a `Mixture`.

    Attributes:
        weights: The standard normal density over the mixture's.
        responsibilities: The share of the mixture's density that each route gives.
    """

    normals: Float[np.ndarray, "draw normal"]
    weights: Float[np.ndarray, " draw"]
    responsibilities: Float[np.ndarray, "draw route"]


class Mixture(NamedTuple):
    """A law for each of some routes, with safeguards: the standard normal law, and two wider forms of each route's.

    Attributes:
        shares: The share of the outcome that each route is thought to give.
        ladder_share: The share of a route's draws that cover the way to it.
    """

    routes: list[Gaussian]
    shares: Float[np.ndarray, " route"]
    ladder_share: float

    def seconds_of(self, count: int) -> float:
        """Returns the nominal time of weighing so many draws."""
        for_a_normal, beside = _DENSITY_SECONDS
        return count * 3 * len(self.routes) * (for_a_normal * len(self.routes[0].mean) + beside)

    def draws(self, rng: np.random.Generator, count: int) -> MixtureDraws:
        """Returns so many independent draws."""
        size = len(self.routes[0].mean)
        laws = [form for law in self.routes for form in (law, law.relaxed(), law.ladder())]
        laws.append(Gaussian.shifted(np.zeros(size)))
        of_routes = (1 - _EVEN_SHARE) * self.shares / self.shares.sum() + _EVEN_SHARE / len(self.routes)
        of_forms = [1 - _RELAXED_SHARE - self.ladder_share, _RELAXED_SHARE, self.ladder_share]
        chances = np.r_[(1 - _ORDINARY_SHARE) * np.outer(of_routes, of_forms).ravel(), _ORDINARY_SHARE]

        normals = rng.standard_normal((count, size))
        ends = np.cumsum(rng.multinomial(count, chances / chances.sum()))
        for law, begin, end in zip(laws, np.r_[0, ends[:-1]], ends, strict=True):
            normals[begin:end] = law.from_standard(normals[begin:end])
        ratios = log_ratios(laws, normals) + np.log(chances)
        largest = ratios.max(1, keepdims=True)
        densities = np.exp(ratios - largest)
        total = densities.sum(1, keepdims=True)
        by_route = densities[:, :-1].reshape(count, len(self.routes), -1).sum(-1)
        return MixtureDraws(
            normals, np.exp(-largest[:, 0]) / total[:, 0], by_route / np.maximum(by_route.sum(1, keepdims=True), 1e-300)
        )

    def fitted(self, draws: MixtureDraws, importance: Float[np.ndarray, " draw"]) -> "Mixture":
        """Returns the mixture after one step of expectation-maximisation. `importance` includes the weights."""
        counts = np.flatnonzero(importance)
        by_route = importance[counts, None] * draws.responsibilities[counts]
        totals = by_route.sum(0)
        if not totals.sum():
            return self
        routes = []
        for law, weights, shares in zip(self.routes, by_route.T, draws.responsibilities[counts].T, strict=True):
            has_weight = (weights > _LEAST_WEIGHT * weights.max()) & (shares > _LEAST_RESPONSIBILITY)
            routes.append(law.fitted(draws.normals[counts[has_weight]], tempered(weights[has_weight])))
        # Half of the old shares stays, so that one unlucky round does not starve a route.
        shares = totals / totals.sum() + self.shares / self.shares.sum()
        return self._replace(routes=routes, shares=shares / 2)


def effective_count(weights: Float[np.ndarray, " draw"]) -> float:
    """Returns the number of equally weighted draws that would be as good, `(Σ w)² / Σ w²`."""
    largest = weights.max(initial=0)
    return float((weights / largest).sum() ** 2 / ((weights / largest) ** 2).sum()) if largest else 0.0


def tempered(weights: Float[np.ndarray, " draw"]) -> Float[np.ndarray, " draw"]:
    """Returns the weights with the largest few lowered to the next, so that no one draw decides a fit."""
    lowered = int(math.sqrt(len(weights)) / 2)
    return np.minimum(weights, np.sort(weights)[-1 - lowered]) if len(weights) else weights


def _noise_level(size: int) -> float:
    """Returns a number that hardly ever is passed by the largest of so many standard normals."""
    return math.sqrt(2 * math.log(size + 1)) + 1.5


def _shrunk(mean: Float[np.ndarray, " normal"], count: float) -> Float[np.ndarray, " normal"]:
    """Returns the mean of so many standard draws without its noise.

    Entries that stand out are kept. The rest are shrunk together by James and Stein's factor, here with a margin, so
    that they become 0 if they are no larger than chance would make them.
    """
    stands_out = np.abs(mean) * math.sqrt(count) > _noise_level(len(mean))
    rest = np.where(stands_out, 0, mean)
    freedom = np.count_nonzero(~stands_out)
    chi_squared = count * rest @ rest
    is_signal = chi_squared > freedom + 3 * math.sqrt(2 * freedom)
    return np.where(stands_out, mean, mean * (1 - freedom / chi_squared) if is_signal else 0)


def _significant_eigenpairs(
    centred: Float[np.ndarray, "draw vector"], weights: Float[np.ndarray, " draw"], count: float
) -> tuple[Float[np.ndarray, " pair"], Float[np.ndarray, "pair vector"]]:
    """Returns the variances of standardised draws that differ from 1 by more than chance, and their directions.

    By Marchenko and Pastur's law, chance puts the standard deviations within `1 ± √(vectors / draws)`.
    """
    variances, vectors = np.linalg.eigh((weights * centred.T) @ centred)
    deviations = np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
    reach = math.sqrt(centred.shape[1] / count) + 3 / math.sqrt(count)
    is_changed = np.abs(deviations - 1) > reach
    return deviations[is_changed] ** 2, vectors.T[is_changed]


def _orthonormal(vectors: Float[np.ndarray, "vector normal"]) -> Float[np.ndarray, "rank normal"]:
    """Returns an orthonormal basis of the vectors' span."""
    if not len(vectors):
        return vectors
    _, sizes, basis = np.linalg.svd(vectors, full_matrices=False)
    return basis[sizes > 1e-14 * sizes.max()]
