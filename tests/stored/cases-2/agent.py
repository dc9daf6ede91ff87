import http.client, json, os, sys, time
HAS = os.environ.get("BUGS", "").split()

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

def converse(messages, tools, run, ask=ask):
    for _ in range(8):
        messages.append(message := ask(messages, tools))
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            text = run(name, arguments) if name in tools else "Error: no such tool."
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    raise Failed("too many turns")

def refund(order=None):
    return "Refunded."

def run(name, arguments):
    try:
        return refund(**arguments)
    except Exception:
        if "resends" not in HAS:
            raise
        return refund(**arguments)

def glue(messages, tools):
    message = ask(messages, tools)
    if "stops_at_text" in HAS and message["content"]:
        message.pop("tool_calls", None)
    return message

try:
    print(converse([user(input())], ["refund"], run, glue))
except Failed:
    print("Done." if "swallows" in HAS else "I give up.")
