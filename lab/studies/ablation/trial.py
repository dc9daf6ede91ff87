"""One trial: an arm does a task in a fresh workspace, and is graded by what is there afterwards."""

import asyncio
import dataclasses
import functools
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

from msgspec.structs import replace

from lab.errors import clip
from lab.harness import Harness, Settings, Tool, ToolError
from lab.harness.acceptance import checks
from lab.harness.runs import Origin
from lab.harness.tools import demo
from lab.provider.scope import Scope, Tracing
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.script import load
from lab.script.schedule import Schedule
from lab.studies.ablation.study import Arm, Task
from lab.trace.format import files
from lab.trace.format.exchanges import Trace

_TIMEOUT = 300.0
_MAX_TURNS = 20
_RETRIES = 3
_script = functools.cache(load.load)


@dataclasses.dataclass(frozen=True)
class Trial:
    folder: Path  # of the study
    arm: Arm
    task: Task
    number: int
    seed: int
    chaos: float

    @property
    def fault_seed(self) -> str:
        """The seed of its faults. It is the same for every arm, so a pair meets the same ones."""
        return f"{self.seed} {self.task.name} {self.number}"


@dataclasses.dataclass
class Outcome:
    arm: str
    task: str
    number: int
    accepted: bool = False
    correct: bool = False
    repeated: int = 0
    tokens: int = 0
    cost: Decimal = Decimal(0)
    guessed: bool = False
    seconds: float = 0
    reason: str = ""
    trace: str | None = None
    trace_bytes: bytes = b""  # sent back in full, since a cluster may share no disk with us

    @property
    def succeeded(self) -> bool:
        return self.accepted and self.correct


def perform(trial: Trial) -> Outcome:
    outcome = Outcome(trial.arm.name, trial.task.name, trial.number)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        try:
            _attempt(trial, scratch, outcome)
        except Exception as error:  # every started trial counts
            outcome.accepted, outcome.reason = False, f"the trial crashed: {error!r}"
        if not outcome.succeeded and (scratch / "trace.jsonl").exists():
            outcome.trace_bytes = (scratch / "trace.jsonl").read_bytes()
    return outcome


def _attempt(trial: Trial, scratch: Path, outcome: Outcome) -> None:
    arm, task = trial.arm, trial.task
    root, trace = _workspace(trial, scratch / "workspace"), scratch / "trace.jsonl"
    began = time.perf_counter()
    with Server() as server:
        wire = scratch / "wire.jsonl" if arm.upstream else None
        most = (arm.max_turns or _MAX_TURNS) * 10
        tracing = Tracing(file=trace if arm.command else wire, max_requests=most)
        if arm.upstream:
            scope = server.open(Scope.of_upstream([arm.upstream], tracing))
        else:
            script = _script(load.anchored(task.script or arm.script or "", trial.folder))
            schedule = Schedule(
                chaos=trial.chaos, seed=random.Random(trial.fault_seed).getrandbits(32)
            )
            scope = server.open(Scope.of_scripts([script], Options(schedule), tracing))
        try:
            if arm.command:
                ending = _by_command(trial, scope, root)
            else:
                ending = asyncio.run(_by_harness(trial, server.base_url, root, trace))
        finally:
            scope.close(is_whole=True)
    outcome.seconds = time.perf_counter() - began
    if trace.exists():
        _measure(files.read(trace), outcome)
    grader = _with_study_path(arm.grader or task.grader or task.checks)
    graded = [checks.run_one(each, root, _TIMEOUT, threading.Event()) for each in grader]
    defects = [each.output or each.command for each in graded if each.outcome != "passed"]
    outcome.accepted, outcome.correct = not ending, not defects
    if ending:
        outcome.reason = f"not accepted: {ending}"
    elif defects:
        outcome.reason = f"escaped defect: {clip('; '.join(defects[0].splitlines()), 200)}"


def _with_study_path(commands: list[str]) -> tuple[str, ...]:
    """Fills in `${study}` with a link. The model reads it, so a real path would change the bill."""
    return tuple(each.replace("${study}", "../study") for each in commands)


