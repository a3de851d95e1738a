"""Progress bars and spinners on standard error, shown while the logger is enabled for INFO."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from rich import progress
from rich.console import Console

from mammo_tf.log import logger

Item = TypeVar("Item")

# Markup is off because messages quote users' text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


def track_progress(
    items: Iterable[Item], description: str, total: int, *, keep_bar: bool = True
) -> Generator[Item, None, None]:
    """Yield `items` with a progress bar. With `keep_bar`, it remains and shows the elapsed time."""
    bar = progress.Progress(
        progress.TextColumn("{task.description:<24}", markup=False),
        progress.BarColumn(bar_width=28),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=console,
        transient=not keep_bar,
        redirect_stdout=False,
        disable=total < 2 or not (keep_bar or console.is_terminal) or not logger.isEnabledFor(logging.INFO),
    )
    with bar:
        yield from bar.track(items, total=total, description=description)


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner for work of unknown duration. Progress bars may be nested in it."""
    with console.status(description) if logger.isEnabledFor(logging.INFO) else nullcontext():
        yield
