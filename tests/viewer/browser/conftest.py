"""Chromium and Firefox. Any error on a page, or request from it, fails the test."""

import shutil

import pytest
import torch

from support.pages import record, written

PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
# Without the channel, Playwright expects a Firefox that it has patched. Without DNS, it asks
# nothing of Mozilla's servers.
FIREFOX = {"channel": "moz-firefox", "firefox_user_prefs": {"network.dns.disabled": True}}


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(request, tmp_path_factory):
    from support.browser import api

    if not (program := next(filter(None, map(shutil.which, PROGRAMS[request.param])), None)):
        pytest.skip(f"needs {request.param} on the PATH")
    downloads = tmp_path_factory.mktemp("downloads")
    with api.sync_playwright() as playwright:
        launched = playwright[request.param].launch(
            executable_path=program,
            downloads_path=downloads,
            **(FIREFOX if request.param == "firefox" else {}),
        )
        launched.downloads = downloads
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    page, troubles = browser.new_page(viewport={"width": 1366, "height": 768}), []
    own = ("file:", "data:", "blob:", "http://127.0.0.1:")
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(own) or troubles.append(sent.url))
    if browser.browser_type.name == "firefox":
        page.emulate_media = lambda **_: pytest.skip("Playwright cannot change Firefox's theme")
    yield page
    assert (
        page.evaluate("[window.isBroken, document.querySelector('img, #from-source')]")
        == [None] * 2
    )
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    pair = (
        record(folder / "a", tensors=True),
        record(folder / "b", 1.5, torch.bfloat16, tensors=True),
    )
    written(folder / "page.html", "compare", *pair)
    return folder
