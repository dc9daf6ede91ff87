"""The other forms of a chat completion."""

import itertools
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from lab.conversation import Reply
from lab.dialects import sse, variations
from lab.dialects.variations import last_index
from lab.dialects.wire import Request, Variation, Variations
from lab.plumbing.jsontext import Object, as_object, as_objects, as_text

_SAFE: Object = {"hate": {"filtered": False, "severity": "safe"}}
_GATEWAYS = "OpenRouter, Together, Snowflake"


def reasons(request: Request) -> bool:
    asked = variations.settings(request)
    effort = asked.get("reasoning_effort") or asked.get("reasoning")
    return effort != "none" and bool(effort or variations.is_a_reasoning_model(request))


def _choice(body: Object) -> Object:
    return next(iter(as_objects(body.get("choices"))), {})


def _said(body: Object) -> Object:
    """The message of a completion, or the delta of a chunk."""
    choice = _choice(body)
    return as_object(choice.get("message", choice.get("delta")))


def _calls(body: Object) -> list[Object]:
    return as_objects(_said(body).get("tool_calls"))


def _function(chunk: Object) -> Object:
    return as_object(_calls(chunk)[0].get("function")) if _calls(chunk) else {}


def _finish_at(chunks: list[Object]) -> int:
    return last_index(chunks, lambda chunk: _choice(chunk).get("finish_reason"))


def _like(chunk: Object, **choice: object) -> Object:
    return chunk | {"choices": [{"index": 0, "finish_reason": None, **choice}]}


def _by_call(chunks: list[Object]) -> Iterator[list[Object]]:
    """The chunks of each call to a function. The first has its name."""
    starts = [at for at, chunk in enumerate(chunks) if "name" in _function(chunk)]
    for start, end in itertools.pairwise([*starts, len(chunks)]):
        yield [chunk for chunk in chunks[start:end] if _function(chunk)]


def _remove(chunks: list[Object], gone: list[Object]) -> None:
    ids = set(map(id, gone))
    chunks[:] = [chunk for chunk in chunks if id(chunk) not in ids]


def _in_each(edit: Callable[[Object], object]) -> Callable[[list[Object]], object]:
    return lambda chunks: [edit(chunk) for chunk in chunks if _choice(chunk)]


def _in_both(senders: str, does: str, edit: Callable[[Object], object]) -> Variation:
    return Variation(senders, does, body=edit, events=_in_each(edit))


def _add_keys(body: Object) -> None:
    body |= {"system_fingerprint": "fp_lab", "service_tier": "default", "provider": "lab"}
    body |= {"x_groq": {"id": "req_lab"}} | (
        {"obfuscation": "Zq"} if "delta" in _choice(body) else {}
    )


def _empty_content(body: Object) -> None:
    if _calls(body) and not _said(body).get("content"):
        _said(body)["content"] = ""


def _no_content(body: Object) -> None:
    if _calls(body) and not _said(body).get("content"):
        _said(body).pop("content", None)


def _calls_as(value: object) -> Callable[[Object], None]:
    def edit(body: Object) -> None:
        if _said(body).get("content"):
            _said(body).setdefault("tool_calls", value)

    return edit


def _rename_reasoning(body: Object) -> None:
    if "reasoning_content" in (said := _said(body)):
        said["reasoning"] = said.pop("reasoning_content")


def _blank_arguments(body: Object) -> None:
    for function in (as_object(call.get("function")) for call in _calls(body)):
        if function.get("arguments") == "{}":
            function["arguments"] = ""


def _no_argument_chunks(chunks: list[Object]) -> None:
    for _, *rest in list(_by_call(chunks)):
        _remove(chunks, rest if _arguments(rest) == "{}" else [])


def _arguments(chunks: list[Object]) -> str:
    return "".join(as_text(_function(chunk).get("arguments")) for chunk in chunks)


def _whole_calls(chunks: list[Object]) -> None:
    for own in list(_by_call(chunks)):
        _function(own[0])["arguments"] = _arguments(own)
        _remove(chunks, own[1:])


