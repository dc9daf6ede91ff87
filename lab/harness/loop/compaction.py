"""Makes a transcript shorter. It drops whole turns, and then clips the results of the last."""

from collections.abc import Sequence

from lab.billing import tokens
from lab.conversation import Message
from lab.errors import clip
from lab.harness.loop import clipping, prompt
from lab.harness.loop.actions import Action, WriteHandoff
from lab.harness.loop.state import State
from lab.trace.format.events import Compaction

SUMMARY = "Earlier turns were dropped to save space. The last calls in them:"


def when_full(state: State) -> Action | None:
    limit = state.settings.context_limit
    if limit is None or prompt.size(state) <= limit:
        return None
    if state.settings.context_reset:
        return _dropping(state, len(state.messages))
    starts = _turn_starts(state.messages)
    floor = prompt.size(state, [])
    fits = (i for i in starts if prompt.size(state, state.messages[i:]) <= (floor + limit) // 2)
    dropping = _dropping(state, next(fits, starts[-1] if starts else 0))
    return dropping or _clipping(state, (limit - floor) / 2 / max(prompt.size(state) - floor, 1))


def halve(state: State) -> Action | None:
    """Shortens a prompt that the provider found too long. None if nothing is left to give up."""
    starts = _turn_starts(state.messages)
    return _dropping(state, starts[len(starts) // 2]) if len(starts) > 1 else _clipping(state, 0.25)


def _clipping(state: State, share: float) -> Compaction | None:
    longest = max((len(each.text) for each in state.messages if each.role == "tool"), default=0)
    width = max(int(longest * share), clipping.LEAST)
    return (
        Compaction(dropped=0, summary=state.summary, clipped_to=width) if width < longest else None
    )


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant"]


def _dropping(state: State, count: int) -> Action | None:
    if not any(message.role == "assistant" for message in state.messages[:count]):
        return None
    gone = [*state.dropped, *state.messages[:count]]
    parts = [f"Earlier, the user said: {m.text}" for m in gone if m.role == "user"]
    if not state.settings.context_reset:
        allowance = (state.settings.context_limit or prompt.size(state)) // 6
        parts.append("\n".join([SUMMARY, *_last_calls(gone, allowance)]))
    event = Compaction(dropped=count, summary="\n\n".join(parts))
    return WriteHandoff(event) if state.settings.handoff else event


def _last_calls(gone: Sequence[Message], allowance: int) -> list[str]:
    results = {
        m.call_id: " ".join(clip(m.text, 501)[:500].split()) for m in gone if m.role == "tool"
    }
    lines: list[str] = []
    for call in reversed([call for message in gone for call in message.calls]):
        line = f"- {call.name} {clip(call.arguments, 40)} gave: {clip(results[call.id], 80)}"
        allowance -= tokens.count(line)
        if allowance < 0:
            break
        lines.append(line)
    return lines[::-1]
