"""What a step can ask the driver to do. A step that gives an event asks only to record it."""

from dataclasses import dataclass

from lab.harness.state import Pending, State
from lab.jsontext import Object
from lab.trace import events


@dataclass
class Ask:
    """Send this to the model."""

    body: Object


@dataclass
class Admit:
    """Refuse the call if a path of it is out of bounds. Else record `event`, and if that is a
    start, run the tool."""

    pending: Pending
    event: events.ApprovalRequired | events.ToolStart


@dataclass
class Reconcile:
    """Find out what can be done about a write whose outcome is unknown."""

    pending: Pending


@dataclass
class HandOver:
    """Add a handoff, checked against the workspace, to this compaction."""

    event: events.Compaction


@dataclass
class Verify:
    """Run the required checks."""


@dataclass
class Seal:
    """See whether the workspace is still the one that passed."""


@dataclass
class Descend:
    """Take the next step in this child run instead."""

    child: State


Action = events.Event | Ask | Admit | Reconcile | HandOver | Verify | Seal
