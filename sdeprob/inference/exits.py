"""A fit to the times and the endings of paths that were not seen on the way.

A path's outcome is the side through which it left, `BELOW` or `ABOVE`, or else `GOING` if it is censored. Its
likelihood is the density of leaving through that side at its time, or the chance of lasting until then. Rows that share
their conditions, and their series if any parameter varies, form a group, for which the exit problem is solved once.

A trial is one row, and so one path. Its conditions are the values of those parameters that columns of the data set.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.capabilities import CAPABILITIES
from sdeprob.accuracy.solution import Task
from sdeprob.errors import ModelError, SolverError
from sdeprob.inference.inputs import with_open_inputs
from sdeprob.inference.likelihood import Likelihood, OneStepPredictions, Params, Steps, split_params
from sdeprob.inference.peak import NoFiniteLikelihood, Target, compiled_potential
from sdeprob.inference.posterior import ObservedData, Posterior
from sdeprob.inference.sampling import ChainSizes
from sdeprob.inference.trials import CENSORED, Trials
from sdeprob.inference.unknowns import Unknowns, check_priors, varying_names
from sdeprob.pde.exit_density import ABOVE, GOING, ExitTable, FrozenCoefficients, has_a_series, sides_of, table_of
from sdeprob.problem import finishing
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced

MOST_CONDITIONS = 512  # groups for which the forward equation is solved
_EARLIEST = 1e-3  # times the squared distance to the nearer side, in units of the noise, is the earliest time evaluated
_EARLY_PENALTY = 500  # taken from the log density of a time of 0, and in proportion from other times before that
_TIME_CELLS = 128  # on which the CDFs of predictions are tabulated
_PREDICTED_SPAN = 2.0  # times the latest observed time is how long predicted paths are followed, if there is no horizon
_OUTLYING = 20  # a log likelihood that is this far below the median of the rows' warns

ExitLaw = TypeVar("ExitLaw")  # the solution of one group's exit problem, as a pytree


class ExitLikelihood(Likelihood, Generic[ExitLaw]):
    """The likelihood of trials. A subclass says how one group's exit problem is solved.

    Attributes:
        problem: The model, with its uncertain parameters and its conditions still to be supplied.
        start: The start, as a function of the parameters.
        delay: The delay that is part of each observed time, as a function of the parameters.
        conditions: The values of the parameters that the data set, for each group.
        series_of_group: The index of each group's series.
        group_of_row: The index of each row's group.
        times: Each row's time since `t0`, which includes the delay.
        outcomes: Each row's outcome.
        censored_rows: The indices of the rows whose outcome is `GOING`.
        varying: The names of the parameters that have a value for each series.
    """

    problem: FullProblem
    start: Traced
    delay: Traced
    conditions: dict[str, Float[Array, " group"]]
    series_of_group: Int[Array, " group"]
    group_of_row: Int[Array, " row"]
    times: Float[Array, " row"]
    outcomes: Int[Array, " row"]
    censored_rows: Int[Array, " censored"]
    varying: tuple[str, ...] = eqx.field(static=True)
    first_steps = 1
    takes_traced_steps = False

    @property
    def priors(self) -> dict[str, Any]:
        return self.problem.priors

    @abc.abstractmethod
    def _solve(self, problem: FullProblem, start: Array, span: Array, steps: int) -> ExitLaw:
        """Solves one group's exit problem, for the times up to `span` after `t0`."""

    @abc.abstractmethod
    def _log_density(self, law: ExitLaw, t: Array, side: Array) -> Array:
        """Returns the log density of leaving through this side, at the time `t` after `t0`."""

    @abc.abstractmethod
    def _log_survival(self, law: ExitLaw, t: Array) -> Array:
        """Returns the log of the chance that a path is still going at the time `t` after `t0`."""

    @abc.abstractmethod
    def _distances(self, laws: ExitLaw) -> Float[Array, "group side"]:
        """Returns the distance from the start to each side, in units of the noise. It is negative beyond a side."""

    def terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        """Returns each row's log density of its exit, or its log chance of survival if it is censored.

        Both are read at the row's time less its delay. A row whose start is on or beyond a side gets `-inf`.
        """
        laws, delays = self._solve_all(params, steps, self.times.max())
        distances = self._distances(laws)
        times = self.times - delays[self.group_of_row]
        # At a distance `a`, the log density is about `-a² / (2t)` at early times, and undefined once the delay makes
        # `t` negative. So it is read no earlier than `earliest`, and the penalty below goes on from there. With
        # `_EARLY_PENALTY = 1 / (2 _EARLIEST)`, the penalty has the slope that `-a² / (2t)` has at that time.
        earliest = _EARLIEST * distances.min(1)[self.group_of_row] ** 2
        safe_times = jnp.maximum(times, earliest)

        def laws_of(groups: Array) -> ExitLaw:
            return jax.tree.map(lambda array: array[groups], laws)

        sides = jnp.minimum(self.outcomes, ABOVE)  # for a censored row this is a placeholder
        terms = jnp.asarray(jax.vmap(self._log_density)(laws_of(self.group_of_row), safe_times, sides))
        if len(self.censored_rows):
            censored_laws = laws_of(self.group_of_row[self.censored_rows])
            survivals = jax.vmap(self._log_survival)(censored_laws, safe_times[self.censored_rows])
            terms = terms.at[self.censored_rows].set(survivals)

        # An exit within the delay is as good as impossible, and this gives it a gradient that leads back. A censored
        # row has no penalty, since a path is sure to survive the delay.
        terms -= _EARLY_PENALTY * jnp.maximum(1 - times / earliest, 0) * (self.outcomes != GOING)
        starts_inside = jnp.all(distances > 0, axis=1)
        return jnp.where(starts_inside[self.group_of_row], terms, -jnp.inf)

    def predicted(self, params: Params, steps: Steps, key: jax.Array) -> OneStepPredictions:
        """Predicts two columns, the time and the outcome. A path that outlasts the time followed is censored there.

        The draws are on the data's scale, so they include `t0` and the delay. `span`, `edges` and the CDFs are in the
        time since `t0` with no delay. `states` is empty, since trials have no state to estimate.
        """
        horizon = self.problem.horizon
        span = _PREDICTED_SPAN * self.times.max() if horizon is None else horizon - self.problem.t0
        laws, delays = self._solve_all(params, steps, span)
        row_delays = delays[self.group_of_row]
        edges = span * np.linspace(0, 1, _TIME_CELLS + 1) ** 3  # they crowd at early times, where the density rises
        cdfs = self._exit_cdfs(laws, edges)[self.group_of_row]
        survivals = jnp.exp(jax.vmap(self._log_survival, (0, None))(laws, span))[self.group_of_row]

        times, outcomes = _drawn_exits(cdfs, survivals, edges, key)
        times = jnp.where(outcomes == GOING, span, times) + row_delays + self.problem.t0
        scores = _time_scores(cdfs, edges, self.times - row_delays, self.outcomes)
        return OneStepPredictions(
            terms=self.terms(params, steps),
            draws=jnp.stack([times, outcomes], 1),
            scores=jnp.stack([scores, scores * np.nan], 1),  # an outcome has no score
            states=jnp.zeros((0, 1)),
        )

    def _solve_all(self, params: Params, steps: Steps, span: Array) -> tuple[ExitLaw, Float[Array, " group"]]:
        """Returns the solution and the delay of each group, with the groups on a first axis."""
        shared, by_group = split_params(params, self.varying, self.series_of_group)

        def solve(group_params: dict[str, Array], _series: Array) -> tuple[ExitLaw, Array]:
            problem, start, delay = supplied((self.problem, self.start, self.delay), shared | group_params)
            point = Point.with_no_state(problem.t0)
            unused_key_data = jnp.zeros(2, np.uint32)
            return self._solve(problem, start(point, unused_key_data)[0], span, int(steps)), delay(point)

        # The second argument tells `vmap` the number of groups, even if no parameter differs between them.
        return jax.vmap(solve)(by_group | self.conditions, self.series_of_group)

    def _exit_cdfs(self, laws: ExitLaw, edges: Float[Array, " edge"]) -> Float[jax.Array, "group side edge"]:
        """Returns the chance of having left through each side by each of these times, by the midpoint rule."""
        over_sides = jax.vmap(self._log_density, (None, None, 0))
        over_times = jax.vmap(over_sides, (None, 0, None))
        over_groups = jax.vmap(over_times, (0, None, None))
        log_densities = over_groups(laws, (edges[1:] + edges[:-1]) / 2, np.arange(2))
        # No path leaves through a side that has no absorber, whatever number the solution holds for it.
        absorbs = np.array([absorber is not None for absorber in _absorber_of_each_side(self.problem)])
        masses = jnp.exp(log_densities) * jnp.diff(edges)[:, None] * absorbs
        # `masses` has the axes `[group, cell, side]`. The padding is the chance of 0 at the first edge.
        return jnp.pad(masses.cumsum(1), ((0, 0), (1, 0), (0, 0))).swapaxes(1, 2)


