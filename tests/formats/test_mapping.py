import pytest

from trainprobe.formats.mapping import MAX_BYTES, read_mapping
from trainprobe.schema.errors import TrainprobeError

TEXT = "# 映射\nlayers.*.attn: blocks.*.attention\n0: no\n"
ENTRIES = {"layers.*.attn": "blocks.*.attention", "0": "no"}


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "gbk")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace(": ", ":\t").encode(),
        TEXT.replace(": ", "\uff1a\u00a0").encode(),
        b'{\n\t"layers.*.attn": "blocks.*.attention",\n\t"0": "no",\n}',
    ],
)
def test_as_people_save_it(tmp_path, content):
    (tmp_path / "map").write_bytes(content)
    mapping = read_mapping(tmp_path / "map")
    assert mapping.entries == ENTRIES
    assert mapping.lookup("layers.11.attn") == ("layers.*.attn", "blocks.11.attention")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "maps no module"),
        ("a:b\n", "line 1: this is not a pair"),
        ("a: b\nc:\n  d: e\n", "line 2: this is not a pair"),
        ("a: b\na: c\n", "line 2: 'a' is given twice"),
        ("a: &x b\nc: *x\n", "line 2"),
        ("a: !!python/object/apply:os.getcwd []\n", "not a pair"),
        ("a.*: b\n", "same number of"),
        ("a: 'b\n", "line 2"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than", id="huge"),
    ],
)
def test_mistakes_are_named(tmp_path, content, words):
    (tmp_path / "map.yaml").write_text(content)
    with pytest.raises(TrainprobeError, match=words) as raised:
        read_mapping(tmp_path / "map.yaml")
    assert "map.yaml" in str(raised.value)
