import json
import warnings

import pytest

from trainprobe import TrainprobeError, TrainprobeWarning
from trainprobe.compat.config import read_config

CLEAN = {
    "task": "tensor",
    "dump_path": "/data/转储",
    "rank": [0, "2-3"],
    "step": [5],
    "level": "mix",
    "async_dump": True,
    "tensor": {"list": ["relu"], "data_mode": ["forward", "input"], "diff_nums": -1},
}
TYPED = {
    "Task": " TENSOR ",
    "Dump-Path": "/data/转储",
    "rank": "0, 2-3",
    "step": ["5"],
    "level": "MIX",
    "async_dump": "True",
    "precision": None,
    "Tensor": {"List": "relu", "data_mode": "Forward,input", "diff_nums": "-1", "scope": ""},
}


def read(tmp_path, content, encoding="utf-8", **overrides):
    text = (
        content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
    )
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return read_config(tmp_path / "config.json", overrides)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gbk"])
@pytest.mark.parametrize("content", [CLEAN, TYPED])
def test_files_as_people_save_them_give_the_clean_result(tmp_path, content, encoding):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config = read(tmp_path, content, encoding)
    assert config == read(tmp_path, CLEAN)
    assert (config.dump_path.name, str(config.ranks), config.sides) == ("转储", "0,2-3", {"input"})


def test_arguments_outrank_the_file_and_no_file_is_needed(tmp_path):
    config = read(tmp_path, CLEAN, level="L0", step=[1, "3-4"], task=None)
    assert (config.task, config.level, str(config.steps)) == ("tensor", "L0", "1,3-4")
    default = read_config(None, {})
    assert (default.task, default.level, default.dump_path.name) == (
        "statistics",
        "L1",
        "dump_path",
    )


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        ({"levle": "L0"}, "levle: unknown key.*'level'"),
        ({"tensor": {"sumary_mode": "md5"}}, "tensor.sumary_mode.*'summary_mode'"),
        ({"list": ["relu"]}, 'belongs inside "tensor"'),
        ({"tensor": {"step": [1]}}, "belongs at the top level"),
        ({"tensor": {"tensor_list": ["a"]}}, "belongs to the task statistics"),
        ({"task": "free_benchmark", "free_benchmark": {"if_preheat": True}}, "no thresholds"),
    ],
)
def test_a_key_without_effect_gets_a_warning(tmp_path, change, hint):
    with pytest.warns(TrainprobeWarning, match=hint):
        assert read(tmp_path, {**CLEAN, **change}).tensor_list == ()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"task": "nan_check"}, "nan_check .* Ascend's runtime"),
        ({"task": "grad_probe", "grad_probe": {"grad_level": "L3"}}, "grad_level: 'L3'"),
        ({"task": "tensors"}, "nearest is 'tensor'"),
        ({"tensor": {"file_format": "bin"}}, "file_format: .* Ascend"),
        ({"task": "overflow_check", "overflow_check": {"check_mode": "aicore"}}, "aicore.*Ascend"),
        ({"task": "statistics", "statistics": {"device": "device"}}, "MindSpore"),
        ({"tensor": {"summary_mode": ["max"]}}, "MindSpore"),
        ({"dump_path": ""}, "dump_path: it is missing"),
        ({"step": [-1]}, "step: cannot read"),
        ({"async_dump": "maybe"}, "true or false"),
        ({"tensor": {"scope": ["a", "b", "c"]}}, "two entry names"),
        ({"tensor": {"list": ["name-regex([)"]}}, "regular expression"),
        ({"tensor": {"diff_nums": 0}}, "from 1"),
        ({"tensor": {"bench_path": "absent"}}, "no folder"),
        ({"tensor": {"slice": [{"begin": 2, "end": 1}]}}, "keeps nothing"),
        ({"tensor": []}, "object in braces"),
        ({"load": {"path": ".", "modules": ["fc"]}}, "names like"),
        ({"task": "acc_check", "level": "L0"}, "checks APIs"),
        ({"TASK": "statistics"}, "given twice"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, change, cause):
    with pytest.raises(TrainprobeError, match=f"config.json.*{cause}"):
        read(tmp_path, {**CLEAN, **change})


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{\n"task": "tensor",\n}', "line 3: not JSON"), ("[]", "one object"), ("", "not JSON")],
)
def test_broken_json_is_placed(tmp_path, text, cause):
    with pytest.raises(TrainprobeError, match=cause):
        read(tmp_path, text)


def test_the_version_follows_the_task_or_the_variable(tmp_path, monkeypatch):
    assert read(tmp_path, CLEAN).version == 26
    assert read(tmp_path, CLEAN, task="overflow_check").version == 8
    monkeypatch.setenv("TRAINPROBE_MSPROBE_VERSION", "8.2.0")
    assert read(tmp_path, CLEAN).risk_level == "ALL"