def _finish_early(chunks: list[Object]) -> None:
    _whole_calls(chunks)
    if (at := _finish_at(chunks)) > 0:
        _choice(chunks[at - 1])["finish_reason"] = _choice(chunks.pop(at))["finish_reason"]


def _later_ids_as(value: object) -> Callable[[list[Object]], None]:
    def edit(chunks: list[Object]) -> None:
        for _, *rest in list(_by_call(chunks)):
            for chunk in rest:
                _calls(chunk)[0]["id"] = _function(chunk)["name"] = value

    return edit


def _interleave(chunks: list[Object]) -> None:
    in_turns = itertools.chain(*itertools.zip_longest(*_by_call(chunks)))
    places = [at for at, chunk in enumerate(chunks) if _function(chunk)]
    for at, chunk in zip(places, list(filter(None, in_turns)), strict=True):
        chunks[at] = chunk


def _text_first(chunks: list[Object]) -> None:
    if _said(chunks[0]).get("content") == "" and _said(chunks[1]).get("content"):
        _said(chunks[0]).update(_said(chunks.pop(1)))


def _streamed_preamble(reply: Reply, request: Request) -> Reply:
    return variations.with_preamble(reply, request) if request.stream else reply


def _text_last(chunks: list[Object]) -> None:
    texts = [each for each in chunks if _said(each).get("content") and not _calls(each)]
    if texts and chunks[0] not in texts and any(map(_calls, chunks)):
        _remove(chunks, texts)
        at = _finish_at(chunks)
        chunks[at:at] = texts


def _empty_delta(chunks: list[Object]) -> None:
    at = _finish_at(chunks)
    delta: Object = {"content": ""}
    if at > 0 and _function(chunks[at - 1]):
        place = {key: value for key, value in _calls(chunks[at - 1])[0].items() if key == "index"}
        delta = {"tool_calls": [place | {"function": {"arguments": ""}}]}
    chunks.insert(at, _like(chunks[0], delta=delta))


def _usage_with_choice(chunks: list[Object]) -> None:
    if (at := last_index(chunks, lambda chunk: chunk.get("usage"))) > 0:
        chunks[at - 1]["usage"] = chunks.pop(at)["usage"]


def _after_finish(repeats: bool) -> Callable[[list[Object]], None]:
    def edit(chunks: list[Object]) -> None:
        last = chunks[at := _finish_at(chunks)]
        reason = _choice(last)["finish_reason"] if repeats else None
        delta = {"role": "assistant", "content": ""}
        chunks.insert(at + 1, _like(last, delta=delta, finish_reason=reason))

    return edit


def _prompt_filter(chunks: list[Object]) -> None:
    first: Object = {"id": "", "object": "", "created": 0, "model": "", "choices": []}
    results = [{"prompt_index": 0, "content_filter_results": _SAFE}]
    chunks.insert(0, first | {"prompt_filter_results": results})


def _no_delta(chunks: list[Object]) -> None:
    offsets = {"check_offset": 0, "start_offset": 0, "end_offset": 1}
    verdict = _like(chunks[0], content_filter_results=_SAFE, content_filter_offsets=offsets)
    chunks.insert(_finish_at(chunks), verdict)


def _frames(chunks: list[Object]) -> list[bytes]:
    return [sse.DONE_FRAME if sse.DONE in chunk else sse.frame(chunk) for chunk in chunks]


