"""Opening saved results."""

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

_DIAGNOSTICS: dict[str, Any] = {kind.__name__: kind for kind in (Sketch, FlowHistory)}


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote: a `Returns`, `ReturnField` or `Learned`. A damaged or newer file raises `ValueError`.

    Example:
        >>> sp.Returns.from_draws([1.0, 3.0]).save("law.nc")
        >>> float(sp.load("law.nc").mean())
        2.0
    """
    contents = files.read(path)
    if contents.header["kind"] == "agent":
        return Learned._from_contents(contents)
    solver = restored_solver(contents.header["solver"])
    diagnostics = None
    if described := contents.header.get("diagnostics"):
        diagnostics = _DIAGNOSTICS[described["kind"]]._restored(
            described, files.under(files.DIAGNOSTICS, contents.arrays)
        )
    if contents.header["kind"] == "field":
        return ReturnField._from_contents(contents, solver, diagnostics)
    return Returns(files.estimate_from(contents), solver, diagnostics)
