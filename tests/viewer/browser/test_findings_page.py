"""Several findings on one page, a NaN among many ranks, and the map of tokens."""

import re

import pytest
import torch
from torch import nn

import trainprobe
from support.browser import expect
from support.decoder import Decoder, decoded, packed, recorded, texts, whole
from support.pages import as_rank, written
from support.pointing import hover

pytestmark = pytest.mark.heavy


class Shifted(nn.Module):
    def __init__(self, function, shift):
        super().__init__()
        self.function, self.shift = function, shift

    def forward(self, x):
        return self.function(x.abs() + self.shift)


@pytest.fixture(scope="module")
def many_ranks(tmp_path_factory):
    """A NaN arises in `root` on ranks 37 and 50, and in `log` on rank 61."""
    run = tmp_path_factory.mktemp("ranks") / "run"
    for rank in range(64):
        model = nn.Sequential()
        model.root = Shifted(torch.sqrt, -9 if rank in (37, 50) else 1)
        model.log = Shifted(torch.log, -9 if rank == 61 else 1)
        model.flat, model.head = nn.Flatten(), nn.Linear(6, 1)
        with as_rank(rank, 64), trainprobe.record(model, run):
            model(torch.ones(2, 3, 2).mT).sum().backward()
    return written(run.parent / "p.html", "nan", run)


def test_each_origin_among_many_ranks_is_in_sight_with_its_own_rank(page, many_ranks):
    report = str(trainprobe.find_nonfinite(many_ranks.parent / "run"))
    assert "the same on rank 50" in report and "Also, in step 0, rank 61, forward: log" in report
    page.goto(many_ranks.as_uri())
    verdict, details = page.get_by_label("Verdict"), page.get_by_label("Details")
    rank = page.get_by_label("Rank", exact=True)
    expect(verdict.get_by_role("heading")).to_contain_text("rank 37")
    first = ["37 (finding)", "50 (finding)", "61 (finding)", "0"]
    assert rank.locator("option").all_text_contents()[:4] == first
    path = page.get_by_label("Path of the NaN or Inf")
    for name in "ranks 37, 50", "rank 61":
        expect(path.get_by_role("button", name=name)).to_be_in_viewport(ratio=0.9)
    path.get_by_role("button", name="rank 61").click()
    expect(verdict.get_by_role("heading")).to_contain_text("rank 61")
    expect(rank.locator(":checked")).to_have_text("61 (finding)")
    expect(details).to_contain_text("aten.loglog, forward")
    expect(path.get_by_role("listitem").first).to_contain_text("originates in aten.log")
    page.get_by_label("Findings").get_by_role("button", name="rank 37").click()
    expect(details).to_contain_text("aten.sqrtroot, forward")
    rank.select_option(label="50 (finding)")  # which the verdict only mentions
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    expect(rank.locator(":checked")).to_have_text("50 (finding)")
    expect(details).to_contain_text("cause, with NaN or Inf")


def test_each_stop_of_a_path_is_a_node_of_the_graph_and_so_is_a_chosen_view(page, many_ranks):
    page.goto(many_ranks.as_uri())
    stops = page.get_by_label("Path of the NaN or Inf").locator("li button")
    expect(stops.locator(".name")).to_have_text(["root", "log", "head", "(root)"])
    chosen = page.locator(".node[aria-current=true]")
    for stop, name in zip(stops.all(), ["sqrt", "abs", "addmm", "sum"], strict=True):
        stop.click()
        expect(chosen).to_contain_text(name)
    page.keyboard.press("/")
    page.keyboard.type("clone\n")
    expect(chosen).to_contain_text("clone")


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    run = tmp_path_factory.mktemp("faulty") / "run"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    with trainprobe.record(model, run):
        for _ in range(3):
            scores = model(torch.randn(16, 8)).softmax(-1)
            nn.functional.cross_entropy(scores, torch.randint(4, (16,))).backward()
            optimizer.step()
    return run


