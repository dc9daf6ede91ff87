"""`lab script`."""

import sys
from typing import Annotated

from typer import Option

from lab.cli import flags


def script(
    trace: flags.TraceArgument,
    usage: Annotated[bool, Option("--usage", help="Bill the recorded tokens.")] = False,
) -> None:
    """Turn a trace into a script, on stdout. What it cannot keep is said on stderr."""
    from lab.as_script import as_script

    written = as_script(flags.read_trace(trace), usage)
    sys.stdout.buffer.write(written.text.encode())
    for warning in written.warnings:
        flags.report(f"warning: {warning}")
