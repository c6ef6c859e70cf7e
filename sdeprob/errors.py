"""The exceptions and the warning that users may catch."""


class ModelError(ValueError):
    """The model is declared wrongly. The message names the argument and the fix."""


class SolverError(RuntimeError):
    """A solver cannot take this model, or cannot go on with it."""


class UndefinedCoefficientError(SolverError):
    """A path went where a coefficient is NaN. The declaration needs mending, so no other solver is tried."""


class AccuracyWarning(UserWarning):
    """A result missed its tolerance. The message says what to raise."""
