"""Putting what the search has found into a solution: into its law if it is Monte Carlo's, and else into its error."""

from operator import itemgetter

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Solution, Task
from sdeprob.laws.measured_tails import MeasuredTails
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.laws.statistics import Sample
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, estimate_errors, replicates_of
from sdeprob.solvers.monte_carlo.missed_outcomes import with_missed_tails
from sdeprob.solvers.monte_carlo.sampling import Run
from sdeprob.solvers.monte_carlo.steering.outcomes import TYPICAL_ERRORS, Findings, doubt_source, error_source
from sdeprob.solvers.monte_carlo.steering.splicing import bars_of, law_with, with_tails

_UNSEEN_MARGIN = 1.5  # on an estimate from few steered paths


def with_findings(run: Run, simulation: Simulation, scheme: Scheme, findings: list[Findings]) -> Solution:
    """Returns the solution of a run of ordinary paths, with the measured tails in its law and the rest in its error."""
    solution = run.solution
    if any(found.starts_late for found in findings):
        # An error of 1 marks what could not be measured, and makes the next run cut its paths later.
        return solution._replace(errors=solution.errors | {HORIZON_CUT: np.maximum(solution.errors[HORIZON_CUT], 1)})
    if any(found.tails for found in findings):
        solution = _with_measured_tails(run, simulation, scheme, findings)
    solution = with_missed_tails(solution, _UNSEEN_MARGIN * np.array([found.unseen for found in findings]))
    return with_doubts(solution, findings)


def with_doubts(solution: Solution, findings: list[Findings]) -> Solution:
    """Returns the solution with an error of 1 at each start from which something that matters may be missing."""
    is_in_doubt = np.array([found.doubt is not None for found in findings])
    if not is_in_doubt.any():
        return solution
    return solution._replace(errors=solution.errors | {doubt_source(findings): 1.0 * is_in_doubt})


def _with_measured_tails(run: Run, simulation: Simulation, scheme: Scheme, findings: list[Findings]) -> Solution:
    """Returns the solution with the tails, and with the ordinary paths' errors found anew for the body alone.

    An ordinary path that met a rare outcome would otherwise make those errors as large as the outcome.
    """
    ordinary = run.solution
    assert ordinary.sample is not None and ordinary.draws is not None and run.saved is not None
    tails = [found.tails for found in findings]
    limits = np.array([bars_of(ordinary.law.map(itemgetter(0)), own).limits for own in tails])

    def clipped(values: np.ndarray) -> np.ndarray:
        return np.clip(values, limits[:, :1], limits[:, 1:])

    body = MeasuredTails(limits, np.zeros(0)).body(ordinary.law)
    replicates = ordinary.sample.replicates
    if ordinary.draws.shape[-1] == ordinary.sample.count:
        replicates = replicates_of(clipped(np.asarray(ordinary.draws)))  # type: ignore[assignment]
    elif replicates is not None:  # of a very large run only the replicates' cells are kept
        replicates = clipped(replicates.swapaxes(0, 1)).swapaxes(0, 1)  # type: ignore[arg-type]
    sample = Sample(ordinary.sample.count, replicates)
    saved = run.saved._replace(value=clipped(np.asarray(run.saved.value)))
    with np.errstate(all="ignore"):
        errors, bias, _ = estimate_errors(simulation, scheme, body, sample, saved, run.step_distance)

    has_tails = np.array(list(map(bool, tails)))
    solution = with_tails(ordinary._replace(bias=bias, sample=sample, noise_of_bias=None), tails)
    scale = solution.law.scale()
    of_the_body = divide(body.scale(), scale, 1.0)
    # An error that is infinite marks what could not be measured, whatever the scale is.
    errors = {
        source: np.where(np.isinf(error), np.inf, np.nan_to_num(error, posinf=0) * of_the_body)
        for source, error in errors.items()
    }
    errors[UNSEEN] = ordinary.errors[UNSEEN] * ~has_tails
    laws = [solution.law.map(itemgetter(start)) for start in range(len(tails))]
    distances = [bars_of(law, own, noise=TYPICAL_ERRORS).distance(law) for law, own in zip(laws, tails, strict=True)]
    errors[error_source(findings)] = relative(np.array(distances), scale)
    return solution._replace(errors=ordinary.errors | errors)


def checked_against(
    solution: Solution, findings: list[Findings], task: Task, solver: str, law: QuantileFunction | None = None
) -> Solution:
    """Returns another method's solution, with the part of the measured tails that its law gets wrong as an error.

    A `law` that is given is compared with those tails in place of the solution's own.
    """
    first = next((found for found in findings if found.matters or found.rough_tails), None)
    if first is None:
        return solution
    law = solution.law if law is None else law
    misses = np.array([_miss(law.map(itemgetter(start)), found) for start, found in enumerate(findings)])
    advice = f"{first.cause} {solver} misses it: use sp.MonteCarlo()."
    source = ErrorSource("rare outcomes", "", advice, is_a_floor=True)
    if misses.any():
        missed = with_missed_tails(solution._replace(errors={}, bias=dict, target_errors=None), misses, source)
        # The solution's own errors are in the target's terms already.
        errors = solution.errors | {source: missed.for_target(task).errors[source]}
        solution = solution._replace(errors=errors, bias=with_missed_tails(solution, misses, source).bias)
    return with_doubts(solution, findings)


def _miss(law: QuantileFunction, found: Findings) -> Float[np.ndarray, " 2"]:
    """Returns by how much each measured tail would change the law's mean, beyond what its own bars explain.

    Bars that are wider than the law's spread would agree with any law, so they explain nothing.
    """
    misses = np.zeros(2)
    for tail in found.tails + found.rough_tails:
        measured = law_with(law, [tail])
        bar = float(bars_of(measured, [tail]).distance(measured))
        explained = bar if bar < law.scale() else 0.0
        misses[int(tail.sign > 0)] = max(abs(float(measured.mean() - law.mean())) - explained, 0)
    return misses
