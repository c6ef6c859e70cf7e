"""Writes docs/api.md from the docstrings. A test fails when the page is out of date.

python -m docs.write_api
"""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import sdeprob as sp
from sdeprob.agents.base import Agent
from sdeprob.paths.sample_paths import Paths
from sdeprob.problem.feedback import Policy
from sdeprob.problem.stopping import StoppingRule
from sdeprob.sketch.diagnostics import Sketch
from sdeprob.solvers.flows.history import FlowHistory

PAGE = Path(__file__).with_name("api.md")
RESULTS = (Paths, Policy, StoppingRule, Sketch, FlowHistory)  # public, though not exported


def signature(function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name not in ("self", "cls")]
    if any(one.name.startswith("_") for one in parameters):  # only the library makes these
        return ""
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def text(thing):
    doc, _, example = (inspect.getdoc(thing) or "").partition("\n\nExample:\n")
    doc = re.sub(r"\n {8}", " ", doc).replace("Returns:\n    ", "Returns: ")
    doc = re.sub(r"^(Args|Attributes):\n", "", doc, flags=re.MULTILINE)
    doc = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", doc, flags=re.MULTILINE)
    return doc + (example and f"\n\n```pycon\n{textwrap.dedent(example)}\n```")


def members(kind):
    for name, member in vars(kind).items():
        is_method = isinstance(inspect.getattr_static(kind, name), classmethod) or callable(member)
        if name in ("__call__", "__getitem__") or not name.startswith("_"):
            if isinstance(member, property):
                yield f"#### `{name}`\n\n{text(member)}"
            elif is_method and inspect.getdoc(method := getattr(kind, name)) and member.__doc__:
                yield f"#### `{name}{signature(method)}`\n\n{text(method)}"


def entry(title, thing, is_made=True):
    if not inspect.isclass(thing):
        return [f"### `{title}{signature(thing)}`\n\n{text(thing)}"]
    is_made &= dataclasses.is_dataclass(thing) and not inspect.isabstract(thing)
    return [f"### `{title}{signature(thing.__init__) if is_made else ''}`\n\n{text(thing)}", *members(thing)]


def page():
    parts = [
        "# API reference\n\nThese names are the whole public interface. `python -m docs.write_api` writes this page.",
        "The examples have imported `dataclasses`, `jax.numpy as jnp` and `sdeprob as sp`, and `model` is that of the\n"
        "example of `sp.Model`.",
    ]
    for prefix, module in (("sp", sp), ("sp.agents", sp.agents), ("sp.sketch", sp.sketch)):
        parts.append(f"## `{prefix}`\n\n{text(module)}")
        if module is sp.agents:
            parts += [f"### Every agent\n\n{text(Agent)}", *members(Agent)]
        for name in sorted(module.__all__):
            if not inspect.ismodule(thing := getattr(module, name)):
                parts += entry(f"{prefix}.{name}", thing)
    parts.append("## Other results\n\nCalls give these, and they are not imported by name.")
    for kind in RESULTS:
        parts += entry(kind.__name__, kind, is_made=False)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
