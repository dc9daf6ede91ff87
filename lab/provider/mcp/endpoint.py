"""MCP's Streamable HTTP for a script's tools, with a handshake or without. It keeps no session."""

from collections.abc import Callable, Mapping

from lab.dialects.wire import HttpResponse, json_response
from lab.errors import clip, unknown
from lab.plumbing import jsontext, limits
from lab.plumbing.jsontext import Object, as_object, as_text
from lab.plumbing.memo import Recent
from lab.provider.mcp.toolbox import Toolbox
from lab.script import tools
from lab.trace.format.events import McpCall

STATELESS = "2026-07-28"
WITH_HANDSHAKE = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
NAMESPACE = "io.modelcontextprotocol/"
_TASKS = f"{NAMESPACE}tasks"
_SERVER = {"name": "looplab", "version": "1"}
_NOT_CACHED = {"ttlMs": 0, "cacheScope": "private"}
_EPOCH = "2026-01-01T00:00:00Z"
_PARSE, _REQUEST, _METHOD, _PARAMS = -32700, -32600, -32601, -32602
_HEADERS, _VERSION = -32020, -32022
Record = Callable[[McpCall], object]


class _RpcError(Exception):
    def __init__(self, code: int, message: str, status: int = 200, **data: object) -> None:
        self.error = {"code": code, "message": message} | ({"data": data} if data else {})
        self.status = status


class _NoAnswer(Exception):
    def __init__(self, fault: str) -> None:
        self.response = HttpResponse(
            0, {}, [], "hang" if fault in ("hang", "kill") else "disconnect"
        )


class McpEndpoint:
    def __init__(self, toolbox: Toolbox) -> None:
        self.toolbox = toolbox
        self._tasks: Recent[str, list[Object]] = Recent(limits.SCOPES)  # the states still to come
        self._tasks_made = 0
        self.holds_tasks = False  # while it is set, no task ends

    def respond(self, data: bytes, headers: Mapping[str, str], record: Record) -> HttpResponse:
        sent = jsontext.loads_or(data, None)
        message = as_object(sent)
        envelope = {"jsonrpc": "2.0", "id": message.get("id")}
        try:
            if message.get("jsonrpc") != "2.0":
                code = _PARSE if sent is None else _REQUEST
                raise _RpcError(code, "The body must be one JSON-RPC message.", 400)
            if "id" not in message or "method" not in message:
                return HttpResponse(202, {}, [])
            result = self._result(message, headers, record)
        except _RpcError as failed:
            return json_response(jsontext.encode(envelope | {"error": failed.error}), failed.status)
        except _NoAnswer as lost:
            return lost.response
        return json_response(jsontext.encode(envelope | {"result": result}))

    def _result(self, message: Object, headers: Mapping[str, str], record: Record) -> Object:
        method, params = as_text(message["method"]), as_object(message.get("params"))
        meta = as_object(params.get("_meta"))
        version = meta.get(f"{NAMESPACE}protocolVersion")
        if version is None:
            return self._with_handshake(method, params, record)
        if version != STATELESS:
            supported = [STATELESS, *WITH_HANDSHAKE]
            raise _RpcError(
                _VERSION, "Unsupported version.", 400, supported=supported, requested=version
            )
        if (headers.get("mcp-method"), headers.get("mcp-protocol-version")) != (method, version):
            raise _RpcError(
                _HEADERS, "Mcp-Method and MCP-Protocol-Version must repeat the body.", 400
            )
        abilities = as_object(meta.get(f"{NAMESPACE}clientCapabilities"))
        can_poll = _TASKS in as_object(abilities.get("extensions"))
        return {"resultType": "complete"} | self._stateless(method, params, can_poll, record)

    def _with_handshake(self, method: str, params: Object, record: Record) -> Object:
        if method == "initialize":
            asked = params.get("protocolVersion")
            version = asked if asked in WITH_HANDSHAKE else WITH_HANDSHAKE[0]
            return {
                "protocolVersion": version,
                "capabilities": {"tools": {}},
                "serverInfo": _SERVER,
            }
        if method == "tools/list":
            return self._listing()
        if method == "tools/call":
            return self._call(params, record)
        if method == "ping":
            return {}
        raise _RpcError(_METHOD, f"Unknown method {clip(method)}.")

    def _stateless(self, method: str, params: Object, can_poll: bool, record: Record) -> Object:
        if method == "server/discover":
            return _NOT_CACHED | {
                "supportedVersions": [STATELESS],
                "capabilities": {"tools": {}, "extensions": {_TASKS: {}}},
                "_meta": {f"{NAMESPACE}serverInfo": _SERVER},
            }
        if method == "tools/list":
            return _NOT_CACHED | self._listing()
        if method == "tools/call":
            result = self._call(params, record)
            is_task = can_poll and self.toolbox.tools[as_text(params["name"])].task
            return self._as_task(result) if is_task else result
        if method not in ("tasks/get", "tasks/cancel", "tasks/update"):
            raise _RpcError(_METHOD, f"Unknown method {clip(method)}.", 404)
        states = self._tasks.get(as_text(params.get("taskId")))
        if states is None:
            raise _RpcError(_PARAMS, "Unknown task.")
        if method != "tasks/get":
            return {}  # the effect came with the call, so it is too late to cancel
        return states.pop(0) if states[1:] and not self.holds_tasks else states[0]

    def _listing(self) -> Object:
        return {"tools": [tool.listed(name) for name, tool in self.toolbox.tools.items()]}

    def _call(self, params: Object, record: Record) -> Object:
        name, arguments = as_text(params.get("name")), params.get("arguments")

        def rejected(why: str) -> _RpcError:
            sent = jsontext.dumps({} if arguments is None else arguments)
            record(McpCall(name=name, arguments=sent, result=why, ran=False, rejected=True))
            return _RpcError(_PARAMS, why)

        if name not in self.toolbox.tools:
            raise rejected(unknown("tool", name, self.toolbox.tools))
        if not isinstance(arguments, dict | None):
            raise rejected("The arguments must be an object.")
        call = self.toolbox.call(name, arguments or {})
        record(call)
        if call.fault not in ("", "error", "huge"):
            raise _NoAnswer(call.fault)
        text = tools.huge(call.result) if call.fault == "huge" else call.result
        result: Object = {"content": [{"type": "text", "text": text}], "isError": not call.ran}
        if call.ran and not call.fault and isinstance(self.toolbox.tools[name].result, dict):
            result["structuredContent"] = jsontext.loads(text)
        return result

    def _as_task(self, result: Object) -> Object:
        """It is at work when it is first polled, and done after that."""
        self._tasks_made += 1
        task_id = f"task-{self._tasks_made}"
        working: Object = {
            "taskId": task_id,
            "status": "working",
            "ttlMs": None,
            "pollIntervalMs": 50,
        }
        working |= {"createdAt": _EPOCH, "lastUpdatedAt": _EPOCH}
        done = working | {"status": "completed", "result": {"resultType": "complete"} | result}
        self._tasks.put(task_id, [working, done], 1 + len(str(result)) // 1000)
        return working | {"resultType": "task"}
