"""The tools of `lab run`."""

import asyncio
import os
import shutil
from pathlib import Path

from lab.harness import workspace
from lab.harness.tools.declaration import ToolContext, ToolError, tool
from lab.plumbing import bundle, limits
from lab.trace.format import files

_SEGMENTS = 20
_SECONDS_A_SEGMENT = 0.1
_MOST_LISTED = 1000
_INSTALLED = {"node_modules", "site-packages", "vendor", "venv", "target", "build", "dist"}


def copy_files(folder: Path) -> Path:
    shutil.copytree(bundle.FIXTURES / "demo", folder, copy_function=shutil.copyfile)
    return folder


def _existing(path: Path, context: ToolContext) -> Path:
    if not path.is_file():
        name = path.relative_to(context.workspace)
        raise ToolError(f"no such file: {name}. Call list_files to see what exists.")
    return path


@tool(effect="read")
def list_files(context: ToolContext) -> str:
    """List the files in the workspace."""
    names = workspace.files(context.workspace, hidden=False)
    listed = sorted(sorted(names, key=_remoteness)[:_MOST_LISTED])
    more = [f"and {len(names) - _MOST_LISTED} more"] if len(names) > _MOST_LISTED else []
    return "\n".join(listed + more) or "The workspace is empty."


def _remoteness(name: str) -> tuple[bool, int]:
    """Where not all can be listed, a project's own files come first, from the top down."""
    folders = name.split("/")[:-1]
    return not _INSTALLED.isdisjoint(folders), len(folders)


@tool(effect="read")
def read_file(path: Path, context: ToolContext) -> str:
    """Read a text file."""
    if _existing(path, context).stat().st_size > limits.MIB:
        raise ToolError(f"{path.name} is over 1 MiB, which is too large to read.")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _was_deleted(path: Path, context: ToolContext) -> str | None:
    return None if os.path.lexists(path) else f"Deleted {path.relative_to(context.workspace)}."


@tool(approval=True, lookup=_was_deleted)
def delete_file(path: Path, context: ToolContext) -> str | None:
    """Delete a file. The user must approve."""
    _existing(path, context).unlink()
    return _was_deleted(path, context)


@tool(effect="read")
async def scan_archive(context: ToolContext) -> str:
    """Scan the log archive. Slow."""
    for segment in range(1, _SEGMENTS + 1):
        await asyncio.sleep(_SECONDS_A_SEGMENT)
        context.progress(f"segment {segment} of {_SEGMENTS}")
    return f"Scanned {_SEGMENTS} segments."


@tool(effect="idempotent_write")
def write_file(path: Path, content: str, context: ToolContext) -> str:
    """Write a text file, replacing it if it exists."""
    name = path.relative_to(context.workspace)
    if path.exists() and not os.access(path, os.W_OK):
        raise ToolError(f"{name} is read-only.")
    try:
        files.write(path, content.encode(), durable=path.is_file())
    except files.WriteError as error:
        raise ToolError(str(error).replace(str(path), str(name))) from None
    return f"Wrote {name}."


DEMO_TOOLS = (list_files, read_file, delete_file, scan_archive)
BUILT_IN = {each.spec.name: each for each in (*DEMO_TOOLS, write_file)}
