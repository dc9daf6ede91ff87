"""Audits the example agents and rewrites the table in docs/audit.md. `make scoreboard` runs it."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
AGENTS = {
    "openai_agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
    "langchain": "langchain",
    "smolagents": "smolagents",
    "anthropic": "anthropic",
}


def command(name):
    python = ROOT / ".venv-frameworks" / "bin" / "python"
    return [str(python), str(ROOT / "fixtures" / "agents" / f"with_{name}.py")]


def headings():
    pins = (ROOT / "fixtures" / "agents" / "frameworks.txt").read_text()
    versions = dict(re.findall(r"([\w-]+)(?:\[.*\])?==(\S+)", pins))
    return [f"{package.removesuffix('-slim')} {versions[package]}" for package in AGENTS.values()]


def verdicts(name, flags):
    with tempfile.TemporaryDirectory() as folder:
        audit = [sys.executable, "-m", "lab", "audit", "--json", "--", *command(name), *flags]
        probes = json.loads(subprocess.run(audit, cwd=folder, stdout=subprocess.PIPE).stdout)[
            "probes"
        ]
    for each in probes:
        print(name, *flags, each["name"], each["verdict"], each["detail"], file=sys.stderr)
    return {each["name"]: each["verdict"].replace("fail", "**fail**") for each in probes}


if __name__ == "__main__":
    columns = [(verdicts(name, []), verdicts(name, ["--stream"])) for name in AGENTS]
    rows = [["Probe", *headings()], ["---"] * (1 + len(AGENTS))]
    for probe in columns[0][0]:
        cells = (" / ".join(dict.fromkeys(each[probe] for each in column)) for column in columns)
        rows.append([f"`{probe}`", *cells])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = ROOT / "docs" / "audit.md"
    page.write_text(
        re.sub(r"(?s)(<!-- scoreboard -->\n).*?(<!-- end)", rf"\1{table}\2", page.read_text())
    )
