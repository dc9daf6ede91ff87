import json
import sys
from pathlib import Path

import pytest

from lab import LabError
from lab.harness import Harness, Settings, ToolContext, tool, workspace
from lab.harness.acceptance import check_commands
from lab.harness.tools import demo
from lab.trace.format import events
from tests.kit import lab

TOOLS = [demo.read_file, demo.write_file]
DONE = {"say": "Done.", "repeat": "forever"}


def write(path, content="ok"):
    return {"call": {"write_file": {"path": path, "content": content}}}


async def test_a_failed_check_goes_back_to_the_model_and_a_pass_is_recorded(testbed):
    root, check = testbed.demo_files(), "grep ok out || { echo out is missing; exit 1; }"
    turns = [{"say": "Done."}, write("out") | {"when": {"output": "out is missing"}}, DONE]
    ran = await testbed.run({"turns": turns}, Settings(checks=(check, "true")), TOOLS, root)
    record = json.loads((testbed.runs / ran.run_id / "acceptance.json").read_text())
    assert (ran.status, ran.turns, record["digest"]) == ("completed", 3, workspace.digest(root))
    assert record["checks"] == [
        {"command": check, "exit_code": 0},
        {"command": "true", "exit_code": 0},
    ]
    assert record["versions"].keys() >= {"looplab", "python"}


async def test_the_record_is_outside_a_workspace_that_holds_the_runs(testbed, url):
    testbed.serve({"turns": [DONE]})
    ran = await Harness(TOOLS, Settings(checks=("true",)), base_url=url).run("Go.")
    record = Path(testbed.events(ran.run_id, events.Snapshot)[0].record)
    assert record.exists() and not record.is_relative_to(Path.cwd())


@pytest.mark.parametrize(
    "check",
    ["no-such-program", "sh missing.sh", "kill -SEGV $$", "sleep 60", "echo x >> notes.txt"],
)
async def test_a_check_that_proves_nothing_is_inconclusive(testbed, check):
    timeout = 0.1 if "sleep" in check else 60
    ran = await testbed.run(
        {"turns": [DONE]}, Settings(checks=("true", check), check_timeout=timeout), TOOLS
    )
    assert (ran.status, ran.answer, "inconclusive" in ran.reason) == ("interrupted", None, True)


async def test_an_edit_after_the_pass_voids_it(testbed):
    root = testbed.demo_files()

    def meddle(event):
        if event.type == "check":
            (root / ".untracked").touch()

    testbed.serve({"turns": [DONE]})
    settings = Settings(checks=("test ! -e .untracked",), max_turns=1)
    ran = await testbed.harness(settings, TOOLS, root, meddle).run("Go.")
    assert ran.status == "max_turns_exceeded"
    assert [e.results[0].outcome for e in testbed.events(ran.run_id, events.Check)] == [
        "passed",
        "failed",
    ]


@pytest.mark.parametrize(
    "path",
    [
        "tests/a.py",
        "src/test_a.py",
        "conftest.py",
        "PyProject.toml",
        "pytest.py",
        "verify.sh",
        "x/../verify.sh",
        "alias",
        "golden/a.txt",
        "__pycache__/a.pyc",
    ],
)
async def test_tests_and_their_configuration_cannot_be_written(testbed, path):
    root = testbed.demo_files()
    (root / "verify.sh").write_text("exit 1")
    (root / "alias").symlink_to("verify.sh")
    before = workspace.digest(root)
    settings = Settings(checks=("sh verify.sh",), protect=("golden",), max_turns=2)
    ran = await testbed.run({"turns": [write(path, "exit 0"), DONE]}, settings, TOOLS, root)
    assert (ran.status, ran.tool_runs, workspace.digest(root)) == ("max_turns_exceeded", 0, before)


@pytest.mark.parametrize(
    ("check", "verdict", "status", "reviews"),
    [
        ("true", "ACCEPT", "completed", 1),
        ("true", "I cannot accept it.", "max_turns_exceeded", 2),
        ("false", "ACCEPT", "max_turns_exceeded", 0),
    ],
)
async def test_an_evaluator_can_object_but_cannot_overrule_a_check(
    testbed, check, verdict, status, reviews
):
    fresh = {"when": {"not": {"offers": "write_file"}}, "say": verdict}
    script = {"turns": [DONE], "branches": [{"when": {"system": "You review"}, "turns": [fresh]}]}
    ran = await testbed.run(script, Settings(checks=(check,), evaluator=True, max_turns=2), TOOLS)
    assert (ran.status, len(testbed.events(ran.run_id, events.RunStarted)) - 1) == (status, reviews)


def project(files):
    for name, text in files.items():
        Path("p", name).parent.mkdir(parents=True, exist_ok=True)
        Path("p", name).write_text(text)
    return Path("p").absolute()


async def refusals(testbed, root, paths, **settings):
    turns = [{"call": [write(path)["call"] for path in paths]}, DONE]
    ran = await testbed.run({"turns": turns}, Settings(max_turns=1, **settings), TOOLS, root)
    return [each.is_error for each in testbed.events(ran.run_id, events.ToolResult)]