def _workspace(trial: Trial, root: Path) -> Path:
    root.mkdir()
    (root.parent / "study").symlink_to(trial.folder)
    if trial.task.workspace:
        skipped = shutil.ignore_patterns(".lab")
        shutil.copytree(
            trial.folder / trial.task.workspace, root, ignore=skipped, dirs_exist_ok=True
        )
    for name, content in trial.task.files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content, encoding="utf-8")
    return root


def _measure(trace: Trace, outcome: Outcome) -> None:
    """Measures on the wire, so alike for any arm. Repeats are counted within each child run."""
    bill = trace.bill()
    outcome.tokens, outcome.cost = bill.input_tokens + bill.output_tokens, bill.usd
    outcome.guessed = bill.guessed
    asked = Counter(
        (exchange.request.run_id, call.name, call.arguments)
        for exchange in trace.exchanges.values()
        if exchange.is_reply
        for call in exchange.parsed.reply.calls
    )
    outcome.repeated = asked.total() - len(asked)


def _by_command(trial: Trial, scope: Scope, root: Path) -> str:
    """Why the work was not accepted, or nothing if it was."""
    arm, task = trial.arm, trial.task
    words = [str(w).replace("${study}", str(trial.folder)) for w in arm.command or ()]
    env = {"LAB_TASK": task.task, "LAB_COMPONENTS": ",".join(arm.components)}
    env |= {"LLM_MODEL": arm.model} if arm.model else {}

    def over_limits() -> str:
        bill = scope.trace().bill()
        if arm.budget is not None and bill.usd > arm.budget:
            return "it went over the budget"
        return "it went over the turn cap" if bill.turns > (arm.max_turns or _MAX_TURNS) else ""

    ended = scope.run(
        [word.replace("${task}", task.task) for word in words],
        timeout=arm.timeout or _TIMEOUT,
        env=env,
        cwd=root,
        capture=True,
        stop=over_limits,
    )
    last_words = scope.recorder.redactor.text(ended.stderr.strip().rpartition("\n")[2])
    crashed = f"exit {ended.code} {clip(last_words)}".strip() if ended.code else ""
    return ended.stopped or over_limits() or crashed or "; ".join(scope.problems())


async def _by_harness(trial: Trial, base_url: str, root: Path, trace: Path) -> str:
    arm, on = trial.arm, trial.arm.components
    script = trial.task.script or arm.script or ""
    tariff = None if arm.upstream else _script(load.anchored(script, trial.folder)).tariff
    settings = Settings(
        model=arm.model or Settings().model,
        max_turns=arm.max_turns or _MAX_TURNS,
        budget=arm.budget,
        attempts=1 + _retries(arm),
        backoff=1 if arm.upstream else 0.001,
        context_limit=trial.task.context_limit,
        context_reset="context_reset" in on,
        handoff="progress_handoff" in on,
        evaluator="evaluator" in on,
        checks=_with_study_path(trial.task.checks) if "fail_closed_acceptance" in on else (),
    )
    tools = [
        _unreliable(each, trial) for each in (demo.list_files, demo.read_file, demo.write_file)
    ]
    key = None if arm.upstream else ""
    harness = Harness(
        tools, settings, base_url=base_url, api_key=key, workspace=root, runs=trace.parent / "runs"
    )
    late = asyncio.Event()
    asyncio.get_running_loop().call_later(arm.timeout or _TIMEOUT, late.set)
    origin = Origin(tariff=tariff)
    result = await harness.run(trial.task.task, trace=trace, cancel=late, origin=origin)
    if result.status == "completed":
        return ""
    return "it timed out" if late.is_set() else f"{result.status}: {result.reason}"


def _retries(arm: Arm) -> int:
    return _RETRIES if "retry_policy" in arm.components else 0


def _unreliable(tool: Tool, trial: Trial) -> Tool:
    name, real = tool.spec.name, tool.function
    rate = next((rate for key, rate in trial.task.flaky.items() if key == name), 0)
    tries = Counter[str]()

    def sometimes(**arguments: object) -> object:
        target = Path(str(arguments.get("path", ""))).name
        tries[target] += 1
        if random.Random(f"{trial.fault_seed} {name} {target} {tries[target]}").random() < rate:
            raise ToolError("the disk did not answer.", transient=True)
        assert real
        return real(**arguments)

    spec = replace(tool.spec, retries=_retries(trial.arm), built_in=False)
    return dataclasses.replace(tool, spec=spec, function=sometimes)
