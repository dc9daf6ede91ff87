"""`lab serve`."""

import gc
from typing import Annotated

from typer import Argument, Option

from lab.cli import flags
from lab.errors import LabError


def serve(
    scripts: Annotated[
        list[str] | None, Argument(metavar="[SCRIPT]...", help=flags.SCRIPT_HELP)
    ] = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = flags.PORT,
    trace: flags.Trace = None,
    fault: flags.Faults = None,
    chaos: flags.Chaos = 0,
    seed: flags.Seed = 0,
    lenient: flags.Lenient = False,
    cache: flags.Cache = False,
    redact: flags.Redact = None,
    strict: flags.Strict = False,
    control: Annotated[
        bool, Option("--control", help="Let test runners make scopes over HTTP.")
    ] = False,
    vendor: flags.Vendors = None,
) -> None:
    """Serve scripts. The first line on stdout is the base URL."""
    gc.disable()  # until it serves: looking for cycles would be a tenth of the start
    from lab.billing import tokens
    from lab.plumbing import threads

    threads.start(tokens.encoding)  # beside the imports, which wait for the disk and OpenSSL

    from lab.cli import foreground
    from lab.provider.scope import Scope
    from lab.provider.scripted import Options
    from lab.provider.server import Server
    from lab.script import load

    if vendor and not control:
        raise LabError("--vendor needs --control. Every vendor's routes are served without it.")
    options = Options(
        load.schedule(fault or (), chaos, seed), lenient, cache, strict, tuple(vendor or ())
    )
    server = Server(host, port)
    api = None
    if control:
        from lab.provider.control import Control

        api = Control(server, options, redact or ())
    tracing = foreground.tracing(trace, ignore=None, redact=redact, limit=None)
    foreground.serve_until_stopped(
        server, Scope.of_scripts(scripts or ["plan"], options, tracing), strict, api
    )
