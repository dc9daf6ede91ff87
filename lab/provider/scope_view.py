"""What a test can read of a scope, from Python or through the control API."""

import copy
from collections.abc import Mapping, Sequence

from lab.plumbing.jsontext import Object
from lab.provider.scope import Scope
from lab.trace.format.exchanges import Bill
from lab.trace.views import tool_calls
from lab.trace.views.snapshot import snapshot
from lab.trace.views.tool_calls import ToolCall
from lab.trace.views.transcript import transcript


class ScopeView:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def requests(self) -> list[Object]:
        """The JSON body of every request so far, as it was sent."""
        return copy.deepcopy([each.body for each in self._scope.trace().exchanges.values()])

    @property
    def headers(self) -> list[dict[str, str]]:
        """The headers of each of `requests`, as they were sent, with names in lower case."""
        sent = self._scope.recorder.headers
        return [_by_name(sent[seq]) for seq in self._scope.trace().exchanges]

    @property
    def bill(self) -> Bill:
        return self._scope.trace().bill()

    @property
    def trace(self) -> str:
        """One line for each event, with nothing in it that changes between runs."""
        return snapshot(self._scope.trace(redacted=True), self._scope.ignore)

    @property
    def transcript(self) -> str:
        """Whole prompts and tools, line by line, grouped by conversation, in a stable order."""
        return transcript(self._scope.trace(redacted=True), self._scope.ignore)

    @property
    def calls(self) -> list[ToolCall]:
        """Every tool call that was served, in order, with the result that came back."""
        return tool_calls.served(self._scope.trace())

    @property
    def effects(self) -> list[ToolCall]:
        """The calls that the lab's own tools really ran."""
        return tool_calls.effects(self._scope.trace())

    @property
    def errors(self) -> list[str]:
        """The lab's own errors. They fail the test; clear the list if they were expected."""
        return self._scope.errors

    @property
    def warnings(self) -> list[str]:
        return self._scope.warnings


def _by_name(headers: Mapping[str, str]) -> dict[str, str]:
    pairs = [(k.lower(), value.encode(errors="replace").decode()) for k, value in headers.items()]
    return {name: ", ".join(value for k, value in pairs if k == name) for name, _ in pairs}


def listed(rules: Sequence[str]) -> list[str]:
    """One string is one rule, and not a rule for each of its characters."""
    return [rules] if isinstance(rules, str) else list(rules)
