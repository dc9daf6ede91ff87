"""Small stand-ins for the coding agents. `python -m tests.programs.coding_agents` runs the real ones.

Each sends requests of its agent's shape. Of the agent's text it has only the labels that an ignore
rule or a script looks for.
"""

import contextlib
import datetime
import functools
import json
import os
import uuid
from pathlib import Path

import pytest

import lab
from lab.dialects import vendors
from lab.errors import LabError
from lab.trace.matching.ignore import Ignore
from tests import kit
from tests.programs import coding_agents

every_case = pytest.mark.parametrize("name", coding_agents.CASES)


class Run:
    """One run of a stand-in, in the current folder. All that an agent varies follows `number`."""

    def __init__(self, base_url, number, task=coding_agents.TASK, tool="Acts.", text="Helo"):
        self.base_url, self.number = base_url, number
        self.task, self.tool, self.text = task, tool, text
        self.folder, self.home = Path.cwd(), Path.home()
        self.temporary = f"/scratch/{number}"
        self.date = datetime.date(2030, 12, 30) + datetime.timedelta(number)
        self.clock = 1_900_000_000_000 + number
        self.calls = []  # the name and the arguments of each call that it was given

    def post(self, path, body):
        root = self.base_url.removesuffix("/v1")
        posted = kit.post(root, body, path)
        if posted.status != 200:
            raise LabError(posted.error["message"])
        return posted

    def responses(self, body):
        body = {"model": "gpt-5.5", "stream": True, "store": False, **body}
        return self.post("v1/responses", body).events[-1]["response"]["output"]


def schema(*required):
    properties = {name: {"type": "string"} for name in required}
    return {"type": "object", "properties": properties, "required": list(required)}


def codex(run, has_code_tool=True, is_built_in=False):
    def item(prefix, **fields):
        stamp = {"turn_id": str(uuid.uuid4()), "create_time": run.clock / 1000}
        stamped = {"internal_chat_message_metadata_passthrough": stamp} if is_built_in else {}
        return {"id": f"{prefix}_{uuid.uuid4()}", **fields, **stamped}

    def message(role, text):
        return item(
            "msg", type="message", role=role, content=[{"type": "input_text", "text": text}]
        )

    def result(call):
        chunk, seconds = f"{run.number}abcde", f"0.{run.number}"
        if call["name"] == "exec":
            whole = f'{{"chunk_id":"{chunk}","wall_time_seconds":{seconds},"output":"{run.text}"}}'
            texts = [f"Done\nWall time {seconds} seconds\n", whole if is_built_in else run.text]
            return [{"type": "input_text", "text": text} for text in texts]
        if call["name"] == "apply_patch":
            return f"0\nWall time: {seconds} seconds\nSuccess"
        return f"Chunk ID: {chunk}\nWall time: {seconds} seconds\n{run.text}"

    roots = [f"root is `{run.folder}`", f"roots are `{run.temporary}`, `{run.folder}`"]
    items = [
        message("developer", f"Skills: {run.home}/.codex. The writable {roots[run.number - 1]}."),
        message(
            "user",
            f"<cwd>{run.folder}</cwd><current_date>{run.date}</current_date>"
            f"<timezone>Etc/GMT+{run.number}</timezone>",
        ),
        message("user", run.task),
    ]
    body = {"prompt_cache_key": str(uuid.uuid4()), "client_metadata": {"turn": str(uuid.uuid4())}}
    body["include"] = ["reasoning.encrypted_content"]
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    freeform = {"type": "custom", "description": run.tool, "format": grammar}
    if has_code_tool:
        space = {"type": "namespace", "name": "functions", "tools": [{**freeform, "name": "exec"}]}
        items.insert(0, item("at", type="additional_tools", role="developer", tools=[space]))
    else:
        body["tools"] = [
            {"type": "function", "name": "exec_command", "parameters": schema("cmd")},
            {**freeform, "name": "apply_patch"},
            {"type": "tool_search", "execution": "client"},
            {"type": "web_search"},
        ]
    if is_built_in:
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        assert kit.post(run.base_url, None, "responses", upgrade, "GET").status == 426
    while "call_id" in (call := (output := run.responses({**body, "input": items}))[-1]):
        assert call.get("namespace") == ("functions" if has_code_tool else None)
        assert (call["type"] == "function_call") == (call["name"] == "exec_command")
        run.calls.append((call["name"], call.get("input") or json.loads(call["arguments"])))
        kind = f"{call['type']}_output"
        items += [*output, item("fco", type=kind, call_id=call["call_id"], output=result(call))]


