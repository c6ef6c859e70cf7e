"""The manual's snippets run, and the docstrings' examples give what they show."""

import dataclasses
import doctest
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import sdeprob as sp
from docs import write_api
from tests.sweeps import swept

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
QUICK = ["README.md", "models.md", "results.md", "own-solver.md", "architecture.md"]


@pytest.mark.parametrize("name", swept([name for name in PAGES if PAGES[name]], quick=QUICK))
def test_the_snippets_run_and_print(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(PAGES[name]), {"__name__": "snippet"})
    assert capsys.readouterr().out


EXAMPLES = re.findall(r"^#+ `([\w.]+)(?:(?!^#).)*?```pycon\n(.*?)```", write_api.page(), re.DOTALL | re.MULTILINE)


@pytest.mark.verify
@pytest.mark.parametrize(("name", "example"), EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_a_docstrings_example_gives_what_it_shows(name, example, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {"sp": sp, "jnp": jnp, "dataclasses": dataclasses, "__name__": __name__}
    exec(doctest.DocTestParser().get_examples(dict(EXAMPLES)["sp.Model"])[0].source, names)
    failed, tried = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, names, name, name, 0))
    assert tried and not failed


def test_the_api_reference_is_current():
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page(), "Run python -m docs.write_api"
