"""Billed tokens of a request and of its reply.

The constants were fitted to recorded OpenAI bills. They reproduce the counts, and prove nothing
about the text that OpenAI really builds. docs/reference/tokens.md has the accuracy.
"""

import functools
import json
import re
from operator import attrgetter
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from lab.billing import tool_text
from lab.billing.tokens import count, count_once
from lab.conversation import Call, Conversation, Message, OfferedTool, Reply, message_size
from lab.plumbing.jsontext import dumps, loads_or
from lab.plumbing.memo import Memo

Family = Literal["4", "5", "o"]
_UNPARSED = object()
_PARALLEL = 1 << 40  # marks the count of a message with parallel calls, so that one sum finds them
_IS_COUNTED = attrgetter("is_counted")

# Tokens around the text of a request. A suffix names a family. A pair is by `TokenRule.per_item`.
_REQUEST = {"4": 3, "5": 2, "o": 2}
_MESSAGE, _ASSISTANT_5 = 4, 6
_CALL, _CALL_EXTRA_5, _PARALLEL_CALLS = 5, 6, 11
_RESULT, _PARALLEL_RESULTS = 5, 9
_TOOLS, _TOOLS_5 = (-1, -3), (97, 15)
_FORCED_CALL, _SCHEMA_NAME = 4, 2

# Tokens around the text of a reply.
_PARALLEL_OUTPUT = 6
_END_OF_CALLS, _END_OF_TEXT_AND_CALLS = 4, 7
_END_WITH_TOOLS, _END_WITH_TOOLS_AND_SCHEMA = 1, 5
_END_O, _END_5 = (13, 1), (9, 6)
_END_5_POINT = 3  # gpt-5.1 and later


class TokenRule(NamedTuple):
    """How a dialect is counted."""

    by_model: bool = True  # else every model is counted as gpt-4o is
    per_item: bool = False  # each call is an item of its own, and no section joins a message

    def family(self, model: str) -> Family:
        if self.by_model and model.startswith("gpt-5"):
            return "5"
        return "o" if self.by_model and model.startswith(("o3", "o4")) else "4"


def input_tokens(conversation: Conversation, rule: TokenRule) -> int:
    family = rule.family(conversation.model)
    per_item = rule.per_item
    messages = conversation.messages
    parallel, total = divmod(sum(map(_MESSAGES[family, per_item].__getitem__, messages)), _PARALLEL)
    lead = messages[0] if messages and messages[0].role == "system" else None
    form = _counted_format(conversation)
    total += _PREAMBLES[_Preamble(family, per_item, lead, conversation.tools, form)]
    if parallel:
        total += _joined_results(messages, family)
    if family != "5" and conversation.forced_tool:
        total += _FORCED_CALL + _recipient(conversation.forced_tool)
    if family != "5" and not per_item and conversation.tools:
        total += conversation.tool_choice == "none"
    if family == "4" and not per_item and form:
        said = sum(m.role == "assistant" and not m.calls for m in messages)
        total += (_SCHEMA_NAME + count(form.name)) * (said + (not conversation.tools))
    return total


def _counted_format(conversation: Conversation) -> OfferedTool | None:
    form = conversation.response_format
    return form if form and form.is_counted else None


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


def _message(family: Family, per_item: bool, message: Message) -> int:
    """A result's share for the name of its function is charged here, to the call."""
    if message.role == "tool":
        return _RESULT + count_once(message.text)
    total = 0
    if message.text or not message.calls:
        total += _ASSISTANT_5 if family == "5" and message.role == "assistant" else _MESSAGE
        total += count_once(message.text) + (count(f":{message.name}") if message.name else 0)
    extra = _CALL_EXTRA_5 if family == "5" else 0
    if len(message.calls) > 1 and not per_item:
        return _PARALLEL + total + _PARALLEL_CALLS + extra + _wrapper(message.calls)
    for call in message.calls:
        arguments = call.arguments if per_item else _compact(call.arguments)
        total += _CALL + per_item + extra + _recipient(call.name)
        total += count(arguments) + count(call.name)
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
    return _PARALLEL_RESULTS + count(listed) - sum(_RESULT + count(text) for text in results)


class _Preamble(Struct, frozen=True):
    family: Family
    per_item: bool
    lead: Message | None
    tools: tuple[OfferedTool, ...]
    form: OfferedTool | None


def _preamble_size(key: _Preamble) -> int:
    parts = (*key.tools, key.form) if key.form else key.tools
    lead = len(key.lead.text) if key.lead else 0
    return lead + sum(len(part.schema) + len(part.description) + 200 for part in parts)


def _preamble(key: _Preamble) -> int:
    """What the request, its tools and its response schema add to the messages."""
    family, per_item, lead, form = key.family, key.per_item, key.lead, key.form
    tools = tuple(tool for tool in key.tools if tool.is_counted)
    total = _REQUEST[family]
    sections = []
    if tools and family == "5":
        total += _TOOLS_5[per_item] + count(tool_text.blocks(tools))
        if lead and not form and not per_item:
            total += count(f"# Instructions\n\n{lead.text}\n\n") - _MESSAGE - count(lead.text)
    elif tools:
        sections.append(tool_text.tools_section(tools))
        total += _TOOLS[per_item]
    if form:
        sections.append(tool_text.format_section(form))
        total += per_item and family == "4"
    if per_item or not sections:
        return total + sum(map(count, sections))
    if lead:
        return total + count("\n\n".join([lead.text, *sections])) - count(lead.text)
    return total + _MESSAGE + count("\n\n".join(sections))


def output_tokens(conversation: Conversation, reply: Reply, rule: TokenRule) -> int:
    family = rule.family(conversation.model)
    total = count(reply.text)
    if len(reply.calls) > 1:
        total += _PARALLEL_OUTPUT + _wrapper(reply.calls)
    elif reply.calls:
        total += count(reply.calls[0].arguments)
        if family == "4" and conversation.forced_tool:
            return total + rule.per_item
        total += _recipient(reply.calls[0].name)
    if reply.finish == "length":
        return total
    form = _counted_format(conversation)
    if reply.calls:
        total += _END_OF_TEXT_AND_CALLS if reply.text else _END_OF_CALLS
    elif family == "4" and any(map(_IS_COUNTED, conversation.tools)):
        total += _END_WITH_TOOLS_AND_SCHEMA if form else _END_WITH_TOOLS
    elif family == "5" and form:
        total += _SCHEMA_NAME + count(form.name)
    if family == "o":
        return total + _END_O[rule.per_item]
    if family == "5" and not re.match(r"gpt-5\.\d", conversation.model):
        return total + _END_5[rule.per_item]
    return total + (_END_5_POINT if family == "5" else 0) + rule.per_item


_MESSAGES = {
    (family, per_item): Memo(functools.partial(_message, family, per_item), message_size)
    for family in get_args(Family)
    for per_item in (False, True)
}
_JOINED = Memo(_joined, lambda key: sum(map(len, key[1])))
_PREAMBLES = Memo(_preamble, _preamble_size)