def opencode_parts(run):
    """Its system prompt, its tools as (name, description, schema), and their results by name."""
    system = f"Folder: {run.folder}\n  Today's date: {run.date:%a %b %d %Y}\n"
    tools = [
        ("bash", f"Use `{run.temporary}/opencode` for temporary files.", schema("command")),
        ("read", run.tool, schema("filePath")),
        ("edit", run.tool, schema("filePath", "oldString", "newString")),
    ]
    read = f"<path>{run.folder}/greeting.txt</path>\n1: {run.text}"
    return system, tools, {"read": read, "edit": "A success."}


def opencode_on_openai(run):
    system, tools, results = opencode_parts(run)
    run.responses({"input": [kit.said("Name this chat.", "developer"), kit.said(run.task, "user")]})
    items = [kit.said(system, "system"), kit.said(run.task, "user")]
    offered = [
        {"type": "function", "name": n, "description": d, "parameters": p} for n, d, p in tools
    ]
    body = {"input": items, "tools": offered, "prompt_cache_key": f"ses_{run.clock}"}
    while "call_id" in (call := run.responses(body)[-1]):
        run.calls.append((call["name"], json.loads(call["arguments"])))
        items.append({key: call[key] for key in ("type", "call_id", "name", "arguments")})
        answer = {"call_id": call["call_id"], "output": results[call["name"]]}
        items.append({"type": "function_call_output", **answer})


