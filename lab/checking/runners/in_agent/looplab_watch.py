"""Makes the agent's tool functions report to LAB_TOOL_URL, with no change to their files.

As a module of the user's is compiled, the body of each function that LAB_WATCH names is put inside
a `with` block. Line numbers stay, and the result is never cached on disk.
"""

from __future__ import annotations

import builtins
import contextvars
import os
import sys
from importlib.machinery import SourceFileLoader

TYPE_CHECKING = False  # every Python of a run imports this, so it imports little itself
if TYPE_CHECKING:
    import ast
    from collections.abc import Iterator
    from types import CodeType, TracebackType

HOOK, _CALL = "__lab_tool__", "__lab_call__"
_LAB = os.path.abspath(os.path.join(__file__, "..", "..", "..", "..")) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_LONGEST_REPORT = 500_000
_running: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("tools", default=())
_cached_code = SourceFileLoader.get_code

url = ""
wanted: dict[str, str] = {}  # each tool's function, if that is not named as the tool is


def is_installed(path: str) -> bool:
    return "-packages" + os.sep in path or path.startswith((_STANDARD, _LAB))


def report(body: dict[str, object]) -> str:
    """Gives the lab's reason if the tool must fail."""
    import json
    import socket

    address, _, path = url.removeprefix("http://").partition("/")
    host, _, port = address.partition(":")
    data = json.dumps(body | {"source": "python"}).encode()
    head = f"POST /{path} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {len(data)}\r\n\r\n"
    try:
        with socket.create_connection((host, int(port)), None) as connection:
            connection.sendall(head.encode() + data)
            answer = b"".join(iter(lambda: connection.recv(65536), b"")).decode(errors="replace")
    except OSError:
        return ""  # the run is over
    return "" if answer[9:12] == "200" else answer.partition("\r\n\r\n")[2] or "no reply came"


def _as_json(value: object) -> object:
    """What is no data, such as a framework's context, becomes the name of its type."""
    import enum
    import json

    def plain(other: object) -> object:
        if isinstance(other, enum.Enum):
            return other.value
        dump = getattr(type(other), "model_dump", None)
        return dump(other, mode="json") if dump else f"<{type(other).__name__}>"

    try:
        text = json.dumps(value, default=plain, allow_nan=False)
    except Exception:
        text = ""
    return (
        json.loads(text) if 0 < len(text) < _LONGEST_REPORT // 10 else f"<{type(value).__name__}>"
    )


class _Call:
    """One call of a watched function. Only the outermost call of a name is reported."""

    def __init__(self, name: str, arguments: dict[str, object], optional: list[str]) -> None:
        self._name, self._arguments, self._optional, self._result = name, arguments, optional, None
        self._is_reported = bool(url) and name in wanted and name not in _running.get()

    def __enter__(self) -> _Call:
        if self._is_reported:
            arguments = {key: _as_json(value) for key, value in self._arguments.items()}
            if len(repr(arguments)) > _LONGEST_REPORT:
                arguments = {}
            self._body: dict[str, object] = {"name": self._name, "arguments": arguments}
            self._body.update(id=os.urandom(8).hex(), optional=self._optional)
            if reason := report(self._body | {"phase": "start"}):
                raise ConnectionRefusedError(reason)
            _running.set((*_running.get(), self._name))
        return self

    def returns(self, value: None) -> None:
        self._result = value
        return value

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._is_reported:
            _running.set(tuple(name for name in _running.get() if name != self._name))
            has_run = kind in (None, GeneratorExit)
            failed = {"phase": "failed", "result": type(error).__name__}
            end = {"result": _as_json(self._result)} if has_run else failed
            if (reason := report(self._body | end)) and has_run:
                raise ConnectionResetError(reason)


def may_hold_a_tool(path: str) -> bool:
    module = os.path.basename(path.removesuffix(".py").removesuffix(f"{os.sep}__init__"))
    is_named = any(module in function.split(".") for function in wanted.values())
    return bool(wanted) and (is_named or not is_installed(path))


def _definitions(
    node: ast.AST, scope: str
) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    import ast

    for child in ast.iter_child_nodes(node):
        is_scope = isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
        name = f"{scope}.{getattr(child, 'name', '')}" if is_scope else scope
        yield from _definitions(child, name)
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield name, child


