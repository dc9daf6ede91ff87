"""A tool loop on google-genai or boto3, each as its own manual has it.

python vendor_agent.py gemini|converse
"""

import json
import sys

NAMES = ("list_files", "read_file")


class Gemini:
    def __init__(self, stream=False, model="gemini-3-flash-preview", client=None, **config):
        from google import genai

        self.client, self.stream, self.model = client or genai.Client(), stream, model
        self.history = [{"role": "user", "parts": [{"text": "Go."}]}]
        tools = [{"function_declarations": [{"name": name} for name in NAMES]}]
        self.config = {"tools": tools, **config}

    def ask(self):
        """The text and the calls of the next reply. Each call is answered with "ok"."""
        asked = {"model": self.model, "contents": self.history, "config": self.config}
        models = self.client.models
        self.chunks = (
            list(models.generate_content_stream(**asked))
            if self.stream
            else [models.generate_content(**asked)]
        )
        contents = [c.candidates[0].content for c in self.chunks if c.candidates]
        self.history += [content for content in contents if content.parts]
        parts = [part for content in contents for part in content.parts or []]
        calls = [(p.function_call.name, p.function_call.args) for p in parts if p.function_call]
        results = [
            {"function_response": {"name": n, "response": {"result": "ok"}}} for n, _ in calls
        ]
        self.history += [{"role": "user", "parts": results}] if calls else []
        return "".join(part.text or "" for part in parts if not part.thought), calls


class Converse:
    def __init__(self, stream=False, model="us.amazon.nova-micro-v1:0", client=None, **more):
        import boto3

        self.client, self.stream = client or boto3.client("bedrock-runtime"), stream
        self.history = [{"role": "user", "content": [{"text": "Go."}]}]
        schema = {"json": {"type": "object"}}
        tools = [{"toolSpec": {"name": name, "inputSchema": schema}} for name in NAMES]
        self.asked = {"modelId": model, "toolConfig": {"tools": tools}, **more}

    def ask(self):
        if self.stream:
            response = self.client.converse_stream(messages=self.history, **self.asked)
            self.chunks = list(response["stream"])
            content = blocks_of(self.chunks)
        else:
            self.chunks = [self.client.converse(messages=self.history, **self.asked)]
            content = self.chunks[0]["output"]["message"]["content"]
        self.history.append({"role": "assistant", "content": content})
        uses = [block["toolUse"] for block in content if "toolUse" in block]
        results = [
            {"toolResult": {"toolUseId": u["toolUseId"], "content": [{"text": "ok"}]}} for u in uses
        ]
        self.history += [{"role": "user", "content": results}] if uses else []
        return "".join(b.get("text", "") for b in content), [(u["name"], u["input"]) for u in uses]


def blocks_of(events):
    blocks = {}
    for event in events:
        if started := event.get("contentBlockStart"):
            blocks[started["contentBlockIndex"]] = started["start"]
        if piece := event.get("contentBlockDelta"):
            block, delta = blocks.setdefault(piece["contentBlockIndex"], {}), piece["delta"]
            if "redactedContent" in delta.get("reasoningContent", ()):
                block |= delta
                continue
            if "reasoningContent" in delta:
                block = block.setdefault("reasoningContent", {}).setdefault("reasoningText", {})
            holder = block.get("toolUse", block)
            for key, text in delta.get("toolUse", delta.get("reasoningContent", delta)).items():
                holder[key] = holder.get(key, "") + text
    for block in blocks.values():
        if "toolUse" in block:
            block["toolUse"]["input"] = json.loads(block["toolUse"].get("input") or "{}")
    return list(blocks.values())


def finish(agent):
    for _ in range(10):
        text, calls = agent.ask()
        if not calls:
            return text
    return None


if __name__ == "__main__":
    for stream in (False, True):
        print(finish((Converse if sys.argv[1] == "converse" else Gemini)(stream)))
