"""A tool loop on the official SDKs: python agent.py DIALECT [HABIT...]."""

import functools
import json
import os
import secrets
import sys
import time
import uuid

SYSTEM = "You are a file assistant."
TASK = "Which file mentions a timeout?"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
NAMES = ["list_files", "read_file", "delegate"]
FILES = {
    "errors.log": "worker 7 timed out\nafter 30000 ms",
    "notes.txt": 'Café ☕ is "closed".',
    "long.txt": "".join(f"line {n} of a long file\n" for n in range(40)),
}


@functools.cache
def connections(vendor):
    return vendor.DefaultHttpxClient(headers={"Connection": "close"})


class Agent:
    def __init__(self, dialect, *habits, system=SYSTEM):
        self.dialect, self.habits, self.system = dialect, habits, system
        vendor = __import__("anthropic" if dialect == "messages" else "openai")
        make = vendor.Anthropic if dialect == "messages" else vendor.OpenAI
        self.client = make(http_client=connections(vendor))

    def run(self, task=TASK):
        self.more = {}
        if "models" in self.habits:
            assert self.client.models.list().data
            self.more["extra_query"] = {"api-version": "2026-01-01"}
        if "volatile" in self.habits:
            self.more["metadata"] = {"nonce": secrets.token_hex(4)}
            task += f" At {time.strftime('%Y-%m-%dT%H:%M:%SZ')}, request {uuid.uuid4()},"
            task += f" job-{secrets.randbelow(10**6)}, account ACCT-{secrets.randbelow(10**6)},"
            task += f" key {os.environ['OPENAI_API_KEY']} here."
        self.history = [{"role": "user", "content": task}]
        for turn in range(10):
            system = self.system + f" This is step {turn}." * ("changing" in self.habits)
            start = len(self.history)
            text, calls = getattr(self, self.dialect)(system)
            if not calls:
                return text
            self.answer([(id, self.use(name, arguments)) for id, name, arguments in calls])
            if "trimmed" in self.habits:
                del self.history[1:start]
        raise RuntimeError("too many turns")

    def use(self, name, arguments):
        if name == "delegate":
            return Agent(self.dialect, system="You are a researcher.").run(arguments["task"])
        return FILES[arguments["path"]] if name == "read_file" else "\n".join(FILES)

    def ask(self, endpoint, final, **body):
        if "streamed" not in self.habits:
            return endpoint.create(**body, **self.more)
        with endpoint.stream(**body, **self.more) as stream:
            return getattr(stream, f"get_final_{final}")()

    def chat(self, system):
        tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in NAMES]
        messages = [{"role": "system", "content": system}, *self.history]
        reply = self.ask(
            self.client.chat.completions, "completion", model="gpt-4o", messages=messages, tools=tools
        )
        message = reply.choices[0].message
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or []]
        sent = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": a}} for i, n, a in calls
        ]
        self.history.append({"role": "assistant", "content": message.content, "tool_calls": sent})
        return message.content, [(i, n, json.loads(a)) for i, n, a in calls]

    def responses(self, system):
        tools = [{"type": "function", "name": n, "parameters": SCHEMA} for n in NAMES]
        body = {"model": "gpt-4o", "instructions": system, "input": self.history, "tools": tools}
        reply = self.ask(self.client.responses, "response", **body)
        calls = [(c.call_id, c.name, c.arguments) for c in reply.output if c.type == "function_call"]
        if "chained" in self.habits:
            self.more["previous_response_id"], self.history = reply.id, []
        else:
            if reply.output_text:
                self.history.append({"role": "assistant", "content": reply.output_text})
            self.history += [
                {"type": "function_call", "call_id": i, "name": n, "arguments": a} for i, n, a in calls
            ]
        return reply.output_text, [(i, n, json.loads(a)) for i, n, a in calls]

    def messages(self, system):
        tools = [{"name": n, "input_schema": SCHEMA} for n in NAMES]
        body = {"model": "claude", "max_tokens": 1000, "system": system, "tools": tools}
        reply = self.ask(self.client.messages, "message", messages=self.history, **body)
        text = "".join(block.text for block in reply.content if block.type == "text")
        calls = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]
        self.history.append({"role": "assistant", "content": blocks})
        return text, calls

    def answer(self, results):
        if self.dialect == "chat":
            self.history += [{"role": "tool", "tool_call_id": i, "content": t} for i, t in results]
        elif self.dialect == "responses":
            self.history += [
                {"type": "function_call_output", "call_id": i, "output": t} for i, t in results
            ]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in results]
            self.history.append({"role": "user", "content": blocks})


if __name__ == "__main__":
    print(Agent(*sys.argv[1:]).run())
