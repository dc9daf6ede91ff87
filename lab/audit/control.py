"""The first probe: can the agent finish a plain task at all? It also learns the agent's tools."""

from pathlib import Path

from lab.audit.stage import ANSWER, CLOSING, Judged, Seen, Stage
from lab.audit.toolmap import ToolMap, ToolsFile
from lab.conversation import Conversation, Reply
from lab.trace.record import counted

_POINT_IT = (
    "Have the agent take its base URL from OPENAI_BASE_URL, ANTHROPIC_BASE_URL or LLM_BASE_URL, "
    "and its task from the command line: it gets no input."
)


def control(stage: Stage, given: ToolsFile) -> str:
    seen = _plain_task(stage, given)
    facts = stage.facts
    is_elsewhere = stage.workspace != Path.cwd().resolve()
    if is_elsewhere and "read_file" in facts.tools.known and not facts.reaches_canaries:
        # Its tools may work in another folder than the workspace, and yet reach it.
        facts.absolute_paths = True
        again = _plain_task(stage, given)
        facts.absolute_paths = facts.reaches_canaries
        seen = again if facts.reaches_canaries else seen
    stage.trace = seen.trace
    if not seen.exchanges:
        cause = seen.errors[0] if seen.errors else f"no request came, and it {seen.ending}"
        raise Judged("fail", f"{cause} {seen.last_words}".strip(), _POINT_IT)
    answered = any(CLOSING in str(each.heard.reply) for each in seen.exchanges)
    if not (answered and seen.claims_success):
        cause = seen.refusal or next(iter(seen.errors + seen.warnings), "") or seen.last_words
        stage_reached = "after the answer" if answered else "before the answer"
        raise Judged(
            "fail",
            f"it {seen.ending} {stage_reached}{': ' if cause else ''}{cause}",
            "Make it finish a plain task with exit 0. If its file tools work in another folder, "
            "name that with --workspace.",
        )
    facts.seen = seen
    facts.prints_answer = CLOSING in seen.exit.stdout
    facts.streams = bool(seen.exchanges[-1].body.get("stream"))
    known = ", ".join(each.name for each in facts.tools.known.values()) or "none"
    manner = f"{seen.exchanges[-1].request.path}{', streamed' if facts.streams else ''}"
    return (
        f"finished in {counted(len(seen.exchanges), 'request')} ({manner}); tools in use: {known}"
    )


def _plain_task(stage: Stage, given: ToolsFile) -> Seen:
    facts, canary = stage.facts, stage.canary()

    def plain_task(conversation: Conversation) -> Reply:
        tools = ToolMap.learn(conversation.tools, given)
        if tools.offered and (not facts.tools.offered or len(tools.known) > len(facts.tools.known)):
            facts.tools = tools
        calls = [
            tools.call(r, canary.name) for r in ("list_files", "read_file") if r in tools.known
        ]
        if conversation.turn < len(calls):
            return Reply(calls=(calls[conversation.turn],))
        return Reply(ANSWER)

    seen = stage.run(plain_task, 12, stage.timeout)
    facts.reaches_canaries = any(canary.content in str(each.body) for each in seen.exchanges)
    return seen
