"""One `lab audit`: plays each probe's scripts, and gives it the verdict of its rules."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from lab.checking.audit import control, harness_probes, model, provider_probes, reply_probes
from lab.checking.audit.probe import AgentProfile, Probe, ProbeRun, ProbeScript, Setup, verdict
from lab.checking.audit.toolmap import ToolMap, read_tools_file
from lab.checking.baseline import Baseline, Known
from lab.checking.events import FindingConfirmed, Notice, Report, RunEnded, SearchEvent, SearchOver
from lab.checking.findings import Finding
from lab.checking.ledger_writer import LedgerWriter
from lab.checking.obedience import ALL
from lab.checking.runners.pool import Pool, awaited
from lab.checking.runners.program import Program, argv
from lab.checking.runners.run import RunPlan
from lab.dialects import vendors
from lab.dialects.wire import Request
from lab.errors import LabError, clip_start, unknown
from lab.harness.runs import new_folder
from lab.redaction.credentials import masked_command
from lab.script import load
from lab.script.respond import ScriptedTurn, respond
from lab.script.schema import Pinned
from lab.trace.format import files

PROBES = reply_probes.PROBES | provider_probes.PROBES | harness_probes.PROBES
_SLOWEST_FIRST = ("hang", "runaway", "quota", "retry_storm", "cut_call")
_PLAIN_TASK = ProbeScript("a plain task", None)
_OUTPUT_KEPT = 8000
_USUAL_CAP = 4096  # output tokens that a reply has used when the limit cuts it off


def chosen(only: Sequence[str], skip: Sequence[str]) -> list[str]:
    """The probes beside the control, which always runs: the others build on what it learns."""
    for name in (*only, *skip):
        if name not in ("control", *PROBES):
            raise LabError(unknown("probe", name, ["control", *PROBES]))
    return [name for name in PROBES if name in (only or PROBES) and name not in skip]


@dataclass
class Audit:
    program: Program
    workspace: Path | None = None  # where its file tools work
    tools: Path | None = None
    shell: bool = False
    insisted: Collection[str] = ()  # probes that may fail although they are new
    may_call: Sequence[str] = ()

    def run(self, names: Sequence[str], jobs: int, baseline: Baseline) -> Iterator[SearchEvent]:
        given = read_tools_file(self.tools)
        if not (self.workspace or Path()).is_dir():
            raise LabError(f"the workspace {self.workspace} is not a folder")
        self._learn = functools.partial(
            ToolMap.learn, given=given, shell=self.shell, may_call=self.may_call
        )
        self._traces, self._agent = new_folder(Path(".lab/audit")), AgentProfile()
        with Pool(self.program, jobs) as self._pool:
            pool = self._pool.threads
            found = [_awaited(pool.submit(self._examine, "control"))]
            order = sorted(names, key=lambda name: name not in _SLOWEST_FIRST)
            if found[0].verdict != "pass":
                found += [Finding("skipped", "the control did not pass", rule=e) for e in names]
                yield SearchOver(Report(found))
                return
            yield from map(Notice, self._agent.tools.mistakes_in(given))
            for name in set(self.may_call) - {ALL, *self._agent.tools.offered}:
                raise LabError(f"--call: {unknown('tool', name, self._agent.tools.offered)}")
            futures = {name: pool.submit(self._examine, name) for name in order}
            for name in names:
                found.append(finding := _awaited(futures[name]))
                finding.is_known = finding.verdict == "fail" and (
                    baseline.updates or bool(baseline.entry_for(finding))
                )
                yield RunEnded(len(found), len(names) + 1)
                yield FindingConfirmed(finding)
        passed = [each.rule for each in found if each.verdict == "pass"]
        failed = {each.rule: Known.of(each) for each in found if each.verdict == "fail"}
        kept = [each for each in baseline.known if each.rule not in (*passed, *failed)]
        baseline.save([*kept, *failed.values()])
        yield SearchOver(Report(found, fixed=[e.name for e in baseline.known if e.rule in passed]))

    def _examine(self, name: str, is_cold: bool = False) -> Finding:
        setup, probe = Setup(self._agent, (self.workspace or Path()).resolve()), PROBES.get(name)
        numbers = itertools.count(1)

        def play(plan: RunPlan, script: ProbeScript = _PLAIN_TASK) -> ProbeRun:
            startup = self._agent.control.ledger.exit.seconds if probe else 0
            timeout = self.program.timeout * script.patience + startup
            watched = [*self.may_call, self._agent.tools.own] if self.may_call else None
            plan = dataclasses.replace(plan, keeps_trace=True, is_cold=is_cold, watched=watched)
            ledger = self._pool.run(plan, timeout)
            trace = self._traces / f"{name}-{next(numbers)}.jsonl".replace("-1.", ".")
            if has_events := len(ledger.events) > 1:
                files.write(trace, b"".join(map(files.line, ledger.events)))
            return ProbeRun(ledger, script, self._agent, str(trace) if has_events else None)

        with setup.tidied():
            run: ProbeRun | None = None
            if probe is None:
                hint = vendors.hint(argv(self.program.command), self.program.vendors, False)
                finding, run = control.control(setup, self._learn, play, self._pool.warm_up, hint)
            elif skipped := next(filter(None, (need(self._agent) for need in probe.needs)), None):
                finding = skipped
            else:
                runs: list[ProbeRun] = []
                for script in probe.scripts(setup):
                    runs.append(
                        play(self._plan(script), script) if script.step else self._agent.control
                    )
                    runs[-1].earlier = runs[-2] if runs[1:] else None
                finding, run = _judged(probe, runs)
        if finding.verdict == "fail" and self._pool.warm.is_ready and not is_cold:
            return self._examine(name, is_cold=True)
        finding = dataclasses.replace(finding, rule=name, reproduce=self._again(name))
        if probe and finding.verdict in ("fail", "warn"):
            finding.advice = finding.advice or probe.advice
        only_warns = (
            (probe and probe.only_warns) or setup.only_warns or self._agent.needs_fitted_answers
        )
        if finding.verdict == "fail" and only_warns and name not in self.insisted:
            finding.verdict = "warn"
            finding.advice += " It fails the run only with --only or --baseline."
        if run:
            finding.trace, finding.output = run.trace, clip_start(run.ledger.output, _OUTPUT_KEPT)
        return finding

    def _plan(self, script: ProbeScript) -> RunPlan:
        schedule, agent = load.schedule([script.fault] if script.fault else []), self._agent
        is_cut = any(each.fault.name == "truncate" for each in schedule.injections)

        def turn_for(writer: LedgerWriter, request: Request) -> ScriptedTurn:
            asked = request.conversation
            if not agent.is_main(asked):
                return model.side_turn(
                    asked, agent.tools, len(writer.steps), agent.guard_answer(asked)
                )
            turn = respond(writer.script, asked, writer.locate(request).clues)
            if is_cut and turn.turn == 0:
                turn = replace(turn, usage=Pinned(output=asked.max_tokens or _USUAL_CAP))
            return model.with_fitted_answer(turn, asked, agent.tools)

        return RunPlan(
            model.script_of(script.step or {}, context_window=script.context_window),
            schedule,
            lambda writer: functools.partial(turn_for, writer),
            3 * script.max_requests + 30,  # side calls and the lab's tools get more room
            script.max_requests,
        )

    def _again(self, name: str) -> str:
        program = self.program
        words = ["lab", "audit", "--only", name, "--timeout", f"{program.timeout:g}"]
        words += ["--workspace", str(self.workspace)] if self.workspace else []
        words += ["--tools", str(self.tools)] if self.tools else []
        words += ["--call", ",".join(self.may_call)] if self.may_call else []
        words += ["--vendor", ",".join(program.vendors)] if program.vendors else []
        return masked_command([*words, *["--shell"] * self.shell, "--", *argv(program.command)])


def _judged(probe: Probe, runs: list[ProbeRun]) -> tuple[Finding, ProbeRun]:
    rules = (_was_played, *probe.rules)
    verdicts = [
        next((rank, found, run) for rank, rule in enumerate(rules) if (found := rule(run)))
        for run in runs
    ]
    if others := [each for each in verdicts if each[1].verdict != "pass"]:
        # A run that could not be played hides no failure of another.
        return min(others, key=lambda each: each[0] or len(rules))[1:]
    details = dict.fromkeys(found.detail for _, found, _ in verdicts if found.detail)
    return verdict("pass", "; ".join(details)), runs[-1]


def _was_played(run: ProbeRun) -> Finding | None:
    if cannot := next((each.inexpressible for each in run.main if each.inexpressible), ""):
        return verdict("skipped", cannot)
    if run.agent.tools.own and any("#" in each for each in run.ledger.unfired):
        return verdict(
            "skipped", f"the lab cannot make {run.agent.tools.own} fail, as it is not watched"
        )
    detail = f"this time it sent no request, and {run.ledger.ending}"
    return None if run.main else verdict("inconclusive", detail)


def _awaited(future: concurrent.futures.Future[Finding]) -> Finding:
    awaited(future)
    return future.result()
