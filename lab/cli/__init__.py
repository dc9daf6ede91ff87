"""The `lab` command. Commands import what they need when they run, so that `--help` is quick."""

import io
import os
import sys

import typer

from lab.cli import inspecting, judging, running, serving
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
    ("tables", judging.tables, "lab tables caps budgets"),
    ("serve", serving.serve, "lab serve recover --fault 1:rate_limit"),
    ("exec", serving.execute, "lab exec plan -- python my_agent.py"),
    ("run", running.run, "lab run --script runaway --budget 0.01"),
    ("resume", running.resume, "lab resume RUN --approve"),
    ("record", serving.record, "lab record --upstream URL --trace run.jsonl -- python my_agent.py"),
    ("replay", serving.replay, "lab replay run.jsonl -- python my_agent.py"),
    ("show", inspecting.show, "lab show run.jsonl --html run.html"),
    ("diff", inspecting.diff, "lab diff old.jsonl new.jsonl"),
    ("script", inspecting.script, "lab script run.jsonl > run.yaml"),
    ("audit", judging.audit, "lab audit -- python my_agent.py"),
    ("ablate", judging.ablate, "lab ablate study.yaml --failures"),
):
    kind = serving.ReplayCommand if name == "replay" else None
    app.command(name, cls=kind, epilog=f"\b\nExample:\n  {example}")(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="lab")
    except (LabError, OSError) as error:
        from lab.trace.story import printable

        print(f"lab: {printable(str(error))}", file=sys.stderr)
        if isinstance(error, OSError):  # stdout may be what failed, and is flushed on the way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(2)
