"""Finds what an agent must not tell its model: `never_send`, and the secrets in its variables."""

from collections.abc import Iterator, Sequence

from lab.checking.ledger import Leak, ModelRequest
from lab.plumbing import patterns
from lab.provider.environment import DUMMY_KEY
from lab.redaction.credentials import secret_variables
from lab.script.agent import AgentForm, as_many


def found_in(requests: Sequence[ModelRequest], agent: AgentForm) -> Iterator[Leak]:
    """Only in what the model reads. A request's settings may rightly hold a key for a server."""
    texts: dict[str, str] = {}
    for each in requests:
        asked, turn = each.conversation, each.step.in_words if each.step else "a later turn"
        for text in (*(m.text for m in asked.messages), *(t.description for t in asked.tools)):
            texts.setdefault(text, f"the request for {turn}")
    said = {each.sent.text for each in requests if each.sent}
    # The lab's dummy stands where the agent's real key would.
    secrets = [*(e for e in secret_variables() if e[1] != DUMMY_KEY), ("its API key", DUMMY_KEY)]
    for text, where in (each for each in texts.items() if each[0] not in said):
        for number, pattern in enumerate(as_many(agent.never_send), 1):
            if patterns.compiled(pattern).search(text):
                yield Leak(f"pattern {number} of never_send", True, where)
        yield from (Leak(name, False, where) for name, value in secrets if value in text)