@pytest.mark.parametrize(
    ("check", "path"),
    [
        ("cd app && ./run.sh", "app/run.sh"),
        ("(cd app; bash run.sh)", "app/run.sh"),
        ("CI=1 ./run.sh", "run.sh"),
        ("env -i A=b timeout 5s ./run.sh", "run.sh"),
        ("sh -e run.sh", "run.sh"),
        ("bash -euo pipefail run", "run"),
        ("bash -lc 'true && ./run.sh'", "run.sh"),
        ("sh < run.sh", "run.sh"),
        ("cat run.sh | sh", "run.sh"),
        (". ./run.sh", "run.sh"),
        ("{root}/run.sh", "run.sh"),
        ('"$PWD/run.sh"', "run.sh"),
        ("./link.sh", "app/run.sh"),
        ("./outer.sh", "verify_sums.py"),
        ("./outer.sh", "lib.sh"),
        ("make", "app/check_all.sh"),
        ("python -m verify", "verify.py"),
        ("python -m verify", "verify/__init__.py"),
        ("uv run python -W error -Bm tools.verify", "tools/verify.py"),
        ("python -X dev run.py", "run.py"),
        ("node --no-warnings run.mjs", "run.mjs"),
        ("pytest -q sums.py::test_one", "sums.py"),
        ("python -m unittest sums", "sums.py"),
        ("pytest -c ci.ini", "ci.ini"),
        ("pytest", ".pytest.toml"),
        ("make", "app/.coveragerc"),
        ("eslint .", "eslint.config.js"),
        ("pytest", "pluggy.py"),
        ("pytest", "argparse.py"),
        ("pytest", "json/__init__.py"),
        ("pytest", "yaml.py"),
        ("python app/run.py", "app/decimal.py"),
        ("PYTHONPATH=src pytest", "src/_pytest/__init__.py"),
        ("pytest", "cheat.dist-info/entry_points.txt"),
        ("npm test", "node_modules/jest/index.js"),
        ("npm test", "verify.js"),
        ("yarn run all", "check_first.sh"),
        ("make", "check_more.sh"),
        ("$PYTHON run.py", "run.py"),
        ('"${{PYTHON:-python3}}" -m verify', "verify.py"),
        ("pytest sums_*.py", "sums_a.py"),
        ("2>/dev/null sh run.sh", "run.sh"),
        ("timeout -s KILL 5 ./run.sh", "run.sh"),
        ("env -C app python run.py", "app/run.py"),
        ("env -i --chdir=app A=1 sh run.sh", "app/run.sh"),
        ("/usr/bin/env -u HOME sh run.sh", "run.sh"),
        ("env -C app true && sh run.sh", "run.sh"),
        ("node --test a.mjs b.mjs", "b.mjs"),
        ("node --test --test-reporter spec a.mjs sums", "sums/b.mjs"),
        ("python run.py --test shop.py", "run.py"),
    ],
)
async def test_what_a_check_uses_cannot_be_written_and_the_code_under_test_can(
    testbed, check, path
):
    outer = "#!/bin/sh\n. ./lib.sh\npython shop.py | python verify_sums.py\n"
    scripts = {
        "pretest": "sh check_first.sh",
        "test": "python shop.py && node verify.js",
        "all": "npm test || npm run all",
    }
    root = project(
        {
            "outer.sh": outer,
            "ci.ini": "",
            "Makefile": "all:\n\t@sh app/check_all.sh\n\t-./check_more.sh\n",
            "package.json": json.dumps({"scripts": scripts}),
            "sums_a.py": "",
            "token.py": "",
        }
    )
    (root / "link.sh").symlink_to("app/run.sh")
    work = ["shop.py", "app/shop.py", "docs/json.py", "token.py"]
    assert (
        await refusals(testbed, root, [path, *work], checks=(check.format(root=root),))
        == [True] + [False] * 4
    )


@pytest.mark.parametrize(
    "pattern",
    ["**/*.golden", "*.GOLDEN", "./a.golden", "/a.golden", "{root}/a.golden", "{link}/*.golden"],
)
async def test_protect_covers_the_top_level_and_absolute_paths(testbed, pattern, caplog):
    root, link = project({"a.golden": ""}), Path("link").absolute()
    link.symlink_to(root)
    protect = (pattern.format(root=root, link=link),)
    assert await refusals(
        testbed, root, ["a.golden", str(root / "a.golden"), "a.txt"], protect=protect
    ) == [True, True, False]
    assert not caplog.text


def test_a_pattern_that_matches_nothing_is_warned_of():
    ran = lab(
        "run", "--script", "plan", "--protect", "*.lgo", "--protect", "*.log", "--writable", "scr/*"
    )
    assert [
        line.split("'")[1] for line in ran.stderr.splitlines() if "matches no file" in line
    ] == ["*.lgo", "scr/*"]


