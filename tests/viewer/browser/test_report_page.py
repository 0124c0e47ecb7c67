"""The page of a report with a table."""

import json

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


def test_long_names_stand_beside_their_errors_which_sort_both_ways(page, tmp_path):
    name = "language_model.model.decoder.layers.{}.mlp.experts.local_experts.11.linear_fc1.weight"
    turns = {9: 0.5, 10: 0.002, 11: float("nan"), 12: 0.0}  # 0.002 gives a cosine of 0.999998
    for file, factor in ("a.pt", False), ("b.pt", True):
        weights = {name.format(n): [n, n * turn if factor else 0] for n, turn in turns.items()}
        torch.save({k: torch.tensor(x).float() for k, x in weights.items()}, tmp_path / file)
    page.goto(written(tmp_path / "p.html", "view", tmp_path / "a.pt", tmp_path / "b.pt").as_uri())
    row = page.locator("tbody tr", has_text="layers.10.")
    for text in name.format(10), "0.999998":
        expect(row.get_by_role("cell", name=text, exact=True)).to_be_in_viewport(ratio=0.99)
    expect(page.locator("thead")).to_contain_text("max abs errordtypeshapereason")
    row.locator("td").last.scroll_into_view_if_needed()
    expect(row.locator("td").first).to_be_in_viewport(ratio=0.99)
    names = page.locator("tbody td:first-child")
    for column, order in [
        ("relative error", (9, 10, 12, 11)),
        ("relative error", (12, 10, 9, 11)),
        ("name", (9, 10, 11, 12)),
        ("name", (12, 11, 10, 9)),
    ]:
        (button := page.get_by_role("button", name=column, exact=True)).press("Enter")
        expect(names).to_have_text([name.format(n) for n in order])
        expect(button).to_be_focused()
    page.get_by_label("Filter rows").fill("layers.1*.mlp*fc1")
    expect(names).to_have_count(3)


def test_a_figure_next_to_1_stays_short(page, tmp_path):
    weight = torch.randn(999, generator=torch.Generator().manual_seed(0))
    for name, factor in ("a", 1), ("b", 1001):
        torch.save({"w": weight * factor, "v": weight + 1e-7 * factor}, tmp_path / f"{name}.pt")
    page.goto(written(tmp_path / "p.html", "view", tmp_path / "a.pt", tmp_path / "b.pt").as_uri())
    expect(page.locator("tbody")).to_contain_text("≈1")
    expect(page.locator("body")).not_to_contain_text("0.99999999999999")


def test_two_json_files_of_settings_are_compared_as_such(page, tmp_path):
    for name, rate in ("a", 0.1), ("b", 0.2):
        (tmp_path / f"{name}.json").write_text(json.dumps({"data": {"path": "x"}, "lr": rate}))
    pair = tmp_path / "a.json", tmp_path / "b.json"
    page.goto(written(tmp_path / "p.html", "view", *pair).as_uri())
    expect(page.locator("tbody tr")).to_contain_text("lrerrorhyperparameters0.10.2")
