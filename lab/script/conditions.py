"""Whether a `when` holds."""

from lab.conversation import Conversation
from lab.errors import clip
from lab.plumbing import patterns
from lab.script.schema import Match, Pattern, When

_KEYS = ("output", "user", "system", "model", "offers", "schema")
_WHOLE = ("offers", "schema")  # plain text must be the whole name


def matches(when: When) -> list[tuple[str, Match]]:
    return [(key, getattr(when, key)) for key in _KEYS if getattr(when, key) is not None]


def _subjects(key: str, conversation: Conversation) -> list[str]:
    if key == "offers":
        return [tool.name for tool in conversation.tools]
    if key == "schema":  # some frameworks ask for one by forcing a call to a tool of its name
        form = conversation.response_format
        return [form.name] if form else list(filter(None, [conversation.forced_tool]))
    if key == "user":
        return [m.text for m in reversed(conversation.messages) if m.role == "user"]
    return [getattr(conversation, key)]


def _groups(key: str, match: Match, subjects: list[str]) -> dict[str, str] | None:
    for subject in subjects:
        if isinstance(match, Pattern):
            if found := patterns.compiled(match.regex).search(subject):
                return found.groupdict("")
        elif str(match) == subject or (key not in _WHOLE and str(match) in subject):
            return {}
    return None


def check(when: When, conversation: Conversation) -> dict[str, str] | str:
    """The named groups if it holds, else what was expected and what came."""
    groups: dict[str, str] = {}
    for key, match in matches(when):
        subjects = _subjects(key, conversation)
        found = _groups(key, match, subjects)
        if found is None:
            came = clip(", ".join(subjects), 400)
            return f"expected {_words(key, match)}, but it was {came!r}"
        groups |= found
    if when.unless and not isinstance(check(when.unless, conversation), str):
        held = " and ".join(_words(*each) for each in matches(when.unless))
        return f"expected not ({held}), but that held"
    return groups


def _words(key: str, match: Match) -> str:
    if isinstance(match, Pattern):
        return f"`{key}` to match {match.regex!r}"
    return f"`{key}` to {'be' if key == 'schema' else 'contain'} {str(match)!r}"
