"""Recorded attempts as the steps of a script, with their failures as faults."""

from collections.abc import Iterator
from itertools import groupby

from lab.billing import counting, tokens
from lab.conversation import Reasoning, Reply
from lab.plumbing.jsontext import Object, as_count, loads_or
from lab.script.faults import KINDS
from lab.trace.format.events import Response
from lab.trace.format.exchanges import Exchange
from lab.trace.matching.lineage import Node

_ENDS = {"hang": "hang", "disconnect": "disconnect", "stall": "stall", "abort": "stream_abort"}
_FINISHES = {"length": "truncate", "content_filter": "content_filter", "refusal": "refusal"}


def of(nodes: list[Node], by_arrival: bool, keeps_usage: bool) -> list[Object]:
    """A request that got no reply leaves its faults to the next one's step."""
    steps: list[Object] = []
    faults: list[tuple[str, Object]] = []
    for node in nodes:
        last = node.exchange
        faults += filter(None, map(fault_of, node.attempts[:-1]))
        step = _step(last, keeps_usage)
        # By arrival, a faulted reply is no turn, so one that the agent kept is written as it was.
        if last.is_reply and (by_arrival or last.parsed.reply.finish in ("pause", "refusal")):
            step |= {"finish": finish} if (finish := last.parsed.reply.finish) != "stop" else {}
        elif fault := fault_of(last):
            faults.append(fault)
        if last.is_reply or node is nodes[-1]:
            if faults:
                step["faults"] = list(_runs(faults, got_through=last.is_reply))
            steps.append(step if last.is_reply else step | {"optional": True})
            faults = []
    return [
        step | ({"repeat": count} if (count := len(list(run))) > 1 else {})
        for step, run in groupby(steps)
    ]


def _step(exchange: Exchange, keeps_usage: bool) -> Object:
    reply = exchange.parsed.reply
    thought = "".join(part.text for part in reply.parts if isinstance(part, Reasoning))
    step: Object = {"think": thought} if thought or _has_hidden_reasoning(reply) else {}
    calls = list(_calls(reply))
    if reply.text or not calls:
        step["say"] = reply.text
    if calls:
        step["call"] = calls if len(calls) > 1 else calls[0]
    if (usage := reply.usage) and keeps_usage:
        counts = {"input": usage.input, "output": usage.output}
        cache = {"cached": usage.cached, "written": usage.written}
        step["usage"] = counts | {key: count for key, count in cache.items() if count}
    elif (limit := (asked := exchange.conversation()).max_tokens) is not None:
        # The vendor's tokenizer may have fitted into the limit what ours would cut.
        rule = exchange.route.dialect.counting
        if counting.output_tokens(asked, reply, rule) + tokens.count(thought) > limit:
            step["usage"] = {"output": min(usage.output if usage else limit, limit)}
    return step


def _has_hidden_reasoning(reply: Reply) -> bool:
    """A signature that comes after what it signs is sent by the lab in any case."""
    return bool(reply.parts) and isinstance(reply.parts[0], Reasoning)


def _calls(reply: Reply) -> Iterator[object]:
    for call in reply.calls:
        arguments = loads_or(call.arguments or "{}", None) if call.kind != "custom" else None
        written = arguments if isinstance(arguments, dict) else call.arguments
        yield call.name if written == {} else {call.name: written}


def _runs(faults: list[tuple[str, Object]], got_through: bool) -> Iterator[object]:
    """A kind that lasts by default is given its count, if anything came after it."""
    runs = [(*fault, len(list(run))) for fault, run in groupby(faults)]
    for position, (name, options, times) in enumerate(runs, 1):
        has_passed = got_through or position < len(runs)
        if times > 1 or (KINDS[name].is_persistent and has_passed):
            options = options | {"times": times}
        yield {name: options} if options else name


def fault_of(exchange: Exchange) -> tuple[str, Object] | None:
    """The fault that gives what this attempt got."""
    response, parsed = exchange.response, exchange.parsed
    if response is None:
        return "hang", {}
    reply = parsed.reply
    if parsed.error and response.status != 200:
        return _status(response, exchange.fault)
    if parsed.error:
        name = "error_200" if not exchange.is_stream else "stream_error"
        name = "context_overflow" if parsed.error.code == "context_length_exceeded" else name
    elif not parsed.whole:
        name = _ENDS.get(response.end, "bad_json" if not exchange.is_stream else "stream_eof")
    else:
        name = _FINISHES.get(reply.finish, "" if reply.text or reply.calls else "empty")
        ids = [call.id for call in reply.calls]
        name = name or ("duplicate_ids" if len(set(ids)) < len(ids) and all(ids) else "")
    name = exchange.fault if exchange.fault in KINDS else name
    if not name:
        return None
    sent = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
    return name, {"after": sent} if "after" in KINDS[name].options and sent else {}


def _status(response: Response, named: str) -> tuple[str, Object]:
    name = named if named in KINDS else "status"
    options: Object = {}
    if name == "status":
        options = {"code": min(response.status, 599), "body": response.body or response.text}
    millis = as_count(loads_or(response.headers.get("retry-after-ms", ""), 0))
    wait = millis / 1000 or as_count(loads_or(response.headers.get("retry-after", ""), 0))
    if wait and "retry_after" in KINDS[name].options:
        options["retry_after"] = min(wait, 86400)
    return name, options
