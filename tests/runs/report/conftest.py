"""Opens reports in headless Chromium. A console message or a request fails the test."""

import os

import pytest
from browser import launched
from playwright.sync_api import expect

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def visit():
    """Gives the page of a file, once it is drawn. Its `complaints` should stay empty."""
    with launched() as browser:

        def visit(file, address=""):
            page = browser.new_page(viewport={"width": 1440, "height": 1000}, offline=True)
            url, page.complaints = f"file://{os.path.abspath(file)}", []
            page.on("console", lambda message: page.complaints.append(message.text))
            page.on("pageerror", lambda error: page.complaints.append(str(error)))
            page.on("request", lambda r: r.url == url or page.complaints.append(r.url))
            page.goto(url + address)
            page.wait_for_selector("body[data-ready]", timeout=60_000)
            assert page.complaints == []
            return page

        yield visit
