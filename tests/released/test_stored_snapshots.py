import os
import subprocess
import sys

from tests.released import copied


def test_snapshots_pass_unchanged():
    for name in ("programs", "traces", "snapshots"):
        copied(name, name)
    plugins = ["-p", "looplab", "-p", "syrupy"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *plugins]
    ran = subprocess.run(command, cwd="snapshots", env=env, capture_output=True, text=True)
    assert ran.returncode == 0 and "37 passed" in ran.stdout, ran.stdout + ran.stderr
