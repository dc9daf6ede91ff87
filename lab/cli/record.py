"""`lab record`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lab.cli import flags


def record(
    upstream: Annotated[
        list[str],
        Option(metavar="[DIALECT=]URL", help="Where to send requests. A bare URL is OpenAI's."),
    ],
    trace: Annotated[Path, Option(metavar="FILE", help="Write the trace here.")],
    command: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND...]", help="Else, serve until Ctrl-C.")
    ] = None,
    ignore: flags.Ignore = None,
    redact: flags.Redact = None,
    timeout: flags.Timeout = None,
    max_requests: flags.MaxRequests = flags.MAX_REQUESTS,
    host: flags.Host = "127.0.0.1",
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port; 0 picks a free one.")
    ] = None,
) -> None:
    """Record real traffic through a proxy."""
    from lab.cli import foreground
    from lab.provider.scope import Scope
    from lab.provider.server import Server

    usual_port = 0 if command else flags.PORT
    server = Server(host, usual_port if port is None else port)
    tracing = foreground.tracing(trace, ignore, redact, max_requests if command else None)
    scope = Scope.of_upstream(upstream, tracing)
    if command:
        raise typer.Exit(foreground.run_program(server, scope, command, timeout))
    foreground.serve_until_stopped(server, scope)
