"""What a program that is still running waits for, as far as can be seen from outside."""

import contextlib
import os
import platform
from pathlib import Path
from typing import Literal

Awaited = Literal["input", "clients", ""]
_READS = {"x86_64": ("0", "19"), "aarch64": ("63", "65")}  # Linux's numbers for read and readv


def what_it_waits_for(pid: int) -> Awaited:
    """Its descendants count too. Gives "" if neither is seen, or it may not be looked at."""
    import psutil

    try:
        program = psutil.Process(pid)
        family = [program, *program.children(recursive=True)]
    except psutil.Error:
        return ""
    if any(_reads_stdin_of(pid, each.pid) for each in family):
        return "input"
    for each in family:
        with contextlib.suppress(psutil.Error, OSError):
            if any(link.status == psutil.CONN_LISTEN for link in each.net_connections("tcp")):
                return "clients"
    return ""


def _reads_stdin_of(program: int, reader: int) -> bool:
    """A helper that reads a pipe from its parent, as a stdio MCP server does, needs no user."""
    reads = _READS.get(platform.machine(), ())
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/{reader}/fd/0") == os.readlink(f"/proc/{program}/fd/0"):
            threads = Path(f"/proc/{reader}/task").iterdir()
            calls = ((each / "syscall").read_text().split() for each in threads)
            return any(call[1:2] == ["0x0"] and call[0] in reads for call in calls)
    return False
