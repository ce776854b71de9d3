"""Log messages and progress bars. They go to stderr, so that stdout holds only results."""

from collections.abc import Iterable, Iterator

import rich.progress
from rich.console import Console

# File and class names can contain brackets and colons, which must not parse as markup or emoji.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def log_info(message: str) -> None:
    """Prints a log message to stderr.

    Args:
        message: The text to print verbatim.
    """
    console.print(message)


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Shows a progress bar during iteration, if stderr is a terminal.

    Args:
        items: The iterable to wrap.
        description: The label of the progress bar.
        total: The number of items.

    Yields:
        The elements of `items`.
    """
    yield from rich.progress.track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
    )
