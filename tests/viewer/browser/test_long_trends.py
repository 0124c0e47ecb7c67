"""Trends that are long, signed or broken, and those of many ranks."""

import math
import re

import pytest

from support.browser import expect
from support.histories import LAYERS, gradients, write_history
from support.pages import written
from support.pointing import colour_at, drag, hover, scroll_down, served
from trainprobe.schema.history import GRADIENT, SETTING, UPDATE, VALUE, WEIGHT, Key

# These are slow, and about data. test_trends_page.py has the same charts in Firefox.
pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("browser", ["chromium"], indirect=True)]


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    def values(step):
        found = gradients(step) | {Key(VALUE, "reward"): -5 + 4 * step / 2999}
        found[Key(GRADIENT, LAYERS[3])] *= 500 if step == 333 else 1
        found[Key(VALUE, "advantage")] = -0.01 if step == 2001 else -3.0
        return found

    folder = tmp_path_factory.mktemp("long")
    written(folder / "p.html", "trend", write_history(folder / "run", 3000, values))
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The reference has a NaN from step 600, a reward of the other sign, and ends early."""

    def reference(step):
        found = gradients(step) | {Key(VALUE, "reward"): 1.0}
        return found | ({Key(GRADIENT, LAYERS[0]): math.nan} if step >= 600 else {})

    folder = tmp_path_factory.mktemp("pair")
    write_history(folder / "a", 800, reference)
    write_history(folder / "b", 1000, lambda step: gradients(step) | {Key(VALUE, "reward"): -1.0})
    return written(folder / "p.html", "trend", folder / "a", folder / "b").as_uri()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    for rank in range(64):

        def values(step, rank=rank):
            size = (1 + step / 100) * (1.001 if rank == 57 and step >= 10 else 1)
            names = *LAYERS, *(f"{number}.weight" for number in range(40))
            return gradients(step) | {Key(WEIGHT, name): size for name in names}

        write_history(folder / "run", 20, values, rank, 64)
    return folder / "run"


def curve(page, card=".curve"):
    return page.locator(f"{card} .u-over"), page.locator(f"{card} output")


def heat(page, title="Layer by step"):
    card = page.locator(f"section[aria-label='{title}']")
    return card.locator("canvas"), card.locator("output")


def test_a_point_gives_the_steps_that_it_stands_for(page, long):
    page.goto((long / "p.html").as_uri())
    for (chart, text), row in (curve(page), 0.5), (heat(page), 3.5 / 6):
        hover(chart, 332 / 3000, row)
        expect(text).to_contain_text(re.compile(r"steps 328 to 335: 0\.9\d+ to 49\d"))
    drag(curve(page)[0], 0.1, 0.12)
    expect(page.locator(".curve")).not_to_contain_text("several steps")
    first, last = map(int, re.search(r"from=(\d+)&to=(\d+)", page.url).groups())
    hover(curve(page)[0], (333 - first) / (last - first))
    expect(curve(page)[1]).to_contain_text("step 333: 49")


def test_a_negative_reward_rises(page, long):
    page.goto((long / "p.html").as_uri())
    page.get_by_label("Measure").select_option(label="logged value")
    expect(page.locator(".curve h2")).to_have_text("reward")
    heights = []
    for place, value in (0.002, "-5 to -4.99"), (0.998, "to -1"):
        hover(curve(page)[0], place)
        expect(curve(page)[1]).to_contain_text(value)
        heights.append(page.locator(".curve .u-cursor-pt").first.bounding_box()["y"])
    assert heights[0] > heights[1] + 50
    cells, text = heat(page)
    assert [colour_at(cells, place, 0.25) for place in (0, 0.999)] == ["cold", "hot"]
    # The step that is nearest to 0 is the unusual one here.
    assert colour_at(cells, 2001 / 3000, 0.75) == "hot"
    hover(cells, 2004 / 3000, 0.75)
    expect(text).to_have_text("advantage, steps 2,000 to 2,007: -3 to -0.01")
    page.get_by_label("Colour").select_option(label="by size")
    expect(page.locator(".heat figcaption")).to_contain_text("-5")
    assert colour_at(cells, 0, 0.25) == "cold"


def test_the_references_nan_and_its_sign_show(page, pair):
    page.goto(pair)
    cells, text = heat(page)
    expect(page.locator(".heat figcaption")).to_contain_text("NaN or Inf in the reference")
    expect(page.locator(".curve .keys")).to_contain_text("NaN or Inf in the reference")
    colours = [colour_at(cells, place, 0.01) for place in (0.3, 0.7, 0.9)]
    assert colours == ["calm", "broken-reference", None]
    for place, words in (0.7, "reference NaN or Inf"), (0.9, "reference not measured"):
        hover(cells, place, 0.05)
        expect(text).to_contain_text(words)
    page.get_by_label("Measure").select_option(label="logged value")
    expect(page.locator(".heat figcaption")).to_contain_text("above the reference's")
    assert colour_at(cells, 0.3, 0.5) == "cold"


def test_distances_say_where_they_end_and_follow_the_zoom(page, pair):
    page.goto(pair)
    chart, text = curve(page, ".distances")
    expect(page.locator(".distances")).to_contain_text(
        "end at step 799: the reference has no later"
    )
    for place, words in (0.3, ": 0"), (0.7, ": NaN or Inf"), (0.9, ": not measured"):
        hover(chart, place)
        expect(text).to_contain_text(words)
    expect(page.locator(".distances .key")).to_have_text("NaN or Inf in the reference")
    drag(curve(page)[0], 0.55, 0.65)
    expect(page.locator(".distances")).not_to_contain_text("several steps")
    hover(chart, 0.01)
    expect(text).to_have_text(re.compile(r"step 5[45]\d: 0"))


_INK = """(plot, place) => {
  const [canvas, over] = ["canvas", ".u-over"].map((name) => plot.querySelector(name));
  const x = (over.offsetLeft + place * over.offsetWidth) * devicePixelRatio;
  const context = new OffscreenCanvas(1, canvas.height).getContext("2d");  // reading twice warns
  context.drawImage(canvas, -Math.round(x), 0);
  const { data } = context.getImageData(0, 0, 1, canvas.height);
  return data.some((red, at) => at % 4 === 0 && data[at + 3] > 99 && data[at + 2] > red + 80);
}"""


def test_a_gap_is_empty_another_every_is_no_difference_and_counts_are_whole(page, tmp_path):
    def values(step):
        return gradients(step) | {Key(VALUE, "tokens"): 1e9 + step}

    write_history(tmp_path / "a", range(0, 1000, 10), values)
    write_history(tmp_path / "b", [*range(200), *range(600, 1000)], values)
    page.goto(written(tmp_path / "p.html", "trend", tmp_path / "a", tmp_path / "b").as_uri())
    (cells, text), places = heat(page), (0.1, 0.155, 0.21, 0.59, 0.61, 0.904)
    expect(page.locator(".heat .columns span").nth(2)).to_have_text("500")
    colours = [colour_at(cells, place, 0.5) for place in places]
    assert colours == ["calm", "calm", None, None, "calm", "calm"]
    for card in ".curve", ".distances":  # the suspect is blue
        ink = [page.locator(f"{card} .plot").evaluate(_INK, place) for place in places]
        assert ink == [bool(each) for each in colours]
    page.get_by_role("button", name=LAYERS[2]).click()
    expect(page.locator(".curve h2")).to_have_text(LAYERS[2])
    page.get_by_label("Measure").select_option(label="logged value")
    expect(page.locator(".curve h2")).to_have_text("tokens")
    hover(cells, 0.705)
    expect(text).to_contain_text("1,000,000,700; reference 1,000,000,700, where both measured")
    assert page.locator(".curve .u-over").evaluate("over => over.offsetLeft") > 75


@pytest.mark.parametrize(
    ("key", "fault", "measure"),
    [
        (Key(SETTING, f"{LAYERS[0]}:group", 0, "AdamW.lr"), 2.0, "setting: AdamW.lr"),
        (Key(WEIGHT, LAYERS[2], 0, UPDATE), 0.0, "weight: update"),
        (Key("activation", "mlp.output", 2), math.nan, "activation"),
    ],
)
def test_a_trend_opens_on_its_findings_measure(page, tmp_path, key, fault, measure):
    def values(step, is_faulty=False):
        found = gradients(step) | {Key("activation", "mlp.output", n): 1.0 for n in (1, 2)}
        found[Key(SETTING, f"{LAYERS[0]}:group", 0, "AdamW.lr")] = 1.0
        for name in LAYERS:
            found[Key(WEIGHT, name)] = 1 + 1e-7 * is_faulty
            found[Key(WEIGHT, name, 0, UPDATE)] = 0.01
        return found | ({key: fault} if is_faulty and step >= 10 else {})

    runs = [write_history(tmp_path / "b", 60, lambda step: values(step, True))]
    if key.kind == SETTING:
        runs.insert(0, write_history(tmp_path / "a", 60, values))
    page.goto(written(tmp_path / "p.html", "trend", *runs).as_uri())
    expect(page.get_by_label("Measure").locator("option:checked")).to_have_text(measure)
    expect(page.locator(".curve h2")).to_have_text(key.name + " #2" * (key.micro > 0))


def test_the_faulty_rank_is_in_sight_and_choosing_keeps_the_place(page, wide):
    with served(wide) as address:
        page.goto(address)
        ranks = heat(page, "Rank by step")[0]
        expect(page.locator(".ranks .mark")).to_contain_text("rank 57")
        expect(page.locator(".ranks .mark")).to_be_in_viewport(ratio=1)
        assert [colour_at(ranks, 0.9, row / 64) for row in (56.5, 57.5)] == ["calm", "hot"]
        heat(page)[0].press("ArrowDown")
        expect(page.locator(".curve h2")).to_have_text(LAYERS[1])
        ranks.focus()
        top = scroll_down(page)
        page.keyboard.press("ArrowDown")
        expect(page.locator(".curve .head")).to_contain_text("rank 58")
        expect(ranks).to_be_focused()
        drag(curve(page)[0], 0.3, 0.6)
        expect(heat(page)[0]).not_to_have_attribute("width", "20")
        page.get_by_role("button", name="All steps").focus()
        page.keyboard.press("Enter")
        expect(heat(page)[0]).to_have_attribute("width", "20")
        expect(page.get_by_role("button", name="All steps")).to_be_focused()
        expect(page.locator(".curve h2")).to_have_text(LAYERS[1])
        page.get_by_label("Measure").select_option(label="gradient")  # a much shorter page
        expect(heat(page)[0]).to_have_attribute("height", "6")
        assert page.evaluate("scrollY") == top
        expect(page.locator("[aria-busy=true]")).to_have_count(0)
