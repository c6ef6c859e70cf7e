"""Laws as tables, in text and in HTML."""

import html
import math
from typing import TYPE_CHECKING

import numpy as np

from sdeprob.laws.estimate import Estimate
from sdeprob.laws.statistics import SUMMARY

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 10


def statistics(estimate: Estimate) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The value and the error bar of each summary statistic."""
    law = estimate.law
    return {
        name: (statistic._of(law), statistic._error_bar(law, estimate.bias, estimate.sample))
        for name, statistic in SUMMARY.items()
    }


def summary(estimate: Estimate) -> "pd.DataFrame":
    import pandas as pd

    table = np.moveaxis(np.array(list(statistics(estimate).values())), (0, 1), (-2, -1)).reshape(-1, 2)
    index = pd.Index(list(SUMMARY), name="statistic")
    if estimate.shape:
        index = pd.MultiIndex.from_product([estimate.start_labels(), index], names=["start", "statistic"])
    return pd.DataFrame(table, index, ["value", "error"])


def as_text(estimate: Estimate, solver: str) -> str:
    return "\n".join([_title(estimate), *("  " + line for line in aligned(_rows(estimate))), *_notes(estimate, solver)])


def as_html(estimate: Estimate, solver: str) -> str:
    rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in _rows(estimate))
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    notes = "<br>".join(map(html.escape, _notes(estimate, solver)))
    return f"<div><b>{html.escape(_title(estimate))}</b><table>{table}</table><small>{notes}</small></div>"


def aligned(rows: list[list[str]]) -> list[str]:
    """Lines with the first column set left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def rounded(value: float, bar: float) -> str:
    """The value, with the digits that its error bar supports."""
    if not (0 < bar < math.inf and value):
        return f"{value:.{4 if math.isnan(bar) else 9}g}"
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(bar)) + 2
    return f"{value:#.{min(max(digits, 2), 12)}g}".rstrip(".")


def _title(estimate: Estimate) -> str:
    return f"Returns from a batch of starts, of shape {estimate.shape}" if estimate.shape else "Returns"


def _rows(estimate: Estimate) -> list[list[str]]:
    if not estimate.shape:
        entries = statistics(estimate).items()
        return [[name, rounded(float(value), float(bar)), f"± {bar:.2g}"] for name, (value, bar) in entries]
    size = math.prod(estimate.shape)
    shown = estimate.reshape((size,)).select(slice(_MOST_ROWS))
    columns = statistics(shown)
    rows = [["start", *columns, "error"]] + [
        [
            label,
            *(rounded(value[row], bar[row]) for value, bar in columns.values()),
            f"{shown.reported_error[row]:.2g}",
        ]
        for row, label in enumerate(shown.start_labels())
    ]
    return rows + [[f"and {size - _MOST_ROWS} more"] + [""] * (len(columns) + 1)] * (size > _MOST_ROWS)


def _notes(estimate: Estimate, solver: str) -> list[str]:
    verdict = "converged" if estimate.converged.all() else "NOT converged"
    bound = "at most " if estimate.shape else ""
    target = f" in {estimate.target}" if estimate.target else ""
    unit = " of the spread" * (estimate.error_unit is None)
    notes = [f"error   {bound}{estimate.reported_error.max():.2g}{unit}{target}, {verdict}"]
    notes += [f"solver  {solver}"] * (solver != repr(None))
    if np.isnan(estimate.error).all():
        notes[0] = "error   not estimated"
    if estimate.by_draw is not None and not estimate.shape:
        notes.insert(0, f"params  {estimate.by_draw.share:.1%} of the variance")
    return notes
