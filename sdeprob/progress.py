"""The progress bar for long work."""

from tqdm import tqdm

_LONG = 1.5  # nominal seconds


def progress_bar(label: str, seconds: float, progress: bool | None) -> tqdm:
    """A bar that runs from 0 to 1. With `progress=None` it appears only if the work is long."""
    return tqdm(
        total=1 + 1e-6,  # shares may add up to just over 1
        desc=label,
        disable=seconds < _LONG if progress is None else not progress,
        leave=False,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )
