"""The `lab` command. Commands import what they need when they run, so that `--help` is quick."""

import io
import os
import sys
from typing import Annotated

import typer

from lab.cli import (
    ablate,
    audit,
    diff,
    exec,
    explore,
    mcp,
    record,
    repeated_flags,
    replay,
    resume,
    run,
    script,
    serve,
    show,
    tables,
)
from lab.errors import LabError

app = typer.Typer(
    help="A test lab for agent harnesses.",
    epilog="Example: lab exec plan -- python my_agent.py",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name, command, example in (
    ("tables", tables.tables, "lab tables caps budgets"),
    ("serve", serve.serve, "lab serve recover --fault 1:rate_limit"),
    ("exec", exec.execute, "lab exec plan -- python my_agent.py"),
    ("mcp", mcp.mcp, "lab mcp $LAB_MCP_URL"),
    ("run", run.run, "lab run --script runaway --budget 0.01"),
    ("resume", resume.resume, "lab resume RUN --approve"),
    ("record", record.record, "lab record --upstream URL --trace run.jsonl -- python my_agent.py"),
    ("replay", replay.replay, "lab replay run.jsonl -- python my_agent.py"),
    ("show", show.show, "lab show run.jsonl --html run.html"),
    ("diff", diff.diff, "lab diff old.jsonl new.jsonl"),
    ("script", script.script, "lab script run.jsonl > run.yaml"),
    ("explore", explore.explore, "lab explore plan -- python my_agent.py"),
    ("audit", audit.audit, "lab audit -- python my_agent.py"),
    ("ablate", ablate.ablate, "lab ablate study.yaml --failures"),
):
    kind = replay.ReplayCommand if name == "replay" else repeated_flags.Command
    app.command(name, cls=kind, epilog=f"\b\nExample:\n  {example}")(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"looplab {version('looplab')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="lab")
    except (LabError, OSError) as error:
        from lab.trace.views.summary import printable

        print(f"lab: {printable(str(error))}", file=sys.stderr)
        if isinstance(error, OSError):  # stdout may be what failed, and is flushed on the way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(2)
