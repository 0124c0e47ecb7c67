"""A verdict as a cell's result, in Jupyter Notebook with a real kernel."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from support.browser import expect
from support.pages import TAG

pytest.importorskip("notebook", reason="needs Jupyter: pip install notebook")
pytestmark = pytest.mark.heavy
CELLS = 'import trainprobe\ntrainprobe.compare("a", "b")', 'trainprobe.compare("a", "a")'


@pytest.fixture(scope="module")
def address(runs, tmp_path_factory):
    import nbformat

    home = tmp_path_factory.mktemp("jupyter")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in CELLS])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, runs / "verdicts.ipynb")
    command = [sys.executable, "-m", "jupyter", "execute", "--inplace", "verdicts.ipynb"]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    options = {"cwd": runs, "env": os.environ | dict.fromkeys(folders, str(home))}
    subprocess.run(command, check=True, **options)
    command = [sys.executable, "-m", "notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    with subprocess.Popen([*command, "--port=0"], stderr=subprocess.DEVNULL, **options) as server:
        try:
            while not list(home.glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.1)
            about = json.loads(next(home.glob("jpserver-*.json")).read_text())
            yield f"{about['url']}notebooks/verdicts.ipynb?token={about['token']}"
        finally:
            server.send_signal(signal.SIGTERM)


def test_a_verdict_has_its_status_in_colour_and_its_text_stays_text(browser, address):
    page = browser.new_page()
    page.goto(address)
    diverged, identical = (page.locator(".jp-RenderedHTML").nth(n) for n in range(2))
    for output, status, colour in (
        (diverged, "DIVERGED", "rgb(201, 42, 42)"),
        (identical, "IDENTICAL", "rgb(26, 127, 75)"),
    ):
        expect(output.get_by_text(status, exact=True)).to_have_css("background-color", colour)
    expect(diverged).to_contain_text(TAG)
    expect(diverged).to_contain_text('# </script><b id="from-source">')
    expect(diverged.locator("img, mjx-container")).to_have_count(0)
    page.close()
