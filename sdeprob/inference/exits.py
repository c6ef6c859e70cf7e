"""A fit to the times and the endings of paths that were not seen on the way."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.capabilities import CAPABILITIES
from sdeprob.accuracy.solution import Task
from sdeprob.errors import ModelError, SolverError
from sdeprob.inference.likelihood import Likelihood, Params, Predicted, of_each_row
from sdeprob.inference.peak import Impossible, Target, evaluated
from sdeprob.inference.posterior import Posterior, Table
from sdeprob.inference.sampling import ChainSizes
from sdeprob.inference.trials import Trials
from sdeprob.inference.unknowns import Unknowns, checked_priors
from sdeprob.pde.exit_density import ABOVE, GOING, FrozenCoefficients, has_a_series, sides_of, table_of
from sdeprob.problem import finishing
from sdeprob.problem.build import build_problem, builder_of
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import Draws, supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import suggestion

MOST_CONDITIONS = 512  # for which the forward equation is solved
_CELLS = 128  # of time, from which predictions are drawn
_OUTLYING = 20  # by which one log density may be below the median
_BEYOND = 2.0  # times the latest observed time, up to which they are


class Exits(Likelihood):
    """Rows that share their conditions, and their series if any parameter varies, share one solution."""

    problem: FullProblem
    start: Traced
    delay: Traced
    conditions: dict[str, Array]  # [group]
    owners: Array  # [group]: its series
    groups: Array  # [row]
    times: Array  # since t0, with the delay
    outcomes: Array  # a side, or `GOING`
    censored: Array  # the rows that were still going
    varying: tuple[str, ...] = eqx.field(static=True)
    method = "series for the time of exit"
    ladder: ClassVar[tuple[int, ...]] = (1,)
    first_steps = 1
    has_loop = False

    def terms(self, params: Params, steps: int) -> Array:
        solved, delay = self._solved(params, steps, self.times.max())
        times = self.times - delay[self.groups]
        earliest = 1e-3 * self._frozen(solved).distance.min(1)[self.groups] ** 2
        each = jax.tree.map(lambda array: array[self.groups], solved)
        times_inside = jnp.maximum(times, earliest)
        own = jax.vmap(self._density)(each, times_inside, jnp.minimum(self.outcomes, ABOVE))
        if len(self.censored):
            going = jax.tree.map(lambda array: array[self.groups[self.censored]], solved)
            own = own.at[self.censored].set(jax.vmap(self._lasting)(going, times_inside[self.censored]))
        # A time within the delay is as good as impossible, with a slope that leads back.
        own -= 500 * jnp.maximum(1 - times / earliest, 0) * (self.outcomes != GOING)
        return jnp.where((self._frozen(solved).distance > 0).all(1)[self.groups], own, -jnp.inf)

    def predicted(self, params: Params, steps: int, key: Array) -> Predicted:
        """Its columns are the time and the outcome. A path that outlasts the time followed is censored there."""
        span = (
            self.problem.horizon - self.problem.t0 if self.problem.horizon is not None else _BEYOND * self.times.max()
        )
        solved, delay = self._solved(params, steps, span)
        edges = span * np.linspace(0, 1, _CELLS + 1) ** 3
        at_each_time = jax.vmap(jax.vmap(self._density, (None, None, 0)), (None, 0, None))
        logs = jax.vmap(at_each_time, (0, None, None))(solved, (edges[1:] + edges[:-1]) / 2, np.arange(2))
        absorbs = np.array([one.ending is not None for one in sides_of(self.problem)])  # type: ignore[union-attr]
        masses = jnp.exp(logs) * jnp.diff(edges)[:, None] * absorbs
        passed = jnp.pad(masses.cumsum(1), ((0, 0), (1, 0), (0, 0))).swapaxes(1, 2)[self.groups]
        ended = passed[..., -1].cumsum(1)
        levels = jax.random.uniform(key, self.times.shape)
        levels *= ended[:, 1] + jnp.exp(jax.vmap(self._lasting, (0, None))(solved, span))[self.groups]
        side = (levels[:, None] > ended).sum(1)

        def of(side: Array) -> Array:
            return jnp.take_along_axis(passed, jnp.minimum(side, 1)[:, None, None], 1)[:, 0]

        times = jax.vmap(jnp.interp, (0, 0, None))(levels - ended[:, 0] * (side > 0), of(side), edges)
        drawn = jnp.where(side == GOING, span, times) + delay[self.groups] + self.problem.t0
        share = (
            jax.vmap(jnp.interp, (0, None, 0))(self.times - delay[self.groups], edges, of(self.outcomes))
            / of(self.outcomes)[:, -1]
        )
        scores = jnp.where(self.outcomes == GOING, jnp.nan, ndtri(jnp.clip(share, 1e-9, 1 - 1e-9)))
        return Predicted(
            self.terms(params, steps),
            jnp.stack([drawn, side], 1),
            jnp.stack([scores, scores * np.nan], 1),
            jnp.zeros((0, 1)),
        )

    def _solved(self, params: Params, steps: int, span: Array) -> tuple[Any, Array]:
        shared, varied = of_each_row(params, self.varying, self.owners)

        def one(own: Params, _: Array) -> tuple[Any, Array]:
            problem, start, delay = supplied((self.problem, self.start, self.delay), shared | own)
            point = Point(problem.t0, None)
            return self._solution(problem, start(point, jnp.zeros(2, np.uint32))[0], span, steps), delay(point)

        return jax.vmap(one)(varied | self.conditions, self.owners)

    def _solution(self, problem: FullProblem, start: Array, span: Array, steps: int) -> Any:
        return FrozenCoefficients.of(problem, start, span)

    def _density(self, solution: Any, t: Array, side: Array) -> Array:
        return solution.by_series(t, side)

    def _lasting(self, solution: Any, t: Array) -> Array:
        return solution.lasting(t)

    def _frozen(self, solved: Any) -> FrozenCoefficients:
        return solved


class MarchedExits(Exits):
    method = "forward equation for the time of exit"
    ladder = (1, 2, 4, 8)
    is_costly = True
    moves = 4

    def _solution(self, problem: FullProblem, start: Array, span: Array, steps: int) -> Any:
        return table_of(problem, start, span, steps)

    def _density(self, solution: Any, t: Array, side: Array) -> Array:
        return solution.at(t)[side]

    def _lasting(self, solution: Any, t: Array) -> Array:
        return solution.at(t)[GOING]

    def _frozen(self, solved: Any) -> FrozenCoefficients:
        return solved.frozen


def likelihood_of(model: Declaration, trials: Trials, delay: Any, vary: Any) -> Exits:
    if delay is not None and (not isinstance(delay, str) or delay not in model.params):
        raise ValueError(f"delay must name a parameter; got {delay!r}. {suggestion(delay, model.params)}")
    set_by_rows = {name: Draws(values) for name, values in trials.conditions.items()}
    model = eqx.tree_at(lambda model: model.params, model, model.params | set_by_rows)
    problem = build_problem(model)
    builder = builder_of(model)
    priors = {name: prior for name, prior in problem.priors.items() if name not in trials.conditions}
    varying = checked_priors("fit_exits", priors, vary, len(trials.names))
    problem = dataclasses.replace(problem, priors=priors, terminal=None)
    start = builder.start(lambda *arguments: finishing.state_draw(model._layout, *arguments))
    task = Task(problem, np.asarray(model._layout.flatten("x0", model._start))[None], 0.01, np.zeros(2, np.uint32))
    sides = "it does not take a random x0" if start.reads("key") else sides_of(problem)
    if isinstance(sides, str) or CAPABILITIES["pulses"].is_needed(task):
        reason = sides if isinstance(sides, str) else "it does not take short pulses in time"
        raise ModelError(f"fit_exits cannot take this: {reason}.")
    keys = np.c_[trials.series * bool(varying), *trials.conditions.values()]
    distinct, groups = np.unique(keys, axis=0, return_inverse=True)
    kind = Exits if has_a_series(problem) else MarchedExits
    if kind is MarchedExits and len(distinct) > MOST_CONDITIONS:
        raise ValueError(
            f"data has {len(distinct):,} different conditions, and with moving bounds or a drift that varies the limit "
            f"is {MOST_CONDITIONS}: round the columns {list(trials.conditions)}."
        )
    columns = [side.ending for side in sides]
    outcomes = np.array([*map(columns.index, range(len(problem.absorbers))), GOING])[trials.endings]
    return kind(
        problem,
        start,
        builder.of_parameters(
            "delay", lambda scope: finishing.one_number("delay", scope[delay]() if delay else jnp.zeros(()))
        ),
        dict(zip(trials.conditions, distinct.T[1:], strict=True)),
        distinct[:, 0].astype(int),
        groups.ravel(),
        trials.times - float(problem.t0),
        outcomes,
        np.flatnonzero(outcomes == GOING),
        varying,
    )


def fit_exits(
    model: Declaration, trials: Trials, delay: Any, vary: Any, key_data: Array, sizes: ChainSizes, progress: bool | None
) -> Posterior:
    likelihood = likelihood_of(model, trials, delay, vary)
    rows = np.argsort(trials.order)
    problem = likelihood.problem
    names = ["" if side.ending is None else problem.absorbers[side.ending].name for side in sides_of(problem)]  # type: ignore[union-attr]
    coords = {"row": trials.labels[rows]} | (
        {"series": np.array(trials.names)[trials.series[rows]]} if trials.names else {}
    )
    values = np.c_[trials.times, likelihood.outcomes][rows]
    table = Table(
        "exits", "row", rows, coords, ("time", "ending"), np.arange(2), values, trials.names, (*names, "horizon")
    )
    target = Target(likelihood, Unknowns.of(problem.priors, likelihood.varying, len(trials.names)))
    try:
        posterior = Posterior.of(target, table, key_data, sizes, progress)
    except Impossible:
        raise SolverError(
            "The likelihood is not finite at any draw from the priors. Check that x0 lies between the boundaries, and "
            "that the priors allow only valid values."
        ) from None
    terms = np.asarray(evaluated(posterior.peak.target, posterior.peak.position, posterior.peak.steps)[1])
    if terms.min() < np.median(terms) - _OUTLYING:
        posterior.warnings.append(
            f"Row {trials.labels[terms.argmin()]} of data is all but impossible under the fitted model, and so "
            "distorts it. Drop guesses and lapses, or give a delay."
        )
    if not posterior.peak.is_resolved:
        posterior.warnings.append(
            "The forward equation is not resolved at the latest times, so the posterior is approximate."
        )
    return posterior
