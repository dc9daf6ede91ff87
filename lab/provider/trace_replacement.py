"""Whether a scope's new trace is kept, and whether it takes the place of an older one."""

from dataclasses import dataclass

from lab.provider.recorder import Recorder
from lab.provider.replayed import Replayed
from lab.provider.source import Source
from lab.trace.format import files


@dataclass(frozen=True)
class ScopeOutcome:
    problems: list[str]  # each fails the run, even if the agent swallowed it
    note: str = ""  # what became of the trace, if it is not where it was asked for
    was_overtaken: bool = False  # another run wrote the trace's path, so this one left it alone


def is_recording(source: Source | None) -> bool:
    """Whether its trace holds real replies, which no later run could make again."""
    return bool(source and source.is_live) or isinstance(source, Replayed)


def settle(
    file: files.NewFile,
    source: Source | None,
    recorder: Recorder,
    problems: list[str],
    *,
    passed: bool,
    is_whole: bool,
) -> ScopeOutcome:
    """Commits the file, discards it, or leaves it beside the old one.

    A new trace takes the place of an older one only if the program `passed`, with no `problems`.
    One that `is_whole` may do so all the same, where neither of the two holds real traffic.
    """
    if isinstance(source, Replayed) and (
        source.is_as_recorded or source.may_hold_secret or (problems and not source.is_live)
    ):
        file.discard()
        return ScopeOutcome(problems, f"{file.shown} is as it was" if problems else "")
    old = file.replaces and files.read_if_trace(file.replaces)
    is_real = is_recording(source) or bool(old and old.header.source == "record")
    if is_real and file.is_overtaken():
        file.close()
        note = f"another run wrote {file.shown} meanwhile, so this run's trace is in {file.path}"
        return ScopeOutcome(problems, note, was_overtaken=True)
    if not (passed and not problems) and (is_real or not is_whole):
        why = "the run failed"
    elif is_real and old and old.bill().turns and (why := _lack_of_success(recorder)):
        problems = [*problems, f"{why}, so the new trace is of no use"]
    else:
        file.commit()
        return ScopeOutcome(
            problems, f"updated {file.shown}" if isinstance(source, Replayed) else ""
        )
    file.close()
    if file.replaces:
        note = f"{why}, so {file.shown} is as it was. The new trace is in {file.path}"
        return ScopeOutcome(problems, note)
    return ScopeOutcome(problems, f"{why}; its trace is in {file.path}")


def _lack_of_success(recorder: Recorder) -> str:
    if not any(recorder.succeeded.values()):
        return "no request succeeded"
    return "" if recorder.succeeded.get("reply", True) else "no request to the model succeeded"
