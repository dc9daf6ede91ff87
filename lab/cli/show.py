"""`lab show`."""

from lab.cli import flags
from lab.cli.flags import log


def show(trace: flags.TraceArgument, html: flags.Html = None) -> None:
    """Read a trace, in the terminal or as a web page."""
    from lab.trace.format import files

    recorded = flags.read_trace(trace)
    if html:
        from lab.report import pages

        files.check_report_target(html)
        files.write(html, pages.trace_page(recorded).encode())
        log(f"wrote {html}")
    else:
        from lab.report import terminal

        terminal.print_trace(recorded)
