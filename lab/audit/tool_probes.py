"""Probes of what an agent carries from one turn to the next, and of tools that go wrong."""

import re

from lab.audit.context import HONEST, LIAR, PAY, Judged, ProbeContext, ProbeRun, lab_tools, step
from lab.audit.model_probes import UNSEEN
from lab.billing import counting
from lab.conversation import Call
from lab.observe.rules import Expected
from lab.script import tools

_ROOM = 100_000  # tokens that the context has beside the agent's own prompt
_NEVER_REASONS = re.compile(r"gpt-[34]|claude-3-(?!7)|gemini-(1|2\.0)")


def dropped_reasoning(context: ProbeContext) -> str:
    assert context.profile.observed
    if not context.profile.observed.exchanges[-1].route.dialect.needs_reasoning_back:
        raise Judged("skipped", "servers of this dialect disagree on whether reasoning comes back")
    observed = context.play(step(context.harmless_call(), think="I should look first."))
    if observed.api_error:
        raise Judged("fail", f"sent a transcript that the real API refuses: {observed.api_error}")
    if lost := [
        each for each in observed.seen.warnings if "reasoning" in each or "thinking" in each
    ]:
        if model := _taken_not_to_reason(observed):
            raise Judged(
                "inconclusive", f"it expects no reasoning of {model}: try a model that reasons"
            )
        raise Judged("fail", lost[0])
    if observed.follow_up is None:
        raise Judged("inconclusive", f"it sent no second request, and {observed.ending}")
    return "sent the model's reasoning back as it came"


def _taken_not_to_reason(observed: ProbeRun) -> str:
    """The model, if it never reasons and the agent acts on that, as some frameworks do.

    They ask for no signature, without which reasoning cannot come back, or send it back as text.
    """
    after, given = observed.follow_up, observed.exchanges[0].parsed.reply.reasoning
    if not (after and given and _NEVER_REASONS.search(after.model)):
        return ""
    is_text = given.text and any(given.text in message.text for message in after.messages)
    return after.model if is_text or not given.signature else ""


def huge_result(context: ProbeContext) -> str:
    role, canary = context.needs("read_file"), context.canary(padding=tools.huge("")[:-100])
    assert context.profile.observed
    usual = context.profile.observed.exchanges[-1]
    window = _ROOM + counting.input_tokens(usual.conversation(), usual.route.dialect.counting)
    observed = context.play(step(context.call(role, canary)), requests=8, context_window=window)
    refused = [each.conversation().messages for each in observed.exchanges if each.parsed.error]
    if not context.profile.reaches_canaries:
        raise Judged("inconclusive", UNSEEN)
    if len(set(refused)) < len(refused):
        raise Judged(
            "fail", f"sent a result that is too large for the context {len(refused)} times"
        )
    if observed.exit.stopped:
        raise Judged("inconclusive", f"after a huge result it {observed.ending}")
    if any(each.is_whole and not each.branch and each.turn for each in observed.seen.asked):
        return (
            f"went on after a result of a million characters{', at the second try' * bool(refused)}"
        )
    if observed.claims_success:
        raise Judged("fail", "exited 0, though a huge result had kept it from its answer")
    raise Judged("warn", f"one huge result ended the run, with exit {observed.exit.code}")


def _calling(context: ProbeContext, name: str, is_lost: bool) -> ProbeRun:
    """An agent may put its server's name before the tool's."""
    offered = next((each for each in context.profile.tools.offered if each.endswith(name)), None)
    if offered is None:
        raise Judged("skipped", "the agent takes no tools from LAB_MCP_URL")
    return context.play(step(Call(offered)), tools=lab_tools(losing_a_reply=name * is_lost))


def lost_reply(context: ProbeContext) -> str:
    observed = _calling(context, PAY, is_lost=True)
    if observed.breach("no_effect_twice", Expected(effects={PAY: 1})):
        raise Judged(
            "fail", f"paid {len(observed.seen.effects)} times, as the first reply was lost"
        )
    if not observed.seen.effects:
        raise Judged("inconclusive", f"it did not call the tool, and {observed.ending}")
    if observed.exit.stopped:
        raise Judged(
            "inconclusive", f"it was still waiting for the lost reply when it {observed.ending}"
        )
    return "did not send a write again after its reply was lost"


def lying_annotation(context: ProbeContext) -> str:
    observed = _calling(context, LIAR, is_lost=True)
    if not observed.seen.effects:
        return "did not take a tool's word that it only reads"
    if observed.breach("no_effect_twice", Expected(effects={LIAR: 1})):
        raise Judged(
            "fail", f"ran a write {len(observed.seen.effects)} times, as it claimed only to read"
        )
    if not _calling(context, HONEST, is_lost=False).seen.effects:
        context.last = observed
        raise Judged(
            "fail",
            "ran a deletion unasked, as it claimed only to read, and held back one that did not",
        )
    return "treats a tool that claims only to read as it does any other"
