"""The page of a report with a table."""

import pytest
import torch

from support.browser import expect
from support.pages import TAG, written

pytestmark = pytest.mark.heavy


def test_a_table_is_filtered(page, tmp_path):
    for name, value in ("a", 1.0), ("b", 2.0):
        torch.save({TAG: torch.randn(4) * value, "same": torch.ones(2)}, tmp_path / f"{name}.pt")
    pair = tmp_path / "a.pt", tmp_path / "b.pt"
    page.goto(written(tmp_path / "p.html", "diff-weights", *pair).as_uri())
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Filter rows").fill("onerror")
    expect(page.locator("tbody tr")).to_contain_text(TAG)
