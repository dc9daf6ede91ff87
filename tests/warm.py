"""Runs `lab` in a process forked from one that has loaded it, which saves a second each time."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lab.cli.run_setup
from lab.billing import tokens

tokens.encoding()
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "typer._adapters", "lab.report.pages"])


def _main(arguments, env, cwd, outputs):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = ["lab", *arguments]
    lab.cli.main()


def run(arguments, env, cwd):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        child = _FORKS.Process(target=_main, args=(arguments, env, cwd, outputs))
        child.start()
        child.join(300)
        child.kill()
        return subprocess.CompletedProcess(
            arguments, child.exitcode, *(p.read_text() for p in outputs)
        )