def _watch(function: ast.FunctionDef | ast.AsyncFunctionDef, tool: str) -> None:
    import ast

    def keep_results(node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Return) and child.value:
                returns = ast.Attribute(ast.Name(_CALL, ast.Load()), "returns", ast.Load())
                child.value = ast.Call(returns, [child.value], [])
            elif not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                keep_results(child)

    keep_results(function)
    given = function.args
    names = [e.arg for e in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    entries = [f"{name!r}: {name}" for name in names if name not in ("self", "cls")]
    entries += [f"**{given.kwarg.arg}"] if given.kwarg else []
    optional = names[: len(names) - len(given.kwonlyargs)][::-1][: len(given.defaults)]
    optional += [e.arg for at, e in enumerate(given.kwonlyargs) if given.kw_defaults[at]]
    call = f"{HOOK}({tool!r}, {{{', '.join(entries)}}}, {optional})"
    (block,) = ast.parse(f"with {call} as {_CALL}: pass").body
    assert isinstance(block, ast.With)
    for node in ast.walk(block):
        ast.copy_location(node, function)
    start = int(ast.get_docstring(function) is not None)
    block.body = function.body[start:] or block.body
    function.body[start:] = [block]


def rewritten(source: str | bytes, path: str, announces: bool = True) -> CodeType | None:
    """The module's code with its tools watched, if it has any. Each is announced to the lab."""
    text = source.decode(errors="replace") if isinstance(source, bytes) else source
    if not any((function or tool).rpartition(".")[2] in text for tool, function in wanted.items()):
        return None
    import ast

    try:
        tree = ast.parse(source, path)
    except (SyntaxError, ValueError):
        return None  # Python will say so in its own way
    module = path.removesuffix(".py").removesuffix(f"{os.sep}__init__").replace(os.sep, ".")
    found = False
    for name, function in list(_definitions(tree, f".{module}")):
        last = function.body[-1]
        is_stub = isinstance(last, ast.Expr) and getattr(last.value, "value", None) is ...
        for tool, named in wanted.items():
            if (
                name.endswith(f".{named or tool}")
                and not is_stub
                and (named or not is_installed(path))
            ):
                _watch(function, tool)
                found, own = True, name[len(module) + 1 :]
                place = f"{module.rpartition('.')[2]}{own}"
                if announces:
                    where = {"id": os.path.realpath(path) + own, "function": place}
                    report({"name": tool, "phase": "defined", **where})
    return (
        compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True) if found else None
    )


def _get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    path = loader.get_filename(fullname)
    code = rewritten(loader.get_data(path), path) if may_hold_a_tool(path) else None
    return code or _cached_code(loader, fullname)


def compiled(source: bytes, path: str, mode: str) -> CodeType:
    code: CodeType = rewritten(source, path) or compile(source, path, mode, dont_inherit=True)
    return code


def _main_code(path: str) -> CodeType | None:
    try:
        with open(path, "rb") as file:
            return rewritten(file.read(), path)
    except OSError:
        return None


def run_as_main(code: CodeType) -> None:
    """Runs it as Python runs its program, and raises SystemExit at the end."""
    names = vars(sys.modules["__main__"])
    if code.co_filename != "<string>":
        path = code.co_filename
        names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    try:
        exec(code, names)
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own), own)
        sys.exit(1)
    sys.exit(0)


def _take_over_main(event: str, arguments: tuple[str, ...]) -> None:
    """Python compiles its program with no loader, so that is done here, just before it would."""
    if (event == "cpython.run_file" and (code := _main_code(arguments[0]))) or (
        event == "cpython.run_command" and (code := rewritten(arguments[0], "<string>"))
    ):
        run_as_main(code)


def configure() -> None:
    global url, wanted
    url = os.environ.get("LAB_TOOL_URL", "")
    lines = os.environ.get("LAB_WATCH", "").splitlines() if url else []
    wanted = {tool: function for tool, _, function in (line.partition("\t") for line in lines)}


def watch_imports(is_on: bool) -> None:
    setattr(builtins, HOOK, _Call)
    SourceFileLoader.get_code = _get_code if is_on else _cached_code  # type: ignore[method-assign,assignment]


def start() -> None:
    import runpy

    configure()
    watch_imports(True)
    vars(runpy)["compile"] = compiled  # for multiprocessing, which runs the program's file again
    if wanted:
        vars(_take_over_main)["__cantrace__"] = True  # so that debuggers and coverage still work
        sys.addaudithook(_take_over_main)
