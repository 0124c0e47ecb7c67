"""What the docs point to exists: pages, anchors, commands, options and names."""

import inspect
import re
import runpy

import pytest

import trainprobe
from support.command_lines import all_parsers
from support.docs.manual import ORIGINAL_OF, PAGES, anchors_of, prose_of
from support.paths import ROOT
from support.processes import python
from trainprobe.cli.options import SHARED
from trainprobe.cli.parser import COMMANDS

FLAGS = {
    name: {flag for action in parser._actions for flag in action.option_strings}
    for name, parser in all_parsers().items()
}
# These pages also name the options of pytest and of the benchmarks.
OF_DEVELOPERS = ("CONTRIBUTING.md", "architecture.md", "extending.md", "figures.md")


def code_in(page):
    return re.findall(r"`([^`]+)`", prose_of(page).replace("\n", " "))


def flags_in(code):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", code))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target.name), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_commands_options_and_names_in_the_text_exist(page):
    for code in code_in(page):
        if called := re.match(r"trainprobe ([a-z][\w-]*)", code):
            own = [flags for name, flags in FLAGS.items() if name.split()[1:2] == [called[1]]]
            assert own and flags_in(code) <= set().union(*own), code
        elif code.startswith("--") and page not in OF_DEVELOPERS:
            assert flags_in(code) <= set().union(*FLAGS.values()), code
        elif named := re.match(r"trainprobe\.(\w+)", code):
            assert named[1] in (*trainprobe.__all__, "callbacks", "compat"), code


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\((?:docs/)?([\w.-]+\.md)\)", prose_of("README.md")))
    assert PAGES.keys() - linked - ORIGINAL_OF.keys() == {"README.md"}


@pytest.mark.parametrize("page", [page for page in PAGES if page not in OF_DEVELOPERS])
def test_explanations_stand_outside_the_cells_of_tables(page):
    rows = re.findall(r"^\|.*", re.sub(r"\]\([^)]*\)", "", prose_of(page)), re.M)
    assert not [cell for row in rows for cell in row.split("|") if len(cell) > 250]


def test_the_python_reference_is_what_the_docstrings_give():
    made = runpy.run_path(str(ROOT / "scripts" / "python_reference.py"))["page"]()
    assert PAGES["python.md"].read_text("utf-8") == made, "run scripts/python_reference.py"
    assert set(re.findall(r"^### (\w+)$", made, re.M)) == set(trainprobe.__all__)
    python("-c", "import trainprobe; trainprobe.callbacks.lightning", fresh=True)
    assert all(f"| `{field}` |" in made for field in trainprobe.Culprit.__struct_fields__)


def test_the_reference_has_every_command():
    rows = re.findall(r"^\| `([^`(]+)", prose_of("reference.md"), re.M)
    assert [row.split()[1] for row in rows if row.startswith("trainprobe ")] == list(COMMANDS)


def test_the_reference_says_which_commands_have_a_shared_option():
    listed = {}
    for row in re.findall(r"^\| `-.*", prose_of("reference.md"), re.M):
        _, flags, _, commands, _ = row.split("|")
        names = set(re.findall(r"`([\w-]+)`", commands))
        listed |= dict.fromkeys(
            flags_in(flags), COMMANDS.keys() - names if "All but" in row else names
        )
    assert listed == {
        flag: {name for name in COMMANDS if flag in FLAGS[f"trainprobe {name}"]}
        | ({"msprobe"} if flag in ("--json", "--overwrite") else set())
        for flag in SHARED
    }


def test_every_option_and_keyword_is_in_the_manual():
    guides = PAGES.keys() - ORIGINAL_OF.keys() - {"python.md"}
    words = {
        word for page in guides for code in code_in(page) for word in re.findall(r"[\w-]+", code)
    }
    own = (flags for name, flags in FLAGS.items() if " msprobe" not in name)
    for flag in set().union(*own) - {"-h", "--version"}:
        assert words & {flag, flag.lstrip("-").replace("-", "_")}, flag
    for function in trainprobe.record, trainprobe.monitor:
        assert inspect.signature(function).parameters.keys() <= words
