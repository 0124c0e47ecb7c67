"""What a reader does with a chart. Places are shares of its width and height."""

import threading
from contextlib import contextmanager

import pytest

from trainprobe.cli import view
from trainprobe.cli.main import main
from trainprobe.viewer.server import Server

_COLOUR = """(canvas, [x, y]) => {
  const cell = [Math.floor(x * canvas.width), Math.floor(y * canvas.height), 1, 1];
  const context = document.createElement("canvas").getContext("2d");  // reading twice warns
  context.drawImage(canvas, ...cell, 0, 0, 1, 1);
  const pixel = context.getImageData(0, 0, 1, 1).data;
  const apart = (name) => {
    context.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${name}`);
    const channel = (at) => parseInt(context.fillStyle.substr(1 + 2 * at, 2), 16);
    return Math.hypot(...[0, 1, 2].map((at) => channel(at) - pixel[at]));
  };
  const names = ["cold", "calm", "warm", "hot", "broken", "broken-reference"];
  return pixel[3] ? names.sort((a, b) => apart(a) - apart(b))[0] : null;
}"""


def colour_at(heat_map, x, y):
    """The nearest of the theme's, or None for an empty cell."""
    return heat_map.evaluate(_COLOUR, [x, y])


def _point(chart, x, y):
    box = chart.bounding_box()
    return round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"])


def hover(chart, x, y=0.5):
    chart.scroll_into_view_if_needed()
    chart.page.mouse.move(*_point(chart, x, y))


def drag(chart, start, end):
    """Without scrolling."""
    mouse = chart.page.mouse
    mouse.move(*_point(chart, start, 0.9))
    mouse.down()
    mouse.move(*_point(chart, end, 0.9), steps=3)
    mouse.up()


def scroll_down(page):
    """To the page's end. Returns how far that is, once the page has heard of it."""
    top = page.evaluate(
        """() => new Promise((done) => {
          scrollTo(0, 1e6);
          requestAnimationFrame(() => requestAnimationFrame(() => done(scrollY)));
        })"""
    )
    assert top > 0
    return top


@contextmanager
def served(*paths):
    """The address of what `view` serves."""
    subjects = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(view, "_serve", lambda subject, port: subjects.append(subject))
        main(["view", *map(str, paths)])
    with Server(*subjects, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.address
        finally:
            server.shutdown()
