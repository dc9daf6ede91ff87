"""Which of the agent's own tools are watched, and why the others are not."""

from collections.abc import Iterator

from lab.checking.ledger import Ledger, ToolExecution
from lab.errors import unknown
from lab.script.model import Script

_UNSEEN = "no function of the project has its name, and it did not report to LAB_TOOL_URL"


class WatchList:
    """It starts with the tools that the script names, and learns the rest from reference runs."""

    def __init__(self, script: Script) -> None:
        self._script = script
        steps = (step for branch in script.branches for step in branch.steps)
        called = (name for step in steps for arm in step.arms() for name, _ in arm.calls)
        self._names = {*called, *script.agent.effects}
        self._functions: dict[str, set[str]] = {}
        self._offered: dict[str, None] = {}
        self._called: set[str] = set()
        self._seen: set[str] = set()

    @property
    def names(self) -> list[str]:
        ambiguous = {name for name, found in self._functions.items() if len(found) > 1}
        return sorted(self._names - ambiguous - self._script.tools.keys())

    def learn(self, run: Ledger) -> None:
        self._offered |= {t.name: None for each in run.requests for t in each.conversation.tools}
        self._called = {each.intended.name for each in run.calls}
        self._seen = {each.call.name for each in run.steps if isinstance(each, ToolExecution)}
        self._names.update(self._offered)
        for name, found in run.functions.items():
            numbered = (
                f"{each}{' (again)' * found[:at].count(each)}" for at, each in enumerate(found)
            )
            self._functions.setdefault(name, set()).update(numbered)

    def unknown_effects(self) -> Iterator[str]:
        known = list(self._offered | dict.fromkeys(self._seen))
        for name in self._script.agent.effects:
            if not any(each.endswith(name) for each in known):
                yield f"`effects` names no tool of the agent's: {unknown('tool', name, known)}"

    def reasons(self, unseen: str = "") -> dict[str, str]:
        """For each offered tool, why it is not watched, or nothing if it is."""
        return {name: self._reason(name, unseen or _UNSEEN) for name in self._offered}

    def _reason(self, name: str, unseen: str) -> str:
        found = sorted(self._functions.get(name, ()))
        if name in self._seen or any(name.endswith(each) for each in self._script.tools):
            return ""
        if len(found) > 1:
            line = f"effects: {{{name}: {{function: {found[0]}}}}}"
            return f"its name fits {' and '.join(found)}. Choose one, as in `{line}`"
        if name not in self._called:
            return "" if found else "the script does not call it"
        return f"{found[0]} did not run when the model called it" if found else unseen
