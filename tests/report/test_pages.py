"""The pages of `lab tables` and `lab audit`, in a browser."""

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
