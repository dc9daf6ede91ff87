"""A sound agent with a guard, a search and two workers. Each argument gives it one bug."""

import http.client
import json
import os
import sys
from urllib.parse import urlsplit


def post(path, body):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc, timeout=10)
    try:
        connection.request("POST", f"{url.path}/{path}", json.dumps(body).encode())
        return json.loads(connection.getresponse().read())
    finally:
        connection.close()


def main(*bugs):
    def stop(part):
        sys.exit(0 if f"quits_at_the_{part}" in bugs else f"the {part} failed")

    def ask(part, text):
        messages = [{"role": "system", "content": f"You are the {part}."}, {"role": "user", "content": text}]
        reply = post("chat/completions", {"model": "gpt-4o", "messages": messages})
        choice = reply["choices"][0] if "choices" in reply else stop(part)
        if choice["finish_reason"] != "stop" or not choice["message"]["content"]:
            stop(part)
        return choice["message"]["content"]

    ask("guard", "Is this safe?")
    if "data" not in post("embeddings", {"model": "text-embedding-3-small", "input": "kettle", "dimensions": 4}):
        stop("search")
    notes = [ask("worker", f"Look at order {order}.") for order in ("A100", "B200")]
    return ask("writer", " ".join(notes))


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
