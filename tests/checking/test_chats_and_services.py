"""Agents that read their user from stdin, and agents that are servers."""

import shlex
import sys

import pytest

from tests.checking.agents import agent, explore, rerun

PYTHON = [sys.executable, "-B"]
TURNS = [{"say": "Hello."}, {"call": {"refund": {"order": "A100"}}}, {"say": "It is refunded."}]
ANSWER = """
def refund(order):
    return "Refunded."
history = []
def answer(line):
    for is_last in ([False, True] if "retries" in HAS else [True]):
        try:
            text = converse(tried := [*history, user(line)], ["refund"], lambda _, given: refund(**given))
        except Failed:
            if is_last:
                raise
        else:
            history[:] = tried
            return text
"""
CHAT = ANSWER + "while line := input():\n    print(answer(line))\n"
SERVICE = (
    ANSWER
    + """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            said = {"text": answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))}
        except Failed:
            "dies" in HAS and os._exit(9)
            said = {"error": {"message": "failed"}}
        self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(said).encode())
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
)
CLIENT = 'for line in ("Hi.", "Refund A100."):\n    print(post("localhost:" + os.environ["PORT"], line))\n'


def script(**block):
    return {"turns": TURNS, "agent": {"effects": {"refund": "write"}} | block}


def served(*habits):
    service = shlex.join([*agent(SERVICE, "service.py", PYTHON), *habits])
    return script(service=service, command=agent(CLIENT, "client.py"))


@pytest.mark.long
def test_a_chat_that_pays_twice_is_found_and_its_case_holds_the_lines():
    command = agent(CHAT, python=PYTHON)
    found = explore(
        script(input=["Hi.", "Refund A100.", ""]), "server_error", [*command, "retries"]
    )
    assert [(e["rule"], e["faults"]) for e in found.findings] == [
        ("no_effect_twice", ["2:server_error"])
    ]
    assert rerun(found.case, command).code == 0


def test_a_chat_with_no_input_is_told_of_the_key():
    found = explore(script(), "empty", agent(CHAT))
    assert (found.code, "`input`" in found.said) == (3, True)


@pytest.mark.long
def test_a_service_that_pays_twice_is_found_and_the_sound_one_is_not_accused():
    found = explore(served("retries"), "server_error")
    assert (found.rules, found.report["watched"]) == (["no_effect_twice"], ["refund"])
    assert rerun(found.case).code == 1
    sound = explore(served(), "server_error")
    assert (sound.code, sound.report["inconclusive"]) == (0, 0)


def test_a_service_that_ends_before_it_listens_is_quoted():
    block = script(service="echo no such module >&2; exit 4", command=agent(CLIENT))
    found = explore(block, "empty")
    assert found.code == 3
    assert "ended before it listened on $PORT" in found.said
    assert "no such module" in found.said


@pytest.mark.long
def test_a_handler_that_crashes_is_reported_though_its_server_goes_on():
    block = served()
    agent(SERVICE.replace('"dies" in HAS and os._exit(9)', "{}[0]"), "service.py")
    found = explore(block, "auth")
    assert [each["cause"] for each in found.warnings] == ["KeyError in do_POST (service.py)"]
