"""A repair of NumPyro's modules, which its own inference needs after a common order of imports.

ArviZ 1 imports NumPyro lazily. A later `from numpyro.distributions import ...` then runs that package twice, and the
second copy lacks its submodules as attributes. `numpyro.factor` reaches one in that way.
"""

import sys

import numpyro


def bind_submodules() -> None:
    """Makes each loaded submodule of `numpyro.distributions` an attribute of it, as a plain import does."""
    package = numpyro.distributions
    for name, module in list(sys.modules.items()):
        parent, _, child = name.rpartition(".")
        if parent == package.__name__ and not hasattr(package, child):
            setattr(package, child, module)
