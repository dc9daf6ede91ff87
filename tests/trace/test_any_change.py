"""Any one change to a request shows in the snapshot and misses in a replay, unless it is ignored."""

import contextlib
import copy
import json
import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lab
from tests.kit import SCHEMA, post, said

CALLS = [{"read_file": {"path": "a", "lines": [1, 2]}}, {"read_file": {"path": "b"}}]
SCRIPT = {
    "turns": [
        {"think": "Both, then.", "say": "Reading.", "call": CALLS},
        {"say": "A cat.", "repeat": "forever"},
    ]
}
TOOLS = [{"name": name, "description": f"Can {name}."} for name in ("read_file", "list_files")]
IMAGE = "data:image/png;base64,Y2F0"
LONG = "A line of the file.\n" * 15  # more than a snapshot shows
SETTINGS = {"temperature": 0.5, "metadata": {"user_id": "ann"}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def texts(kind, *words):
    return [{"type": kind, "text": each} for each in words]


# Each of these yields the bodies of one conversation, and is sent the replies. The last body has a
# new system prompt and less history, as after a compaction.


def chat():
    image = {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}}
    history = [
        said("Be brief.", "system"),
        said([*texts("text", "Look.", "What is it?"), image], "user") | {"name": "ann"},
    ]
    tools = [{"type": "function", "function": each | {"parameters": SCHEMA}} for each in TOOLS]
    body = {"model": "gpt-4o", "messages": history, "tools": tools, "stop": ["A", "B"], **SETTINGS}
    message = (yield body)["choices"][0]["message"]
    history.append(message)
    for call, text in zip(message["tool_calls"], ["ok", LONG], strict=True):
        history.append(said(text, "tool") | {"tool_call_id": call["id"]})
    history += [(yield body)["choices"][0]["message"], said("Sure?", "user")]
    yield body
    history[:2] = [said("Be bold.", "system")]
    yield body


def responses(is_stored=False):
    image = {"type": "input_image", "image_url": IMAGE, "detail": "low"}
    history = [
        said("Use tools.", "developer"),
        said([*texts("input_text", "Look.", "What is it?"), image], "user"),
    ]
    tools = [each | {"type": "function", "parameters": SCHEMA} for each in TOOLS]
    body = {"model": "gpt-5", "instructions": "Be brief.", "input": history, "tools": tools}
    body |= {"reasoning": {"effort": "low"}, "store": True, **SETTINGS}

    def take(reply):
        history[:] = [] if is_stored else history + reply["output"]
        body.update({"previous_response_id": reply["id"]} if is_stored else {})
        return [item["call_id"] for item in reply["output"] if "call_id" in item]

    for call_id, output in zip(take((yield body)), ["ok", [image]], strict=True):
        history.append({"type": "function_call_output", "call_id": call_id, "output": output})
    take((yield body))
    history.append(said(LONG, "user"))
    yield body
    history[:2] = [said("In short: a cat.", "user")]
    yield body | {"instructions": "Be bold."}


def messages():
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "Y2F0"},
    }
    history = [said([*texts("text", "Look.", "What is it?"), image], "user")]
    brief, kind = texts("text", "Be brief.", "Be kind.")
    body = {"model": "claude", "max_tokens": 2000, "system": [brief, kind | CACHED], **SETTINGS}
    body |= {"messages": history, "tools": [each | {"input_schema": SCHEMA} for each in TOOLS]}
    blocks = (yield body)["content"]
    outputs = [{"content": "No.", "is_error": True}, {"content": [*texts("text", LONG), image]}]
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], **output}
        for block, output in zip(blocks[-2:], outputs, strict=True)
    ]
    history += [said(blocks), said([*results, *texts("text", "Go on.")], "user")]
    history += [said((yield body)["content"]), said("Sure?", "user")]
    yield body
    history[0] = said("In short: a cat.", "user")
    yield body | {"system": "Be bold."}


def gemini():
    def content(role, *parts):
        return {"role": role, "parts": [{"text": p} if isinstance(p, str) else p for p in parts]}

    image = {"inlineData": {"mimeType": "image/png", "data": "Y2F0"}}
    history = [content("user", "Look.", "What is it?", image)]
    body = {"contents": history, "systemInstruction": {"parts": [{"text": "Be brief."}]}}
    body |= {"tools": [{"functionDeclarations": TOOLS}]}
    body |= {"generationConfig": {"thinkingConfig": {"includeThoughts": True}}}
    history.append((yield body)["candidates"][0]["content"])
    outputs = [{"error": "No."}, {"text": LONG, "lines": 15}]
    history.append(
        content(
            "user",
            *({"functionResponse": {"name": "read_file", "response": each}} for each in outputs),
        )
    )
    history += [(yield body)["candidates"][0]["content"], content("user", "Sure?")]
    yield body
    history[0] = content("user", "In short: a cat.")
    yield body | {"systemInstruction": {"parts": [{"text": "Be bold."}]}}


