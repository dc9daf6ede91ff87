import http.client
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import refund
import team

HERE = Path(__file__).parent.parent
FORMAT_2 = HERE.parent / "format-2"
SENT = json.loads((FORMAT_2 / "traces.json").read_bytes())
LOOP = {"turns": [{"call": {"read_file": {"path": "errors.log"}}}, {"say": "A timeout."}]}
USER = {"role": "user", "content": "Go."}


@pytest.fixture
def check(llm, snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def both():
        assert llm.trace == snapshot(name="trace")
        assert llm.transcript == snapshot(name="transcript")

    return both


def send(llm, path, data, headers=None, method="POST"):
    url = urlsplit(llm.base_url.removesuffix("/v1"))
    connection = http.client.HTTPConnection(url.netloc, timeout=10)
    try:
        connection.request(method, f"{url.path}/{path}", data, headers or {})
        return connection.getresponse().read()
    finally:
        connection.close()


def post(llm, path, body):
    return json.loads(send(llm, path, json.dumps(body).encode()))


@pytest.mark.parametrize("name", SENT)
def test_a_replay_of_each_vendor(llm, check, name):
    llm.replay(FORMAT_2 / f"{name}.jsonl")
    for sent in SENT[name]["requests"]:
        send(llm, sent["path"], sent["body"].encode("latin-1") or None, sent["headers"], sent["method"])
    check()


def test_gemini(llm, check):
    llm.script(LOOP, vendors=["gemini"])
    path = "v1beta/models/gemini-2.5-flash:generateContent"
    body = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "Go."}]}],
        "tools": [{"functionDeclarations": [{"name": "read_file"}]}],
    }
    reply = post(llm, path, body)["candidates"][0]["content"]
    result = {"functionResponse": {"name": "read_file", "response": {"result": "ok"}}}
    body["contents"] += [reply, {"role": "user", "parts": [result]}]
    post(llm, path, body)
    check()


def test_converse(llm, check):
    llm.script(LOOP, vendors=["converse"])
    path = "model/us.amazon.nova-micro-v1%3A0/converse"
    tool = {"toolSpec": {"name": "read_file", "inputSchema": {"json": {"type": "object"}}}}
    body = {"messages": [{"role": "user", "content": [{"text": "Go."}]}], "toolConfig": {"tools": [tool]}}
    reply = post(llm, path, body)["output"]["message"]
    result = {"toolUseId": reply["content"][0]["toolUse"]["toolUseId"], "content": [{"text": "ok"}]}
    body["messages"] += [reply, {"role": "user", "content": [{"toolResult": result}]}]
    post(llm, path, body)
    check()


def test_azure(llm, check):
    llm.script({"turns": [{"say": "Hello."}]}, vendors=["azure"])
    post(llm, "openai/deployments/mine/chat/completions?api-version=2024-10-21", {"messages": [USER]})
    check()


def test_an_image_and_a_reply_that_comes_back_changed(llm, check):
    llm.script({"turns": [{"say": "A dot."}, {"say": "Black."}]})
    image = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lGODlhAQABAAAAACw="}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, image]}]
    post(llm, "v1/chat/completions", {"model": "gpt-4o", "messages": messages})
    messages += [{"role": "assistant", "content": "A spot."}, USER]
    post(llm, "v1/chat/completions", {"model": "gpt-4o", "messages": messages})
    check()


def test_branches_and_embeddings(llm, check):
    llm.script(HERE / "inputs" / "team.yaml")
    team.main()
    check()


@pytest.mark.parametrize("faults", [[], ["1:server_error"]], ids=["clean", "retried"])
def test_mcp_tools(llm, check, faults):
    llm.script(HERE / "inputs" / "refund.yaml", faults=faults)
    refund.main()
    check()


def test_mcp_tools_with_faults(llm, check):
    llm.script(HERE / "inputs" / "flaky.yaml")
    refund.main()
    check()


@pytest.mark.parametrize(("name", "agent"), [("exec-tools", refund), ("record-team", team)], ids=["tools", "team"])
def test_a_replay_of_an_app(llm, check, name, agent):
    llm.replay(HERE / "traces" / f"{name}.jsonl")
    agent.main()
    check()
