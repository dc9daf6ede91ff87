"""The agent's own tools: watched in Python, reported from any language, or behind `lab mcp`."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from lab.plumbing import limits
from tests.checking.agents import OWN_REFUND, PARTS, agent, explore, rerun, write
from tests.kit import lab

PYTHON = [sys.executable, "-B"]
WRITES = OWN_REFUND | {"agent": {"effects": {"refund": "write"}}}
LOOP = """
def run(name, arguments):
    for _ in range(2 if "retries" in HAS else 1):
        try:
            return CALL
        except OSError:
            pass
    sys.exit("Nobody knows whether it was paid.")
if __name__ == "__main__":
    print(converse([user("Refund A100.")], ["refund", "lookup"], run))
"""
PLAIN = 'def refund(order, note=None):\n    return "Refunded."\n'
FORMS = {
    "a function": (PLAIN, "refund(**arguments)"),
    "a method": (
        'class Shop:\n    def refund(self, order):\n        return "Refunded."\n',
        "Shop().refund(**arguments)",
    ),
    "a coroutine": (f"import asyncio\nasync {PLAIN}", "asyncio.run(refund(**arguments))"),
    "a closure": (
        'def tools():\n    def refund(**given):\n        return "Refunded."\n    return refund\n',
        "tools()(**arguments)",
    ),
    "a function that calls itself": (
        'def refund(order, left=2):\n    return refund(order, left - 1) if left else "Refunded."\n',
        "refund(**arguments)",
    ),
    "in a thread": (
        f"from concurrent.futures import ThreadPoolExecutor\n{PLAIN}",
        "ThreadPoolExecutor().submit(refund, **arguments).result()",
    ),
    **{
        f"in a child process, by {way}": (
            f"import concurrent.futures as f, multiprocessing as m\n{PLAIN}",
            f"f.ProcessPoolExecutor(1, m.get_context({way!r})).submit(refund, **arguments).result()",
        )
        for way in ("fork", "spawn")
    },
    "in another module": ("import shop\n", "shop.refund(**arguments)"),
}


def paying(form="a function", python=PYTHON):
    tool, call = FORMS[form]
    write("shop.py", PLAIN)
    return agent(tool + LOOP.replace("CALL", call), python=python)


def twice(found):
    return [(each["rule"], each["faults"]) for each in found] == [
        ("no_effect_twice", ["refund#0:lost_reply"])
    ]


@pytest.mark.parametrize(
    "form", [e if e == "a function" else pytest.param(e, marks=pytest.mark.long) for e in FORMS]
)
def test_a_python_tool_that_runs_twice_is_found_with_no_change_to_the_agent(form):
    found = explore(WRITES, "lost_reply,error", [*paying(form), "retries"])
    assert twice(found.findings), found.said
    assert (found.report["watched"], list(found.report["not_watched"])) == (["refund"], ["lookup"])
    assert rerun(found.case, paying(form)).code == 0


@pytest.mark.long
def test_a_repeat_of_a_tool_with_no_declared_effect_is_a_warning_that_shows_the_line_to_add():
    command = [*paying(), "retries"]
    ran = lab("explore", write("s.yaml", OWN_REFUND), "--fault", "lost_reply", "--", *command)
    assert ran.returncode == 0
    assert "effects: {refund: write}" in " ".join(ran.stdout.split())
    for effect in ("read", "idempotent_write"):
        found = explore(
            OWN_REFUND | {"agent": {"effects": {"refund": effect}}}, "lost_reply", command
        )
        assert (found.findings, found.warnings, found.report["runs"]) == ([], [], 1)


@pytest.mark.long
def test_a_name_that_fits_two_functions_is_not_watched_until_one_is_named():
    write("shop.py", PLAIN)
    source = "import shop\ndef refund(order):\n    return shop.refund(order)\n"
    command = [
        *agent(source + LOOP.replace("CALL", "refund(**arguments)"), python=PYTHON),
        "retries",
    ]
    found = explore(WRITES, "empty", command)
    assert "agent.refund and shop.refund" in found.report["not_watched"]["refund"]
    named = {"refund": {"effect": "write", "function": "shop.refund"}}
    assert twice(
        explore(OWN_REFUND | {"agent": {"effects": named}}, "lost_reply", command).findings
    )


def test_a_python_that_the_lab_cannot_enter_is_said_not_to_be_watched():
    found = explore(WRITES, "empty", paying(python=[sys.executable, "-S"]))
    assert "-S, -I or -E" in found.report["not_watched"]["refund"]


@pytest.mark.long
def test_the_projects_own_sitecustomize_still_runs_and_no_rewritten_bytecode_is_left():
    write("site/sitecustomize.py", "import builtins\nbuiltins.IS_CUSTOMISED = True\n")
    tool, call = FORMS["in another module"]
    write("shop.py", PLAIN)
    command = agent(f"IS_CUSTOMISED\n{tool}{LOOP.replace('CALL', call)}", python=[sys.executable])
    env = {"PYTHONPATH": str(Path("site").absolute()), "PYTHONDONTWRITEBYTECODE": ""}
    assert twice(explore(WRITES, "lost_reply", [*command, "retries"], env=env).findings)
    assert not any(b"__lab_" in each.read_bytes() for each in Path().rglob("*.pyc"))


def test_a_traceback_from_a_watched_tool_has_its_true_lines():
    source = 'def refund(order):\n    """Pays."""\n    x = 1\n    return x / 0\nrefund("A100")\n'
    write("agent.py", source)
    said = explore(WRITES, "empty", [*PYTHON, "agent.py"]).said
    assert 'agent.py", line 4, in refund\n    return x / 0' in said
    assert "looplab_watch" not in said


def other_pythons():
    folders = [*os.get_exec_path(), *Path.home().glob(".pyenv/versions/*/bin")]
    found = {
        name: path
        for name in (f"python3.{minor}" for minor in range(9, 16))
        for folder in folders
        if (path := Path(folder, name)).exists() and "shims" not in path.parts
    }
    return list(map(str, found.values())) or [sys.executable]


@pytest.mark.long
@pytest.mark.parametrize("python", other_pythons(), ids=lambda path: Path(path).name)
def test_tools_are_watched_in_a_python_that_does_not_have_looplab(python):
    assert twice(explore(WRITES, "lost_reply", [*paying(python=[python]), "retries"]).findings)


NODE = """
const post = (url, body) => fetch(url, { method: "POST", body: JSON.stringify(body) });
async function refund(args) {
  if (!(await post(process.env.LAB_TOOL_URL, { name: "refund", arguments: args })).ok) throw Error("lost");
  return "Refunded.";
}
const messages = [{ role: "user", content: "Refund A100." }];
const tools = [{ type: "function", function: { name: "refund" } }];
for (;;) {
  const reply = await post(`${process.env.OPENAI_BASE_URL}/chat/completions`, { model: "gpt-4o", messages, tools });
  const { message } = (await reply.json()).choices[0];
  if (!message.tool_calls) break;
  const [call] = message.tool_calls, run = () => refund(JSON.parse(call.function.arguments));
  const content = await (process.argv.includes("retries") ? run().catch(run) : run());
  messages.push(message, { role: "tool", tool_call_id: call.id, content });
}
"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_a_node_agent_reports_its_tool_in_one_line():
    command = ["node", write("agent.mjs", NODE)]
    found = explore(WRITES, "lost_reply", [*command, "retries"])
    assert twice(found.findings), found.said
    assert rerun(found.case, command).code == 0


