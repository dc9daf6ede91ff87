"""Billed tokens of a request and of its reply.

The constants were fitted to recorded OpenAI bills. They reproduce the counts, and prove nothing
about the text that OpenAI really builds. docs/tokens.md has the accuracy.
"""

import functools
import json
import re
from operator import attrgetter
from typing import Literal, NamedTuple

from lab.billing import signatures
from lab.billing.tokens import count, count_once
from lab.conversation import Call, Conversation, Message, OfferedTool, Reply, message_size
from lab.jsontext import dumps, loads_or
from lab.memo import Memo

Family = Literal["4", "5", "o"]
_UNPARSED = object()
_CALLS = attrgetter("calls")


def family_of(model: str) -> Family:
    if model.startswith("gpt-5"):
        return "5"
    return "o" if model.startswith(("o3", "o4")) else "4"


def input_tokens(conversation: Conversation, dialect: str) -> int:
    family = "4" if dialect == "messages" else family_of(conversation.model)
    as_items = dialect == "responses"
    messages = conversation.messages
    total = sum(map(_MESSAGES[family, as_items].__getitem__, messages))
    lead = messages[0] if messages and messages[0].role == "system" else None
    form = conversation.response_format
    total += _PREAMBLES[_Preamble(family, as_items, lead, conversation.tools, form)]
    if not as_items and max(map(len, map(_CALLS, messages)), default=0) > 1:
        total += _joined_results(messages, family)
    if family != "5" and conversation.forced_tool:
        total += 4 + _recipient(conversation.forced_tool)
    if family != "5" and not as_items and conversation.tools:
        total += conversation.tool_choice == "none"
    if family == "4" and not as_items and form:
        said = sum(m.role == "assistant" and not m.calls for m in messages)
        total += (2 + count(form.name)) * (said + (not conversation.tools))
    return total


def _recipient(name: str) -> int:
    return count(f" to=functions.{name}")


def _compact(arguments: str) -> str:
    value = loads_or(arguments, _UNPARSED)
    return arguments if value is _UNPARSED else dumps(value)


def _wrapper(calls: tuple[Call, ...]) -> int:
    uses = ",".join(
        f'{{"recipient_name":"functions.{call.name}","parameters":{_compact(call.arguments)}}}'
        for call in calls
    )
    return count(f'{{"tool_uses":[{uses}]}}')


def _message(family: Family, as_items: bool, message: Message) -> int:
    """A result's share for the name of its function is charged here, to the call."""
    if message.role == "tool":
        return 5 + count_once(message.text)
    total = 0
    if message.text or not message.calls:
        total += 6 if family == "5" and message.role == "assistant" else 4
        total += count_once(message.text) + (count(f":{message.name}") if message.name else 0)
    extra = 6 if family == "5" else 0
    if len(message.calls) > 1 and not as_items:
        return total + 11 + extra + _wrapper(message.calls)
    for call in message.calls:
        arguments = call.arguments if as_items else _compact(call.arguments)
        total += 5 + as_items + extra + _recipient(call.name) + count(arguments) + count(call.name)
    return total


def _joined_results(messages: tuple[Message, ...], family: Family) -> int:
    """The correction for results of parallel calls, which chat bills as one list."""
    total = 0
    for index, message in enumerate(messages):
        if len(message.calls) > 1:
            following = messages[index + 1 : index + 1 + len(message.calls)]
            total += _JOINED[family, tuple(m.text for m in following if m.role == "tool")]
    return total


def _joined(key: tuple[Family, tuple[str, ...]]) -> int:
    family, results = key
    listed = json.dumps([loads_or(text, text) for text in results], ensure_ascii=family == "4")
    return 9 + count(listed) - sum(5 + count(text) for text in results)


class _Preamble(NamedTuple):
    family: Family
    as_items: bool
    lead: Message | None
    tools: tuple[OfferedTool, ...]
    form: OfferedTool | None


def _preamble_size(key: _Preamble) -> int:
    parts = (*key.tools, key.form) if key.form else key.tools
    lead = len(key.lead.text) if key.lead else 0
    return lead + sum(len(part.schema) + len(part.description) + 200 for part in parts)


def _preamble(key: _Preamble) -> int:
    """What the request, its tools and its response schema add to the messages."""
    family, as_items, lead, tools, form = key
    total = 3 if family == "4" else 2
    sections = []
    if tools and family == "5":
        total += (15 if as_items else 97) + count(signatures.blocks(tools))
        if lead and not form and not as_items:
            total += count(f"# Instructions\n\n{lead.text}\n\n") - 4 - count(lead.text)
    elif tools:
        sections.append(signatures.tools_section(tools))
        total -= 3 if as_items else 1
    if form:
        sections.append(signatures.format_section(form))
        total += as_items and family == "4"
    if as_items or not sections:
        return total + sum(map(count, sections))
    if lead:
        return total + count("\n\n".join([lead.text, *sections])) - count(lead.text)
    return total + 4 + count("\n\n".join(sections))


def output_tokens(conversation: Conversation, reply: Reply, dialect: str) -> int:
    family = "4" if dialect == "messages" else family_of(conversation.model)
    total = count(reply.text)
    if len(reply.calls) > 1:
        total += 6 + _wrapper(reply.calls)
    elif reply.calls:
        total += count(reply.calls[0].arguments)
        if family == "4" and conversation.forced_tool:
            return total + (dialect == "responses")
        total += _recipient(reply.calls[0].name)
    if reply.finish == "length":
        return total
    form = conversation.response_format
    if reply.calls:
        total += 7 if reply.text else 4
    elif family == "4" and conversation.tools:
        total += 5 if form else 1
    elif family == "5" and form:
        total += 2 + count(form.name)
    if family == "o":
        return total + (1 if dialect == "responses" else 13)
    if family == "5" and not re.match(r"gpt-5\.\d", conversation.model):
        return total + (6 if dialect == "responses" else 9)
    return total + (3 if family == "5" else 0) + (dialect == "responses")


_FAMILIES: tuple[Family, ...] = ("4", "5", "o")
_MESSAGES = {
    (family, as_items): Memo(functools.partial(_message, family, as_items), message_size)
    for family in _FAMILIES
    for as_items in (False, True)
}
_JOINED = Memo(_joined, lambda key: sum(map(len, key[1])))
_PREAMBLES = Memo(_preamble, _preamble_size)
