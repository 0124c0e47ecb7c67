"""The page: one file with its script, its styles and, unless a server has them, its data."""

import base64
import hashlib
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from pathlib import Path

from trainprobe.report.verdict import printable
from trainprobe.store.atomic import atomic_output
from trainprobe.viewer.subject import Subject, as_json, packed

_FILE_BYTES = 40_000_000  # no further answer is added beyond this


def page_start(subject: Subject, is_served: bool) -> str:
    """All that the verdict needs. The answers that follow it are only unpacked when asked for."""
    bundle = files("trainprobe.viewer") / "bundle"
    script, style = ((bundle / f"viewer.{kind}").read_text("utf-8") for kind in ("js", "css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * is_served
    )
    # Without a "<", no name can end the element that holds it.
    index = as_json(subject.index | {"isServed": is_served}).replace("<", "\\u003c")
    title = f"{subject.index['summary']['status']} {Path(subject.index['paths'][-1]).name}"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="referrer" content="no-referrer"><link rel="icon" href="data:,">\n'
        f"<title>{escape(printable(title))} - trainprobe</title>\n<style>{style}</style></head>\n"
        '<body><div id="page"></div><noscript>This page needs JavaScript.</noscript>\n'
        f'<script type="application/json" id="index">{index}</script>\n'
        f"<script>{script}</script>\n"
    )


def write_page(path: Path, subject: Subject) -> None:
    with atomic_output(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        file.write(page_start(subject, is_served=False))
        file.writelines(_answers(subject))
        file.write('<meta id="end"></body></html>\n')


def _answers(subject: Subject) -> Iterator[str]:
    size = 0
    for key in subject.keys():  # noqa: SIM118
        if size > _FILE_BYTES:
            return
        text = base64.b64encode(packed(subject, key)).decode()
        size += len(text)
        yield f'<script type="application/gzip" id="{key}">{text}</script>\n'