_REASONING = variations.reasoning_if(reasons)
_ROWS = {
    "extra_keys": _in_both("OpenAI, Azure", "", _add_keys),
    "text_beside_call": Variation("OpenAI, Azure", reply=variations.with_preamble),
    "text_after_call": Variation(
        "some gateways", "text after the calls", reply=_streamed_preamble, events=_text_last
    ),
    "reasoning": Variation("DeepSeek, vLLM", reply=_REASONING),
    "reasoning_key": _in_both(
        "Groq, Cerebras, OpenRouter, Ollama",
        "reasoning under the key `reasoning`",
        _rename_reasoning,
    )._replace(reply=_REASONING),
    "long_deltas": Variation("OpenAI, Azure", split=variations.long_pieces),
    "one_delta": Variation("Groq, Google", split=variations.one_piece),
    "empty_delta": Variation("OpenRouter, vLLM", events=_empty_delta),
    "empty_arguments": Variation(
        "OpenRouter, gateways to Claude", body=_blank_arguments, events=_no_argument_chunks
    ),
    "prompt_filter_chunk": Variation(
        "Azure", "a first chunk with filter results and no choices", events=_prompt_filter
    ),
    "no_delta": Variation(
        "Azure with asynchronous filtering",
        "a choice with filter results and no `delta`",
        events=_no_delta,
    ),
    "empty_content": _in_both(
        "Mistral, Hugging Face, Ollama, Snowflake", '`content: ""` beside calls', _empty_content
    ),
    "no_content": _in_both("Groq, Cerebras, Google", "no `content` key beside calls", _no_content),
    "empty_tool_calls": _in_both(
        "Together, Hugging Face, vLLM", "`tool_calls: []` beside text", _calls_as([])
    )._replace(takes_back="tool_calls': empty array"),
    "null_tool_calls": _in_both(
        "Mistral, Snowflake", "`tool_calls: null` beside text", _calls_as(None)
    ),
    "no_call_type": _in_both(
        "Mistral",
        "a call with no `type`",
        lambda body: [call.pop("type", None) for call in _calls(body) if "function" in call],
    ),
    "whole_call": Variation(
        "Mistral, Groq", "a call's id, name and arguments in one delta", events=_whole_calls
    ),
    "early_finish": Variation(
        "Mistral", "whole calls, and the finish reason with the last content", events=_finish_early
    ),
    "blank_call_ids": Variation(
        "DashScope", 'a call\'s later deltas have `""` as id and name', events=_later_ids_as("")
    ),
    "null_call_ids": Variation(
        "SGLang", "a call's later deltas have null as id and name", events=_later_ids_as(None)
    ),
    "repeated_role": Variation(
        f"{_GATEWAYS}, Z.ai",
        "`role` in every chunk",
        events=_in_each(lambda chunk: _said(chunk).update(role="assistant")),
    ),
    "text_in_first_chunk": Variation(_GATEWAYS, "text in the very first chunk", events=_text_first),
    "usage_with_choice": Variation(
        "OpenRouter, Mistral, Together, Groq, Z.ai",
        "`usage` on a chunk that has a choice",
        request=lambda request: replace(request, wants_usage=True),
        events=_usage_with_choice,
    ),
    "unasked_usage": Variation(
        "Mistral, Together, Groq, Hugging Face",
        "`usage` in a stream that did not ask for it",
        request=lambda request: replace(request, wants_usage=True),
    ),
    "chunk_after_finish": Variation(
        "OpenRouter", "one more choice after the finish", events=_after_finish(repeats=False)
    ),
    "repeated_finish": Variation(
        "OpenRouter", "the finish reason comes twice", events=_after_finish(repeats=True)
    ),
    "interleaved_calls": Variation(
        "some gateways", "the deltas of parallel calls alternate", events=_interleave
    ),
    "no_finish_reason": Variation(
        "Snowflake",
        "the stream ends with no finish reason",
        events=_in_each(lambda chunk: _choice(chunk).update(finish_reason=None)),
        group="quirk",
    ),
    "blank_finish_reason": Variation(
        "Snowflake",
        'the finish reason is `""`',
        body=lambda body: _choice(body).update(finish_reason=""),
        events=lambda chunks: _choice(chunks[_finish_at(chunks)]).update(finish_reason=""),
        group="quirk",
    ),
    "reasoning_only": Variation(
        "vLLM", body=lambda body: _said(body).update(content=None), takes_back="a string, got null"
    ),
}
VARIATIONS = Variations(
    {"": "OpenAI", "azure": "Azure"},
    _ROWS,
    _frames,
    reasons,
    {"keep_alives": "OpenRouter", "empty_first_chunk": "Azure"},
)
