"""The parts of the docs that are generated. `make docs` rewrites them; `--quick` skips the slow."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from typer.main import get_command

from lab.checking.rules import RULES
from lab.cli import app
from lab.dialects.routes import DIALECTS
from lab.plumbing import limits
from lab.provider.control_schema import openapi
from lab.script import load
from lab.script.agent import AgentForm
from lab.script.faults import KINDS, Fault
from lab.script.schema import json_schema

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
DOCUMENTS = {
    ROOT / "docs" / "script.schema.json": json_schema,
    ROOT / "docs" / "control.openapi.json": openapi,
}
BLOCK = re.compile(r"(?s)(<!-- (?!end|scoreboard)([\w ]+) -->\n)(.*?)(<!-- end -->)")
SLOW = ("tables crashes", "ablate", "first bug")  # `make test-long` checks these


def table(*rows):
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def kinds(family):
    return {name: kind for name, kind in KINDS.items() if Fault(name).family == family}


def faults():
    def needs(name, kind):
        able = [
            each.name
            for each in DIALECTS.values()
            if (
                name in each.variations.rows
                if kind.added_later
                else name not in each.cannot_express
            )
        ]
        only = [" or ".join(able)] if len(able) < len(DIALECTS) else []
        return ", ".join(only + ["a stream"] * kind.needs_stream + ["a call"] * kind.needs_call)

    rows = (
        (
            f"`{name}`",
            k.does + "; `always` by default" * k.is_persistent,
            ", ".join(f"`{o}`" for o in k.options),
            needs(name, k),
        )
        for name, k in kinds("faults").items()
    )
    return table(("Fault", "The client gets", "Options", "Needs"), *rows)


def variations():
    def senders(name):
        each = ((d.name, d.variations.senders(name), d.variations) for d in DIALECTS.values())
        return ", ".join(
            f"{dialect} ({who})" if known.is_foreign(name, "") else dialect
            for dialect, who, known in each
            if who
        )

    rows = ((f"`{name}`", k.does, senders(name)) for name, k in kinds("variations").items())
    return table(("Variation", "The reply has", "In"), *rows)


def missteps():
    rows = ((f"`{name}`", kind.does) for name, kind in kinds("missteps").items())
    return table(("Misstep", "The model gives"), *rows)


def rules():
    rows = ((f"`{name}`", rule.is_broken_when) for name, rule in RULES.items())
    return table(("Rule", "Broken when"), *rows)


def agent_keys():
    fields = msgspec.json.schema(AgentForm)["$defs"]["AgentForm"]["properties"]

    def described(schema):
        return next(
            e["description"] for e in (schema, *schema.get("anyOf", ())) if "description" in e
        )

    return table(("Key", "Means"), *((f"`{key}`", described(each)) for key, each in fields.items()))


def flags():
    """A flag that several commands share is listed once."""
    found = {}
    for name, command in get_command(app).commands.items():
        for each in (e for e in command.params if e.param_type_name == "option" and not e.hidden):
            is_said = each.default not in (None, False, "", (), 0)
            text = f"{each.help or ''}{f' Default: {each.default}.' * is_said}"
            found.setdefault((each.opts[0], text), []).append(name)
    rows = ((f"`{flag}`", ", ".join(names), text) for (flag, text), names in sorted(found.items()))
    return table(("Flag", "Of", "Means"), *rows)


def commands():
    every = get_command(app).commands.items()
    rows = ((f"`lab {name}`", " ".join(e.help.split("\n\n")[0].split())) for name, e in every)
    return table(("Command", "Does"), *rows)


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
    command = "lab explore refund.yaml --fault lost_reply -- python retrying.py"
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
    makers = {"limits": stated_limits, "first bug": first_bug, "agent keys": agent_keys}
    makers |= {
        e.__name__: e for e in (faults, variations, missteps, rules, scripts, flags, commands)
    }
    return makers[name]() if name in makers else printed(name)


def rewritten(found):
    is_left = "--quick" in sys.argv and found[2] in SLOW
    return found[0] if is_left else found[1] + block(found[2]) + found[4]


if __name__ == "__main__":
    for path, make in DOCUMENTS.items():
        path.write_text(json.dumps(make(), indent=2) + "\n")
    for page in PAGES:
        page.write_text(BLOCK.sub(rewritten, page.read_text()))
