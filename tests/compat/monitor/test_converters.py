"""csv2db, data2db and csv2tensorboard_by_step."""

import sqlite3
from contextlib import closing

import pytest

from support.dumping import SAMPLES, dump, needs_samples
from support.monitored import monitored, rows, written
from trainprobe.cli.main import main
from trainprobe.compat import CSV2DBConfig, csv2db, csv2tensorboard_by_step
from trainprobe.schema.errors import TrainprobeError

JOINED = (
    "trend_data JOIN monitoring_targets USING (target_id) JOIN monitoring_metrics USING (metric_id)"
)


def query(path, text):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(text).fetchall()


def test_csv2db_splits_the_steps_and_keeps_unknown_columns(tmp_path):
    monitored(tmp_path, 3, wg_distribution=True, ops=["norm", "max"])
    for path in tmp_path.glob("*/*.csv"):
        path.write_text(path.read_text().replace(",max,", ',"x"");--",'))
    config = CSV2DBConfig(tmp_path, None, None, 1, ["grad_reduced"], 2, tmp_path / "out")
    path = csv2db(config)
    found = query(path, "SELECT * FROM metric_1_step_2_3")
    assert [row[3] for row in found] == [float(r["norm"]) for r in rows(tmp_path, "*/grad_r*2.csv")]
    assert query(path, "SELECT count(*) FROM metric_stats") == [(2,)]
    assert dict(query(path, "SELECT * FROM global_stats"))["max_step"] == 2
    for change, words in (
        ({"data_type_list": ["grad_reducd"]}, "nearest is 'grad_reduced'"),
        ({"time_start": "yesterday"}, "no time stamp"),
        ({"data_type_list": ["actv"]}, "no rows"),
    ):
        with pytest.raises(TrainprobeError, match=words):
            csv2db(CSV2DBConfig(**vars(config) | change))


@needs_samples
def test_data2db_takes_a_monitor_and_renames(tmp_path):
    mapping = written(tmp_path / "m.json", {"blocks.": "Layers."})
    data = SAMPLES / "26.2.0" / "monitor"
    command = ["msprobe", "data2db", "--db", tmp_path, "--data", data, "--mapping", mapping]
    assert main(list(map(str, command))) == 0
    path = tmp_path / "monitor_data.trend.db"
    text = f"SELECT target_name, step, norm FROM {JOINED} WHERE metric_name = 'grad_reduced'"
    assert query(path, f"{text} ORDER BY norm DESC")[0] == ("Layers.1.fc1.weight", 3, 25.533633)
    layers = query(path, "SELECT DISTINCT tag_name FROM monitoring_tags WHERE category = 'layer'")
    assert layers == [("Layers.0",), ("Layers.1",)]


def test_data2db_takes_a_dump(tmp_path, capsys):
    entry = dump(tmp_path / "dump")["Module.last.Linear.forward.0"]
    command = ["msprobe", "data2db", "--db", str(tmp_path), "--data", str(tmp_path / "dump")]
    assert main(command) == 0
    text = (
        f"SELECT metric_name, norm FROM {JOINED} WHERE target_name = 'Module.last.Linear.output.0'"
    )
    assert (
        dict(query(tmp_path / "dump_data.trend.db", text))["forward"] == entry["output"][0]["Norm"]
    )
    assert main([*command, "--micro_step", "true"]) == main([*command, "--format", "monitor"]) == 2
    assert "--micro_step" in capsys.readouterr().err


def test_csv2tensorboard_by_step(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monitored(tmp_path, xy_distribution=True, forward_only=True)
    folder = csv2tensorboard_by_step(tmp_path, output_dirpath=tmp_path / "boards")
    board = events.EventAccumulator(str(folder / "rank0" / "actv")).Reload()
    assert [each.step for each in board.Scalars("vp0:last.output:micro0/norm")] == [0, 1]
