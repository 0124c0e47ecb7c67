"""How commands hand their result to the viewer."""

import argparse
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainprobe.viewer.subject import Subject


def wants_page(options: argparse.Namespace) -> bool:
    """`view` adds `served` to a command's options: a list that receives the subject."""
    return options.html is not None or "served" in options


def hand_over(options: argparse.Namespace, subject: "Subject") -> None:
    if "served" in options:
        options.served.append(subject)
    else:
        from trainprobe.viewer.page import write_page

        write_page(options.html, subject)
        print(f"Wrote {options.html}", file=sys.stderr)
