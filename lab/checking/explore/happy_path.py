"""Whether an agent can be explored: with no fault, it must finish, by the same steps each time."""

from collections import Counter

from lab.checking.findings import Finding
from lab.checking.ledger import Ledger
from lab.errors import LabError, clip_start
from lab.provider.scope import NO_REQUEST

_READS_INPUT = "It reads stdin: give its lines as `input` in the script's `agent` block."


class CannotExplore(LabError):
    """The agent's happy path does not work, or a schedule no longer fits it."""


def require_happy_path(run: Ledger, judged: list[Finding], which: str, hint: str) -> None:
    output = run.output
    if not run.requests:
        if "EOFError" in output:
            hint = _READS_INPUT
        elif run.exit.stopped and not run.exit.timed_out:
            hint = ""
        errors = [each for each in run.errors if "never played" not in each]  # that only follows
        cause = "\n".join(errors) or f"{NO_REQUEST}, and it {run.ending}. {hint}".strip()
    elif run.errors or not run.claims_success:
        cause = "\n".join(run.errors) or f"it {run.ending}"
    elif run.check and (failed := [each for each in judged if each.rule == "check"]):
        cause, output = failed[0].detail, f"{run.check.stdout}{run.check.stderr}".strip()
    else:
        return
    printed = f"\nIt printed:\n{clip_start(output, 2000)}" if output else ""
    raise CannotExplore(f"the {which} run with no fault failed: {cause}{printed}")


def steps_apart(first: Ledger, second: Ledger) -> str:
    once, twice = (
        Counter(e.step.for_any_caller for e in r.steps if e.step) for r in (first, second)
    )
    steps = (once - twice) + (twice - once)
    return next((f"{each} came {once[each]} and then {twice[each]} times" for each in steps), "")