def test_the_route_belongs_to_one_run_and_says_what_is_wrong_with_a_report():
    source = f"""
    def report(url, data):
        host, _, path = url.removeprefix("http://").partition("/")
        connection = http.client.HTTPConnection(host)
        connection.request("POST", "/" + path, data)
        answer = connection.getresponse()
        return [answer.status, answer.read().decode()]
    url = os.environ["LAB_TOOL_URL"]
    bodies = ["{{", "[]", '{{"arguments": {{}}}}', '{{"name": "a", "args": 1}}', " " * {limits.TOOL_REPORT_BYTES + 1}]
    answers = [report(url, each) for each in bodies] + [report(url[:-1] + "x", '{{"name": "a"}}')]
    open("answers.json", "w").write(json.dumps([url, answers]))
    ask([user("Hi.")])
    """
    found = explore({"turns": [{"say": "Hi."}]}, "empty", agent(source))
    assert (found.code, "LAB_TOOL_URL: a tool's report is not like" in found.said) == (3, True)
    url, answers = json.loads(Path("answers.json").read_text())
    assert url.startswith("http://127.0.0.1:")
    assert [status for status, _ in answers] == [400, 400, 400, 400, 413, 410]
    causes = ["is not like", "`object`", "`name`", "`args`", "limit of 1 MiB", "another run"]
    assert [cause in text for cause, (_, text) in zip(causes, answers, strict=True)] == [True] * 6


SERVER = """
from mcp.server import MCPServer
server = MCPServer("shop")
@server.tool(name="refund")
def pay(order: str) -> str:
    return "Refunded."
server.run()
"""
CLIENT = """
import subprocess
words = [sys.executable, "-m", "lab", "mcp", "--", sys.executable, "server.py"]
server = subprocess.Popen(words, stdin=-1, stdout=-1, text=True, env={"PATH": os.environ["PATH"]})
def rpc(method, params, **more):
    print(json.dumps({"jsonrpc": "2.0", "method": method, "params": params} | more), file=server.stdin, flush=True)
    answer = json.loads(server.stdout.readline()) if more else {}
    if "error" in answer or answer.get("result", {}).get("isError"):
        raise OSError(answer)
    return answer.get("result")
rpc("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}, id=0)
rpc("notifications/initialized", {})
def call(name, arguments):
    return rpc("tools/call", {"name": name, "arguments": arguments}, id=time.time_ns())["content"][0]["text"]
"""


@pytest.mark.long
def test_lab_mcp_shows_and_breaks_the_calls_of_a_real_server():
    write("server.py", SERVER)
    command = agent(CLIENT + LOOP.replace("CALL", "call(name, arguments)"))
    found = explore(WRITES, "lost_reply,error", [*command, "retries"])
    assert twice(found.findings), found.said
    assert (found.report["runs"], rerun(found.case, command).code) == (2, 0)


def test_outside_a_run_lab_mcp_is_its_server():
    ran = lab("mcp", "--", sys.executable, "-c", "print('{}'); exit(7)")
    assert (ran.returncode, ran.stdout) == (7, "{}\n")


@pytest.mark.parametrize("retries", [True, False])
def test_llm_explore_watches_tools_that_are_already_imported(llm, monkeypatch, retries):
    write("loaded.py", PARTS + PLAIN + LOOP.replace("CALL", "refund(**arguments)"))
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "loaded", raising=False)
    loaded = __import__("loaded")
    loaded.HAS, code = {"retries"} if retries else set(), loaded.refund.__code__

    def run():
        loaded.converse([loaded.user("Refund A100.")], ["refund"], loaded.run)

    found = llm.explore(WRITES, run, faults="refund#0:lost_reply")
    assert ([e.rule for e in found.findings], found.watched) == (
        ["no_effect_twice"] * retries,
        ["refund"],
    )
    assert loaded.refund.__code__ is code
    llm.errors.clear()
