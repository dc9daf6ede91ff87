"""The example projects in fixtures/support and fixtures/vitest. `make test-frameworks` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lab import serve
from tests.kit import ROOT, lab, until

pytestmark = pytest.mark.frameworks

PYTHON = ROOT / ".venv-frameworks" / "bin" / "python"
SUPPORT, VITEST = ROOT / "fixtures" / "support", ROOT / "fixtures" / "vitest"
APP = [PYTHON, SUPPORT / "app.py"]
REFUND = SUPPORT / "scripts" / "refund.yaml"


def run(*command, **variables):
    # In CI, vitest fails a missing snapshot, where it would otherwise write one.
    env = {**os.environ, "CI": "1", "NO_COLOR": "1", **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def copy(example):
    left_out = shutil.ignore_patterns("node_modules", "__pycache__", ".*")
    shutil.copytree(example, ".", dirs_exist_ok=True, ignore=left_out)


def ledger():
    path = Path("ledger.txt")
    return path.read_text().splitlines() if path.exists() else []


def test_the_support_suite_passes_under_xdist():
    copy(SUPPORT)
    ran = run(PYTHON, "-m", "pytest", "-q", "-n", "2")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "9 passed" in ran.stdout and "looplab warning" not in ran.stdout


# The file, its text before and after, and what each of some tests must then say.
BUGS = {
    "the guardrail is skipped": (
        "app.py",
        'graph.add_edge(START, "guard_question")',
        'graph.add_edge(START, "router")',
        {
            "test_the_guard_sees_the_question_and_the_answer": "the guardrail was skipped",
            "test_a_refund_stays_within_its_budget": "branch 'guard', turn 1 was never played",
        },
    ),
    "the refund runs before its approval": (
        "tools.py",
        "    if not interrupt(",
        "    pay(order_id, usd)\n    if not interrupt(",
        {"test_a_refund_waits_for_its_approval": "the refund ran before its approval"},
    ),
    "a worker is dropped": (
        "app.py",
        "unless_blocked(*WORKERS)",
        'unless_blocked("summary", "tags")',
        {"test_a_refund_stays_within_its_budget": "branch 'mood' was never played"},
    ),
    "the router moves to a dearer model": (
        "app.py",
        "ChatOpenAI(model=SMALL).with_structured_output(Route)",
        "ChatOpenAI(model=LARGE).with_structured_output(Route)",
        {
            "test_a_refund_stays_within_its_budget": "over budget, with {'Safe': 'gpt-4.1-mini', 'Route': 'gpt-4.1'}"
        },
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_the_support_suite_and_is_named(bug):
    name, before, after, expected = BUGS[bug]
    copy(SUPPORT)
    source = Path(name).read_text()
    assert source.count(before) == 1
    Path(name).write_text(source.replace(before, after))

    ran = run(PYTHON, "-m", "pytest", "--junitxml=report.xml")
    assert ran.returncode == 1, ran.stdout + ran.stderr
    # A failure's message has no traceback, so no phrase can come from the suite's own source.
    said = {
        case.get("name"): "".join(each.get("message") for each in case.iter("failure"))
        for case in ElementTree.parse("report.xml").iter("testcase")
    }
    for test, phrase in expected.items():
        assert phrase in said[test]


def test_the_command_line_pays_a_small_refund_and_pauses_for_a_large_one():
    ran = lab("exec", REFUND, "--", *APP, "Please refund A100.")
    assert (ran.returncode, ran.stdout) == (0, "Your refund is on its way.\n"), ran.stderr
    with serve(REFUND):
        assert run(*APP, "Please refund B200.").stdout.startswith("Paused: a refund of $300")
        assert ledger() == ["refund A100 40"]
        assert run(*APP, "--resume", "--approve-up-to", "300").returncode == 0
    assert ledger() == ["refund A100 40", "refund B200 300"]


def test_the_command_line_resumes_after_a_kill_and_pays_once():
    with serve(REFUND, faults=["orders/2:hang"]) as llm:
        with subprocess.Popen([*APP, "Please refund A100."]) as app:
            try:
                until(lambda: "Refunded $40." in json.dumps(llm.requests), seconds=120)
            finally:
                app.kill()
        resumed = run(*APP, "--resume")
        assert resumed.stdout == "Your refund is on its way.\n", resumed.stderr
    assert ledger() == ["refund A100 40"]


def test_langchains_embeddings_at_their_defaults_find_the_right_passage():
    # cl100k_base would be downloaded. o200k_base is as real a vocabulary, and is in the package.
    code = """
import sys, tiktoken
from lab.billing import tokens
from tools import search_faq
tiktoken.encoding_for_model = lambda model: tokens.encoding()
for query in sys.argv[1:]:
    print(search_faq.invoke(query))
"""
    starts = {
        "How long does shipping to Norway take?": "Shipping",
        "Is there a warranty on the kettle?": "Every appliance",
        "I forgot my password": "To reset",
        "Do gift cards expire?": "Gift cards",
    }
    copy(SUPPORT)
    with serve() as llm:
        ran = run(PYTHON, "-c", code, *starts)
        assert ran.returncode == 0, ran.stderr
        assert all(isinstance(request["input"][0][0], int) for request in llm.requests)
    for passage, start in zip(ran.stdout.splitlines(), starts.values(), strict=True):
        assert passage.startswith(start)


def vitest(more_tests=""):
    """Runs a copy of the suite. Gives the exit code, and each test's failures by its name."""
    copy(VITEST)
    Path("node_modules").symlink_to(VITEST / "node_modules")
    with Path("agent.test.ts").open("a") as suite:
        suite.write(more_tests)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = run(
        "node_modules/.bin/vitest", "run", "--reporter=json", "--outputFile=report.json", PATH=path
    )
    assert Path("report.json").exists(), ran.stdout + ran.stderr
    [file] = json.loads(Path("report.json").read_text())["testResults"]
    return ran.returncode, {
        each["title"]: each["failureMessages"] for each in file["assertionResults"]
    }


def test_fifty_vitest_tests_share_one_server():
    code, failures = vitest()
    assert list(failures.values()) == [[]] * 50
    assert code == 0


def test_a_swallowed_lab_error_fails_only_its_own_vitest_test():
    code, failures = vitest("""
test("swallows an error", async ({ llm }) => {
  await ask(await llm.script({ turns: [{ call: { weather: { city: "Oslo" } } }] }), "Oslo?");
});
""")
    [message] = failures.pop("swallows an error")
    assert message.startswith("Error: looplab: ") and "the script ends after turn 0" in message
    assert list(failures.values()) == [[]] * 50
    assert code == 1


@pytest.mark.parametrize(
    ("page", "source"),
    [
        ("how-to/test-a-multi-agent-app.md", SUPPORT / "test_support.py"),
        ("how-to/test-in-another-language.md", VITEST / "agent.test.ts"),
    ],
    ids=["support", "vitest"],
)
def test_the_manual_quotes_the_example_as_it_is(page, source):
    [quoted] = re.findall(r"(?s)```(?:py|ts)\n(.*?)```", (ROOT / "docs" / page).read_text())
    assert quoted in source.read_text()
