"""Parses a shell script with tree-sitter, and expands its commands. Nothing is run."""

from __future__ import annotations

import operator
import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_EXPANSION = 1_000_000  # characters, over the whole script
_READ_BYTES, _MOST_READS = 256, 200_000  # 50 passes over the largest script
_LARGEST_NUMBER = 2**63
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Script:
    """Conditions and loops are not followed: the last assignment before a command counts."""

    def __init__(self, text: str, name: str) -> None:
        import tree_sitter_bash  # only here, so that no training loads the parser
        from tree_sitter import Language, Parser

        self.variables: dict[str, str] = {}
        self._name, self._room, self._reads = name, _MAX_EXPANSION, _MOST_READS
        self._parser = Parser(Language(tree_sitter_bash.language()))
        root = self._parse(text)
        self.has_errors = root.has_error  # the commands around them may be missing
        try:
            self.commands = list(self._commands(root))  # each as its words
        except RecursionError:
            raise TrainprobeError(f"{name} is nested too deeply. Is it the right file?") from None

    def _parse(self, text: str) -> Node:
        raw = text.encode(errors="backslashreplace")

        def read(start: int, _: object) -> bytes:
            self._reads -= 1
            return raw[start : start + _READ_BYTES] if self._reads > 0 else b""

        self._parser.parse(read)  # a trial: after each error, the grammar may scan all the rest
        if self._reads <= 0:
            raise TrainprobeError(f"{self._name} has too many syntax errors. Is it a shell script?")
        return self._parser.parse(raw).root_node

    def _commands(self, root: Node) -> Iterator[list[str]]:
        waiting = [root]
        while waiting:
            node = waiting.pop()
            body = node.child_by_field_name("body") if node.type == "redirected_statement" else None
            if node.type == "variable_assignment":
                self._assign(node)
            elif node.type == "command":
                yield self._words(node.named_children)
            elif node.type == "heredoc_body":  # such as a job for sbatch
                yield from self._commands(self._parse(self._spend(_source(node))))
            elif body is not None and body.type == "command":
                # The grammar takes the arguments after `> log` for further destinations.
                redirects = node.children_by_field_name("redirect")
                late = [x for r in redirects for x in r.children_by_field_name("destination")[1:]]
                yield self._words([*body.named_children, *late])
                waiting += reversed(redirects)
            else:
                waiting += reversed(node.named_children)

    def _words(self, nodes: list[Node]) -> list[str]:
        words: list[str] = []
        for node in nodes:
            if node.type == "variable_assignment":
                self._assign(node)
            elif node.type != "comment" and not node.type.endswith("_redirect"):
                words += split_words(self._expanded(node))
        if words[:1] == ["env"]:
            while len(words) > 1 and (match := _ASSIGNMENT.fullmatch(words[1])):
                self.variables[match[1]] = match[2]
                del words[1]
        return words

    def _assign(self, node: Node) -> None:
        name, value = _source(node.children[0]), node.child_by_field_name("value")
        is_list = value is not None and value.type == "array"
        parts = [] if value is None else value.named_children if is_list else [value]
        texts = (self._expanded(part) for part in parts if part.type != "comment")
        before = [self.variables.get(name, "")] * (node.children[1].type == "+=")
        self.variables[name] = " ".join([*before, *split_words(" ".join(texts))])

    def _expanded(self, node: Node, is_quoted: bool = False) -> str:
        """Returns the node's source with known variables and arithmetic put in. Quotes stay."""
        if node.type in ("simple_expansion", "expansion"):
            if (value := self._value(node)) is not None:
                return re.sub(r'["\\]', r"\\\g<0>", value) if is_quoted else value
        elif node.type == "arithmetic_expansion" and not node.has_error:
            if (number := self._calculated(node)) is not None:
                return str(number)
        elif node.type == "string" and node.named_child_count == 1:
            if _source(only := node.named_children[0]).endswith("[@]}"):  # a word for each item
                return self._expanded(only)
        source, pieces, done = node.text or b"", [], 0
        for child in node.named_children:
            pieces.append(
                source[done : child.start_byte - node.start_byte].decode(errors="replace")
            )
            pieces.append(self._expanded(child, is_quoted or node.type == "string"))
            done = child.end_byte - node.start_byte
        text = "".join(pieces) + source[done:].decode(errors="replace")
        is_unknown = node.type.endswith(("_substitution", "_expansion"))  # it stays one word
        return shlex.quote(text) if is_unknown and not is_quoted else text

    def _value(self, node: Node) -> str | None:
        """Of `$A`, `${A}`, `${A[@]}`, `${A:-default}` and `${A:=default}`."""
        parts = [part for part in node.children if part.type not in ("$", "${", "}")]
        if not parts:
            return None
        name, *rest = parts
        key = _source(name).removesuffix("[@]").removesuffix("[*]")
        if rest and rest[0].type not in ("-", ":-", "=", ":="):
            return None
        if key in self.variables:
            return self._spend(self.variables[key])
        if not rest:
            return None
        default = " ".join(split_words(" ".join(map(self._expanded, rest[1:]))))
        if rest[0].type in ("=", ":="):
            self.variables[key] = default
        return default

    def _calculated(self, node: Node) -> int | None:
        """None unless it is plain arithmetic on known, natural numbers."""
        if node.type in ("arithmetic_expansion", "parenthesized_expression"):
            is_plain = node.named_child_count == 1
            return self._calculated(node.named_children[0]) if is_plain else None
        if node.type == "binary_expression" and node.child_count == 3:
            left, right = map(self._calculated, node.children[::2])
            sign = node.children[1].type
            if (
                left is None
                or right is None
                or sign not in _OPERATORS
                or (sign in "/%" and not right)
            ):
                return None
            number: int = _OPERATORS[sign](left, right)
        else:
            text = self.variables.get(_source(node)) or self._expanded(node)
            number = int(text) if re.fullmatch(r"[0-9]{1,19}", text) else -1
        return number if 0 <= number < _LARGEST_NUMBER else None

    def _spend(self, text: str) -> str:
        self._room -= len(text)
        if self._room < 0:
            raise TrainprobeError(
                f"the variables of {self._name} expand to more than {_MAX_EXPANSION:,} "
                "characters. Is it the right file?"
            )
        return text


def split_words(text: str) -> list[str]:
    """Splits at blanks outside quotes, and removes the quotes."""
    text = text.replace("\\\n", " ")
    if not any(mark in text for mark in "\"'\\"):
        return text.split()
    try:
        return shlex.split(text)
    except ValueError:  # an apostrophe in a variable's value
        return text.split()


def _source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
