"""What `lab explore` and `lab audit` share: they follow a search, and write its reports."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lab.cli import flags
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.checking.events import Report, SearchEvent


def or_no_result(
    events: "Iterator[SearchEvent]", command: str, junit: Path | None, html: Path | None
) -> "Iterator[SearchEvent]":
    """If the search breaks off, its reports say so. An earlier run's would be taken for its own."""
    from lab.report import junit as xml
    from lab.report import pages
    from lab.trace.format import files
    from lab.trace.format.redact import Redactor

    try:
        yield from events
    except (Exception, KeyboardInterrupt) as error:
        reason = Redactor().text(str(error)) or "it was interrupted"
        with contextlib.suppress(LabError):  # the first error is the one to tell
            if junit:
                files.write(junit, xml.document(command, [xml.TestCase(command, "fail", reason)]))
            if html:
                page = pages.render("unfinished.html", command=command, reason=reason)
                files.write(html, page.encode())
        raise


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
