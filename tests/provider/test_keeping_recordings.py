import signal
import sys
import textwrap
from pathlib import Path

import pytest

from lab.trace.format import files
from tests.kit import AGENT, chat, lab, post, started
from tests.upstream import Answer, recording, refusing, run_pytest, saying, upstream


def good_recording(path="t.jsonl"):
    with upstream(saying("Old.")) as real, recording(real.url, path) as scope:
        chat(scope.base_url)
    return Path(path).read_bytes()


def record(answer, *command):
    with upstream(answer) as real:
        return lab("record", "--upstream", real.url, "--trace", "t.jsonl", *command)


def replies(path):
    return [each.parsed.reply.text for each in files.read(Path(path)).exchanges.values()]


def then(shell):
    return ["--", "sh", "-c", f'"$@"; {shell}', "sh", *AGENT]


@pytest.mark.parametrize(
    ("answer", "command", "why"),
    [
        pytest.param(refusing(401), ["--", *AGENT], "the run failed", id="refused"),
        pytest.param(
            refusing(401),
            ["--", *AGENT, "swallow"],
            "no request succeeded",
            id="refused-and-exits-0",
        ),
        pytest.param(saying("New."), then("exit 3"), "the run failed", id="fails-later"),
        pytest.param(
            saying("New."),
            then("kill -9 $$"),
            "the run failed",
            id="killed",
            marks=pytest.mark.long,
        ),
        pytest.param(
            refusing(200),
            ["--", "sh", "-c", '"$@" 2>/dev/null; true', "sh", *AGENT],
            "no request succeeded",
            id="error-under-status-200",
        ),
    ],
)
def test_a_bad_run_is_kept_beside_the_good_recording(answer, command, why):
    old = good_recording()
    ran = record(answer, *command)
    assert Path("t.jsonl").read_bytes() == old
    assert ran.returncode != 0
    assert (
        f"{why}, so t.jsonl is as it was. The new trace is in {Path.cwd()}/t.jsonl.partial"
        in ran.stderr
    )
    assert len(replies("t.jsonl.partial")) == 1


@pytest.mark.long
def test_a_good_run_replaces_the_recording_and_no_failed_one_is_lost():
    good_recording()
    for text in ("First.", "Second."):
        record(saying(text), *then("exit 1"))
    assert record(saying("New."), "--", *AGENT).returncode == 0
    assert {path.name: replies(path) for path in Path().iterdir()} == {
        "t.jsonl": ["New."],
        "t.jsonl.partial": ["First."],
        "t.jsonl.2.partial": ["Second."],
    }


@pytest.mark.long
def test_a_proxy_that_met_only_refusals_keeps_the_recording_when_it_is_stopped():
    old = good_recording()
    flags = ["--trace", "t.jsonl", "--port", 0]
    with (
        upstream(refusing(401)) as real,
        started("record", "--upstream", real.url, *flags) as proxy,
    ):
        assert chat(proxy.stdout.readline().strip()).status == 401
        proxy.send_signal(signal.SIGTERM)
        assert "t.jsonl.partial" in proxy.communicate(timeout=30)[1]
    assert (proxy.returncode, Path("t.jsonl").read_bytes()) == (1, old)


PROJECT = """
    import json, os, unittest, urllib.request
    import pytest

    def ask():
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi."}]}
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        urllib.request.urlopen(url, json.dumps(body).encode()).read()

    def record(llm, name):
        llm.replay(f"{name}.jsonl")
        ask()

    class Case(unittest.TestCase):
        @pytest.fixture(autouse=True)
        def _llm(self, llm):
            self.llm = llm

        def test_fails(self):
            record(self.llm, "unittest")
            self.assertEqual(1, 2)

        def test_fails_in_a_subtest(self):
            record(self.llm, "unittest-subtest")
            with self.subTest():
                self.assertEqual(1, 2)

        def test_fails_in_a_cleanup(self):
            record(self.llm, "unittest-cleanup")
            self.addCleanup(self.fail)

        def test_passes(self):
            record(self.llm, "passed-unittest")

    def test_fails_in_a_subtest(llm, subtests):
        record(llm, "subtest")
        with subtests.test():
            assert 1 == 2

    def test_fails_after_a_second_replay(llm):
        record(llm, "first-of-two")
        record(llm, "second-of-two")
        assert 1 == 2

    @pytest.fixture
    def fails_last():
        yield
        assert 1 == 2

    def test_fails_after_the_fixture_is_torn_down(fails_last, llm):
        record(llm, "teardown")

    def test_is_skipped_half_way(llm):
        record(llm, "skip")
        pytest.skip()

    @pytest.mark.xfail
    def test_fails_as_expected(llm):
        record(llm, "xfail")
        assert 1 == 2

    def test_passes(llm):
        record(llm, "passed-first")
        record(llm, "passed-second")

    def test_is_interrupted(llm):
        record(llm, "interrupt")
        raise KeyboardInterrupt
"""
FAILED = "unittest unittest-subtest unittest-cleanup subtest first-of-two second-of-two teardown skip xfail".split()
PASSED = ["passed-unittest", "passed-first", "passed-second"]


