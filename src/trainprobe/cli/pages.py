"""How commands hand their result to the viewer."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainprobe.viewer.subject import Subject


def add_html_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="write a page that opens offline")
    parser.set_defaults(served=None)  # `view` puts a list here, to receive the subject


def wants_page(options: argparse.Namespace) -> bool:
    return bool(options.html) or options.served is not None


def hand_over(options: argparse.Namespace, subject: "Subject") -> None:
    if options.served is not None:
        options.served.append(subject)
    else:
        from trainprobe.viewer.page import write_page

        write_page(path := Path(options.html).expanduser(), subject)
        print(f"Wrote {path}", file=sys.stderr)
