"""Pages as files, and from the server."""

import signal
import subprocess
import sys

import pytest

from support.browser import expect

pytestmark = pytest.mark.heavy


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
            expect(page.locator("[aria-busy=true]")).to_have_count(0)  # all requests are answered
            expect(page.locator(".node.cause")).to_have_count(2)  # the scale is wrong in every step
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait() == 1
