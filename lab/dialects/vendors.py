"""How each vendor's SDKs find their server and their key."""

import os
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from lab.dialects.routes import VERSION, VIA
from lab.dialects.wire import Route
from lab.errors import LabError, ScriptError, unknown

# boto3 sends this key only over HTTPS. So the program signs its requests, and when they are
# recorded, the lab puts the key in the signature's place.
_BEDROCK_KEY = "AWS_BEARER_TOKEN_BEDROCK"
_AWS_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY", "AWS_CONTAINER_CRED")
HTTP_2 = (
    "The lab does not speak HTTP/2. In JavaScript, give BedrockRuntimeClient "
    "`requestHandler: new NodeHttpHandler()`, from @smithy/node-http-handler."
)


class Vendor(NamedTuple):
    upstreams: tuple[str, ...]  # its names in `--upstream NAME=URL`, and in `Route.vendor`
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]  # always set to a dummy
    token_variables: tuple[str, ...] = ()  # set to a dummy if they are set at all
    url_suffix: str = ""  # what its base URLs hold of the path, and its SDKs do not add
    header: str = ""  # that only its clients send
    defaults: Callable[[], dict[str, str]] = dict  # variables that its SDKs cannot start without
    withheld: tuple[str, ...] = ()  # keys that stay with the lab, and are taken from the program
    other_urls: Mapping[str, str] = {}  # of other makers' SDKs for this cloud, each with its suffix
    unset: tuple[str, ...] = ()  # variables that a client refuses beside those that the lab sets
    has_credentials: Callable[[], bool] = bool  # other than those that are named above
    cloud: str = ""  # its name, which in lower case is its id in the price list
    obstacle: str = ""  # why one of its clients may fail before it sends anything


def _any_variable(*starts: str) -> bool:
    return any(name.startswith(starts) for name in os.environ)


def _file(variable: str, usual: str) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable, usual)))


def _aws_settings() -> str:
    config = _file("AWS_CONFIG_FILE", "~/.aws/config")
    return config.read_text(errors="replace") if config.is_file() else ""


