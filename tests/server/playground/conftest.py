import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.server.playground.browsing import (
    DESKTOP,
    connected,
)
from tests.support.listening import SPEECH

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--deny-permission-prompts",
    "--use-fake-device-for-media-stream",
    f"--use-file-for-fake-audio-capture={SPEECH / 'woman.wav'}",
]


@pytest.fixture(scope="package")
def browser():
    """It must not outlast this folder's tests: while Playwright runs, no async test can."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, fake):
    """On a phone, with the fake backend."""
    with connected(browser, fake) as page:
        yield page


@pytest.fixture
def real_page(browser, server):
    """On a desktop, with the demo model."""
    with connected(browser, server, DESKTOP) as page:
        yield page
