"""`compare --mapping` with the files that people have written for msprobe."""

import pytest
import torch
from torch import nn

import trainprobe
from trainprobe.formats.msprobe.module_mapping import msprobe_mapping
from trainprobe.formats.runs import open_run
from trainprobe.schema.errors import TrainprobeError


class Pair(nn.Module):
    """Nothing but a mapping can tell which of its layers is which."""

    def __init__(self, first, second):
        super().__init__()
        self.add_module(first, nn.Softplus())
        self.add_module(second, nn.Softplus())

    def forward(self, x):
        first, second = self.children()
        return second(first(x))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, layers in ("reference", ("up", "down")), ("suspect", ("down", "Gate")):
        model = nn.Sequential(Pair(*layers))
        with trainprobe.record(model, folder / name):
            model(torch.linspace(-1, 1, 8))
    return folder / "reference", folder / "suspect"


@pytest.mark.parametrize(
    "text",
    [
        "0.down.Softplus: 0.up.Softplus\n0.Gate.Softplus: 0.down.Softplus",
        "Pair:\n  down: up\n  Gate: down",
        "Cell.0.down.Softplus.forward.0.output.0: Module.0.up.Softplus.forward.0.output.0\n"
        "Cell.0.Gate.Softplus.backward.0.input.0: Module.0.down.Softplus.backward.0.input.0\n"
        "Mint.add.0.forward.input.0: Torch.add.0.forward.input.0",
    ],
)
def test_cell_layer_and_data_mappings_override(runs, tmp_path, text):
    (tmp_path / "map.yaml").write_text(text)
    found = msprobe_mapping(tmp_path / "map.yaml", *map(open_run, runs))
    assert found.entries == {"0.down": "0.up", "0.Gate": "0.down"}
    assert trainprobe.compare(*runs, mapping=tmp_path / "map.yaml").status == "identical"


def test_an_attribute_with_a_capital_is_no_class(runs, tmp_path):
    (tmp_path / "map.yaml").write_text("0.Gate: 0.down\n0.down: 0.up")
    assert trainprobe.compare(*runs, mapping=tmp_path / "map.yaml").status == "identical"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- {ms_api: Mint.add, pt_api: Torch.add}", "msprobe compare -am"),
        ("Mint.add.0.forward.input.0: Torch.add.0.forward.input.0", "maps no Cell"),
        ("fc.Dense: fc.Linear", "'fc.Dense' paired nothing"),
        ("Pair:\n  absent: up", "paired nothing"),
    ],
)
def test_what_cannot_apply_is_an_error(runs, tmp_path, text, cause):
    (tmp_path / "map.yaml").write_text(text)
    with pytest.raises(TrainprobeError, match=cause):
        trainprobe.compare(*runs, mapping=tmp_path / "map.yaml")
