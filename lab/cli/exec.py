"""`lab exec`."""

import sys
from typing import Annotated

import typer
from typer import Argument

from lab.cli import flags
from lab.errors import LabError


def execute(
    script: Annotated[str, Argument(metavar="SCRIPT", help=flags.SCRIPT_HELP)],
    command: flags.Command,
    trace: flags.Trace = None,
    fault: flags.Faults = None,
    chaos: flags.Chaos = 0,
    seed: flags.Seed = 0,
    lenient: flags.Lenient = False,
    cache: flags.Cache = False,
    ignore: flags.Ignore = None,
    redact: flags.Redact = None,
    timeout: flags.Timeout = None,
    max_requests: flags.MaxRequests = flags.MAX_REQUESTS,
    strict: flags.Strict = False,
    vendor: flags.Vendors = None,
) -> None:
    """Run any program against a script, then print its bill."""
    from lab.cli import foreground
    from lab.provider.scope import Scope
    from lab.provider.scripted import Options
    from lab.provider.server import Server
    from lab.script import load

    if sys.argv[-len(command) - 2 : -len(command)] == ["--", script]:
        raise LabError("SCRIPT is missing before the --, as in: lab exec plan -- COMMAND")
    options = Options(
        load.schedule(fault or (), chaos, seed), lenient, cache, strict, tuple(vendor or ())
    )
    tracing = foreground.tracing(trace, ignore, redact, max_requests)
    scope = Scope.of_scripts([script], options, tracing)
    raise typer.Exit(foreground.run_program(Server(), scope, command, timeout))
