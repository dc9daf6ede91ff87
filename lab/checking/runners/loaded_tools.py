"""Watches the tools of an agent that runs in this process, whose modules are already imported."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

from lab.checking.runners import in_agent
from lab.checking.runners.in_agent import looplab_watch
from lab.provider.environment import Applied


class LoadedTools:
    """Swaps in the watched code for each tool, and for each function that defines one."""

    def __init__(self) -> None:
        self._wanted: dict[str, str] | None = None
        self._originals: dict[FunctionType, CodeType] = {}

    @contextlib.contextmanager
    def watching(self, url: str, watch_list: str) -> Iterator[None]:
        path = [os.path.dirname(in_agent.__file__), os.environ.get("PYTHONPATH", "")]
        for_children = {
            "LAB_TOOL_URL": url,
            "LAB_WATCH": watch_list,
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }
        variables = Applied(dict(for_children))
        looplab_watch.configure()
        looplab_watch.watch_imports(True)
        try:
            if looplab_watch.wanted != self._wanted:
                self.restore()
                self._wanted = looplab_watch.wanted
                self._swap()
            yield
        finally:
            variables.undo()
            looplab_watch.url, looplab_watch.wanted = "", {}
            looplab_watch.watch_imports(False)

    def _swap(self) -> None:
        own: dict[str, list[FunctionType]] = {}
        for each in gc.get_objects() if self._wanted else ():
            if type(each) is FunctionType:
                own.setdefault(each.__code__.co_filename, []).append(each)
        for path, functions in own.items():
            if not (looplab_watch.may_hold_a_tool(path) and os.path.isfile(path)):
                continue
            # Other tests' modules are loaded too, so two functions of one name mean nothing here.
            module = looplab_watch.rewritten(Path(path).read_bytes(), path, announces=False)
            watched = (
                {(e.co_qualname, e.co_firstlineno): e for e in _holding_a_tool(module)}
                if module
                else {}
            )
            for function in functions:
                old = function.__code__
                new = watched.get((old.co_qualname, old.co_firstlineno))
                if new and new.co_freevars == old.co_freevars:
                    self._originals[function], function.__code__ = old, new

    def restore(self) -> None:
        while self._originals:
            function, code = self._originals.popitem()
            function.__code__ = code


def _holding_a_tool(code: CodeType) -> list[CodeType]:
    inner = [
        e for const in code.co_consts if isinstance(const, CodeType) for e in _holding_a_tool(const)
    ]
    return [code, *inner] if inner or looplab_watch.HOOK in code.co_names else []
