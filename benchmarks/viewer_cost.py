"""How fast the viewer answers, in Chromium.

    python benchmarks/viewer_cost.py file     # one step of 100,000 calls, through --html
    python benchmarks/viewer_cost.py server   # a million calls over 64 ranks, through `view`

The runs are those of many_ranks.py: bf16 against fp32, with a fault in the last layer. Times are
from the action until the browser has drawn its result.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from many_ranks import generate
from playwright.sync_api import Page, sync_playwright

from trainprobe.store.reader import open_run

VIEW = sys.executable, "-m", "trainprobe", "view"
CLICK = """async (element) => {
  const start = performance.now();
  element.click();
  await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
  return performance.now() - start;
}"""


def seconds_until(page: Page, selector: str, start: float) -> str:
    page.wait_for_selector(selector, timeout=120_000)
    return f"{time.perf_counter() - start:.2f} s"


def browse(page: Page, address: str) -> None:
    start = time.perf_counter()
    page.goto(address, wait_until="commit")
    print("the verdict shows after", seconds_until(page, ".verdict", start))
    print("the graph after", seconds_until(page, ".node", start))
    times = []
    for turn in range(10):  # the model with all its layers, and then one of them
        times.append(page.locator(".flow nav button").nth(1).evaluate(CLICK))
        times.append(page.locator(".node.module").nth(turn).evaluate(CLICK))
    print(f"opening a module: {statistics.median(times):.0f} ms, at most {max(times):.0f} ms")


def through_a_file(page: Page, runs: list[Path]) -> None:
    start, path = time.perf_counter(), runs[0].with_name("page.html")
    subprocess.run([*VIEW, *runs, "--html", path], stdout=subprocess.DEVNULL)
    print(f"written in {time.perf_counter() - start:.0f} s: {path.stat().st_size / 1e6:.1f} MB")
    browse(page, path.as_uri())


def through_the_server(page: Page, runs: list[Path]) -> None:
    start = time.perf_counter()
    with subprocess.Popen([*VIEW, *runs], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("Open "))
            print(f"serving after {time.perf_counter() - start:.0f} s")
            browse(page, address)
            for rank in "5", "20", "63":
                start = time.perf_counter()
                page.get_by_label("Rank").select_option(label=[rank, f"{rank} (finding)"])
                # The last rank's graph stays until the next has come.
                shown = ".workbench[aria-busy=false] .node"
                print(f"rank {rank} after", seconds_until(page, shown, start))
        finally:
            server.terminate()


if __name__ == "__main__":
    ways = {"file": (1, 100_000, through_a_file), "server": (64, 15_700, through_the_server)}
    ranks, calls, measure = ways.get("".join(sys.argv[1:])) or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        *runs, _ = generate(Path(scratch), ranks, calls)
        print(f"{ranks * len(open_run(runs[1]).step(0, 0).calls):,} calls", flush=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        measure(browser.new_page(viewport={"width": 1366, "height": 768}), runs)
