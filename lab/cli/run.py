"""`lab run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lab.cli import flags
from lab.errors import LabError


def _absolute(path: Path | None) -> str | None:
    return str(path.absolute()) if path else None


def run(
    task: Annotated[str | None, Argument(metavar="[TASK]", help="Else, the script's task.")] = None,
    script: Annotated[
        str | None, Option("--script", metavar="SCRIPT", help="Else, LLM_BASE_URL is asked.")
    ] = None,
    model: flags.Model = None,
    workspace: flags.Workspace = None,
    toolbox: Annotated[
        Path | None, Option(metavar="FILE.py", help="Also offer the tools that this file defines.")
    ] = None,
    max_turns: flags.MaxTurns = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest reply to ask for.")] = None,
    budget: flags.Budget = None,
    hard_budget: Annotated[bool, Option("--hard-budget", help="Never go over the budget.")] = False,
    check: Annotated[
        list[str] | None,
        Option(metavar="COMMAND", help="Must pass before the work is accepted. Repeatable."),
    ] = None,
    check_timeout: Annotated[float, flags.seconds("How long a check may take.")] = 600,
    protect: Annotated[
        list[str] | None, Option(metavar="GLOB", help="More that cannot be written. Repeatable.")
    ] = None,
    writable: Annotated[
        list[str] | None, Option(metavar="GLOB", help="All that may be written. Repeatable.")
    ] = None,
    mcp: flags.Mcp = None,
    trust: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Believe this MCP server's annotations. Repeatable."),
    ] = None,
    evaluator: Annotated[bool, Option("--evaluator", help="Have the work reviewed.")] = False,
    context_limit: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="Compact the transcript above this.")
    ] = None,
    carry_on: Annotated[
        str | None, Option(metavar="RUN", help="Start from the handoff of an earlier run.")
    ] = None,
    stream: Annotated[bool, Option("--stream", help="Ask for streamed replies.")] = False,
    idle_timeout: Annotated[
        float | None, flags.seconds("Give up an attempt after this much silence.")
    ] = None,
    fault: flags.Faults = None,
    chaos: flags.Chaos = 0,
    seed: flags.Seed = 0,
    cache: flags.Cache = False,
    trace: flags.Trace = None,
    as_json: flags.Json = False,
) -> None:
    """Carry a task through the built-in harness."""
    from lab.cli import run_config, run_setup
    from lab.script import load
    from lab.trace.format.settings import Settings

    if not script and task in load.built_in_names():
        raise LabError(f"to run that script, write: lab run --script {task}")
    if hard_budget and budget is None:
        raise LabError("--hard-budget needs --budget USD")
    if (fault or chaos or cache) and not script:
        raise LabError("--fault, --chaos and --cache need --script")
    if not all(map(str.strip, check or ())):
        raise LabError("--check needs a command")
    if script:
        load.load(script)  # a mistake in it is named by the path that the user gave
    settings = Settings(
        model=model or Settings().model,
        stream=stream,
        max_turns=None if max_turns == "none" else int(max_turns or 20),
        max_tokens=max_tokens,
        budget=budget,
        hard_budget=hard_budget,
        checks=tuple(check or ()),
        check_timeout=check_timeout,
        protect=tuple(protect or ()),
        writable=tuple(writable) if writable else Settings().writable,
        evaluator=evaluator,
        context_limit=context_limit,
        handoff=context_limit is not None,
    )
    config = run_config.RunConfig(
        script=script and load.anchored(script, Path.cwd()),
        faults=fault or [],
        chaos=chaos,
        seed=seed,
        cache=cache,
        workspace=_absolute(workspace),
        trace=_absolute(trace),
        toolbox=_absolute(toolbox),
        mcp=run_config.named_servers(mcp or ()),
        trust=trust or [],
    )
    run_setup.start(config, task, settings, idle_timeout, carry_on, as_json)
