"""The probability law of an SDE's discounted return, with an honest error estimate."""

import lazy_loader

from sdeprob._runtime import threads  # noqa: F401  (it notes the process, before any fork)

# `__init__.pyi` lists the public names. A module is imported when one of its names is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
