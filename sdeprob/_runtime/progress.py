"""Progress bars for long work."""

import sys
from collections.abc import Callable

from tqdm import tqdm

OnProgress = Callable[[float], object]  # it is called with each further share of the work that is done

LONG_SECONDS = 1.5  # work that is expected to take this long gets a progress bar by default
_BAR_TOTAL = 1 + 1e-6  # rounding may make the shares add up to just over 1


def progress_bar(label: str, seconds: float, progress: bool | None) -> tqdm:
    """Returns a bar that runs from 0 to 1, for work that is expected to take so many seconds.

    With `progress=None` it appears only if the work is long, and a person can see it.
    """
    return tqdm(
        total=_BAR_TOTAL,
        desc=label,
        disable=not is_shown(seconds, progress),
        leave=False,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )


def is_shown(seconds: float, progress: bool | None) -> bool:
    """Returns whether work of so many seconds gets a bar. The user's choice of `progress`, if any, decides."""
    if progress is not None:
        return progress
    return seconds >= LONG_SECONDS and _is_interactive()


def _is_interactive() -> bool:
    """Returns whether stderr is a terminal or a notebook, and not a log that would keep every redraw."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or bool(sys.stderr and sys.stderr.isatty())


def scaled(report: OnProgress, weight: float) -> OnProgress:
    """Returns the callback for a part that makes up the share `weight` of the work that `report` follows."""
    return lambda share: report(weight * share)


def no_progress(share: float) -> None:
    """Serves as the `OnProgress` of work that shows none."""
