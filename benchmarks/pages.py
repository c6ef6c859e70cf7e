"""The parts of the manual that the benchmarks write. Each lies between `<!-- NAME -->` and `<!-- end -->`.

A table's name is that of the function which makes it, such as `speed.beside_loops`.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / name for name in ("docs/choosing.md", "docs/performance.md", "benchmarks/README.md", "README.md")]
_PART = re.compile(r"<!-- (?P<name>[\w.]+) -->\n(?P<text>.*?)<!-- end -->", re.DOTALL)


def _parts():
    return {part["name"]: (page, part) for page in PAGES for part in _PART.finditer(page.read_text(encoding="utf-8"))}


def table_names():
    return [name for name in _parts() if "." in name]


def read(name):
    _, part = _parts()[name]
    return part["text"].strip()


def write(name, text):
    page, part = _parts()[name]
    before = part.string[: part.start("text")]
    after = part.string[part.end("text") :]
    page.write_text(f"{before}\n{text}\n\n{after}", encoding="utf-8")


def as_table(rows):
    """Returns the rows in Markdown. A cell is empty where a row lacks that column."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def rows_of(name):
    """Returns the rows of a table that has been written."""
    columns, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in read(name).splitlines())
    return [dict(zip(columns, line, strict=True)) for line in lines]
