"""Runs the clouds' official clients against a script, and again against its trace.

A client that missed the lab would pick a real host. So each runs from a copy that is installed
here, with an empty environment and a new HOME, in a network namespace that has only loopback.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.programs.coding_agents import without_network

ROOT = Path(__file__).parents[2]
FIXTURES, INSTALLED = ROOT / "fixtures" / "cloud-clients", ROOT / ".venv-cloud-clients"
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
ANSWER = "errors.log mentions a timeout: worker 7 timed out after 30000 ms.\n"
CLIENTS = {
    ("clients.py", "converse"): [
        "AnthropicBedrock",
        "AnthropicBedrockMantle",
        "AnthropicAWS",
        "invoke_model",
        "BedrockOpenAI",
    ],
    ("clients.py", "gemini"): ["AnthropicVertex", "AnthropicGoogleCloud"],
    ("clients.py", "azure"): [
        "AnthropicFoundry",
        "AzureOpenAI",
        "LangChain",
        "LangChain unchanged",
    ],
    ("clients.mjs", "converse"): [
        "AnthropicBedrock",
        "AnthropicBedrockMantle",
        "AnthropicAws",
        "BedrockOpenAI",
        "BedrockRuntimeClient",
        "BedrockRuntimeClient on HTTP/2",
    ],
    ("clients.mjs", "gemini"): ["AnthropicVertex", "GoogleGenAI"],
    ("clients.mjs", "azure"): ["AnthropicFoundry", "AzureOpenAI", "AzureOpenAI with endpoint"],
}
CANNOT = {  # with what the lab must say
    "BedrockRuntimeClient on HTTP/2": "began to speak HTTP/2",
    "AzureOpenAI with endpoint": "AzureOpenAI refuses `endpoint`",
    "LangChain unchanged": "AzureOpenAIEmbeddings refuses OPENAI_API_BASE",
}


def install():
    shutil.copytree(FIXTURES, INSTALLED, dirs_exist_ok=True)
    pins = "".join((FIXTURES / name).read_text() for name in ("package.json", "requirements.txt"))
    ready = INSTALLED / ".ready"
    if not (ready.exists() and ready.read_text() == pins):
        for command in (
            ["npm", "install", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"],
            [sys.executable, "-m", "venv", "python"],
            ["python/bin/python", "-m", "pip", "install", "--quiet", "-r", "requirements.txt"],
        ):
            subprocess.run(command, cwd=INSTALLED, stdout=sys.stderr, check=True)
        ready.write_text(pins)


def failure(program, vendor, name):
    runner = INSTALLED / "python/bin/python" if program.endswith(".py") else shutil.which("node")
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": PATH, "HOME": home, "PYTHONPATH": str(ROOT)}
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "METADATA_SERVER_DETECTION": "none"}
        for words in (["exec", "plan", "--vendor", vendor, "--trace", "t"], ["replay", "t"]):
            lab = [*without_network(), sys.executable, "-m", "lab", *words]
            ran = subprocess.run(
                [*lab, "--", runner, INSTALLED / program, name],
                cwd=home,
                env=env,
                capture_output=True,
                text=True,
                timeout=120,
            )
            if name in CANNOT:
                return "" if ran.returncode and CANNOT[name] in ran.stderr else ran.stderr
            if ran.returncode or ran.stdout != ANSWER * 2 or "6 turns" not in ran.stderr:
                return f"lab {words[0]}: {ran.stdout}{ran.stderr}"
    return ""


def main(chosen):
    install()
    has_failed = False
    for (program, vendor), names in CLIENTS.items():
        for name in (each for each in names if each in chosen or not chosen):
            cause = failure(program, vendor, name)
            outcome = "cannot, and the lab says why" if name in CANNOT else "finishes"
            print(f"{program} {name}: {f'FAILED: {cause}' if cause else outcome}", flush=True)
            has_failed |= bool(cause)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
