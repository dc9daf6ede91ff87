"""Runs real coding agents against the lab, and replays each run elsewhere on another date.

`python -m tests.programs.coding_agents [CASE…]` installs the agents and runs the cases. The agents call out
by default, so they run only with a new environment and HOME, in a network with only loopback.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures" / "coding-agents"
INSTALLED = ROOT / ".venv-coding-agents"
TASK = "Fix the typo in greeting.txt."
FILE, BEFORE, AFTER = "greeting.txt", "Helo\n", "Hello\n"
# These are 26 hours apart, so they never have the same date.
RECORDING_ZONE, REPLAY_ZONE = "Etc/GMT+12", "Pacific/Kiritimati"


class Agent(NamedTuple):
    package: str  # its name in package.json or requirements.txt
    settings: dict[str, str]  # each file of fixtures/coding-agents/settings, and its place in HOME
    variables: dict[str, str]
    date: str = ""  # a regex for the date in its requests, if it sends one
    lab_flags: tuple[str, ...] = ()  # what `lab exec` and `lab audit` need for it


class Case(NamedTuple):
    agent: Agent
    command: str  # for a shell, since the base URL is known only under the lab. The task follows.


CODEX = Agent(
    "@openai/codex",
    {"codex.toml": ".codex/config.toml"},
    {},
    date=r"<current_date>(.+?)</current_date>",
)
OPENCODE = Agent(
    "opencode-ai",
    {"opencode.json": ".config/opencode/opencode.json"},
    {
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_PURE": "1",
        "npm_config_offline": "true",
    },
    date=r"Today's date: (\w+ \w+ \d+ \d+)",
)
GEMINI = Agent(
    "@google/gemini-cli",
    {"gemini.json": ".gemini/settings.json"},
    {"GEMINI_CLI_TRUST_WORKSPACE": "true"},
    date=r"Today's date is (\w+, \w+ \d+, \d+)",
    lab_flags=("--vendor", "gemini"),
)
MINI = Agent(
    "mini-swe-agent",
    {"mini.env": ".config/mini-swe-agent/.env"},
    {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
)

_CODEX = "codex exec --skip-git-repo-check --ephemeral -s workspace-write"
_PROVIDER = '-c model_provider=lab -c model_providers.lab.base_url="$OPENAI_BASE_URL"'
CASES = {
    "codex": Case(CODEX, f"{_CODEX} {_PROVIDER}"),
    "codex-apply-patch": Case(CODEX, f"{_CODEX} {_PROVIDER} -m gpt-5.5"),
    "codex-built-in": Case(CODEX, f'{_CODEX} -c openai_base_url="$OPENAI_BASE_URL"'),
    "opencode-openai": Case(OPENCODE, "opencode run -m openai/gpt-4.1"),
    "opencode-anthropic": Case(OPENCODE, "opencode run -m anthropic/claude-sonnet-4-5"),
    "gemini": Case(GEMINI, "gemini --approval-mode auto_edit -p"),
    "mini-swe-agent": Case(MINI, "mini -y --exit-immediately -m openai/gpt-4.1 -t"),
}


class Failure(Exception):
    """Why a case did not pass."""


def script_of(name):
    return FIXTURES / "scripts" / f"{name}.yaml"


def node_folder():
    """The folder of the Node on PATH. Exits if that is missing or too old."""
    node = shutil.which("node")
    version = subprocess.check_output([node, "--version"], text=True).strip() if node else ""
    if not version or int(re.match(r"v(\d+)", version)[1]) < 22:
        sys.exit(
            f"The coding agents need Node 22 or newer on PATH, and it has {version or 'none'}."
        )
    return Path(node).parent


def without_network():
    """The words that run a command in a new network namespace, which has only loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def search_path():
    programs = [INSTALLED / "node_modules" / ".bin", node_folder(), INSTALLED / "python" / "bin"]
    return ":".join([*map(str, programs), "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"])


