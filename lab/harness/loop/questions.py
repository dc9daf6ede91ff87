"""What an MCP server asks the user, and the user's answer in the server's form."""

from collections.abc import Mapping

from lab.errors import LabError, clip, unknown
from lab.harness.loop.pending import Pending
from lab.plumbing import schemas
from lab.plumbing.jsontext import Object, as_object, as_text, dumps


def describe(pending: Pending) -> str:
    assert pending.question
    asked = " ".join(map(_describe_question, pending.question.questions.values()))
    return f"{pending.call.name} asks: {asked}"


def _describe_question(question: Object) -> str:
    fields = ", ".join(
        f"{name}: {as_object(form).get('enum') or as_object(form).get('type')}"
        for name, form in _fields(question).items()
    )
    more = fields or as_text(question.get("url"))
    return clip(as_text(question.get("message")), 1000) + (f" ({clip(more, 1000)})" if more else "")


def _fields(question: Object) -> Object:
    return as_object(as_object(question.get("requestedSchema")).get("properties"))


def answered(questions: Mapping[str, Object], given: Mapping[str, object] | None) -> str:
    """The responses by key, as JSON. `given` fills the fields of all the forms, or declines."""
    if given is None:
        return dumps({key: {"action": "decline"} for key in questions})
    known = [name for question in questions.values() for name in _fields(question)]
    for name in given.keys() - set(known):
        raise LabError(f"the answer has an {unknown('field', name, known)}")
    responses: Object = {}
    for key, question in questions.items():
        content = {name: given[name] for name in _fields(question) if name in given}
        if breach := schemas.breach(dumps(question.get("requestedSchema", {})), content):
            raise LabError(f"the answer does not fit the question {breach}")
        responses[key] = {"action": "accept"} | ({} if "url" in question else {"content": content})
    return dumps(responses)
