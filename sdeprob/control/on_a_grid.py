"""The best policy in one or two state dimensions, by dynamic programming on a grid.

Coarse pilot solves first find where the best policy's paths go, and move the fine part of the mesh there. The problem
is then solved at half the full sizes and at the full sizes, and a large difference between the two gives a warning.

The *core* is that fine part, as `state_grid.py` describes. A *code* names an action (`action_set.py`), and an *instant*
is a very short step that ends on a date or a switch. Values and thresholds are multiplied by the problem's `sense`, so
that a cost is maximised too.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress, no_progress, scaled
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Task
from sdeprob.control.action_set import ActionSet, problem_under
from sdeprob.control.actor import Objective
from sdeprob.control.cvar import ThresholdGrid, best_cvar
from sdeprob.control.edges import extrapolated, trusted_nodes
from sdeprob.control.policy_iteration import PolicyValues, best_mean
from sdeprob.control.problem import ControlledDynamics, ControlProblem
from sdeprob.control.state_grid import LIFETIMES, StateGrid, visited_box
from sdeprob.control.tables import TablePolicy, TableTimes, ThresholdPolicy
from sdeprob.errors import SolverError, warn
from sdeprob.laws.statistics import CVaR
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.pilot import Pilot, run_pilot
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import grid_timeline, is_followed, step_times
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy, View
from sdeprob.problem.time.timeline import Timeline
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers import choice
from sdeprob.solvers.monte_carlo import MonteCarlo

_PILOT_PROGRESS = 0.2  # the share of the progress bar for the pilot solves
_FINE_PROGRESS = 0.8  # the share for the solve at the full sizes
_LEAST_SIZE = 12  # of nodes, steps or thresholds, however low the effort

_MOST_PILOTS = 12  # solves, after each of which the core of the mesh moves
_MISSED = {1: 1e-3, 2: 1e-2}  # the share of visits that the core leaves out on each side, by dimension
_SETTLED_CORE = 0.3  # the core has settled once no edge moves by more than this share of its width
_MOST_SHRINKING = 8  # the factor by which the core of a problem with no noise may shrink in one round
_MOST_ESCAPES = 1e-2  # how often a path may run into a cut edge, if the core never settles

_USUAL_SPAN = 3  # time scales, for which the given number of steps is meant; a longer span gets more in proportion
_MOST_STRETCH = 16  # the largest factor by which a long span multiplies the number of steps
_SHORT_PIECES = 16  # a piece of time gets at least one in this many steps, unless there are very many pieces

_MOST_CHANGE = 0.1  # the share of the return's scale by which the solve at half the sizes may differ
_CHECK_PATHS = 2**13  # with which the two policies for a CVaR are compared, if their grids disagree

_CVAR_LIFETIMES = 6  # for which a stationary problem is stepped in time to find its best CVaR
_CVAR_STRETCH = (1.5, 6)  # the least and the largest factor on the number of steps for that
_RETURN_DEVIATIONS = 6  # the thresholds cover this many standard deviations of the return from the start,
_VALUE_DEVIATIONS = 5  # and beyond those this many of the mean return between the states that paths visit
_MOVE_EXPONENTS = (4, 10)  # candidates move the best action for the mean by 2^-k of an interval, for k in this range


class ControlSizes(NamedTuple):
    """The nodes along each axis of the state, the time steps, and the nodes of the threshold for a CVaR."""

    nodes: int
    steps: int
    thresholds: int = 0

    def times(self, factor: float) -> "ControlSizes":
        """Returns each size multiplied by the factor and rounded, but not below the least size."""
        return ControlSizes(*(max(round(size * factor), _LEAST_SIZE) for size in self))


# These are the sizes at an effort of 1, by dimension. The pilot's do not depend on the effort.
_PILOT_SIZES = {1: ControlSizes(129, 16), 2: ControlSizes(33, 8)}
_MEAN_SIZES = {1: ControlSizes(1001, 64), 2: ControlSizes(91, 24)}
_CVAR_SIZES = {1: ControlSizes(129, 128, 160), 2: ControlSizes(41, 64, 64)}


class _MeanSolve(NamedTuple):
    """The best policy for the mean on one grid.

    Attributes:
        paths: Where the paths from the start go under that policy, and the moments of their return.
    """

    control: ControlProblem
    solution: PolicyValues
    paths: Pilot

    def value_at(self, state: Float[np.ndarray, " d"]) -> float:
        """Returns the best value at the first time, interpolated linearly to a state."""
        return (self.control.mesh.interpolation(state[None], 2) @ self.solution.values[0])[0]

    def visited(self) -> Float[np.ndarray, "2 d"]:
        """Returns the box in which the paths spend nearly all of their time, with one more node on each side."""
        return visited_box(self.paths, _MISSED[len(self.control.mesh.axes)], spare_nodes=1)


class _CVaRSolve(NamedTuple):
    """The best policy for a CVaR on one grid, its objective at the start, and the scale of the return."""

    policy: ThresholdPolicy
    value: float
    scale: float


def best_on_a_grid(
    model: Declaration,
    start: Float[np.ndarray, " d"],
    over: Float[np.ndarray, "2 d"] | None,
    objective: CVaR | None,
    effort: float,
    report: OnProgress,
) -> tuple[Policy, str | None]:
    """Returns the best policy, and any warning about it. The arguments are those of `Model.optimize_policy`."""
    action_set = ActionSet.of(model)
    uncontrolled = build_problem(model)
    # On a grid, a state ends with its running extremes.
    start = tabulate(uncontrolled, uncontrolled.t0, start[None]).flat[0]
    start_box = np.array([start, start])
    if over is not None:
        over = np.sort(tabulate(uncontrolled, uncontrolled.t0, over).flat, 0)
        start_box = np.array([np.minimum(start, over[0]), np.maximum(start, over[1])])

    optimizer = _GridOptimizer(model, action_set, start, start_box, Objective.of(objective).sense)
    pilot = optimizer.settle_core()
    report(_PILOT_PROGRESS)
    if not is_followed(pilot.control.timeline):
        warn("A coefficient changes too fast in time for a grid's steps, or has a pole, so the policy may be poor.")

    region = optimizer.state_grid.core.copy() if over is None else over
    view = View(model._layout, start, region, model.t0)
    is_random = pilot.paths.moments.variance.max() > 0
    if objective is None or objective.alpha == 1 or not is_random:  # the CVaR is then the mean
        return optimizer.best_for_mean(view, pilot, _MEAN_SIZES[len(start)].times(effort), report)
    return optimizer.best_for_cvar(view, pilot, _CVAR_SIZES[len(start)].times(effort), objective, report)


class _GridOptimizer:
    """Solves one control problem on grids of several sizes, which all come from one `StateGrid`."""

    def __init__(
        self,
        model: Declaration,
        action_set: ActionSet,
        start: Float[np.ndarray, " d"],
        start_box: Float[np.ndarray, "2 d"],
        sense: float,
    ):
        self._model = model
        self._action_set = action_set
        self._start = start
        self._sense = sense
        self._pilot_sizes = _PILOT_SIZES[len(start)]
        self._pilot_dynamics = ControlledDynamics.of(model, action_set, (self._pilot_sizes.nodes,) * len(start))
        self.state_grid = StateGrid.of(self._pilot_dynamics, start, start_box)

    def settle_core(self) -> _MeanSolve:
        """Moves the mesh's core to where the best policy's paths go, until it stays there. Returns the last solve.

        A core that is still moving after `_MOST_PILOTS` solves is accepted, unless paths often run into the mesh's
        edges. The policy may then be gaining from going ever further out, which is an error.
        """
        state_grid = self.state_grid
        # The core always holds the starts, and keeps any declared boundary that it begins with.
        least_core = np.where(state_grid.core == state_grid.declared, state_grid.core, state_grid.start_box)
        pilot = None
        for _ in range(_MOST_PILOTS):
            pilot = self._solve_mean(self._pilot_sizes, pilot)
            previous = state_grid.core
            visited = pilot.visited()
            core = np.array([np.minimum(visited[0], least_core[0]), np.maximum(visited[1], least_core[1])])
            if pilot.paths.moments.variance.max() == 0:
                # With no noise, paths may stay at one point, and the policy around it still matters.
                has_collapsed = np.ptp(core, axis=0) < np.ptp(previous, axis=0) / _MOST_SHRINKING
                core = np.where(has_collapsed, previous, core)
            state_grid.core = core
            # With no horizon and no discount, only the paths can tell for how long the rewards count.
            if state_grid.probes[0].is_open_ended and pilot.paths.lifetime > 0:
                state_grid.lifetime = pilot.paths.lifetime
            if (abs(core - previous) <= _SETTLED_CORE * np.ptp(core, axis=0)).all():
                return pilot
        if pilot is None or (pilot.paths.escapes() > _MOST_ESCAPES).any():
            raise SolverError(
                "No region holds the best policy's paths, so its return may be infinite. "
                "Narrow actions, raise discount_rate, or give a horizon."
            )
        return pilot

    def best_for_mean(
        self, view: View, pilot: _MeanSolve, sizes: ControlSizes, report: OnProgress
    ) -> tuple[Policy, str | None]:
        """Returns the policy with the best mean at these sizes, and any warning about it.

        The solve at half the sizes gives the full one its first actions, and a value to be compared with.
        """
        coarse = self._solve_mean(sizes.times(0.5), pilot, scaled(report, 0.0))
        fine = self._solve_mean(sizes, coarse, scaled(report, _FINE_PROGRESS))
        policy = _table_policy(view, self.state_grid, fine)
        if not fine.solution.is_settled:
            return policy, "Policy iteration did not settle."
        value = fine.value_at(self._start)
        scale = max(fine.paths.scales[0], abs(value) / 5)  # a return that hardly varies is judged by its size
        return policy, self._disagreement(coarse.value_at(self._start), value, scale)

    def best_for_cvar(
        self, view: View, pilot: _MeanSolve, sizes: ControlSizes, objective: CVaR, report: OnProgress
    ) -> tuple[Policy, str | None]:
        """Returns the policy with the best CVaR at these sizes, and any warning about it."""
        coarse = self._solve_cvar(view, pilot, sizes.times(0.5), objective.alpha, scaled(report, 0.0))
        fine = self._solve_cvar(view, pilot, sizes, objective.alpha, scaled(report, _FINE_PROGRESS))
        if self._disagreement(coarse.value, fine.value, fine.scale) is None:
            return fine.policy, None
        # A grid's own figure converges far more slowly than its policy does, so simulated paths decide.
        coarse_value = _simulated_cvar(self._model, coarse.policy, objective, sizes.steps) * self._sense
        fine_value = _simulated_cvar(self._model, fine.policy, objective, sizes.steps) * self._sense
        return fine.policy, self._disagreement(coarse_value, fine_value, fine.scale)

    def _solve_mean(
        self, sizes: ControlSizes, guess: _MeanSolve | None, report: OnProgress = no_progress
    ) -> _MeanSolve:
        """Returns the best policy for the mean on a grid of these sizes, starting from the actions of `guess`."""
        state_grid = self.state_grid
        shape = (sizes.nodes,) * len(self._start)
        dynamics = self._pilot_dynamics
        if shape != dynamics.shape:
            dynamics = ControlledDynamics.of(self._model, self._action_set, shape)
        mesh, is_cut = state_grid.mesh(sizes.nodes)
        times, timeline = _time_steps(state_grid, sizes.steps)
        control = ControlProblem(dynamics, mesh, is_cut, times, timeline, state_grid.margin, self._sense)

        first_codes = None
        if guess is not None:
            # The largest weight of linear interpolation marks the nearest node. Codes are copied and not blended, since
            # they may be indices. `best_mean` goes backwards in time, so it needs those of the last step.
            nearest_nodes = guess.control.mesh.interpolation(mesh.points, 2).argmax(1)
            first_codes = guess.solution.codes[-1][nearest_nodes]
        solution = best_mean(control, state_grid.lifetime, first_codes, report)
        start = np.clip(self._start, mesh.points[0], mesh.points[-1])
        return _MeanSolve(control, solution, run_pilot(control.grid(solution.codes), start[None], times[:1]))

    def _solve_cvar(
        self, view: View, pilot: _MeanSolve, sizes: ControlSizes, alpha: float, report: OnProgress
    ) -> _CVaRSolve:
        """Returns the best policy for the CVaR on a grid of these sizes.

        A solve for the mean with fewer steps comes first. It gives the candidate policies and the range of thresholds.
        """
        # This solve only prepares the next, so it need not resolve time as finely. The quarter is a tuning choice.
        mean = self._solve_mean(sizes._replace(steps=sizes.steps // 4), pilot)
        problem = mean.control.dynamics.problem
        times, timeline = _time_steps(self.state_grid, sizes.steps)
        if mean.control.is_stationary:
            times = _steps_for_a_stationary_cvar(self.state_grid, mean.paths.lifetime, sizes.steps)
        # A CVaR is found by steps in time even for a stationary problem. So `control` never counts as stationary, and
        # only `mean.control` tells whether the policy depends on time.
        control = dataclasses.replace(mean.control, times=times, timeline=timeline)

        thresholds, origins = _threshold_axis(mean, self._start, times, sizes.thresholds, alpha)
        # A candidate is one table over the nodes that serves all steps, so only the first step's codes are taken. The
        # policy then depends on time through its choice among the candidates.
        candidates = _candidates(control, mean.solution.codes[0])
        placed = place(problem, self._start[None], times[:1])  # a reflector may first push the start, and pay for it
        best = best_cvar(control, candidates, thresholds, origins, _final_values(mean), placed.points[0], alpha, report)

        shape = control.mesh.shape
        kept, axes = _kept_nodes(self.state_grid, mean)
        policy = ThresholdPolicy(
            view=view,
            action_set=self._action_set,
            times=None if mean.control.is_stationary else TableTimes.of(times, control.is_instant),
            axes=axes,
            # The axes go from [candidate, node, code] to [*node, candidate, code].
            candidates=candidates.swapaxes(0, 1).reshape(*shape, len(candidates), -1)[kept],
            remaining=thresholds.nodes,
            origins=origins,
            # The axes go from [step, node, threshold] to [step, *node, threshold].
            chosen=best.chosen.reshape(len(best.chosen), *shape, -1)[:, *kept],
            # The policy compares this with a path's accrued return, which includes what the first push paid.
            threshold=np.asarray(best.threshold + self._sense * placed.paid[0]),
            sense=np.asarray(self._sense),
        )
        # The CVaR is only compared between two grids, where the payment for that push would cancel.
        return _CVaRSolve(policy, best.cvar, mean.paths.scales[0])

    def _disagreement(self, coarse: float, fine: float, scale: float) -> str | None:
        """Returns a warning if the objectives on the coarse and the fine grid differ by much, beside this scale."""
        if abs(fine - coarse) <= _MOST_CHANGE * scale:
            return None
        return (
            f"The objective is {self._sense * fine:.4g} on the grid, and {self._sense * coarse:.4g} on one half as "
            "fine, so the policy may be well short of the best. Raise effort."
        )


def _time_steps(state_grid: StateGrid, steps: int) -> tuple[Float[np.ndarray, " time"], Timeline | None]:
    """Returns the ends of the time steps, and their timeline. A stationary problem has `t0` alone, and no timeline."""
    problem = state_grid.probes[-1]
    if problem.horizon is None and not problem.changes_in_time:
        return np.array([problem.t0], float), None
    end = problem.t0 + LIFETIMES * state_grid.lifetime if problem.horizon is None else problem.horizon
    timeline = grid_timeline(problem, end, state_grid.start[None])
    lifetimes = float(end - problem.t0) / state_grid.lifetime
    steps = round(steps * np.clip(lifetimes / _USUAL_SPAN, 1, _MOST_STRETCH))
    # Each piece of the timeline gets at least `steps / fewest` steps. With very many pieces that minimum is lowered, so
    # that all of them together take at most `_MOST_STRETCH / 4` times `steps`.
    fewest = max(_SHORT_PIECES, timeline.pieces / _MOST_STRETCH * 4)
    return step_times(timeline, steps, fewest=fewest), timeline


def _kept_nodes(state_grid: StateGrid, solve: _MeanSolve) -> tuple[tuple[slice, ...], tuple[np.ndarray, ...]]:
    """Returns, for each axis, the slice of nodes that a policy's table keeps, and then those nodes.

    Nodes that an artificial edge misleads are dropped, but never those around the starts or where paths go.
    """
    corners = np.r_[solve.visited(), state_grid.start_box]
    needed = np.array([corners.min(0), corners.max(0)])
    kept = trusted_nodes(solve.control, solve.solution, state_grid, needed)
    return kept, tuple(nodes[part] for nodes, part in zip(solve.control.mesh.axes, kept, strict=True))


def _table_policy(view: View, state_grid: StateGrid, solve: _MeanSolve) -> TablePolicy:
    """Returns the policy of a solve for the mean, repaired near the mesh's artificial edges."""
    control = solve.control
    by_step = solve.solution.table
    if control.is_stationary:
        times = None
        table = by_step.reshape(*control.mesh.shape, -1)
    else:
        times = TableTimes.of(control.times, control.is_instant)
        # The axes go from [step, node, entry] to [*node, step, entry].
        table = by_step.swapaxes(0, 1).reshape(*control.mesh.shape, len(by_step), -1)

    kept, axes = _kept_nodes(state_grid, solve)
    table = table[kept]
    action_set = control.dynamics.action_set
    if not action_set.is_listed:
        # Only an interval's codes have a trend to continue. Listed actions keep their choice at the edge.
        axes, table = extrapolated(axes, table, state_grid, action_set)
    return TablePolicy(view, action_set, times, axes, table, np.asarray(control.margin))


