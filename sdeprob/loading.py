"""Opening saved results.

`laws/files.py` reads the file. This module stands above the solvers and the agents, so it can make again whichever of
them the file names.
"""

import os
from typing import Any

from sdeprob.accuracy.solver import restored_solver
from sdeprob.agents import Learned
from sdeprob.analysis.fields.field import ReturnField
from sdeprob.laws import files
from sdeprob.laws.returns import Returns
from sdeprob.solvers import choice  # noqa: F401  (it defines every solver that a file may name)
from sdeprob.solvers.flows.history import FlowHistory
from sdeprob.solvers.sketch_dp.diagnostics import Sketch

# These are the kinds of diagnostics that a file may hold, by the names that it gives them.
_DIAGNOSTICS: dict[str, type[Sketch] | type[FlowHistory]] = {"Sketch": Sketch, "FlowHistory": FlowHistory}


def load(path: str | os.PathLike[str]) -> Any:
    """Opens a file that `save` wrote, and returns the `Returns`, `ReturnField` or `Learned` that it holds.

    A file that is damaged, or that has a newer format than this version reads, raises a `ValueError`.

    Example:
        >>> sp.Returns.from_draws([1.0, 3.0]).save("law.nc")
        >>> float(sp.load("law.nc").mean())
        2.0
    """
    contents = files.read(path)
    kind = contents.header["kind"]
    if kind == "agent":
        return Learned._from_contents(contents)
    solver = restored_solver(contents.header["solver"])
    diagnostics = _restored_diagnostics(contents)
    if kind == "field":
        return ReturnField._from_contents(contents, solver, diagnostics)
    return Returns(files.estimate_from(contents), solver, diagnostics)


def _restored_diagnostics(contents: files.Contents) -> Sketch | FlowHistory | None:
    """Returns the result's diagnostics, such as the training history of a flow, or `None` if the file has none."""
    description = contents.header.get("diagnostics")
    if not description:
        return None
    arrays = files.under(files.DIAGNOSTICS, contents.arrays)
    return _DIAGNOSTICS[description["kind"]]._restored(description, arrays)
