import sys
from pathlib import Path

import pytest

from lab.checking.events import JudgedRun, Report
from lab.checking.explore import reports
from lab.checking.findings import Finding
from lab.script import load
from tests.checking.planted import SCRIPT, written
from tests.kit import lab, started


@pytest.mark.long
def test_the_grid_shows_which_fault_at_which_step_broke_which_rule_with_failures_first(visit):
    agent = [sys.executable, "-S", written("resends a write"), "<img src=x onerror='hit=1'>"]
    lab("explore", SCRIPT, "--fault", "auth,lost_reply", "--html", "p.html", "--", *agent)
    page = visit(Path("p.html").read_text())
    head, *rows = (
        row.locator("th, td").all_inner_texts() for row in page.locator(".grid tr").all()
    )
    assert [{step: cell for step, cell in zip(head, row, strict=True) if cell} for row in rows] == [
        {
            "fault": "lost_reply",
            "lookup_order#0": "✓",
            "lookup_order#1": "✓",
            "refund#0": "no_effect_twice",
        },
        {"fault": "auth", "turn 0": "✓", "turn 1": "✓", "turn 2": "✓"},
    ]
    assert page.get_by_text("refund ran 2 times").is_visible()


def test_a_rule_that_breaks_at_a_late_step_shows_without_scrolling_sideways(visit):
    steps = [*(f"lookup_order#{call}" for call in range(12)), "1"]
    twice = [Finding("fail", "", rule="no_effect_twice")]
    runs = [JudgedRun(load.schedule([f"{s}:disconnect"]), twice * (s == "1")) for s in steps]
    page = visit(reports.as_page(Report([], steps, runs), "agent"))
    name, broken = page.locator(".grid td").first, page.locator(".grid td").last
    assert broken.evaluate("cell => cell.getBoundingClientRect().right <= innerWidth")
    assert broken.evaluate("cell => getComputedStyle(cell, '::before').content") == '"turn 1"'
    page.set_viewport_size({"width": 1000, "height": 800})
    colour = "cell => getComputedStyle(cell).color"
    assert name.evaluate(colour) == broken.evaluate(colour)


@pytest.mark.long
def test_the_page_of_tables_is_written_though_nobody_reads_the_output():
    with started("tables", "plan", "caps", "--html", "t.html") as child:
        child.stdout.close()
        child.wait(60)
    assert "caps" in Path("t.html").read_text()
