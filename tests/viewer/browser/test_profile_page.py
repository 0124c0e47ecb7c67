"""The page of profiles."""

import gzip
import json

import pytest

from support.browser import expect, saved
from support.captures import SAMPLES, gpu_job, span
from support.pages import TAG, written

pytestmark = pytest.mark.heavy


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
