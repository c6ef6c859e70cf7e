"""Everything that the reference documents, by name."""

import inspect
import pkgutil
import re

from tests import ROOT

LISTED = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.M)
OBJECTS = {name: pkgutil.resolve_name(name) for name in LISTED}
OBJECTS |= {
    f"{name}.{member}": getattr(kind, member)
    for name, kind in OBJECTS.items()
    if inspect.isclass(kind)
    for member in vars(kind)
    if member in ("__call__", "__getitem__")
    or (not member.startswith("_") and inspect.isroutine(getattr(kind, member, None)))
}
