"""What a reference run did, in a form that a file can hold. It shows when a case is stale."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from lab.checking.ledger import Ledger, ModelRequest, Step
from lab.checking.reference import ReferenceRun
from lab.conversation import OfferedTool
from lab.errors import clip
from lab.plumbing.jsontext import as_list, as_object


class Outline(Struct, forbid_unknown_fields=True, omit_defaults=True):
    steps: list[str]
    tools: dict[str, str] = {}  # the parameters of each tool that the script calls
    habits: list[str] = []  # that a rule relies on, so that losing one would hide a bug

    @classmethod
    def of(cls, run: Ledger, reference: ReferenceRun) -> "Outline":
        called = {
            call.intended.name: _signature(request.conversation.tool(call.intended.name))
            for request in run.requests
            for call in request.calls
        }
        # Steps that go on at once come in any order.
        steps = sorted((each for each in run.steps if each.step and not each.fault), key=_order)
        habits = [
            f"keeps the calls to {e} as sent" for e in sorted(called.keys() - reference.rewritten)
        ]
        habits += ["prints an answer"] * all(any(e.answers.values()) for e in reference.conducts)
        return cls(list(map(_line, steps)), dict(sorted(called.items())), habits)

    def changes(self, now: "Outline") -> Iterator[str]:
        for name, was in self.tools.items():
            if now.tools.get(name, was) != was:
                yield f"the tool {name} was {was}, and is {now.tools[name]}"
        for each in (each for each in self.habits if each not in now.habits):
            yield f"with no fault, the agent no longer {each}"
        before, after = Counter(self.steps), Counter(now.steps)
        for words, steps in (
            ("no longer takes", before - after),
            ("now also takes", after - before),
        ):
            if steps:
                yield f"with no fault, the agent {words} the steps: {clip('; '.join(steps), 300)}"


def _order(step: Step) -> tuple[str, str, int]:
    assert step.step
    return step.step.tool, step.step.branch, step.step.number or 0


def _line(step: Step) -> str:
    assert step.step
    if not isinstance(step, ModelRequest):
        return str(step.step) + " (no effect)" * (not step.ran and bool(step.call.arguments))
    names = ", ".join(call.intended.name for call in step.calls)
    return f"{step.step.for_any_caller} {f'calls {names}' if names else 'answers'}"


def _signature(tool: OfferedTool | None) -> str:
    if tool is None:
        return "not offered"
    required = as_list(tool.parameters.get("required"))
    fields = sorted(as_object(tool.parameters.get("properties")).items())
    written = (
        f"{name}{'?' * (name not in required)}: {as_object(schema).get('type', 'any')}"
        for name, schema in fields
    )
    return f"({', '.join(written)})"
