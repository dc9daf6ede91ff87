"""How a caller changes and watches a scripted source: a turn policy, and a listener.

The third seam, the fault policy, is `OncePerRun` in `script/schedule.py`.
"""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from lab.conversation import Reply
from lab.dialects.wire import ApiError, HttpResponse, Request
from lab.errors import ScriptError
from lab.provider.source import HttpRequest
from lab.script.faults import Fault
from lab.script.respond import ScriptedTurn
from lab.script.steps import StepId
from lab.trace.format.events import McpCall

TurnPolicy = Callable[[Request], ScriptedTurn]  # raises ScriptError if it has no turn to give


class ReplyRecord(Struct):
    """What became of one request for a reply. It is filled in as far as the request gets."""

    http: HttpRequest
    request: Request | None = None
    input_tokens: int = 0
    refusal: ApiError | None = None
    error: ScriptError | None = None  # the lab had no answer
    turn: ScriptedTurn | None = None
    step: StepId | None = None
    fault: Fault | None = None
    sent: Reply | None = None  # the reply as it was rendered, with its ids and its fault
    response: HttpResponse | None = None


class Listener(Protocol):
    """It is told before the agent has the response."""

    def on_reply(self, record: ReplyRecord) -> None: ...

    def on_tool_call(self, step: StepId, call: McpCall) -> None: ...