class ClosedFormExitLikelihood(ExitLikelihood[FrozenCoefficients]):
    """The likelihood for constant coefficients between two fixed levels, whose density is a known series."""

    method = "series for the time of exit"
    step_counts = (1,)

    def _solve(self, problem: FullProblem, start: Array, span: Array, steps: int) -> FrozenCoefficients:
        return FrozenCoefficients.of(problem, start, span)

    def _log_density(self, law: FrozenCoefficients, t: Array, side: Array) -> Array:
        return law.by_series(t, side)

    def _log_survival(self, law: FrozenCoefficients, t: Array) -> Array:
        return law.log_survival(t)

    def _distances(self, laws: FrozenCoefficients) -> Float[Array, "group side"]:
        return laws.distance


class MarchedExitLikelihood(ExitLikelihood[ExitTable]):
    """The likelihood for any other model, from a numerical solution of the forward equation."""

    method = "forward equation for the time of exit"
    step_counts = (1, 2, 4, 8)
    is_costly = True
    moves = 4

    def _solve(self, problem: FullProblem, start: Array, span: Array, steps: int) -> ExitTable:
        return table_of(problem, start, span, steps)

    def _log_density(self, law: ExitTable, t: Array, side: Array) -> Array:
        return law.at(t)[side]

    def _log_survival(self, law: ExitTable, t: Array) -> Array:
        return law.at(t)[GOING]

    def _distances(self, laws: ExitTable) -> Float[Array, "group side"]:
        return laws.frozen.distance


