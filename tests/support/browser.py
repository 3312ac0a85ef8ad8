"""Launches headless Chromium, which makes no requests of its own."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

# The shell has the same engine without a window's toolbars, and opens a page in half the time.
PROGRAMS = ["chromium-headless-shell", "chromium", "chromium-browser"]
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def launched():
    """No longer than for a module: meanwhile, Playwright's event loop runs in this thread."""
    path = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if path is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()
