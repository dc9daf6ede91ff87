import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
NARROW, WIDE = {"width": 390, "height": 800}, {"width": 1100, "height": 800}


@pytest.fixture(scope="module")  # Playwright's event loop must be gone before an async test runs
def browser():
    if not BROWSER:
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER).new_context(viewport=NARROW)


@pytest.fixture
def visit(browser):
    """Open HTML on a phone. It must fit, also a desktop, fetch and run nothing, and have themes."""
    page, problems, url = browser.new_page(), [], Path("visited.html").absolute().as_uri()
    page.set_default_timeout(10_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url != url and problems.append(request.url))

    def open_page(html, anchor=""):
        Path("visited.html").write_text(html, encoding="utf-8")
        page.goto(url + anchor)
        return page

    yield open_page
    assert (problems, page.evaluate("window.hit"), page.locator("img").count()) == ([], None, 0)
    for size in (NARROW, WIDE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    page.close()
