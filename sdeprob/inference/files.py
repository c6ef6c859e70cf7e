"""Reading a file of delimited text as a table.

CleverCSV finds the encoding and the separator. What is particular to data for a fit is which line is the header, and
which cells are numbers: a label such as `1.10` or `NA` must stay as it was written.
"""

import csv
import io
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from sdeprob.inference.columns import MISSING, WITH_DECIMAL_COMMA, WITH_DECIMAL_POINT, read_numbers

LINE = "line of the file"  # the name of the index of a table that was read from a file

_SEPARATORS = [",", ";", "\t", "|", " "]
_SPOILT_VALUE = re.compile(r"\d[.,]\d|^#[A-Z]|^[-.?]$")  # such as "$1.50", a spreadsheet's "#DIV/0!", or a dash
_SAMPLE = 2**14  # characters from which the separator is found; more would take seconds
_MOST_LINES_ABOVE = 100  # of titles and notes, among which the header is looked for


def read_if_path(
    argument: str, data: Any, names: Collection[str] = (), labels: Collection[Any] = (), others: Collection[str] = ()
) -> Any:
    """Returns the table in a file of delimited text if `data` is a path, and otherwise `data` itself.

    The table's rows are numbered as the file's lines, so that a message can point to one. Empty lines are skipped.

    Args:
        names: The columns that the caller will ask for. The file may have them in any letter case.
        labels: Those of them in which text such as `NA` is a label, and not a missing value.
        others: Further names that have a meaning, which are never taken for one of `names`. They may be in another
            case only if one of `names` is too, since the whole header then was written so.
    """
    if not isinstance(data, str | os.PathLike):
        return data
    path = Path(data).expanduser()
    if not os.path.isfile(path):
        raise ValueError(f"{argument} must hold a row for each time, or be the path of a CSV file; got {data!r}.")
    try:
        table = _table(*_rows_by_line(path), names)
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{argument} is {data}, which is no table: {error}") from error

    header = _spelled_as(names, list(table.columns), others)
    table.columns = pd.Index(header if header == list(table.columns) else _spelled_as(others, header, names))
    has_decimal_commas = any(_needs_a_decimal_comma(cells) for _, cells in table.items())
    typed = [_typed(cells, name in labels, has_decimal_commas) for name, cells in table.items()]
    return pd.concat(typed, axis=1).rename_axis(LINE)


def _rows_by_line(path: Path) -> tuple[dict[int, list[str]], str]:
    """Returns the cells of each row under the number of its line, and the separator."""
    import clevercsv
    from clevercsv.encoding import get_encoding

    text = path.read_text(get_encoding(path) or "utf-8").removeprefix("\ufeff")
    if not text.strip():
        raise ValueError("it is empty.")
    if "\0" in text:
        raise ValueError("it is not text. Save a spreadsheet as CSV, or read it with pandas.")
    dialect = clevercsv.Detector().detect(text[:_SAMPLE], _SEPARATORS)
    if dialect is None:
        raise ValueError("its separator is unclear. Save it with commas, and with nothing above its header.")
    separator = dialect.delimiter or ";"  # a file of one column has none, and may have decimal commas
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        # A line of `""` or of bare separators is kept, since that is how a row of missing values is written.
        if lines[reader.line_num - 1].strip(" \n"):
            rows[reader.line_num] = row
    return rows, separator


def _table(rows: dict[int, list[str]], separator: str, names: Collection[str]) -> pd.DataFrame:
    """Returns the rows below the header as text, under the header's names."""
    header_line = _header_line(rows, names)
    header = rows.get(header_line, [])
    body = {line: row for line, row in rows.items() if line > header_line}
    if not body:
        raise ValueError("it needs a header, and rows below that.")
    # In a file of one column, what was taken for the separator is a decimal comma, or is part of the column's name.
    if len(header) == 1 or (header and all(len(row) == 1 for row in body.values())):
        header = [separator.join(header)]
        body = {line: [separator.join(row)] for line, row in body.items()}

    width = len(header) or max(map(len, body.values()))
    for line, row in body.items():
        if any(map(str.strip, row[width:])):
            raise ValueError(
                f"line {line} has {len(row)} cells, and the header in line {header_line} has {len(header)}. "
                f"Name every column, and put quotes around a cell that holds {separator!r}."
            )
    cells = [[cell.strip() for cell in row[:width]] + [""] * (width - len(row)) for row in body.values()]
    table = pd.DataFrame(cells, list(body), dtype=object)
    if not header:
        return table
    table.columns = pd.Index([cell.strip() for cell in header])
    return table.loc[:, (table.columns != "") | (table != "").any().to_numpy()]


