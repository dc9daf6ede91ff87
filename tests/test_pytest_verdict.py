import textwrap

import psutil  # noqa: F401  pytester unloads what a run in this process is the first to import
import pytest

import lab.pytest_plugin.fixture  # noqa: F401

HEAD = """
import json, os, subprocess, sys, threading, unittest, urllib.error, urllib.request
import pytest

HELLO = {"turns": [{"say": "Hello."}]}
TWO = {"turns": [{"say": "Hello."}, {"say": "Bye."}]}
PICKY = {"turns": [{"say": "Hello.", "when": {"user": "pear"}}]}
FLAKY = {"turns": [{"say": "Hello.", "faults": ["server_error"]}]}

def ask(prompt="pear", url=None):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    url = (url or os.environ["OPENAI_BASE_URL"]) + "/chat/completions"
    try:
        return urllib.request.urlopen(url, json.dumps(body).encode()).status
    except urllib.error.HTTPError as error:
        return error.code
"""
SWALLOWED = "expected `user` to contain 'pear'"
UNPLAYED = "turn 1 was never played"
LATE = "test_it.py::test_first had ended, and was refused"


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs tests in this process, with no plugin but pytest's own and the lab's."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(tests, *flags):
        pytester.makepyfile(test_it=HEAD + textwrap.dedent(tests))
        return pytester.runpytest_inprocess("-p", "lab.pytest_plugin", "--assert=plain", *flags)

    return run


def failures(ran):
    """The phase and the text of each report that failed."""
    return [(each.when, each.longreprtext) for each in ran.reprec.getfailures()]


LOST = {
    "getfixturevalue": (
        """
        def test_it(request):
            request.getfixturevalue("llm").script(PICKY)
            ask("apple")
        """,
        "call",
        SWALLOWED,
    ),
    "set-up": (
        """
        @pytest.fixture(autouse=True)
        def agent(llm):
            llm.script(PICKY)
            ask("apple")

        def test_it():
            ask()
        """,
        "call",
        SWALLOWED,
    ),
    "teardown-before-the-labs": (
        """
        @pytest.fixture
        def agent(llm):
            yield
            ask("apple")

        def test_it(llm, agent):
            llm.script(PICKY)
            ask()
        """,
        "teardown",
        SWALLOWED,
    ),
    "teardown-after-the-labs": (
        """
        @pytest.fixture
        def agent():
            yield
            ask("apple")

        def test_it(agent, llm):
            llm.script(PICKY)
            ask()
        """,
        "teardown",
        SWALLOWED,
    ),
    "finalizer": (
        """
        def test_it(request, llm):
            llm.script(PICKY)
            ask()
            request.addfinalizer(lambda: ask("apple"))
        """,
        "teardown",
        SWALLOWED,
    ),
    "unittest": (
        """
        class TestIt(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def picky(self, llm):
                llm.script(PICKY)

            def test_it(self):
                ask()

            def tearDown(self):
                ask("apple")
        """,
        "call",
        SWALLOWED,
    ),
    "pytest.fail": (
        """
        def test_it(llm):
            llm.script(PICKY)
            ask("apple")
            pytest.fail("The answer is wrong.")
        """,
        "call",
        SWALLOWED,
    ),
    "pytest.fail-with-no-traceback": (
        """
        def test_it(llm):
            llm.script(PICKY)
            ask("apple")
            pytest.fail("The answer is wrong.", pytrace=False)
        """,
        "call",
        SWALLOWED,
    ),
    "first-script-unused": (
        """
        def test_it(llm):
            llm.script(HELLO)
            llm.script(HELLO)
            ask()
        """,
        "call",
        "no request reached the lab before the next llm.script",
    ),
    "first-script-failed": (
        """
        def test_it(llm):
            llm.script(PICKY)
            ask("apple")
            llm.script(HELLO)
            ask()
        """,
        "call",
        SWALLOWED,
    ),
    "no-request-in-teardown-either": (
        """
        @pytest.fixture
        def agent():
            yield

        def test_it(agent, llm):
            llm.script(HELLO)
        """,
        "teardown",
        "no request reached the lab",
    ),
    "strict": (
        """
        def test_it(llm):
            llm.script(TWO, strict=True)
            ask()
        """,
        "call",
        UNPLAYED,
    ),
}


@pytest.mark.parametrize("case", LOST)
def test_a_lab_error_fails_the_test_once_and_is_shown(run, case):
    tests, phase, words = LOST[case]
    [(when, text)] = failures(run(tests, "--tb=short"))
    assert when == phase and words in text


