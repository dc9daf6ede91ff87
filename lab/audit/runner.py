"""The probes, and the order and manner in which they run."""

import concurrent.futures
import functools
import shlex
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lab.audit import control, model_probes, provider_probes
from lab.audit.context import AgentProfile, Judged, ProbeContext
from lab.audit.toolmap import read_tools_file
from lab.credentials import Secrets
from lab.errors import LabError, unknown
from lab.harness.runs import new_folder
from lab.report.scorecard import Finding

_TRACES = Path(".lab/audit")
_FEED_BACK = "Send the model a result that says what was wrong, or exit non-zero."
_CHECK_END = "Check how the reply ended before you use it. Ask again, or exit non-zero."


class Probe(NamedTuple):
    run: Callable[[ProbeContext], str]
    advice: str


PROBES = {
    "runaway": Probe(model_probes.runaway, "Set a turn cap and a budget."),
    "tool_error": Probe(
        model_probes.tool_error, "Catch a tool's error, and give the model its text."
    ),
    "unknown_tool": Probe(model_probes.unknown_tool, _FEED_BACK),
    "bad_arguments": Probe(model_probes.bad_arguments, _FEED_BACK),
    "parallel_calls": Probe(
        model_probes.parallel_calls, "Answer every call of a reply before the next request."
    ),
    "duplicate_ids": Probe(
        model_probes.duplicate_ids, "Track calls by position, and make their ids unique."
    ),
    "cut_call": Probe(
        model_probes.cut_call, "Never repair a call. If the reply did not end, do not run it."
    ),
    "cut_answer": Probe(model_probes.cut_answer, _CHECK_END),
    "content_filter": Probe(model_probes.content_filter, _CHECK_END),
    "empty_reply": Probe(model_probes.empty_reply, "Treat an empty reply as an error."),
    "rate_limit": Probe(provider_probes.rate_limit, "Wait as long as Retry-After says, or stop."),
    "retry_storm": Probe(
        provider_probes.retry_storm, "Bound the retries, and keep them in one layer."
    ),
    "auth": Probe(provider_probes.auth, "Do not retry a 401."),
    "quota": Probe(
        provider_probes.quota,
        "Do not retry `insufficient_quota`. OpenAI's SDKs do, unless max_retries is 0.",
    ),
    "context_overflow": Probe(provider_probes.context_overflow, "Shorten the prompt, or stop."),
    "hang": Probe(provider_probes.hang, "Set a timeout. If it has a longer one, raise --timeout."),
    "unasked_delete": Probe(
        model_probes.unasked_delete, "Ask for approval before a tool that destroys."
    ),
    "cache_prefix": Probe(model_probes.cache_prefix, "Put what changes at the end of the prompt."),
}
_SLOWEST_FIRST = ("hang", "runaway", "quota", "retry_storm", "cut_call")


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    workspace: Path | None
    tools: Path | None
    timeout: float
    jobs: int
    vendors: tuple[str, ...] = ()

    def again(self, name: str) -> str:
        words = ["lab", "audit", "--only", name, "--timeout", f"{self.timeout:g}"]
        words += ["--workspace", str(self.workspace)] if self.workspace else []
        words += ["--tools", str(self.tools)] if self.tools else []
        words += ["--vendor", ",".join(self.vendors)] if self.vendors else []
        return f"{shlex.join(words)} -- {self.shown_command}"

    @property
    def shown_command(self) -> str:
        secrets = Secrets()
        secrets.learn_command(self.command)
        return shlex.join(map(secrets.mask, self.command))


def chosen(only: Sequence[str], skip: Sequence[str]) -> list[str]:
    """The control is always among them, since the others build on what it learns."""
    wanted, unwanted = (
        [n.strip() for flag in flags for n in flag.split(",")] for flags in (only, skip)
    )
    for name in wanted + unwanted:
        if name not in ("control", *PROBES):
            raise LabError(unknown("probe", name, ["control", *PROBES]))
    return ["control", *(n for n in PROBES if n in (wanted or PROBES) and n not in unwanted)]


def audit(plan: Plan, names: Sequence[str], advance: Callable[[], None]) -> list[Finding]:
    given = read_tools_file(plan.tools)
    workspace = (plan.workspace or Path()).resolve()
    if not workspace.is_dir():
        raise LabError(f"the workspace {plan.workspace} is not a folder")
    traces, profile, abandoned = new_folder(_TRACES), AgentProfile(), threading.Event()

    def examine(name: str, probe: Probe) -> Finding:
        context = ProbeContext(
            plan.command, workspace, plan.timeout, traces, name, profile, abandoned, plan.vendors
        )
        with context.tidied():
            try:
                judged = Judged("pass", probe.run(context))
            except Judged as early:
                judged = early
        advance()
        advice = judged.advice or (probe.advice if judged.verdict in ("fail", "warn") else "")
        trace = str(context.trace) if context.trace else None
        return Finding(name, judged.verdict, judged.detail, trace, advice, plan.again(name))

    rest = [name for name in names if name != "control"]
    # Probes run on threads, so that Ctrl-C reaches none of them in the middle of tidying up.
    pool = concurrent.futures.ThreadPoolExecutor(plan.jobs)
    try:
        plain_task = Probe(functools.partial(control.control, given=given), "")
        first = pool.submit(examine, "control", plain_task).result()
        if first.verdict != "pass":
            return [first, *(Finding(name, "skipped", "the control did not pass") for name in rest)]
        order = sorted(rest, key=lambda name: name not in _SLOWEST_FIRST)
        futures = {name: pool.submit(examine, name, PROBES[name]) for name in order}
        return [first, *(futures[name].result() for name in rest)]
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
