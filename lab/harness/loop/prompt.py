"""The request that a run's state makes."""

from collections.abc import Sequence

from lab.billing import counting
from lab.conversation import Conversation, Message, OfferedTool
from lab.dialects import client
from lab.harness.loop.state import State
from lab.plumbing.jsontext import dumps

SYSTEM = (
    "You are a careful assistant that works on the files in a workspace. "
    "Use the tools to look before you answer, and keep the answer short."
)


def conversation(state: State, recent: Sequence[Message] | None = None) -> Conversation:
    system = SYSTEM if state.settings.system is None else state.settings.system
    opening = [
        Message("system", system),
        Message("user", state.task),
        Message("user", state.summary),
    ]
    messages = (*(m for m in opening if m.text), *(state.messages if recent is None else recent))
    tools = tuple(OfferedTool(t.name, t.description, dumps(t.schema)) for t in state.tools.values())
    return Conversation(messages, tools, state.settings.model)


def size(state: State, recent: Sequence[Message] | None = None) -> int:
    """Input tokens of the request, or of one that holds only `recent` after the task."""
    return counting.input_tokens(conversation(state, recent), client.ROUTE.dialect.counting)
