"""The examples in the README and the docs run, and print what stands below them."""

import ast
import importlib.util
import inspect
import json
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, reduce

import pytest

import trainprobe
from support.command_lines import own_arguments
from support.docs.manual import ORIGINAL_OF, PAGES, blocks_of, is_shown_truly
from support.docs.prepared import OF_MINDSPORE
from trainprobe import callbacks
from trainprobe.cli.parser import parse
from trainprobe.formats.mapping import read_mapping
from trainprobe.formats.parallel import read_layout

# A translation has its original's examples: see test_translations.py.
BLOCKS = {page: blocks_of(page) for page in PAGES if page not in ORIGINAL_OF}
EXAMPLES = {
    page: [block for block in blocks if block.language in ("sh", "python")]
    for page, blocks in BLOCKS.items()
}
ALARMS = ("Exception ignored", "Exception in thread", "TrainprobeWarning", "nothing was recorded")


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Starts running.py for a framework, once."""
    with ExitStack() as processes:

        @cache
        def start(framework):
            command = [sys.executable, "-m", "support.docs.running", framework]
            command.append(tmp_path_factory.mktemp("docs"))
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            return processes.enter_context(process)

        yield start


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.heavy] * (page in OF_MINDSPORE))
        for page, blocks in EXAMPLES.items()
        if not all(block.excuse for block in blocks)
    ],
)
def test_examples_run_and_print_what_is_shown(page, runner):
    if page in OF_MINDSPORE and not importlib.util.find_spec("mindspore"):
        pytest.skip("needs MindSpore: install the mindspore extra")
    process = runner("mindspore" if page in OF_MINDSPORE else "torch")
    print(page, file=process.stdin, flush=True)
    printed = {}
    for place, text, code, out, err in json.loads(process.stdout.readline()):
        is_sound = code in (0, 1, 3) and not any(word in err for word in ALARMS)
        assert is_sound, f"{place}: {text}\nexit code {code}\n{out}{err}"
        printed[place] = out  # of a block's last command
    assert printed
    for block in EXAMPLES[page]:
        if block.shown and not block.excuse:
            real = printed[block.place]
            assert is_shown_truly(block.shown, real), f"{block.place} prints:\n{real}"


@pytest.mark.parametrize(
    "block",
    [block for blocks in EXAMPLES.values() for block in blocks if block.excuse],
    ids=lambda block: block.place,
)
def test_examples_that_cannot_run_here_fit_the_parser_and_the_signatures(block):
    if block.language == "python":
        check_calls(block.text)
        return
    subprocess.run(["bash", "-nc", block.text], check=True)
    for arguments in filter(None, map(own_arguments, block.lines())):
        parse(arguments)


def check_calls(source):
    modules = {"trainprobe": trainprobe, "callbacks": callbacks}
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        first, *rest = ast.unparse(call.func).split(".")
        if first in modules:
            function = reduce(getattr, rest, modules[first])
            keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
            inspect.signature(function).bind(*call.args, **keywords)
            if function.__module__ == callbacks.__name__:  # it hands them on to its job
                inspect.signature(getattr(trainprobe, call.args[0].value)).bind_partial(**keywords)


@pytest.mark.parametrize(
    ("page", "read"), [("compare.md", read_mapping), ("ranks.md", read_layout)]
)
def test_yaml_examples_are_read(page, read, tmp_path):
    (block,) = (block for block in BLOCKS[page] if block.language == "yaml")
    (tmp_path / "example.yaml").write_text(block.text)
    assert read(tmp_path / "example.yaml")


def test_no_example_escapes_by_its_language():
    for block in (block for blocks in BLOCKS.values() for block in blocks):
        assert block.language in ("sh", "python", "yaml", "json", "text", ""), block.place
        if block.language in ("text", ""):
            assert not any(line.startswith("trainprobe ") for line in block.lines()), block.place


def test_these_checks_can_fail():
    real = "DIVERGED  step 0\n  blocks.1   a.py:16\n  error 4.0e-03 in 1,620 calls\n"
    assert is_shown_truly("...\n  error 5.1e-03 in 1,700 calls\n", real)
    assert not is_shown_truly("DIVERGED  step 0\n", real)
    changes = ("step 0", "step 1"), (".1 ", ".2 "), (":16", ":17"), ("e-03", "e-02"), (" in", " of")
    for change in changes:
        assert not is_shown_truly(real.replace(*change), real)
    for source in "trainprobe.compare()", "callbacks.lightning('monitor', 'x', depth=1)":
        with pytest.raises(TypeError):
            check_calls(source)
