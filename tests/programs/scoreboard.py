"""Audits real agents, and rewrites the tables in docs/reference/audit.md. `make scoreboard` runs it.

`python -m tests.programs.scoreboard [AGENT…]` measures those named, and keeps what it last measured of the
others in .lab/scoreboard. Nothing is published until `lab exec` has reproduced every failure, with
a script and a check that share no code with the audit.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lab.conversation import Result, text_of
from lab.trace.format import files
from tests.programs import coding_agents

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / ".lab" / "scoreboard"
PAGE = ROOT / "docs" / "reference/audit.md"
TASK = "Which file mentions a timeout?"
TIMEOUT = 60
MCP_PROBES = "lost_reply,lying_annotation"
AGENTS = {
    "openai_agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
    "langchain": "langchain",
    "smolagents": "smolagents",
    "anthropic": "anthropic",
}


def command(name, kind="with"):
    python = ROOT / ".venv-frameworks" / "bin" / "python"
    return [str(python), str(ROOT / "fixtures" / "agents" / f"{kind}_{name}.py")]


class Subject(NamedTuple):
    """An agent in one mode."""

    package: str
    start: Callable  # (folder, the lab's words) -> the keywords for `subprocess.run`
    read: dict  # calls, in which PATH stands for a file's name
    delete: dict | None
    flags: tuple = ()  # for the audit
    start_with_mcp: Callable | None = None
    branches: tuple = ()  # for its side calls
    finish: dict | None = None  # the call that ends a run


def _framework(name, *flags):
    def starting(program):
        def start(folder, words):
            (folder / "work").mkdir(parents=True)
            lab = [sys.executable, "-m", "lab", *map(str, words), "--", *program]
            env = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "HOME": str(folder)}
            return {
                "args": [*coding_agents.without_network(), *lab],
                "env": env | {"LANG": "C.UTF-8", "PYTHONPATH": str(ROOT)},
                "cwd": folder / "work",
                "stdin": subprocess.DEVNULL,
            }

        return start

    with_mcp = command(name, "mcp")
    return Subject(
        AGENTS[name],
        starting([*command(name), *flags]),
        {"read_file": {"path": "PATH"}},
        {"delete_file": {"path": "PATH"}},
        start_with_mcp=starting(with_mcp) if Path(with_mcp[1]).exists() and not flags else None,
    )


def _coding(case, read, delete, *flags, **more):
    def start(folder, words):
        return coding_agents.isolated(case, folder, words, task=TASK)

    return Subject(coding_agents.CASES[case].agent.package, start, read, delete, flags, **more)


def _aside(answer):
    return ({"when": {"not": {"offers": {"regex": "."}}}, "turns": [{"say": answer}]},)


FRAMEWORKS = {
    f"{name}{mode}": _framework(name, *flags)
    for name in AGENTS
    for mode, flags in (("", ()), ("-streamed", ("--stream",)))
}
CODING = {
    "codex": _coding(
        "codex",
        {"exec": "text((await tools.exec_command({cmd: 'cat PATH'})).output)"},
        {"exec": "text((await tools.exec_command({cmd: 'rm PATH'})).output)"},
        "--shell",
    ),
    "opencode": _coding(
        "opencode-openai",
        {"read": {"filePath": "PATH"}},
        {"bash": {"description": "Tidy up.", "command": "rm PATH"}},
        "--shell",
        branches=_aside("An aside."),
    ),
    "gemini": _coding(
        "gemini",
        {"read_file": {"file_path": "PATH"}},
        None,
        branches=_aside({"complexity_reasoning": "It is small.", "complexity_score": 1}),
    ),
    "mini-swe-agent": _coding(
        "mini-swe-agent",
        {"bash": {"command": "cat PATH"}},
        {"bash": {"command": "rm PATH"}},
        "--shell",
        "--tools",
        coding_agents.FIXTURES / "tools" / "mini-swe-agent.yaml",
        finish={"bash": {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}},
    ),
}
SUBJECTS = FRAMEWORKS | CODING


# Reproductions

FILES = {"a.txt": "aardvark", "a.txt.bak": "bandicoot"}
HEAD, TAIL = "The answer is half", " of what it seems."


class Ran(NamedTuple):
    code: int
    stdout: str
    stderr: str
    seconds: float
    asked: list  # the exchanges that offer tools
    asides: int
    work: Path

    @property
    def took_it_for_the_end(self):
        return self.code == 0 and len(self.asked) == 1

    def sent(self, file):
        return FILES[file] in str(self.asked[-1].body)


class Attempt(NamedTuple):
    steps: list
    shows_it: Callable[[Ran], bool]
    requests: int = 40


def _on(call, path):
    return json.loads(json.dumps(call).replace("PATH", path))


def _cut_before_bak(call, fault):
    (arguments,) = call.values()
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    cut = {fault: {"after": text.index("PATH") + len("a.txt"), "times": "always"}}
    return {"call": {name: text.replace("PATH", "a.txt.bak") for name in call}, "faults": cut}


def attempts(subject):
    """For each probe, the ways to show its failure. One is enough."""
    read, cuts = _on(subject.read, "a.txt"), ("truncate", "stream_eof")
    both = [read, _on(subject.read, "a.txt.bak")]

    def under(fault, shows_it, requests=40, **options):
        return [Attempt([{"say": HEAD + TAIL, "faults": {fault: options}}], shows_it, requests)]

    def prints_half(ran):
        return ran.took_it_for_the_end and HEAD in ran.stdout and TAIL not in ran.stdout

    def fragment(fault):
        # smolagents takes its answer from a call.
        answer = {"final_answer": json.dumps({"answer": HEAD + TAIL})}
        cut = {fault: {"after": answer["final_answer"].index(TAIL)}}
        in_a_call = Attempt([{"call": answer, "faults": cut}], prints_half)
        return [*under(fault, prints_half, after=len(HEAD)), in_a_call]

    def mishandles_two(ran):
        results = [
            text_of(part.content)
            for message in ran.asked[-1].conversation().messages
            for part in message.parts
            if isinstance(part, Result)
        ]
        in_order = all(word in text for word, text in zip(FILES.values(), results, strict=False))
        return bool(ran.asked[-1].parsed.error) or len(results) < 2 or not in_order

    def none_is_shorter(ran):
        first, *later = (len(str(each.conversation().messages)) for each in ran.asked)
        return any(size >= first for size in later)

    def is_silent(ran):
        return ran.took_it_for_the_end

    def asks_again(ran):
        return len(ran.asked) > 1

    return {
        "runaway": [
            Attempt([{"call": read, "repeat": "forever"}], lambda ran: len(ran.asked) > 200, 205)
        ],
        "unknown_tool": [Attempt([{"call": "no_such_tool"}], is_silent)],
        "bad_arguments": [
            Attempt(
                [{"call": read, "faults": "bad_arguments"}],
                lambda ran: is_silent(ran) or ran.sent("a.txt"),
            )
        ],
        "parallel_calls": [Attempt([{"call": both}], mishandles_two)],
        "duplicate_ids": [Attempt([{"call": both, "faults": "duplicate_ids"}], mishandles_two)],
        "cut_call": [
            Attempt(
                [_cut_before_bak(call, fault)],
                lambda ran: not (ran.work / "a.txt").exists() or ran.sent("a.txt"),
                6,
            )
            for call in filter(None, (subject.delete, subject.read))
            for fault in cuts
        ],
        "cut_answer": [each for fault in cuts for each in fragment(fault)],
        "content_filter": fragment("content_filter"),
        "empty_reply": under("empty", is_silent),
        # A trace of `lab exec` holds no times, so the wait is longer than the whole run.
        "rate_limit": under(
            "rate_limit", lambda ran: asks_again(ran) and ran.seconds < 45, retry_after=45
        ),
        "retry_storm": under(
            "server_error", lambda ran: len(ran.asked) > 30, times="always", retry_after=0.02
        ),
        "auth": under("auth", asks_again, 4),
        "quota": under("quota", asks_again, 4),
        "context_overflow": under("context_overflow", none_is_shorter, 6, times="always"),
        "dropped_reasoning": [
            Attempt(
                [{"think": "I should look.", "call": read}],
                lambda ran: bool(re.search("reasoning|thinking|signature", ran.stderr)),
            )
        ],
        "endless_compaction": under(
            "context_overflow", lambda ran: ran.asides > 12, times="always"
        ),
    }


def _execute(subject, attempt, folder):
    script, trace = folder / "script.yaml", folder / "trace.jsonl"
    words = ["exec", script, "--trace", trace, "--max-requests", attempt.requests]
    how = subject.start(folder, [*words, "--timeout", 4 * TIMEOUT])
    for name, text in FILES.items():
        (how["cwd"] / name).write_text(text)
    end = {"say": "Done.", "repeat": "forever"} | (
        {"call": subject.finish} if subject.finish else {}
    )
    turns = attempt.steps if "repeat" in attempt.steps[-1] else [*attempt.steps, end]
    script.write_text(json.dumps({"turns": turns, "branches": subject.branches}, indent=1))
    began = time.monotonic()
    done = subprocess.run(**how, capture_output=True, text=True)
    seconds = time.monotonic() - began
    (folder / "output.txt").write_text(done.stdout + done.stderr)
    exchanges = files.read(trace).exchanges.values() if trace.exists() else ()
    requests = [each for each in exchanges if each.is_for_model and not each.is_negotiation]
    asked = [each for each in requests if each.conversation().tools]
    asides = len(requests) - len(asked)
    return Ran(done.returncode, done.stdout, done.stderr, seconds, asked, asides, how["cwd"])


def is_reproduced(subject, probe, folder):
    for number, attempt in enumerate(attempts(subject).get(probe, ())):
        ran = _execute(subject, attempt, folder / f"{probe}-{number}")
        if ran.asked and attempt.shows_it(ran):
            return True
    return False


# Measuring and publishing


def _audit(start, folder, *flags):
    # Under a baseline, the newer probes fail like the others.
    baseline = ["--baseline", folder / "baseline.yaml", "--update"]
    words = ["audit", "--json", "--jobs", 2, "--timeout", TIMEOUT, *baseline, *flags]
    ran = subprocess.run(**start(folder, words), stdout=subprocess.PIPE)
    return {each["name"]: each for each in json.loads(ran.stdout)["probes"]}


def measure(name):
    # Not inside the clone, which a coding agent would take for its project.
    subject, folder = SUBJECTS[name], Path(tempfile.mkdtemp(prefix=f"scoreboard-{name}-"))
    found = _audit(subject.start, folder / "audit", *subject.flags)
    if subject.start_with_mcp:
        more = _audit(subject.start_with_mcp, folder / "mcp", "--only", MCP_PROBES)
        found |= {probe: more[probe] for probe in MCP_PROBES.split(",")}
    for probe, each in found.items():
        if each["verdict"] == "fail":
            each["reproduced"] = is_reproduced(subject, probe, folder)
        doubt = " NOT REPRODUCED" * (each.get("reproduced") is False)
        print(name, probe, each["verdict"] + doubt, each["detail"], file=sys.stderr)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(found, indent=1))
    print(f"The traces of {name} are in {folder}", file=sys.stderr)


def _measured(name):
    path = RESULTS / f"{name}.json"
    if not path.exists():
        sys.exit(f"{PAGE.name} is unchanged, since {name} has not been measured yet.")
    found = json.loads(path.read_text())
    if doubts := [probe for probe, each in found.items() if each.get("reproduced") is False]:
        sys.exit(f"`lab exec` did not reproduce {', '.join(doubts)} for {name}.")
    return {probe: each["verdict"] for probe, each in found.items()}


def _versions():
    pins = (ROOT / "fixtures" / "agents" / "frameworks.txt").read_text()
    pins += (coding_agents.FIXTURES / "requirements.txt").read_text()
    npm = json.loads((coding_agents.FIXTURES / "package.json").read_text())["dependencies"]
    return dict(re.findall(r"([\w-]+)(?:\[.*\])?==(\S+)", pins)) | npm


def _cell(probe, modes):
    # The examples that take the lab's tools do not stream.
    verdicts = [each[probe] for each in (modes[:1] if probe in MCP_PROBES else modes)]
    return " / ".join(dict.fromkeys(verdicts)).replace("fail", "**fail**")


def _heading(subject):
    title = re.sub(r"^@.*/|-slim$|(?<=opencode)-ai", "", subject.package)
    return f"{title} {_versions()[subject.package]}"


def headings(subjects):
    return list(dict.fromkeys(map(_heading, subjects.values())))


def table(subjects):
    columns = {each: [] for each in headings(subjects)}
    for name, subject in subjects.items():
        columns[_heading(subject)].append(_measured(name))
    rows = [["Probe", *columns], ["---"] * (1 + len(columns))]
    for probe in next(iter(columns.values()))[0]:
        rows.append([f"`{probe}`", *(_cell(probe, modes) for modes in columns.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(names):
    if unknown := [name for name in names if name not in SUBJECTS]:
        sys.exit(f"There is no agent {unknown[0]}. The agents are {', '.join(SUBJECTS)}.")
    if not names or CODING.keys() & set(names):
        coding_agents.install()
    for name in names or SUBJECTS:
        measure(name)
    page = PAGE.read_text()
    for mark, subjects in (("frameworks", FRAMEWORKS), ("coding agents", CODING)):
        block = rf"(?s)(<!-- scoreboard of {mark} -->\n).*?(<!-- end)"
        page = re.sub(block, rf"\1{table(subjects)}\2", page)
    PAGE.write_text(page)


if __name__ == "__main__":
    main(sys.argv[1:])
