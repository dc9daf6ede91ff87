"""The page of `lab explore`, in a browser."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from lab.checking.events import CaseVerdict, JudgedRun, Report
from lab.checking.explore import reports
from lab.checking.findings import Cause, Finding
from lab.checking.ledger import Line
from lab.script import load
from tests.checking.planted import SCRIPT, written
from tests.kit import lab, started

PLANTED = "</script></pre>\"'><img src=x onerror=window.hit=1><script>window.hit=1</script><!--"
WIDE = {"width": 1100, "height": 800}
# The least contrast of any visible text with what is behind it, as WCAG 2 defines it.
CONTRAST = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const light = (colours) => {
        for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => (c / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
    const hasText = (e) => [...e.childNodes].some((n) => n.nodeType == 3 && n.data.trim());
    return Math.min(...[...document.querySelectorAll("main *")].filter(hasText).map((e) => {
        const ratio = light([getComputedStyle(e).color]) / light(behind(e));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


def story(*texts):
    return [Line("agent", each) for each in texts]


def run(*faults, findings=(), **more):
    return JudgedRun(load.schedule(faults), list(findings), **more)


def page_of(now, usual):
    finding = Finding("fail", "", rule="terminates", story=now, usual_story=usual)
    return reports.as_page(Report([finding], ["0"]), "agent")


@pytest.fixture
def crowded():
    """A report with one of everything, and markup wherever an agent has a say."""
    texts = "subject advice faults_in_words case trace reproduce note output traceback".split()
    fail, warn, known = (
        Finding(
            verdict,
            PLANTED,
            Cause(rule, PLANTED),
            rule=rule,
            is_known=rule == "check",
            faults=[PLANTED],
            shown_by=[PLANTED] * 9,
            story=story(*[PLANTED] * 8, "unlike", PLANTED + "x" * 300),
            usual_story=story(*[PLANTED] * 9),
            **dict.fromkeys(texts, PLANTED),
        )
        for verdict, rule in (("fail", "terminates"), ("warn", "no_crash"), ("fail", "check"))
    )
    tried = [
        run("<img src=x>#0:error", findings=[known]),
        run("all:keep_alives", findings=[warn]),
        run("0:unknown_tool", lab_error=PLANTED),
        run("0:auth", "1:auth", findings=[fail]),
        run("0:empty", "1:auth"),
    ]
    tools = {PLANTED: PLANTED, PLANTED + "2": ""}
    report = Report([known, fail], ["0"], tried, [PLANTED], [warn], [PLANTED], tools)
    return reports.as_page(report, PLANTED)


@pytest.mark.long
def test_a_finding_shows_both_runs_and_the_file_to_commit_and_the_grid_leads_to_it(visit):
    agent = [sys.executable, "-S", written("resends a write"), "<img src=x onerror='hit=1'>"]
    lab("explore", SCRIPT, "--fault", "auth,lost_reply", "--html", "p.html", "--", *agent)
    page = visit(Path("p.html").read_text())
    expect(page.locator(".finding")).to_contain_text("refund ran 2 times")
    expect(page.locator(".now .first")).to_contain_text("[lost_reply] refund runs")
    for side, times in ((".now", 2), (".usual", 1)):
        expect(page.locator(f"{side} li", has_text="refund runs")).to_have_count(times)
    assert Path(page.locator("dt:text-is('file to commit') + dd").inner_text()).is_file()
    expect(page.locator(".grid td")).to_have_text(
        [
            *("lost_reply", "refund#0 no_effect_twice", "", "lookup_order#0 lookup_order#1"),
            *("auth", "", "", "turn 0 turn 1 turn 2"),
        ]
    )
    expect(page.locator("#not-tried")).to_contain_text("rate_limit")
    expect(page.locator("#not-tried")).not_to_contain_text("lost_reply")


def test_the_runs_stand_side_by_side_or_on_a_phone_one_below_the_other(visit):
    page = visit(page_of(story("a", "b"), story("a", "c")))
    now, usual = page.locator(".differs .now"), page.locator(".differs .usual")
    assert now.bounding_box()["y"] < usual.bounding_box()["y"]
    page.set_viewport_size(WIDE)
    assert now.bounding_box()["y"] == usual.bounding_box()["y"]


def test_a_long_story_is_folded_around_each_difference(visit):
    usual = story(*(f"step {number}" for number in range(600)))
    now = [*usual[:200], *story("a fault"), *usual[200:400], *story("again"), *usual[400:]]
    shown = visit(page_of(now, usual)).locator(".now li:visible").all_inner_texts()
    assert len(shown) < 15
    assert [each.split()[-1] for each in shown if "step" not in each] == ["fault", "again"]


@pytest.mark.parametrize(
    ("now", "usual", "marked"),
    [("ab", "abc", ["c"]), ("xb", "ab", ["x"]), ("ab", "ab", []), ("ab", "", [])],
)
def test_the_first_difference_is_marked_once_if_there_is_one(visit, now, usual, marked):
    page = visit(page_of(story(*now), story(*usual)))
    expect(page.locator(".first:visible bdi")).to_have_text(marked)
    expect(page.locator(".runs")).to_contain_text("agent b")


def test_findings_lead_with_known_ones_last_and_then_come_the_gaps(visit, crowded):
    page = visit(crowded)
    expect(page.locator("h2")).to_have_text(
        ["Findings", "Not watched", "Not tried", "Inconclusive", "What was tried"]
    )
    expect(page.locator(".finding summary b")).to_have_text(["terminates", "no_crash", "check"])
    expect(page.locator("#variations td").nth(1)).to_have_text("every turn no_crash")
    expect(page.locator("#combinations dd")).to_have_text(
        ["0:auth 1:auth terminates", "0:empty 1:auth"]
    )


def test_markup_stays_text_in_every_field(visit, crowded):
    page = visit(crowded)
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    places = page.locator(".finding dd, .finding .gist, .runs, #not-watched, #not-tried")
    assert all(PLANTED in each for each in places.all_inner_texts())


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(visit, crowded, scheme):
    page = visit(crowded)
    page.emulate_media(color_scheme=scheme)
    assert page.evaluate(CONTRAST) >= 4.5


@pytest.mark.long
def test_the_keyboard_opens_everything_and_a_link_opens_its_finding(visit, crowded):
    page = visit(crowded)
    page.set_viewport_size(WIDE)
    page.locator("#faults a").press("Enter")
    expect(page.locator("#finding-3[open]:target")).to_be_visible()
    page.locator("a").first.focus()
    for _ in range(page.locator("a, summary").count() - 1):
        page.keyboard.press("Tab")
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
        if page.evaluate("document.activeElement.matches('details:not([open]) > summary')"):
            page.keyboard.press("Enter")
    expect(page.locator("details:not([open])")).to_have_count(0)


@pytest.mark.parametrize("width", [390, 1100])
def test_a_rule_that_breaks_at_a_late_step_shows_without_scrolling_sideways(visit, width):
    steps = [*(f"lookup_order#{call}" for call in range(40)), "1"]
    twice = [Finding("fail", "", rule="no_effect_twice")]
    runs = [run(f"{step}:disconnect", findings=twice * (step == "1")) for step in steps]
    page = visit(reports.as_page(Report([], steps, runs), "agent"))
    page.set_viewport_size({"width": width, "height": 800})
    box = page.locator(".grid").get_by_text("no_effect_twice").bounding_box()
    assert box["x"] + box["width"] <= width


def test_each_case_has_its_verdict(visit):
    cases = [CaseVerdict("a.yaml", 0, "its bug is fixed"), CaseVerdict("b.yaml", 3, PLANTED)]
    page = visit(reports.as_page(Report([], cases=cases), "agent"))
    expect(page.locator(".list").first.locator("li")).to_have_text(
        [f"b.yaml {PLANTED}", "a.yaml its bug is fixed"]
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "code", "reason"),
    [
        (["explore", SCRIPT], 3, "<img src=x>"),
        (["audit", "--workspace", "nowhere"], 2, "is not a folder"),
    ],
)
def test_a_search_that_breaks_off_leaves_no_earlier_report(visit, words, code, reason):
    for name in ("p.html", "j.xml"):
        Path(name).write_text("earlier")
    agent = [sys.executable, "-Sc", "raise SystemExit('<img src=x>')"]
    assert lab(*words, "--html", "p.html", "--junit", "j.xml", "--", *agent).returncode == code
    expect(visit(Path("p.html").read_text()).locator(".lead")).to_contain_text(reason)
    assert reason in ElementTree.parse("j.xml").find(".//failure").text


@pytest.mark.long
def test_the_page_of_tables_is_written_though_nobody_reads_the_output():
    with started("tables", "plan", "caps", "--html", "t.html") as child:
        child.stdout.close()
        child.wait(60)
    assert "caps" in Path("t.html").read_text()
