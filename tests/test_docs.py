"""The manual's snippets run."""

import re
from pathlib import Path

import pytest

from docs import write_api

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.parametrize("name", [name for name, snippets in PAGES.items() if snippets])
def test_the_snippets_run_and_print(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(PAGES[name]), {"__name__": "snippet"})
    assert capsys.readouterr().out


def test_the_api_reference_is_current():
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page(), "Run python -m docs.write_api"
