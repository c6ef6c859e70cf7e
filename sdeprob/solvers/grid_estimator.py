"""The estimator of the solvers that work on a grid of states, and so solve for all starts at once.

`HJB`, the flows and Sketch-DP each hand it a `GridMethod`, which solves on one grid. The estimator does the rest. It
has a pilot run choose the region and the grading, and calls the method at each *level*: the run's own sizes, and then
one size after another halved. `grid_solution.py` turns those solves into laws and errors.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdeprob._runtime.progress import OnProgress, scaled
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.pde import jump_operator
from sdeprob.pde.dates import unsupported_dates
from sdeprob.pde.marching import SLICES, Grid
from sdeprob.pde.planning import GridPlan, follows_the_clocks, plan_grid
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import MOST_PIECES, SHORT_PIECES, is_followed, likely_timeline, too_many
from sdeprob.simulation.time_grid import piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.grid_solution import GridSolution, MeshLevel, MeshLevels

_SHORT_PIECES = ErrorSource(
    "short pieces of time",
    "steps",
    "With so few steps, their error between close dates or switches cannot be measured. Raise steps, or leave it out.",
)
_SWITCHES = ErrorSource(
    "switches",
    advice="A coefficient has a pole, or changes too fast with t or an age for the grid. Use sp.MonteCarlo().",
)
_FAR_PAYMENT = ErrorSource(
    "rare events",
    advice="Far more is paid where paths go too rarely for a grid to tell how often. Use sp.MonteCarlo().",
)

_MOST_PAYING_JUMPS = 100_000  # of a path
_PILOT_SECONDS = {1: 0.1, 2: 0.5}  # the nominal time of planning a grid with no jumps, by the dimension
_PILOT_STARTS = 128  # beside the outermost ones
_ALLOWED_OVERRUN = 1.5  # budgets that the first run may take, before its sizes are lowered


class WorkInTime(NamedTuple):
    """How a task's dependence on time adds to the work of a solve.

    Attributes:
        step_factor: The steps that are taken, over the size `steps`. Dates, switches and kept times all add some.
        dates: The number of dates.
        kept_times: The number of times at which the solution is kept.
    """

    step_factor: float
    dates: int
    kept_times: int


@dataclasses.dataclass(eq=False)
class GridWork:
    """A task, with what it adds to the cost of any solve on a grid.

    These are estimates, for forecasting time and memory and for refusing a task. None of them needs a pilot run, so
    they are cheap enough to use while a solver is being chosen.
    """

    task: Task

    @cached_property
    def in_time(self) -> WorkInTime:
        """The likely work in time. A traced problem has no numbers yet, so its dates and switches are not counted."""
        task = self.task
        kept_times = SLICES + 1 if task.kept is None else len(task.kept)
        if task.is_traced or not task.problem.changes_in_time:
            return WorkInTime(1.0, 0, kept_times)
        timeline = likely_timeline(task.problem, np.asarray(task.starts))
        for_pieces = piece_weights(timeline, fewest=SHORT_PIECES).sum()
        # Each span between kept times gets at least `steps / SLICES` steps, in `GridPlan._step_times`. The same steps
        # serve the pieces too, so the larger count is taken and not the sum.
        for_kept_times = (kept_times - 1) / SLICES
        return WorkInTime(max(for_pieces, for_kept_times), int(timeline.is_date.sum()), kept_times)

    @cached_property
    def paying_jumps(self) -> float:
        """Roughly how many jumps a path has before the discount or the horizon ends it, or 0 if no jump pays.

        It serves to refuse a task with too many, and to forecast the cost of Sketch-DP on a mesh. A traced task has no
        rates to read yet, so it gets 0.
        """
        problem = self.task.problem
        if self.task.is_traced or all(jump.reward.draw.is_zero for jump in problem.jumps):
            return 0.0
        rates = rates_at(problem, self.task.starts)
        ending_rate = rates.discount
        if problem.horizon is not None:
            span = max(problem.horizon - problem.t0, 1e-300)
            ending_rate = max(ending_rate, 1 / span)
        # All the jumps count, even those of a kind that pays nothing. With nothing to end a path, it is one unit of
        # time.
        return rates.jumps / (ending_rate or 1.0)

    def jump_terms(self, nodes: int) -> tuple[int, int]:
        """Estimates the size of the jumps' operator on a mesh of so many nodes, as two counts for the cost models.

        It builds nothing. The counts follow `_quadrature` and `_payments` in `pde/jump_operator.py`, and should change
        with them. The first counts the pairs of a node and a size of jump. The second counts the *terms* of
        `JumpPayments`, each of which is a matrix of moves with an independent law of payment. A kind of jump needs one
        term if its payment is independent of its move, and otherwise one for each amount that it pays.
        """
        problem = self.task.problem
        landings = 0
        terms = 0
        for jump in problem.jumps:
            # A random reward is summed over as many amounts as a random size is over sizes, so it is counted like one.
            is_random = jump.size.is_random or jump.reward.is_random
            landings += nodes * (min(2 * nodes, jump_operator.MOST_SIZES) if is_random else 1)
            # The mark is the jump's size. A reflector may pay for pushing the state back, by how far beyond it a jump
            # lands.
            payment_depends_on_move = jump.reward.draw.reads("x", "mark") or bool(problem.reflectors)
            terms += min(nodes, jump_operator.MOST_AMOUNTS) if payment_depends_on_move else 1
        return landings, terms


class GridMethod(Protocol):
    """A solver's own part on a grid, for one task.

    Attributes:
        most_starts: The number of starts beyond which it refuses a task.
        uses_grid_steps: Whether its size `steps` counts the steps of the grid, and not those of simulated paths.
    """

    most_starts: int
    uses_grid_steps: bool

    @property
    def sizes(self) -> list[Size]:
        """The sizes that are halved and grown, with their first values. They include `nodes` and `steps`."""

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of one solve."""

    def prepare(self, sizes: Sizes, plan: GridPlan) -> Any:
        """Returns whatever the solves at all levels share, given the finest level's sizes."""

    def solve(self, sizes: Sizes, grid: Grid, shared: Any, report: OnProgress, /) -> GridSolution:
        """Solves at one level. `shared` is what `prepare` returned."""