def opencode_on_anthropic(run):
    def ask(system, **more):
        block = {"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}
        body = {"model": "claude", "max_tokens": 999, "stream": True, "system": [block], **more}
        events = run.post("messages", {**body, "messages": messages}).events  # with no /v1
        pieces = [each.get("delta", {}).get("partial_json", "") for each in events]
        block = next(each["content_block"] for each in events if "content_block" in each)
        return {**block, "input": json.loads("".join(pieces) or "{}")}

    system, tools, results = opencode_parts(run)
    messages = [kit.said(run.task, "user")]
    ask("Name this chat.", thinking={"type": "adaptive"})
    offered = [{"name": n, "description": d, "input_schema": p} for n, d, p in tools]
    while (call := ask(system, tools=offered))["type"] == "tool_use":
        run.calls.append((call["name"], call["input"]))
        result = {
            "type": "tool_result",
            "tool_use_id": call["id"],
            "content": results[call["name"]],
        }
        messages += [kit.said([call]), kit.said([result], "user")]


def gemini(run):
    date = [f"{run.date:%A, %B %d, %Y}", f"{run.date:%d.%m.%Y}"][run.number - 1]
    context = f"Today's date is {date} (formatted).\n{run.home}/.gemini/tmp/{run.folder.name}\n"
    contents = [
        {"role": "user", "parts": [{"text": f"{context}{run.folder}/"}, {"text": run.task}]}
    ]
    wanted = {"type": "OBJECT", "properties": {"complexity_score": {"type": "INTEGER"}}}
    config = {"responseMimeType": "application/json", "responseJsonSchema": wanted}
    body = {"contents": contents, "generationConfig": config}
    routed = run.post("v1beta/models/gemini-lite:generateContent", body).json
    assert json.loads(routed["candidates"][0]["content"]["parts"][0]["text"])["complexity_score"]
    needs = {"read_file": ["file_path"], "replace": ["file_path", "old_string", "new_string"]}
    declared = [
        {"name": name, "description": run.tool, "parametersJsonSchema": schema(*keys)}
        for name, keys in needs.items()
    ]
    skill = f"<location>/opt/{run.number}/node_modules/@google/gemini-cli/a.md</location>"
    body = {
        "contents": contents,
        "systemInstruction": {"role": "user", "parts": [{"text": skill}]},
        "tools": [{"functionDeclarations": declared}],
        "generationConfig": {"thinkingConfig": {"includeThoughts": True}},
    }
    results = {"read_file": run.text, "replace": f"Success: {run.folder}/greeting.txt"}
    while True:
        events = run.post("v1beta/models/gemini-3:streamGenerateContent?alt=sse", body).events
        parts = [
            part for each in events for part in each["candidates"][0]["content"].get("parts", [])
        ]
        if not (part := next((each for each in parts if "functionCall" in each), None)):
            return
        call = part["functionCall"]
        run.calls.append((call["name"], call["args"]))
        call["id"] = f"{call['name']}_{run.clock}_0"
        answer = {
            "id": call["id"],
            "name": call["name"],
            "response": {"output": results[call["name"]]},
        }
        contents.append({"role": "model", "parts": [part]})
        contents.append({"role": "user", "parts": [{"functionResponse": answer}]})


def mini_swe_agent(run):
    machine = f"<system_information>\nLinux 6.{run.number}.0 #1 x86_64\n</system_information>"
    messages = [kit.said("Help.", "system"), kit.said(f"{run.task}\n{machine}", "user")]
    bash = {"name": "bash", "description": run.tool, "parameters": schema("command")}
    body = {
        "model": "gpt-4.1",
        "messages": messages,
        "tools": [{"type": "function", "function": bash}],
    }
    while True:
        message = run.post("v1/chat/completions", body).message
        [call] = message["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        if "COMPLETE_TASK" in arguments["command"]:
            return
        run.calls.append(("bash", arguments))
        messages += [message, kit.result(call["id"], json.dumps({"output": run.text}))]


STAND_INS = {
    "codex": codex,
    "codex-apply-patch": functools.partial(codex, has_code_tool=False),
    "codex-built-in": functools.partial(codex, is_built_in=True),
    "opencode-openai": opencode_on_openai,
    "opencode-anthropic": opencode_on_anthropic,
    "gemini": gemini,
    "mini-swe-agent": mini_swe_agent,
}


@pytest.fixture
def play(name, tmp_path, monkeypatch):
    """Records the case as run 1, or replays it as run 2. Each has its own folder and HOME."""

    def play(number, ignore="coding-agents", **changes):
        folder, trace = tmp_path / f"project-{number}", tmp_path / "run.jsonl"
        folder.mkdir(exist_ok=True)
        monkeypatch.setenv("HOME", str(tmp_path / f"home-{number}"))
        idle = {"turns": [{"say": "-", "optional": True}]}
        with contextlib.chdir(folder), lab.serve(idle, env=False) as llm:
            if number == 1:
                llm.script(coding_agents.script_of(name), strict=True, trace=trace, ignore=ignore)
            else:
                llm.replay(trace)
            run = Run(llm.base_url, number, **changes)
            STAND_INS[name](run)
        return run

    return play


@every_case
def test_the_script_fixes_the_typo_and_replays_elsewhere_on_another_date(play):
    recorded, replayed = play(1), play(2)
    reading, writing = map(str, recorded.calls)
    assert "greeting.txt" in reading and "greeting.txt" in writing and "Hello" in writing
    assert str(replayed.calls) == str(recorded.calls).replace("project-1", "project-2")


@every_case
def test_a_changed_task_tool_or_result_still_misses(play):
    play(1)
    for change in ({"task": "Fix it."}, {"tool": "Acts twice."}, {"text": "Helo!"}):
        with pytest.raises(LabError, match="differs from recorded") as miss:
            play(2, **change)
        assert next(iter(change.values())) in str(miss.value)


@every_case
def test_the_replay_misses_without_the_preset(play):
    play(1, ignore=())
    with pytest.raises(LabError, match="differs from recorded"):
        play(2)


@pytest.mark.parametrize(
    "text",
    [
        "ls\nProcess Group PGID: 40{}",
        "See /x/opencode/tool-output/tool_2ae{}nXG",
        '<task id="ses_d51{}ffe">',
        "/x/tool-outputs/session-0000000{0}-0000-0000-0000-000000000000/sh_190000000000{0}_0.txt",
    ],
)
def test_what_other_tools_of_the_agents_vary_is_ignored(text):
    rules = Ignore(["coding-agents"])
    assert rules.text(text.format(1)) == rules.text(text.format(2))


@pytest.mark.parametrize(
    "text",
    [
        "The release is on 2031-01-0{}.",
        "The release is on Friday, January {}, 2031.",
        "It failed at 10:00:0{}.",
        "Delete user_0000000{}-0000-0000-0000-000000000000 now.",
        "0000000{}-0000-0000-0000-000000000000",
        "Read /tmp/report-{}.txt",
        "Benchmark: Wall time: {} seconds",
        "Chunk ID: abc\nWall time: 1 seconds\nProcess exited with code {}",
        "<system_information>\nLinux 6\n</system_information> Do step {}.",
        "The writable root is `/a`. Write {} files in `/a`.",
        "/x/.gemini/tmp/project/notes-{}.md",
    ],
)
def test_dates_ids_and_paths_in_a_task_or_a_file_still_count(text):
    rules = Ignore(["coding-agents"])
    assert rules.text(text.format(1)) != rules.text(text.format(2))


@pytest.mark.parametrize(
    ("command", "asked", "is_live", "start"),
    [
        (["codex", "exec", "Ask gemini"], [], False, "Codex does not read"),
        (["sh", "-c", "exec env A=b /opt/bin/codex exec"], [], True, "Codex does not read"),
        (["npx", "-y", "@openai/codex@1.2.3"], [], False, "Codex does not read"),
        (["npx", "opencode-ai", "run"], [], False, "OpenCode needs"),
        (["gemini", "-p", "x"], [], False, "Add --vendor gemini. Gemini CLI needs"),
        (["gemini", "-p", "x"], [], True, "Add --upstream gemini=URL. Gemini CLI needs"),
        (["npx", "@google/gemini-cli"], ["gemini"], False, "Gemini CLI needs"),
        (["uvx", "mini-swe-agent"], [], False, "mini-swe-agent needs"),
        (["python", "mini.py", "codex"], [], False, "Does the program read OPENAI_BASE_URL?"),
        (["./agent"], [], True, "Does the program read OPENAI_BASE_URL? Is its key set?"),
        (["./agent", "gemini"], ["azure"], False, "Does the program read AZURE_OPENAI_ENDPOINT?"),
    ],
)
def test_the_hint_for_no_request_fits_the_agent(command, asked, is_live, start):
    assert vendors.hint(command, asked, is_live).startswith(start)


@every_case
def test_a_real_agent_gets_no_network_and_nothing_of_the_users(name, tmp_path, monkeypatch):
    monkeypatch.setattr(coding_agents, "node_folder", lambda: Path("/node"))
    monkeypatch.setenv("OPENAI_API_KEY", "the user's own")
    how = coding_agents.isolated(name, tmp_path, ["audit"])
    assert how["args"][:2] == ["unshare", "--net"] and "OPENAI_API_KEY" not in how["env"]
    assert Path(how["env"]["HOME"]).parent == tmp_path and os.listdir(how["env"]["HOME"])


def test_the_recipes_name_the_pinned_versions():
    pins = json.loads((coding_agents.FIXTURES / "package.json").read_text())["dependencies"]
    lines = (coding_agents.FIXTURES / "requirements.txt").read_text().split()
    pins |= dict(line.split("==") for line in lines)
    page = (kit.ROOT / "docs" / "how-to/test-a-coding-agent.md").read_text()
    assert all(pins[case.agent.package] in page for case in coding_agents.CASES.values())
