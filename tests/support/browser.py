"""What the tests in a browser share. Importing it skips them where Playwright is missing."""

import pytest

api = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
expect = api.expect
expect.set_options(timeout=30_000)


def saved(page, button):
    """The file that a button saves. Playwright misses Firefox's event, so the folder is watched."""
    folder = page.context.browser.downloads
    before = set(folder.iterdir())
    page.get_by_role("button", name=button).click()
    for _ in range(600):
        page.wait_for_timeout(50)
        new = list(set(folder.iterdir()) - before)
        if len(new) == 1 and new[0].suffix not in (".part", ".crdownload"):
            if new[0].stat().st_size:
                return new[0]
    pytest.fail(f"{button} saved nothing")
