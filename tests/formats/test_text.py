"""Each supported encoding gives the text back, whatever the file's length."""

import random

import pytest

from trainprobe.formats import text
from trainprobe.schema.errors import TrainprobeError

WORDS = "模型 学习率 层 权重 中文 路径 损失 一 目录 é µs “a” \uff1a 😊 Größe".split()
LINES = ["{}: a\n", "a: {}", "# {}\nlr: 1\n", '{{"path": "{}"}}', "{},1\n", "tp: 2\n", "<$%^&>{}"]
MARK = "\ufeff"
FORMS = [
    *((name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", MARK)),
    *(("utf-32-le", MARK), ("utf-32-be", MARK), ("gb18030", "")),
]


def is_ambiguous(content, encoding, mark):
    if encoding == "gb18030":  # such bytes as those of 目录 are valid UTF-8 too
        return "\ufffd" not in content.encode(encoding).decode(errors="replace")
    return encoding != "utf-8" and not mark and not content[:2].isascii()


def streamed(path):
    with text.open_text(path) as file:
        return file.read()


@pytest.mark.parametrize(("encoding", "mark"), FORMS)
def test_random_files_read_back(tmp_path, encoding, mark):
    rng, path, checked = random.Random(0), tmp_path / "a", 0
    for _ in range(300):
        lines = rng.choices(LINES, k=rng.choice([1, 1, 1, 2, 50]))
        content = "".join(line.format(rng.choice(WORDS)) for line in lines)
        if not is_ambiguous(content, encoding, mark):
            path.write_bytes((mark + content).encode(encoding))
            assert text.read_text(path, 1 << 20) == streamed(path) == content
            checked += 1
    assert checked > 150


@pytest.mark.parametrize(("encoding", "mark"), FORMS)
def test_a_large_file_s_sample_may_end_anywhere(tmp_path, monkeypatch, encoding, mark):
    path, content = tmp_path / "a", "name,权重\r\n" + "模型😊é层,1\r\n" * 20
    path.write_bytes((mark + content).encode(encoding))
    for size in range(60, 160):
        monkeypatch.setattr(text, "_SAMPLE_BYTES", size)
        assert streamed(path) == content, size


def test_one_word_at_the_end_of_a_long_file_decides():
    content = "a,1\n" * 3_000_000 + "权重"
    assert text.decode(content.encode("gb18030")) == content


def test_line_ends_are_made_one():
    assert text.decode(b"a\r\nb\rc\n\x1a") == "a\nb\nc\n"


def test_other_bytes_are_refused_or_replaced(tmp_path):
    (path := tmp_path / "a").write_bytes(b"caf\xe9\n\xff")
    with pytest.raises(TrainprobeError, match="Save it as UTF-8"):
        text.read_text(path, 99)
    assert streamed(path) == "caf\ufffd\n\ufffd"
