"""Every solver on one model, side by side."""

import time
import warnings
from collections.abc import Callable

import numpy as np

from sdeprob.errors import AccuracyWarning, SolverError
from sdeprob.laws.display import aligned, rounded, statistics
from sdeprob.laws.returns import Returns, distance
from sdeprob.solvers.choice import FOR_MODELS
from sdeprob.solvers.protocol import Solver


def compare(evaluate: Callable[[Solver], Returns]) -> str:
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
    tables = [statistics(returns._estimate) for returns in results.values()]
    rows = [
        ["", *results],
        *([name, *(rounded(*map(float, table[name])) for table in tables)] for name in tables[0]),
        ["seconds, with compiling", *(f"{spent:.2f}" for spent in seconds.values())],
        ["estimated error", *(f"{returns.error:.2g}" for returns in results.values())],
        ["converged", *("yes" if np.all(returns.converged) else "NO" for returns in results.values())],
        *(
            [
                f"distance to {name}",
                *("" if ours is truth else f"{distance(ours, truth):.2g}" for ours in results.values()),
            ]
            for name, truth in results.items()
        ),
    ]
    return "\n".join([*aligned(rows), "", *(repr(returns.solver) for returns in results.values()), *notes])
