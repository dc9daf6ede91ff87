"""`lab mcp -- COMMAND`: stands between a client and a real stdio server, and reports its calls."""

import contextlib
import http.client
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import psutil

from lab.errors import LabError
from lab.plumbing import jsontext, limits
from lab.plumbing.jsontext import Object, as_object, as_objects, as_text

_SECONDS_TO_FINISH = 2
_INTERNAL_ERROR = -32603


def run(command: Sequence[str]) -> int:
    url = _tool_url()
    # The server must not report the same calls itself.
    env = {name: value for name, value in os.environ.items() if name != "LAB_TOOL_URL"}
    try:
        if not url:
            os.execvp(command[0], list(command))
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
    except OSError as error:
        raise LabError(f"cannot run {command[0]!r}: {error.strerror}") from None
    proxy = _Proxy(url, server)
    threading.Thread(target=proxy.pass_requests, daemon=True).start()
    responses = threading.Thread(target=proxy.pass_responses, daemon=True)
    responses.start()
    code = server.wait()
    responses.join(_SECONDS_TO_FINISH)
    return code if code >= 0 else 128 - code


def _tool_url() -> str:
    """MCP clients start a server with few variables, so the agent's own are looked at too."""
    for process in (psutil.Process(), *psutil.Process().parents()):
        with contextlib.suppress(psutil.Error, OSError):
            variables = process.environ()
            if "LAB_WARM_RUNS" in variables:  # a forked run shows only its parent's variables
                return Path(variables["LAB_WARM_RUNS"], str(process.pid)).read_text()
            if "LAB_TOOL_URL" in variables:
                return variables["LAB_TOOL_URL"]
    return ""


class _Proxy:
    def __init__(self, url: str, server: subprocess.Popen[bytes]) -> None:
        self._url, self._server = urlsplit(url), server
        self._open: dict[str, Object] = {}  # the report of each call, by the id of its request
        self._writing = threading.Lock()

    def pass_requests(self) -> None:
        assert self._server.stdin
        # A buffer of its own, since Python cannot exit while a thread waits on that of sys.stdin.
        with (
            contextlib.suppress(OSError),
            self._server.stdin,
            open(0, "rb", closefd=False) as lines,
        ):
            for line in lines:
                if not self._fails_at_its_start(as_object(jsontext.loads_or(line, None))):
                    _send(self._server.stdin, line)
        try:
            self._server.wait(_SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            self._server.kill()

    def _fails_at_its_start(self, message: Object) -> bool:
        if message.get("method") != "tools/call" or "id" not in message:
            return False
        params = as_object(message.get("params"))
        arguments = as_object(params.get("arguments"))
        report: Object = {"name": as_text(params.get("name")) or "?", "id": os.urandom(8).hex()}
        report["arguments"] = (
            arguments if len(jsontext.encode(arguments)) < limits.TOOL_REPORT_BYTES // 2 else {}
        )
        if reason := self._report(report | {"phase": "start"}):
            result: Object = {"content": [{"type": "text", "text": reason}], "isError": True}
            self._answer(message, {"result": result | {"resultType": "complete"}})
        else:
            self._open[repr(message["id"])] = report
        return bool(reason)

    def pass_responses(self) -> None:
        for line in self._server.stdout or ():
            message, reason = as_object(jsontext.loads_or(line, None)), ""
            if "method" not in message and (
                report := self._open.pop(repr(message.get("id")), None)
            ):
                result = as_object(message.get("result"))
                has_run = "content" in result and not result.get("isError")
                text = "".join(
                    as_text(each.get("text")) for each in as_objects(result.get("content"))
                )
                end = (
                    {"result": text[: limits.TOOL_REPORT_BYTES // 16]}
                    if has_run
                    else {"phase": "failed"}
                )
                reason = self._report(report | end)
            if reason:
                self._answer(message, {"error": {"code": _INTERNAL_ERROR, "message": reason}})
            else:
                with self._writing:
                    _send(sys.stdout.buffer, line)

    def _answer(self, to: Object, outcome: Object) -> None:
        with self._writing:
            _send(
                sys.stdout.buffer,
                jsontext.encode({"jsonrpc": "2.0", "id": to["id"]} | outcome) + b"\n",
            )

    def _report(self, body: Object) -> str:
        """Gives the lab's reason if the call must fail."""
        with contextlib.closing(http.client.HTTPConnection(self._url.netloc)) as connection:
            try:
                connection.request(
                    "POST", self._url.path, jsontext.encode(body | {"source": "mcp"})
                )
                response = connection.getresponse()
            except (OSError, http.client.HTTPException):
                return ""  # the run is over
            return "" if response.status == 200 else response.read().decode(errors="replace")


def _send(stream: IO[bytes], line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        stream.write(line)
        stream.flush()
