"""How each vendor's SDKs find their server and their key."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from lab.dialects.routes import VERSION
from lab.errors import LabError, unknown


class Vendor(NamedTuple):
    upstreams: tuple[str, ...]  # its names in `--upstream NAME=URL`, and in `Route.vendor`
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]  # always set to a dummy
    token_variables: tuple[str, ...] = ()  # set to a dummy if they are set at all
    url_suffix: str = ""  # what its base URLs hold of the path, and its SDKs do not add
    header: str = ""  # that only its clients send
    defaults: Mapping[str, str] = {}  # variables that its SDKs cannot start without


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
        defaults={"OPENAI_API_VERSION": "2025-04-01-preview"},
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
        ("AWS_BEARER_TOKEN_BEDROCK",),
        header="amz-sdk-invocation-id",
        defaults={"AWS_DEFAULT_REGION": "us-east-1"},
    ),
}
VENDORS = (*ALWAYS, *ON_REQUEST.values())
BY_UPSTREAM = {name: vendor for vendor in VENDORS for name in vendor.upstreams}
KEY_VARIABLES = tuple(
    name for vendor in VENDORS for name in (*vendor.key_variables, *vendor.token_variables)
)


_BY_HEADER = [(vendor.header, vendor.upstreams[0]) for vendor in VENDORS if vendor.header]
_HINTS = {
    "codex": "Codex takes its base URL only from config.toml: see its recipe in the manual.",
    "gemini": "For Gemini, add --vendor gemini.",
}


def by_headers(headers: Mapping[str, str]) -> str:
    for header, name in _BY_HEADER:
        if header in headers:
            return name
    return ""


def checked(names: Iterable[str]) -> tuple[str, ...]:
    """The names of vendors that a user asked for."""
    listed = tuple(name.strip() for each in names for name in each.split(","))
    for name in listed:
        if name not in ON_REQUEST:
            raise LabError(unknown("vendor", name, ON_REQUEST))
    return listed


def hint(command: Sequence[str], asked: Sequence[str], is_live: bool) -> str:
    """What to try when a program sent no request."""
    known = next(filter(None, (_HINTS.get(PurePath(word).stem) for word in command[:3])), "")
    if known and not (asked or is_live):
        return known
    variables = [ON_REQUEST[name].url_variables[0] for name in asked] or ["OPENAI_BASE_URL"]
    flag = "--upstream {}=URL" if is_live else "--vendor {}"
    others = ", ".join(flag.format(name) for name in ON_REQUEST if name not in asked)
    question = f"Does the program read {' or '.join(variables)}?"
    return f"{question} For another vendor, add one of: {others}." if others else question


def cannot_pass_on(headers: Mapping[str, str]) -> str:
    """Why the request cannot go through a proxy, if it cannot."""
    if not headers.get("authorization", "").startswith("AWS4-"):
        return ""
    return (
        "this request is signed for the lab's own address, so it cannot be passed on. To record "
        "Bedrock, set AWS_BEARER_TOKEN_BEDROCK to a Bedrock API key."
    )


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
