"""Runs the required checks on one snapshot of the workspace, and keeps a record of a pass."""

import importlib.metadata
import os
import platform
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from lab.errors import clip, clip_start
from lab.harness import workspace
from lab.harness.acceptance import check_commands
from lab.plumbing import process
from lab.trace.format import files
from lab.trace.format.events import Check, CheckResult
from lab.trace.format.redact import Redactor
from lab.trace.format.settings import Settings

_SHOWN = 4000
_NOT_RUN = (126, 127)
_SIGNALLED = range(129, 160)


def run(
    root: Path,
    settings: Settings,
    cancelled: threading.Event,
    is_work: Callable[[str], bool] = lambda name: True,
) -> Check:
    """Runs all checks. One may build something, so a changed workspace gets one more round.

    In that round a check may rewrite its own reports, and any other file that is not `is_work`.
    """
    reports = check_commands.usage(root, settings.checks).reports
    now = workspace.contents(root)
    for is_last in (False, True):
        results, changed = [], set[str]()
        for command in settings.checks:
            results.append(run_one(command, root, settings.check_timeout, cancelled))
            before, now = now, workspace.contents(root)
            changed.update(workspace.changed(before, now))
        if is_last:
            changed = set(filter(is_work, changed - reports))
        if not changed or any(each.outcome != "passed" for each in results):
            return Check(digest=workspace.digest(root, now), results=results)
    cause = (
        "the workspace changed while the checks ran, so they did not pass on one snapshot: "
        + clip(ascii(sorted(changed))[1:-1])
    )
    voided = [CheckResult(each.command, "inconclusive", each.exit_code, cause) for each in results]
    return Check(digest=workspace.digest(root, now), results=voided)


def run_one(command: str, root: Path, timeout: float, cancelled: threading.Event) -> CheckResult:
    needed = check_commands.usage(root, (command,)).needs
    first = next(iter(needed), None)
    is_first_step = not re.search("[;&|\n]", command.partition(os.path.basename(first or " "))[0])
    if first and is_first_step and not (root / first).exists():  # an earlier step may make it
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


def keep_record(check: Check, root: Path, run_folder: Path, changed: tuple[str, ...]) -> Path:
    path = run_folder / "acceptance.json"
    if path.is_relative_to(root):
        state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        path = state_home / "looplab" / f"{run_folder.name}.acceptance.json"
    programs = filter(None, (shutil.which(each.command.split()[0]) for each in check.results))
    record = {
        "run_id": run_folder.name,
        "workspace": str(root),
        "digest": check.digest,
        "changed": list(changed),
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
