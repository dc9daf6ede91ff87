import json
from pathlib import Path

import pytest

from tests.kit import lab
from tests.released import STORED, copied, program, stored

RUNS = stored("runs.json")


def paused(name):
    return copied(f"runs/{RUNS[name]['id']}", f".lab/runs/{RUNS[name]['id']}", STORED=STORED)


def files_in(folder):
    return {path.name: path.read_text() for path in Path(folder, "workspace").iterdir()}


@pytest.mark.parametrize(
    ("name", "flags"), [(name, flags) for name in RUNS for flags in RUNS[name].get("ends", ())]
)
def test_a_paused_run_resumes_to_the_released_end(name, flags):
    folder, end = paused(name), RUNS[name]["ends"][flags]
    journal = (folder / "journal.jsonl").read_bytes()
    resumed = lab("resume", folder.name, *flags.split(), "--json")
    assert resumed.returncode == end["code"], resumed.stderr
    result = json.loads(resumed.stdout)
    assert {key: result[key] for key in end["result"]} == end["result"]
    assert files_in(folder) == end["files"]
    assert (folder / "journal.jsonl").read_bytes().startswith(journal)


@pytest.mark.parametrize(
    ("verdict", "answer", "left"),
    [
        ({"approve": True}, "The log is gone.", []),
        ({"reject": "no"}, "The log stays.", ["old.log"]),
    ],
)
async def test_a_sub_agent_that_waits_for_approval_resumes_from_python(llm, verdict, answer, left):
    folder, source = paused("sub-agent"), program("sub_agent.py")
    script = source["SCRIPT"]
    for branch in (script, *script["branches"]):
        branch["turns"][0]["optional"] = True  # it was played before the pause
    llm.script(script)
    result = await source["harness"](folder / "workspace").resume(folder.name, **verdict)
    assert (result.status, result.answer, len(llm.requests)) == ("completed", answer, 2)
    assert list(files_in(folder)) == left
