"""Whatever a tool takes or gives, its work is done and the run can go on."""

import dataclasses
import functools
import json
import resource
import signal
from datetime import timedelta
from pathlib import Path

import pytest

from lab import LabError
from lab.harness import Settings, ToolContext, tool
from lab.harness.loop import clipping
from lab.harness.tools import demo
from lab.trace.format import events
from tests.kit import is_running, lab, script_of, started, until


def results(testbed, ran):
    return [each.result for each in testbed.events(ran.run_id, events.ToolResult)]


def sent_back(scope):
    return list(scope.trace().exchanges.values())[-1].body["messages"][-1]["content"]


@pytest.mark.long
@pytest.mark.parametrize("ending", ["return", "raise"])
async def test_a_result_larger_than_a_journals_line_is_clipped(testbed, ending):
    @tool
    def dump(context: ToolContext) -> str:
        text = "start " + "word " * (26 << 20) + "end"
        context.progress(text)
        if ending == "raise":
            raise ValueError(text)
        return text

    ran = await testbed.run(script_of("dump"), Settings(max_turns=1), [dump])
    (result,) = results(testbed, ran)
    assert (len(result) < 8_000_100, result[-3:], "characters are left out" in result) == (
        True,
        "end",
        True,
    )


def test_a_run_that_has_begun_keeps_its_folder_whatever_goes_wrong():
    Path("box.py").write_text(
        "import pathlib\nfrom lab.harness import tool\n@tool\ndef spoil() -> str:\n"
        "    path = next(pathlib.Path('.lab').glob('runs/*/journal.jsonl'))\n"
        "    path.open('a').write('damage\\n')\n"
    )
    Path("s.json").write_text(json.dumps(script_of("spoil")))
    assert lab("run", "--script", "s.json", "--toolbox", "box.py", "--max-turns", 1).returncode == 2
    assert list(Path(".lab").glob("runs/*/workspace/notes.txt"))


@pytest.mark.parametrize("limit", [None, 3000], ids=["the-provider-refuses", "context-limit"])
@pytest.mark.parametrize("count", [1, 3])
async def test_a_result_too_large_for_the_context_is_clipped_in_words(testbed, limit, count):
    whole = " ".join(map(str, range(20_000)))

    @tool(effect="read")
    def dump() -> str:
        return whole

    scope = testbed.serve(script_of(["dump"] * count) | {"context_window": 4000})
    ran = await testbed.harness(Settings(context_limit=limit), [dump]).run("Go.", trace="t.jsonl")
    start, note, end = sent_back(scope).split("\n")
    assert (ran.status, whole.startswith(start), whole.endswith(end)) == ("completed", True, True)
    assert (
        note
        == f"[The result was too large, so {len(whole) - len(start + end):,} characters are left out here.]"
    )
    assert lab("replay", "t.jsonl").returncode == 0


def test_a_result_that_fits_is_left_whole():
    assert clipping.shorten("x" * 2000, 2000) == "x" * 2000
    assert 1800 < len(clipping.shorten("x" * 2001, 2000)) <= 2000


class Mute:
    def __repr__(self):
        raise ValueError


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (LOOP, "[[...]]"),
        (["\udc80"], "['\\udc80']"),
        (Mute(), "<Mute instance"),
    ],
    ids=["cycle", "surrogate", "no-repr"],
)
async def test_a_write_whose_result_does_not_encode_has_still_succeeded(testbed, value, told):
    @tool
    def pay() -> object:
        return value

    ran = await testbed.run(script_of("pay"), tools=[pay])
    assert results(testbed, ran)[0].startswith(told)


async def test_a_tool_runs_behind_a_plain_decorator_and_as_a_generator(testbed):
    async def hidden() -> str:
        return "ran"

    def lines() -> object:
        yield "ran"

    async def more_lines() -> object:
        yield "ran"

    tools = [tool(functools.wraps(hidden)(lambda: hidden())), tool(lines), tool(more_lines)]
    ran = await testbed.run(script_of(["hidden", "lines", "more_lines"]), tools=tools)
    assert results(testbed, ran) == ["ran", '["ran"]', '["ran"]']


async def test_a_declaration_is_either_readable_later_or_refused_now(testbed):
    def pay() -> str:
        return "paid"

    tools = [tool(approval=1, timeout=timedelta(minutes=1), key_lifetime=timedelta(days=1))(pay)]
    ran = await testbed.run(script_of("pay"), tools=tools)
    assert testbed.events(ran.run_id, events.RunStarted)[0].tools[0].key_lifetime == 86400
    for wrong in ({"timeout": "5"}, {"retries": 1.5}):
        with pytest.raises(LabError, match=f"tool pay: .*{min(wrong)}"):
            tool(**wrong)(pay)


