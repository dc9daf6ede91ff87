"""The examples in the docs run, and what is generated has not drifted."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from lab.checking.audit import session, toolmap
from lab.cli import app
from lab.trace.format import events
from tests.kit import ROOT, lab
from tests.programs import generated, scoreboard

every_page = pytest.mark.parametrize("page", generated.PAGES, ids=lambda page: page.name)


CI_PAGE = ROOT / "docs" / "how-to" / "keep-bugs-fixed-in-ci.md"  # it goes on from the tutorial


def run(command, env):
    """It must exit 0, unless its comment says `exits N`."""
    line, _, output = command.partition(" > ")
    program, *words = shlex.split(line, comments=True)
    if program == "lab":
        ran = lab(*words, env=env)
    else:
        ran = subprocess.run([program, *words], env=env, capture_output=True, text=True)
    if output:
        Path(output.split()[0]).write_text(ran.stdout)
    code = re.search(r"# exits (\d)", command)
    assert ran.returncode == (int(code[1]) if code else 0), f"{command}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


def patch(diff):
    name, *lines = diff.splitlines(keepends=True)
    old, new = ("".join(e[1:] or e for e in lines if e[0] != sign) for sign in "+-")
    path = Path(name.split()[1])
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.long
@pytest.mark.parametrize("page", [e for e in generated.PAGES if e != CI_PAGE], ids=lambda e: e.name)
def test_the_examples_run(testbed, url, page):
    """A block that starts with a file's name is that file. Blocks marked `sh` are run.

    So are those marked `python`. One marked `output` is part of what the last command printed.
    """
    testbed.serve("plan")
    Path("my_agent.py").write_text((ROOT / "tests" / "plain_agent.py").read_text())
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    whole, printed = page.read_text() + CI_PAGE.read_text() * (page.stem == "tutorial"), ""
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", whole):
        commands = []
        if language in ("python", "py", "yaml", "ini") and (named := re.match(r"# (\S+)", text)):
            Path(name := named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
            commands = re.findall(r"run: (lab .*)", text)
            if name.startswith("test_"):
                commands = [
                    f"pytest -q -p no:hypothesispytest -p no:asyncio --snapshot-update {name}"
                ]
            elif name == "tools.yaml":
                assert toolmap.read_tools_file(Path(name))
            elif language == "python":
                commands = [f"python {name}"]
        elif language == "sh":
            commands = [line for line in text.splitlines() if not line.startswith("make ")]
        elif language == "diff":
            patch(text)
        elif language == "output":
            assert all("".join(e.split()) in "".join(printed.split()) for e in text.split("…")), (
                printed
            )
        for command in commands:
            printed = run(command.replace("$REAL_URL", url), env)


@every_page
def test_generated_parts_and_links_are_current(page):
    text = page.read_text()
    for _, name, held, _ in generated.BLOCK.findall(text):
        assert held if name in generated.SLOW else held == generated.block(name), "run `make docs`"
    for target in re.findall(r"\]\((?!http|\*)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(
            r"(?m)^#+ (.*)", (page.parent / target if target else page).read_text()
        )
        assert anchor in [re.sub(r"[^\w -]", "", e).lower().replace(" ", "-") for e in headings], (
            anchor
        )


@pytest.mark.long
def test_the_built_in_study_gives_the_figures_in_the_docs():
    def without_times(text):
        return " ".join(re.sub(r"[\d.]+ s$|─", "", text, flags=re.MULTILINE).split())

    page = (ROOT / "docs" / "reference/experiments.md").read_text()
    assert without_times(generated.block("ablate")) in without_times(page), "run `make docs`"


@pytest.mark.long
def test_the_bug_in_the_readme_is_found_as_it_is_shown():
    def without_run_id(text):
        return re.sub(r"\d{8}-\d{6}-\w{8}", "", text)

    shown = without_run_id((ROOT / "README.md").read_text())
    assert without_run_id(generated.block("first bug")) in shown, "run `make docs`"


def test_the_schema_and_the_lists_in_the_docs_are_current():
    def page(name):
        return (ROOT / "docs" / name).read_text()

    for path, make in generated.DOCUMENTS.items():
        assert json.loads(path.read_text()) == json.loads(json.dumps(make())), "run `make docs`"
    assert all(page("reference/audit.md").count(f"`{name}`") >= 2 for name in session.PROBES)
    for subjects in (scoreboard.FRAMEWORKS, scoreboard.CODING):
        assert " | ".join(scoreboard.headings(subjects)) in page("reference/audit.md"), (
            "run `make scoreboard`"
        )
    assert all(
        f"`{kind.__struct_config__.tag}`" in page("reference/traces.md")
        for kind in events.AnyEvent.__args__
    )
    for path in re.findall(r"`((?!tests)[\w/]+\.py)`", page("reference/architecture.md")):
        assert any((ROOT / each / path).exists() for each in ("lab", "lab/checking")), path


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_commands_help_has_an_example_with_real_flags(name):
    text = CliRunner().invoke(app, [name, "--help"]).output
    options, _, example = text.partition("Example:")
    assert shlex.split(example)[:2] == ["lab", name]
    assert all(flag in options for flag in re.findall(r"--[a-z-]+", example))


def test_each_message_under_troubleshooting_is_one_that_the_lab_prints():
    source = " ".join(each.read_text() for each in (ROOT / "lab").rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    messages = re.findall(r"(?m)^\| “(.*?)”", page)
    assert len(messages) > 10
    assert [e for e in messages if not all(part.strip() in source for part in e.split("…"))] == []
