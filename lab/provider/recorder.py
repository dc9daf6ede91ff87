"""What a scope has seen: its problems, and if asked, its trace."""

import time
from collections.abc import Callable
from urllib.parse import parse_qsl

from lab.dialects.wire import HttpResponse
from lab.errors import LabError
from lab.provider.source import HttpRequest
from lab.trace import capture, files
from lab.trace.delta import Differ
from lab.trace.events import Event, Header
from lab.trace.redact import Redactor

_MOST_PROBLEMS = 100


class Recorder:
    """`events` are unredacted and stay in memory. Only what goes to `file` is masked."""

    def __init__(
        self,
        header: Header,
        *,
        redactor: Redactor | None = None,
        file: files.TraceFile | None = None,
        keep: bool = True,
        timed: bool = False,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self.redactor = redactor or Redactor()
        self.file = file
        self.events: list[Event] = []
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.is_recording = keep or file is not None
        self._keep = keep
        self._timed = timed
        self._report = report
        self._differ = Differ()
        self._seq = 0
        self._add(header, "r0")

    def request(self, request: HttpRequest, run_id: str) -> int:
        self.redactor.learn([*request.headers.items(), *parse_qsl(request.route.query)])
        event = self._differ.request(request.route, request.data, self._seq)
        event.headers = capture.kept(request.headers, capture.REQUEST_HEADERS)
        self._add(event, run_id)
        return event.seq

    def response(
        self, request: HttpRequest, run_id: str, seq: int, response: HttpResponse, is_live: bool
    ) -> None:
        event, route = capture.to_event(response, seq), request.route
        if is_live and route.operation == "reply":
            capture.charge(route, request.data, event)
            if response.end == "stall" and capture.parse_response(route.dialect, event).whole:
                event.end = "complete"  # the client left once it had the whole reply
            response.warnings = tuple(event.notes)
        self._add(event, run_id)

    def note(self, response: HttpResponse) -> None:
        if response.lab_error:
            self._problem(self.errors, "error", response.lab_error)
        for warning in response.warnings:
            self._problem(self.warnings, "warning", warning)

    def _problem(self, known: list[str], kind: str, text: str) -> None:
        text = self.redactor.text(text)
        if text not in known:
            if len(known) == _MOST_PROBLEMS:
                del known[_MOST_PROBLEMS // 2]  # the first ones are the likely causes
            known.append(text)
            if self._report:
                self._report(f"{kind}: {text}")

    def _add(self, event: Event, run_id: str) -> None:
        event.run_id, event.seq = run_id, self._seq
        event.time = round(time.time(), 6) if self._timed else None
        self._seq += 1
        if self._keep:
            self.events.append(event)
        if self.file:
            try:
                self.file.append(
                    files.line(event if event.seq == 0 else self.redactor.event(event))
                )
            except LabError as error:
                if event.seq == 0:
                    raise
                self.file.close()
                self.file = None
                self._problem(self.errors, "error", f"{error}; the trace stops here")