@pytest.mark.parametrize("command", ["diagnose", "view"])
def test_each_finding_of_diagnose_has_its_evidence_and_its_call(page, faulty, tmp_path, command):
    found = trainprobe.diagnose(faulty)
    page.goto(written(tmp_path / "p.html", command, faulty).as_uri())
    verdict, findings = page.get_by_label("Verdict"), page.get_by_label("Findings")
    expect(findings.locator(".name")).to_have_text(["gradients-not-cleared", "softmax-twice"])
    for each in *found.further, found.culprit:
        findings.get_by_role("button", name=each.kind).click()
        for text in f"step {each.step}, rank 0, {each.phase}", each.reason, each.advice:
            expect(verdict).to_contain_text(text)
        expect(verdict.locator(".marked")).to_have_text(f"{each.line}{each.source}")
        expect(page.get_by_label("Details")).to_contain_text(f"{each.phase}, call {each.call}")
        expect(page.get_by_label("Step", exact=True)).to_have_value(str(each.step))
    expect(verdict.locator(".gap").last).to_contain_text("no model was probed")
    page.keyboard.press("]")
    expect(page.locator(".chart")).to_contain_text("cause: see step 1")


@pytest.fixture(scope="module")
def by_token(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    reference = recorded(folder / "whole", whole)
    suspect = recorded(folder / "decoded", decoded, Decoder("stale cache"))
    written(folder / "decoded.html", "compare", reference, suspect)
    suspect = recorded(folder / "window", whole, Decoder("window"))
    written(folder / "window.html", "compare", reference, suspect)
    model = Decoder("stale cache")
    with trainprobe.record(model, folder / "rl", per_token=True):
        with torch.no_grad():
            decoded(model, texts())
        whole(model, texts()).sum().backward()
    written(folder / "rollout.html", "compare", folder / "rl")
    return folder


_PIXELS = """(canvas) => {
  const { data, width, height } = canvas.getContext("2d").getImageData(
    0, 0, canvas.width, canvas.height);
  const sign = ([red, green, , opacity]) => (!opacity ? " " : red > green ? "x" : ".");
  return Array.from({ length: height }, (_, row) => Array.from(
    { length: width }, (_, at) => sign(data.subarray(4 * (row * width + at)))).join(""));
}"""


@pytest.mark.parametrize(
    ("name", "first", "lone"),
    [
        ("decoded", "....xxxx", "4 tokens only in the reference"),
        ("rollout", "....xxxx", "4 tokens only in the training"),
        ("window", "......xxx", None),
    ],
)
def test_the_map_shows_which_tokens_differ_from_which_layer_on(page, by_token, name, first, lone):
    """`first` is the first sequence. Its last token is never fed to a model that decodes."""
    page.goto((by_token / f"{name}.html").as_uri())
    if name == "window":  # with equal batches, the calls say more
        page.get_by_role("button", name="Tokens").click()
    cells, layers = page.get_by_label("Map of errors"), page.get_by_label("Layers")
    expect(layers).to_contain_text("blocks.1")
    names = layers.get_by_role("listitem").all_text_contents()
    row = names.index("blocks.1")
    page.wait_for_function("document.querySelector('.map canvas').width !== 300")
    drawn = dict(zip(names, cells.evaluate(_PIXELS), strict=True))
    assert set(drawn["blocks.0"]) == {"."}
    pixels = drawn["blocks.1"]
    assert pixels.startswith(first) and len(pixels) == sum(map(len, texts())) - 4 * bool(lone)
    beside = [each.get_attribute("aria-label") for each in page.locator(".beside i").all()]
    assert beside[-1].startswith("15 padding tokens") and beside[:-2] == [lone] * bool(lone)

    if name != "window":
        expect(layers.get_by_role("img").last).to_have_accessible_name("victim")
    hover(cells, 6.5 / len(pixels), (row + 0.5) / len(names))
    output = page.locator(".tokens output")
    expect(output).to_contain_text("blocks.1, sequence 0, position 6: error")
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_label("Details")).to_contain_text("Block outputblocks.1, forward")
    page.mouse.move(0, 0)
    cells.press("ArrowLeft")
    expect(output).to_contain_text("blocks.1, sequence 0, position 5: error")


def test_the_map_opens_on_the_verdicts_worst_of_nearly_equal_tokens(page, tmp_path):
    model = Decoder()
    model.blocks[0].mlp[2].register_forward_hook(lambda module, args, out: out * 3)
    runs = recorded(tmp_path / "a", whole), recorded(tmp_path / "b", packed, model)
    page.goto(written(tmp_path / "p.html", "compare", *runs).as_uri())
    worst = re.search(r"the worst is (sequence \d+, position \d+)", str(trainprobe.compare(*runs)))
    expect(page.locator(".tokens output")).to_contain_text(f"{worst[1]}:")
