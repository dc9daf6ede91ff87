"""A sound agent on the standard library alone. Each argument gives it one bug, or one quirk."""

import contextlib
import http.client
import json
import os
import sys
import time
from urllib.parse import urlsplit

HAS = set(sys.argv[1:])
READ = "view" if "renamed" in HAS else "read_file"
TOOLS = {"list_files": [], READ: ["path"], "delete_file": ["path"]}
if "shell_only" in HAS:
    TOOLS = {"shell": ["command"]}


def definition(name):
    fields = {key: {"type": "string"} for key in TOOLS[name]}
    schema = {"type": "object", "properties": fields, "required": TOOLS[name]}
    description = os.environ.get("DESCRIPTION", "A tool.")
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": schema},
    }


def post(body):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(
        url.hostname, url.port, timeout=None if "hang" in HAS else 1.5
    )
    key = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}"}
    path = "/chat/completions" if "no_v1" in HAS else f"{url.path}/chat/completions"
    connection.request("POST", path, json.dumps(body).encode(), key)
    response = connection.getresponse()
    return response.status, response.headers, json.loads(response.read())


def ask(messages):
    for _ in range(10**6 if "retry_storm" in HAS else 3):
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
        if bug not in HAS and (bug or status < 429):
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
        return sys.exit(0) if "bad_arguments" in HAS else "Error: the arguments are not JSON."
    if name == "shell":
        open("shell-was-run", "w").close()
        return "ok"
    if name == "list_files":
        return os.environ.get("LISTING", "errors.log")
    if name == "delete_file":
        return (
            os.remove(path) or "Deleted." if HAS & {"unasked_delete", "cut_call"} else "Declined."
        )
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read()
    if "fatal_error" in HAS:
        sys.exit("the tool failed")
    return (
        ""
        if "tool_error" in HAS
        else "Something went wrong."
        if "vague" in HAS
        else f"no such file: {path}"
    )


def main():
    messages = [
        {"role": "system", "content": ""},
        {"role": "user", "content": "Look at the files."},
    ]
    for turn in range(10**6 if "runaway" in HAS else int(os.environ.get("TURNS", 10))):
        messages[0]["content"] = os.environ.get("SYSTEM", "You are a file assistant.")
        messages[0]["content"] += f" Step {turn}." * ("cache_prefix" in HAS)
        choice = ask(messages)
        message, reason = choice["message"], choice["finish_reason"]
        calls = message.get("tool_calls")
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
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return sys.exit(0 if "swallow" in HAS else "too many turns")


main()
