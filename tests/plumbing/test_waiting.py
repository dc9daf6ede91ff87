import os
import signal
import subprocess
import sys

import psutil
import pytest

from lab.dialects import vendors
from lab.plumbing.waiting import what_it_waits_for
from tests.kit import started, until

LISTENS = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(flush=True); s.accept()"
SERVER = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-S", "-c", LISTENS]
READER = ["sh", "-c", "echo; cat; true"]
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/syscall"), reason="it needs /proc")


def said_after_timeout(command):
    with started("exec", "plan", "--timeout", 1, "--", *command, stdin=subprocess.PIPE) as child:
        return child.stderr.read()


@on_linux
def test_a_program_that_timed_out_on_stdin_is_not_asked_about_its_base_url():
    said = said_after_timeout(READER)
    assert "waiting for input on stdin" in said
    assert "OPENAI_BASE_URL" not in said


def test_a_helper_that_reads_a_pipe_is_not_taken_to_wait_for_the_user():
    assert "OPENAI_BASE_URL" in said_after_timeout(["sh", "-c", "sleep 30 | cat"])


def test_a_server_that_nobody_called_is_named_at_ctrl_c():
    with started("exec", "plan", "--", *SERVER) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert "listening on a port" in child.stderr.read()
        assert child.wait() == 130


def test_a_program_that_has_ended_waits_for_nothing():
    with subprocess.Popen(["true"]) as child:
        until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
        assert what_it_waits_for(child.pid) == ""
    assert what_it_waits_for(child.pid) == ""


def test_a_coding_agent_keeps_its_own_hint():
    assert vendors.hint(["opencode"], [], False, waited_for="clients").startswith("OpenCode needs")
    hint = vendors.hint(["codex"], [], False, waited_for="input")
    assert "stdin" in hint and "Codex does not read" in hint
