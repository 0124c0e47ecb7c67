"""A Chinese page has its original's examples, which test_examples.py runs, and its facts."""

import re
from collections import Counter

import pytest

from support.docs.manual import ORIGINAL_OF, blocks_of, prose_of

pytestmark = pytest.mark.parametrize(("page", "original"), ORIGINAL_OF.items())


def test_the_examples_and_their_output_are_the_originals(page, original):
    def examples(name):
        """But for the comments that explain them. One that names a file is a part of the test."""
        return [
            (re.sub(r"# (?!\w+\.py).*", "#", block.text), block.shown, block.excuse)
            for block in blocks_of(name)
        ]

    assert examples(page) == examples(original) != []


@pytest.mark.parametrize(
    "pattern",
    [
        r"^#+ |^- |^\|",  # sections, items and rows
        r"`[^`]+`",
        r"(?<=\]\()[\w./-]+?(?=(?:\.zh)?\.(?:md|png))",  # the pages that it links to
        r"\d+(?:[.,]\d+)*",
    ],
    ids=["structure", "code", "links", "numbers"],
)
def test_it_has_not_fallen_behind(page, original, pattern):
    def found(name):
        text = re.sub(r"(?<=\.md)#[^)]*", "", prose_of(name))
        return Counter(" ".join(each.split()) for each in re.findall(pattern, text, re.M))

    assert found(page) == found(original)
