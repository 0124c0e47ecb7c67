"""The README and the pages under docs/, taken apart."""

import re
from dataclasses import dataclass

from support.paths import ROOT

_PATHS = *ROOT.glob("README*.md"), ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")
PAGES = {path.name: path for path in sorted(_PATHS)}
ORIGINAL_OF = {page: page.replace(".zh", "") for page in PAGES if page.endswith(".zh.md")}
_FENCE = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```\n", re.M | re.S)
# Not those in a name or a place: blocks.1, train.py:16, #42, step 0, [8, 32].
_FREE_NUMBER = re.compile(
    r"(?<![\w.:#\[])(?<!step )(?<!rank )(?<!call )(\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]\d+)?)(?![\w\]])"
)


@dataclass
class Block:
    place: str
    language: str
    text: str
    excuse: str | None  # why it is not run
    shown: str | None = None  # the output that stands right below it

    def lines(self):
        return [line for line in self.text.replace("\\\n", " ").splitlines() if line.strip()]


def blocks_of(page):
    text, blocks, end = PAGES[page].read_text("utf-8"), [], 0
    for found in _FENCE.finditer(text):
        excuse, language, body = found.groups()
        is_below = blocks and not text[end : found.start()].strip()
        if is_below and language in ("", "text") and blocks[-1].language in ("sh", "python"):
            blocks[-1].shown = body
        else:
            line = text.count("\n", 0, found.start(2)) + 1
            blocks.append(Block(f"{page}:{line}", language, body, excuse))
        end = found.end()
    return blocks


def prose_of(page):
    return _FENCE.sub("", PAGES[page].read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def is_shown_truly(shown, real):
    """A line of `...` stands for any lines. Numbers vary with the CPU, so may be off by half."""
    return _agree(shown.splitlines(), real.splitlines())


def _agree(shown, real):
    if shown[:1] == ["..."]:
        return any(_agree(shown[1:], real[skipped:]) for skipped in range(len(real) + 1))
    if not shown or not real:
        return shown == real
    return _is_same_line(shown[0], real[0]) and _agree(shown[1:], real[1:])


def _is_same_line(shown, real):
    ours, theirs = _FREE_NUMBER.split(shown), _FREE_NUMBER.split(real)
    numbers = ([float(text.replace(",", "")) for text in parts[1::2]] for parts in (ours, theirs))
    return ours[::2] == theirs[::2] and all(
        max(pair) <= 2 * min(pair) for pair in zip(*numbers, strict=True)
    )
