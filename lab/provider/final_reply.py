"""From a script's turn to the reply that is sent: its ids, its fault, its limit and its usage."""

from msgspec.structs import replace

from lab.billing import counting, tokens
from lab.conversation import Call, Conversation, Reply, Usage
from lab.dialects.wire import Dialect, Request, StampedReply
from lab.errors import ScriptError
from lab.plumbing.memo import Memo
from lab.provider import delivery
from lab.script import faults
from lab.script.faults import KINDS, Fault
from lab.script.missteps import ENDLESS, MERGED, MISSTEPS, Scene
from lab.script.model import PLACEHOLDER, Script
from lab.script.respond import ScriptedTurn, with_calls_as_offered
from lab.script.schema import Pinned


def after_a_misstep(
    dialect: Dialect, request: Request, script: Script, turn: ScriptedTurn, fault: Fault | None
) -> ScriptedTurn:
    """Two turns' calls in one reply count as the later turn."""
    if not (fault and fault.name in MISSTEPS):
        return turn
    branch = script.branches[turn.branch] if script.branches else None
    following = branch.step_at(turn.turn + 1) if branch and not branch.by_arrival else None
    own = (call for step in (branch.steps if branch else ()) for call in step.unfilled.calls)
    reads = (call for call in own if script.effect_of(call.name) == "read" and _is_filled(call))
    next_calls = (
        with_calls_as_offered(following.unfilled, request.conversation).calls if following else ()
    )
    scene = Scene(
        request,
        dialect.variations.reasons(request),
        next_calls if all(map(_is_filled, next_calls)) else (),
        next(reads, None),
        fault.options.to or "other",
    )
    reply = MISSTEPS[fault.name][1](turn.reply, scene)
    return replace(
        turn, reply=reply, turn=turn.turn + (fault.name == MERGED and reply != turn.reply)
    )


def _is_filled(call: Call) -> bool:
    return not PLACEHOLDER.search(call.arguments)


def is_possible(
    dialect: Dialect, request: Request, script: Script, turn: ScriptedTurn, fault: Fault
) -> bool:
    """Whether this turn can meet it. A variation or a misstep must change what is sent."""

    def sent(fault: Fault | None) -> list[bytes]:
        reply, usage, _ = finish(dialect, request, turn, 0, fault)
        stamped = StampedReply(reply, usage, turn.stamp, fault.name if fault else "")
        return delivery.rendered(dialect, request, stamped, fault).chunks

    if not fault.added_later:
        return bool(turn.reply.calls) or not fault.needs_call
    try:
        delivery.check_expressible(fault, dialect, request, bool(turn.reply.calls))
        if fault.name in MISSTEPS:  # which may give the very reply that the script has
            before = replace(turn, reply=Reply()) if fault.name == ENDLESS else turn
            return after_a_misstep(dialect, request, script, before, fault).reply != before.reply
        return sent(fault) != sent(None if KINDS[fault.name].added_later else Fault(fault.name))
    except ScriptError:
        return False


def check_possible(
    dialect: Dialect, request: Request, script: Script, turn: ScriptedTurn, fault: Fault
) -> None:
    """Raises ScriptError if the turn cannot meet the fault."""
    delivery.check_expressible(fault, dialect, request, bool(turn.reply.calls))
    if not is_possible(dialect, request, script, turn, fault):
        cause = "it would change nothing in this reply to this request"
        raise ScriptError("lab_cannot_express", f"fault {fault.name} on turn {turn.turn}: {cause}")


def finish(
    dialect: Dialect, request: Request, turn: ScriptedTurn, input_tokens: int, fault: Fault | None
) -> tuple[Reply, Usage, int]:
    """The reply, its usage, and how many of the output tokens are reasoning."""
    conversation = request.conversation
    if turn.reply.finish == "pause" and not dialect.can_pause:
        cause = f"the {dialect.name} dialect cannot express `finish: pause`"
        raise ScriptError("lab_cannot_express", f"turn {turn.turn}: {cause}")
    reply = turn.reply
    if reply.calls:
        reply = _WITH_IDS[reply, dialect.call_prefix + turn.stamp]
    for row in dialect.variations.named(fault.names) if fault else ():
        reply = row.reply(reply, request) if row.reply else reply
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


def _with_ids(key: tuple[Reply, str]) -> Reply:
    reply, prefix = key
    numbered = enumerate(reply.calls)
    return reply.with_calls(replace(call, id=call.id or f"{prefix}p{i}") for i, call in numbered)


_WITH_IDS = Memo(_with_ids, lambda key: 2 * len(repr(key[0])))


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
