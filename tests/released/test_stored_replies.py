import contextlib
import hashlib
import http.client

import pytest

from lab import serve
from tests.kit import lines_of, send
from tests.released import STORED, stored

REQUESTS = stored("replies/requests.json")
SILENCE = 0.02


def exchange(base_url, request, released):
    """What came on the wire. It waits for all that was released, and then briefly for more."""
    data, got = b"", {"status": 0, "headers": {}, "end": "complete"}
    method = "POST" if request["body"] else "GET"
    with contextlib.closing(
        send(base_url, request["body"], request["path"], method=method)
    ) as link:
        socket = link.sock
        socket.settimeout(
            SILENCE if released["end"] == "silence" and not released["status"] else 10
        )
        try:
            response = link.getresponse()
            got["status"] = response.status
            got["headers"] = {key: response.headers[key] for key in released["headers"]}
            while chunk := response.read1():
                data += chunk
                if released["end"] == "silence" and len(data) >= released["bytes"]:
                    socket.settimeout(SILENCE)
            if response.length:
                got["end"] = "broken"
        except TimeoutError:
            got["end"] = "silence"
        except (http.client.HTTPException, ConnectionError):
            got["end"] = "broken"
    got |= {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()[:16]}
    return got | ({"text": data.decode()} if "text" in released else {})


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_gets_the_released_bytes_with_and_without_each_fault(name):
    for case in lines_of(STORED / "replies" / f"{name}.jsonl"):
        faults = [f"{REQUESTS[name]['turn']}:{case['fault']}"] if case["fault"] else []
        with serve(STORED / "inputs" / "loop.yaml", faults=faults, env=False) as llm:
            assert exchange(llm.base_url, REQUESTS[name], case["reply"]) == case["reply"], faults
        other_turn = 1 - REQUESTS[name]["turn"]
        assert any(f"turn {other_turn} was never played" in each for each in llm.warnings)


@pytest.mark.parametrize("script", stored("replies/scripts.json"))
def test_a_script_gives_the_released_replies_and_bill(llm, script):
    released = stored("replies/scripts.json")[script]
    llm.script(f"{STORED}/inputs/{script}")
    for step in released["steps"]:
        assert exchange(llm.base_url, step, step["reply"]) == step["reply"]
    assert {key: str(getattr(llm.bill, key)) for key in released["bill"]} == released["bill"]
