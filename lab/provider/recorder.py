"""What a scope has seen: its problems, and if asked, its trace."""

import time
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import TypeVar
from urllib.parse import parse_qsl

from lab.dialects.wire import HttpResponse, Operation
from lab.errors import LabError, clip
from lab.plumbing import jsontext
from lab.provider.source import HttpRequest
from lab.redaction.credentials import MASK, Secrets
from lab.trace.format import bodies, capture, files
from lab.trace.format.delta import Differ
from lab.trace.format.events import Event, Header, New, Request, Response
from lab.trace.format.redact import Redactor

E = TypeVar("E", bound=Event)

_MOST_PROBLEMS = 100


def _is_success(request: HttpRequest, event: Response) -> bool:
    if not 200 <= event.status < 300:
        return False
    parsed = capture.parse_response(request.route.dialect, event)
    # A gateway's sign-in page is a 200 too.
    is_reply = parsed.whole or parsed.is_pending or parsed.reply.text or parsed.reply.calls
    return (request.route.operation != "reply" or bool(is_reply)) and not parsed.error


class Recorder:
    """`events` are unredacted and stay in memory. Only what goes to `file` is masked."""

    def __init__(
        self,
        header: Header,
        *,
        redactor: Redactor | None = None,
        file: files.NewFile | None = None,
        keep: bool = True,
        timed: bool = False,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self.redactor = redactor or Redactor()
        self.file = file
        self.events: list[Event] = []
        self.headers: dict[int, Mapping[str, str]] = {}  # as sent, by the number of the request
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.is_recording = keep or file is not None
        self.succeeded: dict[Operation, bool] = {}  # whether any did, of those that were asked
        self._is_real = header.source == "record"
        self._billed: set[str] = set()  # the ids of responses, which may be fetched again
        self._keep = keep
        self._timed = timed
        self._report = report
        self._differ = Differ()
        self._seq = 0
        self.add(header, "r0")

    def secrets_with(self, request: HttpRequest) -> Secrets:
        """All known secrets, with the credentials of this request among them."""
        secrets = self.redactor.secrets
        secrets.learn_variables()
        secrets.learn_headers(request.headers.items())
        secrets.learn_parameters(parse_qsl(request.route.query))
        return secrets

    def request(self, request: HttpRequest, run_id: str) -> int:
        secrets = self.secrets_with(request)
        data = capture.without_boundary(request.data, request.headers.get("content-type", ""))
        event = self._differ.request(request.route.path, data, self._seq)
        event.method, event.query = request.method, capture.query_of(request.route.query)
        event.headers = capture.kept(request.headers, capture.REQUEST_HEADERS)
        secrets.learn_settings(event.body)
        if request.route.dialect.role_in_pieces:
            self._keep_secrets_whole(event, request.route.dialect.history_key, data)
        if self._keep:
            self.headers[self._seq] = request.headers
        self.add(event, run_id)
        return event.seq

    def _keep_secrets_whole(self, event: Request, key: str, data: bytes) -> None:
        """A secret is not found if one of its pieces is stored as a slice of an earlier list."""
        if not all(isinstance(piece, New) for piece in event.lists.get(key, [])[1:]):
            items = jsontext.as_list(jsontext.as_object(jsontext.loads_or(data, None)).get(key))
            if self.redactor.history(key, items) != items:
                event.lists[key] = [New(item) for item in items]

    def response(
        self, request: HttpRequest, run_id: str, seq: int, response: HttpResponse, is_live: bool
    ) -> None:
        event = capture.to_event(response, seq)
        operation = request.route.operation
        is_work = operation not in ("list_models", "get_model")
        if self.file and is_work and not self.succeeded.get(operation):
            self.succeeded[operation] = _is_success(request, event)
        if is_live:
            self._charge(request, event, response.host)
        stored = self.add(event, run_id)
        if self._is_real and stored and bodies.of_response(stored) != bodies.of_response(event):
            self.warn(
                f"a reply to {request.route.path} holds a secret, which the trace has masked. A "
                f"replay gives the agent {MASK} in its place, so it misses if the agent needs the "
                "value. If it does, record with a stand-in that does not look like a key."
            )

    def _charge(self, request: HttpRequest, event: Response, host: str) -> None:
        route = request.route
        parsed = capture.parse_response(route.dialect, event)
        if event.end == "stall" and parsed.whole and route.operation == "reply":
            event.end = "complete"  # the client left once it had the whole reply
        is_awaited = bool(parsed.ids) and parsed.ids[0] not in self._billed
        if (
            route.operation in ("reply", "embed")
            or (route.operation == "retrieve" and parsed.is_background and is_awaited)
            or (request.method == "POST" and route.operation == "other" and parsed.reply.usage)
        ):
            capture.charge(route, request.data, event, host=host)
            self._billed.update(parsed.ids[:1] if event.usage else ())
        elif request.method == "POST" and route.operation == "other":
            event.cost_usd, event.guess = Decimal(0), f"the lab cannot price {clip(route.path)}"
        if event.guess and not parsed.is_pending:
            self.warn(event.guess)

    def note(self, response: HttpResponse) -> None:
        if response.lab_error:
            self.fail(response.lab_error)
        for warning in (*response.notes, *response.warnings):
            self.warn(warning)

    def fail(self, error: str) -> None:
        self._problem(self.errors, "error", error)

    def warn(self, warning: str) -> None:
        self._problem(self.warnings, "warning", warning)

    def _problem(self, known: list[str], kind: str, text: str) -> None:
        text = text if text == self.redactor.failure else self.redactor.secrets.mask(text)
        if text not in known:
            if len(known) == _MOST_PROBLEMS:
                del known[_MOST_PROBLEMS // 2]  # the first ones are the likely causes
            known.append(text)
            if self._report:
                self._report(f"{kind}: {text}")

    def add(self, event: E, run_id: str) -> E | None:
        """Gives the event as it was written to the file, if it was."""
        event.run_id, event.seq = run_id, self._seq
        event.time = round(time.time(), 6) if self._timed else None
        self._seq += 1
        if self._keep:
            self.events.append(event)
        if not self.file:
            return None
        stored = event if event.seq == 0 else self.redactor.event(event)
        if self.redactor.failure:
            self.fail(self.redactor.failure)
        try:
            self.file.append(files.line(stored))
        except LabError as error:
            if event.seq == 0:
                raise
            self.file.close()
            self.file = None
            self.fail(f"{error}; the trace stops here")
        return stored
