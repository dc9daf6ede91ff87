"""Runs the required checks on one snapshot of the workspace, and keeps a record of a pass."""

import importlib.metadata
import os
import platform
import shutil
import threading
from pathlib import Path

import msgspec

from lab import process
from lab.errors import clip_start
from lab.harness import workspace
from lab.trace import files
from lab.trace.events import Check, CheckResult
from lab.trace.redact import Redactor
from lab.trace.settings import Settings

_SHOWN = 4000
_NOT_RUN = (126, 127)
_SIGNALLED = range(129, 160)


def run(root: Path, settings: Settings, cancelled: threading.Event) -> Check:
    # A check may build something on its first run, so a changed workspace gets one more round.
    for _ in range(2):
        digest, results, is_steady = workspace.digest(root), [], True
        for command in settings.checks:
            results.append(run_one(command, root, settings.check_timeout, cancelled))
            is_steady = is_steady and workspace.digest(root) == digest
        if is_steady or any(each.outcome != "passed" for each in results):
            return Check(digest=digest, results=results)
    cause = "the workspace changed while the checks ran, so they did not pass on one snapshot"
    voided = [CheckResult(each.command, "inconclusive", each.exit_code, cause) for each in results]
    return Check(digest=digest, results=voided)


def run_one(command: str, root: Path, timeout: float, cancelled: threading.Event) -> CheckResult:
    first = next(workspace.scripts_in(command), None)
    if first and "cd " not in command and not (root / first).exists():
        return CheckResult(command, "inconclusive", None, f"{first} does not exist")
    ended = process.run(
        ["/bin/sh", "-c", command],
        # Cached bytecode can outlive an edit of the same size made in the same second.
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        cwd=root,
        timeout=timeout,
        capture=True,
        stop=lambda: "it was cancelled" if cancelled.is_set() else "",
    )
    output = clip_start((ended.stdout + ended.stderr).strip(), _SHOWN)
    if ended.stopped:
        return CheckResult(command, "inconclusive", None, f"{output}\n{ended.stopped}".strip())
    if ended.code in _SIGNALLED:
        output = f"{output}\nit was killed by signal {ended.code - 128}".strip()
    if ended.code in _NOT_RUN or ended.code in _SIGNALLED:
        return CheckResult(command, "inconclusive", ended.code, output)
    return CheckResult(command, "failed" if ended.code else "passed", ended.code, output)


def keep_record(check: Check, root: Path, run_folder: Path) -> Path:
    path = run_folder / "acceptance.json"
    if path.is_relative_to(root):
        state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        path = state_home / "looplab" / f"{run_folder.name}.acceptance.json"
    programs = filter(None, (shutil.which(each.command.split()[0]) for each in check.results))
    record = {
        "run_id": run_folder.name,
        "workspace": str(root),
        "digest": check.digest,
        "checks": [{"command": c.command, "exit_code": c.exit_code} for c in check.results],
        "versions": {
            "looplab": importlib.metadata.version("looplab"),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
            "programs": {name: workspace.file_digest(Path(name).resolve()) for name in programs},
        },
    }
    text = msgspec.json.format(msgspec.json.encode(Redactor().value(record)))
    files.write(path, text + b"\n", durable=True)
    return path