def _steps_for_a_stationary_cvar(state_grid: StateGrid, lifetime: float, steps: int) -> Float[np.ndarray, " time"]:
    """Returns even time steps over several lifetimes, after which the best policy no longer depends on time.

    An action is held for a whole step, so the steps must also be short beside the time scale of the drift.
    """
    drift_rate = max(rates_at(probe, state_grid.start[None]).drift for probe in state_grid.probes)
    steps = round(steps * np.clip(drift_rate * lifetime / _USUAL_SPAN, *_CVAR_STRETCH))
    return float(state_grid.probes[0].t0) + np.linspace(0, _CVAR_LIFETIMES * lifetime, steps + 1)


def _threshold_axis(
    mean: _MeanSolve, start: Float[np.ndarray, " d"], times: Float[np.ndarray, " time"], count: int, alpha: float
) -> tuple[ThresholdGrid, Float[np.ndarray, " time"]]:
    """Returns `count` nodes for the remaining threshold, and the origin from which they are measured at each time.

    The origin is the best mean return from that time on, averaged over the states that paths are in.

    The remaining threshold shrinks along with the return that is still ahead. Nodes that are measured from this moving
    origin therefore stay dense where the threshold is in doubt.

    The nodes reach far enough for three things: the spread of the return, the spread of the mean return among the
    visited states, and the distance from the start's own mean return to the first origin. Beyond them, `cvar.py` takes
    a threshold as certain to be met or to be missed.
    """
    control = mean.control
    values = mean.solution.values
    paths = mean.paths
    weights = paths.visits
    if not control.is_stationary:
        # Paths spend no time in an instant, so its weights are the mass that is present.
        weights = np.where(control.is_instant[:, None], paths.present[:-1], paths.visits)
    typical = divide((weights * values).sum(-1), weights.sum(-1))
    # `typical` has an entry for the start of each step of the mean's solve, which has fewer steps than `times`.
    origins = np.interp(times, control.times[: len(typical)], typical)
    if not control.is_stationary and control.is_instant[-1]:
        # What the last date pays is no longer ahead at the last time.
        origins[-1] = control.sense * divide(paths.present[-1] @ paths.moments.mean[-1], paths.present[-1].sum())

    return_deviation = paths.scales[0]
    value_deviation = np.sqrt((paths.visits * (values - typical[:, None]) ** 2).sum() / paths.visits.sum())
    start_offset = abs(mean.value_at(start) - typical[0])
    reach = _RETURN_DEVIATIONS * return_deviation + _VALUE_DEVIATIONS * value_deviation + start_offset
    return ThresholdGrid.spanning(return_deviation / 2, reach, count, alpha), origins


