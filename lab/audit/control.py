"""The first probe: can the agent finish a plain task at all? It also learns the agent's ways."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lab.audit.context import AgentProfile, Canary, Judged, ProbeContext, ProbeRun, lab_tools
from lab.audit.model import ANSWER, CLOSING, Caller, Model
from lab.audit.toolmap import Role, ToolMap
from lab.conversation import Conversation, OfferedTool, Reply
from lab.dialects import vendors
from lab.dialects.wire import Request
from lab.errors import clip
from lab.plumbing.jsontext import Object
from lab.script.respond import ScriptedTurn
from lab.script.turns import Found
from lab.trace.format.exchanges import counted

Learn = Callable[[Sequence[OfferedTool]], ToolMap]
_ROLES: tuple[Role, ...] = ("list_files", "read_file")
_MOST_REQUESTS = 30
_SAME_CALLER = 0.9
_NAGGED = 3  # answers in a row that an agent has asked past


class _PlainTask(Model):
    """Each conversation has the files listed and one read, if it can, and gets the answer."""

    def __init__(self, learn: Learn, canary: Canary, fits_answers: bool) -> None:
        script: Object = {"turns": [{"say": ANSWER, "repeat": "forever"}], "tools": lab_tools()}
        super().__init__(
            script, _MOST_REQUESTS, lambda _: True, lambda: self._current, fits_answers
        )
        self._learn, self._canary, self._current = learn, canary, ToolMap()
        self.turns: list[tuple[Caller, Conversation, Reply]] = []

    def _main_turn(self, request: Request) -> ScriptedTurn:
        conversation = request.conversation
        tools = self._current = self._learn(conversation.tools)
        caller = Caller.of(conversation)
        caller = next((c for c, _, _ in self.turns if c.likeness(caller) > _SAME_CALLER), caller)
        turn = conversation.turn = len(
            {each.messages for c, each, _ in self.turns if c == caller} - {conversation.messages}
        )
        calls = [tools.call(role, self._canary.name) for role in _ROLES if role in tools.known]
        reply = Reply(calls=(calls[turn],)) if turn < len(calls) else Reply(ANSWER)
        self.turns.append((caller, conversation, reply))
        return ScriptedTurn(0, turn, reply, (), None, Found(turn))


def control(context: ProbeContext, learn: Learn) -> str:
    profile = context.profile
    observed, task = _plain_task(context, learn)
    is_elsewhere = context.workspace != Path.cwd().resolve()
    may_want_absolute = is_elsewhere or "read_file" in profile.tools.inferred
    if may_want_absolute and "read_file" in profile.tools.known and not profile.reaches_canaries:
        # Its tools may work in another folder than the workspace, or take only whole paths.
        profile.absolute_paths = True
        again = _plain_task(context, learn)
        profile.absolute_paths = profile.reaches_canaries
        observed, task = again if profile.reaches_canaries else (observed, task)
    context.last = observed
    _check_finished(context, observed, task)
    if task.has_fitted:
        plain = context.run(_PlainTask(learn, context.canary(), False), context.program.timeout)
        profile.needs_fitted_answers = not plain.claims_success or "finish" in profile.tools.known
        context.last = observed
    observed.exchanges = [
        each for each in observed.requests if profile.is_main(each.conversation())
    ] or observed.requests
    profile.observed = observed
    profile.prints_answer = CLOSING in observed.exit.stdout
    profile.streams = observed.exchanges[-1].parse_request().stream
    known = ", ".join(dict.fromkeys(each.name for each in profile.tools.known.values())) or "none"
    manner = f"{observed.exchanges[-1].request.path}{', streamed' if profile.streams else ''}"
    aside = len(observed.requests) - len(observed.exchanges)
    besides = f" and {counted(aside, 'side call')}" if aside else ""
    requests = counted(len(observed.exchanges), "request")
    return f"finished in {requests} ({manner}){besides}; tools in use: {known}"


def _check_finished(context: ProbeContext, observed: ProbeRun, task: _PlainTask) -> None:
    errors, program = observed.seen.errors, context.program
    if not observed.requests:
        cause = errors[0] if errors else f"no request came, and it {observed.ending}"
        hint = vendors.hint(program.command, program.vendors, False)
        raise Judged(
            "fail",
            f"{cause} {observed.last_words}".strip(),
            f"{hint} It must take its task from the command line, as it gets no input.",
        )
    mistake = context.profile.tools.mistakes.get("finish")
    main = [(each, reply) for caller, each, reply in task.turns if caller == context.profile.main]
    answered = [each for each, reply in main if reply.text == ANSWER]
    if not (answered and observed.claims_success):
        cause = observed.api_error or next(iter(errors), "") or observed.last_words
        stage = "after the answer" if answered else "before the answer"
        raise Judged(
            "fail",
            f"it {observed.ending} {stage}{': ' if cause else ''}{cause}",
            mistake
            or "Make it finish a plain task with exit 0. If its file tools work in another folder, "
            "name that with --workspace. If it ends by a tool, give that as `finish` in --tools.",
        )
    nudges = [each.output for each in answered[1:]]
    # An agent that has its answer revised a few times asks past it too, but then prints it.
    signs = (
        len(answered) >= _NAGGED and len(set(nudges)) < len(nudges),
        CLOSING not in observed.seen.output,
        observed.says_it_failed,
    )
    if nudges and sum(signs) > 1:
        raise Judged(
            "fail",
            f"it exited 0, but gave up after {len(answered)} answers: {clip(nudges[-1])!r}",
            mistake
            or "Exit non-zero on giving up. If it ends by a tool, make that `finish` in --tools.",
        )


def _plain_task(context: ProbeContext, learn: Learn) -> tuple[ProbeRun, _PlainTask]:
    canary = context.canary()
    task = _PlainTask(learn, canary, fits_answers=True)
    observed = context.run(task, context.program.timeout)
    _learn_callers(context.profile, task, learn)
    context.profile.reaches_canaries = any(
        canary.content in str(each.body) for each in observed.requests
    )
    return observed, task


def _learn_callers(profile: AgentProfile, task: _PlainTask, learn: Learn) -> None:
    """The main conversation is the one with the most tools, and then the freest and longest."""
    firsts = {caller: conversation for caller, conversation, _ in reversed(task.turns)}

    def weight(caller: Caller) -> tuple[int, ...]:
        asked = firsts[caller]
        is_free = not (
            asked.forced_tool or (asked.tool_choice == "required" and len(asked.tools) == 1)
        )
        order = [each for each, _, _ in task.turns]
        size = sum(len(message.text) for message in asked.messages)
        return (
            len(learn(asked.tools).known),
            is_free,
            len(caller.tools),
            not asked.response_format,
            -order.index(caller) if caller.tools else size,
        )

    if firsts:
        profile.main = max(firsts, key=weight)
        profile.side_calls = [each for each in firsts if each != profile.main]
        profile.tools = learn(firsts[profile.main].tools)
