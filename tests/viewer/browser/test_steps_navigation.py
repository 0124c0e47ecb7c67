"""Finding one's way among the steps, ranks, calls and modules of a comparison."""

import shutil
from collections import OrderedDict
from urllib.parse import urlencode

import pytest
import torch
from torch import nn

import trainprobe
from support.browser import expect, saved
from support.pages import as_rank, causes_in_table, contents, written
from support.pointing import drag
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.capture.options import parse_patterns
from trainprobe.capture.selection import PatternSet, enclosing_paths, operator_names
from trainprobe.formats.runs import open_run

pytestmark = pytest.mark.heavy
MICRO_BATCHES = 3, 1, 2  # in each step


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return x - x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() / 8


class Model(nn.Module):
    def __init__(self, eps):
        super().__init__()
        layers = [named(norm=Norm(eps if at == 1 else 1e-6)) for at in range(11)]
        self.layers = nn.Sequential(*layers, named(**{"fc[0]": nn.Linear(8, 8), "a-b": nn.Tanh()}))
        self.late = nn.Sigmoid()

    def forward(self, x, is_late):
        return self.late(self.layers(x)) if is_late else self.layers(x)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two ranks, with a wrong eps in one layer of the suspect."""
    folder = tmp_path_factory.mktemp("job")
    for name, eps in ("a", 1e-6), ("b", 0.1):
        for rank in range(2):
            torch.manual_seed(rank)
            model = Model(eps)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            with as_rank(rank, 2), trainprobe.record(model, folder / name):
                for count in MICRO_BATCHES:
                    optimizer.zero_grad()
                    for micro in range(count):
                        model(torch.randn(4, 8), micro == 2).sum().backward()
                    optimizer.step()
    written(folder / "p.html", "compare", folder / "a", folder / "b", "--csv", folder / "t.csv")
    return folder


def visit(page, job, **address):
    page.goto(f"{(job / 'p.html').as_uri()}#{urlencode(address)}")
    expect(page.locator(".workbench")).to_have_attribute("aria-busy", "false")


def test_the_next_step_keeps_the_call_and_it_is_a_cause_as_in_the_table(page, job):
    in_table, details = causes_in_table(job / "t.csv"), page.get_by_label("Details")
    visit(page, job, tab="Calls", only="cause")
    for step, count in enumerate(MICRO_BATCHES):
        assert len(in_table[0, step]) == count
        expect(page.locator(".filters small")).to_contain_text(f"{count} call")
        expect(details).to_contain_text(f"layers.1.norm, forward, call {min(in_table[0, step])}")
        expect(details.locator("h2").get_by_role("img", name="cause")).to_be_visible()
        page.keyboard.press("]")


def test_no_filter_acts_that_is_not_shown(page, job):
    visit(page, job, tab="Calls", q="rsqrt", only="nonsense")
    status, flow = page.locator(".filters small"), page.get_by_label("suspect", exact=True)
    expect(status).to_have_text("33 calls")
    page.get_by_label("Micro-batch").select_option(label="2")
    expect(status).to_have_text("11 calls")
    expect(flow).to_contain_text("micro-batch 2")
    page.get_by_label("Step", exact=True).select_option(index=1)
    expect(page.get_by_label("Micro-batch")).to_have_count(0)
    expect(status).to_have_text("11 calls")
    expect(flow.locator("[aria-current=true]")).to_contain_text("add")
    visit(page, job, step=0, module="0:late")  # only the last micro-batch calls it
    expect(flow.locator(".node", has_text="sigmoid")).to_be_visible()
    expect(flow).to_contain_text("micro-batch 2")


def test_the_steps_counts_add_up_to_the_verdicts(page, job):
    total, coverage = 0, page.locator(".coverage")
    for step in range(len(MICRO_BATCHES)):
        visit(page, job, step=step, tab="Calls")
        graph = Graph(open_run(job / "b").step(0, step), Catalogue())
        total += (own := len(graph.counted_calls))
        others = sum(op.kind != kinds.OPERATOR for op in graph.ops)
        expect(coverage).to_contain_text(f"This step has {own} such")
        expect(coverage.locator("tr").last).to_have_text(f"in all{own}{others}")
        status = f"{own + others} calls, {own} of them operators"
        expect(page.locator(".filters small")).to_have_text(status)
    expect(coverage).to_contain_text(f"of {2 * total:,} calls in 3 steps")
    coverage.locator("summary").click()
    expect(coverage.get_by_text("The verdict counts operators")).to_be_visible()
    expect(coverage.locator("tr").last).to_be_in_viewport()


def test_a_laptop_shows_it_all_and_nothing_moves_with_the_step_rank_or_zoom(page, job):
    visit(page, job, step=0)
    for part in ".details h2", ".side:last-child [aria-current=true]", "footer":
        box = page.locator(part).bounding_box()
        assert box["y"] > 0 and box["y"] + box["height"] < 768
    page.set_viewport_size({"width": 1366, "height": 560})  # now the page itself scrolls too
    page.get_by_role("option").filter(has_text="3Seq").get_by_label("Unfold").click()
    page.locator(".stack summary").first.click()
    state = """() => ({
      scrolls: [scrollY, ...[...document.querySelectorAll(".details, .rows, .canvas")].map(
        (box) => Math.round(box.scrollTop))],
      folds: [...document.querySelectorAll(".stack, .fold")].map((x) => x.open ?? x.ariaExpanded),
      chosen: [...document.querySelectorAll(".details h2, [aria-selected=true]")].map(
        (x) => x.textContent),
      focus: document.activeElement.ariaLabel,
    })"""
    page.get_by_label("Modules").focus()
    page.evaluate("""() => {
      scrollTo(0, 60);
      for (const box of document.querySelectorAll(".details, .rows, .canvas")) box.scrollTop = 24;
    }""")
    before = page.evaluate(state)
    assert all(before["scrolls"]) and before["focus"] == "Modules"
    details = page.get_by_label("Details")

    def after(change):
        old = details.text_content()
        change()
        expect(details).not_to_have_text(old)
        expect(page.locator("[aria-busy=true]")).to_have_count(0)
        return page.evaluate(state)

    assert after(lambda: page.keyboard.press("]")) == before
    choose = "menu => { menu.selectedIndex = 1; menu.dispatchEvent(new Event('change')) }"
    assert after(lambda: page.get_by_label("Rank").evaluate(choose)) == before
    drag(page.locator(".u-over"), 0.1, 0.5)
    expect(zoom_out := page.get_by_role("button", name="Zoom out")).to_be_visible()
    assert page.evaluate(state) == before
    zoom_out.press("Enter")
    expect(zoom_out).to_have_attribute("aria-disabled", "true")
    expect(zoom_out).to_be_focused()


def test_j_and_k_follow_the_open_module_and_a_search_only_while_it_shows(page, job):
    visit(page, job, module="0:layers.11", q="rsqrt")
    title, opened = page.locator(".details h2"), page.locator(".flow nav button").last
    walk = ("j", "Sequential input"), ("j", "Linear output"), ("j", "Tanh output")
    for key, call in *walk, ("k", "Linear output"):
        page.keyboard.press(key)
        expect(title).to_have_text(call)
        expect(opened).to_have_text("11")
    for key, module in ("d", "fc[0]"), ("u", "11"):
        page.keyboard.press(key)
        expect(opened).to_have_text(module)
    visit(page, job, module="0:layers.5", q="rsqrt", tab="Calls")
    for module in "layers.5.norm", "layers.6.norm":
        page.keyboard.press("j")
        expect(page.get_by_label("Details")).to_contain_text(f"aten.rsqrt{module}, forward")


PATTERNS = (
    "layers.1 layers.1* *.norm layers.?.norm layers.[12] layers.[!1-8].norm layers.[9-11] add "
    "add_ aten.add_.Tensor aten.add* layers.3,tanh,nothing layers.11.fc[0] *.fc[[]0].bias "
    "*[]]* *a[x-]b *.1*1*.* *"
).split()


def test_a_search_finds_what_the_options_patterns_select(page, job):
    graph = Graph(open_run(job / "b").step(0, 1), Catalogue())

    def names(call):
        op, is_inside = graph.ops[call], graph.calls[call].module >= 0
        found = enclosing_paths(graph.step.module_path(call)) * is_inside
        if op.kind == kinds.OPERATOR:
            found += operator_names(op.signature.name, op.signature.overload)
        return found + [graph.qualified_name(call)] * (op.kind in kinds.LISTINGS)

    visit(page, job, step=1, tab="Calls")
    status, search = page.locator(".filters small"), page.get_by_role("searchbox")
    for text in PATTERNS:
        patterns = PatternSet("tensors", parse_patterns("tensors", text))
        count = sum(patterns.matches(names(call)) for call in range(len(graph.calls)))
        search.fill(text)
        assert count and status.text_content().split(" call")[0] == str(count), text
    for text, count in ("TEN.RSQ", 11), ("self.eps rsqrt layers.1", 1), ("layers.[z-a]", 0):
        search.fill(text)
        assert int(status.text_content().split()[0]) == count, text


def test_a_search_looks_through_wrappers(page, tmp_path):
    model = named(module=named(layer=named(_checkpoint_wrapped_module=named(up=nn.Linear(2, 2)))))
    with trainprobe.record(model, tmp_path / "run"):
        model(torch.ones(1, 2))
    page.goto(written(tmp_path / "p.html", "show", tmp_path / "run").as_uri() + "#tab=Calls")
    status, search = page.locator(".filters small"), page.get_by_role("searchbox")
    for text, count in ("layer.up.weight", 2), ("lay?r.up addmm", 1), ("module.*.up.bias", 2):
        search.fill(text)
        assert int(status.text_content().split()[0]) == count, text


def long_names(folder, name, activation, branches):
    layers = [named(**{name: activation()}) for _ in range(3)]
    heads = named(**{each: nn.Tanh() for each in branches})
    decoder = named(transformer_decoder_layers=nn.Sequential(*layers))
    model = named(vision_language_model=named(pretrained_language_model=decoder), heads=heads)
    with trainprobe.record(model, folder):
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
    return folder


def test_long_names_are_told_apart_paired_by_stars_and_corrected(page, tmp_path):
    pair = (
        long_names(tmp_path / "a", "self_attention_activation", nn.Hardtanh, ["policy", "value"]),
        long_names(tmp_path / "b", "core_attention_activation", nn.Softsign, ["critic", "actor"]),
    )
    page.goto(written(tmp_path / "p.html", "compare", *pair).as_uri())
    page.get_by_role("button", name="Pairing (6 unpaired)").click()
    lists = {side: page.get_by_label(f"Modules of the {side}") for side in ("suspect", "reference")}
    # The part that tells them apart lies within what is drawn of each name.
    assert lists["suspect"].locator(".name bdi").evaluate_all(
        """names => names.map((name) => {
          const [part, at] = [new Range(), name.textContent.search(/[0-9]/)];
          part.setStart(name.firstChild, at);
          part.setEnd(name.firstChild, name.textContent.length);
          const [own, box] = [part, name.parentNode].map((x) => x.getBoundingClientRect());
          return own.left >= box.left && own.right <= box.right + 1 && name.textContent[at];
        })"""
    ) == ["0", "1", "2"]

    def pair_up(suspect, reference, count):
        for side, query in ("suspect", suspect), ("reference", reference):
            page.get_by_label(f"Search the {side}").fill(query)
            lists[side].get_by_role("option").click()
        expect(page.locator(".pairing output")).to_contain_text(f"This pairs {count} module")
        page.get_by_role("button", name="Pair", exact=True).click()

    page.get_by_role("checkbox").uncheck()
    pair_up("*.0.*", "*.0.*", 1)  # the next entry makes this one needless
    page.get_by_role("checkbox").check()
    pair_up("*layers.1", "*layers.1", 3)
    page.get_by_label("Show").select_option(label="all")
    page.get_by_label("Search the suspect").fill("actor")
    expect(lists["suspect"]).to_contain_text("= heads.value")
    pair_up("actor", "policy", 1)
    page.get_by_label("Search the suspect").fill("critic")
    expect(lists["suspect"]).to_contain_text("unpaired")
    page.get_by_label("Name in the suspect").fill("heads.*")
    page.get_by_label("Name in the reference").fill("heads.value")
    expect(page.locator(".pairing output")).to_contain_text("the same number of *")
    expect(page.get_by_role("button", name="Pair", exact=True)).to_be_disabled()
    expect(page.get_by_label("Mapping").get_by_role("listitem")).to_have_count(2)

    mapping = shutil.copy(saved(page, "Save mapping.yaml"), tmp_path / "mapping.yaml")
    again = written(tmp_path / "q.html", "compare", *pair, "--mapping", mapping)
    step = contents(again)[1]["step/0/0"]
    ours, theirs = ([each["name"] for each in side["modules"]] for side in step["sides"])
    pairs = [(ours[own], theirs[other]) for own, other in step["modulePairs"]]
    assert pairs.count(("core_attention_activation", "self_attention_activation")) == 3
    assert {("actor", "policy"), ("critic", "value")} < set(pairs)
