"""`trend` on the files of msprobe's monitors."""

import json
import shutil

import numpy as np
import pytest

from support.dumping import SAMPLES, needs_samples
from support.monitored import verdict
from trainprobe.cli.main import main
from trainprobe.formats.histories import open_history
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.history import Key

HEADER = "vpp_stage,name,step,norm,min,max,shape,dtype\n"


def line(name, step, norm=1.5, low=-0.5, high=0.5, stage=0):
    return f'{stage},{name},{step},{norm},{low},{high},"[2, 3]",torch.float32\n'


def write(root, lines, kind="grad_reduced", stamp="Mar01_10-00-00", rank=0, header=HEADER):
    folder = root / f"{stamp}-rank{rank}-0123abcd"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{kind}_0-9.csv"
    path.write_text(header + "".join(lines))
    return path


def norms(path):
    own = open_history(path).ranks[0]
    return own.series, own.block(0, 99).rows["norm"].tolist()


@needs_samples
def test_the_samples_name_what_was_planted(capsys):
    folder = SAMPLES / "26.2.0" / "monitor"
    (file,) = folder.glob("*/grad_reduced*")
    for path in folder, file.parent, file:
        found = verdict(path)
        assert (found["culprit"]["name"], found["culprit"]["step"]) == ("blocks.1.fc1.weight", 3)
        assert found["incident_count"] == 1
    assert verdict(SAMPLES / "26.2.0" / "monitor_v2")["status"] == "healthy"
    pair = [str(SAMPLES / "8.2.0" / "grad_probe" / name) for name in ("golden", "scale")]
    assert main(["trend", *pair, "--json"]) == 1
    culprit = json.loads(capsys.readouterr().out)["culprit"]
    assert culprit["name"] == "blocks.1.attn.qkv.weight"
    assert culprit["sign_agreement"] == pytest.approx(0.97786458)
    assert main(["trend", pair[0], pair[0]]) == 0


@needs_samples
def test_lost_signs_rule_out_a_pass(tmp_path):
    golden = SAMPLES / "8.2.0" / "grad_probe" / "golden"
    copy = shutil.copytree(golden, tmp_path / "copy", ignore=shutil.ignore_patterns("head.*"))
    assert main(["trend", str(golden), str(copy)]) == 3


def test_absent_gradients_masks_and_half_precision_norms_are_no_fault(tmp_path):
    write(tmp_path, ["0,.input,0,nan,nan,nan,nan,nan\n"], "actv_grad")
    write(tmp_path, [line("a.input_1", 0, "inf", "-inf", 0)], "actv")
    write(tmp_path, [line("a.weight", 0, "inf", -6e4, 6e4)])
    assert verdict(tmp_path)["status"] == "healthy"


def test_the_first_nan_is_found_in_order_of_computing(tmp_path):
    write(tmp_path, [line("b.weight", 0, "nan", "nan", "nan")])
    write(tmp_path, [line(f"b.{side}", 0, "nan") for side in ("input", "output")], "actv_grad")
    culprit = verdict(tmp_path)["culprit"]
    assert (culprit["op"], culprit["name"]) == ("activation_gradient", "b.output")


def test_a_later_start_replaces_the_steps_that_it_repeats_across_new_year(tmp_path):
    write(tmp_path, [line("w", step, 1) for step in range(4)], stamp="Dec31_23-00-00")
    write(tmp_path, [line("w", 2, 2)], stamp="Jan01_01-00-00")
    write(tmp_path, [line("w", 0, 7)], rank=3)
    assert norms(tmp_path)[1] == [[1], [1], [2]]
    assert list(open_history(tmp_path).ranks) == [0, 3]


def test_stages_types_and_unknown_columns_are_kept(tmp_path):
    header = "vpp_stage,name,step,norm,kurtosis,shape,dtype\n"
    write(tmp_path, ['0,e.input,0,2,3.5,"[2, 3]",torch.int64\n'], "actv", header=header)
    write(tmp_path, [line("w", 0), line("w", 0, stage=1)])
    own = open_history(tmp_path).ranks[0]
    assert [each.key for each in own.series] == [
        *(Key("activation", "0.e.input"), Key("activation", "0.e.input", 0, "kurtosis")),
        *(Key("gradient", "0.w"), Key("gradient", "1.w")),
    ]
    rows = own.block(0, 0).rows[0]
    assert (own.series[0].dtype, rows["count"][0], rows["mean"][1]) == ("int64", 6, 3.5)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.replace(",", ";").replace("; ", ", ").replace(".5", ",5").encode(),
        lambda text: ("Gradients\n\n" + text.replace("norm", " Norm") + ",,,,\n\n").encode(
            "utf-16"
        ),
        lambda text: text.replace(",0,", ",0.0,").rstrip().encode(),
    ],
)
def test_files_that_a_spreadsheet_saved_read_the_same(tmp_path, change):
    path = write(tmp_path, [line(name, step, step + 0.5) for step in (0, 1) for name in "ab"])
    clean = norms(path)
    path.write_bytes(change(path.read_text()))
    assert norms(path) == clean


def test_what_cannot_be_read_is_named_and_never_passes(tmp_path):
    write(tmp_path, [line("w", 0), line("w", 1, "1.5%")])
    with pytest.raises(TrainprobeError, match=r"0-9\.csv, line 3: norm is '1\.5%'"):
        verdict(tmp_path)
    write(tmp_path, [line("w", 0), line("w", 1, "1\x005")])
    with pytest.raises(TrainprobeError, match="line 3: norm is"):
        verdict(tmp_path)
    for size in 9, -4:
        write(tmp_path, [line("w", 0), line("w", 1)[:size].partition('"[2, 3]",')[0]])
        assert verdict(tmp_path)["gaps"] == [
            "rank 0: grad_reduced_0-9.csv breaks off in its last line"
        ]
    write(tmp_path, ["0,w,0,1\n"], header="vpp_stage,name,step,max\n")
    assert "no column norm" in verdict(tmp_path)["gaps"][0]
    assert np.isnan(norms(tmp_path)[1])
