"""Reading the columns that users bring, as numbers and labels.

A function's `argument` is the name by which its error messages refer to the user's input.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from sdeprob.problem.values import suggestion

# This is how R, pandas, databases and spreadsheets write a missing value in a file.
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "-nan", "-NaN", "NULL", "null", "None"]
)

# A number's thousands may be set apart by spaces, by apostrophes, or by the mark that is not its decimal one.
_NUMBER = (
    r"[+-]?(?:[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|\d+|(?=[{decimal}]\d))(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?"
)
WITH_DECIMAL_POINT = _NUMBER.format(thousands=",", decimal=".")
WITH_DECIMAL_COMMA = _NUMBER.format(thousands=".", decimal=",")


def column(argument: str, name: Hashable, table: Any, table_name: str) -> Any:
    """Returns the one column of a DataFrame or a dict that has this name."""
    has_columns = hasattr(table, "keys") and not isinstance(table, pd.Series)
    if not has_columns or name not in table:
        known = [str(key) for key in table] if has_columns else []
        raise ValueError(f"{argument} names the column {name!r}, which {table_name} lacks. {suggestion(name, known)}")
    if np.ndim(table[name]) > 1 and isinstance(table, pd.DataFrame):
        raise ValueError(f"{table_name} has several columns named {name!r}: keep one.")
    return table[name]


def is_blank(values: pd.Series) -> np.ndarray:
    """Returns whether each cell is missing, or holds only white space."""
    return (values.isna() | (values.astype(str).str.strip() == "")).to_numpy()


def read_numbers(cells: pd.Series, spelling: str | None = None) -> pd.Series:
    """Returns text as numbers, with NaN for a cell that is none. By default the spelling is the one that fits more."""
    if spelling is None:
        with_point = read_numbers(cells, WITH_DECIMAL_POINT)
        with_comma = read_numbers(cells, WITH_DECIMAL_COMMA)
        return with_comma if with_comma.count() > with_point.count() else with_point
    # Unicode's compatibility form has plain digits and spaces, but keeps the typographic minus sign.
    text = cells.astype(str).str.normalize("NFKC").str.replace("−", "-").str.strip()
    is_spelled_so = text.str.fullmatch(spelling).fillna(False).astype(bool)
    if spelling == WITH_DECIMAL_POINT:
        return pd.to_numeric(text.mask(is_spelled_so, text.str.replace("[, '’]", "", regex=True)), errors="coerce")
    plain = text.str.replace("[. '’]", "", regex=True).str.replace(",", ".")
    return pd.to_numeric(plain.where(is_spelled_so), errors="coerce")


def as_numbers(argument: str, name: Hashable, values: pd.Series) -> pd.Series:
    """Returns a column with any text converted to numbers, and with NaN for blank cells. Other text is an error."""
    if values.dtype.kind in "biuf":
        return values
    # An argument such as "states['v']" names its column already.
    place = f"The column {name!r} of {argument}" if isinstance(name, str) and "[" not in argument else argument
    converted = read_numbers(values)
    unreadable = values[converted.isna().to_numpy() & ~is_blank(values)]
    if len(unreadable):
        row, cell = next(iter(unreadable.items()))
        raise ValueError(
            f"{place} holds text or dates, such as {cell!r} in row {row}: convert it to a number, or to NaN for a gap."
        )
    with_commas = values[values.astype(str).str.contains(",", regex=False, na=False).to_numpy()]
    spellings = (WITH_DECIMAL_POINT, WITH_DECIMAL_COMMA)
    if len(with_commas) and all(read_numbers(values, spelling).count() == converted.count() for spelling in spellings):
        row, cell = next(iter(with_commas.items()))
        raise ValueError(
            f"{place} holds {cell!r} in row {row}, whose comma could mark decimals or thousands: "
            "write the numbers with a decimal point, and with no other mark."
        )
    return converted


def labels_as_text(values: pd.Series) -> pd.Series:
    """Returns labels as text, so that 1, 1.0 and " 1" are one label. A blank one becomes NaN."""
    if values.dtype.kind in "iuf":
        text = pd.to_numeric(values, errors="coerce").map(lambda number: f"{number:.15g}")
    else:
        text = values.astype(str).str.strip().str.normalize("NFC")
    return text.astype(object).mask(is_blank(values))


def grouped(name: str, values: pd.Series, is_needed: np.ndarray) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Returns the index of each row's label among the distinct labels, and those labels in sorted order.

    A row that `is_needed` must have a label. Any other gets the index -1.
    """
    text = labels_as_text(values)
    is_missing = text.isna().to_numpy() & is_needed
    if is_missing.any():
        row = next(iter(values.index[is_missing]))
        raise ValueError(f"The column {name!r} is empty in row {row}: give that row a label, or drop it.")
    if values.dtype.kind in "iuf":  # numbers are sorted as numbers, so that 2 comes before 10
        indices, numbers = pd.factorize(values.where(is_needed), sort=True)
        return indices, tuple(int(number) if number % 1 == 0 else number for number in numbers)
    _refuse_variant_spellings(name, text[is_needed])
    indices, labels = pd.factorize(text.where(is_needed), sort=True)
    return indices, tuple(labels)


def _refuse_variant_spellings(name: str, text: pd.Series) -> None:
    """Raises if two labels differ only in case, in Unicode form or by a final full stop. Single letters may do so.

    Labels such as "Ann" and "ann" would silently split one series into two, whereas "A" and "a" may well be meant.
    """
    spellings = text.drop_duplicates().astype(str)
    folded = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    variants = np.flatnonzero(folded.duplicated() & (folded.str.len() > 1))
    if len(variants):
        variant = variants[0]
        original = spellings[folded == folded.iloc[variant]].iloc[0]
        raise ValueError(
            f"The column {name!r} has {spellings.iloc[variant]!r} in row {spellings.index[variant]}, and also "
            f"{original!r}: spell one label one way, or tell two apart by more."
        )
