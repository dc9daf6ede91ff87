"""How each vendor's SDKs find their server and their key."""

from typing import NamedTuple

from lab.dialects.routes import VERSION


class Vendor(NamedTuple):
    upstreams: tuple[str, ...]  # its names in `--upstream NAME=URL`, and in `Route.vendor`
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]  # always set to a dummy
    token_variables: tuple[str, ...] = ()  # set to a dummy if they are set at all
    url_suffix: str = ""  # what its base URLs hold of the path, and its SDKs do not add


OPENAI = Vendor(
    ("chat", "responses"),
    ("LLM_BASE_URL", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
    ("LLM_API_KEY", "OPENAI_API_KEY"),
    url_suffix=VERSION,
)
VENDORS = (
    OPENAI,
    Vendor(
        ("messages",), ("ANTHROPIC_BASE_URL",), ("ANTHROPIC_API_KEY",), ("ANTHROPIC_AUTH_TOKEN",)
    ),
)
BY_UPSTREAM = {name: vendor for vendor in VENDORS for name in vendor.upstreams}
KEY_VARIABLES = tuple(
    name for vendor in VENDORS for name in (*vendor.key_variables, *vendor.token_variables)
)


def upstream_path(name: str, base_path: str, stored_path: str) -> str:
    """Where a request goes, under an upstream whose URL has the path `base_path`."""
    base = base_path.rstrip("/")
    if stored_path.startswith("/"):
        return base.removesuffix(VERSION) + stored_path
    # A bare host leaves the version out, and so do the base URLs of some vendors.
    if not base or not (BY_UPSTREAM[name].url_suffix or base.endswith(VERSION)):
        base += VERSION
    return f"{base}/{stored_path}"
