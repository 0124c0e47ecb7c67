"""Lines of code in what people read."""

import pytest

from trainprobe.schema.source_lines import location


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("/home/me/project/train.py", "train.py:8"),
        ("/venv/lib/python3.11/site-packages/peft/tuners/layer.py", "peft/tuners/layer.py:8"),
        ("/usr/lib/python3/dist-packages/timm/layers/mlp.py", "timm/layers/mlp.py:8"),
        (None, ""),
    ],
)
def test_a_library_file_has_its_package(file, shown):
    assert location(file, 8) == shown
