import pytest
import typer

from lab.cli import app, repeated_flags
from tests.kit import lab

LOST = "was given more than once, and only the last counts"


def test_the_last_value_wins_and_the_command_says_so():
    ran = lab("run", "--script", "runaway", "--max-turns", "1", "--script=plan", "--max-turns=9")
    assert ran.returncode == 0
    assert f"--script {LOST}" in ran.stderr
    assert f"--max-turns {LOST}" in ran.stderr


@pytest.mark.parametrize(
    "words",
    [
        "--seed 1 --seed=1 -- true",
        "--strict --strict -- true",
        "--ignore uuids --ignore timestamps -- true",
        "--seed 1 --ignore --seed -- true",
        "--seed 1 -- true --seed 2",
    ],
)
def test_nothing_is_said_when_no_value_is_lost(words):
    assert LOST not in lab("exec", "plan", *words.split()).stderr


@pytest.mark.parametrize(
    ("first", "second", "is_lost"),
    [("", "", True), ("chat=", "chat=", True), ("chat=", "messages=", False), ("", "chat=", False)],
)
def test_two_upstreams_for_one_dialect_are_warned_of_without_their_urls(
    url, first, second, is_lost
):
    upstreams = [f"--upstream={first}{url}/hidden", f"--upstream={second}{url}"]
    ran = lab("record", *upstreams, "--trace", "t.jsonl", "--", "true")
    assert (LOST in ran.stderr) == is_lost
    assert "hidden" not in ran.stderr


def test_every_command_watches_for_repeated_flags():
    commands = typer.main.get_command(app).commands.values()
    assert all(isinstance(each, repeated_flags.Command) for each in commands)
