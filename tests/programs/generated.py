"""The parts of the docs that are generated. `make docs` rewrites them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab.dialects.routes import DIALECTS
from lab.plumbing import limits
from lab.provider.control_schema import openapi
from lab.script import load
from lab.script.faults import KINDS
from lab.script.schema import json_schema

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTS = {
    ROOT / "docs" / "script.schema.json": json_schema,
    ROOT / "docs" / "control.openapi.json": openapi,
}
BLOCK = re.compile(r"(?s)(<!-- (?!end|scoreboard)([\w ]+) -->\n)(.*?)(<!-- end -->)")
SLOW = ("tables crashes", "ablate", "first bug")  # `make test-long` checks these


def table(*rows):
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def faults():
    def needs(name, kind):
        able = [each.name for each in DIALECTS.values() if name not in each.cannot_express]
        only = [" or ".join(able)] if len(able) < len(DIALECTS) else []
        return ", ".join(only + ["a stream"] * kind.needs_stream + ["a call"] * kind.needs_call)

    rows = (
        (
            f"`{name}`",
            k.does + "; `always` by default" * k.is_persistent,
            ", ".join(f"`{o}`" for o in k.options),
            needs(name, k),
        )
        for name, k in KINDS.items()
    )
    return table(("Fault", "The client gets", "Options", "Needs"), *rows)


def scripts():
    rows = ((f"`{name}`", load.built_in(name).description) for name in load.built_in_names())
    return table(("Name", "The model"), *rows)


def stated_limits():
    def size(count):
        return f"{count // limits.MIB} MiB"

    return table(
        ("What", "Limit"),
        ("The body of a request, or of a recorded reply", size(limits.BODY_BYTES)),
        ("A header or URL", size(limits.HEADER_BYTES)),
        ("A user's regex, for each MiB of text", f"{limits.REGEX_SECONDS} s"),
        ("Nesting of JSON or YAML", f"{limits.JSON_DEPTH} levels"),
        ("Values in one JSON text", f"{limits.JSON_VALUES:,}"),
        ("Messages in a request", f"{limits.MESSAGES:,}"),
        (
            "A YAML file, also with its aliases expanded",
            f"{size(limits.DOCUMENT_BYTES)}, {limits.DOCUMENT_VALUES:,} values",
        ),
        ("A line of a trace", size(limits.TRACE_LINE_BYTES)),
        ("Messages in all the requests of a trace", f"{limits.TRACE_ITEMS:,}"),
        (
            "Values in one vector; in all of a request",
            f"{limits.DIMENSIONS:,}; {limits.EMBEDDED_VALUES:,}",
        ),
        ("Requests in one test", f"{limits.SESSION_REQUESTS:,}"),
        (
            "Results of one turn of the harness; the rest is clipped",
            f"{limits.RESULT_CHARACTERS:,} characters",
        ),
        (
            "What `lab explore` copies for a run",
            f"{limits.COPIED_FILES:,} files, {size(limits.COPIED_BYTES)}",
        ),
        ("A tool's report to `LAB_TOOL_URL`", size(limits.TOOL_REPORT_BYTES)),
        ("Output of an audited agent or a check", size(limits.OUTPUT_BYTES)),
        (
            "Open scopes of the control API; the least recently used is forgotten",
            f"{limits.OPEN_SCOPES:,}",
        ),
        ("Scopes named in a URL; likewise", f"{limits.SCOPES:,}"),
        (
            "Stored responses, and the prompt cache; likewise",
            f"about {size(limits.STORE_BYTES)} each",
        ),
        (
            "Each cache of parsed or counted text; it starts afresh",
            f"about {size(limits.MEMO_BYTES)}",
        ),
    )


def printed(command):
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "lab", *command.split()]
        text = subprocess.check_output(
            words, text=True, cwd=folder, env={**os.environ, "COLUMNS": "80"}
        )
    lines = "\n".join(line.rstrip() for line in text.strip().split("\n"))
    return f"```text\n$ lab {command}\n{lines}\n```\n"


def first_bug():
    command = "lab explore refund.yaml -- python retrying.py"
    env = {
        **os.environ,
        "COLUMNS": "100",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT / "fixtures" / "refund", Path(folder, "refund"))
        ran = subprocess.run(command.split(), text=True, cwd=copy, env=env, capture_output=True)
    lines = "\n".join(line.rstrip() for line in ran.stdout.strip().split("\n"))
    return f"```text\n$ cd fixtures/refund\n$ {command}\n{lines}\n```\n"


def block(name):
    makers = {"faults": faults, "scripts": scripts, "limits": stated_limits, "first bug": first_bug}
    return makers[name]() if name in makers else printed(name)


if __name__ == "__main__":
    for path, make in DOCUMENTS.items():
        path.write_text(json.dumps(make(), indent=2) + "\n")
    for page in PAGES:
        page.write_text(
            BLOCK.sub(lambda found: found[1] + block(found[2]) + found[4], page.read_text())
        )
