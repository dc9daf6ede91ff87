import os

import pytest

import lab
from tests.kit import PLAN_ANSWER, Sdk, chat, said

AGENT = """
import json, os, urllib.request
AT_IMPORT = os.environ.get("OPENAI_BASE_URL")

def ask(url=None, prompt=os.environ.get("PROMPT", "Be brief.")):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    try:
        url = (url or os.environ["OPENAI_BASE_URL"]) + "/chat/completions"
        reply = urllib.request.urlopen(url, json.dumps(body).encode())
        return json.load(reply)["choices"][0]["message"]["content"]
    except Exception:
        return "swallowed"
"""
HELLO = '{"turns": [{"say": "Hello."}]}'


@pytest.fixture
def project(pytester):
    pytester.makepyfile(agent=AGENT)
    return pytester


def run(project, *flags):
    return project.runpytest_subprocess("-p", "no:hypothesispytest", "-p", "no:anyio", *flags)


@pytest.mark.long
def test_sync_and_async_tests_under_xdist_with_a_client_made_at_import_time(project):
    project.makeini("[pytest]\nlab_env = true\nasyncio_mode = auto")
    project.makeconftest("import agent")
    project.makepyfile("""
        import agent, pytest

        @pytest.mark.parametrize("n", range(6))
        def test_sync(llm, n):
            llm.script({"turns": [{"say": f"Reply {n}.", "faults": "server_error"}]})
            assert [agent.ask(agent.AT_IMPORT) for _ in "ab"] == ["swallowed", f"Reply {n}."]
            assert (len(llm.requests), llm.bill.turns) == (2, 1) and 0 < llm.bill.usd < 0.01

        async def test_async(llm):
            llm.script(lambda conversation: conversation.user)
            assert agent.ask(agent.AT_IMPORT) == "Be brief."
    """)
    run(project, "-n", "2").assert_outcomes(passed=7)


@pytest.mark.long
def test_what_the_agent_swallowed_fails_the_test_and_says_why(project):
    project.makepyfile(f"""
        import agent

        def test_no_request(llm):
            llm.script({HELLO})

        def test_swallowed(llm):
            llm.script({{"turns": [{{"say": "x", "when": {{"user": "pear"}}}}]}})
            agent.ask()

        def test_no_script(llm):
            assert agent.ask() == "Hello."
    """)
    ran = run(project)
    ran.assert_outcomes(failed=3)
    ran.stdout.fnmatch_lines(
        [
            "*no request reached*lab_env = true*",
            "*expected `user` to contain 'pear'*",
            "*before llm.script*",
        ]
    )


def test_a_snapshot_passes_until_the_prompt_changes(project, monkeypatch):
    project.makepyfile(f"""
        import agent, datetime, uuid

        def test_it(llm, snapshot, tmp_path):
            llm.script({HELLO})
            agent.ask()
            agent.ask(prompt=f"{{datetime.datetime.now()}} {{uuid.uuid4()}}")
            assert llm.trace == snapshot
    """)
    run(project, "--snapshot-update").assert_outcomes(passed=1)
    assert 'response turn 0: say "Hello."' in next(project.path.rglob("*.ambr")).read_text()
    run(project).assert_outcomes(passed=1)
    monkeypatch.setenv("PROMPT", "Be bold.")
    run(project).stdout.fnmatch_lines(['*- *user "Be brief."', '*+ *user "Be bold."'])


@pytest.mark.long
def test_record_then_replay_then_stop_early(project, testbed, url, monkeypatch):
    project.makepyfile("""
        import agent, os

        def test_it(llm):
            llm.replay("traces/t.jsonl")
            for _ in range(int(os.environ.get("TIMES", 2))):
                assert agent.ask() == "Hello."
    """)
    run(project).stdout.fnmatch_lines(["*Record it with: pytest --lab-record=URL*"])
    testbed.serve({"turns": [{"say": "Hello."}]})
    run(project, f"--lab-record={url}").assert_outcomes(passed=1)
    testbed.server.stop()
    run(project).assert_outcomes(passed=1)
    monkeypatch.setenv("TIMES", "1")
    run(project).stdout.fnmatch_lines(["*stopped early*"])


def test_a_run_that_does_not_use_the_fixture_imports_nothing_heavy(project):
    project.makepyfile("""
        import sys

        def test_it():
            assert "lab.pytest_plugin" in sys.modules
            assert not {"aiohttp", "tiktoken", "msgspec"} & sys.modules.keys()
    """)
    run(project).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "change",
    [
        {"messages": [said("x" * 999 + "y", "user")]},
        {"tools": [{"name": "f", "parameters": {"type": "array"}}]},
        {"temperature": 1},
    ],
)
def test_any_change_to_a_request_changes_the_snapshot(llm, change):
    request = {
        "messages": [said("x" * 1000, "user")],
        "tools": [{"name": "f", "parameters": {"type": "object"}}],
    }
    seen = []
    for body in (request, request | change):
        llm.script({"turns": [{"say": "Hello."}]})
        chat(llm.base_url, *body["messages"], **{k: v for k, v in body.items() if k != "messages"})
        seen.append(llm.trace)
    assert seen[0] != seen[1]
    assert len(seen[0].split("\n")) == 2


def test_serve_gives_the_same_object_outside_pytest():
    with lab.serve("plan") as llm:
        assert Sdk(os.environ["OPENAI_BASE_URL"], "chat").finish() == PLAN_ANSWER
    assert ("OPENAI_BASE_URL" in os.environ, llm.bill.turns) == (False, 3)
    with pytest.raises(lab.LabError, match="ZeroDivisionError"), lab.serve(lambda _: 1 / 0) as llm:
        chat(llm.base_url)
