"""Turns a recording into a script, so that a failure seen once becomes a test."""

from dataclasses import dataclass, field
from itertools import groupby

from lab import documents
from lab.billing.prices import DEFAULT_PRICES, SCRIPT_DATE, listed
from lab.conversation import Conversation, Reply
from lab.errors import LabError
from lab.jsontext import Object, as_count, loads_or
from lab.script.faults import KINDS
from lab.trace.events import Response
from lab.trace.exchanges import Exchange, Trace

_ENDS = {"hang": "hang", "disconnect": "disconnect", "stall": "stall", "abort": "stream_abort"}
_FINISHES = {"length": "truncate", "content_filter": "content_filter", "refusal": "refusal"}


@dataclass
class _Thread:
    task: str
    system: str
    exchanges: list[Exchange] = field(default_factory=list)


def as_script(trace: Trace) -> str:
    threads = _threads(trace)
    if not threads:
        raise LabError(f"{trace.name}: it holds no request to a model")
    main = max(threads, key=lambda thread: len(thread.exchanges))
    script: Object = {"description": f"Recorded in {trace.name}.", "task": main.task}
    prices, model = trace.header.prices, main.exchanges[0].conversation().model
    if prices and prices != DEFAULT_PRICES:
        script["prices"] = [float(price) for price in (prices.input, prices.cached, prices.output)]
    elif not prices and listed(model[:200], SCRIPT_DATE):
        script["prices"] = model
    script["turns"] = _steps(main.exchanges)
    if len(threads) > 1:
        script["branches"] = [
            {"when": _when(thread, main), "turns": _steps(thread.exchanges)}
            for thread in threads
            if thread is not main
        ]
    return documents.dump(script)


def _task(conversation: Conversation) -> str:
    return next((m.text for m in conversation.messages if m.role == "user"), "")


def _threads(trace: Trace) -> list[_Thread]:
    """Requests belong together if they have one task. One with no task goes on from the last."""
    threads: dict[object, _Thread] = {}
    key: object = None
    for exchange in trace.exchanges.values():
        if exchange.is_for_model and not exchange.is_negotiation:
            request = exchange.parse_request()
            conversation = request.conversation
            task, system = _task(conversation), conversation.system.partition("\n")[0][:200]
            if key is None or (task and not request.previous_id):
                has_history = any(m.role == "assistant" for m in conversation.messages)
                key = (task, "" if conversation.tools or has_history else system)
                key = (task, system) if (task, system) in threads else key
            threads.setdefault(key, _Thread(task, system)).exchanges.append(exchange)
    return list(threads.values())


def _when(thread: _Thread, main: _Thread) -> Object:
    when: Object = {"user": thread.task[:200]}
    if thread.system and thread.system != main.system:
        when["system"] = thread.system
    elif thread.task[:200] in main.task:
        when["not"] = {"user": main.task}
    return when


def _steps(exchanges: list[Exchange]) -> list[Object]:
    steps: list[Object] = []
    faults: list[tuple[str, Object]] = []
    for exchange, following in zip(exchanges, [*exchanges[1:], None], strict=True):
        if fault := _fault(exchange):
            faults.append(fault)
        retried = fault and following and following.body == exchange.body
        if following is None or (exchange.is_reply and not retried):
            step = _step(exchange.parsed.reply)
            if faults:
                step["faults"] = [
                    _written(*fault, len(list(run))) for fault, run in groupby(faults)
                ]
            steps.append(step)
            faults = []
    return [
        step | ({"repeat": count} if (count := len(list(run))) > 1 else {})
        for step, run in groupby(steps)
    ]


def _step(reply: Reply) -> Object:
    step: Object = {"say": reply.text} if reply.text or not reply.calls else {}
    calls: list[object] = []
    for call in reply.calls:
        arguments = loads_or(call.arguments, None)
        written = arguments if isinstance(arguments, dict) else call.arguments
        calls.append(call.name if written == {} else {call.name: written})
    if calls:
        step["call"] = calls if len(calls) > 1 else calls[0]
    return step


def _written(name: str, options: Object, times: int) -> object:
    options = options | ({"times": times} if times > 1 else {})
    return {name: options} if options else name


def _fault(exchange: Exchange) -> tuple[str, Object] | None:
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
