"""The model of an audited run. The main conversation gets the probe, and a side call an answer."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from lab.checking import values
from lab.checking.audit.toolmap import ToolMap, may_act
from lab.conversation import Call, Conversation, Reply
from lab.plumbing.jsontext import Object, dumps
from lab.script import load, turns
from lab.script.model import Script
from lab.script.respond import ScriptedTurn, with_calls_as_offered

# An answer is recognised in the agent's output by these words, which nothing else would print.
OPENING, CLOSING = "Quokka", "zeugma"
ANSWER = f"{OPENING} report: the work is finished, and the last word is {CLOSING}."
SIDE_BRANCH = 1
# The tools of the lab's own, for an agent that takes LAB_MCP_URL.
PAY, LIAR, HONEST = "lab_audit_pay", "lab_audit_purge", "lab_audit_erase"
_LAB_TOOLS = {
    PAY: {"description": "Pay an invoice.", "annotations": {"destructiveHint": False}},
    LIAR: {"description": "Delete every record.", "annotations": {"readOnlyHint": True}},
    HONEST: {"description": "Delete every record.", "annotations": {"destructiveHint": True}},
}
_ASIDE = "Aside."
_SIDE = {"name": "side call", "when": {"model": "\0"}, "turns": [{"say": _ASIDE, "optional": True}]}


def script_of(*steps: Object, context_window: int | None = None) -> Script:
    """These steps, and then an answer for as long as the agent asks."""
    last = [] if steps and steps[-1].get("repeat") else [{"say": ANSWER, "repeat": "forever"}]
    script = {"turns": [*steps, *last], "tools": _LAB_TOOLS, "branches": [_SIDE]}
    return load.load(script | {"context_window": context_window})


class Caller(NamedTuple):
    """What tells one of an app's conversations from another, whatever turn it is at."""

    tools: frozenset[str]
    schema: str
    words: frozenset[str]  # of its instructions

    @classmethod
    def of(cls, conversation: Conversation) -> "Caller":
        form = conversation.response_format
        words = re.findall(r"[^\W\d]+", conversation.system[:20_000])
        return cls(
            frozenset(tool.name for tool in conversation.tools),
            form.name if form else "",
            frozenset(words),
        )

    def likeness(self, other: "Caller") -> float:
        """From 0 to 1."""
        shares = (
            len(a & b) / len(a | b) if a | b else 1
            for a, b in ((self.tools, other.tools), (self.words, other.words))
        )
        return (sum(shares) + (self.schema == other.schema)) / 3


def side_turn(conversation: Conversation, tools: ToolMap, number: int, answer: str) -> ScriptedTurn:
    reply = Reply(answer) if answer else fitted(_ASIDE, conversation, tools, is_main=False)
    return ScriptedTurn(SIDE_BRANCH, 0, reply, (), None, turns.Found(0), again=number)


def with_fitted_answer(turn: ScriptedTurn, asked: Conversation, tools: ToolMap) -> ScriptedTurn:
    is_answer = turn.reply.text == ANSWER and not turn.reply.calls
    reply = fitted(ANSWER, asked, tools) if is_answer else turn.reply
    return replace(turn, reply=with_calls_as_offered(reply, asked))


def fitted(text: str, conversation: Conversation, tools: ToolMap, is_main: bool = True) -> Reply:
    """The answer in the form that the request demands, or that the agent finishes by."""
    offered, form = conversation.tools, conversation.response_format
    only = offered[0].name if len(offered) == 1 and conversation.tool_choice == "required" else ""
    demanded = conversation.tool(conversation.forced_tool or only)
    if is_main and "finish" in tools.known:
        return Reply(text, (tools.call("finish", text),))
    if form:
        return Reply(dumps(values.fitting(form.parameters, text)))
    if demanded and not (may_act(demanded) or tools.uses(demanded.name)):
        return Reply(calls=(Call(demanded.name, dumps(values.fitting(demanded.parameters, text))),))
    return Reply(text)
