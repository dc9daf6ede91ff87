"""A script as it is written. The JSON Schema for editors is generated from these types."""

from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from lab.billing.prices import Prices
from lab.conversation import Finish
from lab.plumbing.jsontext import Object
from lab.script.agent import AgentForm
from lab.script.faults import KINDS, FaultOptions
from lab.script.tools import ScriptedTool

if TYPE_CHECKING:
    FaultName = str
else:
    FaultName = Literal[tuple(KINDS)]

Count = Annotated[int, Meta(ge=0, le=10**12)]
Seconds = Annotated[float, Meta(ge=0, le=3600)]
CallForm = str | dict[str, Object | str | None]
FaultForm = FaultName | dict[FaultName, FaultOptions | None]


class Pattern(Struct, forbid_unknown_fields=True):
    """A regular expression. A named group fills ${name} in `say` and in arguments."""

    regex: str


Match = str | int | Pattern | None


class When(Struct, forbid_unknown_fields=True):
    """What must hold. Each value is a substring or {regex: ...}."""

    output: Annotated[Match, Meta(description="All that came back since the last turn.")] = None
    user: Annotated[Match, Meta(description="Any user message.")] = None
    system: Match = None
    model: Match = None
    offers: Annotated[Match, Meta(description="The name of an offered tool.")] = None
    schema: Annotated[Match, Meta(description="The name of the response schema.")] = None
    unless: "When | None" = field(default=None, name="not")


class Pinned(Struct, forbid_unknown_fields=True):
    """Tokens to bill instead of the counted ones."""

    input: Count | None = None
    output: Count | None = None
    cached: Annotated[Count | None, Meta(description="The part of the input that is cached.")] = (
        None
    )
    written: Annotated[Count | None, Meta(description="The part written to the cache.")] = None


class Step(Struct, forbid_unknown_fields=True):
    """One model turn."""

    say: Annotated[object, Meta(description="Text. A mapping or list is sent as JSON.")] = None
    call: Annotated[
        CallForm | list[CallForm] | None,
        Meta(description="A tool name, {name: arguments}, or a list of these."),
    ] = None
    think: Annotated[str | None, Meta(description="Reasoning, before the rest.")] = None
    finish: Annotated[Finish, Meta(description="`pause` is Anthropic's pause_turn.")] = "stop"
    when: When | None = None
    otherwise: "Step | None" = field(default=None, name="else")
    repeat: Annotated[int, Meta(ge=1)] | Literal["forever"] = 1
    faults: Annotated[
        list[FaultForm] | FaultForm, Meta(description="What the first attempts get.")
    ] = []
    usage: Pinned | None = None
    optional: Annotated[bool, Meta(description="It need not be played.")] = False


Steps = Annotated[list[Step], Meta(min_length=1)]


class BranchForm(Struct, forbid_unknown_fields=True):
    """Turns for a sub-agent, a handoff or a side call. Branches are tried before `turns`."""

    turns: Steps
    when: Annotated[When | None, Meta(description="Without it, any request is taken.")] = None
    name: Annotated[str, Meta(description="For errors, traces and --fault NAME/TURN:KIND.")] = ""
    order: Annotated[
        Literal["history", "arrival"],
        Meta(description="`arrival` counts requests as they come, for those with no history."),
    ] = "history"


class Latency(Struct, frozen=True, forbid_unknown_fields=True):
    """Seconds before the first token, and between tokens."""

    first_token: Seconds = 0
    per_token: Seconds = 0


class CacheForm(Struct, forbid_unknown_fields=True):
    """The prompt cache, with the shortest prefix that it holds."""

    min_tokens: Count


class EmbeddingsForm(Struct, forbid_unknown_fields=True):
    """Any script answers embeddings. The first requests for them in a scope get these faults."""

    faults: list[FaultForm] | FaultForm = []


class ScriptForm(Struct, forbid_unknown_fields=True):
    """A looplab script: what the model does on each turn."""

    turns: Steps | None = None
    description: str = ""
    task: Annotated[str, Meta(description="What `lab run` asks when given no task.")] = ""
    branches: list[BranchForm] = []
    latency: Latency = Latency()
    context_window: Annotated[int, Meta(ge=1)] | None = None
    prices: Annotated[
        Prices | tuple[Decimal, Decimal, Decimal] | str | None,
        Meta(description="Dollars per million [input, cached, output], a model, or by_model."),
    ] = None
    cache: bool | CacheForm = False
    embeddings: EmbeddingsForm | None = None
    tools: Annotated[
        dict[str, ScriptedTool], Meta(description="Served over MCP, at LAB_MCP_URL.")
    ] = {}
    strict: Annotated[bool, Meta(description="All that is written must be played.")] = False
    agent: AgentForm | None = None


def json_schema() -> Object:
    def with_numbers(node: object) -> object:
        # msgspec describes a Decimal as a string, and in YAML it is written as a number.
        if isinstance(node, list):
            return [with_numbers(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get("format") == "decimal":
            return {"type": ["number", "string"], "minimum": 0}
        return {key: with_numbers(item) for key, item in node.items()}

    generated = msgspec.json.schema(ScriptForm, schema_hook=lambda _: {"$comment": "any JSON"})
    schema = {key: with_numbers(item) for key, item in generated.items()}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
