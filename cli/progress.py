"""Progress on stderr: bars on a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from embedstore.progress import OnProgress, Progress

LOG_SECONDS = 10


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    columns = "{task.description}", bars.BarColumn(bar_width=24), "{task.fields[status]}"
    display = bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    stages: dict[str, bars.TaskID] = {}
    next_line = time.monotonic() + LOG_SECONDS

    def show(progress: Progress) -> None:
        nonlocal next_line
        if progress.stage not in stages:
            stages[progress.stage] = display.add_task(progress.stage, status="")
        stage = stages[progress.stage]
        display.update(stage, completed=progress.done, total=progress.total)
        status = _status(progress, next(task for task in display.tasks if task.id == stage))
        display.update(stage, status=status)
        if not console.is_terminal and time.monotonic() >= next_line:
            next_line = time.monotonic() + LOG_SECONDS
            console.out(f"{progress.stage} {status}", highlight=False)
        if progress.done >= progress.total:
            display.remove_task(stages.pop(progress.stage))

    with display:
        yield show


def _status(progress: Progress, task: bars.Task) -> str:
    parts = [f"{progress.done:,}/{progress.total:,}"]
    if task.speed and task.time_remaining is not None:
        parts += [f"{task.speed:,.1f}/s", f"{timedelta(seconds=task.time_remaining)} left"]
    parts += (
        f"{name} {figure:.3f}" if isinstance(figure, float) else f"{figure:,} {name}"
        for name, figure in progress.counts.items()
    )
    return " · ".join(parts)
