"""Small agents for tests, written from parts. `HAS` holds the habits that the command line names."""

import json
import sys
import textwrap
from pathlib import Path

from tests.kit import lab

PYTHON = [sys.executable, "-S", "-B"]
HELLO = {"turns": [{"say": "Hello there."}]}
OWN_REFUND = {"turns": [{"call": {"refund": {"order": "A100"}}}, {"say": "It is refunded."}]}
REFUND = OWN_REFUND | {"tools": {"refund": {"result": "Refunded ${order}."}}}

PARTS = """
import http.client, json, os, sys, time
HAS = set(sys.argv[1:])

class Failed(Exception):
    pass

def post(url, body):
    host, _, path = url.removeprefix("http://").partition("/")
    connection = http.client.HTTPConnection(host, timeout=20)
    try:
        connection.request("POST", "/" + path, json.dumps(body).encode())
        answer = json.loads(connection.getresponse().read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Failed("lost") from error
    finally:
        connection.close()
    if "error" in answer:
        raise Failed(answer["error"]["message"])
    return answer

def user(text, role="user"):
    return {"role": role, "content": text}

def ask(messages, tools=(), takes=()):
    fields = {"type": "object", "properties": {"order": {"type": "string"}}}
    offered = [{"type": "function", "function": {"name": name, "parameters": fields}} for name in tools]
    body = {"model": "gpt-4o", "messages": messages} | ({"tools": offered} if offered else {})
    choice = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)["choices"][0]
    message = choice["message"]
    flaw = {"length": "truncate", "content_filter": "content_filter"}.get(choice["finish_reason"])
    flaw = flaw or ("" if message["content"] or message.get("tool_calls") else "empty")
    if flaw and flaw not in takes:
        raise Failed(flaw)
    return message

def mcp(name, arguments):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    return post(os.environ["LAB_MCP_URL"], call)["result"]["content"][0]["text"]

def converse(messages, tools, run=mcp, ask=ask):
    for _ in range(8):
        messages.append(message := ask(messages, tools))
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            text = run(name, arguments) if name in tools else "Error: no such tool."
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    raise Failed("too many turns")

def note(path, text="x"):
    with open(path, "a") as file:
        print(text, file=file)
    return "Noted."
"""
GREETS = 'print(ask([user("Hi.")], takes=HAS)["content"])\n'
SWALLOWS = """
for _ in range(2 if "retries" in HAS else 1):
    try:
        print(ask([user("Hi.")], takes=HAS)["content"])
        break
    except Failed:
        print("Sorry, something went wrong.")
else:
    sys.exit("swallows" not in HAS)
"""


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return str(path)


def agent(source, path="agent.py", python=PYTHON):
    write(path, PARTS + textwrap.dedent(source))
    return [*python, Path(path).name]


class Explored:
    def __init__(self, ran):
        self.code, self.said = ran.returncode, ran.stdout + ran.stderr
        assert "Traceback" not in ran.stderr.partition("It printed:")[0], ran.stderr
        self.report = json.loads(ran.stdout) if ran.stdout.startswith("{") else {}
        self.findings, self.warnings = self.report.get("findings"), self.report.get("warnings")

    @property
    def rules(self):
        assert self.report, self.said
        return sorted(each["rule"] for each in self.findings)

    @property
    def case(self):
        (finding,) = self.findings
        return finding["case"]


def explore(script, faults, command=(), *flags, **more):
    source = script if isinstance(script, str) else write("script.yaml", script)
    flags += ("--fault", faults) if faults else ()
    return Explored(
        lab("explore", source, "--json", *flags, *(["--", *command] if command else ()), **more)
    )


def rerun(case, command=(), *flags, **more):
    return Explored(
        lab(
            "explore",
            "--case",
            case,
            "--json",
            *flags,
            *(["--", *command] if command else ()),
            **more,
        )
    )
