"""The page of monitored runs."""

import pytest
import torch

import trainprobe
from support.browser import expect
from support.long_runs import monitored, network, train
from support.pages import written

pytestmark = pytest.mark.heavy


def test_trends_of_two_runs_and_two_ranks(page, tmp_path, monkeypatch):
    def spike(step, model):
        model[3].weight.grad *= 500 if step == 30 else 1

    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "0", "1":
        monkeypatch.setenv("RANK", rank)
        monitored(tmp_path / "a", 40)
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        with trainprobe.monitor(model, optimizer, tmp_path / "b"):
            train(model, optimizer, 40, *[spike] * int(rank))
    page.goto(written(tmp_path / "p.html", "trend", tmp_path / "a", tmp_path / "b").as_uri())
    expect(page.get_by_label("Verdict")).to_contain_text("step 30, rank 1")
    expect(page.locator(".curve")).to_contain_text("3.weight")
    expect(page.locator(".curve .keys")).to_contain_text("reference")
    ranks = page.locator("canvas[aria-label='Rank by step']")
    box = ranks.bounding_box()
    ranks.hover(position={"x": box["width"] * 30.5 / 40, "y": box["height"] * 0.75})
    expect(page.locator("section[aria-label='Rank by step'] output")).to_contain_text(
        "rank 1, step 30"
    )
    page.locator("canvas[aria-label='Layer by step']").press("ArrowDown")
    expect(page.locator(".curve h2")).to_have_text("3.bias")
    page.locator(".incidents button").first.click()
    expect(page.locator(".curve h2")).to_have_text("3.weight")
