"""Progress bars with a time estimate, on standard error."""

import operator
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

_DISPLAY_DELAY_SECONDS = 0.5  # so that short calls show no bar


class UpdateProgressBar(Protocol):
    def __call__(self, title: str, completed: float, total: float, detail: str) -> None:
        """Show `completed` of `total` (0 if unknown) between the texts `title` and `detail`."""


class ReportEventProgress(Protocol):
    def __call__(self, event_count: int, materialized_fraction: float | None = None) -> None:
        """Show the number of processed events or, after the last one, the computed fraction of a deferred W."""


@contextmanager
def show_event_progress(title: str, events: Iterable[object], is_visible: bool | None) -> Iterator[ReportEventProgress]:
    """Show a bar whose total is the length hint of `events`. `is_visible` is as for `show_progress_bar`."""
    # An iterator's hint is its remaining length, so it is read once. A file's hint improves as the file is read.
    initial_length = operator.length_hint(events)
    with show_progress_bar(is_visible) as update_bar:

        def report_progress(event_count: int, materialized_fraction: float | None = None) -> None:
            detail = f"{event_count:,} events"
            if materialized_fraction is None:
                total = initial_length if isinstance(events, Iterator) else operator.length_hint(events)
                update_bar(title, event_count, total, detail)
            else:
                update_bar("Working out W", materialized_fraction, 1, detail)

        report_progress(0)
        yield report_progress


@contextmanager
def show_progress_bar(is_visible: bool | None) -> Iterator[UpdateProgressBar]:
    """Show a bar until the block exits. If `is_visible` is None, it appears only in terminals and notebooks."""
    if is_visible is None:
        is_visible = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not is_visible:
        yield lambda title, completed, total, detail: None
        return

    from rich import progress
    from rich.console import Console

    columns: list[str | progress.ProgressColumn] = [
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        "{task.fields[detail]}",
        progress.TimeElapsedColumn(),
        "left",
        progress.TimeRemainingColumn(),
    ]
    display = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4)
    task_id = display.add_task("", total=None, detail="")

    def update_bar(title: str, completed: float, total: float, detail: str) -> None:
        if completed < display.tasks[0].completed:  # the next stage has started
            display.reset(task_id)
        display.update(task_id, description=title, completed=completed, total=total or None, detail=detail)

    start_timer = threading.Timer(_DISPLAY_DELAY_SECONDS, display.start)
    start_timer.start()
    try:
        yield update_bar
    finally:
        start_timer.cancel()
        start_timer.join()
        if display.live.is_started:
            display.stop()