def _has_aws_credentials() -> bool:
    return bool(
        _any_variable(*_AWS_CREDENTIALS)
        or os.path.isfile(_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
        or re.search("sso_|role_arn|credential_process|login_session|access_key", _aws_settings())
    )


def _has_google_credentials() -> bool:
    login = _file("CLOUDSDK_CONFIG", "~/.config/gcloud") / "application_default_credentials.json"
    return _any_variable("GOOGLE_APPLICATION_CRED", "GOOGLE_API_KEY") or os.path.isfile(login)


def _aws_defaults() -> dict[str, str]:
    """A region and a pair of keys, each only where the user has none: tools may need theirs."""
    names = ("AWS_REGION", "AWS_DEFAULT_REGION")  # some SDKs read only one of them
    region = os.environ.get(names[0]) or os.environ.get(names[1])
    is_in_file = not region and "region" in _aws_settings()
    found = {} if is_in_file else dict.fromkeys(names, region or "us-east-1")
    dummies = {"AWS_ACCESS_KEY_ID": "lab-dummy", "AWS_SECRET_ACCESS_KEY": "lab-dummy"}
    return found if _has_aws_credentials() else found | dummies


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
        ("AZURE_OPENAI_API_KEY", "ANTHROPIC_FOUNDRY_API_KEY"),
        ("AZURE_OPENAI_AD_TOKEN",),
        defaults=lambda: {"OPENAI_API_VERSION": "2025-04-01-preview"},
        other_urls={"ANTHROPIC_FOUNDRY_BASE_URL": "/via/azure"},
        cloud="Azure",
        # Not OPENAI_API_BASE: a client that reads only that would go to the real OpenAI.
        unset=("ANTHROPIC_FOUNDRY_RESOURCE",),
        has_credentials=lambda: _any_variable("AZURE_CLIENT_", "AZURE_API_KEY"),
        obstacle="In JavaScript, AzureOpenAI refuses `endpoint` while OPENAI_BASE_URL is set, and "
        "AnthropicFoundry refuses `resource`. Leave those out: both clients read the environment. "
        "LangChain's AzureOpenAIEmbeddings refuses OPENAI_API_BASE: pass it `base_url=None`.",
    ),
    "gemini": Vendor(
        ("gemini",),
        ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
        ("GEMINI_API_KEY",),
        header="x-goog-api-key",
        other_urls={
            "ANTHROPIC_VERTEX_BASE_URL": VERSION,
            "ANTHROPIC_GOOGLE_CLOUD_BASE_URL": "/via/gemini",
        },
        cloud="Google",
        has_credentials=_has_google_credentials,
    ),
    "converse": Vendor(
        ("converse",),
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "ANTHROPIC_BEDROCK_BASE_URL"),
        (),
        ("ANTHROPIC_AWS_API_KEY",),
        header="amz-sdk-invocation-id",
        defaults=_aws_defaults,
        withheld=(_BEDROCK_KEY,),
        other_urls={
            "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "/via/converse",
            "ANTHROPIC_AWS_BASE_URL": "/via/converse",
            "AWS_BEDROCK_BASE_URL": f"/via/converse{VERSION}",
        },
        has_credentials=_has_aws_credentials,
        cloud="AWS",
        obstacle=HTTP_2,
    ),
}
_OTHER_NAMES = {"bedrock": "converse", "aws": "converse", "vertex": "gemini", "google": "gemini"}
VENDORS = (*ALWAYS, *ON_REQUEST.values())
BY_UPSTREAM = {name: vendor for vendor in VENDORS for name in vendor.upstreams}
_KEYS = {v.upstreams[0]: (*v.key_variables, *v.token_variables, *v.withheld) for v in VENDORS}
KEY_VARIABLES = tuple(name for names in _KEYS.values() for name in names)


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
    cloud = cloud_hint(asked, flag if addable else "")
    if agent := _coding_agent(command):
        first = f"Add {flag.format(agent)}. " if agent in addable else ""
        # Some of these listen on a port of their own, though nobody needs to call it.
        cause = f"{_WAITING[waited_for]} " if waited_for == "input" else ""
        return f"{cause}{first}{_HINTS[agent]} See docs/how-to/test-a-coding-agent.md.{cloud}"
    if waited_for:
        return _WAITING[waited_for] + cloud
    variables = [ON_REQUEST[name].url_variables[0] for name in asked] or ["OPENAI_BASE_URL"]
    others = ", ".join(flag.format(name) for name in addable)
    question = f"Does the program read {' or '.join(variables)}?"
    question += " Is its key set? The lab gives it none for a real provider." * is_live
    return question + f" For another vendor, add one of: {others}." * bool(others) + cloud


def cloud_hint(asked: Sequence[str], flag: str) -> str:
    """Sentences to append, on where a cloud's client went. `flag` is how a vendor is named."""
    found = [vendor.obstacle for name, vendor in ON_REQUEST.items() if name in asked]
    for name, vendor in ON_REQUEST.items():
        if name not in asked and (vendor.has_credentials() or _any_variable(*_KEYS[name])):
            remedy = f": add {flag.format(name)}" if flag else ""
            found.append(
                f"The environment holds credentials for {vendor.cloud}, whose clients were not "
                f"pointed at the lab, so the program may have called the real service{remedy}."
            )
    return "".join(f" {each}" for each in found if each)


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


def upstream_of(route: Route, given: Container[str]) -> str:
    """JavaScript's AzureOpenAI uses OpenAI's base URL, so either upstream may be meant for it."""
    is_under_openais = route.vendor == "azure" and not route.path.startswith("/")
    is_openais = is_under_openais and route.vendor not in given and route.dialect.name in given
    return route.dialect.name if is_openais else route.vendor


def upstream_path(name: str, base_path: str, stored_path: str) -> str:
    """Where a request goes, under an upstream whose URL has the path `base_path`."""
    base, stored_path = base_path.rstrip("/"), VIA.sub("", stored_path)
    if name == "azure" and not stored_path.startswith("/"):
        stored_path = f"/openai/{stored_path}"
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
