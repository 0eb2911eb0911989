"""A line that shows how far a long job has come."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

Show = Callable[[str, float], None]  # takes what is being done, and the share that is done


@contextlib.contextmanager
def progress() -> Iterator[Show]:
    """It is on standard error, if that is a terminal. A thread to redraw it would upset timings."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # older releases of rich print a line even for a disabled bar
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task("", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=done, refresh=True)