@dataclasses.dataclass(eq=False)
class GridEstimator(Estimator):
    """Runs a `GridMethod`, and finds its errors by halving each size.

    Its solution's `details` are the `MeshLevels`, which can be read at any other start.

    Attributes:
        method_for: Returns the solver's own part for the task.
    """

    method_for: Callable[[GridWork], GridMethod]

    def __post_init__(self) -> None:
        self.work = GridWork(self.task)
        self.method = self.method_for(self.work)

    @cached_property
    def _halving(self) -> Halving:
        """The rule by which the method's sizes are halved and grown."""
        return Halving(self, self.method.sizes, self.method.cost)

    def unsupported(self) -> str | None:
        """Returns the reason why no grid can take the problem, or why this task is too large for one, if any."""
        return self._unsupported_problem() or self._exceeded_limit() or self._halving.unsupported()

    def _unsupported_problem(self) -> str | None:
        """Returns the reason why a grid cannot take the problem's dimension, dates or jumps, if there is one."""
        problem = self.task.problem
        if problem.dimension > 2:
            counted = ", counting the running extremes" if problem.tracks else ""
            return f"a grid needs one or two state dimensions, and there are {problem.dimension}{counted}"
        if reason := unsupported_dates(problem):
            return reason
        if problem.jumps and problem.dimension > 1:
            return "a grid takes jumps in one state dimension only"
        return None

    def _exceeded_limit(self) -> str | None:
        """Returns a reason if the task has too many jumps, starts or pieces of time, or was given too few steps."""
        task = self.task
        if self.work.paying_jumps > _MOST_PAYING_JUMPS:
            return (
                f"a path has about {self.work.paying_jumps:.2g} jumps that pay, "
                f"and the limit is {_MOST_PAYING_JUMPS:,}; declare many small payments as a reward and a diffusion"
            )
        if len(task.starts) > self.method.most_starts:
            return f"there are {len(task.starts)} starts, and the limit is {self.method.most_starts}; use model.solve()"
        # A field is kept at the ends of `SLICES` spans of at least one step each. With no more steps than that, halving
        # them would change nothing, and so would hide their error.
        if task.times is not None and 0 < count_of(self.given, "steps") <= SLICES and self.method.uses_grid_steps:
            return f"a field over time needs more than {SLICES} steps"
        if task.is_traced:
            return None
        timeline = likely_timeline(task.problem, np.asarray(task.starts))
        return too_many(timeline) if timeline.pieces > MOST_PIECES else None

    def first(self, budget: float) -> Sizes:
        """Returns the usual first sizes. If those would overrun the budget, all but the steps fall by up to half.

        Sizes that the user gave stay as they are. The lowered sizes are returned even if they still overrun it.
        """
        usual = self._halving.first()
        if self.task.is_traced:
            return usual
        # The steps are kept, since the first ones of `HJB` may be the fewest whose halving still shows their error
        # (`_CdfMethod.sizes`). A size that the problem does not need is empty, and stays so.
        adjustable = [
            size
            for size in self._halving.sizes
            if size.name != "steps" and usual[size.name] and not count_of(self.given, size.name)
        ]
        sizes = usual
        for share in (0.75, 0.5):
            if self.seconds(sizes) <= _ALLOWED_OVERRUN * budget:
                break
            sizes = usual.replace(**{size.name: _lowered(size, usual[size.name], share) for size in adjustable})
        return sizes

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of the solves at all the levels."""
        return self._halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns the sizes, each grown by what its own error asks for, if that fits the budget."""
        return self._halving.finer(sizes, solution, budget)

    def forecast(self) -> float:
        """Returns the usual forecast, plus the time of planning the grid, to which each kind of jump adds."""
        problem = self.task.problem
        planning = _PILOT_SECONDS[problem.dimension] * (1 + 3 * len(problem.jumps))
        return planning + super().forecast()

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Solves at every level, and returns the laws at the task's starts with their errors."""
        task = self.task
        level_sizes = self._halving.levels(sizes)
        levels = {}
        shared_errors = {}
        if self.plan is not None:
            levels = self._solve_levels(level_sizes, self.plan, report)
            shared_errors = self.shared_errors(sizes, levels[None].grid, self.plan)
        solved = MeshLevels(task.problem, level_sizes, levels, shared_errors)
        return solved.read(task.starts, task.start_times)._replace(details=solved)

    def _solve_levels(
        self, level_sizes: dict[Size | None, Sizes], plan: GridPlan, report: OnProgress
    ) -> dict[Size | None, MeshLevel]:
        """Returns the method's solve at each level, on a grid of that level's size."""
        method = self.method
        shared = method.prepare(level_sizes[None], plan)
        total_seconds = self.seconds(level_sizes[None])
        levels = {}
        for halved, sizes in level_sizes.items():
            # A method that simulates paths has steps of its own, so its grid gets the same number at every level.
            grid, cut_error = plan.grid(sizes.nodes, sizes.steps if method.uses_grid_steps else 2 * SLICES)
            share_of_work = method.cost(sizes).seconds / total_seconds
            solution = method.solve(sizes, grid, shared, scaled(report, share_of_work))
            # The plan's error is a sum over the starts, of each one's error divided by its return's standard deviation
            # (`Pilot.scales`). A level needs one error in the return's units. The product with the smallest scale
            # bounds the error of the narrowest law, and so also an error that is the same at all the starts.
            levels[halved] = MeshLevel(grid, solution, cut_error * plan.pilot.scales.min())
        return levels

    @cached_property
    def plan(self) -> GridPlan | None:
        """The region and the grading that the grids of all runs share, or `None` if every start has ended."""
        task = self.task
        starts = np.asarray(task.starts)
        times = np.asarray(task.start_times)
        if task.extra_starts is not None:
            starts = np.r_[task.extra_starts, starts]
            times = np.r_[np.full(len(task.extra_starts), task.problem.t0), times]
        placed = place(task.problem, starts, times)
        # `ending` is negative unless an absorber or the horizon ends a start at once. Such a start needs no grid.
        is_alive = placed.ending < 0
        if not is_alive.any():
            return None

        # A pilot run takes only a few of the starts, with the outermost along each axis among them.
        points = placed.points[is_alive]
        evenly_spaced = np.linspace(0, len(points) - 1, _PILOT_STARTS).astype(int)
        chosen = np.r_[points.argmin(0), points.argmax(0), evenly_spaced]
        # Each row is a point and then its time.
        distinct = np.unique(np.c_[points, times[is_alive]][chosen], axis=0)
        kept = None if task.kept is None else np.asarray(task.kept)
        return plan_grid(task.problem, distinct[:, :-1], distinct[:, -1], kept)

    def shared_errors(self, sizes: Sizes, grid: Grid, plan: GridPlan) -> dict[ErrorSource, float]:
        """Returns an error of 1 for each fault that all the levels would share, so that halving could not show it.

        `sizes` and `grid` are those of the finest level. The faults are these:

        - `_SWITCHES`: the steps cannot follow a coefficient in time, or the mesh cannot follow one in an age.
        - `_SHORT_PIECES`: a *piece*, which is the time between two dates or switches, may have a single step.
        - `_FAR_PAYMENT`: a reward pays far more where the pilot's paths hardly go.

        An error of 1 is the law's whole scale. It is no measurement, and serves to mark the result as not converged,
        with the source's advice.
        """
        errors = {}
        has_pieces = grid.timeline is not None and grid.timeline.pieces > 1
        if not (is_followed(grid.timeline) and follows_the_clocks(grid.problem, grid.mesh, plan.pilot.grid.mesh)):
            errors[_SWITCHES] = 1.0
        elif has_pieces and self.method.uses_grid_steps and (sizes.steps or 0) <= SHORT_PIECES:
            errors[_SHORT_PIECES] = 1.0  # such a piece has one step, and would still have it with the steps halved
        if plan.has_a_far_payment():
            errors[_FAR_PAYMENT] = 1.0
        return errors


def _lowered(size: Size, count: int, share: float) -> int:
    """Returns about this share of a count, and no fewer than can still be halved, but never more than the count."""
    return min(max(size.grown(count, share), 2 * size.least), count)
