"""Finds the line that hands a newly allocated tensor to a kernel, which no hook sees run."""

import ast
import linecache
from functools import lru_cache

_FACTORIES = ("empty", "zeros", "full")
# These are given a tensor, and write nothing into it.
_HARMLESS = ("save_for_backward", "mark_non_differentiable", "len", "isinstance", "print", "append")
_POINTERS = ("data_ptr", "numpy")


def launch_lines(file: str, line: int) -> range:
    """The lines of the first call that is given what `line` allocates.

    `line` itself if it calls no factory, since an extension then allocates and launches in one,
    or if there is no source. Empty if the function gives the tensor to no call.
    """
    return _launch_lines("".join(linecache.getlines(file)), line)


@lru_cache(maxsize=512)
def _launch_lines(source: str, line: int) -> range:
    itself = range(line, line + 1)
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return itself
    around = [node for node in nodes if isinstance(node, ast.stmt) and line in _lines(node)]
    if not around:
        return itself
    statement = around[-1]  # the walk goes from the outside in
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    given = (each for call in calls if _callee(call) not in _HARMLESS for each in call.args)
    if not any(map(_allocates, calls)) or any(map(_allocates, given)):
        return itself
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    names = {ast.unparse(x) for target in targets for x in getattr(target, "elts", [target])}
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    later = (
        node
        for node in (ast.walk(functions[-1]) if functions else nodes)
        if isinstance(node, ast.Call) and node.lineno >= _lines(statement).stop
    )
    launches = (_lines(call) for call in later if _is_given(call, names))
    return min(launches, key=lambda lines: (lines.start, -lines.stop), default=range(0))


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _allocates(node: ast.AST) -> bool:
    return any(word in _callee(node) for word in _FACTORIES)


def _is_given(call: ast.Call, names: set[str]) -> bool:
    callee = _callee(call)
    if callee in _HARMLESS or _allocates(call):
        return False
    given = [call.func] if callee in _POINTERS else [*call.args, *call.keywords]
    inside = [node for each in given for node in ast.walk(each)]
    asked = {id(x.value) for x in inside if isinstance(x, ast.Attribute) and _is_metadata(x.attr)}
    tensors = (x for x in inside if isinstance(x, ast.Name | ast.Attribute) and id(x) not in asked)
    return any(ast.unparse(node) in names for node in tensors)


def _is_metadata(attribute: str) -> bool:
    return attribute in ("shape", "size", "numel", "stride", "dtype", "device", "ndim", "dim")