@pytest.fixture(scope="module")
def recorded_afresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    old = good_recording(folder / "interrupt.jsonl")
    for name in FAILED + PASSED:
        (folder / f"{name}.jsonl").write_bytes(old)
    (folder / "test_it.py").write_text(textwrap.dedent(PROJECT))
    with upstream(saying("New.")) as real:
        return folder, run_pytest(folder, f"--lab-record={real.url}").stdout


@pytest.mark.parametrize("name", FAILED)
def test_a_test_that_did_not_pass_leaves_its_recording_and_says_where_the_new_one_is(
    recorded_afresh, name
):
    folder, output = recorded_afresh
    assert replies(folder / f"{name}.jsonl") == ["Old."]
    assert replies(folder / f"{name}.jsonl.partial") == ["New."]
    assert f"The new trace is in {folder / name}.jsonl.partial" in output


def test_a_test_that_was_interrupted_leaves_its_recording(recorded_afresh):
    folder, _ = recorded_afresh
    assert replies(folder / "interrupt.jsonl") == ["Old."]
    assert replies(folder / "interrupt.jsonl.partial") == ["New."]


@pytest.mark.parametrize("name", PASSED)
def test_a_test_that_passed_replaces_its_recordings(recorded_afresh, name):
    folder, _ = recorded_afresh
    assert replies(folder / f"{name}.jsonl") == ["New."]
    assert not (folder / f"{name}.jsonl.partial").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["show", "t.jsonl", "--html", "t.jsonl"],
        ["show", "t.jsonl", "--html", "link.html"],
        ["audit", "--junit", "t.jsonl", "--", sys.executable, "-c", ""],
    ],
    ids=["its-own-page", "through-a-link", "junit"],
)
def test_a_report_never_takes_the_place_of_a_trace(command):
    old = good_recording()
    Path("link.html").symlink_to("t.jsonl")
    ran = lab(*command)
    assert (ran.returncode, Path("t.jsonl").read_bytes()) == (2, old)
    assert "is a trace, so it is not replaced" in ran.stderr


def test_a_sign_in_page_is_no_success():
    old = good_recording()
    page = Answer([b"<html>Sign in</html>"], "text/html")
    record(page, "--", "sh", "-c", '"$@"; true', "sh", *AGENT)
    assert Path("t.jsonl").read_bytes() == old
    assert Path("t.jsonl.partial").exists()


def test_good_embeddings_do_not_make_up_for_a_model_that_refused():
    old = good_recording()
    with upstream(Answer([b'{"data": []}']), refusing(401)) as real, recording(real.url) as scope:
        post(scope.base_url, {"model": "m", "input": "a"}, "embeddings")
        chat(scope.base_url)
    assert Path("t.jsonl").read_bytes() == old
    assert "no request to the model succeeded" in scope.verdict.problems[0]


def test_of_two_recordings_at_once_to_a_new_path_neither_is_lost():
    with upstream(saying("First.")) as real, recording(real.url) as first:
        chat(first.base_url)
        second = record(saying("Second."), "--", *AGENT)
    assert (replies("t.jsonl"), replies("t.jsonl.partial")) == (["First."], ["Second."])
    assert second.returncode == 1 and "another run wrote t.jsonl" in second.stderr


def test_a_recording_that_was_made_meanwhile_is_not_replaced():
    good_recording()
    with upstream(saying("Quick."), saying("Slow.")) as real, recording(real.url) as slow:
        with recording(real.url) as quick:
            chat(quick.base_url)
        chat(slow.base_url)
    assert (replies("t.jsonl"), replies("t.jsonl.partial")) == (["Quick."], ["Slow."])


SHARING = """
import pytest
from tests.kit import chat, said

@pytest.mark.parametrize("text", ["a", "a", "b"])
def test_it(llm, text):
    llm.replay("t.jsonl")
    chat(llm.base_url, said(text, "user"))
"""


@pytest.mark.long
def test_tests_that_share_a_path_replay_what_the_first_recorded():
    Path("test_it.py").write_text(SHARING)
    with upstream(saying("First."), saying("Later.")) as real:
        output = run_pytest(".", f"--lab-record={real.url}").stdout
    assert replies("t.jsonl") == ["First."]
    assert "1 failed, 2 passed" in output and "give each test a path of its own" in output
