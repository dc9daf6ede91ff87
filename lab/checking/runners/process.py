"""Runs a program once: its service, its command, any resume after a kill, and its checks."""

import contextlib
import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from lab.checking.ledger import Ledger, ModelRequest
from lab.checking.runners import in_agent, service
from lab.checking.runners.program import Command, Program, argv
from lab.checking.runners.run import Run, RunPlan
from lab.checking.runners.warm import WarmPython
from lab.checking.runners.workspace import PREFIX, Workspace
from lab.plumbing import jsontext, process
from lab.plumbing.process import Exit, Running
from lab.provider.server import Server
from lab.trace.views.tool_calls import ToolCall, arguments_of

_SERVER_PATIENCE = 15  # seconds that a program may listen on a port, and send no request
_IS_A_SERVER = "it is a server that nobody calls. Name it as `service` in the `agent` block"


class ProgramRun:
    def __init__(
        self,
        program: Program,
        plan: RunPlan,
        workspace: Workspace | None = None,
        abandoned: threading.Event | None = None,
        warm: WarmPython | None = None,
    ) -> None:
        self.program, self._workspace, self._abandoned, self._warm = (
            program,
            workspace,
            abandoned,
            warm,
        )
        self._run = Run(plan, program.vendors)
        for each in program.commands:
            self._run.scope.recorder.redactor.secrets.learn_command(argv(each))
        self._own_env: dict[str, str | None] = {}  # what its checks get too
        self._service: Exit | None = None

    @contextlib.contextmanager
    def set_up(self) -> Iterator[dict[str, str | None]]:
        """Makes its folder and its server, and gives the agent's variables."""
        with contextlib.ExitStack() as stack:
            if self._workspace:
                copy, self._own_env = stack.enter_context(
                    self._workspace.copy(lambda: bool(self.interrupted()))
                )
                self.program = dataclasses.replace(copy, timeout=self.program.timeout)
            self._own_env["PWD"] = str(self.program.cwd)
            if self.program.service:
                self._own_env["PORT"] = str(stack.enter_context(service.free_port()))
            scope = stack.enter_context(Server()).open(self._run.scope)
            usual = self._own_env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
            path = os.pathsep.join(filter(None, [os.path.dirname(in_agent.__file__), usual]))
            yield (
                scope.variables()
                | self._own_env
                | {"PYTHONPATH": path, "LAB_WATCH": self._run.watch_list}
            )

    def run(self) -> Ledger:
        run = self._run
        with self.set_up() as env:
            program = self.program
            recording = self._warm.recording if self._warm else {}
            ended = self._attempt(program.command, env | recording, program.input)
            while run.writer.wants_kill and not self.interrupted():
                run.writer.wants_kill = False
                ended = self._attempt(program.resume, env, self._unsent_lines())
            run.scope.end()
            ledger = run.ledger(ended)
            ledger.service = self._service and run.masked(self._service)
            ledger.is_chat = bool(program.input)
            check = self._checked(ledger)
            return dataclasses.replace(ledger, check=check and run.masked(check))

    def interrupted(self) -> str:
        return "the lab was interrupted" if self._abandoned and self._abandoned.is_set() else ""

    def _stop(self) -> str:
        run = self._run
        if run.is_runaway:
            return f"it sent more than {run.plan.max_main_requests or run.plan.max_steps} requests"
        return "the lab killed it" if run.writer.wants_kill else self.interrupted()

    def _attempt(self, command: Command, env: dict[str, str | None], lines: Sequence[str]) -> Exit:
        program = self.program
        if reason := self.interrupted():
            return Exit(1, 0, reason)
        if not program.service:
            return self._client(command, env, lines)
        with Running(
            argv(program.service), env=env, cwd=program.cwd, capture=True, abruptly=True
        ) as server:
            began, port = time.monotonic(), int(env["PORT"] or 0)
            reason = service.wait_until_it_accepts(server, port, program.timeout, self._stop)
            ended = Exit(1, 0, reason) if reason else self._client(command, env, lines)
            stopped = (
                "" if server.ends_within(0.05 if ended.code else 0) else "its client had ended"
            )
            self._service = dataclasses.replace(server.end(), stopped=stopped)
        return dataclasses.replace(ended, seconds=time.monotonic() - began)

    def _client(self, command: Command, env: dict[str, str | None], lines: Sequence[str]) -> Exit:
        fork = self._warm.fork if self._warm and not self._run.plan.is_cold else None
        patience = time.monotonic() + _SERVER_PATIENCE

        def stop() -> str:
            nonlocal patience
            if time.monotonic() > patience and not (self._run.writer.steps or self.program.service):
                patience = time.monotonic() + _SERVER_PATIENCE
                if agent.waits_for() == "clients":
                    return _IS_A_SERVER
            return self._stop()

        with (
            _input(lines) as stdin,
            Running(
                argv(command),
                env=env,
                cwd=self.program.cwd,
                capture=True,
                abruptly=True,
                stdin=stdin,
                start=fork,
            ) as agent,
        ):
            return agent.wait(self.program.timeout, stop)

    def _unsent_lines(self) -> list[str]:
        """A resumed chat is not told again what the model has already heard."""
        requests = (each for each in self._run.writer.steps if isinstance(each, ModelRequest))
        heard = "\n".join(each.conversation.user for each in requests) if self.program.input else ""
        last = max(
            (i for i, line in enumerate(self.program.input) if line and line in heard), default=-1
        )
        return list(self.program.input[last + 1 :])

    def _checked(self, run: Ledger) -> Exit | None:
        """The end of the first check that fails, or else of the last."""
        program = self.program
        if not program.checks or self.interrupted():
            return None
        with tempfile.TemporaryDirectory(prefix=PREFIX) as folder:
            (path := Path(folder, "run.json")).write_bytes(jsontext.encode(_for_a_check(run)))
            env = self._own_env | {"LAB_EXIT": str(run.exit.code), "LAB_RUN": str(path)}
            for each in map(argv, program.checks):
                ended = process.run(
                    each,
                    env=env,
                    cwd=program.cwd,
                    timeout=program.timeout,
                    capture=True,
                    stop=self.interrupted,
                )
                if ended.code or ended.stopped:
                    break
        return ended


@contextlib.contextmanager
def _input(lines: Sequence[str]) -> Iterator[IO[bytes] | None]:
    if not lines:
        yield None
        return
    with tempfile.TemporaryFile(prefix=PREFIX) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())
        file.seek(0)
        yield file


def _for_a_check(run: Ledger) -> jsontext.Object:
    results = {each.call: each.text for each in reversed(run.results)}
    return {
        "exit": run.exit.code,
        "stdout": run.exit.stdout,
        "stderr": run.exit.stderr,
        "faults": [f"{e.step.for_any_caller}:{e.fault}" for e in run.steps if e.step and e.fault],
        "calls": [
            ToolCall(each.sent.name, arguments_of(each.sent), results.get(each))
            for each in run.calls
            if each.sent
        ],
        "effects": [ToolCall(e.call.name, arguments_of(e.call), e.result) for e in run.effects],
    }
