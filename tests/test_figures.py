"""The manual's tables are those of the benchmarks, and the README repeats them faithfully."""

import ast

import pytest

from benchmarks import headlines, pages, runner


@pytest.fixture
def copied_pages(tmp_path, monkeypatch):
    copies = [tmp_path / f"{number}.md" for number in range(len(pages.PAGES))]
    for copy, page in zip(copies, pages.PAGES, strict=True):
        copy.write_bytes(page.read_bytes())
    monkeypatch.setattr(pages, "PAGES", copies)


def test_the_readmes_figures_are_those_of_the_tables():
    assert pages.read("headlines") == headlines.text()


@pytest.mark.parametrize("table", headlines.TABLES)
def test_a_changed_table_is_seen(table, copied_pages):
    rows = [{column: f"1{cell}" for column, cell in row.items()} for row in pages.rows_of(table)]
    pages.write(table, pages.as_table(rows))
    assert pages.rows_of(table) == rows
    assert pages.read("headlines") != headlines.text()


@pytest.mark.parametrize("table", pages.table_names())
def test_a_table_has_its_benchmark_and_its_rows(table):
    # The source is only read, since some benchmarks import peers that the tests do not install.
    module, function = table.split(".")
    source = ast.parse((pages.ROOT / "benchmarks" / f"{module}.py").read_text(encoding="utf-8"))
    assert function in [node.name for node in source.body if isinstance(node, ast.FunctionDef)]
    assert pages.rows_of(table)


def test_the_tables_that_run_alone_exist():
    assert set(runner.ON_ALL_CORES) <= set(pages.table_names())
