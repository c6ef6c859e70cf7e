"""The API reference, docs/api.md, made from the docstrings."""

import dataclasses
import inspect
import pkgutil
import re
import textwrap

from tests import ROOT

PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """\
# API reference

These names are the whole public interface. The examples have imported `dataclasses`, `jax.numpy as jnp` and
`sdeprob as sp`, and `model` is that of the example of `Model`. `make reference` writes this page from docstrings."""
SECTIONS = {
    "Models": "Model Absorb Reflect Stop Periodic Jumps At Max Min Interval MarkovChain",
    "Results": "Returns ReturnField ExitTimes Fit compare distance load",
    "Targets": "Mean Probability Quantile CVaR",
    "Solvers": "MonteCarlo HJB JKO SVGD Langevin SketchDP NeuralQuantiles CategoricalDP SketchTD Solver Problem size",
    "Errors": "ModelError SolverError AccuracyWarning",
    "Agents": "agents.base.Agent agents.DEICIDE agents.QuantileTD agents.SketchDQN agents.Learned",
    "Sketch features": (
        "sketch.Sigmoid sketch.Tanh sketch.Erf sketch.Gaussian sketch.Quartic sketch.Parabolic sketch.Sinusoids "
        "sketch.Indicators sketch.Polynomials"
    ),
    "Other results": (
        "laws.comparison.Comparison analysis.sample_paths.Paths problem.feedback.Policy problem.stopping.StoppingRule "
        "solvers.sketch_dp.diagnostics.Sketch solvers.flows.history.FlowHistory"
    ),
}
REMARKS = {
    "Agents": "These are in `sp.agents`. `Agent` is not public, and has the arguments and methods that they all share.",
    "Sketch features": "These are in `sp.sketch`.",
    "Other results": "Calls give these, and they are not imported by name.",
}
MADE_BY_CALLS = {"Returns", "ReturnField", "ExitTimes", "Fit", "Learned", "Problem", "Solver"}
SPECIAL_METHODS = ("__call__", "__getitem__")
HOOKS = {"sign", "tail", "takes", "form", "quantiles", "flow", "estimator", "path_estimator"}  # for the library alone


def members(kind):
    """Returns a class's own public methods and properties that have a docstring."""
    found = {
        name: getattr(kind, name, None)
        for name in vars(kind)
        if name in SPECIAL_METHODS or not (name.startswith("_") or name in HOOKS)
    }
    return {
        name: one
        for name, one in found.items()
        if (inspect.isroutine(one) or inspect.isdatadescriptor(one)) and one.__doc__ and not _is_a_field(kind, name)
    }


def _is_a_field(kind, name):
    return name in getattr(kind, "_fields", ())


LISTED = {
    f"sdeprob.{name}": pkgutil.resolve_name(f"sdeprob.{name}") for names in SECTIONS.values() for name in names.split()
}
OBJECTS = LISTED | {
    f"{name}.{member}": one
    for name, kind in LISTED.items()
    if inspect.isclass(kind)
    for member, one in members(kind).items()
}


def text():
    contents = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS)
    blocks = [INTRODUCTION, contents]
    for title, names in SECTIONS.items():
        blocks += [f"## {title}", REMARKS.get(title)]
        for name in names.split():
            one = LISTED[f"sdeprob.{name}"]
            short = name.rpartition(".")[2]
            is_called = not (short in MADE_BY_CALLS or title in ("Errors", "Other results"))
            blocks += [f"### {short}", is_called and _signature(short, one), *_docstring(one)]
            for member, method in members(one).items() if inspect.isclass(one) else ():
                label = f"{short}.{member}"
                blocks += [f"#### `{label}`", callable(method) and _signature(label, method)]
                blocks += _docstring(method)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _signature(name, function):
    """Returns it with no annotations, which each version of Python prints in its own way."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    line = f"{name}{inspect.Signature(parameters)}"
    return "\n".join(textwrap.wrap(line, 110, initial_indent=" " * 4, subsequent_indent=" " * 8))


def _docstring(one):
    """Yields its paragraphs in Markdown. A section of arguments or attributes becomes a list."""
    docstring = inspect.cleandoc(one.__doc__ or "")
    assert not (dataclasses.is_dataclass(one) and docstring.startswith(f"{one.__name__}(")), f"{one} has no docstring"
    for paragraph in docstring.split("\n\n"):
        heading, _, rest = paragraph.partition("\n")
        body = textwrap.dedent(rest)
        if heading in ("Args:", "Attributes:"):
            yield "Arguments:" if heading == "Args:" else heading
            yield re.sub(r"^(\S[^:]*):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
        elif heading == "Example:":
            yield f"```pycon\n{body}\n```"
        elif heading in ("Returns:", "Raises:"):
            yield f"{heading} {body}"
        else:
            yield paragraph
