"""What a derivative that was taken with a stopping rule held fixed lacks, since the best rule moves with the input.

Let `S(θ, R)` be the statistic at the parameter `θ` under the rule `R`, and `R(θ)` the best rule there. The *regret* is

    r(h) = S(θ + h, R(θ + h)) - S(θ + h, R(θ)),

and its derivatives at 0 are what is lacking. For the mean and an exact rule the first one is 0, but it grows in
proportion to the rule's error. For any other statistic it is not small at all. It is found from two more rules, one on
each side, and from paths that share their noise.

The rules are themselves short of the best. That *shortfall* changes with the input too, which adds to the error.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.refinement import Measured, first_run_limit, refine
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.analysis.sensitivities.derivatives import ORDERS, Derivatives, SensitivityRequest
from sdeprob.analysis.sensitivities.inputs import START, TIME, BumpableModel, Input, Scenario
from sdeprob.analysis.sensitivities.valuations import PathValuation, StoppingSolver
from sdeprob.errors import BudgetError, SolverError
from sdeprob.pde.starts import place
from sdeprob.problem.boundaries import Absorb
from sdeprob.problem.stopping import with_rule
from sdeprob.solvers.monte_carlo.errors import SAMPLING

RULE = ErrorSource(
    "stopping rule",
    advice="Raise effort in optimize_policy, and budget here. To hold the rule as it is, use policy.fixed().",
)

_RULES_SHARE = 0.7  # of the budget, for finding the rules; the paths get the rest
_EFFORT_SHARES = (1.0, 0.5, 0.25, 0.125)  # of the effort of the model's own rule: the first that fits is taken
# Two points cannot show the regret's terms of order three and four. They are taken to be this share of its even part.
_HIGHER_TERMS = 0.25
_MOST_HALVINGS = 12  # of a bump
_NOISE_SHARE = 0.25  # of the bound, that the noise of the regret may have
_CENTRED_HALVINGS = 4  # of a bump, after which both points are put on one side of a limit such as a rate of 0


class _Regret(NamedTuple):
    """What the regret in one parameter is computed from, at its own value and at two others.

    Attributes:
        moves: What is added to the parameter at each of the three points.
        best: The scenario at each point, under the rule that is best there.
        held: The scenario at each point, under the model's own rule.
    """

    moves: Float[np.ndarray, " 3"]
    best: list[Scenario]
    held: list[Scenario]

    def derivatives(self, valuation: PathValuation, sizes: Sizes, natural_sizes: np.ndarray, order: int) -> Derivatives:
        """Returns the derivatives of the parabola through the three regrets."""
        raw = valuation.raw_estimates(self.best, sizes) - valuation.raw_estimates(self.held, sizes)
        # Row `k` of the inverse Vandermonde matrix gives the coefficient of `hᵏ`.
        _, slope, half_curvature = np.tensordot(np.linalg.inv(np.vander(self.moves, increasing=True)), raw, 1)
        first = valuation.read(slope)
        second = valuation.read(2 * half_curvature)
        first.errors[RULE] = _HIGHER_TERMS * abs(second.value) * abs(self.moves).max() / 2
        second.errors[RULE] = _HIGHER_TERMS * abs(second.value)
        return Derivatives.of([first, second][:order], natural_sizes, valuation.name)


def with_a_moving_rule(
    held: dict[Input, Derivatives],
    request: SensitivityRequest,
    solver: StoppingSolver,
    valuation: PathValuation,
    shortfall: float,
    budget: float,
) -> dict[Input, Derivatives]:
    """Returns the derivatives under the best rule, given those with the model's rule `held` fixed.

    `shortfall` is how far that rule's error may move the statistic.
    """
    model = request.model
    # The best rule is the same from every start and at every start time, so only a parameter moves it.
    parameters = [wrt for wrt in held if wrt.array_name not in (START, TIME) and not model.is_unread(wrt)]
    share, rule_seconds = _affordable_effort(solver, len(parameters), _RULES_SHARE * budget)
    rows = dict(held)
    for wrt in held:
        if not model.is_unread(wrt):
            # A rule of less effort is further from the best, by about as much.
            own_shortfall = shortfall / share if wrt in parameters else shortfall
            error = own_shortfall * ORDERS / _steady_distance(request, wrt) ** ORDERS
            rows[wrt] = held[wrt]._replace(errors=held[wrt].errors | {RULE: error[: request.order]})
    if not parameters:
        return rows

    centre = model.base if share == 1 else _under_its_best_rule(model, solver, {}, model.base, share)
    regrets = {wrt: _regret(request, solver, wrt, share, centre) for wrt in parameters}

    def seconds(sizes: Sizes) -> float:
        return (4 * len(regrets) + 2) * valuation.seconds(sizes)

    def run(sizes: Sizes, report: OnProgress) -> Measured[dict[Input, Derivatives]]:
        totals = {}
        noise_excess = 0.0
        for wrt, regret in regrets.items():
            lacking = regret.derivatives(valuation, sizes, request.natural_sizes(wrt), request.order)
            totals[wrt] = _sum(rows[wrt], lacking)
            noise = totals[wrt]._replace(errors={SAMPLING: lacking.errors[SAMPLING]})
            # More paths are of no use against an error that is mostly the rule's own.
            allowed = max(_NOISE_SHARE, _NOISE_SHARE * totals[wrt].excess_by_source(request.bound)[RULE])
            if totals[wrt].needs_work(request.bound).any():
                noise_excess = max(noise_excess, noise.excess(request.bound).max() / allowed)
            report(1 / len(regrets))
        return Measured(totals, noise_excess)

    def finer(sizes: Sizes, _: Measured[dict[Input, Derivatives]], seconds_left: float) -> Sizes | None:
        options = [sizes.replace(paths=factor * sizes.paths) for factor in (4, 2)]
        return next((option for option in options if seconds(option) <= seconds_left), None)

    refined = refine(
        valuation.first,
        run,
        finer,
        tol=1.0,
        seconds=seconds,
        budget=max(budget - rule_seconds, (1 - _RULES_SHARE) * budget),
        progress=request.progress,
        first_limit=math.inf,
    )
    return rows | refined.result.value


def _affordable_effort(solver: StoppingSolver, parameters: int, budget: float) -> tuple[float, float]:
    """Returns the share of the model's effort with which each further rule is found, and the time of them all."""
    for share in _EFFORT_SHARES:
        rules = 2 * parameters + (share < 1)  # with less effort, the unbumped rule is found again too
        seconds = rules * solver.rule_seconds(share)
        if seconds <= budget:
            return share, seconds
    if seconds > first_run_limit(budget):
        raise BudgetError(
            f"{parameters} sensitivities need {rules} more stopping rules, which take about {seconds:.2g} s: raise "
            "budget to that, or hold the rule as it is with replace(policy=model.policy.fixed())."
        )
    return share, seconds


