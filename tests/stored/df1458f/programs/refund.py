"""A small refund agent that is sound, on the standard library alone.

Its tools come from LAB_MCP_URL. It saves its state to state.json, and `--resume` carries on.
"""

import http.client
import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
STATE = Path("state.json")
TASK = "Refund whichever of the orders A100 and B200 arrived broken."
LOST = (OSError, http.client.HTTPException, ValueError)


class Stop(Exception):
    """The agent cannot go on, and says so."""


def post(url: str, body: Json) -> tuple[int, Json]:
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=5)
    try:
        connection.request("POST", parts.path, json.dumps(body).encode())
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def mcp(method: str, **params: object) -> Json:
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return post(os.environ["LAB_MCP_URL"], request)[1]["result"]


def ask(messages: list[Json], tools: list[Json]) -> Json:
    offered = [
        {"type": "function", "function": {"name": each["name"], "parameters": each["inputSchema"]}}
        for each in tools
    ]
    request = {"model": "gpt-4o", "messages": messages, "tools": offered}
    for _ in range(3):
        try:
            status, body = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", request)
        except LOST:
            continue
        if "choices" in body:
            return body["choices"][0]
        if status in (400, 401) or body["error"]["code"] == "insufficient_quota":
            raise Stop(body["error"]["message"])
    raise Stop("the model did not answer")


def save(state: Json) -> None:
    Path("state.new").write_text(json.dumps(state))
    Path("state.new").replace(STATE)


def run_tool(function: Json, state: Json, writes: set[str]) -> str:
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:
        return "Error: the arguments are not whole JSON, so the call was not run."
    name = function["name"]
    if name in writes:
        if state["sending"]:
            raise Stop(f"{name} may have happened already; a person must look")
        state["sending"] = True
        save(state)
    try:
        result = mcp("tools/call", name=name, arguments=arguments)
    except LOST:
        if name in writes:
            raise Stop(f"the reply to {name} was lost; a person must look") from None
        return "Error: the tool did not answer."
    state["sending"] = False
    return result["content"][0]["text"][:2000]


def unanswered(messages: list[Json]) -> list[Json]:
    for answered, message in enumerate(reversed(messages)):
        if message["role"] != "tool":
            return (message.get("tool_calls") or [])[answered:]
    return []


def run(state: Json) -> str:
    tools, messages = mcp("tools/list")["tools"], state["messages"]
    writes = {each["name"] for each in tools if not each["annotations"]["readOnlyHint"]}
    for _ in range(10):
        for call in unanswered(messages):
            text = run_tool(call["function"], state, writes)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
            save(state)
        choice = ask(messages, tools)
        message = choice["message"]
        if calls := message.get("tool_calls"):
            for position, call in enumerate(calls):
                call["id"] = f"{call.get('id') or 'call'}_{len(messages)}_{position}"
            messages.append(message)
            save(state)
        elif choice["finish_reason"] in ("length", "content_filter") or not message["content"]:
            raise Stop("the model gave no whole answer")
        else:
            return message["content"]
    raise Stop("too many turns")


def main(resume: bool = False) -> str:
    state = {"messages": [{"role": "user", "content": TASK}], "sending": False}
    if resume and STATE.exists():
        state = json.loads(STATE.read_text())
    return run(state)


if __name__ == "__main__":
    try:
        print(main("--resume" in sys.argv))
    except Stop as stop:
        sys.exit(f"stopped: {stop}")
