"""Policy iteration for the mean (Howard, 1960). On a monotone chain its limit is the viscosity solution.

With the generator `L`, the discount rate `β` and the reward rate `r` under the action `a`, each implicit Euler step
backwards in time solves

    max over a of [(L - β) v + r] + shift (later - v) = 0,

where `later` holds the values at the step's end, and `shift` is one over the step's length. A stationary problem has
`shift = 0`. Policy iteration solves for `v` under the current actions, gives each node its best action for that `v`,
and repeats.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.ndimage import distance_transform_edt

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress
from sdeprob.control.problem import ControlProblem
from sdeprob.errors import SolverError
from sdeprob.pde.marching import NEVER_FADES, factorised, income

_MOST_ITERATIONS = 200  # in one time step
_MOST_ITERATIONS_ON_A_DATE = _MOST_ITERATIONS // 8
_WARM_ITERATIONS = 3  # for an interval, in a step that starts from the actions of the step after it
_FEWEST_SEARCHES = 8  # iterations in which a local search adapts its strides, before the values can count as settled
_SETTLED = 1e-7  # the change in one iteration, as a share of the values' range, below which they have settled
_LEAST_RANGE = 1e-6  # the share of the values' size that is added to their range, in case they are all equal
_ROUNDING = 1e-14  # the relative rounding error of one row of the equation

# With no horizon and no discount, a policy that never ends would have no value. So this discount is added.
_ADDED_DISCOUNT = 1e-7  # a rate, times the lifetime
_MOST_DISCOUNTED = 1e-3  # the share of the largest reward rate that it may take, or else the true value is infinite

# The strides of the local search are shares of the interval of actions.
_FIRST_STRIDE = 0.05
_LONGEST_STRIDE = 0.25
_SHORTEST_STRIDE_IN_TIME = 1e-4  # in a time step, after which the best action moves on
_SHORTEST_STRIDE = 1e-7  # in a stationary problem, or on a date
_MOST_STRIDES = 16  # by which the top of the parabola may be away from the current action


class PolicyOperator(NamedTuple):
    """The affine map `v -> (L - β) v + r`, when each node takes the action of its code.

    Each row depends on its own node's action alone, so the rows of several operators can be mixed.

    Attributes:
        matrix: It is `L - β`.
        source: It is `r`, with the mean payments of endings and jumps.
        is_free: Marks the nodes at which a path can be without having ended.
    """

    codes: Float[np.ndarray, "node code"]
    matrix: sparse.csr_array
    source: Float[np.ndarray, " node"]
    is_free: Bool[np.ndarray, " node"]

    def apply(self, values: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        """Returns `(L - β) values + r`."""
        return self.matrix @ values + self.source

    def evaluate(self, shift: float, later: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        """Returns the values of these actions, which solve `(L - β) v + r + shift (later - v) = 0`."""
        system = shift * sparse.eye_array(len(later)) - self.matrix
        return factorised(system).solve(self.source + shift * later)

    def residual(self, values: np.ndarray, shift: float, later: np.ndarray) -> Float[np.ndarray, " node"]:
        """Returns `(L - β) values + r + shift (later - values)`. It is positive where these actions would do better."""
        return self.apply(values) + shift * (later - values)

    def advantage(self, values: np.ndarray, shift: float, later: np.ndarray) -> Float[np.ndarray, " node"]:
        """Returns what each node's value would gain by its action here, if all other nodes kept their values."""
        return self.residual(values, shift, later) / (shift - self.matrix.diagonal())


OperatorOf = Callable[[np.ndarray], PolicyOperator]  # builds the operator for a code at each node


class PolicyValues(NamedTuple):
    """The best policy and its values, at the start of each time step. A stationary problem has one step.

    Attributes:
        values: The mean return, times the problem's `sense`.
        table: The entries of a `TablePolicy`.
        is_settled: Whether policy iteration converged in every step in which it was meant to.
    """

    values: Float[np.ndarray, "step node"]
    codes: Float[np.ndarray, "step node code"]
    table: Float[np.ndarray, "step node entry"]
    is_settled: bool


class _BestStep(NamedTuple):
    """The solution of one time step. The fields are those of `PolicyValues`, without the axis of steps."""

    values: Float[np.ndarray, " node"]
    codes: Float[np.ndarray, "node code"]
    table: Float[np.ndarray, "node entry"]
    is_settled: bool


