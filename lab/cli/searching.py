"""What `lab explore` and `lab audit` share: they follow a search, and write its reports."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from lab.cli import flags

if TYPE_CHECKING:
    from lab.checking.events import Report, SearchEvent


def follow(
    events: "Iterator[SearchEvent]",
    write_files: "Callable[[Report], None]",
    show: "Callable[[SearchEvent], None] | None",
) -> "Report":
    from lab.checking.events import CaseVerdict, Notice, RunEnded, SearchOver
    from lab.report import terminal

    with terminal.progress_bar("runs") as progress:
        for event in events:
            if isinstance(event, RunEnded):
                progress(event.done, event.planned)
            elif isinstance(event, Notice):
                flags.report(f"warning: {event.text}")
            elif isinstance(event, CaseVerdict) and event.exit == 3:
                flags.log(f"lab: {event.file}: {event.reason}")
            elif isinstance(event, SearchOver):
                # The files come first, since whatever reads the output may not wait for all of it.
                write_files(report := event.report)
            if show:
                show(event)
    return report
