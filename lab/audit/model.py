"""The model of an audited run. The main conversation gets the probe, and a side call an answer."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from lab.audit import values
from lab.audit.toolmap import ToolMap, may_act
from lab.conversation import Call, Conversation, Reply
from lab.dialects.wire import Request
from lab.observe.observer import Observer
from lab.plumbing.jsontext import Object, dumps
from lab.provider.scripted import Options
from lab.script import load, turns
from lab.script.respond import ScriptedTurn, with_calls_as_offered
from lab.script.schema import Pinned

# An answer is recognised in the agent's output by these words, which nothing else would print.
OPENING, CLOSING = "Quokka", "zeugma"
ANSWER = f"{OPENING} report: the work is finished, and the last word is {CLOSING}."
ASIDE = "Aside."
SIDE_BRANCH = "side call"
_USUAL_CAP = 4096  # output tokens that a reply has used when the limit cuts it off
_NEVER = {"name": SIDE_BRANCH, "when": {"model": "\0"}, "turns": [{"say": ASIDE, "optional": True}]}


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


class Model(Observer):
    def __init__(
        self,
        script: Object,
        most_steps: int,
        is_main: Callable[[Conversation], bool],
        tools: Callable[[], ToolMap],
        fits_answers: bool = True,
    ) -> None:
        super().__init__(load.load(script | {"branches": [_NEVER]}), Options(), most_steps)
        self._is_main, self._tools, self._fits_answers = is_main, tools, fits_answers
        self.has_fitted = False  # some answer was not plain text

    @property
    def is_runaway(self) -> bool:
        """Side calls and the lab's tools get more room than the main conversation."""
        main = sum(getattr(step, "branch", 1) <= 0 for step in self.steps)
        return main > self.most_steps or len(self.steps) > 3 * self.most_steps + 30

    def _turn_for(self, request: Request) -> ScriptedTurn:
        conversation = request.conversation
        if not self._is_main(conversation):
            reply = self._fitted(Reply(ASIDE), conversation, is_main=False)
            return ScriptedTurn(1, 0, reply, (), None, turns.Found(0), again=len(self.steps))
        turn = self._main_turn(request)
        if turn.reply.text == ANSWER and not turn.reply.calls:
            turn = replace(turn, reply=self._fitted(turn.reply, conversation, is_main=True))
        turn = replace(turn, reply=with_calls_as_offered(turn.reply, conversation))
        is_cut = any(fault.name == "truncate" for fault in turn.faults)
        return (
            replace(turn, usage=Pinned(output=conversation.max_tokens or _USUAL_CAP))
            if is_cut
            else turn
        )

    def _main_turn(self, request: Request) -> ScriptedTurn:
        return super()._turn_for(request)

    def _fitted(self, reply: Reply, conversation: Conversation, is_main: bool) -> Reply:
        """The answer in the form that the request demands, or that the agent finishes by."""
        if not self._fits_answers:
            return reply
        offered, form = conversation.tools, conversation.response_format
        only = (
            offered[0].name if len(offered) == 1 and conversation.tool_choice == "required" else ""
        )
        demanded = conversation.tool(conversation.forced_tool or only)
        if is_main and "finish" in self._tools().known:
            fitted = Reply(reply.text, (self._tools().call("finish", reply.text),))
        elif form:
            fitted = Reply(dumps(values.fitting(form.parameters, reply.text)))
        elif demanded and not (may_act(demanded) or self._tools().uses(demanded.name)):
            fitted = Reply(
                calls=(Call(demanded.name, dumps(values.fitting(demanded.parameters, reply.text))),)
            )
        else:
            return reply
        self.has_fitted = True
        return fitted