def _header_line(rows: dict[int, list[str]], names: Collection[str]) -> int:
    """Returns the number of the header's line, or 0 if the file has no header.

    It is the line that has most of the names. If none has any, it is the last above the first that has a number.
    """
    wanted = {name.casefold() for name in names}
    top = {line: [cell.strip() for cell in row] for line, row in list(rows.items())[:_MOST_LINES_ABOVE]}
    top = {line: row for line, row in top.items() if any(row)}
    # A title may hold a name too, so of two lines with equally many the lower is taken.
    matches, line = max(
        ((len(wanted & set(map(str.casefold, row))), line) for line, row in top.items()), default=(0, 0)
    )
    if matches:
        return line

    are_numbers = {line: read_numbers(pd.Series(row, dtype=object)).notna().tolist() for line, row in top.items()}
    # A title may hold a year, so a number counts only in a column where the fullest row has one.
    pattern: list[bool] = max(reversed(are_numbers.values()), key=sum, default=[])
    header_line = 0
    for line, row in top.items():
        if len(row) > 1 and row == [str(position) for position in range(len(row))] and not header_line:
            return line  # pandas writes these names for columns that have none
        if row == ["0"] and not header_line:
            raise ValueError(
                f"the 0 in line {line} could be a value or the column's name. Put a name above the values."
            )
        has_a_value = any(here and there for here, there in zip(are_numbers[line], pattern, strict=False))
        # A spoilt first value must not pass for the header, which would drop it silently.
        is_spoilt = (
            line == header_line + 1 > 1 and _SPOILT_VALUE.search(row[-1]) and not top[header_line][0].startswith("#")
        )
        if has_a_value or is_spoilt or set(row) - {""} <= MISSING:
            return header_line
        header_line = line
    return min(top, default=0)


def _spelled_as(names: Collection[str], header: list[Any], others: Collection[str]) -> list[Any]:
    """Returns the header with each of the names in place of the one cell that differs from it only in case."""
    spelled = list(header)
    unclaimed = {place: str(cell) for place, cell in enumerate(header) if cell not in (*names, *others)}
    for name in names:
        matches = [place for place, cell in unclaimed.items() if cell.casefold() == name.casefold()]
        if name not in header and len(matches) == 1:
            spelled[matches[0]] = name
    return spelled


def _needs_a_decimal_comma(cells: pd.Series) -> bool:
    """Returns whether a column has a number, such as 0,5, whose comma cannot mark thousands."""
    with_comma = cells[cells.str.contains(",", regex=False)]
    return bool(
        with_comma.str.fullmatch(WITH_DECIMAL_COMMA).all() and not with_comma.str.fullmatch(WITH_DECIMAL_POINT).all()
    )


def _typed(cells: pd.Series, holds_labels: bool, has_decimal_commas: bool) -> pd.Series:
    """Returns a column with NaN for what is missing, and as numbers if those stand for exactly the same cells.

    Any other column stays text. Its reader then converts it, or names the row in which that fails.
    """
    cells = cells.mask(cells == "" if holds_labels else cells.isin(MISSING))
    given = cells.dropna()
    # The other columns settle whether 1,234 and 1.234 are about one or about a thousand.
    if has_decimal_commas and not holds_labels and given.str.fullmatch(WITH_DECIMAL_COMMA).all():
        return read_numbers(cells, WITH_DECIMAL_COMMA)
    numbers = pd.to_numeric(cells, errors="coerce")
    if numbers.count() < len(given):
        return cells
    if holds_labels:
        is_as_written = numbers.dropna().map("{:.15g}".format) == given.str.removesuffix(".0")
        if not is_as_written.all() or numbers.nunique() < given.nunique():
            return cells
    return numbers
