"""The page of one or two recorded runs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import trainprobe
from support.browser import expect
from support.pages import TAG, Block, record, written

pytestmark = pytest.mark.heavy


def test_a_page_of_show_opens_on_its_call(page, runs):
    asked = "--step", "1", "--tensor", "last.linear.bias"
    page.goto(written(runs / "shown.html", "show", runs / "a", *asked).as_uri())
    expect(page.get_by_label("Details")).to_contain_text("last.linear, forward")
    expect(page.get_by_label("Details").get_by_role("heading").first).to_contain_text("bias")


def test_a_comparison_opens_on_its_culprit_and_names_stay_text(page, runs):
    page.goto((runs / "page.html").as_uri())
    expect(page.get_by_label("Verdict")).to_contain_text(f"{TAG} aten.mul: the scalar is 1.5")
    expect(page.locator(".marked")).to_contain_text('* self.scale  # </script><b id="from-source">')
    for side in "reference", "suspect":
        node = page.get_by_label(side, exact=True).locator("[aria-current=true]")
        expect(node).to_contain_text("mul")
        expect(node.get_by_role("img", name="cause")).to_be_visible()
    details = page.get_by_label("Details")
    expect(details.locator(".differs")).to_have_text("other ≠11.5")
    for part in "Histogram", "Absolute error":
        expect(details.get_by_label(part)).to_be_visible()
    expect(details).to_contain_text("float32bfloat16")
    expect(details.locator(".stack").first).to_contain_text("pages.py")
    expect(page.get_by_role("option", selected=True).filter(has_text=TAG)).to_be_visible()


def test_the_keyboard_is_enough_and_a_link_keeps_the_selection(page, runs):
    page.goto((runs / "page.html").as_uri())
    title, opened = page.locator(".details h2"), page.locator(".flow nav button").last
    expect(title).to_have_text("aten.mul")
    page.keyboard.press("j")
    expect(title).to_have_text("aten.tanh")
    page.get_by_label("Modules").focus()
    for key, module in ("ArrowDown", "last"), ("ArrowRight", "last"), ("ArrowDown", "linear"):
        page.keyboard.press(key)
        expect(opened).to_have_text(module)
    page.keyboard.press("]")
    expect(page.get_by_label("Step", exact=True)).to_have_value("1")
    expect(title).to_have_text("last.linear")
    page.keyboard.press("/")
    page.keyboard.type("last tanh_back")
    expect(page.locator(".filters")).to_contain_text("2 calls")
    page.get_by_label("Micro-batch").select_option(label="1")
    expect(page.locator(".filters small")).to_have_text("1 call")
    page.get_by_label("Calls").press("ArrowDown")
    expect(title).to_have_text("aten.tanh_backward")
    page.reload()
    expect(title).to_have_text("aten.tanh_backward")
    expect(page.locator(".side").last).to_contain_text("micro-batch 1")
    page.keyboard.press("c")
    expect(title).to_have_text("aten.mul")
    page.go_back()
    expect(title).to_have_text("aten.tanh_backward")
    page.get_by_role("searchbox").fill("first addmm")
    page.keyboard.press("Enter")
    expect(title).to_have_text("aten.addmm")
    page.goto(f"{(runs / 'page.html').as_uri()}#step=7")
    expect(page.get_by_role("alert")).to_contain_text("There is no step 7")


def test_a_checkpoints_repeats_leave_a_module_agreeing(page, tmp_path):
    for name, call in ("a", Block.__call__), ("b", partial(checkpoint, use_reentrant=False)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(Block(1.0))
        model.forward = partial(call, model[0])
        with trainprobe.record(model, tmp_path / name):
            model(torch.ones(2, 16)).sum().backward()
    page.goto(written(tmp_path / "p.html", "view", tmp_path / "a", tmp_path / "b").as_uri())
    page.get_by_label("suspect", exact=True).locator(".module").click()
    expect(page.locator(".side .node.module.agrees", has_text="linear")).to_have_count(2)


def test_many_branches_fit_the_width(page, tmp_path):
    x = torch.ones(2, requires_grad=True)
    with trainprobe.record(None, tmp_path / "run"):
        torch.stack([x * factor for factor in range(8)]).sum().backward()
    page.goto(written(tmp_path / "p.html", "view", tmp_path / "run", tmp_path / "run").as_uri())
    drawing = page.get_by_label("suspect", exact=True).locator(".canvas")
    expect(drawing.locator(".node", has_text="mul")).to_have_count(8)
    assert drawing.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_theme_follows_the_system_and_the_chart_zooms(page, runs):
    page.goto((runs / "page.html").as_uri())
    chart, seen = page.locator(".chart canvas"), []
    for scheme, background in ("dark", "rgb(16, 19, 24)"), ("light", "rgb(244, 245, 247)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)
        page.wait_for_function(
            "seen => ![undefined, ...seen].includes(document.querySelector('canvas')?.toDataURL())",
            arg=seen,
        )
        seen.append(chart.evaluate("canvas => canvas.toDataURL()"))
    box = page.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.get_by_role("button", name="Zoom out")).to_be_visible()


def test_a_nans_path_leads_to_each_call(page, tmp_path):
    page.goto(written(tmp_path / "p.html", "nan", record(tmp_path / "run", torch.nan)).as_uri())
    path = page.get_by_label("Path of the NaN or Inf")
    expect(path).to_contain_text("originates in aten.mul")
    expect(path.get_by_role("listitem").last).to_have_text("the loss")
    path.get_by_role("button", name="last").click()
    expect(page.locator(".details h2")).to_have_text("aten.add")
    expect(page.get_by_label("Details")).to_contain_text("NaN128")
