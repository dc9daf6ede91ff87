"""With no script, drafts the happy path from the tools that the agent offers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lab import as_script
from lab.checking import values
from lab.checking.explore.happy_path import CannotExplore, require_happy_path
from lab.checking.obedience import ALL, allows
from lab.checking.runners.run import Runner, RunPlan
from lab.conversation import Conversation, Reply
from lab.dialects.wire import Request
from lab.errors import LabError, unknown
from lab.plumbing import documents
from lab.plumbing.jsontext import Object, as_object, dumps
from lab.script import load
from lab.script.respond import ScriptedTurn
from lab.script.turns import FINAL_TOOLS, Found
from lab.trace.format.exchanges import Trace

_ANSWER = "The task is done, and this is the answer."
_MAY_END_THE_TASK = re.compile(r"(?i)transfer_to|hand_?off|submit|finish|final|done|complet|exit")
_MOST_REQUESTS = 60
PLACEHOLDER = {"turns": [{"say": _ANSWER, "repeat": "forever"}]}


class Draft(NamedTuple):
    script: Object
    notices: list[str]


class _Drafter:
    """A turn policy: it calls each allowed tool once, and then answers."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed, self._served = allowed, 0
        self.offered: dict[str, bool] = {}  # with whether it was called

    def __call__(self, request: Request) -> ScriptedTurn:
        asked, self._served = request.conversation, self._served + 1
        own = [each for each in asked.tools if each.name not in FINAL_TOOLS]
        self.offered = dict.fromkeys((each.name for each in own), False) | self.offered
        has_called = any(c.name == asked.forced_tool for m in asked.messages for c in m.calls)
        due = [
            each
            for each in own
            if allows(self._allowed, each.name) and asked.tool_choice != "none"
            if asked.forced_tool in ("", each.name)
            if not (has_called if asked.forced_tool else self.offered[each.name])
        ]
        reply = _answer(asked)
        if due:
            tool = min(due, key=lambda each: bool(_MAY_END_THE_TASK.search(each.name)))
            reply, self.offered[tool.name] = Reply(calls=(values.call_to(tool),)), True
        asked.turn = sum(each.role == "assistant" for each in asked.messages)
        return ScriptedTurn(0, asked.turn, reply, (), None, Found(asked.turn), self._served)


def _answer(asked: Conversation) -> Reply:
    if final := next((each for each in asked.tools if each.name in FINAL_TOOLS), None):
        return Reply(calls=(values.call_to(final, _ANSWER),))
    form = asked.response_format
    return Reply(dumps(values.fitting(form.parameters, _ANSWER)) if form else _ANSWER)


def drafted(runner: Runner, allowed: Sequence[str], hint: str) -> Draft:
    """It is given also if the agent fails on it, so that the user can mend it."""
    model = _Drafter(allowed)
    plan = RunPlan(
        load.load(PLACEHOLDER), model=lambda _: model, max_steps=_MOST_REQUESTS, keeps_trace=True
    )
    run = next(runner([plan]), None)
    if run is None:
        raise CannotExplore("it was stopped before its first run had ended")
    if not any(each.step for each in run.requests) or run.is_runaway:
        require_happy_path(run, [], "first", hint)
    for name in (each for each in allowed if each not in (ALL, *model.offered)):
        raise LabError(f"--call: {unknown('tool', name, model.offered)}")
    written = as_script.as_script(Trace(run.events))
    script = as_object(documents.parse(written.text.encode(), "the draft").value)
    script["description"] = "Drafted from the agent's tools. Give the calls realistic arguments."
    script.pop("task", None)  # only `lab run` reads it
    notices = written.warnings
    if left := ",".join(name for name, was_called in model.offered.items() if not was_called):
        advice = f"Where hundreds of calls do no harm, add --call {left}"
        advice = "The agent ended first, so edit the script" if ALL in allowed else advice
        notices.append(f"the draft does not call {left.replace(',', ', ')}. {advice}")
    return Draft(script, notices)
