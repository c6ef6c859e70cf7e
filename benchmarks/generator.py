"""The solvers on the generator: their accuracy, their time for many starts, and their fields."""

import numpy as np

import sdeprob as sp
from benchmarks.timing import in_new_process, rounded, timed
from tests import families, plants, smooth_models
from tests.smooth_models import true_errors

TOL = 0.02
SOLVERS = (sp.JKO, sp.SketchDP, sp.SVGD, sp.Langevin)
MODELS = {
    "Quadratic cost, d = 10": "quadratic-10",
    "Quadratic cost, d = 50": "quadratic-50",
    "Double well": "double-well",
    "Two Duffing oscillators": "duffing",
    "Heston, with a running reward": "heston",
    "Merton's jumps": "merton",
    "Jumps, d = 20": "jumps-20",
}
MANY_STARTS = """
import numpy as np, sdeprob as sp
from benchmarks.timing import timed
from tests.smooth_models import ring
starts = np.random.default_rng(1).uniform(-1, 1, (1000, 10))
seconds, returns = timed(ring(10)[0].evaluate_returns, starts, solver={}, tol={}, budget=300, progress=False)
assert returns.converged.all()
print(seconds, type(returns.solver).__name__)
"""


def errors():
    for label, name in MODELS.items():
        yield _errors(label, *smooth_models.case(name), TOL)
    ball, quantiles = families.case("ball-5d")
    yield _errors("Leaving a ball, d = 5, at `tol=0.05`", ball, ball.x0[None], [quantiles], 0.05)


def _errors(label, model, starts, quantiles, tol):
    row = {"model": label}
    for kind in SOLVERS:
        returns = model.evaluate_returns(starts, solver=kind(), tol=tol, progress=False)
        remark = "" if returns.converged.all() else ", unconverged"
        row[f"`{kind.__name__}`"] = rounded(true_errors(returns, quantiles).max()) + remark
    return row


def many_starts():
    row = {}
    for solver in ("sp.MonteCarlo()", "sp.JKO()", "sp.SketchDP()", None):
        seconds, used = in_new_process(MANY_STARTS.format(solver, TOL)).output.split()
        row[f"`{used}`, s" if solver else f"no solver given, which chose `{used}`, s"] = rounded(float(seconds))
    yield row


def cart_pole_fields():
    cases = [("With no ending", "plain", [], 0.03), ("With a crash", "crash", [plants.CRASH], 0.1)]
    for label, name, boundaries, tol in cases:
        model = plants.cart_pole(boundaries=boundaries)
        seconds, field = timed(model.solve, over=(-plants.REGION, plants.REGION), tol=tol, progress=False)
        returns = field(plants.unseen_starts())
        found = true_errors(returns, plants.true_quantiles(name))
        yield {
            "cart-pole": label,
            "`tol`": tol,
            "seconds": rounded(seconds),
            "`field.error`": rounded(field.error),
            "median true error": rounded(np.median(found)),
            "worst": rounded(found.max()),
            "within twice the estimate": f"{(found <= 2 * returns.error).sum()}/{len(found)}",
        }
