"""The lab from Python: `lab.serve`, and the object that it and the pytest fixture give."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

from lab.errors import LabError
from lab.jsontext import Object
from lab.provider import environment
from lab.provider.scope import PathLike, Scope, Tracing
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.script import load
from lab.trace import summary
from lab.trace.exchanges import Bill


class LLM:
    """A provider that a test controls. docs/pytest.md shows it in use."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._scope = server.open(Scope())
        self.base_url = self._scope.base_url

    def script(
        self,
        script: load.ScriptSource,
        *,
        faults: Sequence[str] = (),
        lenient: bool = False,
        cache: bool = False,
        trace: PathLike | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        """Answers from a script: a built-in name, a path, a mapping or a function."""
        options = Options(load.schedule(listed(faults)), lenient, cache)
        self._finish()
        tracing = Tracing(file=trace, ignore=listed(ignore))
        self._scope = self._server.open(Scope.of_scripts([script], options, tracing))

    def replay(
        self, trace: PathLike, *, ignore: Sequence[str] = (), redact: Sequence[str] = ()
    ) -> None:
        """Answers from a recording. A request that was not recorded is an error."""
        self._finish()
        tracing = Tracing(ignore=listed(ignore), redact=listed(redact))
        self._scope = self._server.open(Scope.of_recording(trace, tracing))

    @property
    def requests(self) -> list[Object]:
        """The JSON body of every request so far, as it was sent."""
        return copy.deepcopy([each.body for each in self._scope.trace().exchanges.values()])

    @property
    def bill(self) -> Bill:
        return self._scope.trace().bill()

    @property
    def trace(self) -> str:
        """One line for each event, with nothing in it that changes between runs."""
        return summary.snapshot(self._scope.trace(redacted=True), self._scope.ignore)

    @property
    def errors(self) -> list[str]:
        """The lab's own errors. They fail the test; clear the list if they were expected."""
        return self._scope.errors

    @property
    def warnings(self) -> list[str]:
        return self._scope.warnings

    def _finish(self) -> None:
        if problems := self._scope.close().problems:
            raise LabError("\n".join(problems))


def listed(rules: Sequence[str]) -> list[str]:
    """One string is one rule, and not a rule for each of its characters."""
    return [rules] if isinstance(rules, str) else list(rules)


@contextlib.contextmanager
def serve(
    script: load.ScriptSource = "plan",
    *,
    faults: Sequence[str] = (),
    lenient: bool = False,
    cache: bool = False,
    trace: PathLike | None = None,
    ignore: Sequence[str] = (),
    env: bool = True,
) -> Iterator[LLM]:
    """Serves a script on a free port, with the base URL variables set unless `env` is false.

    Raises LabError at the end if the lab saw an error that the agent swallowed.
    """
    with Server() as server:
        llm = LLM(server)
        llm.script(script, faults=faults, lenient=lenient, cache=cache, trace=trace, ignore=ignore)
        try:
            with environment.applied(environment.variables(server.root) if env else {}):
                yield llm
        except BaseException:
            llm._scope.close(whole=False)
            raise
        llm._finish()
