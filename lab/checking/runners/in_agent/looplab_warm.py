"""A warm start: one Python imports the agent's installed packages, and forks for each run."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import Any

    from lab.checking.runners.in_agent import looplab_watch
else:
    import looplab_watch

_CANARY = "LAB_WARM_CANARY"  # nobody asks for it by name, so it counts reads of all variables


class _ImportLog:
    """A finder that finds nothing. It notes each import, and how the variables had changed."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, dict[str, str | None]]] = []
        self._variables = dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        was, self._variables = self._variables, dict(os.environ)
        self.entries.append((name, _changes(was, self._variables)))


def _changes(was: dict[str, str], now: dict[str, str]) -> dict[str, str | None]:
    return {} if was == now else {k: now.get(k) for k in {*was, *now} if was.get(k) != now.get(k)}


def _apply(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def _file_of(name: str) -> str:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return os.path.realpath(spec.origin) if spec and spec.has_location else ""


def record_imports(path: str) -> None:
    """In a cold run. At its end, writes each installed module with its file, and the models."""
    log, pid = _ImportLog(), os.getpid()
    sys.meta_path.insert(0, log)

    def write() -> None:
        import json

        files = ((name, _file_of(name), changes) for name, changes in list(log.entries))
        entries = [(n if looplab_watch.is_installed(f) else "", f, c) for n, f, c in files]
        if os.getpid() == pid:
            with open(path, "w") as file:
                json.dump([entries, [n for n, m in _deferred_models() if _is_built(m)]], file)

    atexit.register(write)


def _deferred_models() -> list[tuple[str, Any]]:
    """Pydantic builds the official SDKs' models at first use, which can be a third of a run."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    models = base.__subclasses__() if base else []
    for model in models:  # it grows
        models += model.__subclasses__()
    deferred = (each for each in models if getattr(each, "model_config", {}).get("defer_build"))
    return [(f"{each.__module__}.{each.__qualname__}", each) for each in deferred]


def _is_built(model: Any) -> bool:
    return bool(vars(model).get("__pydantic_complete__"))


def _preload(entries: list[Any], of_one_run: list[str]) -> tuple[str, dict[str, str | None]]:
    """Gives why a fork would not be like a cold start, and the variables that the packages set."""
    import threading

    reads = dict.fromkeys([_CANARY, *of_one_run], 0)
    kind, read = type(os.environ), type(os.environ).__getitem__

    def counting(variables: Any, name: str) -> Any:
        if name in reads:
            reads[name] += 1
        return read(variables, name)

    os.environ[_CANARY] = "1"
    set_by_packages: dict[str, str | None] = {}
    for name, path, changes in entries:
        _apply(changes)  # agents turn telemetry off just before they import
        if not name or name in sys.modules:
            continue
        before = dict(os.environ)
        kind.__getitem__ = counting  # type: ignore[method-assign]
        try:
            importlib.import_module(name)
        except (Exception, SystemExit):
            continue  # the run imports it, as it does in a cold start
        finally:
            kind.__getitem__ = read  # type: ignore[method-assign]
        set_by_packages |= _changes(before, dict(os.environ))
        if asked := [each for each in of_one_run if reads[each] > reads[_CANARY]]:
            return f"{name} reads {asked[0]} as it is imported", {}
        if threading.active_count() > 1:
            return f"{name} starts a thread as it is imported", {}
        if _file_of(name) not in (path, ""):
            return f"{name} is found in another place", {}
    for name in list(sys.modules):
        path = _file_of(name)
        is_systems = name == "sitecustomize" and path.startswith(("/etc/", "/usr/"))
        if path and not (looplab_watch.is_installed(path) or is_systems):
            return f"{name} is the project's own, and is imported by Python or by a package", {}
    return "", set_by_packages


def _forked(control: socket.socket) -> tuple[socket.socket, list[int]]:
    """Forks for each request, and reports each exit. It returns only in a new process."""
    import signal
    import socket

    waiting: dict[int, socket.socket] = {}

    def reap(*_: object) -> None:
        for pid in list(waiting):
            with contextlib.suppress(OSError):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    with waiting.pop(pid) as channel:
                        channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))

    usual = signal.signal(signal.SIGCHLD, reap)
    while handles := socket.recv_fds(control, 1, 4)[1]:
        channel = socket.socket(fileno=handles.pop())
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not (pid := os.fork()):
            signal.signal(signal.SIGCHLD, usual)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            for each in (control, *waiting.values()):
                each.close()
            return channel, handles
        waiting[pid] = channel
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for handle in handles:
            os.close(handle)
    os._exit(0)


class _QuickExit:
    """Taking the packages apart would cost more than the run did. It is the last to run at exit."""

    code: int | None = None
    preloaded: frozenset[str] = frozenset()

    def __call__(self) -> None:
        if self.code is None:
            return
        for each in gc.get_objects():  # those of this run, as the rest are frozen
            if issubclass(type(each), io.IOBase):
                with contextlib.suppress(Exception):
                    each.flush()
        for name in {*sys.modules} - self.preloaded | {"__main__"}:
            path = _file_of(name)
            if name == "__main__" or (path and not looplab_watch.is_installed(path)):
                del sys.modules[name]  # so that the project's own objects are finalised
        gc.collect()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(self.code)


def serve(control_handle: int) -> None:
    quick_exit = _QuickExit()
    atexit.register(quick_exit)
    import json
    import socket

    control = socket.socket(fileno=control_handle)
    control.set_inheritable(False)
    sys.path[:] = filter(None, sys.path)  # the current folder
    gc.disable()
    with control.makefile("rb") as lines:
        imports, built, of_one_run = json.loads(lines.readline())
    flaw, set_by_packages = _preload(imports, of_one_run)
    for name, model in _deferred_models():
        if name in built:
            model.model_rebuild(raise_errors=False)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    quick_exit.preloaded = frozenset(sys.modules)
    gc.freeze()  # so that the collector leaves the pages shared
    gc.enable()
    control.sendall(json.dumps(flaw).encode() + b"\n")
    channel, handles = _forked(control)
    os.setsid()
    for number, handle in enumerate(handles):
        os.dup2(handle, number)
        os.close(handle)
    with channel, channel.makefile("rb") as lines:
        channel.sendall(b"%d\n" % os.getpid())
        words, variables, folder = json.loads(lines.readline())
    was = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    moved = dict(zip(map(os.path.abspath, was), variables.get("PYTHONPATH", "").split(os.pathsep)))  # noqa: B905
    os.chdir(folder)
    sys.path[:] = [os.path.abspath(moved.get(each, each)) for each in sys.path]
    os.environ.clear()
    _apply(variables | set_by_packages)
    looplab_watch.configure()
    try:
        _run(words)
    except SystemExit as stop:
        quick_exit.code = (
            stop.code & 255 if isinstance(stop.code, int) else int(stop.code is not None)
        )
        raise


def _run(words: list[str]) -> None:
    import types

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    importlib.invalidate_caches()
    if words[0] == "-m":
        sys.path.insert(0, os.getcwd())
        spec = importlib.util.find_spec(words[1])
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{words[1]}.__main__")
        assert spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader)
        sys.argv, code = [spec.origin or "", *words[2:]], spec.loader.get_code(spec.name)
        main.__spec__, main.__package__ = spec, spec.parent
    else:
        path = os.path.join(os.getcwd(), words[0])
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        with open(path, "rb") as file:
            sys.argv, code = words, looplab_watch.compiled(file.read(), path, "exec")
    assert code
    looplab_watch.run_as_main(code)