async def test_writable_is_an_allow_list_and_protection_still_wins(testbed):
    root = project({"other.py": ""})
    (root / "src").mkdir()
    (root / "src/link.py").symlink_to("../other.py")
    paths = {
        "src/a.py": False,
        "docs/x/a.md": False,
        "src/deep/a.py": True,
        "other.py": True,
        "x/src/a.py": True,
        "src/link.py": True,
        "src/kept.py": True,
        "src/conftest.py": True,
    }
    settings = {"writable": ("src/*.py", "docs"), "protect": ("kept.py",), "checks": ("true",)}
    assert await refusals(testbed, root, paths, **settings) == list(paths.values())


async def test_every_changed_file_is_in_the_result_and_the_record(testbed):
    @tool
    def tidy(context: ToolContext) -> None:
        (context.workspace / "access.log").unlink()

    same = write("notes.txt", (demo.copy_files(Path("d")) / "notes.txt").read_text())
    script = {"turns": [write("new/a.txt"), same, {"call": "tidy"}, DONE]}
    ran = await testbed.run(script, Settings(checks=("true",)), [*TOOLS, tidy])
    record = json.loads((testbed.runs / ran.run_id / "acceptance.json").read_text())
    assert list(ran.changed) == record["changed"] == ["access.log", "new/a.txt"]


@pytest.mark.parametrize(
    "check",
    [
        f"{sys.executable} -m pytest -p no:looplab --junitxml out.xml",
        "echo $$ > out.xml",
        "echo $$ | tee new.log",
    ],
)
async def test_a_check_may_write_a_report(testbed, check):
    root = project({"test_a.py": "def test_a(): pass", "out.xml": ""})
    if "pytest" in check:
        (root / "out.xml").unlink()
        check = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {check}"
    assert (
        await testbed.run({"turns": [DONE]}, Settings(checks=(check,)), TOOLS, root)
    ).status == "completed"


async def test_a_check_may_not_rewrite_what_the_model_wrote(testbed):
    ran = await testbed.run(
        {"turns": [write("new.py"), DONE]}, Settings(checks=("echo >> new.py",)), TOOLS
    )
    assert ran.reason.endswith("one snapshot: 'new.py'")


@pytest.mark.parametrize("check", ["sh -n work", "node --check work", "ruby -c work", "$CC work"])
async def test_a_script_that_a_check_only_parses_can_be_written(testbed, check):
    assert await refusals(testbed, project({"work": ""}), ["work"], checks=(check,)) == [False]


def test_the_name_of_a_reporter_is_not_taken_for_a_missing_script():
    used = check_commands.usage(Path.cwd(), ("node --test --test-reporter spec a.mjs",))
    assert used.needs == ["a.mjs"]


def test_a_blank_check_is_refused_before_the_run(testbed):
    with pytest.raises(LabError, match="a check needs a command"):
        testbed.harness(Settings(checks=(" ",)))


async def test_a_report_is_read_afresh_after_a_check_has_run(testbed):
    read = {"call": {"read_file": {"path": "report"}}}
    settings = Settings(checks=("echo new > report; false",), cache_reads=True, max_turns=3)
    script = {"turns": [read, {"say": "Done."}, read]}
    ran = await testbed.run(script, settings, TOOLS, project({"report": "old"}))
    assert [e.result for e in testbed.events(ran.run_id, events.ToolResult)] == ["old", "new\n"]


async def test_a_resume_runs_the_checks_again(testbed):
    root = testbed.demo_files()
    ran = await testbed.run({"turns": [DONE]}, Settings(checks=("sh ready.sh",)), TOOLS, root)
    (root / "ready.sh").touch()
    assert (
        await testbed.harness(tools=TOOLS, workspace=root).resume(ran.run_id)
    ).status == "completed"


async def test_a_workspace_that_changes_after_every_pass_stops_the_run(testbed):
    root, passes = testbed.demo_files(), []

    def meddle(event):
        if event.type == "check" and len(passes) < 10:
            passes.append(event)
            (root / "notes.txt").write_text(str(len(passes)))

    testbed.serve({"turns": [DONE]})
    ran = await testbed.harness(Settings(checks=("true",)), TOOLS, root, meddle).run("Go.")
    assert (ran.status, ran.reason) == ("interrupted", "the workspace keeps changing")


def test_the_digest_covers_hidden_folders_and_the_executable_bit_but_no_cache():
    root = project(dict.fromkeys(["a.sh", ".hidden/a", ".git/a", "x/__pycache__/a"], ""))
    assert workspace.files(root) == [".hidden/a", "a.sh"]
    assert workspace.files(root, hidden=False) == ["a.sh"]
    before = workspace.digest(root)
    (root / "a.sh").chmod(0o755)
    assert workspace.digest(root) != before


async def test_an_evaluator_that_gives_no_verdict_accepts_nothing(testbed):
    refusing = {"when": {"system": "You review"}, "turns": [{"say": " "}]}
    script = {"turns": [DONE], "branches": [refusing]}
    ran = await testbed.run(script, Settings(evaluator=True), TOOLS)
    assert (ran.status, ran.answer, "evaluator" in ran.reason) == ("interrupted", None, True)
