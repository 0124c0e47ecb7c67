"""What the tests in a browser share. Importing it skips them where Playwright is missing."""

import pytest

api = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
expect = api.expect
expect.set_options(timeout=30_000)


def saved(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return download.value.path()
