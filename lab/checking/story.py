"""A run in words, line by line, and the place where two runs part."""

from collections.abc import Callable, Iterator, Sequence

from lab.checking.ledger import Ledger, Line, ModelRequest, ToolExecution, without_numbers
from lab.errors import clip, clip_start

_LONGEST = 160


def told(run: Ledger, mask: Callable[[str], str]) -> list[Line]:
    def quoted(text: str) -> str:
        return repr(clip(mask(text[:100_000]), _LONGEST))

    def of_request(each: ModelRequest) -> Iterator[Line]:
        for call, text, _ in each.results:
            what = "no result" if text is None else quoted(text)
            yield Line("agent", f"sends {what} for {call.intended.name}")
        if not each.results:
            last = "".join(message.text for message in each.conversation.messages[-1:])
            yield Line("agent", f"sends {quoted(last) if last else 'a request'}")
        if not each.step:
            yield Line("lab", f"refuses that: {each.refusal}" if each.refusal else "has no reply")
            return
        sent, parts = each.sent, [f"[{' with '.join(each.shapes)}]"] * bool(each.fault)
        parts += [f"says {quoted(sent.text)}"] if sent and (sent.text or not sent.calls) else []
        parts += (
            [f"calls {e.name} {clip(e.arguments, _LONGEST)}" for e in sent.calls] if sent else []
        )
        yield Line("model", mask(" ".join(parts)))

    def of_tool(each: ToolExecution) -> Iterator[Line]:
        what = f"{each.call.name} {'runs with' if each.ran else 'does not run for'}"
        arguments = clip(mask(each.call.arguments), _LONGEST)
        yield Line("tool", f"[{each.fault}] " * bool(each.fault) + f"{what} {arguments}")

    lines = [
        line
        for step in run.steps
        for line in (of_request(step) if isinstance(step, ModelRequest) else of_tool(step))
    ]
    said = (run.exit.stderr.strip() if run.exit.code else "") or run.exit.stdout.strip()
    last = clip_start(said.rpartition("\n")[2], _LONGEST)
    return [*lines, Line("agent", run.ending + f", after printing {last!r}" * bool(last))]


def parting(usual: Sequence[Line], now: Sequence[Line]) -> int:
    """The number of the first line that differs."""
    pairs = enumerate(zip(usual, now, strict=False))
    unlike = (at for at, (a, b) in pairs if without_numbers(a.text) != without_numbers(b.text))
    return next(unlike, min(len(usual), len(now)))


def excerpt(lines: Sequence[Line], most: int, tool: str = "") -> str:
    """The first of them, the last run of `tool`, and the last, which says how the run ended."""
    words = [f"{each.who}: {each.text}" for each in lines]
    if len(words) > most + 1:
        runs = [each for each in words[most - 1 : -1] if each.startswith(f"tool: {tool} runs ")]
        skipped = f"… {len(words) - most} more lines" + ", among them:" * bool(runs)
        words[most - 1 : -1] = [skipped, *runs[-1:]]
    return "\n".join(words)
