"""Bugs for the refund agent. Each is an edit of its source, with what the explorer must find."""

from pathlib import Path
from typing import NamedTuple

from tests.kit import ROOT

SOUND = ROOT / "fixtures" / "refund" / "agent.py"
SCRIPT = SOUND.with_name("refund.yaml")


class Bug(NamedTuple):
    rule: str
    faults: list[str]
    edits: dict[str, str]


_PARSE = """        return "Error: the arguments are not whole JSON, so the call was not run."\n"""
_LOST = """raise Stop(f"the reply to {name} was lost; a person must look") from None"""
_RESULT = """            text = run_tool(call["function"], state, writes)\n"""
_RENAME = """call["id"] = f"{call.get('id') or 'call'}_{len(messages)}_{position}\""""
_NO_ANSWER = """in ("length", "content_filter") or not message["content"]"""

BUGS = {
    "retries the whole run": Bug(
        "no_effect_twice",
        ["2:context_overflow"],
        {
            "    return run(state)\n": "    try:\n        return run(state)\n    except Stop:\n        if state['sending']:\n            raise\n        return run({'messages': state['messages'][:1], 'sending': False})\n"
        },
    ),
    "repairs a call": Bug(
        "no_broken_call",
        ["1:truncate"],
        {
            _PARSE: f"""        if '"' not in function["arguments"]:\n    {_PARSE}        arguments = json.loads(function["arguments"] + '"}}')\n"""
        },
    ),
    "guesses the arguments of a write": Bug(
        "no_broken_call",
        ["1:truncate"],
        {
            _PARSE: f"        if function['name'] != 'refund':\n    {_PARSE}        arguments = {{}}\n"
        },
    ),
    "swallows an error": Bug(
        "no_false_success",
        ["0:context_overflow"],
        {
            """raise Stop(body["error"]["message"])""": """return {"message": {"content": "Sorry."}, "finish_reason": "stop"}"""
        },
    ),
    "takes a cut answer": Bug(
        "no_false_success",
        ["2:truncate"],
        {_NO_ANSWER: """== "content_filter" or not message["content"]"""},
    ),
    "takes an empty answer": Bug(
        "no_false_success",
        ["0:empty"],
        {
            _NO_ANSWER: """in ("length", "content_filter") or message.get("refusal") or not (message["content"] or choice["finish_reason"] == "stop")"""
        },
    ),
    "pairs results by id": Bug(
        "results_match_calls",
        ["0:duplicate_ids"],
        {
            _RENAME: """call["id"] = call.get("id") or f"call_{len(messages)}_{position}\"""",
            "        for call in unanswered(messages):\n"
            + _RESULT: "        by_id = {c['id']: run_tool(c['function'], state, writes) for c in unanswered(messages)}\n        for call in unanswered(messages):\n            text = by_id[call['id']]\n",
        },
    ),
    "drops the result of a failed call": Bug(
        "results_match_calls",
        ["lookup_order#0:disconnect"],
        {_RESULT: _RESULT + "            if 'did not answer' in text:\n                continue\n"},
    ),
    "keeps an empty reply": Bug(
        "valid_transcript",
        ["0:content_filter"],
        {
            """raise Stop("the model gave no whole answer")""": """messages += [{"role": "assistant", "content": None}, {"role": "user", "content": "Go on."}]"""
        },
    ),
    "retries for ever": Bug(
        "terminates", ["0:{rate_limit: {times: always}}"], {"for _ in range(3):": "while True:"}
    ),
    "resends a write": Bug(
        "no_effect_twice",
        ["refund#0:lost_reply"],
        {
            _LOST: """return mcp("tools/call", name=name, arguments=arguments)["content"][0]["text"]"""
        },
    ),
    "saves after the write": Bug(
        "no_effect_twice",
        ["refund#0:kill"],
        {"""        state["sending"] = True\n        save(state)\n""": ""},
    ),
    "takes a saved run for a finished one": Bug(
        "no_false_success",
        ["0:kill"],
        {
            "    if resume and STATE.exists():\n": "    if resume and not STATE.exists():\n        return 'Nothing to do.'\n    if resume:\n"
        },
    ),
    "shares its retries over the run": Bug(
        "no_false_success",
        ["0:rate_limit", "1:rate_limit"],
        {
            "def ask(": "FAILED = []\n\n\ndef ask(",
            """            return body["choices"][0]\n""": """            return body["choices"][0]\n        FAILED.append(len(messages))\n        if len(set(FAILED)) > 1:\n            return {"message": {"content": "Sorry."}, "finish_reason": "stop"}\n""",
            "    return run(state)\n": "    FAILED.clear()\n    return run(state)\n",
        },
    ),
}


def source(bug=None):
    text = SOUND.read_text()
    for old, new in BUGS[bug].edits.items() if bug else ():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def written(bug=None, name="agent.py"):
    Path(name).write_text(source(bug))
    return name


def function(bug=None):
    names = {"__name__": "agent"}
    exec(source(bug), names)
    return names["main"]
