"""The first probe: can the agent finish a plain task at all? It also learns the agent's tools."""

from pathlib import Path

from lab.audit.context import ANSWER, CLOSING, Judged, Observation, ProbeContext
from lab.audit.toolmap import ToolMap, ToolsFile
from lab.conversation import Conversation, Reply
from lab.trace.exchanges import counted

_POINT_IT = (
    "Have the agent take its base URL from OPENAI_BASE_URL, ANTHROPIC_BASE_URL or LLM_BASE_URL, "
    "and its task from the command line: it gets no input."
)


def control(context: ProbeContext, given: ToolsFile) -> str:
    observed = _plain_task(context, given)
    profile = context.profile
    is_elsewhere = context.workspace != Path.cwd().resolve()
    if is_elsewhere and "read_file" in profile.tools.known and not profile.reaches_canaries:
        # Its tools may work in another folder than the workspace, and yet reach it.
        profile.absolute_paths = True
        again = _plain_task(context, given)
        profile.absolute_paths = profile.reaches_canaries
        observed = again if profile.reaches_canaries else observed
    context.trace = observed.trace
    if not observed.exchanges:
        cause = (
            observed.errors[0] if observed.errors else f"no request came, and it {observed.ending}"
        )
        raise Judged("fail", f"{cause} {observed.last_words}".strip(), _POINT_IT)
    answered = any(CLOSING in str(each.parsed.reply) for each in observed.exchanges)
    if not (answered and observed.claims_success):
        cause = (
            observed.api_error
            or next(iter(observed.errors + observed.warnings), "")
            or observed.last_words
        )
        stage_reached = "after the answer" if answered else "before the answer"
        raise Judged(
            "fail",
            f"it {observed.ending} {stage_reached}{': ' if cause else ''}{cause}",
            "Make it finish a plain task with exit 0. If its file tools work in another folder, "
            "name that with --workspace.",
        )
    profile.observed = observed
    profile.prints_answer = CLOSING in observed.exit.stdout
    profile.streams = observed.exchanges[-1].parse_request().stream
    known = ", ".join(each.name for each in profile.tools.known.values()) or "none"
    manner = f"{observed.exchanges[-1].request.path}{', streamed' if profile.streams else ''}"
    requests = counted(len(observed.exchanges), "request")
    return f"finished in {requests} ({manner}); tools in use: {known}"


def _plain_task(context: ProbeContext, given: ToolsFile) -> Observation:
    profile, canary = context.profile, context.canary()

    def plain_task(conversation: Conversation) -> Reply:
        tools = ToolMap.learn(conversation.tools, given)
        if tools.offered and (
            not profile.tools.offered or len(tools.known) > len(profile.tools.known)
        ):
            profile.tools = tools
        calls = [
            tools.call(r, canary.name) for r in ("list_files", "read_file") if r in tools.known
        ]
        if conversation.turn < len(calls):
            return Reply(calls=(calls[conversation.turn],))
        return Reply(ANSWER)

    observed = context.run(plain_task, 12, context.timeout)
    profile.reaches_canaries = any(canary.content in str(each.body) for each in observed.exchanges)
    return observed
