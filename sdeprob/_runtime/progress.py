"""Progress bars for long work."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_LONG = 1.5  # work that gets a progress bar by default
OnProgress = Callable[[float], Any]  # called with each further share of the work that is done


def progress_bar(label: str, seconds: float, progress: bool | None) -> tqdm:
    """A bar that runs from 0 to 1. With `progress=None` it appears only if the work is long, and is watched."""
    return tqdm(
        total=1 + 1e-6,  # shares may add up to just over 1
        desc=label,
        disable=not _is_shown(seconds, progress),
        leave=False,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )


def _is_shown(seconds: float, progress: bool | None) -> bool:
    return seconds >= _LONG and _is_watched() if progress is None else progress


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook, and not a log that would keep every redraw."""
    return type(sys.stderr).__module__.startswith("ipykernel") or bool(sys.stderr and sys.stderr.isatty())


def scaled(report: OnProgress, weight: float) -> OnProgress:
    """For a part that is this share of the work."""
    return lambda share: report(weight * share)


def no_progress(share: float) -> None:
    """An `OnProgress` for work that shows none."""
