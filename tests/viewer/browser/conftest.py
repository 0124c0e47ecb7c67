"""A real browser. Any error on a page, or request from it, fails the test."""

import shutil

import pytest
import torch

from support.pages import record, written


@pytest.fixture(scope="module")
def browser():
    from support.browser import api

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, troubles = browser.new_page(viewport={"width": 1366, "height": 768}), []
    own = ("file:", "data:", "blob:", "http://127.0.0.1:")
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(own) or troubles.append(sent.url))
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
