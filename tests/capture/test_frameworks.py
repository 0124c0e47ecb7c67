"""Telling a program's framework from its source."""

import pytest

from trainprobe.capture.frameworks import imports_mindspore


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import mindspore as ms", True),
        ("def main():\n    from mindformers import Trainer", True),
        ("from nets import small", True),
        ("import torch\nfrom nets import small", False),
        ("import numpy  # as mindspore does", False),
        ("import (", False),
    ],
)
def test_imports_are_followed_through_the_programs_own_modules(script, expected, tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "small.py").write_text("from mindspore import nn")
    (tmp_path / "train.py").write_text(script)
    assert imports_mindspore(str(tmp_path / "train.py"), False, tmp_path) == expected
    assert imports_mindspore("train", True, tmp_path) == expected
