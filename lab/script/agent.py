"""A script's `agent` block: how to start the agent, and what is expected of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(pattern=r"\S")]
Command = Text | Annotated[list[str | int], Meta(min_length=1)]

USUAL_CAP = 200  # turns, for an agent that declares no `max_turns`

Effect = Literal["read", "write", "idempotent_write"]


class OwnTool(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One of the agent's own tools."""

    effect: Effect | None = None
    function: Annotated[str, Meta(pattern=r"^[\w.]*$", description="Such as shop.pay.")] = ""


class AgentForm(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Only `lab explore` runs anything from it. A flag replaces its key."""

    command: Annotated[
        Command | None, Meta(description="A line for the shell, or a list of words.")
    ] = None
    cwd: Annotated[
        Text | None,
        Meta(description="Where commands start. By default the workspace, or this file's folder."),
    ] = None
    workspace: Annotated[Text | None, Meta(description="A folder. Each run gets a copy of it.")] = (
        None
    )
    check: Annotated[
        Text | list[Text], Meta(description="Commands that look at the world after each run.")
    ] = []
    resume: Annotated[
        Command | None, Meta(description="A command that carries on after a kill.")
    ] = None
    gives_up: Annotated[
        Text | list[Text],
        Meta(description="Output that counts as failing visibly, even with exit 0."),
    ] = []
    effects: Annotated[
        dict[str, Effect | OwnTool],
        Meta(description="For each of its own tools: read, write or idempotent_write."),
    ] = {}
    input: Annotated[str | list[str | int], Meta(description="Lines for stdin, for a chat.")] = []
    service: Annotated[
        Command | None,
        Meta(description="A server, started on $PORT for each run. `command` is then its client."),
    ] = None
    never_send: Annotated[
        Text | list[Text], Meta(description="Regexes that no request may match.")
    ] = []
    must_recover: Annotated[
        Text | list[Text], Meta(description="Kinds of fault, of which one must not end the task.")
    ] = []
    max_turns: Annotated[int, Meta(ge=1, le=10_000, description="Its own cap on turns.")] | None = (
        None
    )

    def tool(self, name: str) -> OwnTool:
        given = self.effects.get(name, OwnTool())
        return OwnTool(given) if isinstance(given, str) else given


def as_many(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given
