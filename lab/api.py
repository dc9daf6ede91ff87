"""The lab from Python: `lab.serve`, and the object that it and the pytest fixture give."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lab.dialects.vendors import checked
from lab.errors import LabError
from lab.provider import environment
from lab.provider.replayed import ReplayOptions
from lab.provider.scope import PathLike, Scope, Tracing
from lab.provider.scope_view import ScopeView, listed
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.script import load
from lab.script.model import Script
from lab.trace.views import summary

if TYPE_CHECKING:
    from lab.checking.events import Report


class LLM(ScopeView):
    """A provider that a test controls. docs/reference/pytest.md shows it in use."""

    def __init__(self, server: Server, name: str = "", strict: bool = False) -> None:
        super().__init__(server.open(Scope(), name))
        self._server = server
        self._name = name
        self._strict = strict
        self._earlier: list[Scope] = []  # those that a later `script` or `replay` has ended
        self._variables: list[environment.Applied] = []  # empty if they are to be left alone
        self.base_url, self.mcp_url = self._scope.base_url, self._scope.mcp_url

    def script(
        self,
        script: load.ScriptSource,
        *,
        faults: Sequence[str] = (),
        lenient: bool = False,
        cache: bool = False,
        trace: PathLike | None = None,
        ignore: Sequence[str] = (),
        strict: bool | None = None,
        vendors: Sequence[str] = (),
    ) -> None:
        """Answers from a script: a built-in name, a path, a mapping or a function."""
        is_strict = self._strict if strict is None else strict
        options = Options(
            load.schedule(listed(faults)), lenient, cache, is_strict, tuple(listed(vendors))
        )
        self._end_scope()
        tracing = Tracing(file=trace, ignore=listed(ignore))
        self._open(Scope.of_scripts([script], options, tracing))

    def replay(
        self,
        trace: PathLike,
        *,
        ignore: Sequence[str] = (),
        redact: Sequence[str] = (),
        faults: Sequence[str] = (),
    ) -> None:
        """Answers from a recording. A request that was not recorded is an error."""
        options = ReplayOptions(schedule=load.schedule(listed(faults)), strict=self._strict)
        self._end_scope()
        tracing = Tracing(ignore=listed(ignore), redact=listed(redact))
        self._open(self._replaying(Path(trace), tracing, options))

    def explore(
        self,
        script: load.ScriptSource | None,
        agent: Callable[[], object],
        check: Callable[..., object] | None = None,
        depth: int = 1,
        *,
        runs: int = 500,
        seed: int = 0,
        faults: Sequence[str] = (),
        timeout: float = 30,
        vendors: Sequence[str] = (),
        call: Sequence[str] = (),
    ) -> "Report":
        """Runs `agent` under every fault at every step, or only under the schedule `faults`.

        With no script, one is drafted that calls the tools named in `call`.
        Each finding is one of `errors`, and so fails the test.
        docs/reference/explore.md has the rules.
        """
        from lab import as_script
        from lab.checking.events import Notice, SearchOver
        from lab.checking.explore import draft
        from lab.checking.explore.search import Search, SearchOptions
        from lab.checking.runners import function

        loaded = None if script is None else as_script.script_from(script)
        schedule, asked = load.schedule(listed(faults)), checked(listed(vendors))
        options = SearchOptions(depth, runs, seed, strict=self._strict, may_call=listed(call))
        self._end_scope()
        self._open(Scope())
        with function.runner(agent, check, timeout, self._lent_to, asked) as runner:
            source, lost = loaded or draft.drafted(runner, options.may_call, "")
            search = Search(
                source if isinstance(source, Script) else load.load(source), runner, options
            )
            events = list(search.try_one(schedule) if faults else search.explore())
        (found,) = (each.report for each in events if isinstance(each, SearchOver))
        for finding in (*found.findings, *found.warnings):
            if not finding.faults and finding.verdict == "fail":
                raise LabError(f"the run with no fault failed: {finding.detail}")
            finding.reproduce = f"llm.explore(…, faults={finding.faults!r})"
        self.errors.extend(map(str, found.findings))
        self.warnings.extend([*lost, *(each.text for each in events if isinstance(each, Notice))])
        self.warnings.extend(map(str, found.warnings))
        blind = [name for name in found.not_watched if name in search.script.agent.effects]
        self.warnings.extend(f"llm.explore did not watch {e}: {found.tools[e]}" for e in blind)
        if faults and found.inconclusive and not found.findings:
            self.errors.append(
                f"llm.explore proved nothing, as its one run is inconclusive: {found.first_doubt}"
            )
        elif found.inconclusive:
            self.warnings.append(f"llm.explore: {found.tally}, such as {found.first_doubt}")
        return found

    @contextlib.contextmanager
    def _lent_to(self, scope: Scope) -> Iterator[None]:
        """Serves a scope that has no part in the test's own verdict."""
        own, variables = self._scope, len(self._variables)
        self._open(scope)
        try:
            yield
        finally:
            while self._variables[variables:]:
                self._variables.pop().undo()
            self._open(own)
            del self._earlier[-2:]

    def _replaying(self, path: Path, tracing: Tracing, options: ReplayOptions) -> Scope:
        return Scope.of_recording(path, tracing, options)

    def _open(self, scope: Scope) -> None:
        self._earlier.append(self._scope)
        self._scope = self._server.open(scope, self._name)
        if self._variables and (changes := scope.own_variables()):
            self._variables.append(environment.Applied(changes))

    def _restore_variables(self, only_untouched: bool = False) -> None:
        while self._variables:
            self._variables.pop().undo(only_untouched)

    def _end_scope(self) -> None:
        """Ends the scope in use. A real recording stays open until the test's own end is known."""
        scope = self._scope
        scope.end()
        if not scope.writes_recording:
            scope.close()
        # A script that got no request is judged at the end, where that has its own message.
        if scope.was_used and (problems := scope.problems()):
            raise LabError("\n".join(problems))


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
    strict: bool = False,
    vendors: Sequence[str] = (),
) -> Iterator[LLM]:
    """Serves a script on a free port, with the base URL variables set unless `env` is false.

    Raises LabError at the end if the lab saw an error that the agent swallowed.
    """
    with Server() as server:
        llm = LLM(server, strict=strict)
        llm.script(
            script,
            faults=faults,
            lenient=lenient,
            cache=cache,
            trace=trace,
            ignore=ignore,
            vendors=vendors,
        )
        if env:
            llm._variables.append(environment.Applied(llm._scope.variables()))
        try:
            yield llm
        except BaseException as error:
            verdict = llm._scope.close(passed=False)
            for note in filter(None, [*llm.errors, verdict.note]):
                error.add_note(f"looplab: {note}")
            raise
        finally:
            llm._restore_variables()
        verdict = llm._scope.close()
        for warning in llm.warnings:
            print(summary.printable(f"looplab warning: {warning}"), file=sys.stderr)
        # What was never played is also left over from a scope that got no request at all.
        problems = [each for scope in llm._earlier for each in scope.problems()] + verdict.problems
        if problems:
            raise LabError("\n".join(filter(None, [*problems, verdict.note])))
