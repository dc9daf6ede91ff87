"""The MCP servers of a run, and the tools that they become."""

import hashlib
import importlib.util
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from lab.dialects.client import is_tool_name
from lab.errors import LabError
from lab.plumbing import network
from lab.plumbing.jsontext import Object, as_object, as_text
from lab.redaction.credentials import Secrets
from lab.trace.format.settings import Effect, ToolSpec, as_stored

_LONGEST_NAME = 64


@dataclass(frozen=True)
class McpServer:
    """An MCP server: `command` starts one that speaks over stdio, or is the server's URL.

    Unless `trust` is set, its annotations are ignored, and every call needs approval.
    """

    name: str
    command: str | Sequence[str] = field(default=(), repr=False)
    _: KW_ONLY
    url: str = field(default="", repr=False)
    trust: bool = False
    timeout: float | None = 300
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not is_tool_name(self.name):
            raise LabError(f"MCP server {self.name!r}: a name is up to 64 letters, digits, _ and -")
        try:
            if isinstance(self.command, str) and re.match(r"(?i)https?://", self.command):
                vars(self).update(url=self.command, command=())
            elif isinstance(self.command, str):
                vars(self).update(command=shlex.split(self.command))
        except ValueError as error:
            raise LabError(f"MCP server {self.name}: its command: {error}") from None
        if bool(self.command) == bool(self.url) or (self.url and not network.http_url(self.url)):
            raise LabError(f"MCP server {self.name}: give either a command or an http(s) URL")

    def teach(self, secrets: Secrets) -> None:
        """Makes known the credentials that the server is given, in case that it quotes them."""
        secrets.learn_headers(self.headers.items())
        secrets.learn_command([*map(str, self.command), *map("=".join, self.env.items())])
        if url := network.http_url(self.url):
            network.Endpoint(url).teach(secrets)


def check(servers: Sequence[McpServer]) -> None:
    if not isinstance(servers, Sequence) or not all(isinstance(s, McpServer) for s in servers):
        raise LabError("mcp takes a list, as in: [McpServer('files', 'python server.py')]")
    for name, count in Counter(server.name for server in servers).items():
        if count > 1:
            raise LabError(f"two MCP servers are named {name!r}")
    if servers and not importlib.util.find_spec("mcp"):
        raise LabError(
            "MCP servers need the extra `mcp`. Install looplab with it, as in: pip install '.[mcp]'"
        )


def specs_of(
    offers: Iterable[tuple[McpServer, Mapping[str, Object]]],
    taken: Collection[str],
    earlier: Iterable[ToolSpec] = (),
) -> list[ToolSpec]:
    """A tool keeps the name that it had `earlier` in the run, or else its own if it can."""
    listed = {(each.name, name): (each, tools[name]) for each, tools in offers for name in tools}
    names = {(spec.server, spec.remote_name): spec.name for spec in earlier if spec.server}
    counts = Counter([*taken, *(name for _, name in listed)])
    for server, name in listed:
        if counts[name] == 1 and is_tool_name(name) and name not in names.values():
            names.setdefault((server, name), name)
    for server, name in listed:
        if (server, name) not in names:
            wanted = f"{server}_{name}" if counts[name] > 1 else name
            names[server, name] = _free_name(wanted, {*taken, *names.values()})
    return [_spec(each, names[key], tool) for key, (each, tool) in listed.items()]


def _free_name(wanted: str, taken: Collection[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", wanted)
    while name in taken or not is_tool_name(name):
        digest = hashlib.sha256(f"{wanted} {name}".encode()).hexdigest()[:8]
        name = f"{name[: _LONGEST_NAME - 9]}_{digest}"
    return name


def _spec(server: McpServer, name: str, tool: Object) -> ToolSpec:
    claims = as_object(tool.get("annotations")) if server.trust else {}
    effect: Effect = "idempotent_write" if claims.get("idempotentHint") else "unsafe_write"
    effect = "read" if claims.get("readOnlyHint") else effect
    spec = ToolSpec(
        name,
        as_text(tool.get("description") or tool.get("title")),
        {"type": "object", "properties": {}} | as_object(tool.get("inputSchema")),
        effect,
        approval=effect != "read" and claims.get("destructiveHint") is not False,
        timeout=server.timeout,
        server=server.name,
        remote_name=as_text(tool["name"]),
    )
    return as_stored(spec, f"MCP server {server.name}")