def _regret(request: SensitivityRequest, solver: StoppingSolver, wrt: Input, share: float, centre: Scenario) -> _Regret:
    """Finds the best rule at two bumped values of a parameter. `centre` has the one at its own value."""
    model = request.model
    bumps = request.first_bump(wrt) / 2.0 ** np.arange(_MOST_HALVINGS)
    centred = [(-bump, bump) for bump in bumps[:_CENTRED_HALVINGS]]
    one_sided = [(side * bump, side * 2 * bump) for bump in bumps for side in (1, -1)]
    for moves in centred + one_sided:
        bumped = [model.bumped(wrt, move) for move in moves]
        held = [scenario for scenario in bumped if scenario is not None]
        if len(held) == len(moves):
            pairs = zip(moves, held, strict=True)
            best = [_under_its_best_rule(model, solver, model.moved(wrt, move), own, share) for move, own in pairs]
            return _Regret(np.array([0, *moves]), [centre, *best], [model.base, *held])
    raise SolverError(f"wrt names {wrt.label!r}, and the model is not valid on either side of its value.")


def _under_its_best_rule(
    model: BumpableModel, solver: StoppingSolver, params: dict[str, np.ndarray], held: Scenario, share: float
) -> Scenario:
    """Returns the scenario with these parameters, under the rule that is best for them."""
    bumped = model.with_params(params)
    return model.scenario_of(with_rule(bumped, solver.best_rule(bumped, np.asarray(held.start), share)))


def _steady_distance(request: SensitivityRequest, wrt: Input) -> float:
    """Returns the change in an input over which the rule's shortfall may come or go altogether.

    That is the input's natural change, unless a start is nearer than that to where the rule would stop at once.
    """
    distance = request.natural_change(wrt)
    if wrt.array_name != START:
        return distance
    model = request.model
    problem = model.base.problem
    first_right = sum(isinstance(boundary, Absorb) for boundary in model.model.boundaries)  # among the absorbers
    for _ in range(_MOST_HALVINGS):
        starts = np.array([model.moved(wrt, move)[START] for move in (-distance, 0, distance)])
        endings = place(problem, starts, np.full(3, problem.t0)).ending
        if np.ptp(1 * (endings >= first_right)) == 0:
            break
        distance /= 2
    return distance


def _sum(held: Derivatives, lacking: Derivatives) -> Derivatives:
    """Returns the sum of two rows, with the errors of both."""
    sources = held.errors | lacking.errors
    none = np.zeros_like(held.values)
    errors = {source: held.errors.get(source, none) + lacking.errors.get(source, none) for source in sources}
    return held._replace(values=held.values + lacking.values, errors=errors)