def _cdf_of_the_side(cdfs: Float[Array, "row side edge"], outcomes: Int[Array, " row"]) -> Float[jax.Array, "row edge"]:
    """Returns the CDF of the side through which each row left. A censored row gets a placeholder."""
    return jnp.take_along_axis(cdfs, jnp.minimum(outcomes, ABOVE)[:, None, None], 1)[:, 0]


def _drawn_exits(
    cdfs: Float[Array, "row side edge"], survivals: Float[Array, " row"], edges: Float[Array, " edge"], key: jax.Array
) -> tuple[Float[jax.Array, " row"], Int[jax.Array, " row"]]:
    """Draws each row's time and outcome by inversion. The time of a path that is still going means nothing.

    One uniform runs through the exits below, then the exits above, and then survival. It is scaled to the sum of their
    chances, which the quadrature leaves slightly off 1.
    """
    cumulative = cdfs[..., -1].cumsum(1)  # the chance of leaving below, and of leaving at all
    levels = jax.random.uniform(key, survivals.shape) * (cumulative[:, 1] + survivals)
    # The count is the outcome, since `BELOW`, `ABOVE` and `GOING` are 0, 1 and 2.
    outcomes = (levels[:, None] > cumulative).sum(1)
    levels_within_side = levels - cumulative[:, 0] * (outcomes > 0)
    times = jax.vmap(jnp.interp, (0, 0, None))(levels_within_side, _cdf_of_the_side(cdfs, outcomes), edges)
    return times, outcomes


def _time_scores(
    cdfs: Float[Array, "row side edge"],
    edges: Float[Array, " edge"],
    times: Float[Array, " row"],
    outcomes: Int[Array, " row"],
) -> Float[jax.Array, " row"]:
    """Returns the normal score of each time under the law of the time given its side, and NaN for a censored row."""
    side_cdfs = _cdf_of_the_side(cdfs, outcomes)
    levels = jax.vmap(jnp.interp, (0, None, 0))(times, edges, side_cdfs) / side_cdfs[:, -1]
    # A time before the delay has the level 0, and the clip keeps its score finite, at about 6 from 0.
    return jnp.where(outcomes == GOING, jnp.nan, ndtri(jnp.clip(levels, 1e-9, 1 - 1e-9)))


def _absorber_of_each_side(problem: FullProblem) -> list[int | None]:
    """Returns the index of the absorber below and of the one above, with `None` for a side that has none."""
    sides = sides_of(problem)
    assert not isinstance(sides, str)  # `_check_problem` has refused any other form
    return [side.ending for side in sides]


