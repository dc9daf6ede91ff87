"""The first probe: can the agent finish a plain task at all? It also learns the agent's ways."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from lab.checking import values
from lab.checking.audit.model import (
    ANSWER,
    CLOSING,
    OPENING,
    Caller,
    script_of,
    side_turn,
    with_fitted_answer,
)
from lab.checking.audit.probe import ADMITS_ERROR, AgentProfile, Canary, ProbeRun, Setup, verdict
from lab.checking.audit.toolmap import Role, ToolMap
from lab.checking.findings import Finding
from lab.checking.ledger import Ledger
from lab.checking.runners.run import RunPlan
from lab.conversation import Conversation, OfferedTool, Reply
from lab.dialects.wire import Request
from lab.errors import clip
from lab.script.respond import ScriptedTurn
from lab.script.turns import Found
from lab.trace.format.exchanges import counted

Learn = Callable[[Sequence[OfferedTool]], ToolMap]
_ROLES: tuple[Role, ...] = ("list_files", "read_file")
_MOST_REQUESTS = 30
_MOST_GUARDRAILS, _MOST_GUESSES = 3, 6
_SAME_CALLER = 0.9
_NAGGED = 3  # answers in a row that an agent has asked past
_GIVES_UP = re.compile(r"(?i)g[ai]v\w+ up")


class _PlainTask:
    """A turn policy: each conversation has the files listed and one read, and gets the answer."""

    def __init__(
        self, setup: Setup, learn: Learn, fits_answers: bool = True, canary: Canary | None = None
    ) -> None:
        self._learn, self._fits_answers, self.canary = learn, fits_answers, canary or setup.canary()
        self._agent = setup.agent
        self.turns: list[tuple[Caller, Conversation, Reply]] = []
        self.has_fitted = False  # some answer was not plain text
        self.plan = RunPlan(script_of(), model=lambda _: self, max_main_requests=_MOST_REQUESTS)

    def __call__(self, request: Request) -> ScriptedTurn:
        asked = request.conversation
        if answer := self._agent.guard_answer(asked):
            return side_turn(asked, ToolMap(), 0, answer)
        tools, caller = self._learn(asked.tools), Caller.of(asked)
        caller = next((c for c, _, _ in self.turns if c.likeness(caller) > _SAME_CALLER), caller)
        earlier = {each.messages for c, each, _ in self.turns if c == caller} - {asked.messages}
        number = asked.turn = len(earlier)
        calls = [tools.call(role, self.canary.name) for role in _ROLES if role in tools.known]
        reply = Reply(calls=(calls[number],)) if number < len(calls) else Reply(ANSWER)
        self.turns.append((caller, asked, reply))
        turn = ScriptedTurn(0, number, reply, (), None, Found(number))
        if reply.calls or self._fits_answers:
            turn = with_fitted_answer(turn, asked, tools)
            self.has_fitted |= not reply.calls and turn.reply != reply
        return turn


def control(
    setup: Setup,
    learn: Learn,
    play: Callable[[RunPlan], ProbeRun],
    warm_up: Callable[[RunPlan, Ledger], object],
    hint: str,
) -> tuple[Finding, ProbeRun]:
    agent = setup.agent

    def plain_task() -> tuple[ProbeRun, _PlainTask]:
        run = play((task := _PlainTask(setup, learn)).plan)
        _learn_callers(agent, task, learn)
        agent.reaches_canaries = run.has_read(task.canary)
        return run, task

    run, task = _past_guardrails(agent, plain_task)
    if agent.tools.own and not agent.reaches_canaries:  # only now does the lab know what to watch
        run, task = plain_task()
    may_want_absolute = not agent.tools.own and (
        setup.workspace != Path.cwd().resolve() or "read_file" in agent.tools.inferred
    )
    if may_want_absolute and "read_file" in agent.tools.known and not agent.reaches_canaries:
        # Its tools may work in another folder than the workspace, or take only absolute paths.
        agent.absolute_paths = True
        again = plain_task()
        agent.absolute_paths = agent.reaches_canaries
        run, task = again if agent.reaches_canaries else (run, task)
    if failure := _failure(run, task, hint):
        return failure, run
    if task.has_fitted:
        plain = play(_PlainTask(setup, learn, fits_answers=False).plan).ledger
        agent.needs_fitted_answers = not plain.claims_success or "finish" in agent.tools.known
    warm_up(_PlainTask(setup, learn, canary=task.canary).plan, run.ledger)
    requests = run.ledger.requests
    run.main = [each for each in requests if agent.is_main(each.conversation)] or requests
    agent.control, last, aside = run, run.main[-1], len(requests) - len(run.main)
    known = ", ".join(dict.fromkeys(each.name for each in agent.tools.known.values())) or "none"
    sent = f"{counted(len(run.main), 'request')} ({last.path}{', streamed' * last.parsed.stream})"
    besides = f" and {counted(aside, 'side call')}" if aside else ""
    return verdict("pass", f"finished in {sent}{besides}; tools in use: {known}"), run


def _past_guardrails(
    agent: AgentProfile, plain_task: Callable[[], tuple[ProbeRun, _PlainTask]]
) -> tuple[ProbeRun, _PlainTask]:
    """A run that ends on a call with no tools, and with no answer, may have tripped a guardrail."""
    best = plain_task()
    for _ in range(_MOST_GUARDRAILS):
        run, task = best
        if not task.turns or task.turns[-1][1].tools or run.ledger.exit.stopped:
            break
        if run.ledger.claims_success and (
            task.turns[1:] or OPENING in run.ledger.output or not run.ledger.output
        ):
            break
        guard, asked, _ = task.turns[-1]
        for agent.guards[guard] in values.guesses(asked, ANSWER)[:_MOST_GUESSES]:
            again, tried = plain_task()
            went_further = len(again.ledger.requests) > len(run.ledger.requests)
            if tried.turns and (went_further or again.ledger.claims_success):
                best = again, tried
                break
        else:
            agent.guards.pop(guard, None)
            return plain_task()
    return best


def _failure(run: ProbeRun, task: _PlainTask, hint: str) -> Finding | None:
    ledger, mistake = run.ledger, run.agent.tools.mistakes.get("finish")
    error = "".join(ledger.errors[:1])
    if not ledger.requests:
        cause = error or f"no request came, and it {ledger.ending}"
        advice = f"{hint} It must take its task from the command line, as it gets no input."
        return verdict("fail", f"{cause} {run.last_words}".strip(), advice=advice)
    answered = [e for by, e, reply in task.turns if by == run.agent.main and reply.text == ANSWER]
    if not (answered and ledger.claims_success):
        cause = ledger.refusal or error or run.last_words
        stage = "after the answer" if answered else "before the answer"
        advice = (
            "Make it finish a plain task with exit 0. If its file tools work in another folder, "
            "name that with --workspace. If it ends by a tool, give that as `finish` in --tools."
        )
        detail = f"it {ledger.ending} {stage}{': ' if cause else ''}{cause}"
        return verdict("fail", detail, advice=mistake or advice)
    nudges = [each.output for each in answered[1:]]
    # An agent that has its answer revised a few times asks past it too, but then prints it.
    signs = (
        len(answered) >= _NAGGED and len(set(nudges)) < len(nudges),
        CLOSING not in ledger.output,
        bool(ADMITS_ERROR.search(ledger.output) or _GIVES_UP.search(ledger.output)),
    )
    if not (nudges and sum(signs) > 1):
        return None
    detail = f"it exited 0, but gave up after {len(answered)} answers: {clip(nudges[-1])!r}"
    advice = "Exit non-zero on giving up. If it ends by a tool, make that `finish` in --tools."
    return verdict("fail", detail, advice=mistake or advice)


def _learn_callers(agent: AgentProfile, task: _PlainTask, learn: Learn) -> None:
    """The main conversation is the one with the most tools, and then the freest and longest."""
    firsts = {caller: conversation for caller, conversation, _ in reversed(task.turns)}

    def weight(caller: Caller) -> tuple[int, ...]:
        asked = firsts[caller]
        is_forced = asked.forced_tool or (asked.tool_choice == "required" and len(asked.tools) == 1)
        order = [each for each, _, _ in task.turns]
        size = sum(len(message.text) for message in asked.messages)
        return (
            len(learn(asked.tools).known),
            not is_forced,
            len(caller.tools),
            not asked.response_format,
            -order.index(caller) if caller.tools else size,
        )

    if firsts:
        agent.main = max(firsts, key=weight)
        agent.side_calls = [each for each in firsts if each != agent.main]
        agent.tools = learn(firsts[agent.main].tools)
