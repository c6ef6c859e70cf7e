"""Policy iteration for the mean (Howard, 1960). On a monotone chain its limit is the viscosity solution."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.ndimage import distance_transform_edt

from sdeprob._runtime.arrays import divide
from sdeprob.control.problem import ControlProblem
from sdeprob.errors import SolverError
from sdeprob.pde.chain import Chain
from sdeprob.pde.marching import NEVER_FADES, factorised, income

_MOST_SWEEPS = 200
_SETTLED = 1e-7  # of the values' range
_PATIENCE = 1e-7  # a discount rate, times the lifetime, under which a policy that never ends still has a value


class Rows(NamedTuple):
    """The rate of change of the values at each node, under some actions, is `matrix @ values + source`."""

    codes: np.ndarray
    matrix: sparse.csr_array
    source: np.ndarray
    is_free: np.ndarray

    def slope(self, values: np.ndarray) -> np.ndarray:
        return self.matrix @ values + self.source

    def gain(self, values: np.ndarray, shift: float, later: np.ndarray) -> np.ndarray:
        """What each node's value would gain, were it alone to take these actions."""
        return (self.slope(values) + shift * (later - values)) / (shift - self.matrix.diagonal())


class PolicyValues(NamedTuple):
    """Arrays over `[step, node]`."""

    values: np.ndarray
    codes: np.ndarray
    table: np.ndarray  # as in `TablePolicy`
    is_settled: bool


