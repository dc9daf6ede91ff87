"""Finds what an agent must not tell its model: `never_send`, and the secrets in its variables."""

from collections.abc import Iterator, Sequence

from lab.checking.ledger import Leak, ModelRequest
from lab.plumbing import patterns
from lab.plumbing.jsontext import loads_or
from lab.provider.environment import DUMMY_KEY
from lab.redaction.credentials import secret_variables
from lab.script.agent import AgentForm, as_many


def found_in(requests: Sequence[ModelRequest], agent: AgentForm) -> Iterator[Leak]:
    """A secret counts only where the model reads it: settings may hold a key for a server."""
    forbidden = list(map(patterns.compiled, as_many(agent.never_send)))
    # The lab's dummy stands where the agent's real key would.
    secrets = [*(e for e in secret_variables() if e[1] != DUMMY_KEY), ("its API key", DUMMY_KEY)]
    replies = [each.sent for each in requests if each.sent]
    said = {t for e in replies for t in (e.text, *(call.arguments for call in e.calls))}
    said |= {text for each in list(said) for text in _strings(loads_or(each, None))}
    searched, read = set(said), set(said)
    for number, each in enumerate(requests, 1):
        asked, where = each.conversation, f"its request number {number}"
        texts = {m.text for m in asked.messages} | {t.description + t.schema for t in asked.tools}
        for text in texts - read:
            yield from (Leak(name, False, where) for name, value in secrets if value in text)
        read |= texts
        texts = {*_strings(loads_or(each.body, None))} if forbidden else set()
        for at, pattern in enumerate(forbidden, 1):
            if any(map(pattern.search, texts - searched)):
                yield Leak(f"pattern {at} of never_send", True, where)
        searched |= texts


def _strings(value: object) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _strings(item)]
    return [value] if isinstance(value, str) else []
