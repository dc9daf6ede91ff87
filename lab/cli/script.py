"""`lab script`."""

import sys

from lab.cli import flags


def script(trace: flags.TraceArgument) -> None:
    """Turn a trace into a script, on stdout."""
    from lab.report.as_script import as_script

    sys.stdout.buffer.write(as_script(flags.read_trace(trace)).encode())
