"""The control API, with which a test runner in any language makes, reads and ends scopes."""

import codecs
import ipaddress
import re
from collections import Counter
from collections.abc import Sequence

from aiohttp import web

from lab.dialects.vendors import cloud_hint
from lab.dialects.wire import InvalidRequest
from lab.errors import LabError, unknown
from lab.plumbing import jsontext, limits
from lab.plumbing.documents import Document
from lab.plumbing.network import is_this_machine
from lab.plumbing.threads import in_thread
from lab.provider import environment
from lab.provider.control_schema import Ended, Made, Observed, ScopeForm
from lab.provider.handler import read_body
from lab.provider.replayed import ReplayOptions
from lab.provider.scope import NO_REQUEST, Scope, Tracing
from lab.provider.scope_view import ScopeView, listed
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.script import load
from lab.trace.format import files

_ID = re.compile(r"[\w.~%-]{1,200}", re.ASCII)
_NOTHING_CAME = f"{NO_REQUEST}. Does the agent use the scope's `base_url`?"


class Control:
    """Answers the control API. It takes data only: never a path, and never a function."""

    def __init__(
        self, server: Server, defaults: Options = Options(), redact: Sequence[str] = ()
    ) -> None:
        """`defaults` hold for every scope that does not say otherwise."""
        if not _is_loopback(server.host):
            raise LabError(
                f"--control serves this machine only, so it cannot listen on {server.host}"
            )
        self._server, self._defaults, self._redact = server, defaults, redact
        self._totals: Counter[str] = Counter()  # of the scopes that are gone
        # By id, the least recently used first: the scopes that were replaced, and the one in use.
        self._open: dict[str, list[Scope]] = {}
        server.control = self.handle

    async def handle(self, name: str, request: web.BaseRequest) -> web.Response:
        # A web page can reach loopback too, and these two headers give it away.
        if "origin" in request.headers or not is_this_machine(_host_of(request)):
            return _error(403, "the control API answers no web page, and no other host's name")
        if not _ID.fullmatch(name):
            return _error(400, "a scope's id is 1 to 200 letters, digits and any of . _ ~ - %")
        try:
            if request.method == "PUT":
                data = await read_body(request)
                scope = await in_thread(lambda: _scope(data, self._defaults, self._redact))
                return self._made(name, scope)
        except InvalidRequest as invalid:
            return _error(invalid.error.status, str(invalid))
        except LabError as error:
            return _error(400, str(error))
        if request.method not in ("GET", "DELETE"):
            return _error(405, "a scope takes PUT, GET and DELETE")
        scopes = self._open.pop(name, None)
        if scopes is None:
            return _error(
                404,
                f"the scope {name!r} has ended or never began, or it was forgotten as the least "
                f"recently used of {limits.OPEN_SCOPES:,}",
            )
        if request.method == "GET":
            self._open[name] = scopes
            return _json(200, await in_thread(lambda: _observed(scopes[-1])))
        self._server.remove(name)
        ended = await in_thread(lambda: _ended(scopes))
        self._totals += _counts(scopes) | Counter(error=len(ended.problems))
        return _json(409 if ended.problems else 200, ended)

    def totals(self) -> Counter[str]:
        """How many of "request", "error" and "warning" all its scopes have had."""
        return sum(map(_counts, self._open.values()), self._totals)

    def _made(self, name: str, scope: Scope) -> web.Response:
        """The errors of a scope that it replaces still fail it."""
        earlier = [each for each in self._open.pop(name, []) if each.was_used]
        self._open[name] = [*earlier[-limits.OPEN_SCOPES :], self._server.open(scope, name)]
        if len(self._open) > limits.OPEN_SCOPES:
            oldest = next(iter(self._open))
            self._totals += _counts(self._open.pop(oldest))
            self._server.remove(oldest)
        # This cannot take a variable away, so one that a vendor unsets keeps its usual value.
        changes = [*environment.variables(scope.root).items(), *scope.variables().items()]
        env = {key: value for key, value in changes if value is not None}
        return _json(200, Made(scope.base_url, env))


def _counts(scopes: list[Scope]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in scopes:
        counts.update(request=each.requests, error=len(each.errors), warning=len(each.warnings))
    return counts


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return is_this_machine(host)


def _host_of(request: web.BaseRequest) -> str:
    try:
        return request.url.host or ""
    except ValueError:
        return ""


def _scope(data: bytes, defaults: Options, redact: Sequence[str]) -> Scope:
    try:
        body = jsontext.loads(data.removeprefix(codecs.BOM_UTF8))
        form = Document("body", body).convert(ScopeForm)
    except ValueError as error:
        raise LabError(f"the body is not JSON: {error}") from None
    options = Options(
        defaults.schedule if form.faults is None else load.schedule(listed(form.faults)),
        defaults.lenient if form.lenient is None else form.lenient,
        defaults.cache if form.cache is None else form.cache,
        defaults.strict if form.strict is None else form.strict,
        defaults.vendors if form.vendors is None else tuple(form.vendors),
    )
    tracing = Tracing(ignore=listed(form.ignore), redact=redact)
    if (form.script is None) == (form.replay is None):
        raise LabError("give either `script` or `replay`")
    if form.replay is not None:
        for key in ("lenient", "cache", "vendors"):
            if getattr(form, key):
                raise LabError(f"`{key}` goes with `script`, and does nothing in a replay")
        recording = files.parse(form.replay.encode().split(b"\n"), "replay")
        return Scope.of_recording(
            recording, tracing, ReplayOptions(schedule=options.schedule, strict=options.strict)
        )
    if isinstance(form.script, str) and form.script not in (names := load.built_in_names()):
        raise LabError(f"{unknown('script', form.script, names)} Or give the script itself.")
    return Scope.of_scripts([form.script or {}], options, tracing)


def _observed(scope: Scope) -> Observed:
    llm = ScopeView(scope)
    return Observed(
        llm.requests,
        list(map(scope.recorder.redactor.secrets.mask_headers, llm.headers)),
        llm.calls,
        llm.effects,
        llm.bill,
        llm.trace,
        llm.transcript,
        list(llm.errors),
        list(llm.warnings),
    )


def _ended(scopes: list[Scope]) -> Ended:
    for scope in scopes:
        scope.end()
    nothing_came = _NOTHING_CAME + cloud_hint(scopes[-1].vendors, '"vendors": ["{}"]')
    problems = [problem for each in scopes for problem in each.problems_of_test(nothing_came)]
    return Ended(problems, [warning for each in scopes for warning in each.warnings])


def _json(status: int, body: object) -> web.Response:
    return web.Response(status=status, body=jsontext.encode(body), content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json(status, {"error": {"message": message}})
