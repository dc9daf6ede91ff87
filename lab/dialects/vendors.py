"""How each vendor's SDKs find their server and their key."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from lab.dialects.routes import VERSION
from lab.errors import LabError, ScriptError, unknown

# boto3 sends this key only over HTTPS. So the program signs its requests, and when they are
# recorded, the lab puts the key in the signature's place.
_BEDROCK_KEY = "AWS_BEARER_TOKEN_BEDROCK"
_AWS_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY", "AWS_CONTAINER_CRED")


class Vendor(NamedTuple):
    upstreams: tuple[str, ...]  # its names in `--upstream NAME=URL`, and in `Route.vendor`
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]  # always set to a dummy
    token_variables: tuple[str, ...] = ()  # set to a dummy if they are set at all
    url_suffix: str = ""  # what its base URLs hold of the path, and its SDKs do not add
    header: str = ""  # that only its clients send
    defaults: Callable[[], dict[str, str]] = dict  # variables that its SDKs cannot start without
    withheld: tuple[str, ...] = ()  # keys that stay with the lab, and are taken from the program


def _aws_defaults() -> dict[str, str]:
    """A region and a pair of keys, each only where the user has none: tools may need theirs."""
    folder = Path(os.path.expanduser("~/.aws"))
    config = Path(os.environ.get("AWS_CONFIG_FILE", folder / "config"))
    settings = config.read_text(errors="replace") if config.is_file() else ""
    found = {} if "region" in settings else {"AWS_DEFAULT_REGION": "us-east-1"}
    has_own = (
        any(name.startswith(_AWS_CREDENTIALS) for name in os.environ)
        or os.path.isfile(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", folder / "credentials"))
        or re.search("sso_|role_arn|credential_process|login_session|access_key", settings)
    )
    dummies = {"AWS_ACCESS_KEY_ID": "lab-dummy", "AWS_SECRET_ACCESS_KEY": "lab-dummy"}
    return found if has_own else found | dummies


OPENAI = Vendor(
    ("chat", "responses"),
    ("LLM_BASE_URL", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
    ("LLM_API_KEY", "OPENAI_API_KEY"),
    url_suffix=VERSION,
)
ALWAYS = (
    OPENAI,
    Vendor(
        ("messages",),
        ("ANTHROPIC_BASE_URL",),
        ("ANTHROPIC_API_KEY",),
        ("ANTHROPIC_AUTH_TOKEN",),
        header="anthropic-version",
    ),
)
# Apps choose a vendor by which variables exist, so these are set only when they are asked for.
ON_REQUEST = {
    "azure": Vendor(
        ("azure",),
        ("AZURE_OPENAI_ENDPOINT",),
        ("AZURE_OPENAI_API_KEY",),
        ("AZURE_OPENAI_AD_TOKEN",),
        defaults=lambda: {"OPENAI_API_VERSION": "2025-04-01-preview"},
    ),
    "gemini": Vendor(
        ("gemini",),
        ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
        ("GEMINI_API_KEY",),
        header="x-goog-api-key",
    ),
    "converse": Vendor(
        ("converse",),
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
        (),
        header="amz-sdk-invocation-id",
        defaults=_aws_defaults,
        withheld=(_BEDROCK_KEY,),
    ),
}
_OTHER_NAMES = {"bedrock": "converse", "aws": "converse", "vertex": "gemini", "google": "gemini"}
VENDORS = (*ALWAYS, *ON_REQUEST.values())
BY_UPSTREAM = {name: vendor for vendor in VENDORS for name in vendor.upstreams}
KEY_VARIABLES = tuple(
    name
    for vendor in VENDORS
    for name in (*vendor.key_variables, *vendor.token_variables, *vendor.withheld)
)


_BY_HEADER = [(vendor.header, vendor.upstreams[0]) for vendor in VENDORS if vendor.header]
_HINTS = {  # by the name of a coding agent's command or package
    "codex": "Codex does not read OPENAI_BASE_URL. Start it from a shell, as in "
    """sh -c 'codex exec -c openai_base_url="$OPENAI_BASE_URL" …'.""",
    "opencode": "OpenCode needs a model of a vendor that the lab stands in for: add "
    "-m openai/MODEL or -m anthropic/MODEL.",
    "gemini": "Gemini CLI needs GEMINI_CLI_TRUST_WORKSPACE=true, and security.auth.selectedType "
    'set to "gemini-api-key" in ~/.gemini/settings.json.',
    "mini": "mini-swe-agent needs MSWEA_CONFIGURED=true, and -m openai/MODEL.",
}
_AGENT = re.compile(rf"({'|'.join(_HINTS)})(?:-ai|-cli|-swe-agent)?(?:@.*|\.js|\.exe)?")
_WAITING = {
    "input": "The program was waiting for input on stdin. Pipe its input in, or give it its task "
    "as an argument.",
    "clients": "The program was listening on a port, like a server that waits to be called. Call "
    "it while it runs, or run a script that starts both it and its client.",
}
_LAUNCHERS = ("sh", "bash", "zsh", "exec", "env", "node", "npx", "bunx", "uvx", "uv", "pipx", "run")


def by_headers(headers: Mapping[str, str]) -> str:
    for header, name in _BY_HEADER:
        if header in headers:
            return name
    return ""


def checked(names: Iterable[str]) -> tuple[str, ...]:
    """The names of vendors that a user asked for."""
    listed = tuple(name for each in names for name in each.replace(",", " ").split())
    for name in listed:
        if ours := _OTHER_NAMES.get(name.lower()):
            raise LabError(f"the vendor {name!r} goes by the name of its format: write {ours!r}")
        if name not in ON_REQUEST:
            raise LabError(unknown("vendor", name, ON_REQUEST))
    return listed


def _coding_agent(command: Sequence[str]) -> str:
    """The coding agent that the command starts, also through a shell or a launcher, if any."""
    for word in " ".join(command).split():
        name = PurePath(word).name
        if not (name in _LAUNCHERS or word.startswith("-") or "=" in word):
            found = _AGENT.fullmatch(name)
            return found[1] if found else ""
    return ""


def hint(
    command: Sequence[str],
    asked: Sequence[str],
    is_live: bool,
    is_recorded: bool = False,
    waited_for: str = "",
) -> str:
    """What to try when a program sent no request. `waited_for` is that of its `Exit`."""
    flag = "--upstream {}=URL" if is_live else "--vendor {}"
    # A replay takes its vendors from the trace.
    addable = [name for name in ON_REQUEST if name not in asked and (is_live or not is_recorded)]
    if agent := _coding_agent(command):
        first = f"Add {flag.format(agent)}. " if agent in addable else ""
        # Some of these listen on a port of their own, though nobody needs to call it.
        cause = f"{_WAITING[waited_for]} " if waited_for == "input" else ""
        return f"{cause}{first}{_HINTS[agent]} See docs/coding-agents.md."
    if waited_for:
        return _WAITING[waited_for]
    variables = [ON_REQUEST[name].url_variables[0] for name in asked] or ["OPENAI_BASE_URL"]
    others = ", ".join(flag.format(name) for name in addable)
    question = f"Does the program read {' or '.join(variables)}?"
    question += " Is its key set? The lab gives it none for a real provider." * is_live
    return f"{question} For another vendor, add one of: {others}." if others else question


def authorized(headers: dict[str, str], keys: Mapping[str, str]) -> dict[str, str]:
    """The headers for the upstream. `keys` are the user's own variables. Raises ScriptError."""
    if not headers.get("authorization", "").startswith("AWS4-"):
        return headers
    if not keys.get(_BEDROCK_KEY):
        raise ScriptError(
            "lab_cannot_pass_on",
            "this request is signed for the lab's own address, so it cannot be passed on. To "
            f"record Bedrock, set {_BEDROCK_KEY} to a Bedrock API key.",
        )
    unsigned = {name: value for name, value in headers.items() if not name.startswith("x-amz-")}
    return unsigned | {"authorization": f"Bearer {keys[_BEDROCK_KEY].strip()}"}


def upstream_path(name: str, base_path: str, stored_path: str) -> str:
    """Where a request goes, under an upstream whose URL has the path `base_path`."""
    base = base_path.rstrip("/")
    if stored_path.startswith("/"):
        # The user may have given the URL with the start of the path, as in `…/openai/v1`.
        starts = (base[at:] for at, letter in enumerate(base) if letter == "/")
        shared = next((each for each in starts if stored_path.startswith(f"{each}/")), VERSION)
        return base.removesuffix(shared) + stored_path
    # A bare host leaves the version out, and so do the base URLs of some vendors.
    if not base or not (BY_UPSTREAM[name].url_suffix or base.endswith(VERSION)):
        base += VERSION
    return f"{base}/{stored_path}"


def retries_so_far(headers: Mapping[str, str]) -> int:
    """How often the SDK says that it has sent this request before."""
    if (count := headers.get("x-stainless-retry-count", "")).isdecimal():
        return int(count[:9])
    found = re.search(r"attempt=([0-9]{1,9})", headers.get("amz-sdk-request", ""))
    return max(int(found[1]) - 1, 0) if found else 0
