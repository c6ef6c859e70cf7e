"""Every solver on one model, side by side."""

import time
import warnings
from collections.abc import Callable

from sdeprob.errors import AccuracyWarning, SolverError
from sdeprob.laws.comparison import compare
from sdeprob.laws.display import aligned, rounded
from sdeprob.laws.returns import Returns
from sdeprob.solvers.choice import FOR_MODELS
from sdeprob.solvers.protocol import Solver


def side_by_side(evaluate: Callable[[Solver], Returns]) -> str:
    results, seconds, notes = {}, {}, []
    for kind in FOR_MODELS:
        began = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the table says it
                returns = evaluate(kind())
        except SolverError as error:
            notes.append(f"{kind.__name__}: {str(error).partition(' These can')[0].removeprefix(kind.__name__ + ' ')}")
            continue
        if returns.shape:
            raise ValueError("compare shows one start: give --x0 without batch axes.")
        results[kind.__name__], seconds[kind.__name__] = returns, time.perf_counter() - began
    if not results:
        raise SolverError("No solver gave a result.\n" + "\n".join(notes))
    table = compare(results)
    rows = [
        ["", *results],
        *([name, *map(rounded, table[name], bars.values())] for name, bars in table.attrs["error"].items()),
        ["seconds, with compiling", *(f"{spent:.2f}" for spent in seconds.values())],
        ["estimated error", *(f"{error:.2g}" for error in table["error"])],
        ["converged", *("yes" if is_met else "NO" for is_met in table["converged"])],
        *(
            [
                f"distance to {truth}",
                *(f"{one:.2g}" * (ours != truth) for ours, one in table[f"distance to {truth}"].items()),
            ]
            for truth in results
        ),
    ]
    return "\n".join([*aligned(rows), "", *(repr(returns.solver) for returns in results.values()), *notes])