def test_a_sound_test_is_not_failed(run):
    ran = run("""
        @pytest.fixture
        def agent():
            yield
            assert ask() == 200

        def test_the_only_request_comes_in_a_teardown(agent, llm):
            llm.script(HELLO, strict=True)

        def test_an_error_is_expected(llm):
            llm.script(PICKY)
            ask("apple")
            llm.errors.clear()

        def test_two_scripts(llm):
            for script, status in [(FLAKY, 500), (HELLO, 200)]:
                llm.script(script)
                assert ask() == status

        def test_no_script(llm):
            pass

        def test_the_variables_are_put_back():
            assert "OPENAI_BASE_URL" not in os.environ
    """)
    ran.assert_outcomes(passed=5)


def test_a_lab_error_in_a_subtest_fails_the_test(run):
    ran = run("""
        def test_it(llm, subtests):
            llm.script(PICKY)
            for fruit in ("apple", "pear"):
                with subtests.test(fruit):
                    ask(fruit)
    """)
    assert ran.ret == 1 and SWALLOWED in failures(ran)[0][1]


def test_a_gap_is_listed_in_the_summary_and_fails_under_the_strict_setting(run, pytester):
    tests = """
        def test_it(llm):
            llm.script(TWO)
            ask()

        def test_excused(llm):
            llm.script(TWO, strict=False)
            ask()
    """
    ran = run(tests)
    ran.assert_outcomes(passed=2)
    ran.stdout.fnmatch_lines(["*= looplab warnings =*", f"test_it.py::test_it: *{UNPLAYED}*"])
    pytester.makeini("[pytest]\nlab_strict = true")
    ran = run(tests)
    ran.assert_outcomes(passed=1, failed=1)
    ran.stdout.fnmatch_lines([f"looplab: *{UNPLAYED}*", "FAILED test_it.py::test_it *"])


LEFT_BEHIND = {
    "thread": """
        go, statuses = threading.Event(), []

        def test_first(llm):
            global thread
            thread = threading.Thread(target=lambda: go.wait() and statuses.append(ask(url=llm.base_url)))
            thread.start()

        def late():
            go.set()
            thread.join()
            return statuses[0]
    """,
    "process": """
        def test_first(llm):
            global child
            code = open(__file__).read().split("def test_")[0].replace("import pytest", "")
            command = [sys.executable, "-S", "-c", code + "input(); print(ask())"]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

        def late():
            return int(child.communicate(b"go")[0])
    """,
}


@pytest.mark.parametrize("left", LEFT_BEHIND)
def test_a_late_request_is_refused_and_leaves_the_next_test_its_fault(run, left):
    second = """
        def test_second(llm):
            llm.script(FLAKY)
            assert [late(), ask(), ask()] == [410, 500, 200]
            assert len(llm.requests) == 2
    """
    ran = run(LEFT_BEHIND[left] + second)
    ran.assert_outcomes(passed=2)
    ran.stdout.fnmatch_lines([f"test_it.py::test_second: *{LATE}"])


def test_a_client_that_was_kept_goes_on_with_the_current_test(run):
    ran = run("""
        kept = []

        @pytest.mark.parametrize("n", range(2))
        def test_it(llm, n):
            kept.append(llm.base_url)
            llm.script(FLAKY)
            assert [ask(url=kept[0]), ask(url=kept[0])] == [500, 200]
    """)
    ran.assert_outcomes(passed=2)


@pytest.mark.parametrize("autoload", [False, pytest.param(True)])
def test_the_plugin_can_be_named_in_pytest_plugins(pytester, monkeypatch, autoload):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "" if autoload else "1")
    pytester.makeconftest("pytest_plugins = ['lab.pytest_plugin']")
    pytester.makeini("[pytest]\nlab_env = true\nlab_strict = true")
    tests = """
        AT_IMPORT = os.environ["OPENAI_BASE_URL"]

        @pytest.mark.parametrize("script", [HELLO, TWO])
        def test_it(llm, script):
            llm.script(script)
            assert ask(url=AT_IMPORT) == 200
    """
    pytester.makepyfile(HEAD + textwrap.dedent(tests))
    others = ("hypothesispytest", "anyio", "asyncio", "xdist", "xdist.looponfail", "syrupy")
    ran = pytester.runpytest_inprocess(*(f"-pno:{each}" for each in others))
    ran.assert_outcomes(passed=1, failed=1)
    ran.stdout.fnmatch_lines([f"looplab: *{UNPLAYED}*"])
