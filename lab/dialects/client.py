"""The dialect that the built-in harness speaks, from the client's side."""

from lab.conversation import Conversation, Message, OfferedTool
from lab.dialects import openai, routes
from lab.dialects.chat.render import render_call
from lab.plumbing.jsontext import Object, as_object, loads

ROUTE = routes.stored("POST", "chat/completions")
_DONE = (b"\ndata: [DONE]", b"\ndata:[DONE]")


def is_tool_name(name: str) -> bool:
    return openai.bad_name(name, "name") is None


def stream_has_ended(body: bytearray) -> bool:
    return body[-20:].rstrip().endswith(_DONE)


def render_request(conversation: Conversation, stream: bool) -> Object:
    model = conversation.model
    request: Object = {"model": model, "messages": list(map(_message, conversation.messages))}
    if conversation.tools:
        request["tools"] = list(map(_tool, conversation.tools))
    if stream:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    if conversation.max_tokens is not None:
        # OpenAI's newer models take only the new name, and some compatible servers only the old.
        is_openai = model.startswith(("gpt-", "o1", "o3", "o4")) and "oss" not in model
        request["max_completion_tokens" if is_openai else "max_tokens"] = conversation.max_tokens
    return request


def _message(message: Message) -> Object:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if not message.calls:
        return {"role": message.role, "content": message.text}
    calls = [render_call(call) for call in message.calls]
    sent: Object = {"role": "assistant", "content": message.text or None, "tool_calls": calls}
    return as_object(loads(message.extra)) | sent if message.extra else sent


def _tool(tool: OfferedTool) -> Object:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
