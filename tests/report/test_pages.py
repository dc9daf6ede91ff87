import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.kit import AGENT, lab

PLANTED = "</script></pre><img src=x onerror=window.hit=1><script>window.hit=1</script><!--"
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not BROWSER, reason="there is no Chromium on PATH")


def check_page(name, use):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(
            viewport={"width": 380, "height": 800}
        )
        problems, url = [], Path(name).absolute().as_uri()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url != url and problems.append(request.url))
        page.goto(url)
        use(page)
        assert (problems, page.evaluate("window.hit"), page.locator("img").count()) == ([], None, 0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        colours = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2


def test_a_trace_of_400_turns_shows_exactly_what_was_sent(testbed, url):
    turns = [
        {"say": PLANTED, "call": {"read_file": {"path": PLANTED}}, "faults": "server_error"},
        {"call": "list_files", "repeat": 398},
        {"say": PLANTED},
    ]
    scope = testbed.serve({"turns": turns})
    lab("run", PLANTED, "--max-turns", 400, "--trace", "t.jsonl", env={"LLM_BASE_URL": url})
    assert lab("show", "t.jsonl", "--html", "t.html").returncode == 0
    assert Path("t.html").stat().st_size < 1_000_000

    def use(page):
        expect(page.locator("h1")).to_have_text("completed")
        expect(page.locator(".row").first).to_contain_text("server_error")
        last = page.locator(".row").last
        for summary in last.locator("summary").all():
            summary.focus()
            page.keyboard.press("Enter")
        sent = last.locator(".sent pre")
        expect(sent).to_contain_text("messages")
        assert json.loads(sent.text_content()) == list(scope.trace().exchanges.values())[-1].body

    check_page("t.html", use)


def test_the_tables_page_draws_cost_against_the_cap():
    lab("tables", "caps", "exits", "--html", "t.html")

    def use(page):
        page.get_by_role("link", name="exits").click()
        expect(
            page.get_by_role("img", name="Cost against the cap").locator("circle")
        ).to_have_count(4)

    check_page("t.html", use)


def test_the_scorecard_shows_its_evidence():
    lab(
        "audit",
        "--only",
        "auth",
        "--html",
        "a.html",
        "--",
        *AGENT,
        "auth",
        PLANTED,
        env={"SYSTEM": PLANTED},
    )

    def use(page):
        page.locator("summary", has_text="fail").click()
        expect(page.locator(".row[open]")).to_contain_text("Do not retry a 401.")
        expect(page.locator(".row[open]")).to_contain_text(PLANTED)

    check_page("a.html", use)
