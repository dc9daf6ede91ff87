"""What a step can ask the driver to do. A step that gives an event asks only to record it."""

from dataclasses import dataclass

from lab.conversation import Conversation
from lab.dialects import client
from lab.harness.loop.pending import Pending
from lab.harness.loop.state import State
from lab.plumbing.jsontext import Object
from lab.trace.format import events


@dataclass
class CallModel:
    """Send this to the model."""

    conversation: Conversation
    stream: bool

    @property
    def body(self) -> Object:
        return client.render_request(self.conversation, self.stream)


@dataclass
class StartTool:
    """Check the call's paths, and record `event`: a question for a person, or the tool's start."""

    pending: Pending
    event: events.ApprovalRequired | events.ToolStart


@dataclass
class PollTask:
    """Ask an MCP server after the task that it made of this call."""

    pending: Pending


@dataclass
class Reconcile:
    """Find out what can be done about a write whose outcome is unknown."""

    pending: Pending


@dataclass
class WriteHandoff:
    """Add a handoff, checked against the workspace, to this compaction."""

    event: events.Compaction


@dataclass
class RunChecks:
    """Run the required checks."""


@dataclass
class ConfirmSnapshot:
    """See whether the workspace is still the one that passed."""


@dataclass
class StepChild:
    """Take the next step in this child run instead."""

    child: State


Action = (
    events.Event
    | CallModel
    | StartTool
    | PollTask
    | Reconcile
    | WriteHandoff
    | RunChecks
    | ConfirmSnapshot
)
