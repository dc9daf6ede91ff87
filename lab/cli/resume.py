"""`lab resume`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from lab.cli import flags
from lab.errors import LabError


def _cap(given: str | None) -> int | Literal["none"] | None:
    if given is None:
        return None
    return "none" if given == "none" else int(given)


def resume(
    run_id: Annotated[str, Argument(metavar="RUN", help="The id that `lab run` printed.")],
    approve: Annotated[bool, Option("--approve", help="Approve the waiting call.")] = False,
    reject: Annotated[str | None, Option(metavar="REASON", help="Reject the waiting call.")] = None,
    settle: Annotated[
        Literal["done", "not-done"] | None,
        Option(help="Say whether a write of unknown outcome happened."),
    ] = None,
    answer: Annotated[
        str | None, Option(metavar="JSON", help="Answer an MCP server's question, by its fields.")
    ] = None,
    workspace: Annotated[
        Path | None, Option(metavar="DIR", help="Where the run's workspace now is.")
    ] = None,
    mcp: flags.Mcp = None,
    message: Annotated[str, Option(metavar="TEXT", help="Add a user message.")] = "",
    max_turns: flags.MaxTurns = None,
    budget: flags.Budget = None,
    trace: flags.Trace = None,
    as_json: flags.Json = False,
) -> None:
    """Carry on a stopped or killed run. Limits are totals for the run."""
    from lab.cli import run_config, run_setup
    from lab.plumbing.jsontext import loads_or

    fields = None if answer is None else loads_or(answer.encode(errors="replace"), "")
    if not isinstance(fields, dict | None):
        raise LabError("""--answer takes a JSON object, such as '{"colour": "red"}'""")
    run_setup.resume(
        run_id,
        workspace,
        run_config.named_servers(mcp or ()),
        trace,
        as_json,
        lambda harness, trace, cancel: harness.resume(
            run_id,
            approve=approve,
            reject=reject,
            settle=settle,
            answer=fields,
            message=message,
            max_turns=_cap(max_turns),
            budget=budget,
            trace=trace,
            cancel=cancel,
        ),
    )
