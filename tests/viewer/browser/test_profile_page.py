"""The page of profiles."""

import gzip
import json
import re

import pytest

from support.browser import expect, saved
from support.captures import SAMPLES, all_to_all_trace, command, gpu_job, span
from support.pages import TAG, written
from support.pointing import drag, scroll_down

pytestmark = pytest.mark.heavy


def test_a_profile_against_another_and_its_trace(page, tmp_path):
    slow = gpu_job(tmp_path / "b", compute=lambda rank, step: 900 if rank == 2 else 600)
    page.goto(written(tmp_path / "p.html", "view", gpu_job(tmp_path / "a"), slow).as_uri())
    expect(page.locator(".bars .slow")).to_contain_text("rank 2")
    expect(page.locator(".bars .slow .computing_us")).to_have_text("900 us")
    expect(page.get_by_label("What to change")).to_contain_text("slow rank")
    changes = page.get_by_label("What takes longer")
    for name in "computing", "aten::mm":
        expect(changes).to_contain_text(f"{name}600 us675 us+75 us")
    changes.get_by_role("button", name="kernels").click()
    expect(changes).to_contain_text("gemm600 us675 us+75 us")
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
    expect(page.get_by_label("Where a step's time goes")).to_contain_text("computing994 us99.4%")
    costs = page.get_by_label("What computes in a step")
    rows = costs.locator("tbody tr")
    expect(rows).to_contain_text(["Net994 us99.4%194 us", "Linear800 us80.0%800 us"])
    costs.get_by_role("button", name="Net").press("Enter")
    expect(rows).to_have_count(1)
    costs.get_by_role("button", name="operators").click()
    roofline = page.get_by_label("Roofline")
    roofline.locator("circle").click()
    page.reload()
    expect(rows.last).to_contain_text(TAG)
    expect(roofline.locator("[aria-current=true]")).to_contain_text("800 us2.57.583% compute")
    point, roof = (roofline.locator(part).bounding_box() for part in (".chosen", ".roof.dtype"))
    assert roof["x"] < point["x"] and 0 < point["y"] + point["height"] / 2 - roof["y"] < 40
    memory = page.get_by_label("Memory", exact=True)
    expect(memory).to_contain_text("Net/Linear1 block4.0 KiB")
    expect(memory).to_contain_text("are 4.0 KiB of the peak. 1.0 KiB of the peak is from before")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the captures in ../shared")
def test_links_and_memory_of_a_real_capture(page, tmp_path):
    page.goto(
        written(tmp_path / "p.html", "profile", SAMPLES / "ascend/torch-qwen3-4rank").as_uri()
    )
    expect(page.locator(".matrix tr").nth(1)).to_contain_text("18.9")
    expect(page.get_by_label("Memory over time").locator("canvas")).to_be_visible()


def test_an_all_to_all_is_no_pipeline(page, tmp_path):
    page.goto(written(tmp_path / "p.html", "view", all_to_all_trace(tmp_path / "t.json")).as_uri())
    expect(page.get_by_label("What to change")).to_contain_text("communication")
    expect(page.locator("main")).not_to_contain_text(re.compile("pipeline", re.IGNORECASE))


def test_the_page_has_the_terminals_figures(page, tmp_path):
    job = gpu_job(tmp_path / "job", 2, compute=lambda r, step: 9000 + 4 * r, loading=lambda r: 700)
    printed = [re.split(r"\s{2,}", line) for line in command(job)[1].splitlines()]
    page.goto(written(tmp_path / "p.html", "profile", job).as_uri())
    start = next(n for n, cells in enumerate(printed) if cells[0] == "rank")
    for rank, bar in enumerate(page.locator(".bars > div").nth(n) for n in range(2)):
        own = dict(zip(printed[start], printed[start + 1 + rank], strict=True))
        assert own["idle"] == "710 us"  # all of it lies between the steps
        expect(bar.locator(".idle_us")).to_have_attribute("title", f"idle: {own['idle']}")
        expect(bar.locator(".computing_us")).to_have_text(own["computing"])
        expect(bar.locator(".number")).to_have_text(own["a step takes"])
    account = page.get_by_label("Where a step's time goes")
    start = printed.index(["the time goes to", "in a step", "share"]) + 1
    parts = printed[start : start + account.locator("tr").count()]
    expect(account.locator("tr")).to_contain_text([name + time for name, time, _ in parts])
    expect(account).to_contain_text("The idle time, 710 us, is listed by its causes.")


def test_no_share_is_rounded_to_none_or_all(page, tmp_path):
    events = [span("kernel", "gemm", 0, 100_000, 7), span("kernel", "fill", 100_000, 0.25, 7)]
    (trace := tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    page.goto(written(tmp_path / "p.html", "profile", trace).as_uri())
    rows = page.get_by_label("Top kernels").locator("tbody tr")
    expect(rows).to_have_text(["gemm1100.0 ms>99.9%", "fill10.25 us<0.1%"])
    assert re.search(r"gemm +1 +100.0 ms +>99%\nfill +1 +0.25 us +<1%", command(trace)[1])


def test_the_slow_one_of_64_ranks_is_in_sight(page, tmp_path):
    job = gpu_job(tmp_path / "job", 64, compute=lambda rank, step: 900 if rank == 50 else 600)
    page.goto(written(tmp_path / "p.html", "profile", job).as_uri())
    expect(page.locator(".bars .slow")).to_contain_text("rank 50")
    expect(page.locator(".bars .slow")).to_be_in_viewport(ratio=1)
    scroll_down(page)
    expect(page.get_by_label("Collectives").get_by_text("50 (slow)")).to_be_in_viewport()


def test_choosing_keeps_the_place_the_focus_the_folds_and_the_zoom(page, tmp_path):
    for path in gpu_job(tmp_path / "job", 2).iterdir():
        trace = json.loads(path.read_text())
        for step, start in enumerate([e["ts"] for e in trace["traceEvents"][::7]]):
            block = {"Device Type": 1, "Device Id": 0, "Addr": step, "Bytes": 4096}
            trace["traceEvents"] += [
                span("python_function", "nn.Module: Net_0", start + 0.25, 4.5),
                span("python_function", "nn.Module: Linear_0", start + 0.5, 4),
                span("cpu_instant_event", "[memory]", start + 2, 0, **block) | {"ph": "i"},
            ]
        path.write_text(json.dumps(trace))
    page.goto(written(tmp_path / "p.html", "profile", tmp_path / "job").as_uri())
    costs, memory = (
        page.get_by_label(n, exact=True) for n in ("What computes in a step", "Memory")
    )
    costs.get_by_role("button", name="Net").click()
    for tab in "operators", "layers":
        costs.get_by_role("button", name=tab).click()
    expect(memory.locator("canvas")).to_be_visible()
    page.get_by_label("Step", exact=True).select_option(label="2")
    top = scroll_down(page)
    drag(memory.locator(".u-over"), 0.2, 0.6)
    zoom_out, rank = memory.get_by_role("button", name="Zoom out"), memory.get_by_label("Rank")
    expect(zoom_out).to_be_enabled()
    rank.focus()
    rank.select_option(label="1")
    expect(memory.locator("[aria-busy=false] canvas")).to_be_visible()
    assert page.evaluate("scrollY") == top
    expect(rank).to_be_focused()
    expect(zoom_out).to_be_enabled()
    expect(costs.get_by_role("button", name="Net")).to_have_attribute("aria-expanded", "false")
    expect(page.get_by_label("Step", exact=True).locator("option:checked")).to_have_text("2")