def _final_values(mean: _MeanSolve) -> Float[np.ndarray, " node"] | None:
    """Returns what stands for the return after the last time step, or `None` if the problem has a horizon.

    It is the best mean return from each node, taken as certain. The last time is several lifetimes away, so the risk
    that this leaves out has little weight at the start.
    """
    control = mean.control
    if control.dynamics.problem.horizon is not None:
        return None
    values = mean.solution.values[-1]
    if not control.is_stationary and control.is_instant[-1]:
        return np.zeros_like(values)  # these values hold what the last date pays, which must not count twice
    return values


def _candidates(
    control: ControlProblem, best_for_mean: Float[np.ndarray, "node code"]
) -> Float[np.ndarray, "candidate node code"]:
    """Returns the policies among which the CVaR's optimiser chooses.

    They are the best policy for the mean, the constant actions, and for an interval some small shifts of the first.

    Each candidate costs a solve for all thresholds in every step, so a fixed few replace a search at each node. The
    policy for the mean must come first, since `best_cvar` lets the first win ties.
    """
    action_set = control.dynamics.action_set
    candidates = [best_for_mean]
    candidates += [np.broadcast_to(code, best_for_mean.shape) for code in action_set.lattice()]
    if not action_set.is_listed:
        size = action_set.code_size
        first, stop = _MOVE_EXPONENTS
        moves = 2.0 ** -np.arange(first, stop, size)  # with more entries in a code, each gets fewer moves
        for unit in np.eye(size):
            for move in moves:
                candidates += [best_for_mean - move * unit, best_for_mean + move * unit]
    return control.allowed(np.array(candidates))


def _simulated_cvar(model: Declaration, policy: Policy, objective: CVaR, grid_steps: int) -> float:
    """Returns a policy's CVaR by Monte Carlo. The seed is fixed, so two policies get common random numbers."""
    task = Task(problem_under(model, policy), policy.view.centre[None], np.inf, np.zeros(2, np.uint32))
    solver = MonteCarlo(paths=_CHECK_PATHS, steps=2 * grid_steps)
    law = choice.solve(solver, task, DEFAULT_BUDGET, False).solution.law
    return float(objective._of(law)[0])
