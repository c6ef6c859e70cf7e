"""The manual's pages and the docstrings' examples give what they show."""

import dataclasses
import doctest
import inspect

import jax.numpy as jnp
import pytest

import sdeprob as sp
from tests import ROOT, pages, reference

PAGES = {
    str(page.relative_to(ROOT)): page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if pages.BLOCK.search(page.read_text(encoding="utf-8"))
}
EXAMPLES = {name: text for name, one in reference.OBJECTS.items() if ">>>" in (text := one.__doc__ or "")}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pages.MANUAL * (name != "README.md")) for name in PAGES])
def test_a_page_prints_what_it_shows(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert pages.run(PAGES[name])


@pytest.mark.parametrize("name", [pytest.param(name, marks=pages.MANUAL) for name in EXAMPLES])
def test_a_docstrings_example_gives_what_it_shows(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names, parser = {"sp": sp, "jnp": jnp, "dataclasses": dataclasses, "__name__": __name__}, doctest.DocTestParser()
    exec(parser.get_examples(sp.Model.__doc__)[0].source, names)
    failed, tried = doctest.DocTestRunner().run(parser.get_doctest(EXAMPLES[name], names, name, name, 0))
    assert tried and not failed


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("mean 1.015e-4, 0.4", True),
        ("mean 1.05e-4, 0.3", False),
        ("mean 1.00e-4, 0.5", False),
        ("sd 1.00e-4, 0.3", False),
    ],
)
def test_a_wrong_number_or_word_is_seen(printed, is_same):
    assert (not pages.differences(printed, "mean 1.00e-4, 0.3")) == is_same


@pytest.mark.parametrize("module", [sp, sp.agents, sp.sketch])
def test_the_reference_lists_every_public_name(module):
    names = [f"{module.__name__}.{name}" for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    assert set(names) <= set(reference.OBJECTS)


def test_the_reference_is_that_of_the_docstrings():
    if pages.IS_REWRITING:
        reference.PAGE.write_text(reference.text(), encoding="utf-8")
    assert reference.PAGE.read_text(encoding="utf-8") == reference.text(), "Run `make reference`."
