"""Every line that a trace or a journal can hold. docs/reference/traces.md describes the format."""

from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lab.billing.prices import Prices, Tariff
from lab.conversation import Reply, Usage
from lab.dialects.wire import End
from lab.plumbing.jsontext import Object
from lab.trace.format.settings import Settings, ToolSpec

FORMAT = 2
RUN_FORMAT = 1  # of a run of the harness with no MCP server, so that its goldens stay as they are

Status = Literal["completed", "failed", "max_turns_exceeded", "budget_exceeded", "interrupted"]
Ruling = Literal["approve", "reject", "done", "not-done", "answer"]
ResultSource = Literal["tool", "lookup", "cache", "harness"]
FailureKind = Literal["error", "transient", "permanent", "refused", "unknown"]


class Event(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    """Each kind spells out its tag, since the tags are part of the format."""

    run_id: str = ""
    seq: int = -1
    time: float | None = None  # only in a working trace

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Header(Event, tag="header", kw_only=True):
    format: int
    source: Literal["script", "record", "replay", "harness"]
    model: str = ""
    script: str = ""
    script_digest: str = ""
    prices: Prices | None = None
    limits: Object = {}
    redact: list[str] = []
    ignore: list[str] = []
    folders: list[str] = []  # the working folder and HOME, if a rule ignores them
    tools: Object = {}  # those of the script, which a replay serves too
    edited: bool = False  # its requests were updated, so they are not those that got the replies


class New(Struct):
    new: object


Piece = tuple[int, int] | New  # a slice of the earlier list, or a new item


class Request(Event, tag="request", kw_only=True):
    """Holds only what differs from the request numbered `after`."""

    method: str = ""  # empty in format 1
    path: str
    query: str = ""  # without credentials
    headers: dict[str, str] = {}
    after: int | None = None
    keys: list[str] | None = None  # all top-level keys in order, unless they follow from the rest
    body: Object = {}
    lists: dict[str, list[Piece]] = {}
    text: str | None = None  # a body that was not a JSON object
    base64: str = ""  # one that was not text either
    masked: bool = False

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path


class Layout(Struct, frozen=True):
    """The white space of a JSON body."""

    indent: Annotated[int, Meta(ge=-1, le=8)]
    end: str


class Response(Event, tag="response", kw_only=True):
    request: int
    status: int  # 0 if none was sent
    headers: dict[str, str] = {}
    body: Object | None = None
    layout: Layout | None = None
    text: str = ""
    frames: list[str] | None = None
    base64: str = ""
    end: End = "complete"
    usage: Usage | None = None
    cost_usd: Decimal | None = None
    guess: str = ""  # why the cost may be wrong
    cache_break: str = ""
    branch: str = ""  # of the script, if that branch has a name
    notes: list[str] = []


class McpCall(Event, tag="mcp_call", kw_only=True):
    """A call to one of the script's own tools."""

    name: str
    arguments: str
    result: str = ""
    ran: bool  # whether it had its effect
    fault: str = ""
    rejected: bool = False  # it named no tool of the script, or its arguments were no object


class RunStarted(Event, tag="run_started", kw_only=True):
    task: str
    settings: Settings
    tools: tuple[ToolSpec, ...]
    parent: str = ""
    tariff: Tariff | None = None  # where it says more than `settings.prices`


class Turn(Event, tag="turn", kw_only=True):
    turn: int
    reply: Reply
    usage: Usage
    cost_usd: Decimal  # of the run so far
    discarded: str = ""  # why the reply was kept out of the transcript


class Retry(Event, tag="retry", kw_only=True):
    attempt: int
    wait: float
    reason: str


class CallEvent(Event, kw_only=True):
    """A call is known by its turn and position, never by the id that the model chose."""

    turn: int
    position: int
    call_id: str
    name: str


class ApprovalRequired(CallEvent, tag="approval_required", kw_only=True):
    arguments: str


class Verdict(CallEvent, tag="verdict", kw_only=True):
    verdict: Ruling
    reason: str = ""


class ToolStart(CallEvent, tag="tool_start", kw_only=True):
    arguments: str
    operation_id: str = ""


class ToolProgress(CallEvent, tag="tool_progress", kw_only=True):
    message: str


class ToolFailure(CallEvent, tag="tool_failure", kw_only=True):
    kind: FailureKind
    message: str


class Reconciled(CallEvent, tag="reconciled", kw_only=True):
    """What could be done about a write whose outcome is unknown."""

    finding: Literal["key_alive", "not_done", "no_way_to_tell"]
    detail: str = ""


class TaskStarted(CallEvent, tag="task_started", kw_only=True):
    """An MCP server answered a call with a handle to poll."""

    task_id: str


class Question(CallEvent, tag="question", kw_only=True):
    """An MCP server asks the user something before it goes on."""

    questions: dict[str, Object]  # under the server's keys
    state: str | None = None  # to be sent back with the answer
    cut_off: bool = False  # the call could not be kept open, so it has to start again


class ToolResult(CallEvent, tag="tool_result", kw_only=True):
    result: str
    source: ResultSource
    is_error: bool = False
    files: dict[str, str] = {}  # after a write: the digest of each path that it named
    branch: str = ""


class UserMessage(Event, tag="user_message", kw_only=True):
    text: str


class Compaction(Event, tag="compaction", kw_only=True):
    dropped: int  # messages, from the oldest after the task
    summary: str
    clipped_to: int = 0  # characters, of each tool result that is kept


class CheckResult(Struct):
    command: str
    outcome: Literal["passed", "failed", "inconclusive"]
    exit_code: int | None
    output: str


class Check(Event, tag="check", kw_only=True):
    digest: str
    results: list[CheckResult]


class Snapshot(Event, tag="snapshot", kw_only=True):
    """The workspace at the moment of acceptance."""

    digest: str
    record: str = ""


class Cancel(Event, tag="cancel", kw_only=True):
    pass


class Resume(Event, tag="resume", kw_only=True):
    max_turns: int | None
    budget: Decimal | None
    message: str = ""
    torn_bytes: int = 0
    tools: tuple[ToolSpec, ...] = ()  # those that are now declared otherwise
    moved: bool = False  # to another workspace


class RunStopped(Event, tag="run_stopped", kw_only=True):
    status: Status
    reason: str
    answer: str | None = None


AnyEvent = (
    Header
    | Request
    | Response
    | McpCall
    | RunStarted
    | Turn
    | Retry
    | ApprovalRequired
    | Verdict
    | ToolStart
    | ToolProgress
    | ToolFailure
    | Reconciled
    | TaskStarted
    | Question
    | ToolResult
    | UserMessage
    | Compaction
    | Check
    | Snapshot
    | Cancel
    | Resume
    | RunStopped
)