def converse():
    image = {"image": {"format": "png", "source": {"bytes": "Y2F0"}}}
    history = [said([{"text": "Look."}, {"text": "What is it?"}, image], "user")]
    tools = [{"toolSpec": each | {"inputSchema": {"json": SCHEMA}}} for each in TOOLS]
    body = {
        "messages": history,
        "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    }
    body |= {"toolConfig": {"tools": tools}, "inferenceConfig": {"maxTokens": 2000}}
    message = (yield body)["output"]["message"]
    outputs = [("error", [{"text": "No."}]), ("success", [{"json": {"n": 1}}, image])]
    results = [
        {
            "toolResult": {
                "toolUseId": block["toolUse"]["toolUseId"],
                "status": status,
                "content": content,
            }
        }
        for block, (status, content) in zip(message["content"][-2:], outputs, strict=True)
    ]
    history += [message, said(results, "user")]
    history += [(yield body)["output"]["message"], said([{"text": "Sure?"}], "user")]
    yield body
    history[0] = said([{"text": "In short: a cat."}], "user")
    yield body | {"system": [{"text": "Be bold."}]}


class Sample(NamedTuple):
    path: str
    talk: Callable
    idle: str  # a regex for a `summary` that leaves out a field at its default, or touches one that tells the model nothing


EMPTY = r"remove .*\.\w+: (None|\[\])"
SAMPLES = {
    "chat": Sample("chat/completions", chat, r"remove \$.messages.*\.type: (text|function)"),
    "responses": Sample(
        "responses",
        responses,
        r"remove \$.input.*\.(id: .*|status: completed|type: (message|\w+_text))|.*logprobs: \[\]",
    ),
    "responses-stored": Sample(
        "responses",
        lambda: responses(is_stored=True),
        r"remove \$.input.*\.type: input_text",
    ),
    "gemini": Sample(
        "models/gemini-2.5-pro:generateContent", gemini, r"remove \$.contents.*\.role: user"
    ),
    "converse": Sample("model/nova/converse", converse, r"remove .*\.status: success"),
    "messages": Sample("messages", messages, r"remove .*\.(type: text|caller: .*)"),
}


@pytest.fixture(scope="module")
def llm():
    with lab.serve(SCRIPT, env=False) as llm:
        yield llm


def bodies_of(llm, sample):
    llm.script(SCRIPT, lenient=True)
    talk, bodies, reply = sample.talk(), [], None
    with contextlib.suppress(StopIteration):
        while True:
            bodies.append(json.loads(json.dumps(talk.send(reply))))
            answer = post(llm.base_url, bodies[-1], sample.path)
            assert answer.status == 200
            reply = answer.json
    return bodies


def at(value, place):
    return reduce(operator.getitem, place, value)


def places(value, place=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*place, key)
        yield from places(value[key], (*place, key))


def is_apart(one, other):
    return any(a != b for a, b in zip(one, other, strict=False))


def rule_for(place):
    return "$" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place)


def edits(value):
    if isinstance(value, bool):
        return st.just(not value)
    if isinstance(value, int | float):
        return st.sampled_from([value + 1, -value - 1, str(value)])
    if not isinstance(value, str):
        return st.just("x")
    marks = ["x", "é", "\\", '"'] + ([] if value.startswith("{") else [" ", "\n"])
    cuts = st.tuples(st.integers(0, len(value)), st.sampled_from(marks))
    return cuts.map(lambda cut: value[: cut[0]] + cut[1] + value[cut[0] :])


class Change(NamedTuple):
    turn: int
    place: tuple
    summary: str
    body: dict


def kinds_at(body, place):
    value = at(body, place)
    yield "remove"
    if not (value and isinstance(value, dict | list)):
        yield "edit"
    if isinstance(place[-1], int) and place[-1] > 0:
        yield "reorder"


def changes(bodies):
    options = [
        (turn, place, kind)
        for turn, body in enumerate(bodies)
        for place in places(body)
        for kind in kinds_at(body, place)
    ]

    @st.composite
    def change(draw):
        turn, place, kind = draw(st.sampled_from(options))
        body = copy.deepcopy(bodies[turn])
        parent, key = at(body, place[:-1]), place[-1]
        summary = f"{kind} {rule_for(place)}: {parent[key]}"
        if kind == "edit":
            parent[key] = draw(edits(parent[key]))
        elif kind == "remove":
            del parent[key]
        else:
            parent.insert(draw(st.integers(0, key - 1)), parent.pop(key))
        return Change(turn, place, summary, body)

    return change()


def noticed(llm, sample, bodies, change, ignore=()):
    """Whether the snapshot differs, and whether the replay misses, at the changed request."""

    def lines(last):
        for body in [*bodies[: change.turn], last]:
            post(llm.base_url, body, sample.path)
        return [line for line in llm.trace.split("\n") if line.startswith("request")]

    llm.script(SCRIPT, lenient=True, ignore=ignore, trace="t.jsonl")
    before = lines(bodies[change.turn])
    llm.replay("t.jsonl")
    after, misses = lines(change.body), list(llm.errors)
    if misses:  # the recording is still there for the request that was not changed
        llm.errors.clear()
        assert post(llm.base_url, bodies[change.turn], sample.path).status == 200
    return before != after, bool(misses)


@pytest.mark.parametrize("name", SAMPLES)
def test_any_change_alters_the_snapshot_and_misses_the_recording_unless_ignored(llm, name):
    sample = SAMPLES[name]
    bodies = bodies_of(llm, sample)

    @given(changes(bodies), st.sampled_from(["nothing", "another field", "it"]), st.data())
    def check(change, ignored, data):
        field, rules = change.place, []
        while isinstance(field[-1], int):
            field = field[:-1]
        if ignored == "it":
            assert noticed(llm, sample, bodies, change, [rule_for(field)]) == (False, False)
            return
        if ignored == "another field":
            others = [each for each in places(bodies[change.turn]) if is_apart(each, field)]
            rules = [rule_for(data.draw(st.sampled_from(others)))]
        shows, misses = noticed(llm, sample, bodies, change, rules)
        assert misses
        assert shows or re.fullmatch(f"{EMPTY}|{sample.idle}", change.summary)

    check()
