"""Opening saved results."""

import os

from sdeprob.laws import files
from sdeprob.laws.returns import Returns
from sdeprob.solvers.choice import restore


def load(path: str | os.PathLike[str]) -> Returns:
    """What `save` wrote. A damaged file, or one of a newer format, raises `ValueError`."""
    contents = files.read(path)
    return Returns(files.estimate_from(contents), restore(contents.solver))
