"""Carries a call to an MCP server as far as it goes, and says what became of it as an event."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from lab.errors import LabError
from lab.harness.loop.pending import Pending
from lab.harness.mcp.connection import Connection, cause_of
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text, canonical, dumps
from lab.trace.format import events
from lab.trace.format.settings import ToolSpec

_INVALID_PARAMS = -32602
_NEVER_RAN = (-32020, -32022)  # wrong headers or a wrong version, found before any tool is chosen
# The others are meant for a refused request too, but a tool may raise them after its effect.
_REFUSALS = (*_NEVER_RAN, -32601, _INVALID_PARAMS, -32021)
_MOST_ROUNDS = 100
_POLL_MS, _SHORTEST_POLL_MS = 1000, 10
_POLLS_THAT_MAY_FAIL = 3
_SECONDS_TO_CANCEL = 2


@dataclass
class RemoteCall:
    connection: Connection
    spec: ToolSpec
    pending: Pending
    report: Callable[[str], None]

    async def send(self) -> events.CallEvent:
        asked = asyncio.get_running_loop().create_future()
        rounds = asyncio.ensure_future(self._rounds(asked))
        try:
            async with asyncio.timeout(self.spec.timeout):
                await asyncio.wait([rounds, asked], return_when="FIRST_COMPLETED")
            if rounds.done():
                return rounds.result()
            return events.Question(**self.pending.about, questions=asked.result(), cut_off=True)
        except MCPError as error:
            harmless = _REFUSALS if self.spec.effect == "read" else _NEVER_RAN
            if error.code in harmless and not self.pending.question:
                return self.pending.failure("error", cause_of(error))
            return self._lost(error)
        except Exception as error:
            return self._lost(error)
        finally:
            rounds.cancel()  # the SDK tells the server
            await asyncio.gather(rounds, return_exceptions=True)

    async def _rounds(self, asked: asyncio.Future[dict[str, Object]]) -> events.CallEvent:
        """Where the call starts afresh, each answer that a person gave is used once more."""
        pending, unused = self.pending, dict(self.pending.answers)

        async def ask(params: Object) -> Object:
            if (answer := unused.pop(canonical(_question(params)), None)) is None:
                asked.set_result({"question": _question(params)})
                await asyncio.Future()
            return as_object(answer)

        continued = pending.question if pending.question and not pending.question.cut_off else None
        questions, state = (continued.questions, continued.state) if continued else ({}, None)
        for _ in range(_MOST_ROUNDS):
            if any(canonical(each) not in unused for each in questions.values()):
                return events.Question(**pending.about, questions=questions, state=state)
            answers = {key: unused[canonical(each)] for key, each in questions.items()}
            unused = {
                k: v for k, v in unused.items() if k not in map(canonical, questions.values())
            }
            arguments = as_object(pending.arguments)
            result = await self.connection.call(
                self.spec.remote_name, arguments, answers, state, self.report, ask
            )
            if result.get("resultType") == "task":
                return events.TaskStarted(**pending.about, task_id=as_text(result["taskId"]))
            if result.get("resultType") != "input_required":
                return self._of_result(result)
            questions, state = _questions(result), as_text(result.get("requestState")) or None
        raise LabError(f"it was not finished after {_MOST_ROUNDS} rounds")

    async def poll(self) -> events.CallEvent:
        """Asks after the call's task until it ends or has a question."""
        try:
            async with asyncio.timeout(self.spec.timeout):
                return await self._polled()
        except TimeoutError:
            return self.pending.failure(
                "unknown", "its task is still at work; resume to go on waiting"
            )
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):
                cancel = self.connection.about_task("cancel", self.pending.task_id)
                await asyncio.wait_for(cancel, _SECONDS_TO_CANCEL)
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code == _INVALID_PARAMS:
                return self._lost(LabError("its task has expired, or the server does not know it"))
            return self._lost(error)

    async def _polled(self) -> events.CallEvent:
        pending, said = self.pending, ""
        answered = pending.question.questions if pending.question else {}
        unsent = {key: pending.answers[canonical(each)] for key, each in answered.items()}
        while True:
            task = await self._task()
            status, message = task.get("status"), as_text(task.get("statusMessage"))
            if status == "completed":
                return self._of_result(as_object(task.get("result")))
            if status not in ("working", "input_required"):
                cause = as_text(as_object(task.get("error")).get("message")) or message
                raise LabError(f"its task ended as {status}: {cause}".removesuffix(": "))
            if message != said and message:
                self.report(said := message)
            questions = _questions(task)
            if due := {key: unsent.pop(key) for key in questions if key in unsent}:
                await self.connection.about_task("update", pending.task_id, inputResponses=due)
            if new := {key: each for key, each in questions.items() if key not in answered}:
                return events.Question(**pending.about, questions=new)
            interval = as_count(task.get("pollIntervalMs", _POLL_MS))
            await asyncio.sleep(max(interval, _SHORTEST_POLL_MS) / 1000)

    async def _task(self) -> Object:
        """A poll changes nothing, so it can be repeated, also with a server that was restarted."""
        for _ in range(_POLLS_THAT_MAY_FAIL):
            try:
                return await self.connection.about_task("get", self.pending.task_id)
            except ConnectionClosedError:
                self.connection.forget()
        return await self.connection.about_task("get", self.pending.task_id)

    def _of_result(self, result: Object) -> events.CallEvent:
        text = "\n".join(map(_content_text, as_objects(result.get("content"))))
        if not text and "structuredContent" in result:
            text = dumps(result["structuredContent"])
        if result.get("isError"):
            return self.pending.failure("error", text or "the tool failed, and did not say why")
        return self.pending.result(text, source="tool")

    def _lost(self, error: Exception) -> events.ToolFailure:
        if isinstance(error, ConnectionClosedError | SessionNotFoundError):
            self.connection.forget()
        cause = cause_of(error)
        if self.pending.question and isinstance(error, MCPError) and error.code in _REFUSALS:
            cause = f"the server would not take up the call where it had asked ({cause})"
        return self.pending.failure("transient" if self.spec.effect == "read" else "unknown", cause)


def _question(params: Object) -> Object:
    return {key: params[key] for key in ("message", "requestedSchema", "url") if key in params}


def _questions(result: Object) -> dict[str, Object]:
    requests = {k: as_object(each) for k, each in as_object(result.get("inputRequests")).items()}
    for request in requests.values():
        if request.get("method") != "elicitation/create":
            raise LabError(f"the server asked for {request.get('method')}, which is not offered")
    return {key: _question(as_object(each.get("params"))) for key, each in requests.items()}


def _content_text(content: Object) -> str:
    part = as_object(content.get("resource")) or content
    if "text" in part:
        return as_text(part["text"])
    labels = (content.get("type"), part.get("mimeType"), part.get("uri"))
    return f"[{' '.join(filter(None, map(as_text, labels)))}: not shown]"