def install():
    """Installs the pinned agents, unless that is done. Exits if they cannot run on this machine."""
    for program in ("unshare", "ip", "rg"):
        if not shutil.which(program, path=search_path()):
            sys.exit(
                f"The coding agents need `{program}`: install util-linux, iproute2 and ripgrep."
            )
    if subprocess.run([*without_network(), "true"], env={"PATH": search_path()}).returncode:
        sys.exit("The coding agents run only in a network namespace, and none could be made.")
    package, requirements = FIXTURES / "package.json", FIXTURES / "requirements.txt"
    pins, ready = package.read_text() + requirements.read_text(), INSTALLED / ".ready"
    if ready.exists() and ready.read_text() == pins:
        return
    print(f"Setting up {INSTALLED.name}", file=sys.stderr)
    INSTALLED.mkdir(exist_ok=True)
    shutil.copy(package, INSTALLED)
    # An install script may start its agent, and here that would have the network.
    npm = ["npm", "install", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
    pip = [INSTALLED / "python" / "bin" / "python", "-m", "pip", "install", "--quiet"]
    for command in (npm, [sys.executable, "-m", "venv", "python"], [*pip, "-r", requirements]):
        subprocess.run(command, cwd=INSTALLED, stdout=sys.stderr, check=True)
    with tempfile.TemporaryDirectory() as home:  # OpenCode's script links its binary, and starts it
        link = [*without_network(), "node", "node_modules/opencode-ai/postinstall.mjs"]
        env = {"PATH": search_path(), "HOME": home, **OPENCODE.variables}
        subprocess.run(link, cwd=INSTALLED, env=env, check=True)
    ready.write_text(pins)


def isolated(name, folder, words, *, task=TASK, zone="UTC"):
    """The keywords for `subprocess.run` that run `lab WORDS -- AGENT` for this case, isolated.

    It makes a HOME, a TMPDIR and a working folder, which is `cwd`, inside the folder.
    """
    agent, command = CASES[name]
    folder = Path(folder).resolve()
    # Agents send the working folder's own name too, so that must differ between runs.
    home, temporary, work = folder / "home", folder / "tmp", folder / f"in-{folder.name}"
    for each in (home, temporary, work):
        each.mkdir(parents=True, exist_ok=True)
    for source, place in agent.settings.items():
        (home / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(FIXTURES / "settings" / source, home / place)
    words = [*map(str, words), *(agent.lab_flags if words[0] in ("exec", "audit") else ())]
    program = ["sh", "-c", f"exec {command} {shlex.quote(task)} </dev/null"]
    env = {"PATH": search_path(), "HOME": str(home), "TMPDIR": str(temporary), "TZ": zone}
    return {
        "args": [*without_network(), sys.executable, "-m", "lab", *words, "--", *program],
        "env": env | {"LANG": "C.UTF-8", "PYTHONPATH": str(ROOT)} | agent.variables,
        "cwd": work,
        "stdin": subprocess.DEVNULL,
    }


def _change_the_file(name, folder, words, zone):
    """Runs the case in the folder. Raises Failure unless it exits 0 with the typo fixed."""
    how = isolated(name, folder, [*words, "--timeout", 180], zone=zone)
    file = how["cwd"] / FILE
    file.write_text(BEFORE)
    ran = subprocess.run(**how, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if ran.returncode or file.read_text() != AFTER:
        print(ran.stdout, file=sys.stderr)
        raise Failure(f"`lab {words[0]}` exited {ran.returncode}, and left {file.read_text()!r}")


def _date_in(trace, agent):
    found = re.search(agent.date, trace.read_text())
    if not found:
        raise Failure("the trace holds no date")
    return found[1]


def check(name, first, second, third):
    """Records the case in the first folder and replays it in the second. Raises Failure."""
    agent, trace, later = CASES[name].agent, first / "run.jsonl", third / "run.jsonl"
    record = ["exec", script_of(name), "--strict", "--ignore", "coding-agents", "--trace"]
    _change_the_file(name, first, [*record, trace], RECORDING_ZONE)
    _change_the_file(name, second, ["replay", trace], REPLAY_ZONE)
    if not agent.date:
        return "it sends no date"
    # A replay writes no trace, so one more run shows which date the agent sends in that zone.
    _change_the_file(name, third, [*record, later], REPLAY_ZONE)
    old, new = _date_in(trace, agent), _date_in(later, agent)
    if old == new:
        raise Failure(f"it sent the date {old} in both time zones")
    return f"recorded on {old}, replayed on {new}"


def main(names):
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"There is no case {unknown[0]}. The cases are {', '.join(CASES)}.")
    install()
    has_failed = False
    for name in names or CASES:
        folders = [Path(tempfile.mkdtemp(prefix=f"{name}-")) for _ in range(3)]
        try:
            line = f"pass  {check(name, *folders)}"
        except Failure as failure:
            line, has_failed = f"FAIL  {failure}; the first run is in {folders.pop(0)}", True
        print(f"{name:20}{line}", flush=True)
        for folder in folders:
            shutil.rmtree(folder)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
