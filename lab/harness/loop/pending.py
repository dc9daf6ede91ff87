"""A tool call that has no result yet, and the states that it goes through."""

import enum
from dataclasses import dataclass, field
from typing import TypedDict

from lab.conversation import Call
from lab.plumbing.jsontext import Object, as_object, canonical, dumps, loads_or
from lab.trace.format import events


class CallState(enum.Enum):
    """Each event of a call names its next state, and `calls.advance` acts on that state alone.

    The usual way is NEW, then AWAITING_APPROVAL and CLEARED if the tool needs approval, then
    RUNNING, and a result, which ends the call. A write that is cut off becomes UNKNOWN, and
    reconciling it gives one of three findings. A resume takes a finding back to UNKNOWN, since
    it may no longer hold. A call to an MCP server may go from RUNNING to POLLING, and from
    either to AWAITING_ANSWER and ANSWERED.
    """

    NEW = "the model asked for it"
    AWAITING_APPROVAL = "a person was asked, and the run stops until they answer"
    CLEARED = "a person approved it, or said that it did not happen, so it may start"
    REJECTED = "a person declined it, and the model is told why"
    RUNNING = "it was started; a step sees this only after a crash or a cancellation"
    POLLING = "its server made a task of it, which is asked after and never called again"
    AWAITING_ANSWER = "its server asked a question, and the run stops until a person answers"
    ANSWERED = "a person answered or declined the question, and the server is told"
    FAILED = "it is known to have had no effect, so it is retried or the model is told"
    UNKNOWN = "it is a write that may or may not have happened"
    KEY_VALID = "a finding: its idempotency key is still valid, so it can be resent"
    NOT_DONE = "a finding: a look-up showed that it did not happen, so it can be resent"
    UNRESOLVED = "a finding: there is no way to tell, and the run stops for a person"
    CONFIRMED = "a person said that it happened, and the model is told so"


_AFTER_VERDICT = {
    "approve": CallState.CLEARED,
    "reject": CallState.REJECTED,
    "done": CallState.CONFIRMED,
    "not-done": CallState.CLEARED,
    "answer": CallState.ANSWERED,
}
_AFTER_FINDING = {
    "key_alive": CallState.KEY_VALID,
    "not_done": CallState.NOT_DONE,
    "no_way_to_tell": CallState.UNRESOLVED,
}


class About(TypedDict):
    """The fields that every event of a call has."""

    turn: int
    position: int
    call_id: str
    name: str


@dataclass
class Pending:
    turn: int
    position: int
    call: Call
    is_cut: bool  # its reply ended at the token limit
    state: CallState = CallState.NEW
    reason: str = ""  # of the rejection, or the last failure
    is_transient: bool = False  # the last failure may pass
    tries: int = 0
    first_sent: float | None = None
    is_resend: bool = False  # sent again under its key, with the first outcome unknown
    was_asked: bool = False  # then it needs approval, even if its tool no longer does
    is_approved: bool = False  # for this workspace, and the tool as it is declared now
    is_stranded: bool = False  # it was sent in another workspace, or under another declaration
    task_id: str = ""
    question: events.Question | None = None  # whose answer the server has not yet had
    answers: dict[str, Object] = field(default_factory=dict)  # by the question's JSON

    @property
    def about(self) -> About:
        call = self.call
        return About(turn=self.turn, position=self.position, call_id=call.id, name=call.name)

    @property
    def arguments(self) -> object:
        # Some servers send "" for a call with no arguments.
        return loads_or(self.call.arguments.strip() or "{}", None)

    @property
    def cache_key(self) -> tuple[str, str]:
        return self.call.name, dumps(self.arguments)

    @property
    def is_running(self) -> bool:
        return self.state is CallState.RUNNING

    @property
    def is_unknown(self) -> bool:
        return self.state is CallState.UNKNOWN or self.state in _AFTER_FINDING.values()

    @property
    def is_declined(self) -> bool:
        questions = self.question.questions.values() if self.question else ()
        return any(self.answers[canonical(each)].get("action") != "accept" for each in questions)

    def result(
        self, text: str, *, source: events.ResultSource = "harness", is_error: bool = False
    ) -> events.ToolResult:
        return events.ToolResult(**self.about, result=text, source=source, is_error=is_error)

    def failure(self, kind: events.FailureKind, message: str) -> events.ToolFailure:
        return events.ToolFailure(**self.about, kind=kind, message=message)

    def apply(self, event: events.CallEvent) -> None:
        match event:
            case events.ApprovalRequired():
                self.state, self.was_asked = CallState.AWAITING_APPROVAL, True
            case events.Verdict():
                self._apply_verdict(event)
            case events.ToolStart():
                self.first_sent = self.first_sent or event.time
                self.tries += 1
                self.is_resend = self.state is CallState.KEY_VALID
                self.question = self.question if self.state is CallState.ANSWERED else None
                self.state = CallState.RUNNING
            case events.TaskStarted():
                self.state, self.task_id, self.question = CallState.POLLING, event.task_id, None
            case events.Question():
                self.state, self.question = CallState.AWAITING_ANSWER, event
            case events.ToolFailure():
                self.state = CallState.UNKNOWN if event.kind == "unknown" else CallState.FAILED
                self.reason, self.is_transient = event.message, event.kind == "transient"
                self.task_id = self.task_id if event.kind == "unknown" else ""
            case events.Reconciled():
                self.state = _AFTER_FINDING[event.finding]
                self.reason = event.detail or self.reason

    def _apply_verdict(self, event: events.Verdict) -> None:
        self.state, self.reason = _AFTER_VERDICT[event.verdict], event.reason
        self.is_approved = self.is_approved or event.verdict == "approve"
        if event.verdict == "answer" and self.question:
            given = as_object(loads_or(event.reason, None))
            for key, question in self.question.questions.items():
                self.answers[canonical(question)] = as_object(given.get(key))
        elif event.verdict == "not-done":
            self.is_stranded, self.task_id = False, ""

    def resume(self) -> None:
        self.tries = 0
        if self.is_unknown:
            self.state = CallState.POLLING if self.task_id else CallState.UNKNOWN

    def rebind(self, was_write: bool) -> None:
        """The workspace or the tool has changed, so neither an approval nor a finding holds."""
        self.is_approved = False
        if self.state is CallState.AWAITING_APPROVAL:
            self.state = CallState.NEW
        elif was_write and (self.is_running or self.is_unknown) and not self.task_id:
            self.state, self.is_stranded = CallState.UNKNOWN, True
            self.reason = "it was sent before its tool or the workspace changed"
