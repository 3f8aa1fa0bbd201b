"""Logging and progress bars. Both write to stderr, so that stdout holds only the result."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger("thirdeye")


def create_progress_bar(label: str, total: int, unit: str = "frame", initial: int = 0, enabled: bool = True) -> tqdm:
    """Return a progress bar that appears after one second, and updates every 20 seconds if stderr is not a terminal.

    Args:
        label: The text before the bar.
        total: The number of items.
        unit: The name of one item.
        initial: The number of items already completed.
        enabled: Whether to display the bar.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not enabled,
        dynamic_ncols=is_terminal,
        delay=1,
        smoothing=0.05,
        mininterval=0.2 if is_terminal else 20,
        maxinterval=60,
        miniters=1,
    )
