"""Runs the examples of each page that stdin names, and answers with a line of JSON.

Every command and Python block gets a fork of this process. So it starts as fresh as in a shell,
and the framework is imported only once.
"""

import ast
import atexit
import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from support.command_lines import own_arguments
from support.docs import prepared
from support.docs.manual import blocks_of
from trainprobe.cli.main import main
from trainprobe.viewer.server import Server

_RECORDED_INTO = re.compile(r'(?:record|monitor|run )[^\n]*?(?:"|-o )(runs/[\w-]+)')
_FROM_NOTHING = ("README.md", "tutorial.md")  # a reader follows these to the letter


def in_fork(work, output=None):
    """The exit code, stdout and stderr."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if not (child := os.fork()):
            code = 70
            try:
                os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT) if output else out.fileno(), 1)
                os.dup2(err.fileno(), 2)
                atexit._clear()
                code = _exit_code_of(work)
                atexit._run_exitfuncs()
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush(), sys.stderr.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0), err.seek(0)
        return code, out.read(), err.read()


def _exit_code_of(work):
    try:
        return work() or 0
    except SystemExit as ending:
        return ending.code or 0


def run_line(line):
    """Behind a launcher, only trainprobe's part runs, as one rank."""
    if (arguments := own_arguments(line)) is None:
        done = subprocess.run(["bash", "-ec", line], capture_output=True, text=True)
        return (2 if done.returncode else 0), done.stdout, done.stderr
    words = shlex.split(line, comments=True)
    output = os.path.expanduser(words[-1]) if ">" in words else None
    code, out, err = in_fork(lambda: main(arguments), output)
    return (2 if code and arguments[0] == "run" else code), out, err


class _Filling(ast.NodeTransformer):
    """Where an example leaves the training to the reader, the prepared one takes place."""

    def visit_With(self, node):
        self.model = node.items[0].context_expr.args[0]
        return self.generic_visit(node)

    def visit_Expr(self, node):
        if getattr(node.value, "value", None) is ...:
            node.value = ast.Call(ast.Name("train", ast.Load()), [self.model], [])
        return node


def run_python(page, block):
    tree = ast.fix_missing_locations(_Filling().visit(ast.parse(block.text)))
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    wanted = {n.id for n in names} - {n.id for n in names if isinstance(n.ctx, ast.Store)}
    with ExitStack() as stack:
        given = {} if page == "tutorial.md" else prepared.objects(page, wanted, stack)
        exec(compile(tree, block.place, "exec"), given)


class Folder:
    """A page's working folder. A prepared file appears in it when an example first names it."""

    made = {}  # noqa: RUF012

    def __init__(self, page, scratch):
        self.page, self.store = page, scratch / "prepared"
        self.makers = prepared.FILES | prepared.FILES_OF.get(page, {})
        self.store.mkdir(exist_ok=True)
        (path := scratch / Path(page).stem).mkdir()
        os.chdir(path)
        os.environ["HOME"] = tempfile.tempdir = str(path)
        if page != "tutorial.md":
            shutil.copy(prepared.SCRIPTS / prepared.SCRIPT_OF.get(page, "training.py"), "train.py")

    def supply(self, text):
        targets = _RECORDED_INTO.findall(text)
        for target in targets * (self.page not in _FROM_NOTHING):
            shutil.rmtree(target, ignore_errors=True)
        for name, make in self.makers.items():
            is_named = re.search(rf"(?<![\w/.-]){re.escape(name)}(?![\w-])", text)
            if make and is_named and name not in targets and not os.path.exists(name):
                source = self._made_by(make, name)
                Path(name).parent.mkdir(exist_ok=True)
                (shutil.copytree if source.is_dir() else shutil.copy)(source, name)

    def _made_by(self, make, name):
        if make not in self.made:
            path = self.store / f"{len(self.made)}-{Path(name).name}"
            code, _, err = in_fork(lambda: make(path))
            assert code == 0, f"preparing {name}: {err}"
            self.made[make] = path
        return self.made[make]


def run_page(page, scratch):
    """For each command or Python block: its place, text, exit code, stdout and stderr."""
    folder = Folder(page, scratch)
    for block in blocks_of(page):
        if block.language == "python" and (file := re.match(r"# (\w+\.py)\n", block.text)):
            Path(file[1]).write_text(block.text)
        elif block.language == "python" and not block.excuse:
            folder.supply(block.text)
            code, out, err = in_fork(lambda: run_python(page, block))  # noqa: B023
            yield block.place, block.text, 2 * bool(code), out, err
        elif block.language == "sh" and not block.excuse:
            for line in block.lines():
                folder.supply(line)
                yield block.place, line, *run_line(line)


def warm_up(framework, scratch):
    """What most forks would import for themselves."""
    if framework == "mindspore":
        import_module("mindspore")._c_expression.disable_multi_thread()  # they spin
        own = ["capture.mindspore.recorder", "api.monitoring"]
    else:
        import torch

        weight = torch.ones(1, requires_grad=True)
        with prepared.trainprobe.record(None, scratch / "warm"):
            torch.optim.SGD([weight]).step()
        own = ["compat.pytorch", "cli.msprobe_actions", "api.monitoring"]
    for name in *own, "launching.launcher", "viewer.comparison", "viewer.one_run":
        import_module(f"trainprobe.{name}")
    gc.freeze()


def _interrupt(server):
    raise KeyboardInterrupt


if __name__ == "__main__":
    framework, scratch = sys.argv[1], Path(sys.argv[2])
    answers, Server.serve_forever = os.fdopen(os.dup(1), "w"), _interrupt
    os.dup2(2, 1)
    os.cpu_count = lambda: 1  # each worker of a check would import the framework
    warm_up(framework, scratch)
    sys.path.append(str(prepared.SCRIPTS))
    for page in sys.stdin:
        try:
            results = list(run_page(page.strip(), scratch))
        except Exception:
            results = [(page, "", 2, "", traceback.format_exc())]
        print(json.dumps(results), file=answers, flush=True)
