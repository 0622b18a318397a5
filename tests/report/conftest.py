"""A real browser. Only the tests in this folder need Playwright."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser(needs):
    needs("chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), env=os.environ)


@pytest.fixture
def page(browser, request):
    """A tab in which no error may reach the console, and no request leave the machine."""
    tab, complaints = browser.new_page(), []
    tab.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
    tab.on("pageerror", complaints.append)
    tab.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())
    local = ("file:", "data:", "blob:", "http://127.0.0.1:")
    tab.on("request", lambda request: None if request.url.startswith(local) else complaints.append(request.url))
    yield tab
    tab.close()
    may_lose_requests = request.node.get_closest_marker("loses_requests")
    assert [each for each in complaints if not (may_lose_requests and "Failed to load resource" in str(each))] == []