def best_mean(
    control: ControlProblem, lifetime: float, guess: Float[np.ndarray, "node code"] | None, report: OnProgress
) -> PolicyValues:
    """Returns the policy with the best mean return, by implicit Euler steps backwards in time.

    `lifetime` is the typical time for which a path's rewards count. `guess` holds first codes for the last step.
    """
    induction = _PolicyInduction(control, lifetime, guess)
    values = induction.final_values()
    is_instant = control.is_instant
    step_count = max(len(control.times) - 1, 1)
    steps = []
    for step in reversed(range(step_count)):
        if not control.is_stationary and is_instant[step]:
            best = induction.across_instant(step, values)
        else:
            best = induction.across_step(step, values)
        steps.append(best)
        values = best.values
        report(1 / step_count)
    induction.require_finite(values)

    steps.reverse()
    return PolicyValues(
        values=np.array([best.values for best in steps]),
        codes=np.array([best.codes for best in steps]),
        table=np.array([best.table for best in steps]),
        is_settled=all(best.is_settled for best in steps),
    )


class _PolicyInduction:
    """Solves the time steps from the last to the first. Each starts from the best actions of the one after it."""

    def __init__(self, control: ControlProblem, lifetime: float, guess: np.ndarray | None):
        self._control = control
        self._action_set = control.dynamics.action_set
        self._is_changing = control.dynamics.is_changing
        self._added_discount = _ADDED_DISCOUNT / lifetime if control.dynamics.problem.is_open_ended else 0.0
        self._lattice = self._action_set.lattice()
        self._lattice_operators: list[PolicyOperator] = []
        self._search: _LocalSearch | None = None
        # The policy changes little from one step to the next, unless an instant lies between them.
        self._is_warm = False

        # The first operator is that of the last step. With no guess, every node takes the middle one of the constant
        # actions. As in `across_step`, coefficients that change in time are read at the middle of the step.
        if guess is None:
            guess = self._lattice[len(self._lattice) // 2]
        t = control.times[-2:].mean() if self._is_changing else control.times[-1]
        self._current = self._operator(guess, t)

    def final_values(self) -> Float[np.ndarray, " node"]:
        """Returns the mean of what is paid at the last time."""
        return self._control.sense * self._control.grid(self._current.codes[None]).final().mean()

    def across_step(self, step: int, later: Float[np.ndarray, " node"]) -> _BestStep:
        """Returns the solution at the start of an ordinary step, from the values at its end."""
        times = self._control.times
        shift = 0.0 if self._control.is_stationary else 1 / (times[step + 1] - times[step])
        t = times[step : step + 2].mean() if self._is_changing else times[0]
        operator_of = partial(self._operator, t=t)
        if self._is_changing:
            self._current = operator_of(self._current.codes)
        if self._is_changing or not self._lattice_operators:
            self._lattice_operators = [operator_of(code) for code in self._lattice]

        is_interval = not self._action_set.is_listed
        if is_interval and not self._is_warm:
            self._search = _LocalSearch(self._current.codes.shape)
        # The best actions of an interval move little in one step, so a few iterations from those of the step after it
        # are taken as enough. Such a step counts as settled whether or not the values met the test.
        is_brief = is_interval and self._is_warm
        iterations = _WARM_ITERATIONS if is_brief else _MOST_ITERATIONS
        values, self._current, has_converged = iterate_policy(
            self._current, self._lattice_operators, operator_of, self._search, later, shift, iterations
        )
        self._is_warm = True

        if is_interval:
            table = _codes_of_nearest_free_nodes(self._control, self._current)
        else:
            table = _advantages(self._lattice_operators, values, shift, later)
        return _BestStep(values, self._current.codes, table, is_settled=has_converged or is_brief)

    def across_instant(self, step: int, later: Float[np.ndarray, " node"]) -> _BestStep:
        """Returns the solution just before a date or a switch, from the values just after it."""
        self._is_warm = False
        operator_of = partial(self._instant_operator, t=self._control.times[step + 1], later=later)
        best = operator_of(self._current.codes)
        values = best.source
        # Unless the action matters on a date, any codes give the same values, and the current ones are kept.
        lattice = []
        if self._control.dynamics.acts_on_dates:
            lattice = [operator_of(code) for code in self._lattice]
            search = None if self._action_set.is_listed else _LocalSearch(best.codes.shape)
            values, best, _ = iterate_policy(best, lattice, operator_of, search, later, 0.0, _MOST_ITERATIONS_ON_A_DATE)

        if not self._action_set.is_listed:
            table = _codes_of_nearest_free_nodes(self._control, best)
        elif lattice:
            table = _advantages(lattice, values, 0.0, later)
        else:
            table = self._action_set.one_hot(best.codes)
        return _BestStep(values, best.codes, table, is_settled=True)

    def require_finite(self, values: Float[np.ndarray, " node"]) -> None:
        """Raises an error if the values are finite only because of the added discount.

        A policy that earns the rate `r` for ever has the value `r / added discount`. So the added discount times the
        value is about `r` if the true value is infinite, and is negligible beside `r` if paths end.
        """
        if not self._added_discount:
            return
        largest_reward = abs(self._current.source[self._current.is_free]).max(initial=0)
        if (self._added_discount * values).max() > _MOST_DISCOUNTED * largest_reward > 0:
            raise SolverError(NEVER_FADES)

    def _operator(self, codes: np.ndarray, t: float) -> PolicyOperator:
        """Returns the operator at time `t`, for a code at each node or one code for all."""
        codes = self._for_each_node(codes)
        chain = self._control.chain(codes, t)
        matrix = sparse.csr_array(chain.generator - sparse.diags_array(chain.rate + self._added_discount))
        return PolicyOperator(codes, matrix, self._control.sense * income(chain), chain.is_free)

    def _instant_operator(self, codes: np.ndarray, t: float, later: np.ndarray) -> PolicyOperator:
        """Returns the operator `v -> before - v` for the instant that ends at `t`.

        The state has no time to diffuse, so each node's value `before` the instant follows directly from `later`.
        In this form, `iterate_policy` with a shift of 0 maximises `before` over the actions.
        """
        codes = self._for_each_node(codes)
        sense = self._control.sense
        size = self._control.mesh.size
        date_map = self._control.date_map(codes, t)
        # `later` has been multiplied by `sense`, and the date's payments have not.
        before = later if date_map is None else sense * date_map.mean(sense * later)
        return PolicyOperator(codes, sparse.csr_array(-sparse.eye_array(size)), before, np.ones(size, bool))

    def _for_each_node(self, codes: np.ndarray) -> Float[np.ndarray, "node code"]:
        """Returns the codes, broadcast to all nodes and clipped to those that are allowed."""
        return self._control.allowed(np.broadcast_to(codes, (self._control.mesh.size, codes.shape[-1])))


class _LocalSearch:
    """Refines each node's action within an interval, beyond what the lattice of actions resolves.

    A node tries a stride to either side of its action, and the top of the parabola through those three. Each entry of
    each node's code has a stride of its own, which adapts.
    """

    def __init__(self, shape: tuple[int, ...]):
        self._strides = np.full(shape, _FIRST_STRIDE)

    def trials(self, current: PolicyOperator, values: np.ndarray, operator_of: OperatorOf) -> list[PolicyOperator]:
        """Returns the operators of the nearby actions that are worth trying, given the current values.

        Each node maximises `(L - β) v + r` over its own code, with `v` fixed. For each entry of the code, the trials
        are a stride down and a stride up. A last trial moves every entry to the top of its own parabola at once.

        A parabola's slope is `slope_below` at `-down / 2` and `slope_above` at `up / 2`. It is linear, and so is 0 at
        `(slope_below up + slope_above down) / (2 (slope_below - slope_above))`.
        """
        trials = []
        at_current = current.apply(values)
        to_top = np.zeros(self._strides.shape)
        for entry, unit in enumerate(np.eye(self._strides.shape[1])):
            lower = operator_of(current.codes - unit * self._strides)
            upper = operator_of(current.codes + unit * self._strides)
            trials += [lower, upper]

            # The interval's ends may have cut a stride short, or to nothing.
            down = abs(lower.codes - current.codes)[:, entry]
            up = abs(upper.codes - current.codes)[:, entry]
            slope_below = divide(at_current - lower.apply(values), down)
            slope_above = divide(upper.apply(values) - at_current, up)
            concavity = np.where(down * up > 0, 2 * (slope_below - slope_above), 0)
            top = divide(slope_below * up + slope_above * down, concavity)  # it is 0 where the parabola has no top
            # A parabola that is nearly straight has its top far beyond the points that it was fitted to.
            furthest = _MOST_STRIDES * self._strides[:, entry]
            to_top[:, entry] = np.clip(top, -furthest, furthest)
        return [*trials, operator_of(current.codes + to_top)]

    def adapt(self, moves: Float[np.ndarray, "node code"], shortest: float) -> None:
        """Doubles the strides where the code moved by a whole stride or more, and quarters the others."""
        was_too_short = abs(moves) >= 0.99 * self._strides
        strides = np.where(was_too_short, 2 * self._strides, self._strides / 4)
        self._strides = np.clip(strides, shortest, _LONGEST_STRIDE)


def iterate_policy(
    current: PolicyOperator,
    lattice: list[PolicyOperator],
    operator_of: OperatorOf,
    search: _LocalSearch | None,
    later: Float[np.ndarray, " node"],
    shift: float,
    most_iterations: int,
) -> tuple[Float[np.ndarray, " node"], PolicyOperator, bool]:
    """Returns the values of one time step, the operator of its best actions, and whether the values settled.

    The iteration starts from the actions in `current`. Each improvement tries the constant actions in `lattice`, and
    for an interval also the actions that the `search` proposes. The equation is in the module's docstring.

    If the iterations run out, the actions have had one more improvement than the values that are returned with them.
    """
    values = later
    # A search whose strides are still too long finds nothing better, which must not pass for convergence. The `- 2`
    # lets even a short run reach the test in its last iteration. The test never passes in iteration 0, which compares
    # with `later` and has tried no other action yet.
    fewest_iterations = 0 if search is None else min(_FEWEST_SEARCHES, most_iterations - 2)
    for iteration in range(most_iterations):
        previous = values
        values = current.evaluate(shift, later)
        scale = np.ptp(values) + abs(values).max() * _LEAST_RANGE
        change = abs(values - previous).max() / (scale if scale else 1)
        if iteration > fewest_iterations and change < _SETTLED:
            return values, current, True

        nearby = [] if search is None else search.trials(current, values, operator_of)
        improved = improve_policy(current, [*lattice, *nearby], values, shift, later)
        if search is not None:
            search.adapt(improved.codes - current.codes, _SHORTEST_STRIDE_IN_TIME if shift else _SHORTEST_STRIDE)
        current = improved
    return values, current, False


def improve_policy(
    current: PolicyOperator, trials: list[PolicyOperator], values: np.ndarray, shift: float, later: np.ndarray
) -> PolicyOperator:
    """Returns the operator in which each node takes the action with the largest residual.

    `values` are those of the current actions, whose residual is therefore 0. A node keeps its action unless a trial
    beats it by more than rounding, since ties could otherwise make the iteration cycle.
    """
    size = len(values)
    gains = [np.zeros(size)]
    for trial in trials:
        rounding = _ROUNDING * abs(trial.matrix.diagonal() * values)
        gains.append(trial.residual(values, shift, later) - rounding)
    winners = np.argmax(gains, axis=0)

    operators = [current, *trials]
    rows = winners * size + np.arange(size)  # among the rows of all the operators, stacked
    return PolicyOperator(
        codes=np.concatenate([operator.codes for operator in operators])[rows],
        matrix=sparse.vstack([operator.matrix for operator in operators], "csr")[rows],
        source=np.concatenate([operator.source for operator in operators])[rows],
        is_free=np.concatenate([operator.is_free for operator in operators])[rows],
    )


def _advantages(
    lattice: list[PolicyOperator], values: np.ndarray, shift: float, later: np.ndarray
) -> Float[np.ndarray, "node action"]:
    """Returns the advantage of each listed action at each node.

    They are the entries of a `TablePolicy`. Unlike the index of the best action, they can be interpolated.
    """
    return np.stack([operator.advantage(values, shift, later) for operator in lattice], -1)


def _codes_of_nearest_free_nodes(control: ControlProblem, best: PolicyOperator) -> Float[np.ndarray, "node code"]:
    """Returns the best codes, in which each node where paths have ended copies the nearest node where they have not.

    Every action is as good as any other at such a node, and an arbitrary one would spoil the interpolation beside it.
    """
    if not best.is_free.any():
        return best.codes
    has_ended = ~best.is_free.reshape(control.mesh.shape)
    nearest_free = distance_transform_edt(has_ended, return_distances=False, return_indices=True)
    # The indices go from the axes [d, *node] to [node, d].
    return best.codes[control.mesh.number(nearest_free.reshape(len(nearest_free), -1).T)]
