"""Laws as tables: in pandas, in text and in HTML."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.statistics import SUMMARY, CVaR, Statistic, summary_statistics

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 10  # the laws of a batch that are printed

# These are numbers of significant digits.
_DIGITS_OF_BAR = 2  # a value is shown down to the place of this digit of its error bar
_FEWEST_DIGITS = 2
_MOST_DIGITS = 12
_DIGITS_WITH_UNKNOWN_BAR = 4
_DIGITS_WITHOUT_BAR = 9  # where the bar is 0 or infinite, and so sets no place to round to


def statistics(estimate: Estimate, by_label: Mapping[str, Statistic] = SUMMARY) -> dict[str, tuple[Array, Array]]:
    """Returns the value and the error bar of each summary statistic, by its label. Both have the batch's shape."""
    law = estimate.law
    return {
        name: (statistic._of(law), statistic._error_bar(law, estimate.bias, estimate.sample))
        for name, statistic in by_label.items()
    }


def summary(estimate: Estimate, risk: CVaR) -> "pd.DataFrame":
    """Returns the table of `Returns.summary`, which has a row for each start and statistic."""
    import pandas as pd

    by_label = summary_statistics(risk)
    by_statistic = np.array(list(statistics(estimate, by_label).values()))  # (statistic, value or bar, *batch)
    rows = np.moveaxis(by_statistic, (0, 1), (-2, -1)).reshape(-1, 2)
    index = pd.Index(list(by_label), name="statistic")
    if estimate.shape:
        index = pd.MultiIndex.from_product([estimate.start_labels(), index], names=["start", "statistic"])
    return pd.DataFrame(rows, index, ["value", "error"])


def as_text(estimate: Estimate, solver: str) -> str:
    """Returns the printed form of a result: a title, a table and notes. `solver` is the solver's `repr`."""
    table = ["  " + line for line in aligned(_rows(estimate))]
    return "\n".join([_title(estimate), *table, *_notes(estimate, solver)])


def as_html(estimate: Estimate, solver: str) -> str:
    """Returns what `as_text` does, as HTML for a notebook."""
    table = ""
    for row in _rows(estimate):
        cells = "".join(f"<td>{html.escape(cell)}</td>" for cell in row)
        table += f"<tr>{cells}</tr>"
    notes = "<br>".join(map(html.escape, _notes(estimate, solver)))
    return f"<div><b>{html.escape(_title(estimate))}</b><table>{table}</table><small>{notes}</small></div>"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a line of text for each row, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        label = row[0].ljust(widths[0])
        cells = [cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)]
        lines.append("  ".join([label, *cells]).rstrip())
    return lines


def rounded(value: float | Array, bar: float | Array) -> str:
    """Returns one value as text, with the digits that its error bar supports.

    The last digit is at the place of the bar's second digit: 1.23456 with a bar of 0.012 gives `1.235`.
    """
    if math.isnan(bar):
        return f"{value:.{_DIGITS_WITH_UNKNOWN_BAR}g}"
    if value == 0 or not 0 < bar < math.inf:
        return f"{value:.{_DIGITS_WITHOUT_BAR}g}"
    digits_above_bar = math.floor(math.log10(math.fabs(value))) - math.floor(math.log10(bar))
    digits = min(max(digits_above_bar + _DIGITS_OF_BAR, _FEWEST_DIGITS), _MOST_DIGITS)
    return f"{value:#.{digits}g}".rstrip(".")  # `#` keeps trailing zeros, and may leave a bare decimal point


def _title(estimate: Estimate) -> str:
    return f"Returns, in a batch of shape {estimate.shape}" if estimate.shape else "Returns"


def _rows(estimate: Estimate) -> list[list[str]]:
    """Returns the cells of the printed table. For one law, a row has a statistic's name, value and error bar."""
    if estimate.shape:
        return _without_unknown_errors(estimate, _batch_rows(estimate))
    rows = [[name, rounded(value, bar), f"± {bar:.2g}"] for name, (value, bar) in statistics(estimate).items()]
    return _without_unknown_errors(estimate, rows)


def _without_unknown_errors(estimate: Estimate, rows: list[list[str]]) -> list[list[str]]:
    """Leaves out the last column, which has the errors, if none was estimated."""
    return [row[:-1] for row in rows] if np.isnan(estimate.error).all() else rows


def _batch_rows(estimate: Estimate) -> list[list[str]]:
    """Returns a header, a row of statistics for each of the first few starts, and a count of any that are left out."""
    size = math.prod(estimate.shape)
    shown = estimate.reshape((size,)).select(slice(_MOST_ROWS))
    columns = statistics(shown)
    header = ["start", *columns, "error"]
    rows = [header]
    for index, label in enumerate(shown.start_labels()):
        cells = [rounded(values[index], bars[index]) for values, bars in columns.values()]
        rows.append([label, *cells, f"{shown.reported_error[index]:.2g}"])
    if size > _MOST_ROWS:
        blanks = [""] * (len(header) - 1)
        rows.append([f"and {size - _MOST_ROWS} more", *blanks])
    return rows


def _notes(estimate: Estimate, solver: str) -> list[str]:
    """Returns the lines below the table: the parameters' share of the variance, the error, and the solver."""
    notes = []
    if estimate.by_draw is not None and not estimate.shape:
        notes.append(f"params  {estimate.by_draw.share:.1%} of the variance")
    notes.append(f"error   {_error_note(estimate)}")
    if solver != repr(None):
        notes.append(f"solver  {solver}")
    return notes


def _error_note(estimate: Estimate) -> str:
    """Returns a text such as "at most 0.004 of the spread in Mean(), converged"."""
    if np.isnan(estimate.error).all():
        return "not estimated"
    bound = "at most " if estimate.shape else ""
    unit = " of the spread" if estimate.error_unit is None else ""
    target = f" in {estimate.target}" if estimate.target else ""
    verdict = "converged" if estimate.converged.all() else "NOT converged"
    return f"{bound}{estimate.reported_error.max():.2g}{unit}{target}, {verdict}"
