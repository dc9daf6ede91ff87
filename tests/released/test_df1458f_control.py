"""The control API of release df1458f. Its routes and keys may only grow."""

import json

import pytest

from tests.kit import ROOT, started
from tests.released import surface
from tests.released.df1458f import exchanged, stored

STEPS = stored("control.json")
RELEASED = stored("control.openapi.json")
CURRENT = json.loads((ROOT / "docs" / "control.openapi.json").read_bytes())


def facts(document, schema, path):
    """Each key that a schema describes, with its types and whether it is required."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if "type" in schema:
        yield f"{path} may be {schema['type']}"
    yield from (f"{path}.{key} is required" for key in schema.get("required", ()))
    for choice in schema.get("anyOf", ()):
        yield from facts(document, choice, path)
    if "items" in schema:
        yield from facts(document, schema["items"], f"{path}[]")
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from facts(document, inner, f"{path}.{key}")


def described(document, part):
    """The facts of every operation's "request" or "responses"."""
    found = set()
    for route, methods in document["paths"].items():
        for method in methods.keys() - {"parameters"}:
            operation = methods[method]
            sent = {"body": operation["requestBody"]} if "requestBody" in operation else {}
            for name, body in (sent if part == "request" else operation["responses"]).items():
                schema = body["content"]["application/json"]["schema"]
                found |= {*facts(document, schema, f"{method} {route} {name} $")}
    return found


@pytest.mark.parametrize("part", ["request", "responses"])
def test_the_document_keeps_its_routes_statuses_keys_and_types(part):
    assert described(RELEASED, part) - described(CURRENT, part) == set()


def test_the_document_requires_no_new_key_of_a_released_request():
    released = described(RELEASED, "request")
    operations = {fact.partition("$")[0] for fact in released}
    added = described(CURRENT, "request") - released
    required = {fact.rpartition(".")[0] for fact in added if fact.endswith(" is required")}
    assert required & {f"{operation}$" for operation in operations} == set()


@pytest.fixture(scope="module")
def replies():
    with started("serve", "--control", "--port", 0) as child:
        return exchanged(child.stdout.readline().strip().removesuffix("/v1"), STEPS)


def test_the_released_exchange_gets_the_same_statuses(replies):
    assert [reply.status for reply in replies] == [step["status"] for step in STEPS]


def test_every_reply_keeps_its_keys(replies):
    for step, reply in zip(STEPS, replies, strict=True):
        assert surface.keys(step["reply"]) - surface.keys(reply.json) == set(), step["path"]


@pytest.mark.parametrize("key", ["requests", "calls", "effects", "bill", "trace", "transcript"])
def test_a_scope_reports_what_it_did_in_the_release(replies, key):
    for step, reply in zip(STEPS, replies, strict=True):
        if step.get("method") == "GET" and step["status"] == 200:
            assert list(surface.lost(step["reply"][key], reply.json[key], key)) == []
