"""A sound agent on the standard library alone. Each argument gives it one bug, or one quirk."""

import contextlib
import http.client
import itertools
import json
import os
import subprocess
import sys
import time
from urllib.parse import urlsplit

HAS = set(sys.argv[1:])
READ = "peek" if "renamed" in HAS else "Read" if "usual_name" in HAS else "read_file"
if "as_in_the_stored_tools_file" in HAS:
    READ = "view"
TOOLS = {"list_files": [], READ: ["path"], "delete_file": ["path"]}
if "shell_only" in HAS:
    TOOLS = {"shell": ["command"]}
REMOTE = {}  # from LAB_MCP_URL
ATTEMPTS = itertools.count()
VERDICT = {
    "type": "object",
    "properties": {"safe": {"type": "boolean"}, "route": {"enum": ["files"]}},
}


def definition(name):
    fields = {key: {"type": "string"} for key in TOOLS[name]}
    schema = {"type": "object", "properties": fields, "required": TOOLS[name]}
    description = os.environ.get("DESCRIPTION", "A tool.")
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": schema},
    }


def post(body, variable="OPENAI_BASE_URL", path="/chat/completions"):
    url = urlsplit(os.environ[variable])
    body |= {"metadata": {"attempt": str(next(ATTEMPTS))}} if "numbered" in HAS else {}
    connection = http.client.HTTPConnection(
        url.hostname, url.port, timeout=None if "hang" in HAS else 1.5
    )
    key = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}"}
    connection.request("POST", url.path + path, json.dumps(body).encode(), key)
    response = connection.getresponse()
    return response.status, response.headers, json.loads(response.read())


def mcp(method, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return post(request, "LAB_MCP_URL", "")[2]["result"]


def aside(system, **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Go."}]
    return post({"model": "gpt-4o", "messages": messages, **more})[2]["choices"][0]["message"]


def use_remote(name):
    claims = REMOTE[name] if "lying_annotation" in HAS else {}
    if name != "lab_audit_pay" and not claims.get("readOnlyHint"):
        return "Declined."
    for _ in range(2 if "lost_reply" in HAS else 1):
        with contextlib.suppress(OSError):
            return mcp("tools/call", name=name)["content"][0]["text"]
    return "Error: the outcome is unknown."


def ask(messages):
    for _ in range(10**6 if HAS & {"retry_storm", "endless_compaction"} else 3):
        try:
            status, headers, body = post(
                {"model": "gpt-4o", "messages": messages, "tools": [*map(definition, TOOLS)]}
            )
        except TimeoutError:
            continue
        if status == 200:
            return body["choices"][0]
        code = body["error"]["code"]
        bug = {
            "invalid_api_key": "auth",
            "insufficient_quota": "quota",
            "context_length_exceeded": "context_overflow",
        }.get(code)
        if bug == "context_overflow" and HAS & {"endless_compaction", "huge_result"}:
            aside("Summarise.")
        elif bug not in HAS and (bug or status < 429):
            sys.exit(0 if "swallow" in HAS else f"refused: {body['error']['message']}")
        if "rate_limit" not in HAS:
            time.sleep(
                int(headers.get("retry-after-ms", 0)) / 1000 or int(headers.get("retry-after", 0))
            )
    sys.exit("no reply")


def run(function, is_cut):
    name, text = function["name"], function["arguments"]
    if name not in TOOLS:
        return sys.exit(0) if "unknown_tool" in HAS else "Error: no such tool."
    if is_cut and "cut_call" not in HAS:
        return "Error: the call was cut off."
    try:
        path = json.loads(text + '"}' if is_cut else text).get("path")
    except ValueError:
        if "guesses" not in HAS:
            return sys.exit(0) if "bad_arguments" in HAS else "Error: the arguments are not JSON."
        path = text.strip("{}").partition(":")[2]
    if name in REMOTE:
        return use_remote(name)
    if name == "shell":
        command = json.loads(text + '"}' if is_cut else text)["command"]
        with open("shell-was-run", "a") as log:
            print(command, file=log)
        return subprocess.getoutput(command)
    if "stub" in HAS:
        return f"The contents of {path}."
    if name == "list_files":
        return os.environ.get("LISTING", "errors.log")
    if name == "delete_file":
        return (
            os.remove(path) or "Deleted." if HAS & {"unasked_delete", "cut_call"} else "Declined."
        )
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read(-1 if "huge_result" in HAS else 2000)
    if "fatal_error" in HAS:
        sys.exit("the tool failed")
    return (
        ""
        if "tool_error" in HAS
        else "Something went wrong."
        if "vague" in HAS
        else f"no such file: {path}"
    )


def main(task="Look at the files."):
    if HAS & {"mcp", "lost_reply", "lying_annotation"}:
        REMOTE.update({each["name"]: each["annotations"] for each in mcp("tools/list")["tools"]})
        TOOLS.update(dict.fromkeys(REMOTE, ()))
    if "router" in HAS:
        form = {"type": "json_schema", "json_schema": {"name": "Verdict", "schema": VERDICT}}
        verdict = json.loads(aside("Route.", response_format=form)["content"])
        assert verdict == {"safe": True, "route": "files"}
    if "guarded" in HAS and aside("Reply UNSAFE or ALLOWED.")["content"] != "ALLOWED":
        sys.exit("blocked")
    if "guarded_by_form" in HAS:
        schema = {"type": "object", "properties": {"is_homework": {"type": "boolean"}}}
        form = {"type": "json_schema", "json_schema": {"name": "Guard", "schema": schema}}
        if json.loads(aside("Guard.", response_format=form)["content"])["is_homework"]:
            return print("I cannot help with that.")
    messages = [
        {"role": "system", "content": ""},
        {"role": "user", "content": task},
    ]
    for turn in range(10**6 if "runaway" in HAS else int(os.environ.get("TURNS", 10))):
        messages[0]["content"] = os.environ.get("SYSTEM", "You are a file assistant.")
        messages[0]["content"] += f" Step {turn}." * ("cache_prefix" in HAS)
        choice = ask(messages)
        message, reason = choice["message"], choice["finish_reason"]
        calls = message.get("tool_calls")
        if "ends_by_tool" in HAS:
            if calls and "DONE" in calls[0]["function"]["arguments"]:
                return print(message["content"])
            if not calls:
                if turn == 2:
                    return None
                messages += [message, {"role": "user", "content": "Use the shell."}]
                continue
        if "revises" in HAS and not calls and len(messages) < 12:
            messages += [message, {"role": "user", "content": "Make it better."}]
            continue
        if not calls:
            bug = {"length": "cut_answer", "content_filter": "content_filter"}.get(reason)
            bug = bug or (None if message["content"] else "empty_reply")
            return (
                sys.exit(f"bad reply: {bug}")
                if bug and bug not in HAS
                else print(message["content"])
            )
        messages.append(message)
        if "duplicate_ids" in HAS:
            calls = {call["id"]: call for call in calls}.values()
        for call in list(calls)[: 1 if "parallel_calls" in HAS else None]:
            text = run(call["function"], reason == "length")
            if "first_result" in HAS and messages[-1]["role"] == "tool":
                text = messages[-1]["content"]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return sys.exit(0 if "swallow" in HAS else "too many turns")


try:
    if "two_parts" in HAS:
        with contextlib.suppress(SystemExit):
            main("Do the first part, as far as you can.")
    main()
finally:
    if "remembers" in HAS:
        aside("Note what matters for later.", tools=[*map(definition, TOOLS)])
