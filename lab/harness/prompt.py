"""The request that a run's state makes."""

from collections.abc import Sequence

from lab.billing import counting
from lab.conversation import Conversation, Message, OfferedTool
from lab.dialects.chat.request import write_message, write_tool
from lab.harness.state import State
from lab.jsontext import Object, dumps

SYSTEM = (
    "You are a careful assistant that works on the files in a workspace. "
    "Use the tools to look before you answer, and keep the answer short."
)


def transcript(state: State, recent: Sequence[Message] | None = None) -> tuple[Message, ...]:
    system = SYSTEM if state.settings.system is None else state.settings.system
    opening = [
        Message("system", system),
        Message("user", state.task),
        Message("user", state.summary),
    ]
    return (*(m for m in opening if m.text), *(state.messages if recent is None else recent))


def size(state: State, recent: Sequence[Message] | None = None) -> int:
    """Input tokens of the request, or of one that holds only `recent` after the task."""
    tools = tuple(OfferedTool(t.name, t.description, dumps(t.schema)) for t in state.tools.values())
    conversation = Conversation(transcript(state, recent), tools, state.settings.model)
    return counting.input_tokens(conversation, "chat")


def body(state: State, max_tokens: int | None) -> Object:
    model = state.settings.model
    request: Object = {"model": model, "messages": list(map(write_message, transcript(state)))}
    if state.tools:
        request["tools"] = [
            write_tool(t.name, t.description, t.schema) for t in state.tools.values()
        ]
    if state.settings.stream:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    if max_tokens is not None:
        # OpenAI's newer models take only the new name, and some compatible servers only the old.
        is_openai = model.startswith(("gpt-", "o1", "o3", "o4")) and "oss" not in model
        request["max_completion_tokens" if is_openai else "max_tokens"] = max_tokens
    return request
