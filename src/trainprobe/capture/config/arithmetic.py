"""Works out a shell's `$((...))`, in which scripts derive their batch sizes. Nothing is run."""

import ast
import operator
from collections.abc import Callable, Mapping

_LONGEST, _LIMIT = 200, 2**63
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


def calculated(expression: str, variables: Mapping[str, str]) -> str:
    """Empty unless it is plain arithmetic on known, natural numbers."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            result = _OPERATORS[type(node.op)](value(node.left), value(node.right))
        else:
            result = int(variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))
        if not 0 <= result < _LIMIT:
            raise ValueError(result)
        return result

    try:
        is_short = len(expression) <= _LONGEST
        return str(value(ast.parse(expression.strip(), mode="eval").body)) if is_short else ""
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return ""
