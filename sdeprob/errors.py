"""The exceptions and the warning that users may catch."""

import sys
import traceback
import warnings


class ModelError(ValueError):
    """The model is declared wrongly. The message names the argument and the fix."""


class SolverError(RuntimeError):
    """A solver cannot take this model, or cannot go on with it."""


class UndefinedCoefficientError(SolverError):
    """A path went where a coefficient is NaN. The declaration needs mending, so no other solver is tried."""


class BudgetError(SolverError):
    """Not even a solver's coarsest run fits the budget. It says nothing against the model."""


class InvalidLawError(ValueError):
    """Draws or quantiles make no law. If a solver gave them, the user sees a `SolverError` that names it."""


class AccuracyWarning(UserWarning):
    """A result missed its tolerance. The message says what to raise."""


def warn(message: str, category: type[Warning] = AccuracyWarning) -> None:
    """Issues a warning that points at the user's own line, however deep in the library the call is."""
    stacklevel = 2  # the caller of this function
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("sdeprob.", "equinox.")):  # Equinox wraps methods in frames of its own
            break
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)
