"""Every view, in a real browser. Any error on a page, or request from it, fails the test."""

import gzip
import json
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import trainprobe
from support.captures import SAMPLES, gpu_job, span
from support.long_runs import monitored, network, train
from support.pages import TAG, Block, record, written

pytestmark = pytest.mark.heavy
api = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
expect = api.expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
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


def test_a_page_of_show_opens_on_its_call(page, runs):
    asked = "--step", "1", "--tensor", "last.linear.bias"
    page.goto(written(runs / "shown.html", "show", runs / "a", *asked).as_uri())
    expect(page.get_by_label("Details")).to_contain_text("last.linear, forward")
    expect(page.get_by_label("Details").get_by_role("heading").first).to_contain_text("bias")


def saved(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return download.value.path()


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
    expect(page.locator(".flow nav")).to_contain_text("micro-batch 1")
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


def test_pairing_by_hand_gives_a_mapping_that_compare_reads(page, tmp_path):
    pair = record(tmp_path / "a", extra="soft"), record(tmp_path / "b", extra="gate")
    page.goto(written(tmp_path / "p.html", "compare", *pair).as_uri())
    page.get_by_role("button", name="Unpaired").click()
    for side in "suspect", "reference":
        page.get_by_label(f"Only in the {side}").get_by_role("option").click()
    page.get_by_role("button", name="Pair", exact=True).click()
    mapping = shutil.copy(saved(page, "Save mapping.yaml"), tmp_path / "mapping.yaml")
    assert mapping.read_text() == '"gate": "soft"\n'
    page.goto(written(tmp_path / "q.html", "compare", *pair, "--mapping", mapping).as_uri())
    expect(page.get_by_role("button", name="Calls")).to_be_visible()
    expect(page.get_by_role("button", name="Unpaired")).to_have_count(0)


def test_a_nans_path_leads_to_each_call(page, tmp_path):
    page.goto(written(tmp_path / "p.html", "nan", record(tmp_path / "run", torch.nan)).as_uri())
    path = page.get_by_label("Path of the NaN or Inf")
    expect(path).to_contain_text("originates in aten.mul")
    expect(path.get_by_role("listitem").last).to_have_text("the loss")
    path.get_by_role("button", name="last").click()
    expect(page.locator(".details h2")).to_have_text("aten.add")
    expect(page.get_by_label("Details")).to_contain_text("NaN128")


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
    expect(page.locator(".curve .u-legend")).to_contain_text("reference")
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


def test_a_profile_against_another_and_its_trace(page, tmp_path):
    slow = gpu_job(tmp_path / "b", compute=lambda rank, step: 900 if rank == 2 else 600)
    page.goto(written(tmp_path / "p.html", "view", gpu_job(tmp_path / "a"), slow).as_uri())
    expect(page.locator(".bars .slow")).to_contain_text("rank 2")
    expect(page.locator(".bars .slow .computing_us")).to_have_text("900 µs")
    expect(page.get_by_label("What to change")).to_contain_text("slow rank")
    changes = page.get_by_label("What takes longer")
    for name in "computing", "aten::mm":
        expect(changes).to_contain_text(f"{name}600 µs675 µs+75 µs")
    changes.get_by_role("button", name="kernels").click()
    expect(changes).to_contain_text("gemm600 µs675 µs+75 µs")
    events = json.loads(gzip.decompress(saved(page, "Save the trace").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "gemm" for event in events) == 16


def test_a_profiles_modules_roofline_and_memory(page, tmp_path):
    shapes = {"Input Dims": [[1000, 1000]] * 2, "Input type": ["c10::BFloat16"] * 2}
    block = {"Device Type": 1, "Device Id": 0, "Addr": 8, "Bytes": 4096, "Total Allocated": 5120}
    events = [
        span("user_annotation", "ProfilerStep#0", 0, 1000),
        span("python_function", "nn.Module: Net_0", 1, 20),
        span("python_function", "nn.Module: Linear_0", 2, 8),
        span("cpu_op", "aten::mm", 3, 5, **shapes),
        span("cpu_instant_event", "[memory]", 4, 0, **block) | {"ph": "i"},
        span("cuda_runtime", "cudaLaunchKernel", 5, 1, correlation=1),
        span("kernel", "gemm", 6, 800, 7, correlation=1),
        span("cpu_op", f"own::{TAG}", 12, 5),
        span("cuda_runtime", "cudaLaunchKernel", 13, 1, correlation=2),
        span("kernel", "other", 806, 194, 7, correlation=2),
    ]
    (trace := tmp_path / "a.json").write_text(json.dumps({"traceEvents": events}))
    peak = "--peak-tflops", 3, "--peak-bandwidth", 100
    page.goto(written(tmp_path / "p.html", "profile", trace, *peak).as_uri())
    expect(page.get_by_label("What to change")).to_contain_text("Nothing was found")
    expect(page.get_by_label("Where a step's time goes")).to_contain_text("computing994 µs99.4%")
    costs = page.get_by_label("What computes in a step")
    rows = costs.locator("tbody tr")
    expect(rows).to_contain_text(["Net994 µs99.4%194 µs", "Linear800 µs80.0%800 µs"])
    costs.get_by_role("button", name="Net").press("Enter")
    expect(rows).to_have_count(1)
    costs.get_by_role("button", name="operators").click()
    roofline = page.get_by_label("Roofline")
    roofline.locator("circle").click()
    page.reload()
    expect(rows.last).to_contain_text(TAG)
    expect(roofline.locator("[aria-current=true]")).to_contain_text("800 µs2.57.583% compute")
    point, roof = (roofline.locator(part).bounding_box() for part in (".chosen", ".roof.dtype"))
    assert roof["x"] < point["x"] and 0 < point["y"] + point["height"] / 2 - roof["y"] < 40
    memory = page.get_by_label("Memory", exact=True)
    expect(memory).to_contain_text("Net/Linear1 block4 KiB1 KiB of the peak is from before")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the captures in ../shared")
def test_links_and_memory_of_a_real_capture(page, tmp_path):
    page.goto(
        written(tmp_path / "p.html", "profile", SAMPLES / "ascend/torch-qwen3-4rank").as_uri()
    )
    expect(page.locator(".matrix tr").nth(1)).to_contain_text("18.9")
    expect(page.get_by_label("Memory over time").locator("canvas")).to_be_visible()


def test_a_table_is_filtered(page, tmp_path):
    for name, value in ("a", 1.0), ("b", 2.0):
        torch.save({TAG: torch.randn(4) * value, "same": torch.ones(2)}, tmp_path / f"{name}.pt")
    pair = tmp_path / "a.pt", tmp_path / "b.pt"
    page.goto(written(tmp_path / "p.html", "diff-weights", *pair).as_uri())
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Filter rows").fill("onerror")
    expect(page.locator("tbody tr")).to_contain_text(TAG)


def test_a_file_that_was_cut_short_says_so(page, runs, tmp_path):
    (tmp_path / "p.html").write_bytes((runs / "page.html").read_bytes()[:-5000])
    page.goto((tmp_path / "p.html").as_uri())
    expect(page.get_by_role("alert")).to_contain_text("cut short")


def test_view_serves_the_same_page_until_it_is_interrupted(page, runs):
    command = [sys.executable, "-m", "trainprobe", "view", runs / "a", runs / "b"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    ) as server:
        try:
            page.goto(next(line.split()[1] for line in server.stdout if line.startswith("Open ")))
            expect(page.get_by_label("Histogram")).to_be_visible()
            with page.expect_response(lambda answer: "/data/step/0/1?" in answer.url and answer.ok):
                page.get_by_label("Step", exact=True).select_option(label="1")
            expect(page.locator(".node.cause")).to_have_count(2)  # the scale is wrong in every step
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait() == 1