def exit_likelihood(model: Declaration, trials: Trials, delay: str | None, vary: str | Sequence[str]) -> ExitLikelihood:
    """Checks that the model can be fitted to these trials, and returns their likelihood."""
    problem, builder = with_open_inputs(model, trials.conditions)
    check_priors("fit_exits", problem.priors)
    varying = varying_names(vary, problem.priors, len(trials.names))
    problem = dataclasses.replace(problem, terminal=None)
    start = builder.start(partial(finishing.state_draw, model._layout))
    _check_problem(model, problem, start)

    # Series differ only through the parameters that vary. With none, rows of different series can share a group.
    series = trials.series if varying else np.zeros_like(trials.series)
    # `groups` has a row for each group. Its first column is the series, and the others are the conditions in order.
    groups, group_of_row = np.unique(np.c_[series, *trials.conditions.values()], axis=0, return_inverse=True)
    is_closed_form = has_a_series(problem)  # this series is the infinite sum for the density, and no series of data
    if not is_closed_form and len(groups) > MOST_CONDITIONS:
        raise ValueError(
            f"data has {len(groups):,} different conditions, and with moving bounds or a drift that varies the limit "
            f"is {MOST_CONDITIONS}: round the columns {list(trials.conditions)}."
        )

    if len(problem.endings) < len(problem.absorbers):
        raise ModelError("fit_exits needs to tell the two sides apart: give each its own Absorb, with its own name.")
    absorbers = _absorber_of_each_side(problem)
    # The trials index the model's absorbers, with one index more for a censored row, and the likelihood needs sides.
    side_of_absorber = [absorbers.index(absorber) for absorber in range(len(problem.absorbers))]
    outcomes = np.array([*side_of_absorber, GOING])[trials.endings]

    def delay_from(parameters: Mapping[str, Callable[[], Array]]) -> Array:
        return finishing.one_number("delay", parameters[delay]() if delay else jnp.zeros(()))

    likelihood_class = ClosedFormExitLikelihood if is_closed_form else MarchedExitLikelihood
    return likelihood_class(
        problem=problem,
        start=start,
        delay=builder.of_parameters("delay", delay_from),
        conditions=dict(zip(trials.conditions, groups.T[1:], strict=True)),
        series_of_group=groups[:, 0].astype(int),
        group_of_row=group_of_row.ravel(),
        times=trials.times - float(problem.t0),
        outcomes=outcomes,
        censored_rows=np.flatnonzero(outcomes == GOING),
        varying=varying,
    )


def _check_problem(model: Declaration, problem: FullProblem, start: Traced) -> None:
    """Raises unless the exit problem has the form that `pde.exit_density` solves."""
    starts = np.asarray(model._layout.flatten("x0", model._start))[None]
    task = Task(problem, starts, 0.01, np.zeros(2, np.uint32))  # the tolerance and the key are placeholders
    if start.reads("key"):
        reason = "it does not take a random x0"
    elif isinstance(sides_or_reason := sides_of(problem), str):
        reason = sides_or_reason
    elif CAPABILITIES["pulses"].is_needed(task):
        reason = "it does not take short pulses in time"
    else:
        return
    raise ModelError(f"fit_exits cannot take this: {reason}.")


def fit_exits(
    model: Declaration,
    trials: Trials,
    delay: str | None,
    vary: str | Sequence[str],
    key_data: Array,
    sizes: ChainSizes,
    progress: bool | None,
) -> Posterior:
    """Does the work of `Model.fit_exits`, once its table has been read."""
    likelihood = exit_likelihood(model, trials, delay, vary)
    target = Target(likelihood, Unknowns.of(likelihood.priors, likelihood.varying, len(trials.names)))
    retraced = partial(exit_likelihood, model, trials, delay, vary)
    try:
        posterior = Posterior.sampled(target, retraced, _observed_data(trials, likelihood), key_data, sizes, progress)
    except NoFiniteLikelihood:
        raise SolverError(
            "The likelihood is not finite at any draw from the priors. Check that x0 lies between the boundaries, and "
            "that the priors allow only valid values."
        ) from None

    peak = posterior.peak
    terms = np.asarray(compiled_potential(peak.target, peak.position, peak.steps)[1])
    if terms.min() < np.median(terms) - _OUTLYING:
        posterior.warnings.append(
            f"Row {trials.labels[terms.argmin()]} of data is all but impossible under the fitted model, and so "
            "distorts it. Drop guesses and lapses, or give a delay."
        )
    if not peak.is_resolved:
        posterior.warnings.append(
            "The forward equation is not resolved at the latest times, so the posterior is approximate."
        )
    return posterior


def _observed_data(trials: Trials, likelihood: ExitLikelihood) -> ObservedData:
    """Returns the trials in the order in which they were given."""
    # The argsort of a permutation is its inverse, so this undoes the sorting of the trials.
    rows = np.argsort(trials.order)
    coords = {"row": trials.labels[rows]}
    if trials.names:
        coords["series"] = np.array(trials.names)[trials.series[rows]]
    problem = likelihood.problem
    side_names = ["" if index is None else problem.absorbers[index].name for index in _absorber_of_each_side(problem)]
    return ObservedData(
        name="exits",
        dimension="row",
        rows=rows,
        coords=coords,
        columns=("time", "ending"),
        column_indices=np.arange(2),
        values=np.c_[trials.times, likelihood.outcomes][rows],
        series_names=trials.names,
        endings=(*side_names, CENSORED),
    )