def best_mean(
    control: ControlProblem, lifetime: float, guess: np.ndarray | None, report: Callable[[float], object]
) -> PolicyValues:
    """By implicit Euler steps, backwards. `guess` holds codes for the last step."""
    action_set = control.dynamics.action_set
    size = control.mesh.size
    patience = _PATIENCE / lifetime * control.dynamics.problem.is_open_ended

    def rows(codes: np.ndarray, t: float) -> Rows:
        codes = control.allowed(np.broadcast_to(codes, (size, codes.shape[-1])))
        return _rows(codes, control.chain(codes, t), control.sense, patience)

    @lru_cache(1)
    def lattice(t: float) -> list[Rows]:
        return [rows(code, t) for code in action_set.lattice()]

    def on_the_date(step: int, later: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, Rows, list[Rows]]:
        """An instant has no motion, so each node's value under an action is known at once."""

        def date_rows(codes: np.ndarray) -> Rows:
            codes = control.allowed(np.broadcast_to(codes, (size, codes.shape[-1])))
            found = control.date_map(codes, control.times[step + 1])
            values = control.sense * found.mean(control.sense * later) if found else later
            return Rows(codes, sparse.csr_array(-sparse.eye_array(size)), values, np.ones(size, bool))

        first = date_rows(guess)
        if not control.dynamics.acts_on_dates:
            return first.source, first, []
        pool = list(map(date_rows, action_set.lattice()))
        search = None if action_set.is_listed else _Search.around(guess)
        values, best, _ = _iterated(first, pool, date_rows, search, later, 0.0, _MOST_SWEEPS // 8)
        return values, best, pool

    is_stationary = len(control.times) == 1
    is_changing = control.dynamics.is_changing
    is_instant = control.is_instant
    middle = action_set.lattice()[len(action_set.lattice()) // 2]
    current = rows(middle if guess is None else guess, control.times[-2:].mean() if is_changing else control.times[-1])
    values = control.sense * control.grid(current.codes[None]).final().mean()
    search = None
    is_fresh = True
    is_settled = True
    history: list[tuple[np.ndarray, ...]] = []
    for step in reversed(range(max(len(control.times) - 1, 1))):
        later = values
        shift = 0.0 if is_stationary or is_instant[step] else 1 / np.diff(control.times)[step]
        if not is_stationary and is_instant[step]:
            (values, best, pool) = on_the_date(step, later, current.codes)
            is_fresh = True
        else:
            t = control.times[step : step + 2].mean() if is_changing else control.times[0]
            current = rows(current.codes, t) if is_changing else current
            pool = lattice(t)
            search = _Search.around(current.codes) if is_fresh and not action_set.is_listed else search
            # From one step to the next the policy changes little, unless an instant lies between.
            sweeps = _MOST_SWEEPS if is_fresh or action_set.is_listed else 3
            values, current, is_done = _iterated(current, pool, partial(rows, t=t), search, later, shift, sweeps)
            best = current
            is_settled = is_settled and (is_done or sweeps == 3)
            is_fresh = False
        if not action_set.is_listed:
            table = _continued(control, best)
        elif pool:
            table = np.stack([one.gain(values, shift, later) for one in pool], -1)
        else:
            table = np.eye(len(action_set.actions))[best.codes[:, 0].astype(int)]
        history.append((values, best.codes, table))
        report(1 / max(len(control.times) - 1, 1))
    if patience and (patience * values).max() > 1e-3 * abs(current.source[current.is_free]).max(initial=0) > 0:
        raise SolverError(NEVER_FADES)
    values, codes, table = (np.array(column[::-1]) for column in zip(*history, strict=True))
    return PolicyValues(values, codes, table, is_settled)


def _iterated(
    current: Rows,
    lattice: list[Rows],
    rows: Callable[[np.ndarray], Rows],
    search: "_Search | None",
    later: np.ndarray,
    shift: float,
    sweeps: int,
) -> tuple[np.ndarray, Rows, bool]:
    """The values of one step, its best actions, and whether they settled. An interval needs a `search`."""
    values = later
    fewest = 0 if search is None else min(8, sweeps - 2)
    for sweep in range(sweeps):
        before = values
        values = _solved(current, shift, later)
        change = abs(values - before).max() / (np.ptp(values) + abs(values).max() * 1e-6 or 1)
        if sweep > fewest and change < _SETTLED:
            return values, current, True
        pool = [current, *lattice, *(search.neighbours(current, values, rows) if search else ())]
        improved = _best_rows(pool, values, shift, later)
        if search:
            search.adapt(improved.codes - current.codes, least=1e-4 if shift else 1e-7)
        current = improved
    return values, current, False


class _Search:
    """Each node looks to either side of its own action, and at the top of the parabola through those."""

    def __init__(self, strides: np.ndarray):
        self._strides = strides

    @classmethod
    def around(cls, codes: np.ndarray) -> "_Search":
        return cls(np.full(codes.shape, 0.05))

    def neighbours(self, current: Rows, values: np.ndarray, rows: Callable[[np.ndarray], Rows]) -> list[Rows]:
        pool = []
        here = current.slope(values)
        move = np.zeros(self._strides.shape)
        for entry, unit in enumerate(np.eye(len(move.T))):
            pool += [rows(current.codes + sign * unit * self._strides) for sign in (-1, 1)]
            (down, up) = (abs(one.codes - current.codes)[:, entry] for one in pool[-2:])
            stride = self._strides[:, entry]
            left = divide(here - pool[-2].slope(values), down)
            right = divide(pool[-1].slope(values) - here, up)
            top = divide(left * up + right * down, 2 * (left - right) * (down * up > 0))
            move[:, entry] = np.clip(top, -16 * stride, 16 * stride)
        return [*pool, rows(current.codes + move)]

    def adapt(self, moves: np.ndarray, least: float) -> None:
        was_short = abs(moves) >= 0.99 * self._strides
        self._strides = np.clip(np.where(was_short, 2 * self._strides, self._strides / 4), least, 0.25)


def _rows(codes: np.ndarray, chain: Chain, sense: float, patience: float) -> Rows:
    matrix = sparse.csr_array(chain.generator - sparse.diags_array(chain.rate + patience))
    return Rows(codes, matrix, sense * income(chain), chain.is_free)


def _solved(rows: Rows, shift: float, later: np.ndarray) -> np.ndarray:
    return factorised(shift * sparse.eye_array(len(later)) - rows.matrix).solve(rows.source + shift * later)


def _best_rows(pool: list[Rows], values: np.ndarray, shift: float, later: np.ndarray) -> Rows:
    """The first rows are kept unless others beat them by more than rounding, or ties could cycle."""
    slopes = np.array([one.slope(values) + shift * (later - values) for one in pool])
    rounding = 1e-14 * np.array([abs(one.matrix.diagonal() * values) for one in pool])
    slopes[0] = 0
    slopes[1:] -= rounding[1:]
    picked = slopes.argmax(0) * len(values) + np.arange(len(values))
    codes, matrices, sources, is_free = zip(*pool, strict=True)
    codes, source, is_free = (np.concatenate(parts)[picked] for parts in (codes, sources, is_free))
    return Rows(codes, sparse.vstack(matrices, "csr")[picked], source, is_free)


def _continued(control: ControlProblem, rows: Rows) -> np.ndarray:
    """The codes. Where a path has ended every action is as good, so those nodes copy their nearest free one."""
    index = distance_transform_edt(
        ~rows.is_free.reshape(control.mesh.shape), return_distances=False, return_indices=True
    )
    return rows.codes[control.mesh.number(index.reshape(len(index), -1).T)] if rows.is_free.any() else rows.codes
