"""Writes docs/python.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainprobe
from trainprobe import callbacks

PAGE = Path(__file__).parents[1] / "docs" / "python.md"
HEAD = """\
# Python reference

<!-- Made by scripts/python_reference.py. Edit the docstrings, and run that. -->

These names of `trainprobe` are public, and so is [`trainprobe.compat`](msprobe.md). All else is private.
Most keywords are the command line's options of the same names: `tensor_budget` is `--tensor-budget`, and
`dropout=False` is `--no-dropout`. The package has type annotations.
"""  # noqa: E501
SECTIONS = {
    "Recording": "record Recorder seed_everything save_setup",
    "Asking": "diagnose compare find_nonfinite assert_equivalent Verdict Culprit",
    "Monitoring": "monitor Monitor",
    "Trainers": " ".join(f"callbacks.{name}" for name in callbacks.__all__),
    "Ports and custom operators": "copy_weights register_reference",
    "Errors": "TrainprobeError TrainprobeWarning DivergenceError",
}


def page() -> str:
    parts = [HEAD.rstrip()]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            owner, _, last = name.rpartition(".")
            parts += _entry(name, getattr(callbacks if owner else trainprobe, last))
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    text, *sections = re.split(r"\n\n(Args|Attributes):\n", _docstring(thing))
    rows = dict(_rows(sections[1])) if sections else {}
    if inspect.isclass(thing):
        yield text
        members = {f"`{key}`": meaning for key, meaning in rows.items()}
        for key, member in vars(thing).items():
            if not key.startswith("_") and isinstance(member, property):
                members[f"`{key}`"] = _docstring(member)
            elif not key.startswith("_") and inspect.isfunction(member):
                members[f"`{_call(key, member)}`"] = _docstring(member)
        yield _table(("Member", "Meaning"), list(members.items()))
        return
    yield f"`{_call(name, thing)}`"
    yield text
    parameters = inspect.signature(thing).parameters
    if list(rows) != list(parameters):
        raise SystemExit(f"The docstring of {name} must list {', '.join(parameters)} under Args.")
    described = [(f"`{key}`", _default(parameters[key]), meaning) for key, meaning in rows.items()]
    yield _table(("Argument", "Default", "Meaning"), described)


def _docstring(thing: Any) -> str:
    if not thing.__doc__:
        raise SystemExit(f"{thing} is public, and needs a docstring.")
    return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", inspect.cleandoc(thing.__doc__))


def _rows(section: str) -> list[tuple[str, str]]:
    return re.findall(r"^(\w+): (.*(?:\n .*)*)", textwrap.dedent(section), re.M)


def _call(name: str, function: Any) -> str:
    """The positional arguments, since the table has the others."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    shown = [str(p.replace(annotation=p.empty)) for p in parameters]
    count = sum(p.kind != p.KEYWORD_ONLY for p in parameters)
    return f"{name}({', '.join(shown[:count] + ['*, ...'] * (count < len(shown)))})"


def _default(parameter: inspect.Parameter) -> str:
    is_required = parameter.default is parameter.empty
    return "" if is_required else f"`{parameter.default!r}`".replace("'", '"')


def _table(head: tuple[str, ...], rows: list[Any]) -> str:
    lines = ["| " + " | ".join(" ".join(cell.split()) for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines]) if rows else ""


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
