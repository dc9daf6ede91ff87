"""From a script's turn to the reply that is sent: its ids, its fault, its limit and its usage."""

from msgspec.structs import replace

from lab.billing import counting, tokens
from lab.conversation import Conversation, Reply, Usage
from lab.dialects.wire import Dialect, Request
from lab.errors import ScriptError
from lab.provider import delivery
from lab.script import faults
from lab.script.faults import KINDS, Fault
from lab.script.respond import ScriptedTurn
from lab.script.schema import Pinned


def finish(
    dialect: Dialect, request: Request, turn: ScriptedTurn, input_tokens: int, fault: Fault | None
) -> tuple[Reply, Usage, int]:
    """The reply, its usage, and how many of the output tokens are reasoning."""
    conversation = request.conversation
    if turn.reply.finish == "pause" and not dialect.can_pause:
        cause = f"the {dialect.name} dialect cannot express `finish: pause`"
        raise ScriptError("lab_cannot_express", f"turn {turn.turn}: {cause}")
    reply = _with_ids(turn.reply, dialect.call_prefix + turn.stamp)
    if fault and (alter := KINDS[fault.name].alter):
        reply = alter(reply, fault.options)
    elif fault and fault.name in delivery.CUTS and request.stream:
        reply = faults.cut(reply, fault.options.after)
    output = counting.output_tokens(conversation, reply, dialect.counting)
    thought = tokens.count(reply.reasoning.text) if reply.reasoning else 0
    output += thought
    if pinned := turn.usage:
        input_tokens = input_tokens if pinned.input is None else pinned.input
        output = output if pinned.output is None else pinned.output
    if conversation.max_tokens is not None and output > conversation.max_tokens:
        output = conversation.max_tokens
        reply = _within(max(output - thought, 0), conversation, reply, dialect.counting)
    return reply, Usage(input_tokens, output), min(thought, output)


def with_pinned_cache(usage: Usage, pinned: Pinned) -> Usage:
    """The usage with the cached and written tokens that the script gives, if it gives any."""
    if pinned.cached is None and pinned.written is None:
        return usage
    cached, written = pinned.cached or 0, pinned.written or 0
    return Usage(max(usage.input, cached + written), usage.output, cached, written)


def _with_ids(reply: Reply, prefix: str) -> Reply:
    if not reply.calls:
        return reply
    numbered = enumerate(reply.calls)
    return reply.with_calls(replace(call, id=call.id or f"{prefix}p{i}") for i, call in numbered)


def _within(
    limit: int, conversation: Conversation, reply: Reply, rule: counting.TokenRule
) -> Reply:
    """As many whole tokens of the reply as `max_tokens` allows."""
    reply = replace(reply, finish="length")
    texts = [reply.text, *(call.arguments for call in reply.calls)]
    pieces = [piece for text in texts for piece in tokens.pieces(text)]
    kept = min(limit, len(pieces))
    while True:
        shorter = faults.cut(reply, sum(map(len, pieces[:kept])))
        excess = counting.output_tokens(conversation, shorter, rule) - limit
        if excess <= 0:
            return shorter
        if not kept:
            return reply.with_parts(filter(None, [reply.reasoning]))
        kept = max(0, kept - excess)