@dataclasses.dataclass
class Move:
    to: Path


@pytest.mark.parametrize("path", ["notes.txt", "../outside", ".lab/runs"])
async def test_a_path_is_confined_wherever_it_stands(testbed, path):
    @tool(effect="read")
    def look(
        one: Path | None = None,
        many: list[Path] | None = None,
        move: Move | None = None,
        usual: Path = Path("x"),
    ) -> str:
        return str(one or (many and many[-1]) or (move and move.to) or usual)

    given = [{"one": path}, {"many": ["notes.txt", path]}, {"move": {"to": path}}, {"one": None}]
    root = testbed.demo_files()
    ran = await testbed.run(
        script_of([{"look": each} for each in given]), tools=[look], workspace=root
    )
    why = "is outside the workspace" if ".." in path else "belongs to the harness"
    told = str(root / path) if path == "notes.txt" else f"Error: {path} {why}."
    assert results(testbed, ran) == [told] * 3 + [str(root / "x")]


def test_a_write_that_fails_part_way_leaves_the_old_content():
    Path("a.sh").write_text("old")
    Path("a.sh").chmod(0o755)
    context = ToolContext(Path.cwd(), "", None, None)
    most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, most[1]))
    try:
        with pytest.raises(Exception, match=r"cannot write a\.sh"):
            demo.write_file.function(Path("a.sh").absolute(), "x" * (2 << 20), context)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, most)
    assert {each.name: each.read_text() for each in Path.cwd().iterdir()} == {"a.sh": "old"}
    demo.write_file.function(Path("a.sh").absolute(), "new", context)
    assert (Path("a.sh").read_text(), Path("a.sh").stat().st_mode & 0o777) == ("new", 0o755)


@pytest.mark.parametrize("crowd", ["node_modules/a", "data/deep/er"])
def test_a_projects_own_files_are_not_crowded_out_of_the_list(crowd):
    for name in ["src/app.py", *(f"{crowd}/{n}" for n in range(1000))]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    listed = demo.list_files.function(ToolContext(Path.cwd(), "", None, None)).splitlines()
    assert listed[-2:] == ["src/app.py", "and 1 more"]


@pytest.mark.long
def test_a_hang_up_ends_a_running_check():
    pid = Path("pid").absolute()
    with started("run", "--script", "plan", "--check", f"echo $$ > {pid}; sleep 600") as child:
        check = until(lambda: pid.exists() and pid.read_text().strip())
        child.send_signal(signal.SIGHUP)
        assert (child.wait(30), is_running(check)) == (5, False)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("Invalid schema for function 'billing_lookup'.", "the provider refused"),
        ("Invalid schema for function 'usage_limit'.", "the provider refused"),
        ("Your credit balance is too low.", "out of credit"),
        ("input length and `max_tokens` exceed context limit: 9 + 1 > 8", "the model answered"),
        (
            "The input token count (9) exceeds the maximum number of tokens allowed (8).",
            "the model answered",
        ),
    ],
)
async def test_an_error_is_known_by_its_cause_and_not_by_a_name_in_it(testbed, message, reason):
    @tool(effect="read")
    def usage_limit() -> str:
        return "none"

    fault = {"status": {"code": 400, "body": {"error": {"message": message}}}}
    testbed.serve(script_of("usage_limit", "usage_limit"), f"2:{json.dumps(fault)}")
    assert (await testbed.harness(tools=[usage_limit]).run("Go.")).reason.startswith(reason)


async def test_a_resume_forgets_what_was_read_before(testbed):
    root, read = testbed.demo_files(), {"read_file": {"path": "notes.txt"}}
    ran = await testbed.run(
        script_of(read, read), Settings(cache_reads=True, max_turns=1), workspace=root
    )
    (root / "notes.txt").write_text("new")
    assert (
        results(testbed, await testbed.harness(workspace=root).resume(ran.run_id, max_turns=3))[1]
        == "new"
    )


async def test_a_budget_that_is_spent_exactly_allows_no_more(testbed):
    first = await testbed.run("runaway", Settings(max_turns=1))
    ran = await testbed.run("runaway", Settings(budget=first.cost_usd))
    assert (ran.status, ran.turns) == ("budget_exceeded", 1)
