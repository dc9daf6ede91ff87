"""The pages of `lab tables` and `lab audit`, in a browser."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lab.checking.audit import reports
from lab.checking.events import Report
from lab.checking.findings import Finding
from tests.kit import AGENT, lab

PLANTED = "</script></pre><img src=x onerror=window.hit=1><script>window.hit=1</script><!--"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    lab(
        "tables",
        "caps",
        "exits",
        "--html",
        "t.html",
        env={"XDG_STATE_HOME": str(folder)},
        cwd=folder,
    )
    return (folder / "t.html").read_text()


def test_the_tables_page_draws_cost_against_the_cap(visit, tables):
    page = visit(tables)
    page.get_by_role("link", name="exits").click()
    expect(page.get_by_role("img", name="Cost against the cap").locator("circle")).to_have_count(4)


@pytest.mark.parametrize("width", [390, 800])
def test_every_cell_of_a_table_is_whole_without_scrolling(visit, tables, width):
    page = visit(tables)
    page.set_viewport_size({"width": width, "height": 800})
    cut = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator(".scroll, td").evaluate_all(cut) == 0


def test_a_cell_is_named_where_the_headings_do_not_fit(visit, tables):
    cost = visit(tables).locator("td", has_text="$0.").first
    assert cost.evaluate("cell => getComputedStyle(cell, '::before').content") == '"cost"'


@pytest.mark.long
def test_the_scorecard_shows_its_evidence(visit):
    agent = [*AGENT, "auth", PLANTED]
    lab("audit", "--only", "auth", "--html", "a.html", "--", *agent, env={"SYSTEM": PLANTED})
    failure = visit(Path("a.html").read_text()).locator(".row[open]")
    expect(failure).to_contain_text("Do not retry a 401.")
    for words in (PLANTED, "HTTP 401", "attempt 2, after a wait of"):
        expect(failure.locator(".evidence")).to_contain_text(words)


def test_failures_come_first_and_open_with_the_agents_output(visit):
    output = f"Traceback:\n  {PLANTED}\nKeyError: 'choices'"
    findings = [
        Finding("pass", "fine", rule="control"),
        Finding("warn", "late", rule="slow"),
        Finding("fail", "crashed", rule="auth", output=output),
    ]
    page = visit(reports.as_page(Report(findings), "agent"))
    expect(page.locator(".probe")).to_have_text(["auth", "slow", "control"])
    expect(page.locator(".row[open] .probe")).to_have_text("auth")
    assert page.locator(".output").inner_text() == output


def test_the_overview_sets_known_failures_apart_and_opens_a_probe_by_keyboard(visit):
    words = dict.fromkeys(("advice", "output", "reproduce"), PLANTED)
    findings = [
        Finding("pass", PLANTED, rule="control"),
        Finding("fail", PLANTED, rule="auth", is_known=True, **words),
        Finding("fail", PLANTED, rule="quota", **words),
    ]
    page = visit(reports.as_page(Report(findings, fixed=["hang"]), PLANTED))
    expect(page.locator("h1")).to_have_text("1 pass, 2 fail (1 failure known)")
    expect(page.locator(".overview > *")).to_have_text(
        ["fail", "quota", "known", "auth", "pass", "control", "fixed", "hang"]
    )
    expect(page.locator(".row[open] .probe")).to_have_text("quota")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#auth .output")).to_be_visible()


@pytest.mark.long
def test_the_evidence_of_a_probe_with_several_runs_is_the_run_that_failed(visit):
    lab("audit", "--only", "cut_call", "--html", "a.html", "--", *AGENT, "cut_call")
    row = visit(Path("a.html").read_text()).locator("#cut_call")
    canary = re.search(r"lab-audit-\w+", row.locator(".gist").inner_text())[0]
    expect(row.locator(".evidence")).to_contain_text(canary)


def test_the_tables_page_names_its_prices(visit, tables):
    expect(visit(tables).locator("main")).to_contain_text("$2.00 for a million input tokens")


@pytest.mark.parametrize(("flags", "warns"), [(["--model", "gpt-4o"], True), ([], False)])
def test_a_model_flag_that_a_table_ignores_gets_a_warning(flags, warns):
    ran = lab("tables", "plan", *flags, env={"LLM_MODEL": "gpt-4o"})
    assert (ran.returncode, "--model applies only to" in ran.stderr) == (0, warns)
