"""Choosing which of many starts to search, since a search from each would take too long.

A few paths from every start show which sides are rare but within reach, and a start is searched for each such branch.
The rays that those searches find are then followed from every start, which shows where else a search is worth making.
"""

import math
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, Int

from sdeprob.solvers.monte_carlo.steering.paths import PathEnds, SteeredPaths, batches, new_numbers
from sdeprob.solvers.monte_carlo.steering.routes import LEAST_RADIUS, MOST_RADIUS, Route

FIRST_STARTS = 8  # that are searched whatever the others show

_RANKING_PATHS = 32
_WITHIN_REACH = (2, 9)  # the distances of a side from a start, in the deviations of its margin
_MOST_RAYS = 24  # that are followed from every start
_FEWEST_RAYS = 4
_RAY_PATHS = 24
_ORDINARY_PATHS_PER_RAY = 128  # so that the rays take a small share of the time
_PARALLEL = 0.8  # the cosine from which one ray stands for another


def first_starts(paths: SteeredPaths, starts: Float[np.ndarray, "start d"]) -> Int[np.ndarray, " chosen"]:
    """Returns the indices of a few starts, among which every branch that is rare but within reach is so for some."""
    if len(starts) <= FIRST_STARTS:
        return np.arange(len(starts))
    normals = np.random.default_rng(0).standard_normal((_RANKING_PATHS, paths.size))
    distances = np.concatenate([_distances(ends) for ends in _from_each(paths, starts, normals, True)], -1)
    is_within_reach = (distances > _WITHIN_REACH[0]) & (distances < _WITHIN_REACH[1])
    distances = np.where(is_within_reach, distances, np.inf)

    chosen = {0, len(starts) - 1}
    branches = np.array([side.branch for side in paths.sides], int)
    for branch in np.unique(branches):
        own = distances[branches == branch].min(0)
        if np.isfinite(own).any() and not np.isfinite(own[list(chosen)]).any():
            chosen.add(int(own.argmin()))
    nearest = distances.min(0, initial=np.inf)
    nearest_first = np.argsort(nearest)[: np.isfinite(nearest).sum()]
    places = np.linspace(0, len(nearest_first) - 1, min(max(FIRST_STARTS - len(chosen), 0), len(nearest_first)))
    return np.union1d(list(chosen), nearest_first[places.round().astype(int)])


def _distances(ends: PathEnds) -> Float[np.ndarray, "side start"]:
    assert ends.margins is not None
    with np.errstate(all="ignore"):
        return -ends.margins.mean(-1) / ends.margins.std(-1)


def along_rays(
    paths: SteeredPaths, starts: Float[np.ndarray, "start d"], routes: list[Route], ordinary_paths: int
) -> Iterator[tuple[PathEnds, Float[np.ndarray, "ray path"]]]:
    """Yields, for each start, how paths along these routes end, with the axes `(ray, path)`, and their weights.

    The routes come in the order of their importance, since only the first that differ from each other are followed.
    """
    directions = _distinct_directions(
        routes, np.clip(ordinary_paths // _ORDINARY_PATHS_PER_RAY, _FEWEST_RAYS, _MOST_RAYS)
    )
    if not len(directions):
        return
    spacing = (MOST_RADIUS - LEAST_RADIUS) / _RAY_PATHS
    radii = LEAST_RADIUS + spacing * (np.arange(_RAY_PATHS) + 0.5)
    noise = np.random.default_rng(0).standard_normal((len(directions), _RAY_PATHS, paths.size))
    along = radii - np.einsum("rpn,rn->rp", noise, directions)
    normals = noise + along[..., None] * directions[:, None]
    weights = np.broadcast_to(np.exp(-(radii**2) / 2) * spacing / math.sqrt(2 * math.pi), along.shape)
    for ends in _from_each(paths, starts, normals.reshape(-1, paths.size), False):
        for start in range(len(ends.value)):
            yield PathEnds(*(field[start].reshape(weights.shape) for field in ends[:4])), weights


def _distinct_directions(routes: list[Route], most: int) -> Float[np.ndarray, "ray normal"]:
    """Returns the directions from the origin in which the first of these routes lead."""
    directions: list[np.ndarray] = []
    for route in routes:
        point = route.law.mean
        if route.direction is not None:
            point = point + route.radii.mean() * route.direction
        length = np.linalg.norm(point)
        if length and len(directions) < most and all(point @ other < _PARALLEL * length for other in directions):
            directions.append(point / length)
    return np.array(directions)


def _from_each(
    paths: SteeredPaths, starts: np.ndarray, normals: Float[np.ndarray, "path normal"], with_margins: bool
) -> Iterator[PathEnds]:
    """Yields how paths with these normals end from a batch of the starts, with the last axes `(start, path)`."""
    rng = np.random.default_rng(0)
    held = len(normals) * max(paths.size, len(paths.sides) * with_margins)
    for batch in np.split(starts, np.cumsum(batches(len(starts), held))[:-1]):
        if len(batch):
            numbers = np.tile(new_numbers(rng, len(normals)), len(batch))
            ends = paths.ends(batch, np.tile(normals, (len(batch), 1)), numbers, with_margins=with_margins)
            shape = (len(batch), len(normals))
            yield jax.tree.map(partial(_by_start, shape), ends)


def _by_start(shape: tuple[int, int], array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:-1], *shape)
