import json

from openai import OpenAI  # pip install openai

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def agent(question):
    client = OpenAI()
    messages = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            city = json.loads(call.function.arguments)["city"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"})


def test_survives_a_server_error(llm, snapshot):
    llm.script({"turns": [
        {"call": {"weather": {"city": "Oslo"}}},
        {"say": "Take an umbrella.", "when": {"output": "Rain"}, "faults": ["server_error"]},
    ]})
    assert agent("What should I wear?") == "Take an umbrella."
    assert llm.bill.usd < 0.01
    assert llm.trace == snapshot
