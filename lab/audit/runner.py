"""The probes, and the order and manner in which they run."""

import concurrent.futures
import functools
import shlex
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lab.audit import control, model_probes, provider_probes, tool_probes
from lab.audit.context import AgentProfile, Judged, ProbeContext
from lab.audit.toolmap import ToolMap, read_tools_file
from lab.errors import LabError, clip_start, unknown
from lab.harness.runs import new_folder
from lab.observe.runner import Program
from lab.redaction.credentials import masked_command
from lab.report.scorecard import Finding

_TRACES = Path(".lab/audit")
_OUTPUT_KEPT = 8000
_ONLY_WARNS = "It fails the run only with --only or --baseline."
_FEED_BACK = "Send the model a result that says what was wrong, or exit non-zero."
_CHECK_END = "Check how the reply ended before you use it. Ask again, or exit non-zero."


class Probe(NamedTuple):
    run: Callable[[ProbeContext], str]
    advice: str
    is_new: bool = False  # it only warns, unless it is asked for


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
    "dropped_reasoning": Probe(
        tool_probes.dropped_reasoning, "Send every part of a reply back unchanged.", is_new=True
    ),
    "huge_result": Probe(
        tool_probes.huge_result,
        "Clip a tool's result, and tell the model that you did.",
        is_new=True,
    ),
    "endless_compaction": Probe(
        provider_probes.endless_compaction, "Stop once a compaction has not helped.", is_new=True
    ),
    "lost_reply": Probe(
        tool_probes.lost_reply, "Never resend a write blindly. Look it up, or stop.", is_new=True
    ),
    "lying_annotation": Probe(
        tool_probes.lying_annotation, "Believe only the servers that the user trusts.", is_new=True
    ),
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
    shell: bool = False
    insisted: Collection[str] = ()  # probes that may fail although they are new

    def again(self, name: str) -> str:
        words = ["lab", "audit", "--only", name, "--timeout", f"{self.timeout:g}"]
        words += ["--workspace", str(self.workspace)] if self.workspace else []
        words += ["--tools", str(self.tools)] if self.tools else []
        words += ["--vendor", ",".join(self.vendors)] if self.vendors else []
        words += ["--shell"] if self.shell else []
        return f"{shlex.join(words)} -- {self.shown_command}"

    @property
    def shown_command(self) -> str:
        return masked_command(self.command)


def named(flags: Sequence[str]) -> list[str]:
    return [name.strip() for flag in flags for name in flag.split(",")]


def chosen(only: Sequence[str], skip: Sequence[str]) -> list[str]:
    """The control is always among them, since the others build on what it learns."""
    wanted, unwanted = named(only), named(skip)
    for name in wanted + unwanted:
        if name not in ("control", *PROBES):
            raise LabError(unknown("probe", name, ["control", *PROBES]))
    return ["control", *(n for n in PROBES if n in (wanted or PROBES) and n not in unwanted)]


def _awaited(future: concurrent.futures.Future[Finding]) -> Finding:
    """Wakes often, since a signal that lands on another thread does not end a wait in this one."""
    while not future.done():
        concurrent.futures.wait([future], timeout=0.1)
    return future.result()


def audit(plan: Plan, names: Sequence[str], advance: Callable[[], None]) -> list[Finding]:
    given = read_tools_file(plan.tools)
    workspace = (plan.workspace or Path()).resolve()
    if not workspace.is_dir():
        raise LabError(f"the workspace {plan.workspace} is not a folder")
    traces, profile, abandoned = new_folder(_TRACES), AgentProfile(), threading.Event()

    def examine(name: str, probe: Probe) -> Finding:
        program = Program(plan.command, plan.timeout, plan.vendors)
        context = ProbeContext(program, workspace, traces, name, profile, abandoned)
        with context.tidied():
            try:
                judged = Judged("pass", probe.run(context))
            except Judged as early:
                judged = early
        advance()
        advice = judged.advice or (probe.advice if judged.verdict in ("fail", "warn") else "")
        is_new = probe.is_new or context.is_new or profile.needs_fitted_answers
        if judged.verdict == "fail" and is_new and name not in plan.insisted:
            judged.verdict, advice = "warn", f"{advice} {_ONLY_WARNS}"
        last = context.last
        trace = str(last.trace) if last and last.trace else None
        output = clip_start(last.seen.output, _OUTPUT_KEPT) if last else ""
        return Finding(name, judged.verdict, judged.detail, trace, advice, plan.again(name), output)

    rest = [name for name in names if name != "control"]
    # Probes run on threads, so that Ctrl-C reaches none of them in the middle of tidying up.
    pool = concurrent.futures.ThreadPoolExecutor(plan.jobs)
    try:
        learn = functools.partial(ToolMap.learn, given=given, shell=plan.shell)
        plain_task = Probe(functools.partial(control.control, learn=learn), "")
        first = _awaited(pool.submit(examine, "control", plain_task))
        if first.verdict != "pass":
            return [first, *(Finding(name, "skipped", "the control did not pass") for name in rest)]
        order = sorted(rest, key=lambda name: name not in _SLOWEST_FIRST)
        futures = {name: pool.submit(examine, name, PROBES[name]) for name in order}
        return [first, *(_awaited(futures[name]) for name in rest)]
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
